// Dropout's words for all tiles of keys, drawn once for all heads and queries.
#pragma once

#include "backends/gpu/tile_numbers.hpp"
#include "backends/hopper/column_values.hpp"

namespace clearhead::detail::hopper {

struct KeyWords {
  ColumnValues<uint32_t>* data;
  gpu::TileNumbers<> tiles;

  /// There is a spare tile at the end, since an item that sees no key asks for the one past its sequence.
  CLEARHEAD_HOST_DEVICE int64_t size() const { return int64_t{tiles.count + 1} * (tiles.rows() / kBlockColumns); }
  CLEARHEAD_HOST_DEVICE ColumnValues<uint32_t>* of_tile(int number) const {
    return data + int64_t{lesser(number, tiles.count)} * (tiles.rows() / kBlockColumns);
  }
};

}  // namespace clearhead::detail::hopper
