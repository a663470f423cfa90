// Launches a kernel that takes one argument and needs dynamic shared memory.
#pragma once

#include "backends/backend.hpp"
#include "backends/gpu/check.hpp"

namespace clearhead::detail::gpu {

inline constexpr int kSharedBytesWithoutAsking = 48 * 1024;

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes;
  bool early = false;  // from sm_90 on, it may start before the kernel ahead of it ends, and waits on the device
};

template <class Arguments>
void launch_kernel(const void* kernel, const Grid& grid, Arguments& arguments, const Launch& launch,
                   const char* action) {
  if (grid.blocks == 0) return;
  if (grid.shared_bytes > kSharedBytesWithoutAsking) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.shared_bytes), action);
  }
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = dim3(static_cast<unsigned>(grid.blocks)),
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                                  .stream = static_cast<cudaStream_t>(launch.stream),
                                  .attrs = &early,
                                  .numAttrs = grid.early && launch.machine.compute_capability >= 90 ? 1U : 0U};
  void* pointers[] = {&arguments};
  check(cudaLaunchKernelExC(&config, kernel, pointers), action);
}

}  // namespace clearhead::detail::gpu
