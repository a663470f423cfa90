// The cpu backend against the reference backend in float64, on every instruction set.
#include <algorithm>

#include "cpu_harness.hpp"

namespace clearhead::detail::cpu::testing {
namespace {

class CpuAccuracy : public OnEachInstructionSet {};

constexpr Band kCausal{.right = 0};

TEST_P(CpuAccuracy, LengthsAroundTileEdges) {
  for (const int length : {1, 2, 15, 17, 63, 64, 65, 129}) {
    SCOPED_TRACE(length);
    check({.heads = 1, .key_heads = 1, .queries = length, .keys = length});
    check({.heads = 1, .key_heads = 1, .queries = length, .keys = 70, .band = kCausal});
  }
}

TEST_P(CpuAccuracy, HeadSizes) {
  for (const auto& [key_dim, value_dim] : {std::pair{1, 1}, {3, 17}, {47, 33}, {64, 64}, {192, 128}, {80, 515}}) {
    SCOPED_TRACE(key_dim);
    check({.heads = 1, .key_heads = 1, .queries = 37, .keys = 67, .key_dim = key_dim, .value_dim = value_dim});
  }
}

TEST_P(CpuAccuracy, BandsOverSeveralPanels) {
  for (const Band& band : {kCausal, Band{.left = 70, .right = 3}, Band{.left = 0, .right = 0}, Band{.chunk = 100}}) {
    for (const auto& [queries, keys] : {std::pair{600, 130}, {130, 600}}) {
      for (const Align align : {Align::bottom_right, Align::top_left}) {
        SCOPED_TRACE(::testing::Message() << band.left << " " << band.right << " " << queries);
        check({.key_heads = 1,
               .queries = queries,
               .keys = keys,
               .key_dim = 4,
               .value_dim = 4,
               .align = align,
               .band = band});
      }
    }
  }
}

TEST_P(CpuAccuracy, MasksThatSkipTilesAndMasksThatGather) {
  constexpr int kTokens = 330;
  std::vector<int> ranges;
  std::vector<int> blocks;
  for (int token = 0; token < kTokens; ++token) {
    ranges.insert(ranges.end(), {token / 150 * 150 + token % 2, token / 150 * 150 + 150});
    blocks.insert(blocks.end(), {token % 3, 3 + token * 7 % 20, token % 5 == 0 ? MaskLists::kNoBlock : 23 + token / 6});
  }
  for (const MaskLists& lists :
       {MaskLists{.ranges = ranges.data(), .sharing_heads = 2, .entries = 1},
        MaskLists{.blocks = blocks.data(), .sharing_heads = 2, .entries = 3, .block_keys = 4}}) {
    SCOPED_TRACE(lists.entries);
    Case spec{.key_heads = 1, .queries = kTokens, .keys = kTokens, .key_dim = 4, .value_dim = 4, .mask_lists = lists};
    check(spec);
    spec.band.left = 101;
    spec.bias = kFull;
    spec.alibi = true;
    spec.dropout = 0.3;
    check(spec);
  }
}

TEST_P(CpuAccuracy, FewQueriesOfManyHeadsShareABlock) {
  for (const int queries : {1, 5, 32}) {
    SCOPED_TRACE(queries);
    check({.heads = 14,
           .queries = queries,
           .key_dim = 8,
           .value_dim = 8,
           .band = kCausal,
           .mask = kFull,
           .bias = kFull,
           .alibi = true,
           .sinks = true,
           .dropout = 0.3});
  }
}

TEST_P(CpuAccuracy, BiasBroadcastEveryWay) {
  for (unsigned has = 0; has < 16; ++has) {
    SCOPED_TRACE(has);
    const Dimensions dimensions{(has & 1U) != 0, (has & 2U) != 0, (has & 4U) != 0, (has & 8U) != 0};
    check({.batch = 2,
           .key_heads = 1,
           .queries = 67,
           .keys = 70,
           .key_dim = 8,
           .value_dim = 8,
           .key_lengths = {70, 41},
           .softcap = 3,
           .bias = dimensions,
           .grad_lse = true});
  }
}

TEST_P(CpuAccuracy, BiasOverSeveralRegionsOfKeys) {
  check({.queries = 3, .keys = 2100, .key_dim = 8, .value_dim = 8, .bias = kFull, .dropout = 0.2});
}

TEST_P(CpuAccuracy, SoftcapKeepsSmallScoresAndSaturates) {
  for (const double softcap : {0.01, 50.0, 1e6}) check({.queries = 40, .keys = 40, .softcap = softcap});
}

TEST_P(CpuAccuracy, UnusedRowsAreExactZeros) {
  const std::vector<int> starts{0, 0, 80, 100, 108};
  const Results results = check({.batch = 4,
                                 .queries = 111,
                                 .keys = 111,
                                 .query_starts = starts,
                                 .key_starts = starts,
                                 .query_lengths = {0, 69, 20, 0},
                                 .key_lengths = {0, 69, 20, 0},
                                 .sinks = true,
                                 .grad_lse = true});
  for (const Tensor* tensor : {&results.out, &results.grad_q, &results.grad_k, &results.grad_v}) {
    tensor->for_each([&](Shape at) {
      if (Range{69, 80}.contains(at[2]) || at[2] >= 100) {
        ASSERT_EQ(tensor->get(at), 0);
      }
    });
  }
}

TEST_P(CpuAccuracy, EmptyProblems) {
  check({.batch = 0});
  check({.queries = 0, .bias = Dimensions{false, false, false, true}, .sinks = true});
  check({.keys = 0, .sinks = true, .grad_lse = true});
  check({.batch = 0, .query_starts = {0}, .key_starts = {0}});
}

TEST_P(CpuAccuracy, DropoutAtRateOneGivesZeros) {
  const Results results = check({.dropout = 1});
  EXPECT_EQ(results.out.largest(), 0);
}

TEST_P(CpuAccuracy, RowOfTheLeastBiasAveragesTheValues) {
  Inputs inputs = inputs_for({.bias = kFull});
  inputs.bias.assign([](Shape at) { return at[2] % 2 == 0 ? std::numeric_limits<float>::lowest() : 0; });
  check(inputs);
}

TEST_P(CpuAccuracy, HugeLogitsPickOneKey) {
  Inputs inputs = inputs_for({});
  for (Tensor* tensor : {&inputs.q, &inputs.k}) tensor->assign([&](Shape at) { return tensor->get(at) * 1e4; });
  const Results results = check(inputs);
  EXPECT_EQ(results.grad_q.largest(), 0);
}

TEST_P(CpuAccuracy, NanInAQueryReachesItsOutput) {
  Inputs inputs = inputs_for({});
  inputs.q.set({0, 0, 7, 0}, kNan);
  const Results results = inputs.run(backend());
  results.out.for_each([&](Shape at) { ASSERT_EQ(std::isnan(results.out.get(at)), at[1] == 0 && at[2] == 7); });
  EXPECT_TRUE(std::isnan(results.lse.get({0, 0, 7, 0})));
  EXPECT_TRUE(std::isnan(results.grad_v.get({0, 0, 0, 0})));
}

Case draw_case(unsigned seed) {
  std::mt19937 random(seed);
  const auto below = [&](int end) { return static_cast<int>(random() % end); };
  const auto one_in = [&](int count) { return below(count) == 0; };
  const auto dimensions = [&] { return Dimensions{one_in(2), one_in(2), !one_in(4), !one_in(8)}; };
  Case spec{.batch = 1 + below(3),
            .key_heads = 1 + below(2),
            .queries = 1 + below(one_in(3) ? 20 : 150),
            .keys = 1 + below(200),
            .key_dim = 4 + below(36),
            .value_dim = 4 + below(36),
            .seed = seed};
  spec.heads = spec.key_heads * (1 + below(3));
  const bool packed = one_in(3);
  const auto draw_side = [&](int rows, std::vector<int>& starts, std::vector<int>& lengths) {
    for (int index = 0; packed && index <= spec.batch; ++index) starts.push_back(index == 0 ? 0 : below(rows + 1));
    std::sort(starts.begin(), starts.end());
    if (!one_in(3)) return;
    for (int index = 0; index < spec.batch; ++index) {
      lengths.push_back(below(1 + (packed ? starts[index + 1] - starts[index] : rows)));
    }
  };
  draw_side(spec.queries, spec.query_starts, spec.query_lengths);
  draw_side(spec.keys, spec.key_starts, spec.key_lengths);
  if (one_in(5)) spec.placements.assign(spec.batch, {below(100), below(100), below(100) - 50});
  if (one_in(2)) spec.align = Align::top_left;
  if (one_in(3)) spec.band.left = below(100);
  if (one_in(2)) spec.band.right = one_in(2) ? 0 : below(100);
  if (one_in(5)) spec.band.chunk = 1 + below(100);
  if (one_in(4)) spec.softcap = 1 + below(30);
  if (!packed && one_in(3)) spec.mask = dimensions();
  if (!packed && one_in(3)) spec.bias = dimensions();
  spec.bias_dtype = std::array{DType::float16, DType::bfloat16, DType::float32, DType::float64}[below(4)];
  spec.alibi = one_in(4);
  spec.sinks = one_in(4);
  if (one_in(3)) spec.dropout = 0.25;
  spec.grad_lse = one_in(2);
  spec.heads_first = one_in(2);
  if (one_in(6)) spec.column_stride = 2;
  return spec;
}

// --gtest_shuffle with --gtest_repeat draws further cases.
TEST_P(CpuAccuracy, DrawnCombinations) {
  constexpr unsigned kCases = 60;
  const unsigned first = GTEST_FLAG_GET(shuffle) ? kCases * ::testing::UnitTest::GetInstance()->random_seed() : 0;
  for (unsigned seed = first; seed < first + kCases; ++seed) {
    SCOPED_TRACE(::testing::Message() << "seed " << seed);
    check(draw_case(seed));
  }
}

INSTANTIATE_TEST_SUITE_P(, CpuAccuracy, CpuAccuracy::all(), CpuAccuracy::name);

}  // namespace
}  // namespace clearhead::detail::cpu::testing
