// What accepted arguments become. tests/python/test_errors.py goes through the refusals.
#include "core/validate.hpp"

#include <gtest/gtest.h>

#include <deque>
#include <limits>
#include <vector>

#include "core/lengths.hpp"
#include "core/results.hpp"
#include "refusal.hpp"

namespace clearhead::detail {
namespace {

using List = std::vector<int64_t>;

List list(Sizes sizes) {
  return {sizes.begin(), sizes.end()};
}

class Validate : public testing::Test {
 protected:
  TensorView tensor(List shape, List strides, DType dtype = DType::float32, Device device = {}) {
    return {keep({0}).data(), dtype, device, keep(std::move(shape)), keep(std::move(strides))};
  }

  TensorView integers(List values, Device device = {}) {
    TensorView view = tensor({std::ssize(values)}, {1}, DType::int64, device);
    view.data = keep(std::move(values)).data();
    return view;
  }

  Arguments dense(Layout layout = Layout::bshd) {
    Arguments arguments;
    arguments.layout = layout;
    arguments.q = arguments.k = arguments.v = tensor({2, 3, 5, 16}, {1000, 200, 30, 1});
    return arguments;
  }

  Arguments packed(Device device = {}) {
    Arguments arguments;
    arguments.layout = Layout::thd;
    arguments.q = arguments.k = arguments.v = tensor({10, 4, 16}, {192, 16, 1}, DType::float32, device);
    arguments.cu_seqlens_q = integers({0, 4, 10});
    return arguments;
  }

 private:
  List& keep(List values) { return lists_.emplace_back(std::move(values)); }

  std::deque<List> lists_;
};

List sizes_and_strides(const Params& params) {
  return {params.batch,          params.queries.rows, params.queries.heads,
          params.q.batch_stride, params.q.row_stride, params.q.head_stride};
}

TEST_F(Validate, EachLayoutNamesItsDimensions) {
  EXPECT_EQ(sizes_and_strides(validate(dense(Layout::bshd))), (List{2, 3, 5, 1000, 200, 30}));
  EXPECT_EQ(sizes_and_strides(validate(dense(Layout::sbhd))), (List{3, 2, 5, 200, 1000, 30}));
  EXPECT_EQ(sizes_and_strides(validate(dense(Layout::bhsd))), (List{2, 5, 3, 1000, 30, 200}));
  EXPECT_EQ(sizes_and_strides(validate(packed())), (List{2, 10, 4, 0, 192, 16}));
}

TEST_F(Validate, TheDefaultScaleFollowsTheKeysSizeAndZeroIsKept) {
  Arguments arguments = dense();
  arguments.v = tensor({2, 3, 5, 64}, {960, 320, 64, 1});
  EXPECT_EQ(validate(arguments).scale, 0.25);
  arguments.scale = 0;
  EXPECT_EQ(validate(arguments).scale, 0);
}

TEST_F(Validate, HugeWindowsAndChunksAreClampedAndCausalityClosesTheRight) {
  Arguments arguments = dense();
  arguments.chunk = arguments.window_left = std::numeric_limits<int64_t>::max();
  arguments.window_right = 7;
  const Band band = validate(arguments).band;
  EXPECT_EQ((List{band.left, band.right, band.chunk}), (List{kUnbounded, 7, kUnbounded}));
  arguments.causal = true;
  EXPECT_EQ(validate(arguments).band.right, 0);
}

TEST_F(Validate, BroadcastDimensionsHaveStrideZero) {
  Arguments arguments = dense();
  arguments.bias = tensor({5, 1, 3}, {7, 99, 2}, DType::float16);
  const ScoreTensor bias = validate(arguments).bias;
  EXPECT_EQ((List{bias.batch_stride, bias.head_stride, bias.query_stride, bias.key_stride}), (List{0, 7, 0, 2}));
  EXPECT_EQ(bias.dtype, DType::float16);
}

TEST_F(Validate, PackedKeysShareWhatTheyLack) {
  Arguments arguments = packed();
  arguments.lengths_q = integers({3, 5});
  Params params = validate(arguments);
  EXPECT_EQ(params.keys.starts.data, arguments.cu_seqlens_q->data);
  EXPECT_EQ(params.keys.lengths.data, arguments.lengths_q->data);
  arguments.lengths_kv = integers({1, 2});
  params = validate(arguments);
  EXPECT_EQ(params.keys.lengths.data, arguments.lengths_kv->data);
}

TEST_F(Validate, KeyLengthsAloneLeaveTheQueriesWhole) {
  for (Arguments arguments : {dense(), packed()}) {
    arguments.lengths_kv = integers({1, 2});
    EXPECT_EQ(validate(arguments).queries.lengths.data, nullptr);
  }
}

TEST_F(Validate, CpuLengthsAreCheckedWhenQIsOnAGpuAndGpuLengthsAreNotRead) {
  Arguments arguments = packed(Device::cuda(0));
  const auto check = [&] { check_cpu_lengths(arguments, validate(arguments)); };
  arguments.cu_seqlens_q = integers({0, 11, 10});
  EXPECT_TRUE(refuses(check, "cu_seqlens_q[1] is 11"));
  arguments.cu_seqlens_q->device = Device::cuda(0);
  EXPECT_NO_THROW(check());
  arguments.lengths_kv = integers({3, -1});
  EXPECT_TRUE(refuses(check, "lengths_kv[1] is -1"));
}

TEST_F(Validate, MixedDevicesAreRefused) {
  Arguments arguments = packed(Device::cuda(0));
  arguments.cu_seqlens_q->device = Device::cuda(1);
  EXPECT_TRUE(refuses([&] { validate(arguments); }, "cu_seqlens_q is on cuda:1, but q is on cuda:0"));
  arguments.v.device = Device::cpu();
  EXPECT_TRUE(refuses([&] { validate(arguments); }, "v is on cpu, but q is on cuda:0"));
}

TEST_F(Validate, TheRowLimitItselfIsAccepted) {
  Arguments arguments = dense();
  arguments.q = arguments.k = arguments.v = tensor({1, kMaxRows, 1, 8}, {0, 0, 0, 1});
  EXPECT_EQ(validate(arguments).keys.rows, kMaxRows);
  arguments.k = tensor({1, kMaxRows + 1, 1, 8}, {0, 0, 0, 1});
  EXPECT_TRUE(refuses([&] { validate(arguments); }, "the limit is 536870912"));
}

TEST_F(Validate, ASeedReachesBackendsOnlyWithDropout) {
  Arguments arguments = dense();
  arguments.dropout = 0.1;
  EXPECT_TRUE(refuses([&] { validate(arguments); }, "seed is missing"));
  arguments.seed = integers({5});
  EXPECT_EQ(*validate(arguments).dropout.seed, 5);
  arguments.dropout = 0;
  EXPECT_EQ(validate(arguments).dropout.seed, nullptr);
}

TEST_F(Validate, OnlyAJoinedBatchHasASeedAndSinksForEachSequence) {
  Arguments arguments = dense();
  arguments.dropout = 0.1;
  arguments.sequence_offset = -1;
  arguments.seed = tensor({2, 2}, {2, 1}, DType::int64);
  EXPECT_TRUE(refuses([&] { validate(arguments); }, "sequence_offset is -1"));
  arguments.sinks = tensor({2, 5}, {5, 1});
  EXPECT_TRUE(refuses([&] { validate(arguments); }, "sinks has shape [2, 5]"));

  TensorView list = tensor({2, 2}, {2, 1}, DType::int64);
  list.foreign_dtype = kSeedList;
  arguments.seed = list;
  EXPECT_EQ(validate(arguments).sinks.batch_stride, 5);
  EXPECT_EQ(validate(arguments).dropout.seed, list.data);
  arguments.seed->shape = list.shape.first(1);
  EXPECT_TRUE(refuses([&] { validate(arguments); }, "Make it int64 [2, 2]"));
}

TEST_F(Validate, OutIsDenseInQsMemoryOrderWithVsHeadSize) {
  Arguments arguments = dense(Layout::bhsd);
  arguments.q = tensor({2, 3, 5, 16}, {9000, 32, 300, 2});
  arguments.v = tensor({2, 3, 5, 8}, {120, 40, 8, 1});
  const ResultSpec out = out_spec(arguments);
  EXPECT_EQ(list(out.shape()), (List{2, 3, 5, 8}));
  EXPECT_EQ(list(out.strides()), (List{120, 8, 24, 1}));
}

TEST_F(Validate, AGradientKeepsItsLastDimensionInnermostAndBroadcastOnesOutermost) {
  EXPECT_EQ(list(gradient_spec(tensor({2, 3, 4}, {3, 1, 6})).strides()), (List{12, 4, 1}));
  EXPECT_EQ(list(gradient_spec(tensor({2, 3, 4}, {4, 0, 1})).strides()), (List{4, 8, 1}));
  EXPECT_EQ(list(gradient_spec(tensor({}, {})).strides()), List{});
}

}  // namespace
}  // namespace clearhead::detail
