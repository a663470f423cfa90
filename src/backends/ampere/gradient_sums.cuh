// The layout of the queries' gradient sums. Whatever one atomic instruction of a warp touches is contiguous.
#pragma once

#include "backends/ampere/arguments.hpp"

namespace clearhead::detail::ampere {

// Of a row's block of 16 columns, lane t of a quad has four values: columns 2t, 2t + 1, 2t + 8 and 2t + 9. From sm_90
// on, one instruction adds all four, and the layout is [block][row][lane][4]. Before that it is [block][4][row][lane].
#if __CUDA_ARCH__ >= 900
inline constexpr int kSumPlanes = 1;
#else
inline constexpr int kSumPlanes = 4;
#endif

__device__ __forceinline__ void add_four(float* first, [[maybe_unused]] int64_t plane, float4 values) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(first), "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w));
#else
  atomicAdd(first, values.x);
  atomicAdd(first + plane, values.y);
  atomicAdd(first + 2 * plane, values.z);
  atomicAdd(first + 3 * plane, values.w);
#endif
}

/// Adds a warp's tile at the given row and column. `rows` and `columns` count what exists from there on.
template <class Tile>
__device__ __forceinline__ void add_to_sums(const QueryGradientSums& sums, const Tile& tile, int64_t row, int column,
                                            int rows, int columns) {
  constexpr int kRowFloats = QueryGradientSums::kBlockColumns / kSumPlanes;
  const int64_t plane = sums.rows * kRowFloats;
  float* const first = sums.data + column / kRowFloats * plane + row * kRowFloats + threadIdx.x % 32 * (kRowFloats / 4);
  const auto add_where = [&](auto present) {
    float* block = first;
#pragma unroll
    for (int j = 0; j < Tile::kLaneColumns; j += 4, block += kSumPlanes * plane) {
#pragma unroll
      for (int i = 0; i < Tile::kLaneRows; ++i) {
        if (present(i, j)) {
          add_four(block + Tile::row_step(i) * kRowFloats, plane,
                   {tile(i, j), tile(i, j + 1), tile(i, j + 2), tile(i, j + 3)});
        }
      }
    }
  };
  // Atomic instructions are never predicated, so each check costs a branch.
  if (rows >= 8 * Tile::kLaneRows && columns >= 4 * Tile::kLaneColumns) {
    add_where([](int, int) { return true; });
  } else {
    add_where([&](int i, int j) { return Tile::row(i) < rows && Tile::column_step(j) < columns; });
  }
}

/// One row's block, in the order of its columns.
__device__ __forceinline__ void read_sums(const QueryGradientSums& sums, int block, int64_t row,
                                          float (&columns)[QueryGradientSums::kBlockColumns]) {
  const auto* vectors = reinterpret_cast<const float4*>(sums.data);
  const auto column_of = [](int lane, int value) { return 2 * lane + value / 2 * 8 + value % 2; };
#pragma unroll
  for (int outer = 0; outer < 4; ++outer) {
#if __CUDA_ARCH__ >= 900
    const float4 vector = vectors[(block * sums.rows + row) * 4 + outer];
    const auto column = [&](int inner) { return column_of(outer, inner); };
#else
    const float4 vector = vectors[(4 * block + outer) * sums.rows + row];
    const auto column = [&](int inner) { return column_of(inner, outer); };
#endif
    columns[column(0)] = vector.x;
    columns[column(1)] = vector.y;
    columns[column(2)] = vector.z;
    columns[column(3)] = vector.w;
  }
}

}  // namespace clearhead::detail::ampere
