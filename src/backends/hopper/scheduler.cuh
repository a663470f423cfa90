// One warp of each persistent block claims work items and hands them to the block's other warps.
#pragma once

#include "backends/gpu/work_list.cuh"
#include "backends/hopper/arguments.hpp"
#include "backends/hopper/sync.cuh"

namespace clearhead::detail::hopper {

struct ItemQueue {
  static constexpr int kSlots = 4;

  WorkItem items[kSlots];
  Ring<kSlots> ring;
  Barrier wanted;  // the loading warp is nearly through its item

  __device__ __forceinline__ void init(int reading_warps) {
    ring.init(kWarpArrivals, reading_warps);
    wanted.init(kWarpArrivals);
  }

  __device__ __forceinline__ const WorkItem& operator[](uint32_t n) const { return items[ring.slot(n)]; }

  /// Waits for item n, and says whether there is one.
  __device__ __forceinline__ bool wait(uint32_t n) {
    ring.wait(n);
    return agreed((*this)[n].index >= 0);
  }

  __device__ __forceinline__ void release(uint32_t n) { ring.release(n); }
};

/// Items are claimed as late as the loads allow, so that they start in the list's order. The backward's items wait
/// for earlier ones, so there even the first comes from the counter: a block that is not running holds no item.
template <bool kOverKeys, class Follow>
__device__ __forceinline__ void schedule(ItemQueue& queue, const CommonArguments& arguments, TileShape shape,
                                         Follow follow_up) {
  const gpu::WorkList& list = arguments.work;
  const bool ragged = list.sorted != nullptr;
  bool first_is_own = !kOverKeys;

  for (uint32_t n = 0;; ++n) {
    if (n > 0) queue.wanted.doze(n - 1);
    Barrier& filled = queue.ring.acquire(n);
    WorkItem& item = queue.items[queue.ring.slot(n)];

    bool found = false;
    while (!found) {
      if (ragged || !first_is_own) cudaGridDependencySynchronize();
      int number = blockIdx.x;
      if (!first_is_own) {
        if (list.table == nullptr) break;
        if (lane_index() == 0) number = atomicAdd(&list.table->next_item, 1) + (kOverKeys ? 0 : gridDim.x);
        number = uniform(number);
      }
      first_is_own = false;

      const gpu::Run run = ragged ? gpu::find_run(*list.table, number) : list.dense_run(arguments.params);
      if (number - run.first_item >= run.sequences * run.tiles * list.heads) break;
      const gpu::WorkPlace place = list.locate(run, number);
      if (lane_index() == 0) {
        item.sequence = ragged ? list.sorted[place.sequence].sequence : sequence_of(arguments.params, place.sequence);
        item.index = ragged ? list.sorted[place.sequence].index : place.sequence;
        item.head = place.head;
        // Under causality the first keys and the last queries cost the most.
        const int tiles = list.tiles_of(item.sequence);
        item.tile = kOverKeys ? place.rank : tiles - 1 - place.rank;
        found = place.rank < tiles;
        if (found) find_steps(item, arguments.params.band, shape, kOverKeys);
      }
      found = uniform(found);
    }

    if (!found && lane_index() == 0) item.index = -1;
    filled.warp_arrives();
    if (!found) return;
    follow_up(item);
  }
}

}  // namespace clearhead::detail::hopper
