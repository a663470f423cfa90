// Barriers and the other ways in which Hopper's warps, blocks and kernels wait for each other.
#pragma once

#include <cuda/ptx>

#include "backends/gpu/pairs.cuh"
#include "backends/gpu/warp.cuh"

namespace clearhead::detail::hopper {

namespace ptx = cuda::ptx;

using namespace gpu::basics;

/// Tells the compiler that all lanes hold the same value, so that it can use uniform registers and branches.
template <class T>
__device__ __forceinline__ T uniform(T value) {
  return __shfl_sync(kWholeWarp, value, 0);
}

/// True in one lane of a whole warp, always the same.
__device__ __forceinline__ bool elected() {
  uint32_t chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen != 0;
}

/// For a condition that is the same in all lanes. Cheaper than uniform(), which goes through shared memory's pipeline.
__device__ __forceinline__ bool agreed(bool condition) {
  return __any_sync(kWholeWarp, condition) != 0;
}

// One lane arrives for its whole warp. racecheck cannot see that the lanes run together, so a build for it has them
// all arrive.
#ifdef CLEARHEAD_RACECHECK
inline constexpr uint32_t kWarpArrivals = 32;
#else
inline constexpr uint32_t kWarpArrivals = 1;
#endif

struct Barrier {
  uint64_t state;

  __device__ __forceinline__ void init(uint32_t arrivals) { ptx::mbarrier_init(&state, arrivals); }

  /// Makes kWarpArrivals arrivals, after all the warp's lanes' accesses.
  __device__ __forceinline__ void warp_arrives() {
    __syncwarp();
    if (kWarpArrivals > 1 || elected()) ptx::mbarrier_arrive(&state);
  }

  __device__ __forceinline__ void arrive_expecting(uint32_t bytes) {
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &state, bytes);
  }

  /// For a wait that is long and not urgent. Polling takes shared memory's bandwidth from the products.
  __device__ __forceinline__ void doze(uint32_t phase) {
    while (!ptx::mbarrier_try_wait_parity(&state, phase & 1U)) __nanosleep(200);
  }

  /// For a warp that mostly waits, beside others that are short of turns to issue: the barrier wakes it.
  __device__ __forceinline__ void sleep(uint32_t phase) {
    constexpr uint32_t kMostNanoseconds = 100'000;
    while (!ptx::mbarrier_try_wait_parity(&state, phase & 1U, kMostNanoseconds)) {
    }
  }

  /// Waits for the end of phase `phase`, counted from 0. Only its parity matters; phase -1 has always ended.
  __device__ __forceinline__ void wait(uint32_t phase) {
    while (!ptx::mbarrier_try_wait_parity(&state, phase & 1U)) {
    }
  }
};

/// The barriers of a ring of buffers. Both ends count the entries that have passed, and entry n is in slot(n).
template <uint32_t kSlots>
struct Ring {
  Barrier filled[kSlots];
  Barrier emptied[kSlots];

  __device__ __forceinline__ static uint32_t slot(uint32_t n) { return n % kSlots; }

  __device__ __forceinline__ void init(uint32_t filling_arrivals, uint32_t reading_warps) {
    for (uint32_t index = 0; index < kSlots; ++index) {
      filled[index].init(filling_arrivals);
      emptied[index].init(reading_warps * kWarpArrivals);
    }
  }

  /// Waits until entry n may be written, and returns the barrier that announces it.
  __device__ __forceinline__ Barrier& acquire(uint32_t n) {
    emptied[slot(n)].wait(n / kSlots - 1);
    return filled[slot(n)];
  }

  __device__ __forceinline__ Barrier& acquire_dozing(uint32_t n) {
    emptied[slot(n)].doze(n / kSlots - 1);
    return filled[slot(n)];
  }

  __device__ __forceinline__ Barrier& acquire_asleep(uint32_t n) {
    emptied[slot(n)].sleep(n / kSlots - 1);
    return filled[slot(n)];
  }

  __device__ __forceinline__ void wait(uint32_t n) { filled[slot(n)].wait(n / kSlots); }
  __device__ __forceinline__ void wait_asleep(uint32_t n) { filled[slot(n)].sleep(n / kSlots); }
  __device__ __forceinline__ void release(uint32_t n) { emptied[slot(n)].warp_arrives(); }
};

__device__ __forceinline__ void sync_warpgroup(int group) {
  asm volatile("bar.sync %0, 128;" ::"r"(group + 1) : "memory");
}

/// Between this thread's ordinary stores to shared memory and their use by wgmma or a bulk copy.
__device__ __forceinline__ void publish_shared_stores() {
  ptx::fence_proxy_async(ptx::space_shared);
}

/// For a kernel that reads before the one ahead of it has ended: makes visible, to bulk copies too, what that one had
/// waited for or released when it let this one start.
__device__ __forceinline__ void acquire_early_inputs() {
  asm volatile("fence.acquire.gpu;" ::: "memory");
  ptx::fence_proxy_async(ptx::space_global);
}

template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace clearhead::detail::hopper
