// The order in which persistent blocks take their tiles.
//
// Sequences with about the same number of tiles form a run, and the longest run comes first. A unit is one head of
// one sequence. A run's units are cut into sections small enough to share the L2 cache, and within a section every
// unit's tile of rank 0 comes before any of rank 1. Kernels give rank 0 to the costliest tile.
//
// The last section is wide enough to keep the GPU full while its costliest tiles finish. Its ranks may be cut into
// bands, each of which goes in narrow sections again. Within a unit, a lower rank always comes first.
#pragma once

#include "core/sequence.hpp"

namespace clearhead::detail::gpu {

inline constexpr int kRuns = 64;

/// The most work items, so that their indices stay inside 32 bits with room for the blocks' last claims.
inline constexpr int64_t kMaxWorkItems = int64_t{1} << 30;

/// No sequence of the first run has fewer tiles.
inline constexpr int kFirstRunTiles = 7169;

/// One run for each count up to 32 tiles, then four for each doubling. Takes tiles >= 1.
CLEARHEAD_HOST_DEVICE int run_of(int tiles) {
  int doublings = 0;
  while (((tiles - 1) >> doublings) >= 64) ++doublings;
  const int size_class = tiles <= 32 ? tiles - 1 : 32 + 4 * doublings + ((tiles - 1) >> (doublings + 3)) - 4;
  return kRuns - 1 - lesser(size_class, kRuns - 1);
}

/// The cost of items of this many tiles each, capped so that a sum of kRuns fits. Any run that costs this much leaves
/// the earlier ones no last section.
CLEARHEAD_HOST_DEVICE int capped_cost(int items, int tiles) {
  return static_cast<int>(lesser<int64_t>(int64_t{items} * tiles, 1 << 24));
}

struct alignas(16) Run {
  int first_item;
  int first_sequence;  // in the sorted order
  int sequences;
  int tiles;       // the most of any sequence in the run; ranks past a sequence's own count are skipped
  int last_width;  // how many of its units are in the last section
};

struct ListedSequence {
  Sequence sequence;
  int index;
};

struct WorkCounter {
  int items;
  int next_item;
  int leading_items;  // of a TwoPartList
};

/// In the workspace. A problem that is not ragged has no runs here.
struct WorkTable : WorkCounter {
  int lengths_valid;
  Run runs[kRuns];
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
  int last_section_items = 0;
  int bands = 1;

  CLEARHEAD_HOST_DEVICE int tiles_of(const Sequence& sequence) const {
    return ceil_div(over_keys ? sequence.keys.length : sequence.queries.length, tile_rows);
  }

  /// The single run of a problem that is not ragged.
  CLEARHEAD_HOST_DEVICE Run dense_run(const Params& params) const {
    Run run{0, 0, params.batch, ceil_div(over_keys ? params.keys.rows : params.queries.rows, tile_rows), 0};
    run.last_width = last_width(run, 0);
    return run;
  }

  /// `later_cost` is that of all later runs, where a unit of n tiles costs n * n.
  CLEARHEAD_HOST_DEVICE int last_width(const Run& run, int later_cost) const {
    if (run.tiles == 0) return 0;
    const int missing_items = greater(last_section_items - later_cost / run.tiles, 0);
    return lesser(ceil_div(missing_items, run.tiles), run.sequences * heads);
  }

  /// Known without reading the lengths.
  int64_t most_items(const Params& params) const {
    const int64_t tiles = dense_run(params).tiles;
    return (params.packed ? tiles + params.batch : tiles * params.batch) * heads;
  }

  /// Also counts the skipped ranks: at most a quarter more, but for the first run, whose lengths have no limit.
  int64_t most_numbers(const Params& params) const {
    const int64_t items = most_items(params);
    return params.packed ? items + items / 4 + items * (dense_run(params).tiles / kFirstRunTiles) : items;
  }

  CLEARHEAD_HOST_DEVICE WorkPlace locate(const Run& run, int item) const {
    int units = run.sequences * heads - run.last_width;
    int ranks = run.tiles;
    int first_unit = 0;
    int first_rank = 0;
    int full_width = greater(section_items / run.tiles, 1);
    int offset = item - run.first_item;
    if (offset >= units * ranks) {
      offset -= units * ranks;
      first_unit = units;
      units = run.last_width;
      if (bands == 1) full_width = units;
      const int band = ceil_div(run.tiles, bands);
      first_rank = offset / (band * units) * band;
      offset -= first_rank * units;
      ranks = lesser(band, run.tiles - first_rank);
    }
    const int passed = offset / (ranks * full_width) * full_width;
    const int width = lesser(full_width, units - passed);
    offset -= passed * ranks;
    const int unit = first_unit + passed + offset % width;
    return {run.first_sequence + unit / heads, unit % heads, first_rank + offset / width};
  }
};

/// Takes the leading heads of all sequences first, and then the other heads. The table is that of `rest`, and
/// run_with(item) gives the run that holds one of its items.
struct TwoPartList {
  WorkList rest;
  int leading_heads = 0;

  /// How many leading items go with this many of the rest.
  CLEARHEAD_HOST_DEVICE int leading_items(int rest_items) const { return rest_items / rest.heads * leading_heads; }

  template <class RunWith>
  CLEARHEAD_HOST_DEVICE WorkPlace locate_leading(int item, RunWith run_with) const {
    Run run = run_with(item / leading_heads * rest.heads);
    run.first_item = leading_items(run.first_item);
    run.last_width = 0;
    WorkList leading = rest;
    leading.heads = leading_heads;
    return leading.locate(run, item);
  }

  /// `item` counts from the first of the rest.
  template <class RunWith>
  CLEARHEAD_HOST_DEVICE WorkPlace locate_rest(int item, RunWith run_with) const {
    WorkPlace place = rest.locate(run_with(item), item);
    place.head += leading_heads;
    return place;
  }
};

}  // namespace clearhead::detail::gpu
