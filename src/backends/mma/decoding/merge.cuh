// Folds the pieces of a row that several teams shared, in their order, and finishes it.
#pragma once

#include "backends/mma/decoding/rows.cuh"

namespace clearhead::detail::gpu::decoding {

/// One thread takes the four columns that a lane of a worker has stored together. `stored` is the row's first piece.
template <int kInFlight>
__device__ __forceinline__ void merge_four(const Arguments& arguments, const Unfinished& unit, const float* stored,
                                           int row, int four) {
  const int warp_fours = arguments.columns / kWarps / 4;
  const int warp_start = (four & -warp_fours) + four / warp_fours * kRowLanes;
  const auto* values = reinterpret_cast<const float4*>(stored) + warp_start + (four & (warp_fours - 1));
  const auto* sums = reinterpret_cast<const float4*>(stored) + warp_start + warp_fours;
  const auto step = static_cast<unsigned>(arguments.piece_floats() / 4);

  invariant::RowSums total;
  float4 output{};
  for (int first = 0; first < unit.pieces; first += kInFlight) {
    float4 their_sums[kInFlight];
    float4 their_values[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint64_t offset = uint64_t{step} * static_cast<unsigned>(lesser(first + i, unit.pieces - 1));
      their_sums[i] = __ldcg(sums + offset);
      their_values[i] = __ldcg(values + offset);
    }
    // With a branch for each piece, ptxas would load them one after another.
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float4& own = their_sums[i];
      const invariant::RowSums part{own.x, own.y, own.z, own.w};
      const bool present = first + i < unit.pieces;
      invariant::RowSums both = total;
      const float4 folded = both.take_in(part)(output, their_values[i]);
      total = present ? both : total;
      output = present ? folded : output;
    }
  }

  const ResultRow result(arguments, unit.rows, row_at(arguments, unit.rows, row), total, four == 0);
  const int column = four / kRowLanes * 16 + four % kRowLanes * 2;
  const auto store = [&]<class T>() {
    result.store_pair<T>(column, output.x, output.y);
    result.store_pair<T>(column + 8, output.z, output.w);
  };
  if (arguments.params.dtype == DType::bfloat16) {
    store.template operator()<Bfloat16>();
  } else {
    store.template operator()<Float16>();
  }
}

}  // namespace clearhead::detail::gpu::decoding
