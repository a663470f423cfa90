// The hopper backend's tiled kernels as the runtime sees them.

#include "backends/backend.hpp"

#include "backends/gpu/aligned.hpp"
#include "backends/gpu/side_results.hpp"
#include "backends/hopper/passes.hpp"
#include "backends/hopper/tensor_map.hpp"
#include "backends/mma/cache_family.hpp"

namespace clearhead::detail {
namespace hopper {
namespace {

class HopperBackend final : public Backend {
 public:
  std::vector<std::string> slow_paths(const Params& params, const Machine& /*machine*/) const override {
    if (params.bias.data == nullptr || bias_has_map(params)) return {};
    return {
        "bias is read one element at a time, which takes about 1.6 times as long; give it q's dtype and contiguous "
        "rows that start at multiples of 16 bytes"};
  }

  size_t forward_workspace(const Params& params, const ForwardTensors& /*tensors*/,
                           const Machine& machine) const override {
    return hopper::forward_workspace(params, machine);
  }

  size_t backward_workspace(const Params& params, const BackwardTensors& tensors,
                            const Machine& machine) const override {
    return hopper::backward_workspace(params, tensors, machine);
  }

  void forward(const Params& params, const ForwardTensors& tensors, const Launch& launch) const override {
    run_forward(params, tensors, launch);
    gpu::write_max_logit(params, tensors, launch);
  }

  void backward(const Params& params, const BackwardTensors& tensors, const Launch& launch) const override {
    run_backward(params, tensors, launch);
  }
};

}  // namespace
}  // namespace hopper

const Backend& hopper_cache_kernels() {
  static const auto kernels =
      gpu::cache_family({hopper::invariant_rounding, hopper::forward_workspace, hopper::run_forward});
  return *kernels;
}

const Backend& hopper_backend() {
  static const auto backend = gpu::with_aligned_rows(std::make_unique<hopper::HopperBackend>());
  return *backend;
}

}  // namespace clearhead::detail
