// Lays out SavedSquares from the lengths, in the kernel before the backward.
#pragma once

#include "backends/gpu/work_list.cuh"
#include "backends/hopper/backward/saved_squares.hpp"
#include "backends/hopper/ptx/sync.cuh"
#include "backends/hopper/schedule/steps.hpp"

namespace clearhead::detail::hopper {

/// The key tiles that positions leave to the tile of queries with this number, which may be unused.
__device__ inline Range squares_seen(const Params& params, const TileNumbers<kGroupRows>& tiles, int number) {
  if (number >= tiles.count) return {};
  const int index = tiles.sequence_with(number, params, params.queries);
  if (!lengths_valid(params, index)) return {};
  const Sequence sequence = sequence_of(params, index);
  const int tile = number - tiles.first_of(index, sequence.queries.start);
  if (tile < 0 || tile >= ceil_div(sequence.queries.length, kGroupRows)) return {};
  return contributors(params.band, sequence, {kGroupRows, kGroupRows}, tile);
}

/// A whole block calls this. Returns the number of saved heads.
__device__ inline int divide_heads(const Params& params, const SavedSquares& saved) {
  __shared__ int warp_totals[32];
  for (int i = threadIdx.x; i < sizeof(SavedSquares::Square) / sizeof(uint4); i += blockDim.x) {
    reinterpret_cast<uint4*>(saved.data)[i] = {};
  }

  int total = 0;
#pragma unroll 1
  for (int first = 0; first < saved.tiles.count && total <= saved.room; first += blockDim.x) {
    const int number = first + threadIdx.x;
    const Range seen = squares_seen(params, saved.tiles, number);
    const int count = lesser(seen.size(), saved.room + 1);  // keeps the sums inside 32 bits
    const int in_warp = gpu::sum_of_earlier_lanes(count);
    if (lane_index() == 31) warp_totals[threadIdx.x / 32] = in_warp + count;
    __syncthreads();
    const int of_warp = lane_index() < blockDim.x / 32 ? warp_totals[lane_index()] : 0;
    const int before_warp = __reduce_add_sync(kWholeWarp, lane_index() < threadIdx.x / 32 ? of_warp : 0);
    if (number < saved.tiles.count) saved.origins[number] = total + before_warp + in_warp - seen.begin;
    total += __reduce_add_sync(kWholeWarp, of_warp);
    __syncthreads();
  }

  const int heads = total == 0 ? params.queries.heads : lesser(saved.room / total, params.queries.heads);
  if (threadIdx.x == 0) *saved.division = {heads, total};
  return heads;
}

}  // namespace clearhead::detail::hopper
