// The cpu backend: its workspace, and the order of its steps.
#include <algorithm>
#include <optional>

#include "backends/backend.hpp"
#include "backends/cpu/instruction_sets.hpp"
#include "backends/cpu/row_reductions.hpp"
#include "backends/cpu/subnormals.hpp"
#include "core/limits.hpp"

namespace clearhead::detail {
namespace cpu {
namespace {

/// A kernel with its schedule and its workers' scratch.
template <class Job>
class Step {
 public:
  Step(const Kernel<Job>& kernel, const Params& params, const Schedule& schedule, WorkspaceCursor& cursor)
      : kernel_(kernel),
        schedule_(schedule),
        worker_bytes_(kernel.scratch_bytes(params, schedule.panel_blocks)),
        scratch_(cursor.take<std::byte>(static_cast<int64_t>(worker_bytes_) * schedule.workers)) {}

  const Schedule& schedule() const { return schedule_; }
  Workers workers(const Launch& launch) const { return {&launch, schedule_.workers}; }

  void run(const Job& job, const Launch& launch) const {
    workers(launch).run([&](int worker) {
      [[maybe_unused]] const FlushSubnormalResults flush;
      kernel_.run(job, worker, schedule_.panel_blocks, scratch_ + worker * worker_bytes_);
    });
  }

 private:
  Kernel<Job> kernel_;
  Schedule schedule_;
  size_t worker_bytes_;
  std::byte* scratch_;
};

template <class Job>
Step<Job> panel_step(const Kernel<Job>& kernel, const Params& params, const Machine& machine, WorkspaceCursor& cursor) {
  const size_t block_bytes = kernel.scratch_bytes(params, 2) - kernel.scratch_bytes(params, 1);
  return {kernel, params, Schedule(params, machine.cpu_threads, block_bytes), cursor};
}

struct BackwardSteps {
  Step<BackwardJob> main;
  float* key_sums;
  float* deltas = nullptr;
  std::optional<Step<BiasGradientJob>> bias_gradient;

  BackwardSteps(const Kernels& kernels, const Params& params, const BackwardTensors& tensors, const Machine& machine,
                WorkspaceCursor& cursor)
      : main(panel_step(kernels.backward, params, machine, cursor)),
        key_sums(cursor.take<float>(main.schedule().sums_rows * (params.key_dim + params.value_dim))) {
    const bool row_bias = tensors.grad_bias.data != nullptr && tensors.grad_bias.key_stride == 0;
    if (tensors.grad_sinks.data != nullptr || row_bias) deltas = cursor.take<float>(params.row_count());
    if (tensors.grad_bias.data != nullptr && !row_bias) {
      bias_gradient.emplace(kernels.bias_gradient, params, main.schedule(), cursor);
    }
  }
};

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const InstructionSet& instruction_set) : instruction_set_(instruction_set) {}

  std::vector<std::string> notes(const Params& params, const Machine& /*machine*/) const override {
    std::vector<std::string> notes;
    const auto note_stride = [&](const std::string& tensor, int64_t stride, int size) {
      if (stride == 1 || size == 1) return;
      notes.push_back(tensor + " has stride " + std::to_string(stride) +
                      " in its last dimension, so it is copied element by element, a tile at a time; make that "
                      "dimension contiguous");
    };
    note_stride("q", params.q.column_stride, params.key_dim);
    note_stride("k", params.k.column_stride, params.key_dim);
    note_stride("v", params.v.column_stride, params.value_dim);
    if (params.mask.key_stride != 0) note_stride("mask", params.mask.key_stride, params.keys.rows);
    if (params.bias.key_stride != 0) note_stride("bias", params.bias.key_stride, params.keys.rows);
    return notes;
  }

  size_t forward_workspace(const Params& params, const ForwardTensors& /*tensors*/,
                           const Machine& machine) const override {
    WorkspaceCursor cursor;
    panel_step(kernels(params).forward, params, machine, cursor);
    return cursor.used();
  }

  size_t backward_workspace(const Params& params, const BackwardTensors& tensors,
                            const Machine& machine) const override {
    WorkspaceCursor cursor;
    const BackwardSteps steps(kernels(params), params, tensors, machine, cursor);
    return cursor.used();
  }

  void forward(const Params& params, const ForwardTensors& tensors, const Launch& launch) const override {
    WorkspaceCursor cursor(launch.workspace);
    const Step<ForwardJob> step = panel_step(kernels(params).forward, params, launch.machine, cursor);
    PanelQueue queue(params, step.schedule());
    step.run({params, tensors, &queue}, launch);
    if (tensors.max_logit != nullptr) write_max_logit(params, tensors, step.workers(launch));
  }

  void backward(const Params& params, const BackwardTensors& tensors, const Launch& launch) const override {
    WorkspaceCursor cursor(launch.workspace);
    const BackwardSteps steps(kernels(params), params, tensors, launch.machine, cursor);
    PanelQueue queue(params, steps.main.schedule());
    steps.main.run({params, tensors, &queue, steps.key_sums, steps.deltas}, launch);
    const Workers workers = steps.main.workers(launch);
    if (tensors.grad_sinks.data != nullptr) write_sink_gradient(params, tensors, steps.deltas, workers);
    if (steps.bias_gradient) {
      std::atomic<int64_t> next_region{0};
      steps.bias_gradient->run({params, tensors, &next_region}, launch);
    } else if (tensors.grad_bias.data != nullptr) {
      write_row_bias_gradient(params, tensors, steps.deltas, workers);
    }
  }

 private:
  static_assert(kMaxHeadSize <= 1 << 20, "offsets within a panel's scratch must fit in 32 bits");

  const Kernels& kernels(const Params& params) const {
    return params.dtype == DType::bfloat16 ? *instruction_set_.bfloat16_kernels : *instruction_set_.float_kernels;
  }

  InstructionSet instruction_set_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const InstructionSet& instruction_set) {
  return std::make_unique<CpuBackend>(instruction_set);
}

}  // namespace cpu

const Backend& cpu_backend() {
  const auto& sets = cpu::instruction_sets();
  static const cpu::CpuBackend backend(
      *std::find_if(sets.begin(), sets.end(), [](const cpu::InstructionSet& set) { return set.available; }));
  return backend;
}

}  // namespace clearhead::detail
