// The layout of the queries' gradient sums. Whatever one atomic instruction of a warp touches is contiguous.
#pragma once

#include "backends/ampere/arguments.hpp"

namespace clearhead::detail::ampere {

/// Of a row's block of 16 columns, lane t of a quad has these: 2t, 2t + 1, 2t + 8 and 2t + 9.
using LaneSums = float4;

// From sm_90 on, one instruction adds four floats, and the layout is [block][row][lane][4]. Before that it is
// [block][4][row][lane].

/// A lane's place in the sums.
class SumsCursor {
 public:
  __device__ SumsCursor(const QueryGradientSums& sums, int block, int64_t row, int lane)
      : plane_(sums.rows * kRowFloats),
        first_(sums.data + block * kPlanes * plane_ + row * kRowFloats + lane * (kRowFloats / 4)) {}

  __device__ __forceinline__ void next_block() { first_ += kPlanes * plane_; }

  __device__ __forceinline__ void add(int rows_down, LaneSums values) const {
    float* place = first_ + rows_down * kRowFloats;
#if __CUDA_ARCH__ >= 900
    asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
                 :
                 : "l"(place), "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w));
#else
    atomicAdd(place, values.x);
    atomicAdd(place + plane_, values.y);
    atomicAdd(place + 2 * plane_, values.z);
    atomicAdd(place + 3 * plane_, values.w);
#endif
  }

 private:
#if __CUDA_ARCH__ >= 900
  static constexpr int kPlanes = 1;
#else
  static constexpr int kPlanes = 4;
#endif
  static constexpr int kRowFloats = QueryGradientSums::kBlockColumns / kPlanes;

  int64_t plane_;
  float* first_;
};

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
