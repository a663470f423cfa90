// Sizes of tiles, and numbers for the tiles of all sequences.
#pragma once

#include "core/visibility.hpp"

namespace clearhead::detail::gpu {

struct TileShape {
  int queries;
  int keys;
};

CLEARHEAD_HOST_DEVICE Range rows_of_tile(int tile, int size) {
  return {tile * size, (tile + 1) * size};
}

/// The tiles of this size that the range covers in full.
CLEARHEAD_HOST_DEVICE Range tiles_inside(Range rows, int size) {
  return rows.empty() ? Range{} : Range{ceil_div(rows.begin, size), rows.end / size};
}

/// Numbers the tiles of one side of all sequences without a sum over their lengths. Some numbers go unused.
/// Without kRows, the tiles' size is known only at run time.
template <int kRows = 0>
struct TileNumbers {
  int per_sequence = 0;  // 0 when packed
  int count = 0;
  int tiles = 0;  // that the side's rows would fill
  int given_rows = kRows;

  static TileNumbers of(const Params& params, const Side& side, int rows = kRows) {
    const int tiles = ceil_div(side.rows, rows);
    if (params.batch == 0 || tiles == 0) return {.given_rows = rows};
    return params.packed ? TileNumbers{0, tiles + params.batch, tiles, rows}
                         : TileNumbers{tiles, tiles * params.batch, tiles, rows};
  }

  CLEARHEAD_HOST_DEVICE int rows() const { return kRows != 0 ? kRows : given_rows; }

  CLEARHEAD_HOST_DEVICE int first_of(int sequence, int start) const {
    return per_sequence != 0 ? sequence * per_sequence : start / rows() + sequence;
  }

  /// Starts of a fixed length often end in many empty sequences. So a grid covers at most this many numbers, and
  /// goes on from there only as far as is_past_rows says.
  int likely_count() const { return per_sequence != 0 ? count : lesser(count, tiles + tiles / 2 + 256); }

  CLEARHEAD_HOST_DEVICE bool is_past_rows(int sequence, const Params& params, const Side& side) const {
    return per_sequence == 0 && side.starts[sequence] == side.starts[params.batch];
  }

  /// Invalid starts give some sequence, so check its lengths. `search` is last_index_where or its like.
  template <class Search>
  CLEARHEAD_HOST_DEVICE int sequence_with(int number, const Params& params, const Side& side, Search search) const {
    if (per_sequence != 0) return number / per_sequence;
    return search(params.batch, [&](int index) { return side.starts[index] / rows() + index <= number; });
  }

  CLEARHEAD_HOST_DEVICE int sequence_with(int number, const Params& params, const Side& side) const {
    return sequence_with(number, params, side, [](int size, auto holds) { return last_index_where(size, holds); });
  }
};

}  // namespace clearhead::detail::gpu
