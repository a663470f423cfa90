// Device code that the tangent kernels share: finding a block's tile, and finishing a row.
#pragma once

#include "backends/gpu/pairs.cuh"
#include "backends/gpu/tangent_work.hpp"
#include "backends/gpu/warp.cuh"

namespace clearhead::detail::gpu {

struct OwnTile {
  Sequence sequence;
  int index = -1;  // of the sequence; negative if the block has no work
  int head = 0;    // of its own side
  int tile = 0;
};

__device__ __forceinline__ bool has_valid_lengths(const TangentArguments& arguments) {
  return arguments.lengths_valid == nullptr || *arguments.lengths_valid != 0;
}

/// The costliest tiles of a causal sequence come first.
__device__ __forceinline__ OwnTile tile_of_block(const TangentArguments& arguments, int block) {
  const Params& params = arguments.params;
  const WorkList& list = arguments.list;
  if (!has_valid_lengths(arguments)) return {};
  WorkPlace place{};
  if (params.packed) {
    const Side& side = list.over_keys ? params.keys : params.queries;
    const TileNumbers<>& numbers = arguments.numbers;
    const int index = numbers.sequence_with(block % numbers.count, params, side);
    place = {index, block / numbers.count,
             block % numbers.count - numbers.first_of(index, static_cast<int>(side.starts[index]))};
  } else {
    place = list.locate(list.dense_run(params), block);
  }
  const Sequence sequence = sequence_of(params, place.sequence);
  const int tiles = list.tiles_of(sequence);
  if (place.rank >= tiles) return {};
  return {sequence, place.sequence, place.head, list.over_keys ? place.rank : tiles - 1 - place.rank};
}

/// The whole warp calls this. All of a row's lanes get the moments of all its columns.
__device__ __forceinline__ RowMoments<float> merged_over_row(const RowMoments<float>& own) {
  return reduce_lanes<1, kRowLanes>(own, [](const auto& a, const auto& b) { return merged(a, b); });
}

/// Stores what the later kernels need of a row, and the tangent of its LSE.
__device__ __forceinline__ void write_tangent_row(const TangentArguments& arguments, const RowMoments<float>& keys,
                                                  int sequence, int head, int row) {
  const TangentTensors& tensors = arguments.tensors;
  const int64_t index = arguments.params.row_index(sequence, head, row);
  const TangentRow<float> finished = tangent_row(
      keys, sink_moments<float>(arguments.params, tensors.along, sequence, head), grad_lse_at<float>(tensors, index));
  arguments.rows[index] = finished;
  if (tensors.lse_tangent != nullptr) static_cast<float*>(tensors.lse_tangent)[index] = finished.lse_tangent;
}

/// exp(score - max), for a score that is hidden or at most `max`.
__device__ __forceinline__ float weight_of(float score, float max) {
  float weight = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(weight) : "f"(fminf(score - max, 0.0F) * kLog2E));
  return weight;
}

/// Two neighbours in an aligned row.
template <class T>
__device__ __forceinline__ void store_pair(T* place, float first, float second) {
  if constexpr (std::is_same_v<T, float>) {
    *reinterpret_cast<float2*>(place) = {first, second};
  } else {
    *reinterpret_cast<uint32_t*>(place) = pack_pair<T>(first, second);
  }
}

}  // namespace clearhead::detail::gpu
