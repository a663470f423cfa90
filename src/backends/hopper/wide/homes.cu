// Finds which copy of the sums each multiprocessor reaches sooner. See Copies. A wrong answer only costs time.
#include "backends/gpu/launch.hpp"
#include "backends/gpu/warp.cuh"
#include "backends/hopper/wide/arguments.hpp"

namespace clearhead::detail::hopper::wide {
namespace {

using namespace gpu::basics;

constexpr int kWarps = 16;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kLineFloats = 32;

/// A load would not do: the nearer half of the cache keeps what it has read from the other.
__device__ uint32_t clocks_to_add_zero(float* sum) {
  uint32_t start;
  uint32_t end;
  asm volatile(
      "{ .reg .f32 old; .reg .pred waits; mov.u32 %0, %%clock; atom.relaxed.gpu.global.add.f32 old, [%2], 0f00000000;"
      "setp.eq.f32 waits, old, 0f00000000; mov.u32 %1, 0; @waits mov.u32 %1, %%clock; }"
      : "=&r"(start), "=&r"(end)
      : "l"(sum)
      : "memory");
  return end - start;
}

/// The first try brings the lines into the cache.
__device__ bool second_copy_is_nearer(float* first_copy, int tries) {
  uint32_t least[2] = {~0U, ~0U};
#pragma unroll 1
  for (int attempt = 0; attempt < tries; ++attempt) {
#pragma unroll
    for (int copy = 0; copy < 2; ++copy) {
      least[copy] = lesser(least[copy], clocks_to_add_zero(first_copy + copy * Copies::kPageFloats));
    }
  }
  return least[1] < least[0];
}

/// One lane of each warp measures. The first half of the cache is the one that holds the very first page.
__global__ void __launch_bounds__(kThreads) find_homes_kernel(const __grid_constant__ Scatter scatter) {
  __shared__ bool in_second_half;
  const Copies& copies = scatter.copies;
  if (threadIdx.x == 0) {
    const int line = static_cast<int>(blockIdx.x) % (Copies::kPageFloats / kLineFloats);
    in_second_half = second_copy_is_nearer(scatter.sums + line * kLineFloats, 6);
    copies.halves[Copies::multiprocessor()] = in_second_half ? ~0U : 0;
  }
  __syncthreads();
  if (lane_index() != 0) return;
  for (int pair = static_cast<int>(blockIdx.x * kWarps + threadIdx.x / kWarpSize);
       pair < copies.groups * scatter.panels; pair += static_cast<int>(gridDim.x) * kWarps) {
    if (second_copy_is_nearer(scatter.sums + int64_t{pair} * scatter.panel_pitch(), 3) != in_second_half) {
      atomicOr(copies.homes + pair / scatter.panels, 1U << pair % scatter.panels);
    }
  }
}

}  // namespace

void find_homes(Scatter scatter, const Launch& launch) {
  constexpr int kOneBlockEach = 128 * 1024;  // of shared memory, so that the blocks take every multiprocessor
  gpu::launch_kernel(reinterpret_cast<const void*>(find_homes_kernel),
                     {launch.machine.multiprocessors, kThreads, kOneBlockEach}, scatter, launch,
                     "finding where the L2 cache keeps the sums");
}

}  // namespace clearhead::detail::hopper::wide
