// Runs a step as a kernel, with one thread for each job.
#pragma once

#include "backends/gpu/check.hpp"
#include "core/portable.hpp"

namespace clearhead::detail::reference {

inline constexpr int kStepThreads = 64;

template <class Step>
__global__ void __launch_bounds__(kStepThreads) step_kernel(const __grid_constant__ Step step, int64_t count) {
  const int64_t threads = int64_t{gridDim.x} * kStepThreads;
  for (int64_t index = int64_t{blockIdx.x} * kStepThreads + threadIdx.x; index < count; index += threads) step(index);
}

struct RunOnStream {
  cudaStream_t stream;

  template <class Step>
  void operator()(const Step& step) const {
    constexpr int64_t kMaxBlocks = 1 << 20;
    const int64_t count = step.count();
    if (count == 0) return;
    const auto blocks = static_cast<unsigned>(lesser(ceil_div<int64_t>(count, kStepThreads), kMaxBlocks));
    step_kernel<<<blocks, kStepThreads, 0, stream>>>(step, count);
    gpu::check(cudaGetLastError(), "launching a reference kernel");
  }
};

}  // namespace clearhead::detail::reference
