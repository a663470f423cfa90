// The direct operators' autograd node, which keeps Python out of a plain eager backward.
//
// The stable ABI has no autograd, so this is a library of its own that fits only the PyTorch it was compiled with.
// python/clearhead/_direct_node.py loads it for that one, and has the same node in Python for all others.
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <span>

#include "torch/direct_schema.hpp"

namespace clearhead {
namespace {

using detail::binding::kDirectSchema;
using detail::binding::kExtraSchema;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using torch::jit::Stack;

// Places in the forward's arguments.
constexpr size_t kQueries = 1;
constexpr size_t kHint = 4;
constexpr size_t kExtraTensors = 6;

constexpr size_t kUsualSaved = 5;  // out, its statistics, q, k and v

struct Operators {
  static c10::OperatorHandle find(const char* name, const char* overload = "") {
    return c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
  }

  c10::OperatorHandle forward = find("clearhead::_direct_forward");
  c10::OperatorHandle forward_with_extras = find("clearhead::_direct_forward", "with_extras");
  c10::OperatorHandle backward = find("clearhead::_direct_backward");
  c10::OperatorHandle backward_with_extras = find("clearhead::_direct_backward", "with_extras");
  c10::OperatorHandle general_backward = find("clearhead::_general_backward");
  c10::OperatorHandle raise_with_type = find("clearhead::_raise_with_type");
};

const Operators& operators() {
  static const Operators kOperators;
  return kOperators;
}

void push_optional(Stack& stack, std::span<const at::Tensor> tensors) {
  for (const at::Tensor& tensor : tensors) stack.push_back(tensor.defined() ? c10::IValue(tensor) : c10::IValue());
}

/// Whether something traces, intercepts or differentiates the backward. That has to see the general operator.
bool is_observed(const at::Tensor& grad_out) {
  return at::GradMode::is_enabled() || at::isTensorSubclassLike(grad_out) || grad_out._fw_grad(0).defined();
}

void call_with_typed_errors(const c10::OperatorHandle& direct, Stack& stack) {
  try {
    direct.callBoxed(stack);
  } catch (const std::exception& error) {
    const auto* with_trace = dynamic_cast<const c10::Error*>(&error);
    stack = {with_trace != nullptr ? with_trace->what_without_backtrace() : error.what()};
    operators().raise_with_type.callBoxed(stack);
    throw;
  }
}

}  // namespace

struct Attention : torch::autograd::Function<Attention> {
  static constexpr bool is_traceable = true;

  /// `stack` has a direct forward's arguments, and then its options as text.
  static at::Tensor forward(AutogradContext* context, const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                            Stack* stack) {
    c10::IValue options_text = torch::jit::pop(*stack);
    const bool with_extras = stack->size() > kHint;
    context->saved_data["options"] = stack->front();
    // In a tuple, compiled autograd takes the hint as a constant.
    context->saved_data["constants"] =
        c10::ivalue::Tuple::create(std::move(options_text), with_extras ? (*stack)[kHint] : c10::IValue(0));
    variable_list saved{at::Tensor(), at::Tensor(), q, k, v};
    for (size_t place = kHint + 1; place < stack->size(); ++place) {
      saved.push_back((*stack)[place].toOptional<at::Tensor>().value_or(at::Tensor()));
    }

    (with_extras ? operators().forward_with_extras : operators().forward).callBoxed(stack);
    at::Tensor out = (*stack)[0].toTensor();
    saved[0] = out;
    saved[1] = std::move((*stack)[1]).toTensor();
    context->save_for_backward(std::move(saved));
    return out;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const auto extras = std::span(saved).subspan(kUsualSaved);
    const auto& constants = context->saved_data["constants"].toTupleRef().elements();
    const bool observed = is_observed(gradients[0]);
    const c10::IValue& options = observed ? constants[0] : context->saved_data["options"];

    Stack stack{gradients[0], saved[0], saved[1], options, saved[2], saved[3], saved[4]};
    if (observed || !extras.empty()) {
      stack.push_back(constants[1]);
      push_optional(stack, extras);
      stack.resize(stack.size() + kExtraTensors - extras.size());
    }
    if (observed) {
      operators().general_backward.callBoxed(stack);
    } else {
      call_with_typed_errors(extras.empty() ? operators().backward : operators().backward_with_extras, stack);
    }
    return {std::move(stack[0]).toTensor(), std::move(stack[1]).toTensor(), std::move(stack[2]).toTensor(), {}};
  }
};

namespace {

void record_forward(const c10::OperatorHandle& /*operator*/, Stack* stack) {
  const auto input = [&](size_t place) { return (*stack)[kQueries + place].toTensor(); };
  *stack = {Attention::apply(input(0), input(1), input(2), stack)};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(clearhead, library) {
  const auto define = [&](const auto&... head) {
    library.def(c10::str(head..., ", str options_text) -> Tensor").c_str(),
                torch::CppFunction::makeFromBoxedFunction<record_forward>());
  };
  define("_recorded_forward(", kDirectSchema);
  define("_recorded_forward.with_extras(", kDirectSchema, ", ", kExtraSchema);
  library.def(c10::str("_general_backward(Tensor grad_out, Tensor out, Tensor saved, str options_text, Tensor q, ",
                       "Tensor k, Tensor v, ", kExtraSchema, ") -> (Tensor, Tensor, Tensor)")
                  .c_str());
  library.def("_raise_with_type(str message) -> ()");
}

}  // namespace clearhead
