// Loads rows that lie anywhere, such as the keys of a paged cache.
#pragma once

#include "backends/mma/tiles.cuh"

namespace clearhead::detail::gpu::mma {

/// A warp starts filling kRows rows of a tile, from a multiple of kRows on. Lane i says where row i lies, or that it is
/// absent and reads as zeros. copy(shared, global, present) moves a chunk.
template <int kRows, class Tile, class Copy>
__device__ __forceinline__ void load_scattered_rows(const Tile& tile, int first_row,
                                                    const typename Tile::Element* own_row, bool present, int columns,
                                                    Copy copy) {
  using T = typename Tile::Element;
  constexpr int kLanes = 8;  // for each row: a line of the cache
  constexpr int kRowsAtOnce = kWarpSize / kLanes;
  static_assert(kRows % kRowsAtOnce == 0 && kRows <= kWarpSize && Tile::kChunks % kLanes == 0);
  const int row = lane_index() / kLanes;
  const int column = lane_index() % kLanes * kPerChunk<T>;
  const uint32_t rows_present = __ballot_sync(kWholeWarp, present) >> row;
  const uint32_t first = tile.at(first_row + row, column);
  std::uintptr_t addresses[kRows / kRowsAtOnce];
#pragma unroll
  for (int step = 0; step < kRows; step += kRowsAtOnce) {
    addresses[step / kRowsAtOnce] = __shfl_sync(kWholeWarp, reinterpret_cast<std::uintptr_t>(own_row), step + row);
  }
#pragma unroll
  for (int step = 0; step < kRows; step += kRowsAtOnce) {
    const T* source = reinterpret_cast<const T*>(addresses[step / kRowsAtOnce]) + column;
#pragma unroll
    for (int chunk = 0; chunk < Tile::kChunks; chunk += kLanes) {
      copy(Tile::move(first, step, chunk), source + chunk * kPerChunk<T>,
           (rows_present >> step & 1U) != 0 && column + chunk * kPerChunk<T> < columns);
    }
  }
}

}  // namespace clearhead::detail::gpu::mma
