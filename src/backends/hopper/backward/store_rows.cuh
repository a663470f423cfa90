// How a query gradient that one warpgroup has summed whole leaves its registers.
#pragma once

#include "backends/hopper/arguments.hpp"
#include "backends/hopper/ptx/tma.cuh"

namespace clearhead::detail::hopper {

/// Each warp stages and stores its own rows of the item, so it waits for no other. `warp` counts the computing ones.
template <class T, int kColumns, class Staged>
__device__ __forceinline__ void store_query_rows(const Fragment<kColumns>& grad_q, Staged& staged,
                                                 const BackwardArguments& arguments, const WorkItem& item, int warp) {
  const float factor = arguments.scale * arguments.keep_scale;
  const int row = item.tile * kQueryGradientTile.queries + warp * kWarpRows;
#pragma unroll
  for (int first = 0; first < kColumns; first += Staged::kColumns) {
    if (elected()) await_stores_read();
    __syncwarp();
    store_scaled<T>(staged, 0, grad_q, first, factor, factor);
    publish_shared_stores();
    __syncwarp();
    if (elected()) {
      store_tile(staged, {arguments.grad_q, item.index, item.sequence.queries, item.head, row}, first);
      ptx::cp_async_bulk_commit_group();
    }
  }
}

}  // namespace clearhead::detail::hopper
