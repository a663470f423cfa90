// The dropout mask against what independent coin flips would give. Seeds are fixed, so no test is left to chance.
#include "core/dropout.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <vector>

namespace clearhead::detail {
namespace {

constexpr int kSize = 1024;
constexpr double kSigmas = 5;

/// One head's decisions, scaled to mean 0 and variance 1. A product of independent ones has the same two moments.
class Mask {
 public:
  Mask(double rate, const DropoutStream& stream) : kept_(size_t{kSize} * kSize) {
    const DropoutRule rule(rate);
    const double deviation = std::sqrt(rate * (1 - rate));
    for (int query = 0; query < kSize; ++query) {
      for (int key = 0; key < kSize; ++key) {
        const bool kept = rule.keeps(stream.query_word(query), stream.key_word(key));
        kept_[size_t{kSize} * query + key] = static_cast<float>((kept ? rate : rate - 1) / deviation);
      }
    }
  }

  /// Wraps round at the edges.
  double at(int query, int key) const { return kept_[size_t{kSize} * (query % kSize) + key % kSize]; }

 private:
  std::vector<float> kept_;
};

/// How many standard deviations the sum of term(query, key) lies from 0.
template <class Term>
double sigmas(Term term) {
  double sum = 0;
  for (int query = 0; query < kSize; ++query) {
    for (int key = 0; key < kSize; ++key) sum += term(query, key);
  }
  return std::abs(sum) / kSize;
}

/// The same for the variance of the lines' sums, against that of a binomial.
template <class Term>
double sigmas_of_spread(Term term) {
  double chi_square = 0;
  for (int line = 0; line < kSize; ++line) {
    double sum = 0;
    for (int index = 0; index < kSize; ++index) sum += term(line, index);
    chi_square += sum * sum / kSize;
  }
  return std::abs(chi_square - kSize) / std::sqrt(2.0 * kSize);
}

class DropoutAtRate : public testing::TestWithParam<double> {
 protected:
  static Mask mask(uint64_t seed = 7, uint32_t sequence = 1, uint32_t head = 2) {
    return {GetParam(), DropoutStream(seed, sequence, head)};
  }
};

INSTANTIATE_TEST_SUITE_P(Rates, DropoutAtRate, testing::Values(0.03, 0.1, 0.5, 0.9));

TEST_P(DropoutAtRate, TheRealisedRateIsWithinATenThousandth) {
  constexpr int kLength = 1 << 13;
  constexpr int kHeads = 8;  // so that one standard deviation is at most 0.00002
  const DropoutRule rule(GetParam());
  std::vector<uint32_t> key_words(kLength);
  int64_t kept = 0;
  for (int head = 0; head < kHeads; ++head) {
    const DropoutStream stream(3, 0, head);
    for (int key = 0; key < kLength; ++key) key_words[key] = stream.key_word(key);
    for (int query = 0; query < kLength; ++query) {
      const uint32_t query_word = stream.query_word(query);
      for (const uint32_t key_word : key_words) kept += static_cast<int>(rule.keeps(query_word, key_word));
    }
  }
  EXPECT_NEAR(1 - static_cast<double>(kept) / kLength / kLength / kHeads, GetParam(), 1e-4);
}

TEST_P(DropoutAtRate, RowsAndColumnsVaryAsBinomials) {
  const Mask m = mask();
  EXPECT_LT(sigmas_of_spread([&](int query, int key) { return m.at(query, key); }), kSigmas);
  EXPECT_LT(sigmas_of_spread([&](int key, int query) { return m.at(query, key); }), kSigmas);
}

TEST_P(DropoutAtRate, PairsOfRowsAndOfColumnsAgreeOnlyByChance) {
  const Mask m = mask();
  EXPECT_LT(sigmas_of_spread([&](int query, int key) { return m.at(query, key) * m.at(query + 1, key); }), kSigmas);
  EXPECT_LT(sigmas_of_spread([&](int key, int query) { return m.at(query, key) * m.at(query, key + 1); }), kSigmas);
}

TEST_P(DropoutAtRate, NoLagIsCorrelated) {
  const Mask m = mask();
  for (const int down : {0, 1, 2, 8, 64}) {
    for (const int across : {0, 1, 2, 8, 64}) {
      if (down == 0 && across == 0) continue;
      EXPECT_LT(sigmas([&](int i, int j) { return m.at(i, j) * m.at(i + down, j + across); }), kSigmas)
          << down << ", " << across;
    }
  }
}

// The words at a rectangle's corners obey a * d = b * c, so this is where a product would show.
TEST_P(DropoutAtRate, TheCornersOfRectanglesAreIndependent) {
  const Mask m = mask();
  for (const int side : {1, 2, 7, 128}) {
    const auto corners = [&](int i, int j) {
      return m.at(i, j) * m.at(i + side, j) * m.at(i, j + side) * m.at(i + side, j + side);
    };
    EXPECT_LT(sigmas(corners), kSigmas) << side;
  }
}

TEST_P(DropoutAtRate, TheMaskIsNotSymmetric) {
  const Mask m = mask();
  EXPECT_LT(sigmas([&](int i, int j) { return i < j ? std::sqrt(2.0) * m.at(i, j) * m.at(j, i) : 0; }), kSigmas);
}

TEST_P(DropoutAtRate, NeighbouringSeedsSequencesAndHeadsAreUnrelated) {
  const Mask m = mask(7, 1, 2);
  for (const Mask& other :
       {mask(8, 1, 2), mask(7 + (1ULL << 32U), 1, 2), mask(7, 2, 2), mask(7, 1, 3), mask(7, 2, 1), mask(8, 1, 1)}) {
    EXPECT_LT(sigmas([&](int i, int j) { return m.at(i, j) * other.at(i, j); }), kSigmas);
  }
}

TEST(Dropout, RateZeroKeepsAllAndRateOneNothing) {
  for (const uint32_t word : {1U, 0x80000001U, 0xFFFFFFFFU}) {
    EXPECT_TRUE(DropoutRule(0).keeps(word, 1));
    EXPECT_FALSE(DropoutRule(1).keeps(word, 1));
  }
  EXPECT_TRUE(std::isfinite(DropoutRule(1).keep_scale));
}

TEST(Dropout, OffsetsPlaceAShardInTheWhole) {
  const int64_t seed = -5;
  const DropoutStream shard({.rate = 0.1, .seed = &seed, .head_offset = 4, .sequence_offset = 10}, 1, 2);
  const DropoutStream whole({.rate = 0.1, .seed = &seed}, 11, 6);
  EXPECT_EQ(shard.query_word(9), whole.query_word(9));
  EXPECT_EQ(shard.key_word(9), whole.key_word(9));
}

TEST(Dropout, ListedSequencesHaveTheMasksOfTheirOwnCalls) {
  const std::array<int64_t, 4> list{3, 0, -5, 11};
  const DropoutStream listed({.rate = 0.1, .seed = list.data(), .head_offset = 4, .sequence_offset = kListedSequences},
                             1, 2);
  const DropoutStream alone({.rate = 0.1, .seed = &list[2]}, 11, 6);
  EXPECT_EQ(listed.query_word(9), alone.query_word(9));
  EXPECT_EQ(listed.key_word(9), alone.key_word(9));
}

}  // namespace
}  // namespace clearhead::detail
