// Tells a backward whether the gradient of values that are a view of the keys matters only as a part of the keys'.
//
// Python cannot tell: it sees neither hooks that C++ has registered, nor which gradients autograd.grad will return. So
// this is in the autograd node's library. python/clearhead/_call/view_gradient.py calls it.
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/generated/Functions.h>

namespace clearhead {
namespace {

namespace autograd = torch::autograd;
namespace generated = autograd::generated;

/// The edges of an attention node.
enum Input : size_t { kQ, kK, kV };

template <class... Kinds>
bool is_one_of(const autograd::Node& node) {
  return (... || (dynamic_cast<const Kinds*>(&node) != nullptr));
}

/// Whether the edge is that of a view whose backward only appends zeros. Keys and values have equal sizes but for the
/// last, so the dimension does not matter.
bool is_leading_part(const autograd::Edge& edge) {
  if (!edge.is_valid() || edge.input_nr != 0) return false;
  if (const auto* slice = dynamic_cast<const generated::SliceBackward0*>(edge.function.get())) {
    return slice->start.value_or(0).maybe_as_int() == 0 && slice->step.maybe_as_int() == 1;
  }
  return is_one_of<generated::AliasBackward0, generated::SplitBackward0, generated::SplitWithSizesBackward0>(
      *edge.function);
}

bool has_hooks(autograd::Node& node) {
  return !node.tensor_pre_hooks().empty() || !node.retains_grad_hooks().empty() || !node.pre_hooks().empty() ||
         !node.post_hooks().empty();
}

/// Whether the running autograd.grad returns a gradient that enters the node.
bool is_captured(autograd::Node& node) {
  const auto& plans = *autograd::get_current_graph_task_exec_info();
  const auto plan = plans.find(&node);
  return plan != plans.end() && plan->second.captures_ != nullptr;
}

/// A later part of this backward could still register a hook, which would get zeros.
void refuse_late_hooks(std::vector<autograd::Edge> views) {
  autograd::Engine::get_default_engine().queue_callback([views = std::move(views)] {
    TORCH_CHECK_VALUE(std::ranges::none_of(views, [](const autograd::Edge& view) { return has_hooks(*view.function); }),
                      "clearhead: v, a view of k, got a hook or retain_grad() during the backward, after its gradient "
                      "had been added to k's. Register that before the backward.");
  });
}

}  // namespace

/// For the backward of the attention node that the engine is running.
extern "C" [[gnu::visibility("default")]] bool clearhead_claim_view_gradient() {
  const auto attention = autograd::get_current_node();
  const autograd::Edge& keys = attention->next_edge(kK);
  if (!keys.is_valid() || !attention->post_hooks().empty()) return false;
  std::vector<autograd::Edge> views;
  for (autograd::Edge edge = attention->next_edge(kV); edge != keys; edge = edge.function->next_edge(0)) {
    if (!is_leading_part(edge) || has_hooks(*edge.function) || is_captured(*edge.function)) return false;
    views.push_back(edge);
  }
  refuse_late_hooks(std::move(views));
  return true;
}

}  // namespace clearhead
