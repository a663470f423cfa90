// How a block finds its tile.
#pragma once

#include "backends/ampere/shapes.hpp"
#include "backends/gpu/masked_work.hpp"
#include "backends/gpu/work_list.cuh"
#include "backends/mma/instructions.cuh"
#include "core/visibility.hpp"

namespace clearhead::detail::ampere {

struct WorkItem {
  Sequence sequence;
  int index;  // of the sequence; negative when no work is left
  int head;
  int rank;
};

static_assert(sizeof(WorkItem) <= kWorkItemBytes);

using gpu::tiles_inside;

/// One warp calls this. Items that are claimed in order cannot deadlock by waiting for earlier ones.
__device__ __forceinline__ int claim_item(gpu::WorkCounter* table) {
  if (table == nullptr) return static_cast<int>(blockIdx.x);
  return __shfl_sync(gpu::kWholeWarp, threadIdx.x == 0 ? atomicAdd(&table->next_item, 1) : 0, 0);
}

/// One warp calls this.
__device__ __forceinline__ WorkItem find_work(const Params& params, const gpu::WorkList& list) {
  const bool ragged = list.sorted != nullptr;
  // Empty sequences leave many blocks over, which need not queue for the counter.
  if (ragged && blockIdx.x >= list.table->items) return {.index = -1};
  while (true) {
    const int item = claim_item(list.table);
    gpu::Run run = list.dense_run(params);
    if (ragged) {
      run = gpu::find_run(*list.table, item);
      if (item >= list.table->items) return {.index = -1};
    }
    const gpu::WorkPlace place = list.locate(run, item);
    if (!ragged) return {sequence_of(params, place.sequence), place.sequence, place.head, place.rank};
    const gpu::ListedSequence listed = list.sorted[place.sequence];
    if (place.rank < list.tiles_of(listed.sequence)) return {listed.sequence, listed.index, place.head, place.rank};
  }
}

/// One warp calls this.
__device__ __forceinline__ WorkItem find_masked_work(const Params& params, const gpu::WorkList& list,
                                                     const gpu::MaskedWork& work) {
  if (blockIdx.x >= work.counter->items) return {.index = -1};
  const gpu::MaskedItem item = work.item_at(claim_item(work.in_order ? work.counter : nullptr));
  const Sequence sequence = sequence_of(params, item.sequence);
  return {sequence, item.sequence, item.head, work.over_keys ? item.tile : list.tiles_of(sequence) - 1 - item.tile};
}

/// The whole block calls this. The item stays in shared memory, where it costs no registers.
template <bool kTakesMasks, class Arguments>
__device__ __forceinline__ const WorkItem& take_work(const Arguments& arguments, WorkItem& slot) {
  if (threadIdx.x < gpu::kWarpSize) {
    const WorkItem item = kTakesMasks && arguments.params.masked()
                              ? find_masked_work(arguments.params, arguments.schedule, arguments.masked_work)
                              : find_work(arguments.params, arguments.schedule);
    if (threadIdx.x == 0) slot = item;
  }
  __syncthreads();
  return slot;
}

}  // namespace clearhead::detail::ampere
