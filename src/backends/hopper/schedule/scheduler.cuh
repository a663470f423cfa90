// One warp of each persistent block claims work items and hands them to the block's other warps.
#pragma once

#include "backends/gpu/warp_list.cuh"
#include "backends/gpu/work_list.cuh"
#include "backends/hopper/arguments.hpp"
#include "backends/hopper/ptx/sync.cuh"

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

  /// For a warp with nothing else to do.
  __device__ __forceinline__ bool wait_dozing(uint32_t n) {
    ring.filled[ring.slot(n)].doze(n / kSlots);
    return wait(n);
  }

  __device__ __forceinline__ void release(uint32_t n) { ring.release(n); }
};

/// Items are claimed as late as the loads allow, so that they start in the list's order. `claim` fills in the item
/// from a whole warp, and says whether there was one.
template <bool kWhenWanted = true, class Claim, class Follow>
__device__ __forceinline__ void hand_out(ItemQueue& queue, Claim claim, Follow follow_up) {
  for (uint32_t n = 0;; ++n) {
    if (kWhenWanted && n > 0) queue.wanted.doze(n - 1);
    Barrier& filled = queue.ring.acquire(n);
    WorkItem& item = queue.items[queue.ring.slot(n)];
    const bool found = claim(item);
    if (!found && lane_index() == 0) item.index = -1;
    filled.warp_arrives();
    if (!found) return;
    follow_up(item);
  }
}

__device__ __forceinline__ int next_number(gpu::WorkCounter& counter) {
  return uniform(lane_index() == 0 ? atomicAdd(&counter.next_item, 1) : 0);
}

/// For tiles of queries. A block's first item is its own, and the list's kernel lets this one start only once the
/// inputs are ready. So that item has to wait for the list only if the sequences are ragged and do not fit a warp.
/// The list counts heads from `first_head`.
__device__ __forceinline__ void schedule(ItemQueue& queue, const CommonArguments& arguments, TileShape shape,
                                         const gpu::WorkList& list, int first_head = 0) {
  const Params& params = arguments.params;
  const bool ragged = list.sorted != nullptr;
  bool first = true;
  acquire_early_inputs();
  const auto claim = [&](WorkItem& item) {
    for (bool found = false; !found; first = false, found = agreed(found)) {
      const bool by_lanes = first && gpu::fits_a_warp(params);
      if (!by_lanes && (ragged || !first || list.table == nullptr)) cudaGridDependencySynchronize();
      if (!first && list.table == nullptr) return false;
      const int number = first ? blockIdx.x : gridDim.x + next_number(*list.table);
      gpu::LaneListing own{};
      if (by_lanes) {
        own = gpu::list_in_warp(params, list);
      } else {
        own.run = ragged ? gpu::find_run(*list.table, number) : list.dense_run(params);
      }
      // By lanes, each has a run of its own. The vote shows ptxas that they leave together.
      const bool in_run =
          static_cast<uint32_t>(number - own.run.first_item) < own.run.sequences * own.run.tiles * list.heads;
      if (agreed(!by_lanes && !in_run)) return false;
      if (!in_run) continue;
      gpu::WorkPlace place = list.locate(own.run, number);
      place.head += first_head;
      if (by_lanes ? place.sequence == own.position : lane_index() == 0) {
        const gpu::ListedSequence listed =
            by_lanes ? gpu::ListedSequence{own.sequence, lane_index()} : listed_sequence(list, params, place.sequence);
        found = describe_item(item, list, listed, place, params.band, shape, false);
      }
    }
    return true;
  };
  hand_out(queue, claim, [](const WorkItem&) {});
}

/// For tiles of keys, whose places an earlier kernel has worked out to keep that code out of the instruction cache.
/// These items wait for earlier ones, so even the first comes from the counter: a block that is not running holds none.
/// With an Overlap, only the items after the leading ones wait for that kernel's end.
template <class Follow>
__device__ __forceinline__ void schedule_listed(ItemQueue& queue, const BackwardArguments& arguments, TileShape shape,
                                                Follow follow_up) {
  const gpu::WorkList& list = arguments.work;
  if (arguments.overlap.leading_heads == 0) {
    cudaGridDependencySynchronize();
  } else {
    acquire_early_inputs();
  }
  const auto claim = [&](WorkItem& item) {
    uint32_t block;  // read anew, or ptxas would spill the counter's address
    asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(block));
    gpu::WorkCounter& counter = arguments.counters[list.table == nullptr ? block : 0];
    const int count = counter.items;
    const int leading = counter.leading_items;
    for (bool found = false; !found; found = agreed(found)) {
      const int number = next_number(counter);
      if (agreed(number >= leading)) cudaGridDependencySynchronize();
      if (agreed(number >= count)) return false;
      if (lane_index() != 0) continue;
      // Past the L1 cache, which may have fetched this place with a leading one, before it was written.
      const gpu::WorkPlace& listed = arguments.places[number];
      const gpu::WorkPlace place{__ldcg(&listed.sequence), __ldcg(&listed.head), __ldcg(&listed.rank)};
      found = describe_item(item, list, listed_sequence(list, arguments.params, place.sequence), place,
                            arguments.params.band, shape, true);
    }
    return true;
  };
  hand_out(queue, claim, follow_up);
}

}  // namespace clearhead::detail::hopper
