// The backend on mma.sync, for sm_80 and every later GPU.
#include <memory>

#include "backends/ampere/passes.hpp"
#include "backends/gpu/aligned.hpp"
#include "backends/gpu/side_results.hpp"
#include "backends/mma/cache_family.hpp"
#include "backends/mma/decoding.hpp"

namespace clearhead::detail {
namespace ampere {
namespace {

size_t invariant_workspace(const Params& params, const Machine& machine) {
  WorkspaceCursor workspace;
  arrange_invariant(params, {}, machine, workspace);
  return workspace.used();
}

void run_prompts(const Params& params, const ForwardTensors& tensors, const Launch& launch) {
  WorkspaceCursor workspace(launch.workspace);
  const InvariantArguments arguments = arrange_invariant(params, tensors, launch.machine, workspace);
  gpu::list_long_sequences(params, arguments.schedule, launch);
  run_listed(arguments, launch);
}

void run_forward(const Params& params, const ForwardTensors& tensors, const Launch& launch) {
  WorkspaceCursor workspace(launch.workspace);
  if (!takes_invariant_forward(params)) return run(arrange(params, tensors, launch.machine, workspace), launch);
  const InvariantArguments arguments = arrange_invariant(params, tensors, launch.machine, workspace);
  list_work(arguments, launch);
  run_listed(arguments, launch);
  if (params.paged()) gpu::check_page_table(params, tensors, launch);
}

class AmpereBackend final : public Backend {
 public:
  std::vector<std::string> notes(const Params& params, const Machine& /*machine*/) const override {
    if (params.dtype != DType::float32) return {};
    return {"float32 takes three matrix instructions for each product; bfloat16 and float16 are several times faster"};
  }

  size_t forward_workspace(const Params& params, const ForwardTensors& tensors, const Machine& machine) const override {
    if (takes_invariant_forward(params)) return invariant_workspace(params, machine);
    WorkspaceCursor workspace;
    arrange(params, tensors, machine, workspace);
    return workspace.used();
  }

  size_t backward_workspace(const Params& params, const BackwardTensors& tensors,
                            const Machine& machine) const override {
    WorkspaceCursor workspace;
    arrange(params, tensors, machine, workspace);
    return workspace.used();
  }

  void forward(const Params& params, const ForwardTensors& tensors, const Launch& launch) const override {
    run_forward(params, tensors, launch);
    gpu::write_max_logit(params, tensors, launch);
  }

  void backward(const Params& params, const BackwardTensors& tensors, const Launch& launch) const override {
    WorkspaceCursor workspace(launch.workspace);
    run(arrange(params, tensors, launch.machine, workspace), launch);
  }
};

}  // namespace
}  // namespace ampere

const Backend& ampere_cache_kernels() {
  static const auto kernels =
      gpu::cache_family({ampere::invariant_rounding, ampere::invariant_workspace, ampere::run_prompts});
  return *kernels;
}

const Backend& ampere_backend() {
  static const std::unique_ptr<Backend> backend = gpu::with_aligned_rows(std::make_unique<ampere::AmpereBackend>());
  return *backend;
}

}  // namespace clearhead::detail
