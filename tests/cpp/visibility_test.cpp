// Visibility's ranges against the definition, one pair of positions at a time.
#include "core/visibility.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

namespace clearhead::detail {
namespace {

struct Scene {
  Band band;
  int queries;
  int keys;
  int shift;
  int key_position;

  bool sees(int query, int key) const {
    const int64_t diagonal = int64_t{query} + shift;
    if (key < diagonal - band.left || key > diagonal + band.right) return false;
    const auto chunk_of = [&](int64_t index) {
      return std::floor(static_cast<double>(index + key_position) / band.chunk);
    };
    return band.chunk == 0 || chunk_of(key) == chunk_of(diagonal);
  }

  int count(Range some_queries, Range some_keys) const {
    int total = 0;
    for (int query = some_queries.begin; query < some_queries.end; ++query) {
      for (int key = some_keys.begin; key < some_keys.end; ++key) total += static_cast<int>(sees(query, key));
    }
    return total;
  }

  Visibility visibility() const { return {band, queries, keys, shift, key_position}; }
};

template <class Check>
void for_random_scenes(Check check) {
  std::mt19937 generator(1);
  const auto between = [&](int low, int high) { return std::uniform_int_distribution(low, high)(generator); };
  const auto reach = [&] { return between(0, 2) == 0 ? kUnbounded : between(0, 9); };
  for (int draw = 0; draw < 5000 && !testing::Test::HasFailure(); ++draw) {
    SCOPED_TRACE(draw);
    const Band band{reach(), reach(), between(0, 1) == 0 ? 0 : greater(reach(), 1)};
    check(Scene{band, between(1, 20), between(1, 20), between(-25, 25), between(0, 1) * between(0, 30)});
  }
}

TEST(Visibility, RangesHoldExactlyThePairsThatSeeEachOther) {
  for_random_scenes([](const Scene& scene) {
    const Visibility visibility = scene.visibility();
    for (int query = 0; query < scene.queries; ++query) {
      EXPECT_EQ(visibility.keys_of(query).size(), scene.count({query, query + 1}, {0, scene.keys}));
      for (int key = 0; key < scene.keys; ++key) {
        EXPECT_EQ(visibility.sees(query, key), scene.sees(query, key));
        EXPECT_EQ(visibility.queries_of(key).contains(query), scene.sees(query, key));
      }
    }
    EXPECT_FALSE(visibility.sees(scene.queries, 0));
    EXPECT_FALSE(visibility.sees(0, scene.keys));
  });
}

constexpr int kBlock = 6;

TEST(Visibility, BlocksOfQueries) {
  for_random_scenes([](const Scene& scene) {
    for (int first = 0; first < scene.queries; first += kBlock) {
      const Range used{first, lesser(first + kBlock, scene.queries)};
      for (int key = 0; key < scene.keys; ++key) {
        const int seen_by = scene.count(used, {key, key + 1});
        EXPECT_TRUE(seen_by == 0 || scene.visibility().keys_of_any({first, first + kBlock}).contains(key));
        EXPECT_EQ(scene.visibility().keys_of_all({first, first + kBlock}).contains(key), seen_by == used.size());
      }
    }
  });
}

TEST(Visibility, BlocksOfKeys) {
  for_random_scenes([](const Scene& scene) {
    for (int first = 0; first < scene.keys; first += kBlock) {
      const Range used{first, lesser(first + kBlock, scene.keys)};
      for (int query = 0; query < scene.queries; ++query) {
        const int seen = scene.count({query, query + 1}, used);
        EXPECT_TRUE(seen == 0 || scene.visibility().queries_of_any({first, first + kBlock}).contains(query));
        EXPECT_EQ(scene.visibility().queries_of_all({first, first + kBlock}).contains(query), seen == used.size());
      }
    }
  });
}

TEST(Visibility, TheLongestSequencesDoNotOverflow) {
  for (const int chunk : {0, 3, kUnbounded}) {
    for (const int shift : {1 - kMaxRows, 0, kMaxRows - 1}) {
      const Scene scene{{kUnbounded, kUnbounded, chunk}, kMaxRows, kMaxRows, shift, 0};
      for (const int query : {0, kMaxRows - 1}) {
        for (const int key : {0, kMaxRows - 1}) {
          EXPECT_EQ(scene.visibility().sees(query, key), scene.sees(query, key));
          EXPECT_EQ(scene.visibility().queries_of(key).contains(query), scene.sees(query, key));
        }
      }
    }
  }
}

}  // namespace
}  // namespace clearhead::detail
