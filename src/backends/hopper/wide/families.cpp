// The wide and the gathering kernels as the runtime sees them.

#include "backends/backend.hpp"
#include "backends/gpu/aligned.hpp"
#include "backends/hopper/wide/passes.hpp"

namespace clearhead::detail {
namespace hopper::wide {
namespace {

class Family final : public Backend {
 public:
  explicit Family(Walk walk) : walk_(walk) {}

  std::vector<std::string> notes(const Params& params, const Machine& /*machine*/) const override {
    if (walk_ != Walk::all_keys || !params.masked()) return {};
    return {
        "above head size 256, the scores that the mask hides are still computed; causal, window, chunk and "
        "cu_seqlens_q skip theirs"};
  }

  size_t forward_workspace(const Params& params, const ForwardTensors& /*tensors*/,
                           const Machine& /*machine*/) const override {
    return wide::forward_workspace(params, walk_);
  }

  size_t backward_workspace(const Params& params, const BackwardTensors& tensors,
                            const Machine& machine) const override {
    return wide::backward_workspace(params, tensors, machine, walk_);
  }

  void forward(const Params& params, const ForwardTensors& tensors, const Launch& launch) const override {
    run_forward(params, tensors, launch, walk_);
  }

  void backward(const Params& params, const BackwardTensors& tensors, const Launch& launch) const override {
    run_backward(params, tensors, launch, walk_);
  }

 private:
  Walk walk_;
};

template <Walk kWalk>
const Backend& family() {
  static const auto kernels = gpu::with_aligned_rows(std::make_unique<Family>(kWalk));
  return *kernels;
}

}  // namespace
}  // namespace hopper::wide

const Backend& wide_kernels() {
  return hopper::wide::family<hopper::wide::Walk::all_keys>();
}

const Backend& gathering_kernels() {
  return hopper::wide::family<hopper::wide::Walk::chosen_keys>();
}

const Backend& merging_gathering_kernels() {
  return hopper::wide::family<hopper::wide::Walk::chosen_keys_merged>();
}

}  // namespace clearhead::detail
