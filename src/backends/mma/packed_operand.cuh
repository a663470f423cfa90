// Weights that are already rounded, as the left factor of a product.
#pragma once

#include "backends/gpu/invariant_softmax.cuh"
#include "backends/mma/tiles.cuh"

namespace clearhead::detail::gpu::mma {

/// Each block of 16 rows has kWords, in the order in which the instructions take them.
template <int kWords, int kBlocks = 1>
struct PackedOperand {
  uint32_t words[kBlocks * kWords];

  __device__ __forceinline__ void load(uint32_t (&target)[4], int block, int step) const {
#pragma unroll
    for (int word = 0; word < 4; ++word) target[word] = words[block * kWords + 4 * step + word];
  }
};

/// Adds each row's sum of weights to all of its columns in `sums`. The tensor cores do that in a sixteenth of the
/// instructions that unpacking them would take.
template <class T, int kWords, int kBlocks>
__device__ __forceinline__ void add_row_sums(WarpTile<16 * kBlocks, 8>& sums,
                                             const PackedOperand<kWords, kBlocks>& weights) {
  constexpr uint32_t kOnes = invariant::kPairOfOnes<T>;
#pragma unroll
  for (int step = 0; step < kWords / 4; ++step) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      uint32_t words[4];
      weights.load(words, block, step);
      multiply_add<T>(sums.blocks[block][0], words, kOnes, kOnes);
    }
  }
}

template <int kWords, int kBlocks>
inline constexpr bool kInRegisters<PackedOperand<kWords, kBlocks>> = true;

}  // namespace clearhead::detail::gpu::mma
