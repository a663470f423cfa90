// The public C++ interface.
#include "clearhead/clearhead.hpp"

#include <algorithm>
#include <iostream>
#include <thread>
#include <utility>

#include "core/results.hpp"
#include "core/text.hpp"
#include "runtime/call.hpp"
#include "runtime/gpu.hpp"
#include "runtime/interface.hpp"
#include "runtime/reports.hpp"
#include "runtime/threads.hpp"

namespace clearhead {
namespace {

using detail::runtime::Holder;

constexpr int kMaxCpuThreads = 4096;

Tensor describe(const detail::ResultSpec& spec, Device device) {
  return {nullptr,
          spec.dtype(),
          {spec.shape().begin(), spec.shape().end()},
          device,
          {spec.strides().begin(), spec.strides().end()}};
}

detail::Policy policy_with(const std::vector<std::pair<std::string_view, std::string>>& changes) {
  detail::Policy policy = detail::Policy::of_environment();
  for (const auto& [field, value] : changes) policy.set(field, value);
  return policy;
}

class LentResources final : public detail::runtime::Resources {
 public:
  explicit LentResources(void* memory) : memory_(memory) {}

  void* workspace(const detail::runtime::Call& /*call*/, size_t /*bytes*/) override { return memory_; }

  /// The notes hold the other concerns, but a plan cannot foresee a failure.
  void report(const detail::runtime::Call& call) override {
    if (!call.replaces_a_backend()) return;
    const std::string& warning = call.concerns().slow_paths.front();
    if (detail::runtime::is_new_warning(warning)) std::cerr << detail::concatenate("clearhead: ", warning, "\n");
  }

 private:
  void* memory_;
};

void copy_mask(const detail::Arguments& from, detail::Arguments& to) {
  to.mask = from.mask;
  detail::for_each_row_from(detail::kFirstReleaseArguments, [&](std::string_view name, auto member) {
    if (name.starts_with("mask_")) to.*member = from.*member;
  });
}

}  // namespace

void detail::runtime::check_stream(std::string_view name, Device device, void* stream) {
  if (!device.is_gpu() && stream != nullptr) {
    refuse("stream is ", stream, ", but ", name, " is on the CPU. Leave it out, or set the tensors' device.");
  }
  if (device.is_gpu() && current_gpu() != device.index()) {
    refuse(name, " is on ", name_of(device), ", but the current device is cuda:", current_gpu(),
           ". Call cudaSetDevice(", device.index(), ") first.");
  }
}

struct CLEARHEAD_HIDDEN Problem::State {
  Holder holder;
  detail::Arguments arguments;
  std::shared_ptr<const Mask::State> mask;
  std::vector<std::pair<std::string_view, std::string>> policy_changes;  // field and value
  int cpu_threads = std::clamp(static_cast<int>(std::thread::hardware_concurrency()), 1, kMaxCpuThreads);
};

Problem::Problem(Layout layout, Tensor q, Tensor k, Tensor v) : state_(std::make_unique<State>()) {
  state_->arguments.layout = layout;
  state_->arguments.q = state_->holder.hold("q", std::move(q));
  state_->arguments.k = state_->holder.hold("k", std::move(k));
  state_->arguments.v = state_->holder.hold("v", std::move(v));
}

Problem::Problem(const Problem& other) : state_(std::make_unique<State>(*other.state_)) {}

Problem& Problem::operator=(const Problem& other) {
  if (this != &other) *state_ = *other.state_;
  return *this;
}

Problem::~Problem() = default;

Problem& Problem::set_causal(bool causal) {
  state_->arguments.causal = causal;
  return *this;
}

Problem& Problem::set_window(std::int64_t left, std::int64_t right) {
  state_->arguments.window_left = left;
  state_->arguments.window_right = right;
  return *this;
}

Problem& Problem::set_chunk(std::int64_t chunk) {
  state_->arguments.chunk = chunk;
  return *this;
}

Problem& Problem::set_align(Align align) {
  state_->arguments.align = align;
  return *this;
}

Problem& Problem::set_cu_seqlens_q(Tensor starts) {
  state_->arguments.cu_seqlens_q = state_->holder.hold("cu_seqlens_q", std::move(starts));
  return *this;
}

Problem& Problem::set_cu_seqlens_kv(Tensor starts) {
  state_->arguments.cu_seqlens_kv = state_->holder.hold("cu_seqlens_kv", std::move(starts));
  return *this;
}

Problem& Problem::set_lengths_q(Tensor lengths) {
  state_->arguments.lengths_q = state_->holder.hold("lengths_q", std::move(lengths));
  return *this;
}

Problem& Problem::set_lengths_kv(Tensor lengths) {
  state_->arguments.lengths_kv = state_->holder.hold("lengths_kv", std::move(lengths));
  return *this;
}

Problem& Problem::set_page_table(Tensor table) {
  state_->arguments.page_table = state_->holder.hold("page_table", std::move(table));
  return *this;
}

Problem& Problem::set_scale(double scale) {
  state_->arguments.scale = scale;
  return *this;
}

Problem& Problem::set_softcap(double softcap) {
  state_->arguments.softcap = softcap;
  return *this;
}

Problem& Problem::set_mask(const Mask& mask) {
  state_->mask = mask.state_;
  copy_mask(mask.state_->rows, state_->arguments);
  return *this;
}

Problem& Problem::set_mask(Tensor mask) {
  state_->mask = nullptr;
  copy_mask({}, state_->arguments);
  state_->arguments.mask = state_->holder.hold("mask", std::move(mask));
  return *this;
}

Problem& Problem::set_bias(Tensor bias) {
  state_->arguments.bias = state_->holder.hold("bias", std::move(bias));
  return *this;
}

Problem& Problem::set_alibi_slopes(Tensor slopes) {
  state_->arguments.alibi_slopes = state_->holder.hold("alibi_slopes", std::move(slopes));
  return *this;
}

Problem& Problem::set_sinks(Tensor sinks) {
  state_->arguments.sinks = state_->holder.hold("sinks", std::move(sinks));
  return *this;
}

Problem& Problem::set_dropout(double rate, Tensor seed) {
  state_->arguments.dropout = rate;
  state_->arguments.seed = state_->holder.hold("seed", std::move(seed));
  return *this;
}

Problem& Problem::set_head_offset(std::int64_t offset) {
  state_->arguments.head_offset = offset;
  return *this;
}

Problem& Problem::set_sequence_offset(std::int64_t offset) {
  state_->arguments.sequence_offset = offset;
  return *this;
}

Problem& Problem::set_deterministic(bool deterministic) {
  state_->arguments.deterministic = deterministic;
  return *this;
}

Problem& Problem::set_training(bool training) {
  state_->arguments.training = training;
  return *this;
}

Problem& Problem::set_backend(std::string name) {
  state_->policy_changes.emplace_back("backend", std::move(name));
  return *this;
}

Problem& Problem::prefer_backends(std::string names) {
  state_->policy_changes.emplace_back("prefer", std::move(names));
  return *this;
}

Problem& Problem::disable_backends(std::string entries) {
  state_->policy_changes.emplace_back("disable", std::move(entries));
  return *this;
}

Problem& Problem::set_strict(bool strict) {
  state_->policy_changes.emplace_back("strict", strict ? "1" : "0");
  return *this;
}

Problem& Problem::set_shared_dropout_mask(bool shared) {
  state_->policy_changes.emplace_back("shared_dropout_mask", shared ? "1" : "0");
  return *this;
}

Problem& Problem::set_max_seqlen_hint(std::int64_t length) {
  state_->arguments.max_seqlen_hint = length;
  return *this;
}

Problem& Problem::set_cpu_threads(int threads) {
  state_->cpu_threads = threads;
  return *this;
}

struct CLEARHEAD_HIDDEN Outputs::State {
  Holder holder;
  detail::OutputViews views;
};

Outputs::Outputs(Tensor out, Tensor lse, void* statistics) : state_(std::make_unique<State>()) {
  state_->views.out = state_->holder.hold("out", std::move(out));
  state_->views.lse = state_->holder.hold("lse", std::move(lse));
  state_->views.statistics = statistics;
}

Outputs::Outputs(const Outputs& other) : state_(std::make_unique<State>(*other.state_)) {}

Outputs& Outputs::operator=(const Outputs& other) {
  if (this != &other) *state_ = *other.state_;
  return *this;
}

Outputs::~Outputs() = default;

Outputs& Outputs::set_max_logit(Tensor max_logit) {
  state_->views.max_logit = state_->holder.hold("max_logit", std::move(max_logit));
  return *this;
}

struct CLEARHEAD_HIDDEN Gradients::State {
  Holder holder;
  detail::GradientViews views;
};

Gradients::Gradients(Tensor grad_out, Tensor grad_q, Tensor grad_k, Tensor grad_v) : state_(std::make_unique<State>()) {
  state_->views.grad_out = state_->holder.hold("grad_out", std::move(grad_out));
  state_->views.grad_q = state_->holder.hold("grad_q", std::move(grad_q));
  state_->views.grad_k = state_->holder.hold("grad_k", std::move(grad_k));
  state_->views.grad_v = state_->holder.hold("grad_v", std::move(grad_v));
}

Gradients::Gradients(const Gradients& other) : state_(std::make_unique<State>(*other.state_)) {}

Gradients& Gradients::operator=(const Gradients& other) {
  if (this != &other) *state_ = *other.state_;
  return *this;
}

Gradients::~Gradients() = default;

Gradients& Gradients::set_grad_lse(Tensor grad_lse) {
  state_->views.grad_lse = state_->holder.hold("grad_lse", std::move(grad_lse));
  return *this;
}

Gradients& Gradients::set_grad_bias(Tensor grad_bias) {
  state_->views.grad_bias = state_->holder.hold("grad_bias", std::move(grad_bias));
  return *this;
}

Gradients& Gradients::set_grad_sinks(Tensor grad_sinks) {
  state_->views.grad_sinks = state_->holder.hold("grad_sinks", std::move(grad_sinks));
  return *this;
}

struct CLEARHEAD_HIDDEN Plan::State {
  explicit State(Problem::State given)
      : problem(std::move(given)),
        policy(policy_with(problem.policy_changes)),
        call(problem.arguments, policy, {}, detail::runtime::host_on(device(), problem.cpu_threads)) {}

  Device device() const { return problem.arguments.q.device; }

  detail::ForwardTensors tensors(const Outputs& outputs) const {
    return detail::validate_forward(problem.arguments, call.params(), outputs.state_->views);
  }

  detail::BackwardTensors tensors(const Outputs& outputs, const Gradients& gradients) const {
    return detail::validate_backward(problem.arguments, call.params(), outputs.state_->views, gradients.state_->views);
  }

  template <class Tensors>
  void run(const Tensors& pass, Workspace workspace, void* stream) const {
    const size_t needed = call.workspace_bytes(pass);
    const size_t given = workspace.data == nullptr ? 0 : workspace.bytes;
    if (given < needed) detail::refuse("workspace has ", given, " bytes. Allocate ", needed, " for this pass.");
    detail::runtime::check_stream("q", device(), stream);
    LentResources resources(workspace.data);
    resources.stream = stream;
    resources.parallel_for = detail::runtime::parallel_for_on_new_threads(problem.cpu_threads);
    call.run(pass, resources);
  }

  Problem::State problem;
  detail::Policy policy;
  detail::runtime::Call call;
};

Plan::Plan(const Problem& problem) {
  if (const int threads = problem.state_->cpu_threads; threads < 1 || threads > kMaxCpuThreads) {
    detail::refuse("cpu_threads is ", threads, ". Use 1 to ", kMaxCpuThreads, ".");
  }
  state_ = std::make_shared<const State>(*problem.state_);
  const detail::Params& params = state_->call.params();
  const auto& mask = problem.state_->mask;
  if (mask && mask->sizes && *mask->sizes != std::array<std::int64_t, 2>{params.queries.rows, params.keys.rows}) {
    detail::refuse("mask was made for ", mask->sizes->front(), " queries and ", mask->sizes->back(),
                   " keys, but q has ", params.queries.rows, " and k has ", params.keys.rows,
                   ". Build it for this call.");
  }
}

std::string Plan::backend() const {
  return std::string(detail::name_of(state_->call.backend()));
}

std::map<std::string, std::optional<std::string>> Plan::kernels() const {
  const detail::KernelNames names = state_->call.explain(/*loads_cudnn=*/false).kernels;
  return {{"forward", names.forward},
          {"backward", names.backward.empty() ? std::nullopt : std::optional(names.backward)}};
}

std::map<std::string, std::string> Plan::rejected() const {
  const detail::Explanation explanation = state_->call.explain();
  return {explanation.rejected.begin(), explanation.rejected.end()};
}

std::vector<std::string> Plan::notes() const {
  return state_->call.explain().notes;
}

Tensor Plan::describe_out() const {
  return describe(detail::out_spec(state_->problem.arguments), state_->device());
}

Tensor Plan::describe_lse() const {
  return describe(detail::lse_spec(state_->call.params()), state_->device());
}

std::size_t Plan::statistics_bytes() const {
  return detail::statistics_bytes(state_->call.params());
}

std::size_t Plan::forward_workspace_bytes(const Outputs& outputs) const {
  return state_->call.workspace_bytes(state_->tensors(outputs));
}

std::size_t Plan::backward_workspace_bytes(const Outputs& outputs, const Gradients& gradients) const {
  return state_->call.workspace_bytes(state_->tensors(outputs, gradients));
}

void Plan::forward(const Outputs& outputs, Workspace workspace, void* stream) const {
  state_->run(state_->tensors(outputs), workspace, stream);
}

void Plan::backward(const Outputs& outputs, const Gradients& gradients, Workspace workspace, void* stream) const {
  state_->run(state_->tensors(outputs, gradients), workspace, stream);
}

}  // namespace clearhead
