// How items are claimed, and how a warpgroup loads their rows and streams their keys and values.
#pragma once

#include "backends/hopper/wide/shared_memory.cuh"
#include "core/pages.hpp"

namespace clearhead::detail::hopper::wide {

template <Use kUse = Use::again>
__device__ __forceinline__ void copy_panel(Panel& target, const TilePlace& place, int panel, Barrier& landed) {
  copy_box<kUse>(target.bytes, place, panel * kPanelColumns, landed);
}

__device__ __forceinline__ void prefetch_panel(const TilePlace& place, int panel) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(place.descriptor),
               "r"(panel * kPanelColumns), "r"(place.row), "r"(place.head), "r"(kClaimedRows), "r"(place.end));
}

/// An item's rows of q or grad_out.
__device__ __forceinline__ TilePlace place_of_rows(const CommonArguments& arguments, const RowsMap& map,
                                                   const Item& item) {
  const Extent& queries = item.sequence.queries;
  if (arguments.work.tiling.by_heads) return {map, item.index, {item.head, item.rows}, queries.start + item.query, 0};
  return {map, item.index, queries, item.head, item.query};
}

/// A warp makes the piece's next item the block's n-th, and has the L2 cache fetch what that needs first. This comes
/// shortly before the end of the item before, so that no block sits on an item while others have none.
template <bool kScatters = false, class Memory, class Arguments>
__device__ __forceinline__ void claim_item(Memory& shared, const Arguments& arguments, uint32_t n) {
  Piece* piece = arguments.work.pieces + arguments.piece;
  int number = 0;
  if (lane_index() == 0) number = piece->item_after(atomicAdd(&piece->claimed_items, 1));
  number = uniform(number);
  Barrier& filled = shared.item_ring.acquire(n);
  Item& item = shared.items[n % Memory::kItems];
  if (lane_index() < sizeof(Item) / sizeof(int)) {
    const int* words = reinterpret_cast<const int*>(arguments.work.items + number);
    reinterpret_cast<int*>(&item)[lane_index()] = number != Item::kNone ? words[lane_index()] : Item::kNone;
  }
  if constexpr (kScatters) {
    __syncwarp();
    if (arguments.scatter.in_phase && lane_index() == 0 && n > 0 && item.slots > 0) {
      const unsigned taken = (__ldcg(&piece->steps_taken) + gridDim.x / 2) / gridDim.x;
      item.first_step = static_cast<int>((taken + 1) % item.steps());  // the item before has a step to go
    }
  }
  filled.warp_arrives();
  if (n == 0 || agreed(item.slots <= 0)) return;
  if (arguments.work.tiling.gathers) {
    const MaskLists& lists = arguments.params.mask_lists;
    const int entry = item.first / lists.block_keys + lane_index() * kWarpSize;
    if (entry < lists.entries) asm volatile("prefetch.global.L2 [%0];" ::"l"(item.list + entry));
    return;  // its rows would push keys and sums out of the cache
  }
  const auto prefetch = [&](const RowsMap& map, int panels) {
    const TilePlace place = place_of_rows(arguments, map, item);
#pragma unroll 1
    for (int panel = 0; panel < panels; ++panel) prefetch_panel(place, panel);
  };
  if (elected()) {
    prefetch(arguments.q, arguments.key_panels);
    if constexpr (Memory::kBackward) prefetch(arguments.grad_out, arguments.value_panels);
  }
  __syncwarp();
}

/// The whole warpgroup calls each of these. Its warps take turns at a tile's panels, since one alone is too slow.
/// With kCopiesRows, eight lanes copy each key's row, and a thread has four of those.
template <class Memory, class Arguments, bool kCopiesRows>
class Loader {
 public:
  __device__ __forceinline__ Loader(Memory& shared, const Arguments& arguments, int warp)
      : shared_(shared), arguments_(arguments), warp_(warp) {}

  __device__ __forceinline__ void load_queries(const Item& item) {
    Barrier& landed = shared_.rows_ring.acquire(items_++);
    if (elected()) {
      const TilePlace place = place_of_rows(arguments_, arguments_.q, item);
      landed.arrive_expecting(kPanelBytes * copy_panels(Memory::kQueries, place, 0, arguments_.key_panels, landed));
    }
    __syncwarp();
  }

  /// The backward's queries and grad_out. Each panel follows the last item's as soon as that is released.
  __device__ __forceinline__ void load_row_panels(const Item& item) {
    constexpr Use kUse = kCopiesRows ? Use::once : Use::again;
    const TilePlace queries = place_of_rows(arguments_, arguments_.q, item);
    const TilePlace gradients = place_of_rows(arguments_, arguments_.grad_out, item);
#pragma unroll 1
    for (int panel = warp_; panel < arguments_.row_panels(); panel += kGroupWarps) {
      Barrier& landed = shared_.row_panels[panel].acquire(items_);
      const bool of_queries = panel < arguments_.key_panels;
      const bool of_gradients = panel < arguments_.value_panels;
      if (elected()) {
        if (of_gradients) copy_panel<kUse>(shared_.panels[Memory::kGradOut + panel], gradients, panel, landed);
        if (of_queries) copy_panel<kUse>(shared_.panels[Memory::kQueries + panel], queries, panel, landed);
        landed.arrive_expecting(of_queries && of_gradients ? 2 * kPanelBytes : kPanelBytes);
      }
      __syncwarp();
    }
    ++items_;
  }

  /// With kCopiesRows, `key` is that of the step's lane_slot.
  __device__ __forceinline__ void stream(const Item& item, int step, int key, bool values) {
    if constexpr (kCopiesRows) {
      const Params& params = arguments_.params;
      copy_rows(values ? params.v : params.k, values ? params.value_dim : params.key_dim, item, key);
    } else {
      const TilePlace place(values ? arguments_.v : arguments_.k, item.index, item.sequence.keys, item.key_head,
                            item.first + step * kTile);
      const int panels = values ? arguments_.value_panels : arguments_.key_panels;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Barrier& landed = shared_.halves[half].acquire(entries_);
        if (elected()) {
          const int end = half == 0 ? lesser(panels, kHalfPanels) : panels;
          landed.arrive_expecting(kPanelBytes *
                                  copy_panels(Memory::tile_of(entries_), place, half * kHalfPanels, end, landed));
        }
        __syncwarp();
      }
    }
    ++entries_;
  }

  __device__ __forceinline__ void finish() const {
    if (kCopiesRows) asm volatile("cp.async.wait_all;" ::: "memory");
  }

 private:
  static constexpr int kRowsEach = 4;
  static constexpr int kUnitBytes = 16;

  /// Returns how many this warp has copied. They may land before it arrives at the barrier, which stays open until
  /// then.
  __device__ __forceinline__ int copy_panels(int target, const TilePlace& place, int begin, int end,
                                             Barrier& landed) const {
    int count = 0;
#pragma unroll 1
    for (int panel = begin + warp_; panel < end; panel += kGroupWarps, ++count) {
      copy_panel(shared_.panels[target + panel], place, panel, landed);
    }
    return count;
  }

  /// Missing keys and columns become zeros.
  __device__ __forceinline__ void copy_rows(const Rows& tensor, int dim, const Item& item, int key) const {
    KeyPlace place{item.index, item.sequence.keys.start + greater(key, 0)};
    if (!Memory::kBackward) place = place_of_key(arguments_.params, item.index, item.sequence, greater(key, 0));
    const int64_t offset = tensor.offset(place.block, item.key_head, place.row);
    const uint32_t present = __ballot_sync(kWholeWarp, key >= 0);
    const auto tile = static_cast<uint32_t>(__cvta_generic_to_shared(&shared_.panels[Memory::tile_of(entries_)]));
    const int unit = lane_index() % 8;
    const std::uint16_t* sources[kRowsEach];
    uint32_t targets[kRowsEach];
    int columns[kRowsEach];
#pragma unroll
    for (int i = 0; i < kRowsEach; ++i) {
      const int row = kRowsEach * i + lane_index() / 8;
      sources[i] = static_cast<const std::uint16_t*>(tensor.data) + __shfl_sync(kWholeWarp, offset, row) + unit * 8;
      targets[i] = i < 2 ? tile + (warp_first_row() + row) * kPanelRowBytes + (unit ^ row) * kUnitBytes
                         : targets[i - 2] + 8 * kPanelRowBytes;
      columns[i] = (present >> row & 1U) != 0 ? dim - unit * 8 : 0;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Barrier& landed = shared_.halves[half].acquire(entries_);
#pragma unroll
      for (int panel = half * kHalfPanels; panel < (half == 0 ? kHalfPanels : kNinth + 1); ++panel) {
        if (panel * kPanelColumns >= dim) break;
#pragma unroll
        for (int i = 0; i < kRowsEach; ++i) {
          asm volatile(
              "{ .reg .pred p; setp.le.s32 p, %2, %3; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p; }" ::"r"(
                  targets[i] + panel * kPanelBytes),
              "l"(sources[i] + panel * kPanelColumns), "r"(columns[i]), "r"(panel * kPanelColumns)
              : "memory");
        }
      }
      ptx::cp_async_mbarrier_arrive_noinc(&landed.state);
    }
  }

  Memory& shared_;
  const Arguments& arguments_;
  const int warp_;
  uint32_t items_ = 0;
  uint32_t entries_ = 0;
};

}  // namespace clearhead::detail::hopper::wide
