// The order in which blocks take their tiles under a mask, whose lines may be as uneven as they like.
//
// A unit is the query heads that share a tile of keys. Tiles go unit by unit in their natural order, which suits the L2
// cache, but one that would then end too late moves ahead. A tile of keys that would take too long even so is split.
#pragma once

#include "backends/gpu/mask_tiles.hpp"
#include "backends/gpu/work_list.hpp"

namespace clearhead::detail::gpu {

struct alignas(8) MaskedItem {
  int sequence;
  int head;  // the unit for a tile of keys, and the query head for a tile of queries
  int tile;
  int slot;     // of a split tile's partial sums, or -1
  Range steps;  // for a tile of keys: among its seen tiles, each counted once for each head
  int run;      // there too: how many heads take each tile in a row; see hopper::QuerySteps
};

/// One tile of one unit.
struct alignas(16) MaskedEntry {
  int sequence;  // -1 for an unused number
  int tile;
  int steps;
  int chain;  // the first of the tiles up to this one that start, and reach each tile across, in their natural order
};

/// Each slot's owner. The first slot of a split tile has the count of all its slots, and the others 0.
struct SplitTile {
  int sequence;
  int head;
  int tile;
  int slots;
};

struct MaskedCounter : WorkCounter {
  int slots;
};

struct MaskedWork {
  bool over_keys = false;
  int unit_heads = 1;
  int blocks = 1;         // that run at once
  bool in_order = false;  // each sequence's tiles of a unit, since one may wait for those before it
  int most_slots = 0;     // 0 if tiles are never split
  int units = 0;
  int64_t most_items = 0;
  MaskedCounter* counter = nullptr;
  MaskedItem* items = nullptr;
  MaskedEntry* entries = nullptr;  // [units, numbers]
  std::uint8_t* starts = nullptr;  // likewise; when each should start, in parts of the whole time
  SplitTile* splits = nullptr;

  /// The counter's leading_items are those before the first item of a later unit than these. They are none unless they
  /// have at least so many steps.
  int leading_units = 0;
  int64_t leading_steps = 0;

  /// The heads of a tile of queries share one element of `items`.
  CLEARHEAD_HOST_DEVICE MaskedItem item_at(int number) const {
    if (over_keys) return items[number];
    MaskedItem item = items[number / unit_heads];
    item.head = item.head * unit_heads + number % unit_heads;
    return item;
  }
};

/// `work` arrives with its first four members set.
MaskedWork place_masked_work(const Params& params, const MaskTiles& tiles, MaskedWork work, bool splits,
                             WorkspaceCursor& workspace);

/// After classify_tiles. Invalid lengths leave no work.
void order_masked_work(const Params& params, const MaskTiles& tiles, const MaskedWork& work, const Launch& launch);

}  // namespace clearhead::detail::gpu
