// Runs each step as a kernel, with one thread for each job.
#include "backends/gpu/check.hpp"
#include "backends/reference/cache_update.hpp"
#include "backends/reference/merge.hpp"
#include "backends/reference/tangents.hpp"

namespace clearhead::detail::reference {
namespace {

constexpr int kThreads = 64;
constexpr int kShares = 16;  // of a row, so that neighbouring threads fill a sector of memory
constexpr int64_t kMaxBlocks = 1 << 20;

template <class Step>
__global__ void __launch_bounds__(kThreads) step_kernel(const __grid_constant__ Step step, int64_t count) {
  const int64_t threads = int64_t{gridDim.x} * kThreads;
  for (int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x; index < count; index += threads) step(index);
}

struct RunOnStream {
  cudaStream_t stream;

  template <class Step>
  void operator()(const Step& step) const {
    const int64_t count = step.count();
    if (count == 0) return;
    const auto blocks = static_cast<unsigned>(lesser(ceil_div<int64_t>(count, kThreads), kMaxBlocks));
    step_kernel<<<blocks, kThreads, 0, stream>>>(step, count);
    gpu::check(cudaGetLastError(), "launching a reference kernel");
  }
};

}  // namespace

void forward_on_gpu(const Params& params, const ForwardTensors& tensors, const Launch& launch) {
  forward_pass(params, tensors, launch.workspace, RunOnStream{static_cast<cudaStream_t>(launch.stream)});
}

void backward_on_gpu(const Params& params, const BackwardTensors& tensors, const Launch& launch) {
  backward_pass(params, tensors, launch.workspace, RunOnStream{static_cast<cudaStream_t>(launch.stream)});
}

void tangents_on_gpu(const Params& params, const TangentTensors& tensors, const Launch& launch) {
  tangent_pass(params, tensors, launch.workspace, RunOnStream{static_cast<cudaStream_t>(launch.stream)});
}

void merge_on_gpu(const Merge& merge, const Launch& launch) {
  merge_pass(merge, kShares, RunOnStream{static_cast<cudaStream_t>(launch.stream)});
}

void update_cache_on_gpu(const CacheUpdate& update, const Launch& launch) {
  cache_update_pass(update, kShares, RunOnStream{static_cast<cudaStream_t>(launch.stream)});
}

}  // namespace clearhead::detail::reference
