// Which tiles a single query or key reaches under a mask. A kernel's tile is whole if all its members cover it.
#pragma once

#include "backends/gpu/mask_tiles.hpp"

namespace clearhead::detail::gpu {

/// Of one word's tiles, those that a member sees some of, and those that it sees all of.
struct TileCover {
  int first_tile;
  int shift;  // a tile's size is two to this power
  uint32_t touched = 0;
  uint32_t covered = 0;

  CLEARHEAD_HOST_DEVICE int size() const { return 1 << shift; }
  CLEARHEAD_HOST_DEVICE Range window() const { return {first_tile << shift, (first_tile + kTilesPerWord) << shift}; }

  CLEARHEAD_HOST_DEVICE uint32_t bits_of(Range tiles) const {
    return static_cast<uint32_t>(bits_between(tiles.begin, tiles.end, first_tile));
  }

  CLEARHEAD_HOST_DEVICE void add(Range seen) {
    if (seen.empty()) return;
    touched |= bits_of({seen.begin >> shift, (seen.end + size() - 1) >> shift});
    covered |= bits_of({(seen.begin + size() - 1) >> shift, seen.end >> shift});
  }

  /// The kPatternSize indices from `first` on, a multiple of that inside the window.
  CLEARHEAD_HOST_DEVICE void add(int first, uint64_t low, uint64_t high) {
    const uint64_t field = bits_between(0, size(), 0);
    for (int offset = 0; offset < MaskLists::kPatternSize; offset += size()) {
      const uint64_t own = (offset < 64 ? low : high) >> offset % 64 & field;
      const uint64_t other = size() > 64 ? high : own;
      const uint32_t bit = 1U << (((first + offset) >> shift) - first_tile);
      touched |= (own | other) != 0 ? bit : 0;
      covered |= (own & other) == field ? bit : 0;
    }
  }
};

/// Ranges that meet inside a tile leave it cut, which costs a little time and changes no result. One that holds the
/// last of the sequence's `queries` also covers the rest of that tile.
CLEARHEAD_HOST_DEVICE void cover_by_ranges(TileCover& cover, const MaskLists& lists, const MaskView& view, int key,
                                           int queries) {
  for (int entry = 0; entry < lists.entries; ++entry) {
    const Range seen = view.range_of(key, entry);
    cover.add({seen.begin, seen.contains(queries - 1) ? kMaxRows : seen.end});
  }
}

CLEARHEAD_HOST_DEVICE void cover_by_blocks(TileCover& cover, const MaskView& view, int query) {
  Range run;
  view.for_each_block(query, cover.window(), [&](Range keys, int cut) {
    if (view.is_pattern(cut)) {
      const uint64_t* row = view.pattern_row(cut, query);
      cover.add(keys.begin, row[0], row[1]);
      return;
    }
    run = {keys.begin == run.end ? run.begin : keys.begin, keys.end};
    cover.add(run);
  });
}

/// `row` is the query's first word.
CLEARHEAD_HOST_DEVICE void cover_by_booleans(TileCover& cover, const uint64_t* row, int key_stride, int keys) {
  const Range window = cover.window();
  for (int first = window.begin; first < lesser(window.end, keys); first += MaskLists::kPatternSize) {
    cover.add(first, row[first / 64 * key_stride], row[(first / 64 + 1) * key_stride]);
  }
}

}  // namespace clearhead::detail::gpu
