// How offsets and deltas become QueryTerms, and how a product adds those.
#pragma once

#include "backends/hopper/arguments.hpp"
#include "backends/hopper/ptx/wgmma.cuh"

namespace clearhead::detail::hopper {

/// A row of QueryTerms. Three bfloat16 hold all the bits of a float.
__device__ __forceinline__ Four<uint32_t> split_into_terms(float2 values, uint32_t flags) {
  Four<uint32_t> row{0, 0, 0, flags};
#pragma unroll
  for (int term = 0; term < 3; ++term) {
    row.values[term] = pack_pair<__nv_bfloat16>(values.x, values.y);
    const float2 taken = unpack_pair<__nv_bfloat16>(row.values[term]);
    values = {values.x - taken.x, values.y - taken.y};
  }
  return row;
}

__device__ __forceinline__ float2 sum_of_terms(Four<uint32_t> row) {
  float2 sums{};
#pragma unroll
  for (int term = 0; term < 3; ++term) {
    const float2 pair = unpack_pair<__nv_bfloat16>(row.values[term]);
    sums = {sums.x + pair.x, sums.y + pair.y};
  }
  return sums;
}

/// The left operand that picks the even or the odd terms. Without a swizzle, an operand is made of squares of 8 × 8
/// elements, and strides of zero repeat one. So all of this one is a single square, with a row of memory for each term.
/// The right operand repeats its terms too, and each is therefore taken by half.
class TermPicker {
 public:
  enum Part : int { kOffsets, kDeltas };

  __device__ __forceinline__ void init() {
    constexpr uint32_t kHalves = 0x3F003F00;
#pragma unroll
    for (int term = 0; term < kTerms + 1; ++term) {
      const uint32_t word = term % 2 == 0 ? kHalves : 0;
      rows_[term] = {word, word, word, word};
    }
  }

  __device__ __forceinline__ ExtraStep pick(Part part, const QueryTerms* terms) const {
    constexpr uint64_t kNextQueries = uint64_t{8 * sizeof(terms->rows[0]) / 16} << 32U;
    return {descriptor_start(rows_ + part), kNextQueries | descriptor_start(terms)};
  }

 private:
  static constexpr int kTerms = 8;

  Four<uint32_t> rows_[kTerms + 1];  // the square starts at the first or the second
};

}  // namespace clearhead::detail::hopper
