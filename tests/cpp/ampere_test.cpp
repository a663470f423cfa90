// The parts of the ampere backend that need no GPU: the choice of kernel and the order of work.
#include <gtest/gtest.h>

#include <map>
#include <utility>

#include "backends/ampere/schedule.hpp"
#include "backends/ampere/shapes.hpp"

namespace clearhead::detail::ampere {
namespace {

void expect_a_kernel_that_fits(const Params& params) {
  const KernelKey key = kernel_for(params);
  EXPECT_TRUE(is_built(key));
  EXPECT_GE(key.dim, greater(params.key_dim, params.value_dim));
  EXPECT_LE(key.dim, kLargestDim);
  EXPECT_LE(forward_shape(key).shared_bytes(key), kSharedBytesLimit);
  EXPECT_LE(backward_shape(key).shared_bytes(key), kSharedBytesLimit);
  EXPECT_TRUE(params.dropout.rate == 0 || key.variant != Variant::plain);
  EXPECT_TRUE(params.scale > 0 || key.variant == Variant::general);
}

TEST(AmpereShapes, EveryProblemHasAKernelThatFitsAConsumerCard) {
  Params params;
  params.key_dim = 8;
  for (const DType dtype : {DType::float16, DType::bfloat16, DType::float32}) {
    for (params.value_dim = 8; params.value_dim <= kLargestDim; params.value_dim += 8) {
      for (const auto& [rate, scale] : {std::pair{0.0, 1.0}, {0.1, 1.0}, {0.0, -1.0}, {0.1, 0.0}}) {
        params.dtype = dtype;
        params.dropout.rate = rate;
        params.scale = scale;
        expect_a_kernel_that_fits(params);
      }
    }
  }
}

/// The deterministic backward waits for lower ranks, so it would hang if one came late or never.
void expect_each_units_ranks_in_order(const Schedule& schedule, const gpu::Run& run, float later_cost) {
  std::map<std::pair<int, int>, int> next_rank;
  const int units = run.sequences * schedule.list.heads;
  for (int item = run.first_item; item < run.first_item + units * run.tiles; ++item) {
    const gpu::WorkPlace place = schedule.locate(run, item, later_cost);
    ASSERT_GE(place.sequence, run.first_sequence);
    ASSERT_LT(place.sequence, run.first_sequence + run.sequences);
    ASSERT_LT(place.rank, run.tiles);
    const std::pair unit{place.sequence, place.head};
    ASSERT_EQ(place.rank, next_rank[unit]++);
  }
  EXPECT_EQ(std::ssize(next_rank), units);
}

TEST(AmpereSchedule, VisitsEveryTileOnceAndInOrderOfRank) {
  for (const int tiles : {1, 3, 40}) {
    for (const int section_items : {0, 7, 100, 100000}) {
      for (const int last_section_items : {0, 50, 660}) {
        const Schedule schedule{{.heads = 5, .section_items = section_items}, last_section_items};
        for (const float later_cost : {0.0F, 90.0F, 1e20F}) {
          expect_each_units_ranks_in_order(
              schedule, {.first_item = 11, .first_sequence = 2, .sequences = 7, .tiles = tiles}, later_cost);
        }
      }
    }
  }
}

TEST(AmpereSchedule, WidensTheLastSectionOnlyWhenLittleWorkFollows) {
  const Schedule schedule{{.heads = 8, .section_items = 10}, 40};
  const gpu::Run run{.first_item = 0, .first_sequence = 0, .sequences = 1, .tiles = 10};
  EXPECT_EQ(schedule.locate(run, 1, 0).rank, 1);
  EXPECT_EQ(schedule.locate(run, 43, 0).rank, 0);
  EXPECT_EQ(schedule.locate(run, 43, 0).head, 7);
  EXPECT_EQ(schedule.locate(run, 43, 400).rank, 3);
}

}  // namespace
}  // namespace clearhead::detail::ampere
