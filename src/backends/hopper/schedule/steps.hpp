// A work item is one resident tile, and its steps are the tiles of the other side that stream past it.
#pragma once

#include "backends/gpu/work_list.hpp"
#include "backends/hopper/shapes.hpp"
#include "core/visibility.hpp"

namespace clearhead::detail::hopper {

using gpu::rows_of_tile;
using gpu::tiles_inside;

struct WorkItem {
  Sequence sequence;
  int index;  // of the sequence; negative when no work is left
  int head;   // as the work list counts heads
  int tile;
  Range streamed;  // the other side's tiles that positions leave visible
  Range whole;     // those of them in which positions hide nothing
  Range steps;     // under a mask; see gpu::MaskedItem
  int run;         // likewise
  union {
    int slot;           // likewise
    bool sums_rounded;  // in the forward; see probe.cuh
  };
};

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

/// Fails for a rank past the sequence's own tiles.
CLEARHEAD_HOST_DEVICE bool describe_item(WorkItem& item, const gpu::WorkList& list, const gpu::ListedSequence& listed,
                                         gpu::WorkPlace place, const Band& band, TileShape shape, bool over_keys) {
  item.sequence = listed.sequence;
  item.index = listed.index;
  item.head = place.head;
  // Under causality the first keys and the last queries cost the most.
  const int tiles = list.tiles_of(item.sequence);
  item.tile = over_keys ? place.rank : tiles - 1 - place.rank;
  if (place.rank >= tiles) return false;
  find_steps(item, band, shape, over_keys);
  return true;
}

CLEARHEAD_HOST_DEVICE gpu::ListedSequence listed_sequence(const gpu::WorkList& list, const Params& params,
                                                          int position) {
  if (list.sorted != nullptr) return list.sorted[position];
  Params dense;  // with no lengths, so that the code for those is left out
  dense.align = params.align;
  dense.placements = params.placements;
  dense.queries.rows = params.queries.rows;
  dense.keys.rows = params.keys.rows;
  return {sequence_of(dense, position), position};
}

/// The key tiles whose items add to a query tile's gradient, without a mask.
CLEARHEAD_HOST_DEVICE Range contributors(const Band& band, const Sequence& sequence, TileShape shape, int query_tile) {
  return Visibility(band, sequence).keys_of_any(rows_of_tile(query_tile, shape.queries)).tiles(shape.keys);
}

/// A query tile with a single contributor needs no sum: that item stores its gradient itself.
CLEARHEAD_HOST_DEVICE bool stored_directly(Range key_tiles) {
  return key_tiles.size() == 1;
}

struct alignas(16) Step {
  enum Flag : uint32_t {
    kLast = 1,            // of its item
    kCut = 2,             // positions hide some of its scores, and no Edges say which
    kMasked = 4,          // the mask does
    kStoredDirectly = 8,  // see stored_directly
    kFinishes = 16,       // its item is the last of several to add to this query tile, and rounds the sum
    kAddsToZeros = 32,    // see MaskedSum
    kSaved = kFinishes,   // in a kernel that sums nothing; see SavedSquares
  };

  int tile;
  int head;  // the query head
  int rank;  // in the backward, how many lower key tiles add to this query tile
  uint32_t flags;

  CLEARHEAD_HOST_DEVICE bool is(uint32_t any_of) const { return (flags & any_of) != 0; }
};

/// What positions hide of a step's tile, in the simple form that it takes without chunks. It travels in the upper bits
/// of Step::flags, and spares the computing warps most of their index arithmetic.
struct Edges {
  int keys;    // hidden at the tile's end
  int ahead;   // diagonals hidden at the corner of the first query and the last key
  int behind;  // and at the opposite corner

  static constexpr uint32_t kBits = ~63U;

  CLEARHEAD_HOST_DEVICE static Edges of(uint32_t flags) {
    return {static_cast<int>(flags >> 6U & 255U), static_cast<int>(flags >> 14U & 511U),
            static_cast<int>(flags >> 23U)};
  }

  /// A key is visible if its index in the tile, less the query's, is between these.
  CLEARHEAD_HOST_DEVICE int least(TileShape tile) const { return 1 - tile.queries + behind; }
  CLEARHEAD_HOST_DEVICE int most(TileShape tile) const { return tile.keys - 1 - ahead; }

  /// Whether one edge hides the whole square of this size that starts at this query and key of the tile.
  CLEARHEAD_HOST_DEVICE bool hide_square(TileShape tile, int query, int key, int size) const {
    return key >= tile.keys - keys || key - query - size >= most(tile) || key - query + size <= least(tile);
  }

  CLEARHEAD_HOST_DEVICE uint32_t flags() const {
    return static_cast<uint32_t>(keys) << 6U | static_cast<uint32_t>(ahead) << 14U |
           static_cast<uint32_t>(behind) << 23U;
  }
};

/// Replaces kCut with Edges where they can say the same. They do not hide queries past the sequence's end, whose rows
/// load as zeros and add nothing to any result.
CLEARHEAD_HOST_DEVICE Step with_edges(Step step, const Band& band, const Sequence& sequence, TileShape shape,
                                      int query_tile, int key_tile) {
  if (!step.is(Step::kCut) || band.chunk != 0) return step;
  const int64_t diagonals = shape.queries + shape.keys - 1;
  const int64_t centre = int64_t{query_tile} * shape.queries + sequence.shift() - int64_t{key_tile} * shape.keys;
  const auto clamp = [](int64_t count, int64_t most) {
    return static_cast<int>(lesser(greater<int64_t>(count, 0), most));
  };
  const Edges edges{clamp(int64_t{key_tile + 1} * shape.keys - sequence.keys.length, shape.keys),
                    clamp(shape.keys - 1 - centre - band.right, diagonals),
                    clamp(shape.queries - 1 + centre - band.left, diagonals)};
  step.flags = (step.flags & ~Step::kCut) | edges.flags();
  return step;
}

CLEARHEAD_HOST_DEVICE uint32_t hiding_flags(const WorkItem& item, int tile) {
  return item.whole.contains(tile) ? 0U : Step::kCut;
}

/// An item with nothing to see gets one step just past the streamed side's end, which yields its zeros.
CLEARHEAD_HOST_DEVICE Step empty_step(int streamed_length, int tile_rows, int head) {
  return {ceil_div(streamed_length, tile_rows), head, 0, Step::kLast | Step::kCut | Step::kStoredDirectly};
}

/// Without a mask, the forward's steps are the key tiles from streamed.end - 1 down.
CLEARHEAD_HOST_DEVICE Step key_step(const WorkItem& item, int tile, int tile_keys) {
  if (tile < item.streamed.begin) return empty_step(item.sequence.keys.length, tile_keys, item.head);
  return {tile, item.head, 0, hiding_flags(item, tile) | (tile == item.streamed.begin ? Step::kLast : 0U)};
}

/// When to ask for the next item, whose claim takes several steps beside the products. True for one of an item's
/// key_steps: the third from the end, or the first if there are fewer.
CLEARHEAD_HOST_DEVICE bool nears_end(const WorkItem& item, const Step& step) {
  return item.streamed.empty() || step.tile == lesser(item.streamed.begin + 2, item.streamed.end - 1);
}

/// The backward's steps without a mask: query tiles from last to first, for each of the item's query heads.
struct QuerySteps {
  const WorkItem& item;
  const Band& band;
  int heads;  // for each item
  bool finishes_sums;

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

  CLEARHEAD_HOST_DEVICE Step at(int number, TileShape shape) const {
    Step step{tile(number), head(number), 0, hiding_flags(item, tile(number))};
    const Range key_tiles = contributors(band, item.sequence, shape, step.tile);
    if (stored_directly(key_tiles)) step.flags |= Step::kStoredDirectly;
    step.rank = item.tile - key_tiles.begin;
    if (finishes_sums && step.rank > 0 && item.tile == key_tiles.end - 1) step.flags |= Step::kFinishes;
    if (number == count() - 1) step.flags |= Step::kLast;
    return step;
  }
};

}  // namespace clearhead::detail::hopper
