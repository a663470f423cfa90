// Launches a kernel that takes one argument and needs dynamic shared memory.
#pragma once

#include "backends/backend.hpp"
#include "backends/gpu/check.hpp"

namespace clearhead::detail::gpu {

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes;
};

template <class Arguments>
void launch_kernel(const void* kernel, const Grid& grid, Arguments& arguments, const Launch& launch,
                   const char* action) {
  if (grid.blocks == 0) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.shared_bytes), action);
  void* pointers[] = {&arguments};
  check(cudaLaunchKernel(kernel, dim3(static_cast<unsigned>(grid.blocks)), dim3(grid.threads), pointers,
                         grid.shared_bytes, static_cast<cudaStream_t>(launch.stream)),
        action);
}

}  // namespace clearhead::detail::gpu
