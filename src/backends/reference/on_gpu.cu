// The reference's passes on a GPU.
#include "backends/reference/cache_update.hpp"
#include "backends/reference/step_kernel.cuh"
#include "backends/reference/tangents.hpp"

namespace clearhead::detail::reference {

void forward_on_gpu(const Params& params, const ForwardTensors& tensors, const Launch& launch) {
  forward_pass(params, tensors, launch.workspace, RunOnStream{static_cast<cudaStream_t>(launch.stream)});
}

void backward_on_gpu(const Params& params, const BackwardTensors& tensors, const Launch& launch) {
  backward_pass(params, tensors, launch.workspace, RunOnStream{static_cast<cudaStream_t>(launch.stream)});
}

void tangents_on_gpu(const Params& params, const TangentTensors& tensors, const Launch& launch) {
  tangent_pass(params, tensors, launch.workspace, RunOnStream{static_cast<cudaStream_t>(launch.stream)});
}

void update_cache_on_gpu(const CacheUpdate& update, const Launch& launch) {
  constexpr int kShares = 16;  // of a row, so that neighbouring threads fill a sector of memory
  cache_update_pass(update, kShares, RunOnStream{static_cast<cudaStream_t>(launch.stream)});
}

}  // namespace clearhead::detail::reference
