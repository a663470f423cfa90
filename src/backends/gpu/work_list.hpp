// The order in which persistent blocks take their tiles.
//
// Sequences with about the same number of tiles form a run, and the longest run comes first. A unit is one head of
// one sequence. A run's units are cut into sections small enough to share the L2 cache, and within a section every
// unit's tile of rank 0 comes before any of rank 1. Kernels give rank 0 to the costliest tile, so the work ends evenly.
#pragma once

#include "core/sequence.hpp"

namespace clearhead::detail::gpu {

inline constexpr int kRuns = 64;

/// The most work items, so that their indices stay inside 32 bits with room for the blocks' last claims.
inline constexpr int64_t kMaxWorkItems = int64_t{1} << 30;

/// One run for each count up to 32 tiles, then four for each doubling. Takes tiles >= 1.
CLEARHEAD_HOST_DEVICE int run_of(int tiles) {
  int doublings = 0;
  while (((tiles - 1) >> doublings) >= 64) ++doublings;
  const int size_class = tiles <= 32 ? tiles - 1 : 32 + 4 * doublings + ((tiles - 1) >> (doublings + 3)) - 4;
  return kRuns - 1 - lesser(size_class, kRuns - 1);
}

struct alignas(16) Run {
  int first_item;
  int first_sequence;  // in the sorted order
  int sequences;
  int tiles;  // the most of any sequence in the run; ranks past a sequence's own count are skipped
};

struct ListedSequence {
  Sequence sequence;
  int index;
};

/// In the workspace. Of a problem that is not ragged, only next_item and lengths_valid are set.
struct WorkTable {
  Run runs[kRuns];
  int items;
  int next_item;
  int lengths_valid;
};

struct WorkPlace {
  int sequence;  // in the sorted order
  int head;
  int rank;
};

struct WorkList {
  WorkTable* table = nullptr;
  ListedSequence* sorted = nullptr;  // [batch]; null unless ragged
  bool over_keys = false;            // whether the tiles cut keys or queries
  int tile_rows = 0;
  int heads = 0;
  int section_items = 0;

  CLEARHEAD_HOST_DEVICE int tiles_of(const Sequence& sequence) const {
    return ceil_div(over_keys ? sequence.keys.length : sequence.queries.length, tile_rows);
  }

  /// The single run of a problem that is not ragged.
  CLEARHEAD_HOST_DEVICE Run dense_run(const Params& params) const {
    return {0, 0, params.batch, ceil_div(over_keys ? params.keys.rows : params.queries.rows, tile_rows)};
  }

  /// Known without reading the lengths.
  int64_t most_items(const Params& params) const {
    const int64_t tiles = dense_run(params).tiles;
    return (params.packed ? tiles + params.batch : tiles * params.batch) * heads;
  }

  CLEARHEAD_HOST_DEVICE WorkPlace locate(const Run& run, int item) const {
    // Short key tiles end evenly anyway, and gain more from a smaller share of the cache.
    const int full_width = greater((over_keys && run.tiles <= 16 ? section_items / 2 : section_items) / run.tiles, 1);
    // The one narrow section goes first, since only the last section has to fill the machine.
    int width = run.sequences * heads % full_width;
    int first_unit = 0;
    int offset = item - run.first_item;
    if (offset >= width * run.tiles) {
      first_unit = width + (offset / run.tiles - width) / full_width * full_width;
      offset -= first_unit * run.tiles;
      width = full_width;
    }
    const int unit = first_unit + offset % width;
    return {run.first_sequence + unit / heads, unit % heads, offset / width};
  }
};

}  // namespace clearhead::detail::gpu
