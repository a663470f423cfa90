#include "runtime/call.hpp"

#include <algorithm>
#include <memory>

#include "core/lengths.hpp"
#include "core/results.hpp"
#include "core/validate.hpp"
#include "runtime/gpu.hpp"
#include "runtime/transfers.hpp"

namespace clearhead::detail::runtime {

Call::Call(const Arguments& arguments, Policy policy, int cpu_threads)
    : arguments_(&arguments),
      policy_(std::move(policy)),
      params_(validate(arguments)),
      machine_(arguments.q.device.is_gpu() ? describe_gpu(arguments.q.device.index())
                                           : Machine{.cpu_threads = cpu_threads}),
      candidate_(&choose_backend(params_, machine_, policy_)),
      upload_bytes_(round_up(upload_bytes(arguments, params_), kWorkspaceAlignment)) {}

Explanation Call::explain() const {
  Explanation explanation = explain_choice(params_, machine_, policy_);
  std::ranges::move(upload_notes(*arguments_, params_), std::back_inserter(explanation.notes));
  return explanation;
}

size_t Call::with_own_part(size_t backend_bytes) const {
  const size_t bytes = upload_bytes_ + backend_bytes;
  return bytes == 0 ? 0 : bytes + kWorkspaceAlignment;
}

size_t Call::workspace_bytes(const ForwardTensors& tensors) const {
  return with_own_part(candidate_->backend->forward_workspace(params_, tensors, machine_));
}

size_t Call::workspace_bytes(const BackwardTensors& tensors) const {
  return with_own_part(candidate_->backend->backward_workspace(params_, tensors, machine_));
}

size_t Call::typical_workspace_bytes() const {
  alignas(kWorkspaceAlignment) static std::byte placeholder;
  const Arguments& arguments = *arguments_;
  const auto place = [&](const ResultSpec& spec) { return spec.view(&placeholder, arguments.q.device); };

  const ResultSpec out = out_spec(arguments);
  const ResultSpec lse = lse_spec(params_);
  const ResultSpec max_logit = max_logit_spec(params_);
  const OutputViews outputs{place(out), place(lse), &placeholder, place(max_logit)};

  const ResultSpec grad_q = gradient_spec(arguments.q);
  const ResultSpec grad_k = gradient_spec(arguments.k);
  const ResultSpec grad_v = gradient_spec(arguments.v);
  std::optional<ResultSpec> grad_bias;
  std::optional<ResultSpec> grad_sinks;
  GradientViews gradients{place(out), place(lse), place(grad_q), place(grad_k), place(grad_v), {}, {}};
  if (arguments.bias) gradients.grad_bias = place(grad_bias.emplace(gradient_spec(*arguments.bias)));
  if (arguments.sinks) gradients.grad_sinks = place(grad_sinks.emplace(gradient_spec(*arguments.sinks)));

  return std::max(workspace_bytes(validate_forward(arguments, params_, outputs)),
                  workspace_bytes(validate_backward(arguments, params_, outputs, gradients)));
}

Call::Ready Call::prepare(const Resources& resources) const {
  check_cpu_lengths(*arguments_, params_);

  void* workspace = resources.workspace;
  size_t room = resources.workspace_bytes;
  std::align(kWorkspaceAlignment, 0, workspace, room);
  Ready ready{params_,
              {machine_, resources.stream, static_cast<std::byte*>(workspace) + upload_bytes_, resources.parallel_for}};
  if (machine_.gpu) {
    make_gpu_current(arguments_->q.device.index());
    check_gpu_lengths_if_asked(*arguments_, params_, resources.stream);
    if (upload_bytes_ != 0) upload_cpu_values(*arguments_, ready.params, workspace, resources.stream);
  }
  return ready;
}

void Call::run(const ForwardTensors& tensors, const Resources& resources) const {
  const Ready ready = prepare(resources);
  candidate_->backend->forward(ready.params, tensors, ready.launch);
}

void Call::run(const BackwardTensors& tensors, const Resources& resources) const {
  const Ready ready = prepare(resources);
  candidate_->backend->backward(ready.params, tensors, ready.launch);
}

}  // namespace clearhead::detail::runtime
