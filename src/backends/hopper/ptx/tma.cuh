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

/// What is used once should be the first to leave the L2 cache.
enum class Use : std::uint8_t { again, once };

__device__ __forceinline__ uint64_t evicted_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// cuda::ptx has no copies with a policy. In the assembly of one, operands 0 to 5 are the panel and 6 the policy.
#define CLEARHEAD_PANEL "[%0, {%1, %2, %3, %4, %5}]"
#define CLEARHEAD_PANEL_OPERANDS(place, column)                                                                   \
  "l"((place).descriptor), "r"(column), "r"((place).row), "r"((place).head), "r"(kClaimedRows), "r"((place).end), \
      "l"(evicted_first())

/// One panel, from this column on. `landed` has to expect its bytes.
template <Use kUse>
__device__ __forceinline__ void copy_box(unsigned char* target, const TilePlace& place, int column, Barrier& landed) {
  if constexpr (kUse == Use::once) {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
        "[%7], " CLEARHEAD_PANEL ", [%8], %6;" ::CLEARHEAD_PANEL_OPERANDS(place, column),
        "r"(shared_address(target)), "r"(shared_address(&landed))
        : "memory");
  } else {
    ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, target, place.descriptor,
                              {column, place.row, place.head, kClaimedRows, place.end}, &landed.state);
  }
}

/// `landed` has to expect the tile's bytes.
template <Use kUse = Use::again, class Tile>
__device__ __forceinline__ void copy_tile(Tile& tile, const TilePlace& place, Barrier& landed,
                                          int panel_stride = Tile::kPanelBytes) {
#pragma unroll
  for (int panel = 0; panel < Tile::kPanels; ++panel) {
    copy_box<kUse>(&tile.bytes[0] + panel * panel_stride, place, panel * Tile::kStep, landed);
  }
}

/// For a barrier that waits for this tile alone.
template <Use kUse = Use::again, class Tile>
__device__ __forceinline__ void load_tile(Tile& tile, const TilePlace& place, Barrier& landed,
                                          int panel_stride = Tile::kPanelBytes) {
  landed.arrive_expecting(Tile::kBytes);
  copy_tile<kUse>(tile, place, landed, panel_stride);
}

/// For a tile that is used once.
template <class Tile>
__device__ __forceinline__ void prefetch_tile(const TilePlace& place) {
#pragma unroll
  for (int panel = 0; panel < Tile::kPanels; ++panel) {
    asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global.L2::cache_hint " CLEARHEAD_PANEL
                 ", %6;" ::CLEARHEAD_PANEL_OPERANDS(place, panel * Tile::kStep));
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
template <Use kUse = Use::again, class Tile>
__device__ __forceinline__ void store_tile(const Tile& tile, const TilePlace& place, int first = 0, int row = 0) {
#pragma unroll
  for (int panel = 0; panel < Tile::kPanels; ++panel) {
    const int column = first + panel * kPanelColumns;
    const unsigned char* source = tile.bytes + panel * Tile::kPanelBytes + row * Tile::kRowBytes;
    if constexpr (kUse == Use::once) {
      asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group.L2::cache_hint " CLEARHEAD_PANEL
                   ", [%7], %6;" ::CLEARHEAD_PANEL_OPERANDS(place, column),
                   "r"(shared_address(source))
                   : "memory");
    } else {
      ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, place.descriptor,
                                {column, place.row, place.head, kClaimedRows, place.end}, source);
    }
  }
}

/// Stores a tile as it lies in shared memory.
template <class Tile>
__device__ __forceinline__ void store_once(void* target, const Tile& tile) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;" ::"l"(target),
               "r"(shared_address(&tile)), "n"(Tile::kBytes), "l"(evicted_first())
               : "memory");
}

/// `landed` has to expect the tile's bytes.
template <class Tile>
__device__ __forceinline__ void load_once(Tile& tile, const void* source, Barrier& landed) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(shared_address(&tile)),
      "l"(source), "n"(Tile::kBytes), "r"(shared_address(&landed)), "l"(evicted_first())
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
