// The query gradient of the heads in SavedSquares: their product with the keys. A persistent block takes one tile of
// queries after another, and each of its two computing warpgroups keeps the gradient of 64 in registers.
//
// With followers, it starts once every block of the backward has, so the items that it waits for are sure to be done.
#pragma once

#include "backends/hopper/backward/store_rows.cuh"
#include "backends/hopper/backward/tallies.cuh"
#include "backends/hopper/ptx/wgmma.cuh"
#include "backends/hopper/schedule/scheduler.cuh"

namespace clearhead::detail::hopper {

template <class T, int kDim>
struct QueryProduct {
  static constexpr int kQueries = kQueryGradientTile.queries;
  static constexpr int kKeys = kGroupRows;
  static constexpr int kGroups = kQueries / kGroupRows;
  static constexpr int kComputeWarps = 4 * kGroups;
  static constexpr int kThreads = 128 + 32 * kComputeWarps;
  static constexpr int kBlocksPerMultiprocessor = 1;
  static constexpr int kStages = kDim < 256 ? 5 : 4;  // what fits in shared memory
  static constexpr int kStepsOfClaim = 4;             // about as many as claiming an item takes

  struct Stage {
    SharedTile<kKeys, kGroupRows> squares[kGroups];
    SharedTile<kKeys, kDim> k;
  };

  struct Shared {
    Stage stages[kStages];
    SharedTile<kWarpRows, (kDim < 256 ? 1 : 2) * kPanelColumns> staged[kComputeWarps];
    bool ends_item[kStages];
    ItemQueue items;
    Ring<kStages> ring;
  };
  static_assert(sizeof(Shared) <= kSharedBytes, "the tiles do not fit in shared memory");

  const BackwardArguments& arguments;
  Shared& shared;

  __device__ __forceinline__ void run() const {
    const int warp = uniform(threadIdx.x / 32);
    if (threadIdx.x == 0) {
      shared.items.init(kComputeWarps + 1);
      shared.ring.init(1, kComputeWarps);
      publish_shared_stores();
    }
    acquire_early_inputs();
    __syncthreads();
    cudaTriggerProgrammaticLaunchCompletion();

    if (warp >= 4) return compute(warp / 4 - 1, warp - 4);
    if (warp == 0) schedule_saved();
    if (warp == 1) load();
    // The next kernel waits for this one alone.
    if (warp == 2 && blockIdx.x == 0) cudaGridDependencySynchronize();
  }

  __device__ __forceinline__ void schedule_saved() const {
    gpu::WorkList list = arguments.saved.work;
    list.heads = arguments.saved.heads();
    const Params& params = arguments.params;
    const auto claim = [&](WorkItem& item) {
      for (bool found = false; !found; found = agreed(found)) {
        const int number = next_number(*list.table);
        if (agreed(number >= list.table->items)) return false;
        const gpu::Run run = list.sorted != nullptr ? gpu::find_run(*list.table, number) : list.dense_run(params);
        if (lane_index() != 0) continue;
        const gpu::WorkPlace place = list.locate(run, number);
        found = describe_item(item, list, listed_sequence(list, params, place.sequence), place, params.band,
                              {kQueries, kKeys}, false);
      }
      return true;
    };
    hand_out(shared.items, claim, [](const WorkItem&) {});
  }

  /// The squares that the backward saved for one warpgroup's queries.
  struct Line {
    Range key_tiles;
    int origin;
    const gpu::TileBits* bits;  // under a mask

    __device__ __forceinline__ bool has(int key_tile) const {
      if (!key_tiles.contains(key_tile)) return false;
      return bits == nullptr || (bits[key_tile / gpu::kTilesPerWord].seen >> key_tile % gpu::kTilesPerWord & 1U) != 0;
    }
  };

  __device__ __forceinline__ Line line_of(const WorkItem& item, int group) const {
    const int tile = item.tile * kGroups + group;
    const Extent& queries = item.sequence.queries;
    if (tile * kGroupRows >= queries.length) return {};
    const int origin =
        arguments.saved.origin(arguments.saved.tiles.first_of(item.index, queries.start) + tile, item.head);
    if (!arguments.mask.given()) {
      return {contributors(arguments.params.band, item.sequence, {kGroupRows, kKeys}, tile), origin, nullptr};
    }
    const gpu::TileLine line = arguments.mask.tiles.of_queries.at(item.index, queries, tile, item.head);
    return {line.summary->span(), origin, line.bits};
  }

  __device__ __forceinline__ void await_squares(const WorkItem& item) const {
    await_count(arguments.tallies.saved_items(item, item.head / arguments.heads_per_item),
                ceil_div(item.sequence.keys.length, kKeys));
  }

  /// Key tiles go from last to first, and each lane looks at one of the next 32.
  __device__ __forceinline__ void load() const {
    uint32_t step = 0;
    for (uint32_t n = 0; shared.items.wait(n); ++n) {
      const WorkItem& item = shared.items[n];
      const Line upper = line_of(item, 0);
      const Line lower = line_of(item, 1);
      const int key_head = item.head / arguments.params.group();
      const int end = greater(upper.key_tiles.end, lower.key_tiles.end);
      const int begin = lesser(upper.key_tiles.empty() ? end : upper.key_tiles.begin,
                               lower.key_tiles.empty() ? end : lower.key_tiles.begin);
      const auto load_step = [&](int key_tile, int upper_square, int lower_square, bool last) {
        Barrier& landed = shared.ring.acquire(step);
        if (elected()) {
          Stage& stage = shared.stages[shared.ring.slot(step)];
          shared.ends_item[shared.ring.slot(step)] = last;
          landed.arrive_expecting(sizeof(Stage));
          load_once(stage.squares[0], arguments.saved.data + upper_square, landed);
          load_once(stage.squares[1], arguments.saved.data + lower_square, landed);
          copy_tile(stage.k, {arguments.k, item.index, item.sequence.keys, key_head, key_tile * kKeys}, landed);
        }
        ++step;
      };

      if (arguments.saved.followers != 0) await_squares(item);
      bool asked = false;
      for (int top = end - 1; agreed(top >= begin); top -= 32) {
        const uint32_t of_upper = __ballot_sync(kWholeWarp, upper.has(top - lane_index()));
        const uint32_t of_lower = __ballot_sync(kWholeWarp, lower.has(top - lane_index()));
        for (uint32_t left = of_upper | of_lower; left != 0; left &= left - 1) {
          const int lane = __ffs(left) - 1;
          const int key_tile = top - lane;
          if (!asked && key_tile - begin < kStepsOfClaim) {
            shared.items.wanted.warp_arrives();
            asked = true;
          }
          load_step(key_tile, (of_upper >> lane & 1U) != 0 ? upper.origin + key_tile : 0,
                    (of_lower >> lane & 1U) != 0 ? lower.origin + key_tile : 0, key_tile == begin);
        }
      }
      if (!asked) {  // these queries see nothing, and get zeros times zeros
        shared.items.wanted.warp_arrives();
        load_step(ceil_div(item.sequence.keys.length, kKeys), 0, 0, true);
      }
      shared.items.release(n);
    }
  }

  __device__ __forceinline__ void compute(int group, int warp) const {
    uint32_t step = 0;
    for (uint32_t n = 0; shared.items.wait(n); ++n) {
      Fragment<kDim> grad_q;
      for (bool add = false, last = false; !last; add = true, ++step) {
        const Stage& stage = shared.stages[shared.ring.slot(step)];
        shared.ring.wait(step);
        last = agreed(shared.ends_item[shared.ring.slot(step)]);
        multiply<T>(grad_q, columns_of(stage.squares[group]), columns_of(stage.k), add);
        await_products<0>(grad_q);
        shared.ring.release(step);
      }
      store_query_rows<T>(grad_q, shared.staged[warp], arguments, shared.items[n], warp);
      shared.items.release(n);
    }
    if (elected()) await_stores_read();
  }
};

}  // namespace clearhead::detail::hopper
