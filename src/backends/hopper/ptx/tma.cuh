// Bulk copies between tensors and shared tiles. One thread issues each.
#pragma once

#include "backends/hopper/ptx/tile.cuh"
#include "backends/hopper/tensor_map.hpp"

namespace clearhead::detail::hopper {

/// Where a tile starts in a RowsMap.
struct TilePlace {
  const CUtensorMap* descriptor;
  int row;
  int head;
  int end;

  __device__ __forceinline__ TilePlace(const RowsMap& map, int sequence, const Extent& extent, int head_index,
                                       int first)
      : descriptor(&map.descriptor),
        row(kClaimedRows - extent.length + first),
        head(head_index),
        end(sequence * map.sequence_step + (extent.start + extent.length) * map.row_step) {}

  __device__ __forceinline__ TilePlace moved(int rows, int heads) const {
    TilePlace place = *this;
    place.row += rows;
    place.head += heads;
    return place;
  }
};

/// `landed` has to expect the tile's bytes.
template <class Tile>
__device__ __forceinline__ void copy_tile(Tile& tile, const TilePlace& place, Barrier& landed,
                                          int panel_stride = Tile::kPanelBytes) {
#pragma unroll
  for (int panel = 0; panel < Tile::kPanels; ++panel) {
    ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, &tile.bytes[0] + panel * panel_stride,
                              place.descriptor, {panel * Tile::kStep, place.row, place.head, kClaimedRows, place.end},
                              &landed.state);
  }
}

/// For a barrier that waits for this tile alone.
template <class Tile>
__device__ __forceinline__ void load_tile(Tile& tile, const TilePlace& place, Barrier& landed,
                                          int panel_stride = Tile::kPanelBytes) {
  landed.arrive_expecting(Tile::kBytes);
  copy_tile(tile, place, landed, panel_stride);
}

template <class Tile>
__device__ __forceinline__ void prefetch_tile(const TilePlace& place) {
#pragma unroll
  for (int panel = 0; panel < Tile::kPanels; ++panel) {
    asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(place.descriptor),
                 "r"(panel * Tile::kStep), "r"(place.row), "r"(place.head), "r"(kClaimedRows), "r"(place.end));
  }
}

template <class Tile>
__device__ __forceinline__ void load_bias_tile(Tile& tile, const CUtensorMap& map, int sequence, int head, int query,
                                               int key, Barrier& landed) {
  landed.arrive_expecting(Tile::kBytes);
#pragma unroll
  for (int panel = 0; panel < Tile::kPanels; ++panel) {
    ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, tile.bytes + panel * Tile::kPanelBytes, &map,
                              {key + panel * kPanelColumns, query, head, sequence}, &landed.state);
  }
}

/// The tile goes to the tensor's columns from `first` on. A map with fewer rows takes the tile's from `row` on.
template <class Tile>
__device__ __forceinline__ void store_tile(const Tile& tile, const TilePlace& place, int first = 0, int row = 0) {
#pragma unroll
  for (int panel = 0; panel < Tile::kPanels; ++panel) {
    ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, place.descriptor,
                              {first + panel * kPanelColumns, place.row, place.head, kClaimedRows, place.end},
                              tile.bytes + panel * Tile::kPanelBytes + row * Tile::kRowBytes);
  }
}

/// For what is written once and read once, much later: it is the first to leave the L2 cache.
__device__ __forceinline__ uint64_t passing_through() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

/// Stores a tile as it lies in shared memory.
template <class Tile>
__device__ __forceinline__ void store_once(void* target, const Tile& tile) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;" ::"l"(target),
               "r"(static_cast<uint32_t>(__cvta_generic_to_shared(&tile))), "n"(Tile::kBytes), "l"(passing_through())
               : "memory");
}

/// `landed` has to expect the tile's bytes.
template <class Tile>
__device__ __forceinline__ void load_once(Tile& tile, const void* source, Barrier& landed) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(static_cast<uint32_t>(__cvta_generic_to_shared(&tile))),
      "l"(source), "n"(Tile::kBytes), "r"(static_cast<uint32_t>(__cvta_generic_to_shared(&landed))),
      "l"(passing_through())
      : "memory");
}

/// Until this thread's committed stores have left shared memory.
__device__ __forceinline__ void await_stores_read() {
  ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
}

/// Until they have reached global memory.
__device__ __forceinline__ void await_stores_done() {
  ptx::cp_async_bulk_wait_group(ptx::n32_t<0>{});
}

__device__ __forceinline__ void prefetch_descriptor(const RowsMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map.descriptor));
}

}  // namespace clearhead::detail::hopper
