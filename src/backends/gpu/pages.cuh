// Paged caches on the GPU. An attention kernel reads zeros for a page outside the cache. The table is checked apart
// from it, and a fault then turns all results into NaN, as invalid lengths do.
#pragma once

#include "backends/gpu/unused_rows.cuh"
#include "backends/gpu/warp.cuh"
#include "core/pages.hpp"

namespace clearhead::detail::gpu {

/// The low words of a sequence's entries. Nothing here waits for one, so it can be read well before its use.
class PageRow {
 public:
  __device__ __forceinline__ PageRow(const Pages& pages, int sequence)
      : first_(static_cast<const int*>(pages.table.data) + sequence * pages.batch_stride * (pages.table.wide ? 2 : 1)),
        stride_(pages.table.stride * (pages.table.wide ? 2 : 1)) {}

  __device__ __forceinline__ int operator[](unsigned entry) const { return first_[entry * stride_]; }

 private:
  const int* first_;
  int64_t stride_;
};

__device__ __forceinline__ bool is_in_cache(const Pages& pages, int page) {
  return static_cast<unsigned>(page) < static_cast<unsigned>(pages.count);
}

/// Whether a warp's share of the used entries is inside the cache, for valid lengths. Each lane has its own answer.
__device__ inline bool entries_valid(const Params& params, WarpShare share) {
  constexpr int kInFlight = 8;
  constexpr int kBundle = kInFlight * kWarpSize;
  const Pages& pages = params.pages;
  bool valid = true;
  for (int base = 0; base < params.batch; base += kWarpSize) {
    // Bundle b of sequence s goes to warp s + b.
    const int own = base + lane_index();
    const int own_used = own < params.batch ? ceil_div(static_cast<int>(params.keys.lengths[own]), pages.size) : 0;
    const int own_first = (share.index + share.count - own % share.count) % share.count * kBundle;
    for (uint32_t lanes = __ballot_sync(kWholeWarp, own_first < own_used); lanes != 0; lanes &= lanes - 1) {
      const int lane = __ffs(static_cast<int>(lanes)) - 1;
      const int used = __shfl_sync(kWholeWarp, own_used, lane);
      for (int first = __shfl_sync(kWholeWarp, own_first, lane); first < used; first += share.count * kBundle) {
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          const int64_t page = page_at(pages, base + lane, lesser(first + i * kWarpSize + lane_index(), used - 1));
          valid &= static_cast<uint64_t>(page) < static_cast<uint64_t>(pages.count);
        }
      }
    }
  }
  return valid;
}

}  // namespace clearhead::detail::gpu
