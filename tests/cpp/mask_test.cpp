// The public C++ interface's Mask, against the booleans that it stands for.
#include <gtest/gtest.h>

#include <algorithm>
#include <clearhead/clearhead.hpp>
#include <cmath>
#include <list>
#include <random>

#include "refusal.hpp"

namespace clearhead {
namespace {

constexpr std::int64_t kQueries = 150;
constexpr std::int64_t kKeys = 300;
constexpr std::int64_t kHeads = 2;
constexpr std::int64_t kDim = 8;

class Masks : public testing::Test {
 protected:
  static Tensor rows(const std::vector<float>& values) {
    return {values.data(), DType::float32, {1, std::ssize(values) / kHeads / kDim, kHeads, kDim}};
  }

  std::vector<float> random_rows(std::int64_t count) {
    std::vector<float> values(count * kHeads * kDim);
    std::ranges::generate(values, [&] { return std::normal_distribution<float>()(random_); });
    return values;
  }

  /// Misaligned and full of ones, which must both be harmless.
  Mask::Allocate allocate() {
    return [this](size_t bytes) { return memory_.emplace_back(bytes + 1, std::byte{0xFF}).data() + 1; };
  }

  size_t last_allocation() const { return memory_.back().size() - 1; }
  Problem problem() const { return {Layout::bshd, rows(q_), rows(k_), rows(k_)}; }

  /// The output and the three gradients, end to end.
  std::vector<float> step(const Problem& given) {
    const Plan plan(given);
    std::vector<float> out(q_.size());
    std::vector<float> lse(kHeads * kQueries);
    std::vector<std::vector<float>> gradients{q_, k_, k_};
    std::vector<std::byte> statistics(plan.statistics_bytes());
    const Outputs outputs(rows(out), {lse.data(), DType::float32, {1, kHeads, kQueries}}, statistics.data());
    const Gradients wanted(rows(q_), rows(gradients[0]), rows(gradients[1]), rows(gradients[2]));
    const size_t bytes =
        std::max(plan.forward_workspace_bytes(outputs), plan.backward_workspace_bytes(outputs, wanted));
    const Workspace workspace{allocate()(bytes), bytes};
    plan.forward(outputs, workspace);
    plan.backward(outputs, wanted, workspace);
    for (const std::vector<float>& gradient : gradients) out.insert(out.end(), gradient.begin(), gradient.end());
    return out;
  }

  void expect_meaning(const Mask& mask, const Mask::Predicate& sees) {
    std::vector<std::uint8_t> booleans;
    for (std::int64_t at = 0; at < kHeads * kQueries * kKeys; ++at) {
      booleans.push_back(sees(0, at / kKeys / kQueries, at / kKeys % kQueries, at % kKeys) ? 1 : 0);
    }
    const Tensor dense{booleans.data(), DType::boolean, {kHeads, kQueries, kKeys}};
    const std::vector<float> expected = step(problem().set_mask(mask).set_mask(dense).set_backend("reference"));
    const std::vector<float> actual = step(problem().set_mask(dense).set_mask(mask).set_cpu_threads(3));
    for (size_t at = 0; at < expected.size(); ++at) ASSERT_NEAR(actual[at], expected[at], 1e-4) << at;
  }

 private:
  std::mt19937 random_{5};  // NOLINT(cert-msc32-c,cert-msc51-cpp): tests are seeded
  std::vector<float> q_ = random_rows(kQueries);
  std::vector<float> k_ = random_rows(kKeys);
  std::list<std::vector<std::byte>> memory_;
};

TEST_F(Masks, RangesAreCopiedWithoutWrapping) {
  std::vector<std::int64_t> ranges;
  for (std::int64_t key = 0; key < kKeys; ++key) ranges.insert(ranges.end(), {key - 200, key / 2, 140, 1LL << 32});
  const Mask mask = Mask::from_ranges({ranges.data(), DType::int64, {1, 1, kKeys, 2, 2}}, allocate());
  std::ranges::fill(ranges, 0);
  expect_meaning(
      mask, [](auto, auto, auto query, auto key) { return (key - 200 <= query && query < key / 2) || query >= 140; });
}

TEST_F(Masks, IndicesMayComeInAnyOrder) {
  std::vector<int> indices;
  for (int list = 0; list < kHeads * kQueries / 2; ++list) indices.insert(indices.end(), {list, -1, 3, 9999, 3, 0});
  const Tensor given{indices.data(), DType::int32, {1, kHeads, kQueries / 2, 6}};
  expect_meaning(Mask::from_indices(given, 2, 3, allocate()), [](auto, auto head, auto query, auto key) {
    return key / 3 == (head * kQueries + query) / 2 || key / 3 == 3 || key / 3 == 0;
  });
}

TEST_F(Masks, AFunctionsEqualTilesAreStoredOnce) {
  const auto sees = [](auto, auto head, auto query, auto key) { return key <= query || (head == 1 && key >= 256); };
  const Mask mask = Mask::from_function(sees, 1, kHeads, kQueries, kKeys, Device::cpu(), allocate());
  EXPECT_EQ(last_allocation() / 2048, 2U);  // the diagonal, whole and cut short
  expect_meaning(mask, sees);
  const auto nothing = [](auto, auto, auto, auto) { return false; };
  expect_meaning(Mask::from_function(nothing, 1, 1, kQueries, kKeys, Device::cpu(), allocate()), nothing);
}

TEST_F(Masks, MistakesAreNamed) {
  const std::vector<int> zeros(2 * kKeys);
  const auto integers = [&](std::vector<std::int64_t> shape) {
    return Tensor{zeros.data(), DType::int32, std::move(shape)};
  };
  const auto planning = [&](const Mask& mask) { return [this, mask] { Plan{problem().set_mask(mask)}; }; };
  const auto all = [](auto, auto, auto, auto) { return true; };
  EXPECT_TRUE(refuses([&] { Mask::from_ranges(integers({kKeys, 2}), allocate()); }, "ranges has shape [300, 2]"));
  EXPECT_TRUE(refuses([&] { Mask::from_ranges(integers({1, 3, 1, 2}), {}); }, "allocate gave no memory"));
  EXPECT_TRUE(refuses([&] { Mask::from_indices(integers({1, 3, 1}), 1, 0, allocate()); }, "block is (1, 0)"));
  EXPECT_TRUE(refuses([&] { Mask::from_function(all, 1, 1, -3, 1, {}, allocate()); }, "queries is -3"));
  EXPECT_TRUE(refuses(planning(Mask::from_ranges(integers({1, 1, 7, 1, 2}), allocate())), "7 keys, but k has 300"));
  EXPECT_TRUE(refuses(planning(Mask::from_indices(integers({1, kQueries, 1}), 1, 1, allocate())),
                      "made for layout 'thd', but layout is 'bshd'"));
  EXPECT_TRUE(refuses(planning(Mask::from_function(all, 1, 1, kQueries, kKeys - 1, {}, allocate())),
                      "150 queries and 299 keys, but q has 150 and k has 300"));
}

}  // namespace
}  // namespace clearhead
