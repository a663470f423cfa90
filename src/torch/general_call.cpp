// torch.ops.clearhead.forward and backward, which take every argument and which compilers and modes see.
// python/clearhead/_call adds their autograd and their traced shapes.
#include <torch/csrc/stable/ops.h>

#include <utility>

#include "core/views.hpp"
#include "torch/pass.hpp"
#include "torch/schema.hpp"

namespace clearhead::detail::binding {
namespace {

Results<4> forward(Stack stack) {
  const Inputs inputs(stack);
  const auto [arguments, policy, usage] = inputs.parse();
  const Device device = arguments.q.device;
  Pass pass("forward", arguments, policy, usage);

  const Result out("out", out_spec(arguments), device);
  const Result lse("lse", lse_spec(pass.params()), device);
  const Result statistics("the row statistics", statistics_spec(pass.params()), device);
  const Result max_logit("max_logit", usage.max_logit ? max_logit_spec(pass.params()) : nothing(), device);
  OutputViews outputs{out.view(), lse.view(), statistics.view().data, {}};
  if (usage.max_logit) outputs.max_logit = max_logit.view();
  pass.run(validate_forward(arguments, pass.params(), outputs));
  return {out.boxed(), lse.boxed(), statistics.boxed(), max_logit.boxed()};
}

/// The backward's kernels know one sink for each head, and a joined batch may have one for each sequence too. The
/// tangent kernels take those, and a backward, being linear in the results' gradients, is its own tangent along them.
void run_with_sinks_by_sequence(Pass& pass, BackwardTensors backward) {
  TangentTensors tangent;
  tangent.of = TangentOf::backward;
  tangent.grad_out = tangent.grad_out_tangent = backward.grad_out;
  tangent.grad_lse_tangent = backward.grad_lse;
  if (pass.params().sinks.batch_stride != 0) {
    tangent.gradients = {backward.grad_q, backward.grad_k, backward.grad_v, backward.grad_bias, backward.grad_sinks};
    return pass.run(tangent);
  }
  // The sinks are the same throughout, and only their gradient must be kept apart.
  tangent.gradients.sinks = std::exchange(backward.grad_sinks, {});
  pass.run(backward);
  if (tangent.gradients.sinks.data != nullptr) pass.run(tangent);
}

Results<5> backward(Stack stack) {
  Inputs inputs(stack);
  const auto out = inputs.stack.take<TorchTensor>();
  const auto lse = inputs.stack.take<TorchTensor>();
  const auto statistics = inputs.stack.take<TorchTensor>();
  const auto grad_out = inputs.stack.take<TorchTensor>();
  auto grad_lse = inputs.stack.take<OptionalTensor>();
  const bool with_bias = inputs.stack.take<bool>() && inputs.bias;
  const bool with_sinks = inputs.stack.take<bool>() && inputs.sinks;

  // The planner is pure and sees what the forward saw, so it chooses the same backend.
  auto [arguments, policy, usage] = inputs.parse();
  arguments.training = true;
  const Device device = arguments.q.device;
  Pass pass("backward", arguments, policy, usage);
  const TensorView saved = view_of("statistics", statistics);
  check_contiguous("statistics", saved, statistics_spec(pass.params()), device);
  const OutputViews outputs{view_of("out", out), view_of("lse", lse), saved.data, {}};
  if (grad_lse && !grad_lse->is_contiguous()) grad_lse = torch::stable::contiguous(*grad_lse);

  const Result grad_q("q's gradient", gradient_spec(arguments.q), device);
  const Result grad_k("k's gradient", gradient_spec(arguments.k), device);
  const Result grad_v("v's gradient", gradient_spec(arguments.v), device);
  const Result grad_bias("the bias's gradient", with_bias ? gradient_spec(*arguments.bias) : nothing(), device);
  const Result grad_sinks("the sinks' gradient", with_sinks ? gradient_spec(*arguments.sinks) : nothing(), device);
  const GradientViews gradients{.grad_out = view_of("grad_out", grad_out),
                                .grad_lse = view_of("grad_lse", grad_lse),
                                .grad_q = grad_q.view(),
                                .grad_k = grad_k.view(),
                                .grad_v = grad_v.view(),
                                .grad_bias = with_bias ? OptionalView(grad_bias.view()) : std::nullopt,
                                .grad_sinks = with_sinks ? OptionalView(grad_sinks.view()) : std::nullopt};
  const BackwardTensors tensors = validate_backward(arguments, pass.params(), outputs, gradients);
  if (arguments.sinks && arguments.sinks->rank() == 2) {
    run_with_sinks_by_sequence(pass, tensors);
  } else {
    pass.run(tensors);
  }
  return {grad_q.boxed(), grad_k.boxed(), grad_v.boxed(), grad_bias.boxed(), grad_sinks.boxed()};
}

// Traced calls have no data and symbolic sizes, so they reach the core's rules through these two.

std::vector<int64_t> order_of_dimensions(const std::vector<int64_t>& strides) {
  if (strides.size() > Order().size()) refuse("a result cannot have ", strides.size(), " dimensions. Use at most 4.");
  const Order order = memory_order(strides);
  return {order.begin(), order.begin() + std::ssize(strides)};
}

std::vector<int64_t> axes_of_lse(const std::string& layout_name, int64_t rank) {
  const Axes axes = axes_of(parse_layout(layout_name));
  if (rank != axes.rank) {
    refuse("q has ", rank, " dimensions, but layout '", layout_name, "' needs ", axes.rank,
           ". Reshape it, or name the layout that it has.");
  }
  if (axes.batch < 0) return {axes.heads, axes.rows};
  return {axes.batch, axes.heads, axes.rows};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(clearhead, library) {
  library.def(concatenate("forward(", parameters_with(), ") -> (Tensor, Tensor, Tensor, Tensor)").c_str());
  // Only the second has autograd, whose kernel in Python would slow every compiled backward.
  for (const char* name : {"backward", "differentiable_backward"}) {
    library.def(
        concatenate(name, "(", parameters_with(kBackwardParameters), ") -> (Tensor, Tensor, Tensor, Tensor, Tensor)")
            .c_str());
  }
  library.def("_memory_order(int[] strides) -> int[]");
  library.def("_lse_axes(str layout, int rank) -> int[]");
}

// For every device, so that one that has no backend gets our own message.
STABLE_TORCH_LIBRARY_IMPL(clearhead, CompositeExplicitAutograd, library) {
  library.impl("forward", boxed<forward>);
  library.impl("backward", boxed<backward>);
  library.impl("differentiable_backward", boxed<backward>);
  library.impl("_memory_order", TORCH_BOX(&order_of_dimensions));
  library.impl("_lse_axes", TORCH_BOX(&axes_of_lse));
}

}  // namespace clearhead::detail::binding
