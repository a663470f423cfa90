// The operators that differentiate a pass along a direction. python/clearhead/_derivatives makes every derivative
// beyond the gradient of them, and adds their traced shapes.
#include <torch/csrc/stable/ops.h>

#include "core/views.hpp"
#include "torch/pass.hpp"
#include "torch/schema.hpp"

namespace clearhead::detail::binding {
namespace {

std::string direction_parameters(std::string_view prefix) {
  std::string parameters;
  for (const std::string_view name : {"q", "k", "v", "bias", "sinks"}) {
    parameters += concatenate(parameters.empty() ? "" : ", ", "Tensor? ", prefix, name);
  }
  return parameters;
}

/// A given tensor, which must be like one that the problem has.
TensorView view_like(std::string_view name, const TorchTensor& tensor, const ResultSpec& like, Device device) {
  const TensorView view = view_of(name, tensor);
  if (!view.is(like.dtype()) || !std::ranges::equal(view.shape, like.shape())) {
    refuse(name, " is ", dtype_name(view), " ", list_of(view.shape), ". Make it ", name_of(like.dtype()), " ",
           list_of(like.shape()), ".");
  }
  check_memory(name, view, device);
  return view;
}

/// Owns the tangents of the inputs.
struct GivenDirection {
  explicit GivenDirection(StackReader& stack)
      : q(stack.take<OptionalTensor>()),
        k(stack.take<OptionalTensor>()),
        v(stack.take<OptionalTensor>()),
        bias(stack.take<OptionalTensor>()),
        sinks(stack.take<OptionalTensor>()) {}

  Direction read(const Arguments& arguments) const {
    const auto view = [&](std::string_view name, const TorchTensor& tangent, const OptionalView& input) {
      if (!input) refuse(name, " is given, but the problem has no such input. Leave it out.");
      return view_like(name, tangent, gradient_spec(*input), arguments.q.device);
    };
    Direction direction;
    if (q) direction.q = rows_of(view("q's tangent", *q, arguments.q), arguments.layout);
    if (k) direction.k = rows_of(view("k's tangent", *k, arguments.k), arguments.layout);
    if (v) direction.v = rows_of(view("v's tangent", *v, arguments.v), arguments.layout);
    if (bias) direction.bias = score_tensor_of(view("the bias's tangent", *bias, arguments.bias));
    if (sinks) direction.sinks = head_values_of(view("the sinks' tangent", *sinks, arguments.sinks));
    return direction;
  }

  OptionalTensor q;
  OptionalTensor k;
  OptionalTensor v;
  OptionalTensor bias;
  OptionalTensor sinks;
};

/// The tangents of the output and the LSE.
struct OutputTangents {
  OutputTangents(const Arguments& arguments, const Params& params, bool wanted, TangentTensors& tensors)
      : out("the output's tangent", wanted ? out_spec(arguments) : nothing(), arguments.q.device),
        lse("the LSE's tangent", wanted ? lse_spec(params) : nothing(), arguments.q.device) {
    if (!wanted) return;
    tensors.out_tangent = rows_of(out.view(), arguments.layout);
    tensors.lse_tangent = lse.view().data;
  }

  Result out;
  Result lse;
};

/// The forward's results, and the tangents of its output and LSE.
Results<6> forward_tangent(Stack stack) {
  Inputs inputs(stack);
  const GivenDirection along(inputs.stack);
  const auto [arguments, policy, usage] = inputs.parse();
  const Device device = arguments.q.device;
  Pass pass("tangent", arguments, policy, usage);

  const Result out("out", out_spec(arguments), device);
  const Result lse("lse", lse_spec(pass.params()), device);
  const Result statistics("the row statistics", statistics_spec(pass.params()), device);
  const Result max_logit("max_logit", usage.max_logit ? max_logit_spec(pass.params()) : nothing(), device);
  OutputViews outputs{out.view(), lse.view(), statistics.view().data, {}};
  if (usage.max_logit) outputs.max_logit = max_logit.view();

  TangentTensors tensors;
  tensors.along = along.read(arguments);
  tensors.forward = validate_forward(arguments, pass.params(), outputs);
  const OutputTangents tangents(arguments, pass.params(), true, tensors);
  pass.run(tensors);
  return {out.boxed(), lse.boxed(), statistics.boxed(), max_logit.boxed(), tangents.out.boxed(), tangents.lse.boxed()};
}

/// The tangents of the five gradients, of the output and of the LSE: the Hessian of dot(grad_out, out) +
/// dot(grad_lse, lse) by all that it depends on, times the direction.
Results<7> backward_tangent(Stack stack) {
  Inputs inputs(stack);
  const GivenDirection along(inputs.stack);
  const auto grad_out = inputs.stack.take<TorchTensor>();
  auto grad_lse = inputs.stack.take<OptionalTensor>();
  const auto grad_out_tangent = inputs.stack.take<OptionalTensor>();
  auto grad_lse_tangent = inputs.stack.take<OptionalTensor>();
  const bool with_queries = inputs.stack.take<bool>();
  const bool with_keys = inputs.stack.take<bool>();
  const bool with_bias = inputs.stack.take<bool>() && inputs.bias;
  const bool with_sinks = inputs.stack.take<bool>() && inputs.sinks;
  const bool with_out = inputs.stack.take<bool>();

  auto [arguments, policy, usage] = inputs.parse();
  arguments.training = true;
  const Arguments& problem = arguments;
  const Device device = problem.q.device;
  Pass pass("second derivative", problem, policy, usage);

  const auto rows_like_out = [&](std::string_view name, const TorchTensor& tensor) {
    return rows_of(view_like(name, tensor, out_spec(problem), device), problem.layout);
  };
  const auto values_like_lse = [&](std::string_view name, OptionalTensor& tensor) -> const void* {
    if (!tensor) return nullptr;
    if (!tensor->is_contiguous()) tensor = torch::stable::contiguous(*tensor);
    return view_like(name, *tensor, lse_spec(pass.params()), device).data;
  };
  TangentTensors tensors;
  tensors.of = TangentOf::backward;
  tensors.along = along.read(problem);
  tensors.grad_out = rows_like_out("grad_out", grad_out);
  if (grad_out_tangent) tensors.grad_out_tangent = rows_like_out("grad_out's tangent", *grad_out_tangent);
  tensors.grad_lse = values_like_lse("grad_lse", grad_lse);
  tensors.grad_lse_tangent = values_like_lse("grad_lse's tangent", grad_lse_tangent);

  const auto like = [&](std::string_view name, bool wanted, const OptionalView& input) {
    return Result(name, wanted && input ? gradient_spec(*input) : nothing(), device);
  };
  const Result q = like("q's second derivative", with_queries, problem.q);
  const Result k = like("k's second derivative", with_keys, problem.k);
  const Result v = like("v's second derivative", with_keys, problem.v);
  const Result bias = like("the bias's second derivative", with_bias, problem.bias);
  const Result sinks = like("the sinks' second derivative", with_sinks, problem.sinks);
  if (with_queries) tensors.gradients.q = rows_of(q.view(), problem.layout);
  if (with_keys) tensors.gradients.k = rows_of(k.view(), problem.layout);
  if (with_keys) tensors.gradients.v = rows_of(v.view(), problem.layout);
  if (with_bias) tensors.gradients.bias = score_tensor_of(bias.view());
  if (with_sinks) tensors.gradients.sinks = head_values_of(sinks.view());
  const OutputTangents tangents(problem, pass.params(), with_out, tensors);
  pass.run(tensors);
  return {q.boxed(), k.boxed(), v.boxed(), bias.boxed(), sinks.boxed(), tangents.out.boxed(), tangents.lse.boxed()};
}

/// The second derivatives of the output and the LSE along two directions.
Results<2> second_tangent(Stack stack) {
  Inputs inputs(stack);
  const GivenDirection along(inputs.stack);
  const GivenDirection first(inputs.stack);
  const auto [arguments, policy, usage] = inputs.parse();
  Pass pass("second tangent", arguments, policy, usage);

  TangentTensors tensors;
  tensors.of = TangentOf::tangent;
  tensors.along = along.read(arguments);
  tensors.first = first.read(arguments);
  const OutputTangents tangents(arguments, pass.params(), true, tensors);
  pass.run(tensors);
  return {tangents.out.boxed(), tangents.lse.boxed()};
}

std::string schema(std::string_view name, std::string_view more, int results) {
  std::string text = concatenate(name, "(", parameters_with(concatenate(direction_parameters("tangent_"), more)));
  for (int result = 0; result < results; ++result) text += result == 0 ? ") -> (Tensor" : ", Tensor";
  return text + ")";
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(clearhead, library) {
  library.def(schema("forward_tangent", "", 6).c_str());
  library.def(schema("backward_tangent",
                     ", Tensor grad_out, Tensor? grad_lse, Tensor? tangent_grad_out, Tensor? tangent_grad_lse, "
                     "bool with_queries, bool with_keys, bool with_bias, bool with_sinks, bool with_out",
                     7)
                  .c_str());
  library.def(schema("second_tangent", ", " + direction_parameters("first_"), 2).c_str());
}

STABLE_TORCH_LIBRARY_IMPL(clearhead, CompositeExplicitAutograd, library) {
  library.impl("forward_tangent", boxed<forward_tangent>);
  library.impl("backward_tangent", boxed<backward_tangent>);
  library.impl("second_tangent", boxed<second_tangent>);
}

}  // namespace clearhead::detail::binding
