// The row-invariant forward's second product. It also sums the weights as they were rounded, since no sample of the
// values may decide on that for an invariant row (see forward/probe.cuh). For that it takes eight columns of ones as
// the start of one more panel of values.
#pragma once

#include "backends/gpu/invariant_softmax.cuh"
#include "backends/hopper/forward/shared_memory.cuh"
#include "backends/hopper/ptx/wgmma.cuh"

namespace clearhead::detail::hopper {

/// The values' last panel has an instruction of its own, which reaches from any 16 keys to the same 16 rows of ones.
template <class Sizes>
struct TilesWithOnes : ForwardTiles<Sizes> {
  static constexpr bool kOneInstruction = false;

  SharedTile<16, kPanelColumns> ones;
};

/// At head size 128 one instruction for all columns is 2 to 6% faster. Its panels have to be evenly spaced, so the odd
/// steps' lie three apart and the even steps' one, and both lead to the same ones.
template <class Sizes>
requires(Sizes::kKeyDim == 128) struct TilesWithOnes<Sizes> : Sizes {
  static constexpr bool kOneInstruction = true;
  static constexpr int kStagedColumns = kPanelColumns;  // which leaves room for the ones
  static_assert(Sizes::kStages == 2);
  using Tile = SharedTile<Sizes::kKeys, 2 * kPanelColumns>;
  using Panel = SharedTile<Sizes::kKeys, kPanelColumns>;

  struct Interleaved {
    Tile k;
    Panel odd_v;
  };

  SharedTile<Sizes::kQueries, Sizes::kKeyDim> q[Sizes::kQueryStages];
  Interleaved interleaved[2];
  Tile even_v;
  Panel ones;
  SharedTile<kWarpRows, kStagedColumns> out[Sizes::kComputeWarps];

  __device__ __forceinline__ Tile& k_of(uint32_t step) { return interleaved[step % 2].k; }
  __device__ __forceinline__ Tile& v_of(uint32_t step) {
    return step % 2 == 0 ? even_v : reinterpret_cast<Tile&>(interleaved[0].odd_v);
  }
  __device__ __forceinline__ static int v_panel_stride(uint32_t step) {
    return static_cast<int>((1 + step % 2 * 2) * sizeof(Panel));
  }
};

/// A warpgroup fills the first eight columns.
template <class T, class Tile>
__device__ __forceinline__ void write_ones(Tile& ones) {
  constexpr uint32_t kOnes = gpu::invariant::kPairOfOnes<T>;
  const uint32_t row = threadIdx.x % 128;
  if (row < Tile::kRows) reinterpret_cast<uint4*>(ones.bytes)[8 * row + row % 8] = {kOnes, kOnes, kOnes, kOnes};
  publish_shared_stores();
}

/// The output's columns from kFirst on, and eight more.
template <int kFirst, int kColumns>
struct OutputAndSums {
  Fragment<kColumns>& output;
  Fragment<8>& sums;

  __device__ __forceinline__ float& operator[](int i) {
    constexpr int kCount = (kColumns - kFirst) / 2;
    return i < kCount ? output[kFirst / 2 + i] : sums[i - kCount];
  }
};

/// Starts output += weights · values, and sums += weights · ones.
template <class Shared>
__device__ __forceinline__ void start_output(Fragment<Shared::kValueDim>& output, Fragment<8>& sums,
                                             PackedFragment<Shared::kKeys>& weights, Shared& shared, uint32_t step,
                                             bool add) {
  using T = typename Shared::T;
  constexpr int kBefore = Shared::kOneInstruction ? 0 : Shared::kValueDim - kPanelColumns;
  const auto values = columns_of(shared.v_of(step));
  const auto later_values = columns_of(shared.v_of(step), kBefore / kPanelColumns);
  OutputAndSums<kBefore, Shared::kValueDim> rest{output, sums};
  define_for_old_ptxas(output, add);
  open_group();
#pragma unroll
  for (int part = 0; part < Shared::kKeys / 16; ++part) {
    const uint32_t* left = weights.words + 4 * part;
    if constexpr (kBefore > 0) {
      Instruction<kBefore>::template issue<T, Major::MN>(output, left, values.descriptor(part), add || part > 0);
    }
    const uint64_t right = Shared::kOneInstruction
                               ? values.descriptor_spread(part, shared.v_panel_stride(step))
                               : later_values.descriptor_followed_by(part, descriptor_start(shared.ones.bytes));
    Instruction<Shared::kValueDim - kBefore + 8>::template issue<T, Major::MN>(rest, left, right, add || part > 0);
  }
  close_group();
}

}  // namespace clearhead::detail::hopper
