#include "runtime/call.hpp"

#include <algorithm>
#include <memory>
#include <utility>

#include "core/hash.hpp"
#include "core/results.hpp"
#include "core/text.hpp"
#include "core/validate.hpp"
#include "runtime/failures.hpp"
#include "runtime/first_use.hpp"
#include "runtime/gpu.hpp"
#include "runtime/transfers.hpp"

namespace clearhead::detail::runtime {
namespace {

/// What decides whether a backend must copy a tensor.
bool is_aligned(const Rows& rows, DType dtype) {
  const int64_t steps = (rows.batch_stride | rows.head_stride | rows.row_stride) * size_of(dtype);
  return rows.column_stride == 1 && (reinterpret_cast<std::intptr_t>(rows.data) | steps) % 16 == 0;
}

}  // namespace

Host host_on(Device device, int cpu_threads) {
  return host_of(device.is_gpu() ? describe_gpu(device.index()) : Machine{.cpu_threads = cpu_threads});
}

Call::Call(const Arguments& arguments, const Policy& policy, Usage usage, Host host)
    : arguments_(&arguments),
      policy_(&policy),
      usage_(usage),
      host_(std::move(host)),
      params_(validate(arguments)),
      settings_(settings_of(params_, usage) | later_settings_of(arguments)),
      upload_bytes_(round_up(upload_bytes(arguments, params_), kWorkspaceAlignment)) {
  if (host_.machine.gpu) {
    Machine& machine = host_.machine;
    machine.spare_multiprocessors =
        static_cast<int>(std::min<int64_t>(arguments.spare_multiprocessors, machine.multiprocessors - 1));
    machine.multiprocessors -= machine.spare_multiprocessors;
  }
  plan();
}

const Backend& Call::family_for(const ForwardTensors& /*tensors*/) const {
  return *host_.families[choice_.kernels.forward];
}

const Backend& Call::family_for(const BackwardTensors& /*tensors*/) const {
  const std::optional<FamilyId> backward = backward_family();
  if (!backward) refuse("this problem was planned with set_training(false), so it has no backward. Leave that out.");
  const bool merges = arguments_->values_are_keys && params_.v.data == params_.k.data;
  return *(merges && host_.merging[*backward] != nullptr ? host_.merging : host_.families)[*backward];
}

/// With dropout, inference is planned like training, but no backward follows.
std::optional<FamilyId> Call::backward_family() const {
  return arguments_->training ? choice_.kernels.backward : std::nullopt;
}

bool Call::knows_workspace() const {
  return host_.families[own_family(choice_.backend)] != nullptr &&
         !(host_.imagined && choice_.backend == BackendId::cudnn);
}

/// cuDNN builds its plans for the current GPU. The other backends need no context until they run.
Device Call::device_to_prepare_on() const {
  return choice_.backend == BackendId::cudnn ? arguments_->q.device : Device::cpu();
}

void Call::load_cudnn() {
  try {
    host_.machine.cudnn_version = std::exchange(host_.load_cudnn, nullptr)();
  } catch (const RecoverableFailure& failure) {
    host_.failure_of(BackendId::cudnn) = failure.what();
  }
}

void Call::prepare() const {
  const CurrentGpu current(device_to_prepare_on());
  const auto [forward, backward] = choice_.kernels;
  host_.families[forward]->prepare(params_, host_.machine);
  if (backward && backward != forward) host_.families[*backward]->prepare(params_, host_.machine);
}

bool Call::passes_first_use() {
  std::optional<FailedCheck> failed = check_on_first_use(situation(), choice_.kernels, *arguments_);
  if (failed) host_.failures[failed->family] = std::move(failed->cause);
  return !failed;
}

// The planner is pure, so each thing learnt about the host is put into it, and the planner is asked again.
void Call::plan() {
  while (true) {
    choice_ = choose_backend(situation());
    if (host_.imagined) break;
    if (choice_.backend == BackendId::cudnn && host_.load_cudnn != nullptr) {
      load_cudnn();
      continue;
    }
    std::string& failure = host_.failure_of(choice_.backend);
    if (!choice_.forced) failure = known_failure(kind_of(situation(), choice_.backend));
    if (!failure.empty()) continue;
    try {
      prepare();
      if (passes_first_use()) break;
    } catch (const RecoverableFailure& cause) {
      // Another length may well get a plan, so this is remembered only where passes must not differ.
      if (draws_own_mask() && !choice_.forced) give_up_on_backend(cause.what());
      failure = concatenate("it could not be prepared: ", cause.what());
    }
  }
  concerns_ = concerns_of(situation(), choice_);
  if (policy_->strict() && !concerns_.slow_paths.empty()) {
    refuse("strict mode refuses a slow path: ", concerns_.slow_paths.front(),
           "\nPolicy(strict=False) or CLEARHEAD_STRICT=0 allows it.");
  }
}

void Call::give_up_on_backend(const std::string& cause) {
  const std::string_view name = name_of(choice_.backend);
  if (choice_.forced) {
    throw std::runtime_error(concatenate(kRefusalPrefix, policy_->forced_by(), " is '", name, "', and ", cause,
                                         ". Leave ", policy_->forced_by(), " out to let another backend take over."));
  }
  if (!remember_failure(kind_of(situation(), choice_.backend), cause)) {
    throw std::runtime_error(concatenate(kRefusalPrefix, name, " cannot go on: ", cause, ". No other backend can ",
                                         "repeat its dropout masks. Set CLEARHEAD_DISABLE=", name, ":dropout."));
  }
  host_.failure_of(choice_.backend) = cause;
}

Call Call::without_backend(const std::string& cause) const {
  Call next = *this;
  next.give_up_on_backend(cause);
  next.plan();
  return next;
}

void Call::note_mistakes(std::vector<std::string> mistakes) {
  concerns_.others.insert(concerns_.others.end(), mistakes.begin(), mistakes.end());
  mistakes_in_lengths_ = std::move(mistakes);
}

void Call::read_cpu_lengths() {
  note_mistakes(inspect_cpu_lengths(*arguments_, params_));
}

Explanation Call::explain(bool loads_cudnn) const {
  Call informed = *this;
  if (loads_cudnn && host_.machine.gpu && host_.load_cudnn != nullptr) informed.load_cudnn();
  Explanation explanation = explain_choice(informed.situation(), choice_);
  if (!backward_family()) explanation.kernels.backward.clear();
  std::ranges::copy(mistakes_in_lengths_, std::back_inserter(explanation.notes));
  std::ranges::move(upload_notes(*arguments_, params_), std::back_inserter(explanation.notes));
  if (!knows_workspace()) {
    explanation.notes.emplace_back("the workspace is given as 0, since only this backend on that GPU can size it");
  }
  return explanation;
}

size_t Call::digest() const {
  return hash_of(kind_of(situation(), choice_.backend), choice_.kernels.forward, backward_family(), policy_->digest(),
                 choice_.missed, upload_bytes_ != 0, concerns_.slow_paths.size(), concerns_.others.size(),
                 is_aligned(params_.q, params_.dtype), is_aligned(params_.k, params_.dtype),
                 is_aligned(params_.v, params_.dtype));
}

template <class Tensors>
size_t Call::own_workspace_bytes(const Tensors& tensors) const {
  size_t bytes = upload_bytes_;
  if constexpr (std::is_same_v<Tensors, ForwardTensors>) {
    bytes += family_for(tensors).forward_workspace(params_, tensors, host_.machine);
  } else {
    bytes += family_for(tensors).backward_workspace(params_, tensors, host_.machine);
  }
  return bytes == 0 ? 0 : bytes + kWorkspaceAlignment;
}

template <class Tensors>
size_t Call::most_workspace_bytes(const Tensors& tensors) const {
  const CurrentGpu current(device_to_prepare_on());
  if (choice_.backend != BackendId::cudnn || choice_.forced) return own_workspace_bytes(tensors);
  size_t bytes = 0;
  try {
    bytes = own_workspace_bytes(tensors);
  } catch (const RecoverableFailure&) {  // the pass will meet it again, and report it
  }
  try {
    Call next = *this;
    next.host_.failure_of(choice_.backend) = "it may fail";
    next.plan();
    return std::max(bytes, next.own_workspace_bytes(tensors));
  } catch (const std::invalid_argument&) {  // the policy lets nothing take over
    return bytes;
  }
}

size_t Call::workspace_bytes(const ForwardTensors& tensors) const {
  return most_workspace_bytes(tensors);
}

size_t Call::workspace_bytes(const BackwardTensors& tensors) const {
  return most_workspace_bytes(tensors);
}

size_t Call::typical_workspace_bytes() const {
  if (!knows_workspace()) return 0;
  alignas(kWorkspaceAlignment) static std::byte placeholder;
  const Arguments& arguments = *arguments_;
  const auto place = [&](const ResultSpec& spec) { return spec.view(&placeholder, arguments.q.device); };
  const bool is_cudnn = choice_.backend == BackendId::cudnn;

  const ResultSpec out = out_spec(arguments);
  const ResultSpec lse = lse_spec(params_);
  const ResultSpec max_logit = max_logit_spec(params_);
  OutputViews outputs{place(out), place(lse), &placeholder, {}};
  if (!is_cudnn) outputs.max_logit = place(max_logit);
  const size_t forward_bytes = workspace_bytes(validate_forward(arguments, params_, outputs));
  if (!backward_family()) return forward_bytes;

  const ResultSpec grad_q = gradient_spec(arguments.q);
  const ResultSpec grad_k = gradient_spec(arguments.k);
  const ResultSpec grad_v = gradient_spec(arguments.v);
  std::optional<ResultSpec> grad_bias;
  std::optional<ResultSpec> grad_sinks;
  GradientViews gradients{place(out), {}, place(grad_q), place(grad_k), place(grad_v), {}, {}};
  if (!is_cudnn) gradients.grad_lse = place(lse);
  if (arguments.bias) gradients.grad_bias = place(grad_bias.emplace(gradient_spec(*arguments.bias)));
  if (arguments.sinks) gradients.grad_sinks = place(grad_sinks.emplace(gradient_spec(*arguments.sinks)));
  return std::max(forward_bytes, workspace_bytes(validate_backward(arguments, params_, outputs, gradients)));
}

template <class Tensors>
std::vector<std::string> Call::launch(const Tensors& tensors, Resources& resources) const {
  const Device device = arguments_->q.device;
  if (device.is_gpu()) make_gpu_current(device.index());
  std::vector<std::string> mistakes = inspect_lengths(*arguments_, params_, resources.stream);
  size_t room = own_workspace_bytes(tensors);
  void* workspace = room == 0 ? nullptr : resources.workspace(*this, room);
  std::align(kWorkspaceAlignment, 0, workspace, room);
  Params params = params_;
  if (upload_bytes_ != 0) upload_cpu_values(*arguments_, params, workspace, resources.stream);

  const Launch where{host_.machine, resources.stream, static_cast<std::byte*>(workspace) + upload_bytes_,
                     resources.parallel_for};
  if constexpr (std::is_same_v<Tensors, ForwardTensors>) {
    family_for(tensors).forward(params, tensors, where);
  } else {
    // cuDNN leaves such a backward to ampere, which no plan could foresee.
    if (choice_.backend == BackendId::cudnn && tensors.grad_lse != nullptr && !draws_own_mask()) {
      const auto failed = check_on_first_use(situation(), {FamilyId::ampere, FamilyId::ampere}, *arguments_);
      if (failed) throw RecoverableFailure(failed->cause);
    }
    family_for(tensors).backward(params, tensors, where);
  }
  return mistakes;
}

template <class Tensors>
void Call::run_or_fall_back(const Tensors& tensors, Resources& resources) const {
  const Kind kind = kind_of(situation(), choice_.backend);
  const bool pins_mask = draws_own_mask() && !choice_.forced;
  std::string cause = pins_mask ? known_failure(kind) : "";  // a C++ Plan outlives a failure
  std::vector<std::string> mistakes;
  if (cause.empty()) {
    try {
      mistakes = launch(tensors, resources);
      if (pins_mask && !remember_own_mask(kind)) cause = known_failure(kind);
    } catch (const RecoverableFailure& failure) {
      const char* pass = std::is_same_v<Tensors, ForwardTensors> ? "forward" : "backward";
      cause = concatenate("its ", pass, " failed: ", failure.what());
    }
  }
  if (!cause.empty()) return without_backend(cause).run_or_fall_back(tensors, resources);
  if (mistakes.empty()) return resources.report(*this);
  Call noted = *this;
  noted.note_mistakes(std::move(mistakes));
  resources.report(noted);
}

void Call::run(const ForwardTensors& tensors, Resources& resources) const {
  run_or_fall_back(tensors, resources);
}

void Call::run(const BackwardTensors& tensors, Resources& resources) const {
  run_or_fall_back(tensors, resources);
}

}  // namespace clearhead::detail::runtime
