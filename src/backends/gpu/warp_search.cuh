#pragma once

#include "backends/gpu/warp.cuh"

namespace clearhead::detail::gpu {

/// last_index_where for a whole warp, in a fifth of the steps.
template <class Condition>
__device__ int search_together(int count, Condition holds) {
  int low = 0;
  while (count > 1) {
    const int stride = ceil_div(count, 32);
    const int offset = lane_index() * stride;
    const int passed = stride * __popc(__ballot_sync(kWholeWarp, offset > 0 && offset < count && holds(low + offset)));
    low += passed;
    count = lesser(stride, count - passed);
  }
  return low;
}

}  // namespace clearhead::detail::gpu
