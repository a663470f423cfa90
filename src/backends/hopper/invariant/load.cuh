// The row-invariant forward's loading warps, for keys that lie in rows or in pages.
#pragma once

#include "backends/gpu/pages.cuh"
#include "backends/hopper/forward/probe.cuh"
#include "backends/hopper/forward/shared_memory.cuh"
#include "backends/hopper/invariant/arguments.hpp"
#include "backends/hopper/ptx/tma.cuh"

namespace clearhead::detail::hopper {

/// On a step that ends a segment but not its item. The forward has no other use for this flag.
inline constexpr uint32_t kEndsSegment = Step::kFinishes;

/// Brings an item's tiles of keys or values, from the last. A whole warp makes and uses it.
template <class Tile>
class KeyTiles {
 public:
  __device__ __forceinline__ KeyTiles(const InvariantArguments& arguments, const RowsMap& map, const WorkItem& item)
      : arguments_(arguments),
        pages_(arguments.params.pages),
        map_(map),
        table_(pages_, item.index),
        length_(item.sequence.keys.length),
        start_(map, item.index, item.sequence.keys, uniform(item.head / arguments.params.group()), 0) {
    if (arguments.params.paged()) next_page_ = page_of((item.streamed.end - 1) * Tile::kRows, 0);
  }

  /// acquire() waits for room, and returns the barrier that announces the tile.
  template <class Acquire>
  __device__ __forceinline__ Barrier& load(Tile& tile, int number, Acquire acquire,
                                           int panel_stride = Tile::kPanelBytes) {
    const int first_key = number * Tile::kRows;
    if (!arguments_.params.paged()) {
      Barrier& landed = acquire();
      if (elected()) load_tile(tile, start_.moved(first_key, 0), landed, panel_stride);
      return landed;
    }
    // Starting the copies takes most of a step, so the pages are asked for a step ahead.
    TilePlace own = place_of(next_page_, first_key, 0);
    next_page_ = page_of(first_key - Tile::kRows, 0);
    Barrier& landed = acquire();
    if (elected()) landed.arrive_expecting(Tile::kBytes);
    const int box_keys = arguments_.box_keys;
    for (int row = 0; row < Tile::kRows; row += kWarpSize * box_keys) {
      if (row != 0) own = place_of(page_of(first_key, row), first_key, row);
      const int own_row = row + lane_index() * box_keys;
      if (own_row < Tile::kRows) {
        copy_tile(reinterpret_cast<Tile&>(tile.bytes[own_row * Tile::kRowBytes]), own, landed, panel_stride);
      }
      __syncwarp();
    }
    return landed;
  }

 private:
  // Each lane takes one box of the tile, from `row` on.

  /// Negative outside the tile or the sequence.
  __device__ __forceinline__ int page_of(int first_key, int row) const {
    row += lane_index() * arguments_.box_keys;
    const bool used = row < Tile::kRows && Range{0, length_}.contains(first_key + row);
    return used ? table_[arguments_.page_size.quotient(first_key + row)] : -1;
  }

  /// A page counts as a sequence of its own, so slots past the length load as zeros.
  __device__ __forceinline__ TilePlace place_of(int page, int first_key, int row) const {
    const int key = first_key + row + lane_index() * arguments_.box_keys;
    const int slot = arguments_.page_size.rest(key);
    const bool present = gpu::is_in_cache(pages_, page);
    return {
        map_, present ? page : 0, {0, present ? lesser(length_ - (key - slot), pages_.size) : 0}, start_.head, slot};
  }

  const InvariantArguments& arguments_;
  const Pages& pages_;
  const RowsMap& map_;
  const gpu::PageRow table_;
  const int length_;
  const TilePlace start_;
  int next_page_ = -1;
};

/// Calls visit(step) for an item's tiles of keys, from the last.
template <class Visit>
__device__ __forceinline__ void for_each_tile(const WorkItem& item, int tile_keys, Visit visit) {
  for (int tile = item.streamed.end - 1;; --tile) {
    const Step step = key_step(item, tile, tile_keys);
    visit(step);
    if (step.is(Step::kLast)) return;
  }
}

template <class Shared>
__device__ __forceinline__ void load_queries_and_any_keys(Shared& shared, const InvariantArguments& arguments) {
  uint32_t steps = 0;
  for (uint32_t n = 0; shared.items.wait(n); ++n) {
    const WorkItem item = shared.items[n];  // a copy, since shared memory is slow to answer beside the products
    KeyTiles<SharedTile<Shared::kKeys, Shared::kKeyDim>> keys(arguments, arguments.k, item);
    Barrier& q_landed = shared.q_ring.acquire(n);
    if (elected()) {
      load_tile(shared.q_of(n),
                {arguments.q, item.index, item.sequence.queries, item.head, item.tile * Shared::kQueries}, q_landed);
    }
    for_each_tile(item, Shared::kKeys, [&](Step step) {
      if (nears_end(item, step)) shared.items.wanted.warp_arrives();
      if (!step.is(Step::kLast) && (step.tile & (arguments.segment_tiles - 1)) == 0) step.flags |= kEndsSegment;
      shared.notes_of(steps).write(step);
      Barrier& landed =
          keys.load(shared.k_of(steps), step.tile, [&]() -> Barrier& { return shared.k_ring.acquire(steps); });
      landed.warp_arrives();  // for the notes
      if (steps == 0) {       // all blocks start at once, so other tiles would only delay the first scores
        shared.q_ring.wait(0);
        shared.first_queries_landed.warp_arrives();
      }
      ++steps;
    });
    shared.items.release(n);
  }
}

template <class Shared>
__device__ __forceinline__ void load_any_values(Shared& shared, const InvariantArguments& arguments) {
  uint32_t steps = 0;
  for (uint32_t n = 0; shared.items.wait(n); ++n) {
    const WorkItem item = shared.items[n];
    KeyTiles<SharedTile<Shared::kKeys, Shared::kValueDim>> values(arguments, arguments.v, item);
    shared.first_queries_landed.wait(0);
    for_each_tile(item, Shared::kKeys, [&](const Step& step) {
      values.load(
          shared.v_of(steps), step.tile, [&]() -> Barrier& { return shared.v_ring.acquire(steps); },
          shared.v_panel_stride(steps));
      ++steps;
    });
    shared.items.release(n);
  }
}

/// forward/probe.cuh over pages: each lane takes its two rows from another one.
template <class Shared>
__device__ __forceinline__ void probe_paged_values(Shared& shared, const InvariantArguments& arguments) {
  const Pages& pages = arguments.params.pages;
  for (uint32_t n = 0; shared.items.wait_dozing(n); ++n) {
    WorkItem& item = shared.items.items[shared.items.ring.slot(n)];
    const int length = item.sequence.keys.length;
    const Range keys{item.streamed.begin * Shared::kKeys, lesser(item.streamed.end * Shared::kKeys, length)};
    const int entry =
        arguments.page_size.quotient(keys.begin + static_cast<int>(__umulhi(keys.size(), threadIdx.x << 27U)));
    WorkItem page{};
    page.index = keys.empty() ? -1 : gpu::PageRow(pages, item.index)[entry];
    page.head = item.head;
    page.streamed = {0, 1};
    page.sequence.keys.length = gpu::is_in_cache(pages, page.index) ? length - entry * pages.size : 0;
    const bool offset = values_share_offset<typename Shared::T, Shared::kValueDim>(arguments.params, page, pages.size);
    if (lane_index() == 0) item.sums_rounded = offset;
    shared.probed[shared.items.ring.slot(n)].warp_arrives();
    shared.items.release(n);
  }
}

}  // namespace clearhead::detail::hopper
