// A scheduling warp works out an item's steps, one in each lane, and queues them for the loading and writing warps.
// Those run beside the products, where a few hundred instructions would take longer than a step.
#pragma once

#include "backends/hopper/arguments.hpp"
#include "backends/hopper/ptx/sync.cuh"

namespace clearhead::detail::hopper {

/// Steps travel in batches, of which each item starts a new one. Under a mask they travel singly.
template <int kSlots, int kBatch>
class StepQueue {
 public:
  __device__ __forceinline__ void init(int reading_warps) { ring_.init(kWarpArrivals, reading_warps); }

  __device__ __forceinline__ void reserve(uint32_t batch) { ring_.acquire_dozing(batch); }

  /// After reserve. The batch is this lane's step.
  __device__ __forceinline__ void push(uint32_t batch, const Step& step, int lane) {
    if (lane_index() == lane) steps_[ring_.slot(batch)][0] = step;
    ring_.filled[ring_.slot(batch)].warp_arrives();
  }

  /// For the backward without a mask. `batches` counts those queued so far.
  template <bool kEdges>
  __device__ __forceinline__ void plan(const WorkItem& item, const BackwardArguments& arguments, TileShape shape,
                                       uint32_t& batches) {
    const QuerySteps steps{item, arguments.params.band, arguments.heads_per_item,
                           arguments.summing == Summing::finished};
    const int count = steps.count();
    if (count == 0) {
      reserve(batches);
      push(batches++, empty_step(item.sequence.queries.length, shape.queries, 0), 0);
      return;
    }
#pragma unroll 1
    for (int first = 0; first < count; first += kBatch, ++batches) {
      Barrier& filled = ring_.acquire_dozing(batches);
      if (lane_index() < lesser(kBatch, count - first)) {
        Step step = steps.at(first + lane_index(), shape);
        if (kEdges) step = with_edges(step, arguments.params.band, item.sequence, shape, step.tile, item.tile);
        steps_[ring_.slot(batches)][lane_index()] = step;
      }
      filled.warp_arrives();
    }
  }

  /// `position` is the reading warp's place in the queue, from 0.
  __device__ __forceinline__ Step next(uint32_t& position, bool singly) {
    const uint32_t batch = position / kBatch;
    if (position % kBatch == 0) ring_.wait(batch);
    const Step step = steps_[ring_.slot(batch)][position % kBatch];
    position = singly || agreed(step.is(Step::kLast)) ? (batch + 1) * kBatch : position + 1;
    if (position % kBatch == 0) ring_.release(batch);
    return step;
  }

 private:
  Step steps_[kSlots][kBatch];
  Ring<kSlots> ring_;
};

inline constexpr int kMaskedQueueSlots = 8;

template <Variant kVariant>
__device__ __forceinline__ bool has_mask(const CommonArguments& arguments) {
  return always_masked(kVariant) || (kVariant == Variant::general && arguments.mask.given());
}

}  // namespace clearhead::detail::hopper
