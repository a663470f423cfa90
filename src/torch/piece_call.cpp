// torch.ops.clearhead._piece_forward and _piece_backward, which the ring calls at each step. They differ from the
// general operators in what spares host time: k and v are both the message that has them side by side, their gradients
// come as such a message, and a result that was not asked for is None.
#include "torch/columns.hpp"
#include "torch/pass.hpp"
#include "torch/schema.hpp"

namespace clearhead::detail::binding {
namespace {

using torch::stable::detail::from;

int64_t columns_of(const TensorView& tensor) {
  return tensor.shape.empty() ? 0 : tensor.shape.back();
}

struct Message {
  Message(const TensorView& message, const TensorView& q)
      : keys("the message", message, 0, columns_of(q)),
        values("the message", message, columns_of(q), columns_of(message) - columns_of(q)) {}

  Columns keys;
  Columns values;
};

StableIValue boxed_if_made(const std::optional<Result>& result) {
  return from(result ? OptionalTensor(torch::stable::detail::to<TorchTensor>(result->boxed())) : std::nullopt);
}

Results<4> forward(Stack stack) {
  const Inputs inputs(stack);
  auto [arguments, policy, usage] = inputs.parse();
  const Message message(arguments.k, arguments.q);
  arguments.k = message.keys.view();
  arguments.v = message.values.view();
  const Device device = arguments.q.device;
  Pass pass("forward", arguments, policy, usage);

  const Result out("out", out_spec(arguments), device);
  const Result lse("lse", lse_spec(pass.params()), device);
  const Result statistics("the row statistics", statistics_spec(pass.params()), device);
  OutputViews outputs{out.view(), lse.view(), statistics.view().data, {}};
  std::optional<Result> max_logit;
  if (usage.max_logit) outputs.max_logit = max_logit.emplace("max_logit", max_logit_spec(pass.params()), device).view();
  pass.run(validate_forward(arguments, pass.params(), outputs));
  return {out.boxed(), lse.boxed(), statistics.boxed(), boxed_if_made(max_logit)};
}

Results<3> backward(Stack stack) {
  Inputs inputs(stack);
  const auto out = inputs.stack.take<TorchTensor>();
  const auto lse = inputs.stack.take<TorchTensor>();
  const auto statistics = inputs.stack.take<TorchTensor>();
  const auto grad_out = inputs.stack.take<TorchTensor>();
  const auto grad_lse = inputs.stack.take<OptionalTensor>();
  if (inputs.stack.take<bool>()) refuse("with_bias is set, but a piece of the ring has no bias. Leave it out.");
  const bool with_sinks = inputs.stack.take<bool>() && inputs.sinks;

  auto [arguments, policy, usage] = inputs.parse();
  const Device device = arguments.q.device;
  const Message message(arguments.k, arguments.q);
  const ResultSpec message_spec(arguments.k.dtype, arguments.k.shape);
  arguments.k = message.keys.view();
  arguments.v = message.values.view();
  arguments.training = true;
  Pass pass("backward", arguments, policy, usage);
  const TensorView saved = view_of("statistics", statistics);
  check_contiguous("statistics", saved, statistics_spec(pass.params()), device);
  const OutputViews outputs{view_of("out", out), view_of("lse", lse), saved.data, {}};

  const Result grad_q("q's gradient", gradient_spec(arguments.q), device);
  const Result grad_message("the keys' and values' gradients", message_spec, device);
  const Message parts(grad_message.view(), arguments.q);
  GradientViews gradients{.grad_out = view_of("grad_out", grad_out),
                          .grad_lse = view_of("grad_lse", grad_lse),
                          .grad_q = grad_q.view(),
                          .grad_k = parts.keys.view(),
                          .grad_v = parts.values.view(),
                          .grad_bias = {},
                          .grad_sinks = {}};
  std::optional<Result> grad_sinks;
  if (with_sinks) {
    gradients.grad_sinks = grad_sinks.emplace("the sinks' gradient", gradient_spec(*arguments.sinks), device).view();
  }
  pass.run(validate_backward(arguments, pass.params(), outputs, gradients));
  return {grad_q.boxed(), grad_message.boxed(), boxed_if_made(grad_sinks)};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(clearhead, library) {
  library.def(concatenate("_piece_forward(", parameters_with(), ") -> (Tensor, Tensor, Tensor, Tensor?)").c_str());
  library.def(
      concatenate("_piece_backward(", parameters_with(kBackwardParameters), ") -> (Tensor, Tensor, Tensor?)").c_str());
}

STABLE_TORCH_LIBRARY_IMPL(clearhead, CompositeExplicitAutograd, library) {
  library.impl("_piece_forward", boxed<forward>);
  library.impl("_piece_backward", boxed<backward>);
}

}  // namespace clearhead::detail::binding
