// Results go from registers straight to their rows, since shared memory has no room to stage them.
#pragma once

#include "backends/hopper/wide/shared_memory.cuh"

namespace clearhead::detail::hopper::wide {

inline constexpr int kGroupColumns = 32;

/// bfloat16 has the range to take the gradients' factors before it is rounded, which lets dK and dV share a sum.
template <class T>
inline constexpr bool kFoldsGains = kIsBfloat16<T>;

/// A thread's pair in the j-th eight columns of a group of 32, in its upper or lower row.
template <int kColumns>
__device__ __forceinline__ float2 pair_of(const Fragment<kColumns>& sums, int group, int h, int j, float factor) {
  const int i = 16 * group + 4 * j + 2 * h;
  return {sums[i] * factor, sums[i + 1] * factor};
}

template <class T, int kColumns>
__device__ __forceinline__ uint4 pack_group(const Fragment<kColumns>& sums, int group, int h, float factor) {
  const auto word = [&](int j) {
    const float2 pair = pair_of(sums, group, h, j, factor);
    return pack_pair<T>(pair.x, pair.y);
  };
  return {word(0), word(1), word(2), word(3)};
}

/// Trades among a row's four lanes, so that lane j has the group's j-th eight columns.
__device__ __forceinline__ uint4 as_eight_columns(uint4 words) {
  const auto trade = [](uint32_t& low, uint32_t& high, int distance) {
    const bool upper = (lane_index() & distance) != 0;
    const uint32_t other = __shfl_xor_sync(kWholeWarp, upper ? low : high, distance);
    low = upper ? other : low;
    high = upper ? high : other;
  };
  trade(words.x, words.y, 1);
  trade(words.z, words.w, 1);
  trade(words.x, words.z, 2);
  trade(words.y, words.w, 2);
  return words;
}

/// A warp stores its upper or lower rows as the columns from `first` on, as far as they go. `row` may be null.
template <class T, int kColumns>
__device__ __forceinline__ void store_row(T* row, int first, int dim, const Fragment<kColumns>& sums, int h,
                                          float factor) {
  const int own = first + lane_index() % kRowLanes * 8;
#pragma unroll
  for (int group = 0; group < kColumns / kGroupColumns; ++group) {
    const uint4 words = as_eight_columns(pack_group<T>(sums, group, h, factor));
    const int column = own + group * kGroupColumns;
    if (row != nullptr && column < dim) __stcs(reinterpret_cast<uint4*>(row + column), words);
  }
}

}  // namespace clearhead::detail::hopper::wide
