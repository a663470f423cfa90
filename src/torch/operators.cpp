// The operators of torch.ops.clearhead. python/clearhead/_operators.py adds autograd and tracing.
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <mutex>
#include <set>

#include "core/lengths.hpp"
#include "core/text.hpp"
#include "core/views.hpp"
#include "runtime/call.hpp"
#include "torch/tensors.hpp"

namespace clearhead::detail::binding {
namespace {

using runtime::Call;
using torch::stable::detail::from;

/// Takes an operator's arguments off the stack, in order. Each must be taken, or it leaks.
class StackReader {
 public:
  explicit StackReader(const StableIValue* stack) : next_(stack) {}

  template <class T>
  T take() {
    return torch::stable::detail::to<T>(*next_++);
  }

  // Not take<std::string>: in the headers of PyTorch 2.11, that leaks a string each time.
  std::string take_string() { return consume(take<StringHandle>()); }

  std::optional<std::string> take_optional_string() {
    const auto handle = take<std::optional<StringHandle>>();
    return handle ? std::optional(consume(*handle)) : std::nullopt;
  }

 private:
  static std::string consume(StringHandle handle) {
    const char* characters = nullptr;
    size_t length = 0;
    TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle, &characters));
    TORCH_ERROR_CODE_CHECK(torch_string_length(handle, &length));
    std::string text(characters, length);
    TORCH_ERROR_CODE_CHECK(torch_delete_string(handle));
    return text;
  }

  const StableIValue* next_;
};

/// The arguments that every operator starts with. Inputs follows this order.
constexpr std::string_view kInputSchema =
    "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? sinks, Tensor? cu_seqlens_q, Tensor? cu_seqlens_kv, "
    "Tensor? lengths_q, Tensor? lengths_kv, Tensor? mask, Tensor? alibi_slopes, Tensor? seed, str layout, bool causal, "
    "SymInt window_left, SymInt window_right, SymInt? chunk, str align, float? scale, float? softcap, float dropout, "
    "SymInt head_offset, SymInt sequence_offset, bool deterministic, str? backend";

struct Inputs {
  StackReader& stack;
  TorchTensor q = stack.take<TorchTensor>();
  TorchTensor k = stack.take<TorchTensor>();
  TorchTensor v = stack.take<TorchTensor>();
  OptionalTensor bias = stack.take<OptionalTensor>();
  OptionalTensor sinks = stack.take<OptionalTensor>();
  OptionalTensor cu_seqlens_q = stack.take<OptionalTensor>();
  OptionalTensor cu_seqlens_kv = stack.take<OptionalTensor>();
  OptionalTensor lengths_q = stack.take<OptionalTensor>();
  OptionalTensor lengths_kv = stack.take<OptionalTensor>();
  OptionalTensor mask = stack.take<OptionalTensor>();
  OptionalTensor alibi_slopes = stack.take<OptionalTensor>();
  OptionalTensor seed = stack.take<OptionalTensor>();
  std::string layout = stack.take_string();
  bool causal = stack.take<bool>();
  int64_t window_left = stack.take<int64_t>();
  int64_t window_right = stack.take<int64_t>();
  std::optional<int64_t> chunk = stack.take<std::optional<int64_t>>();
  std::string align = stack.take_string();
  std::optional<double> scale = stack.take<std::optional<double>>();
  std::optional<double> softcap = stack.take<std::optional<double>>();
  double dropout = stack.take<double>();
  int64_t head_offset = stack.take<int64_t>();
  int64_t sequence_offset = stack.take<int64_t>();
  bool deterministic = stack.take<bool>();
  Policy policy{stack.take_optional_string()};

  Arguments arguments() const {
    return {.layout = parse_layout(layout),
            .q = view_of("q", q),
            .k = view_of("k", k),
            .v = view_of("v", v),
            .causal = causal,
            .window_left = window_left,
            .window_right = window_right,
            .chunk = chunk,
            .align = parse_align(align),
            .cu_seqlens_q = view_of("cu_seqlens_q", cu_seqlens_q),
            .cu_seqlens_kv = view_of("cu_seqlens_kv", cu_seqlens_kv),
            .lengths_q = view_of("lengths_q", lengths_q),
            .lengths_kv = view_of("lengths_kv", lengths_kv),
            .scale = scale,
            .softcap = softcap,
            .mask = view_of("mask", mask),
            .bias = view_of("bias", bias),
            .alibi_slopes = view_of("alibi_slopes", alibi_slopes),
            .sinks = view_of("sinks", sinks),
            .dropout = dropout,
            .seed = view_of("seed", seed),
            .head_offset = head_offset,
            .sequence_offset = sequence_offset,
            .deterministic = deterministic};
  }
};

/// A new tensor, with the view that the core takes.
class Result {
 public:
  Result(std::string_view name, const ResultSpec& spec, Device device)
      : spec_(spec), device_(device), tensor_(allocate(name, spec, device)) {}

  TensorView view() const { return spec_.view(tensor_.mutable_data_ptr(), device_); }
  StableIValue boxed() const { return from(tensor_); }

 private:
  ResultSpec spec_;
  Device device_;
  TorchTensor tensor_;
};

/// Stands for a result that was not asked for: compilers handle an empty tensor better than an absent one.
ResultSpec nothing() {
  return {DType::float32, std::array<int64_t, 1>{0}};
}

template <class Tensors>
void run(const Call& call, const Tensors& tensors, Device device) {
  runtime::Resources resources;
  std::optional<torch::stable::accelerator::DeviceGuard> guard;
  if (device.is_gpu()) {
    guard.emplace(device.index());
    resources.stream = current_stream(device);
  } else {
    resources.parallel_for = parallel_for_on_torch_threads;
  }
  // Freed on return, which is safe: PyTorch reuses a block only for later work on the same stream.
  OptionalTensor workspace;
  resources.workspace_bytes = call.workspace_bytes(tensors);
  if (resources.workspace_bytes != 0) {
    const std::array<int64_t, 1> floats{static_cast<int64_t>(ceil_div(resources.workspace_bytes, sizeof(float)))};
    workspace = allocate("the workspace", {DType::float32, floats}, device);
    resources.workspace = workspace->mutable_data_ptr();
  }
  call.run(tensors, resources);
}

void warn_once_about_last_resort(const Call& call) {
  static std::mutex mutex;
  static std::set<std::pair<bool, DType>> warned;
  {
    const std::lock_guard lock(mutex);
    if (!warned.emplace(call.machine().gpu, call.params().dtype).second) return;
  }
  aoti_torch_warn(__func__, "clearhead", __LINE__, last_resort_warning(call.params(), call.machine()).c_str());
}

void forward(StableIValue* stack) {
  StackReader reader(stack);
  const Inputs inputs{reader};
  const bool with_max_logit = reader.take<bool>();

  const Arguments arguments = inputs.arguments();
  const Device device = arguments.q.device;
  const Call call(arguments, inputs.policy, torch_threads());
  if (call.fell_to_last_resort()) warn_once_about_last_resort(call);

  const Result out("out", out_spec(arguments), device);
  const Result lse("lse", lse_spec(call.params()), device);
  const Result statistics("the row statistics", statistics_spec(call.params()), device);
  const Result max_logit("max_logit", with_max_logit ? max_logit_spec(call.params()) : nothing(), device);
  OutputViews outputs{out.view(), lse.view(), statistics.view().data, {}};
  if (with_max_logit) outputs.max_logit = max_logit.view();
  run(call, validate_forward(arguments, call.params(), outputs), device);

  stack[0] = out.boxed();
  stack[1] = lse.boxed();
  stack[2] = statistics.boxed();
  stack[3] = max_logit.boxed();
}

void backward(StableIValue* stack) {
  StackReader reader(stack);
  const Inputs inputs{reader};
  const auto out = reader.take<TorchTensor>();
  const auto lse = reader.take<TorchTensor>();
  const auto statistics = reader.take<TorchTensor>();
  const auto grad_out = reader.take<TorchTensor>();
  auto grad_lse = reader.take<OptionalTensor>();
  const bool with_bias = reader.take<bool>() && inputs.bias;
  const bool with_sinks = reader.take<bool>() && inputs.sinks;

  // The planner is pure and sees what the forward saw, so it chooses the same backend.
  const Arguments arguments = inputs.arguments();
  const Device device = arguments.q.device;
  const Call call(arguments, inputs.policy, torch_threads());
  const TensorView saved = view_of("statistics", statistics);
  check_contiguous("statistics", saved, statistics_spec(call.params()), device);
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
  run(call, validate_backward(arguments, call.params(), outputs, gradients), device);

  stack[0] = grad_q.boxed();
  stack[1] = grad_k.boxed();
  stack[2] = grad_v.boxed();
  stack[3] = grad_bias.boxed();
  stack[4] = grad_sinks.boxed();
}

void explain(StableIValue* stack) {
  StackReader reader(stack);
  const Inputs inputs{reader};
  const Arguments arguments = inputs.arguments();
  const Call call(arguments, inputs.policy, torch_threads());
  check_cpu_lengths(arguments, call.params());

  const Explanation explanation = call.explain();
  const auto workspace_bytes = static_cast<int64_t>(call.typical_workspace_bytes());
  std::vector<std::string> names;
  std::vector<std::string> reasons;
  for (const auto& [name, reason] : explanation.rejected) {
    names.push_back(name);
    reasons.push_back(reason);
  }
  stack[0] = from(explanation.backend);
  stack[1] = from(names);
  stack[2] = from(reasons);
  stack[3] = from(explanation.notes);
  stack[4] = from(workspace_bytes);
}

/// Newer PyTorch turns every exception into RuntimeError, so Python knows a refusal by its first word. Failures at
/// run time must therefore start differently.
template <void (*Operator)(StableIValue*)>
void boxed(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
  try {
    Operator(stack);
  } catch (const std::invalid_argument& refusal) {
    if (std::string_view(refusal.what()).starts_with(kRefusalPrefix)) throw;
    refuse(refusal.what());
  } catch (const std::exception& failure) {
    const std::string_view message = failure.what();
    if (!message.starts_with(kRefusalPrefix)) throw;
    throw std::runtime_error(concatenate("clearhead could not run: ", message.substr(kRefusalPrefix.size())));
  }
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

STABLE_TORCH_LIBRARY(clearhead, library) {
  library.def(
      concatenate("forward(", kInputSchema, ", bool with_max_logit) -> (Tensor, Tensor, Tensor, Tensor)").c_str());
  library.def(
      concatenate("backward(", kInputSchema, ", Tensor out, Tensor lse, Tensor statistics, Tensor grad_out, ",
                  "Tensor? grad_lse, bool with_bias, bool with_sinks) -> (Tensor, Tensor, Tensor, Tensor, Tensor)")
          .c_str());
  library.def(concatenate("_explain(", kInputSchema, ") -> (str, str[], str[], str[], int)").c_str());
  library.def("_memory_order(int[] strides) -> int[]");
  library.def("_lse_axes(str layout, int rank) -> int[]");
}

// For every device, so that one that has no backend gets our own message.
STABLE_TORCH_LIBRARY_IMPL(clearhead, CompositeExplicitAutograd, library) {
  library.impl("forward", boxed<forward>);
  library.impl("backward", boxed<backward>);
  library.impl("_explain", boxed<explain>);
  library.impl("_memory_order", TORCH_BOX(&order_of_dimensions));
  library.impl("_lse_axes", TORCH_BOX(&axes_of_lse));
}

}  // namespace clearhead::detail::binding
