// Looks at a sample of an item's values, to tell whether the rounding of their weights would show.
//
// Rounded weights do not add up to the sum that the output is divided by. What the values share is scaled by that
// error, and the backward then subtracts the output from terms that are as large. Summing the rounded weights as well
// removes it, at two more instructions for each score; without a shared offset it is below the other roundings.
#pragma once

#include "backends/hopper/arguments.hpp"
#include "backends/hopper/ptx/sync.cuh"

namespace clearhead::detail::hopper {

/// A whole warp calls this. Each lane compares eight columns of two rows, and together they cover all columns.
template <class T, int kValueDim>
__device__ __forceinline__ bool values_share_offset(const Params& params, const WorkItem& item, int tile_keys) {
  constexpr float kSharedEnergy = 0.3F;  // an offset of two thirds of the spread, and five times this sample's noise
  const int first = item.streamed.begin * tile_keys;
  const int count = lesser(item.streamed.end * tile_keys, item.sequence.keys.length) - first;
  if (agreed(count <= 0)) return false;

  const int column = lesser(lane_index() % (kValueDim / 8) * 8, params.value_dim - 8);
  const auto key_head = item.head / params.group();
  const T* values = params.v.at<T>(item.index, key_head, item.sequence.keys.start + first) + column;
  const auto read = [&](int row) { return __ldcg(reinterpret_cast<const uint4*>(values + row * params.v.row_stride)); };
  const auto row = static_cast<int>(__umulhi(count, threadIdx.x << 27U));
  const int other = row + count / 32 + 1;
  const uint4 a = read(row);
  const uint4 b = read(other < count ? other : 0);
  float excess = 0;
  const auto add = [&](uint32_t one, uint32_t two) {
    const float2 x = unpack_pair<T>(one);
    const float2 y = unpack_pair<T>(two);
    excess += x.x * (y.x - kSharedEnergy * x.x) + x.y * (y.y - kSharedEnergy * x.y);
  };
  add(a.x, b.x);
  add(a.y, b.y);
  add(a.z, b.z);
  add(a.w, b.w);
  return !(sum_over_row<32>(excess) <= 0);
}

}  // namespace clearhead::detail::hopper
