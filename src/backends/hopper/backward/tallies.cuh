// How a block tells others, through one of the Tallies, that its bulk copies have landed.
#pragma once

#include <cuda/atomic>

#include "backends/hopper/ptx/tma.cuh"

namespace clearhead::detail::hopper {

/// One thread calls this, after await_stores_done. Completion alone does not order the copies before the count: without
/// the release, sums come out wrong.
__device__ __forceinline__ void count_in(int& tally) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(&tally) : "memory");
}

/// A whole warp calls this. If one lane polled, ptxas would take the warp for divergent in all its other code.
__device__ __forceinline__ void await_count(int& counted, int count) {
  const cuda::atomic_ref<int, cuda::thread_scope_device> tally(counted);
  // Busy polling slows the computing warps by up to 8%, and most if each try acquires, which empties the L1 cache.
  while (agreed(tally.load(cuda::memory_order_relaxed) < count)) {
    __nanosleep(100);
  }
  acquire_early_inputs();
}

}  // namespace clearhead::detail::hopper
