// Matrices in shared memory and in registers, and moves between the two.
#pragma once

#include <type_traits>

#include "backends/hopper/column_values.hpp"
#include "backends/hopper/ptx/sync.cuh"
#include "backends/hopper/shapes.hpp"

namespace clearhead::detail::hopper {

inline constexpr int kPanelRowBytes = 2 * kPanelColumns;

/// 16-bit elements in panels of 64 columns. A panel's row is 128 bytes, whose 16-byte units are swizzled by row % 8.
/// A narrower tile leaves the rest of its panel unused. Panels that start fewer than 64 columns apart overlap.
template <int kRowCount, int kColumnCount, int kPanelStep = kPanelColumns>
struct alignas(1024) SharedTile {
  static constexpr int kRows = kRowCount;
  static constexpr int kColumns = kColumnCount;
  static constexpr int kStep = kPanelStep;
  static constexpr int kPanels = ceil_div(kColumns, kStep);
  static constexpr int kRowBytes = kPanelRowBytes;
  static constexpr int kPanelBytes = kRows * kRowBytes;
  static constexpr int kBytes = kPanels * kPanelBytes;
  static_assert(kColumns % 8 == 0 && kRows % 8 == 0, "a tile is made of whole blocks and swizzle patterns");

  unsigned char bytes[kBytes];
};

struct Absent {};

/// A member of shared memory that only some kernels have.
template <bool kPresent, class Member>
using Optional = std::conditional_t<kPresent, Member, Absent>;

/// A thread's part of a warpgroup's 64-row matrix. Element i lies in row first_row() + 8 * half(i) and in column
/// first_column() + column(i).
template <int kColumnCount>
struct Fragment {
  static constexpr int kColumns = kColumnCount;
  static constexpr int kSize = kColumns / 2;

  float values[kSize];

  __device__ __forceinline__ float& operator[](int i) { return values[i]; }
  __device__ __forceinline__ float operator[](int i) const { return values[i]; }
};

__device__ __forceinline__ constexpr int half(int i) {
  return i / 2 % 2;
}
__device__ __forceinline__ constexpr int column(int i) {
  return i / 4 * 8 + i % 2;
}
/// Counts a thread's own columns from the left.
__device__ __forceinline__ constexpr int own_column(int i) {
  return i / 4 * 2 + i % 2;
}
__device__ __forceinline__ int warp_first_row() {
  return threadIdx.x % 128 / 32 * 16;
}
__device__ __forceinline__ int first_row() {
  return warp_first_row() + lane_index() / 4;
}
__device__ __forceinline__ int first_column() {
  return threadIdx.x % 4 * 2;
}

/// A Fragment rounded to 16 bits: word w holds elements 2w and 2w + 1. This is how wgmma takes its left operand.
template <int kColumnCount>
struct PackedFragment {
  static constexpr int kColumns = kColumnCount;
  static constexpr int kSize = kColumns / 4;

  uint32_t words[greater(kSize, 1)];
};

template <class T, bool kRectify = false, int kColumns>
__device__ __forceinline__ void pack(PackedFragment<kColumns>& packed, const Fragment<kColumns>& fragment) {
#pragma unroll
  for (int w = 0; w < packed.kSize; ++w) {
    packed.words[w] = pack_pair<T, kRectify>(fragment[2 * w], fragment[2 * w + 1]);
  }
}

/// Where the 16 bytes are that this lane names when a warp moves the first 16 × 16 block from `row` on.
template <bool kTransposed = false>
__device__ __forceinline__ int lane_offset(int row) {
  const int lane = lane_index();
  const int lower = kTransposed ? lane / 16 : lane / 8 % 2;
  const int right = kTransposed ? lane / 8 % 2 : lane / 16;
  return (lane % 8 + 8 * lower) * kPanelRowBytes + (right ^ lane % 8) * 16 + row * kPanelRowBytes;
}

/// The same for a block further right.
template <class Tile>
__device__ __forceinline__ uint32_t block_unit(Tile& tile, int offset, int block) {
  return __cvta_generic_to_shared(tile.bytes + block / 4 * Tile::kPanelBytes + (offset ^ block % 4 * 32));
}

/// A warp moves one block between `words` and the units that its lanes name.
template <bool kTransposed = false>
__device__ __forceinline__ void load_block(uint32_t* words, uint32_t unit) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(unit));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(unit));
  }
}

__device__ __forceinline__ void store_block(uint32_t unit, const uint32_t* words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(unit), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3]));
}

/// A warp stores its 16 rows. `offset` is from lane_offset.
template <class Tile, int kColumns>
__device__ __forceinline__ void store_packed(Tile& tile, int offset, const PackedFragment<kColumns>& packed) {
#pragma unroll
  for (int block = 0; block < kColumns / 16; ++block) {
    store_block(block_unit(tile, offset, block), packed.words + 4 * block);
  }
}

/// A warp loads the first columns of its 16 rows.
template <class Tile, int kColumns>
__device__ __forceinline__ void load_packed(PackedFragment<kColumns>& packed, Tile& tile, int row) {
#pragma unroll
  for (int block = 0; block < kColumns / 16; ++block) {
    if (Tile::kStep == kPanelColumns || block < 4) {
      load_block(packed.words + 4 * block, block_unit(tile, lane_offset(row), block));
    } else {
      const int left_unit = (16 * block - Tile::kStep) / 8;
      const int right = lane_index() / 16;
      load_block(packed.words + 4 * block, block_unit(tile, lane_offset(row) ^ (right ^ (left_unit + right)) * 16, 4));
    }
  }
}

/// A warp fills 16 rows of the tile with its columns from `first` on, as far as both go. Each half of its rows has its
/// own factor.
template <class T, class Tile, int kColumns>
__device__ __forceinline__ void store_scaled(Tile& tile, int row, const Fragment<kColumns>& fragment, int first,
                                             float upper_factor, float lower_factor) {
#pragma unroll
  for (int block = 0; block < ceil_div(Tile::kColumns, 16); ++block) {
    if (first + 16 * block >= kColumns) break;
    uint32_t words[4];
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      const int i = first / 2 + 8 * block + 2 * w;
      const float factor = w % 2 == 0 ? upper_factor : lower_factor;
      words[w] = i < fragment.kSize ? pack_pair<T>(fragment[i] * factor, fragment[i + 1] * factor) : 0;
    }
    store_block(block_unit(tile, lane_offset(row), block), words);
  }
}

/// A thread's values for the elements of one block of 16 columns of a fragment.
template <class Value>
__device__ __forceinline__ Value for_element(const Four<Value>& four, int i) {
  return four.values[own_column(i) % 4];
}

}  // namespace clearhead::detail::hopper
