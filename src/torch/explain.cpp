// The operators that plan a call and run nothing. They select no GPU, since that would make a context on it.
#include <charconv>

#include "runtime/call.hpp"
#include "torch/schema.hpp"

namespace clearhead::detail::binding {
namespace {

using torch::stable::detail::from;

/// The backend, its two kernels, the other backends and their reasons, the notes and the workspace's bytes.
constexpr std::string_view kPlanSchema = "(str, str, str, str[], str[], str[], int)";
using PlanResults = Results<7>;

PlanResults plan_of(const runtime::Call& call) {
  const Explanation explanation = call.explain();
  const auto workspace_bytes = static_cast<int64_t>(call.typical_workspace_bytes());
  std::vector<std::string> names;
  std::vector<std::string> reasons;
  for (const auto& [name, reason] : explanation.rejected) {
    names.push_back(name);
    reasons.push_back(reason);
  }
  const auto& [forward, backward] = explanation.kernels;
  return {from(explanation.backend), from(forward),        from(backward), from(names), from(reasons),
          from(explanation.notes),   from(workspace_bytes)};
}

PlanResults explain(Stack stack) {
  const Inputs inputs(stack);
  const auto [arguments, policy, usage] = inputs.parse();
  runtime::Call call(arguments, policy, usage, runtime::host_on(arguments.q.device, torch_threads()));
  call.read_cpu_lengths();
  return plan_of(call);
}

/// "cpu", "cuda:N", or a GPU that need not exist, which is taken to be the first.
std::pair<Device, Host> place_named(std::string_view name, int cudnn_version) {
  if (name == "cpu") return {Device::cpu(), runtime::host_on(Device::cpu(), torch_threads())};
  constexpr std::string_view kCuda = "cuda:";
  int index = 0;
  if (name.starts_with(kCuda) && std::from_chars(name.begin() + kCuda.size(), name.end(), index).ec == std::errc()) {
    return {Device::cuda(index), runtime::host_on(Device::cuda(index), 1)};
  }
  return {Device::cuda(0), imagined_host(name, cudnn_version)};
}

PlanResults explain_at(Stack stack) {
  Inputs inputs(stack);
  const auto place = inputs.stack.take<std::string>();
  const auto [device, host] = place_named(place, static_cast<int>(inputs.stack.take<int64_t>()));
  const auto [arguments, policy, usage] = inputs.parse(device);
  return plan_of(runtime::Call(arguments, policy, usage, host));
}

Results<0> check_policy(Stack stack) {
  Policy().apply(StackReader(stack).take<std::string>());
  return {};
}

/// Whether a call with this policy and `backend` may get cuDNN's dropout mask.
Results<1> may_draw_own_mask(Stack stack) {
  StackReader reader(stack);
  const auto changes = reader.take<std::string>();
  const auto backend = reader.take<std::optional<std::string>>();
  Policy policy = Policy::of_environment();
  policy.apply(changes);
  if (backend) policy.set("backend", *backend);
  return {from(!policy.shared_dropout_mask() || policy.forced(Settings{}) == BackendId::cudnn)};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(clearhead, library) {
  library.def(concatenate("_explain(", parameters_with(), ") -> ", kPlanSchema).c_str());
  library.def(
      concatenate("_explain_at(", parameters_with("str place, int cudnn_version"), ") -> ", kPlanSchema).c_str());
  library.def("_check_policy(str changes) -> ()");
  library.def("_may_draw_own_mask(str changes, str? backend) -> bool");
}

STABLE_TORCH_LIBRARY_IMPL(clearhead, CompositeExplicitAutograd, library) {
  library.impl("_explain", boxed<explain>);
  library.impl("_explain_at", boxed<explain_at>);
  library.impl("_check_policy", boxed<check_policy>);
  library.impl("_may_draw_own_mask", boxed<may_draw_own_mask>);
}

}  // namespace clearhead::detail::binding
