// A work item is one resident tile, and its steps are the tiles of the other side that stream past it.
#pragma once

#include "backends/hopper/shapes.hpp"
#include "core/visibility.hpp"

namespace clearhead::detail::hopper {

using gpu::MaskSummary;
using gpu::TileState;

struct WorkItem {
  Sequence sequence;
  int index;  // of the sequence; negative when no work is left
  int head;   // as the work list counts heads
  int tile;
  Range streamed;  // the other side's tiles that positions leave visible
  Range whole;     // those of them in which positions hide nothing
};

CLEARHEAD_HOST_DEVICE Range rows_of_tile(int tile, int size) {
  return {tile * size, (tile + 1) * size};
}

CLEARHEAD_HOST_DEVICE Range tiles_inside(Range rows, int size) {
  return rows.empty() ? Range{} : Range{ceil_div(rows.begin, size), rows.end / size};
}

/// Fills in `streamed` and `whole`.
CLEARHEAD_HOST_DEVICE void find_steps(WorkItem& item, const Band& band, TileShape shape, bool over_keys) {
  const Visibility visibility(band, item.sequence);
  if (over_keys) {
    const Range keys = rows_of_tile(item.tile, shape.keys);
    item.streamed = visibility.queries_of_any(keys).tiles(shape.queries);
    // Rows past the last key load as zeros, but their scores still have to be hidden.
    item.whole =
        keys.end > item.sequence.keys.length ? Range{} : tiles_inside(visibility.queries_of_all(keys), shape.queries);
  } else {
    const Range queries = rows_of_tile(item.tile, shape.queries);
    item.streamed = visibility.keys_of_any(queries).tiles(shape.keys);
    item.whole = tiles_inside(visibility.keys_of_all(queries), shape.keys);
  }
}

/// The key tiles whose items add to a query tile's gradient, before the boolean mask.
CLEARHEAD_HOST_DEVICE Range contributors(const Band& band, const Sequence& sequence, TileShape shape, int query_tile) {
  return Visibility(band, sequence).keys_of_any(rows_of_tile(query_tile, shape.queries)).tiles(shape.keys);
}

/// A query tile with a single contributor needs no sum: that item stores its gradient itself.
CLEARHEAD_HOST_DEVICE bool stored_directly(const Params& params, Range key_tiles) {
  return key_tiles.size() == 1 && params.mask.data == nullptr;
}

struct alignas(16) Step {
  enum Flag : uint32_t {
    kLast = 1,            // of its item
    kCut = 2,             // positions hide some of its scores
    kMasked = 4,          // the mask does
    kStoredDirectly = 8,  // see stored_directly
    kClaimsNext = 16,     // when this step is loaded, it is time to claim the next item
  };

  int tile;
  int head;  // the query head
  int rank;  // in the backward, how many lower key tiles add to this query tile
  uint32_t flags;

  CLEARHEAD_HOST_DEVICE bool is(uint32_t any_of) const { return (flags & any_of) != 0; }
};

CLEARHEAD_HOST_DEVICE uint32_t hiding_flags(const WorkItem& item, int tile, TileState state) {
  return (item.whole.contains(tile) ? 0U : Step::kCut) | (state == TileState::partial ? Step::kMasked : 0U);
}

/// An item with nothing to see gets one step just past the streamed side's end, which yields its zeros.
CLEARHEAD_HOST_DEVICE Step empty_step(int streamed_length, int tile_rows, int head) {
  return {ceil_div(streamed_length, tile_rows), head, 0,
          Step::kLast | Step::kCut | Step::kStoredDirectly | Step::kClaimsNext};
}

/// The forward's steps: key tiles from last to first, without those that the mask hides.
template <bool kMasked, class Visit>
CLEARHEAD_HOST_DEVICE void for_each_key_tile(const WorkItem& item, const MaskSummary& mask, int tile_keys,
                                             Visit visit) {
  int tile = item.streamed.end;
  TileState state = TileState::visible;
  const auto advance = [&] {
    do {
      if (--tile < item.streamed.begin) return false;
      if constexpr (kMasked) state = mask.at(item.index, item.head, item.tile, tile);
    } while (state == TileState::hidden);
    return true;
  };

  bool more = advance();
  do {
    Step step{tile, item.head, 0, hiding_flags(item, tile, state)};
    if (more) {
      more = advance();
      if (!more) step.flags |= Step::kLast;
    } else {
      step = empty_step(item.sequence.keys.length, tile_keys, item.head);
    }
    visit(step);
  } while (more);
}

/// The backward's steps, before the mask: query tiles from last to first, for each of the item's query heads.
struct QuerySteps {
  const WorkItem& item;
  const MaskSummary& mask;
  const Band& band;
  int heads;  // for each item

  /// Items that start together at the same tile share their queries in the cache by taking all heads of each tile.
  /// Under a window they start at different tiles, and follow each other most closely head by head.
  CLEARHEAD_HOST_DEVICE bool head_by_head() const { return band.left < item.sequence.queries.length / 2; }

  CLEARHEAD_HOST_DEVICE int count() const { return item.streamed.size() * heads; }
  CLEARHEAD_HOST_DEVICE int tile(int number) const {
    return item.streamed.end - 1 - (head_by_head() ? number % item.streamed.size() : number / heads);
  }
  CLEARHEAD_HOST_DEVICE int head(int number) const {
    return item.head * heads + (head_by_head() ? number / item.streamed.size() : number % heads);
  }
  CLEARHEAD_HOST_DEVICE TileState state(int number) const {
    return mask.at(item.index, head(number), tile(number), item.tile);
  }

  /// Unless the problem is deterministic, all that matters of the rank is whether it is 0.
  CLEARHEAD_HOST_DEVICE Step at(int number, const Params& params, TileShape shape) const {
    Step step{tile(number), head(number), 0, hiding_flags(item, tile(number), state(number))};
    const Range key_tiles = contributors(band, item.sequence, shape, step.tile);
    if (stored_directly(params, key_tiles)) step.flags |= Step::kStoredDirectly;
    if (mask.states == nullptr) {
      step.rank = item.tile - key_tiles.begin;
    } else {
      for (int lower = item.tile - 1; lower >= key_tiles.begin && (step.rank == 0 || params.deterministic); --lower) {
        step.rank += mask.at(item.index, step.head, step.tile, lower) != TileState::hidden ? 1 : 0;
      }
    }
    return step;
  }
};

}  // namespace clearhead::detail::hopper
