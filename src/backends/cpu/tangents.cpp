// The cpu backend's tangents: their workspace, and the order of their sweeps.
#include <algorithm>

#include "backends/cpu/instruction_sets.hpp"
#include "backends/cpu/row_reductions.hpp"
#include "backends/cpu/subnormals.hpp"

namespace clearhead::detail {
namespace cpu {
namespace {

class CpuTangents final : public TangentKernels {
 public:
  explicit CpuTangents(const TangentSweeps& sweeps) : sweeps_(sweeps) {}

  size_t workspace(const Params& params, const TangentTensors& /*tensors*/, const Machine& machine) const override {
    WorkspaceCursor cursor;
    take_scratch(params, machine, cursor);
    return cursor.used();
  }

  void run(const Params& params, const TangentTensors& tensors, const Launch& launch) const override {
    WorkspaceCursor cursor(launch.workspace);
    const Scratch scratch = take_scratch(params, launch.machine, cursor);
    const Workers workers{&launch, scratch.workers};
    const auto run_sweep = [&](Sweep sweep) {
      TangentJob job{params, tensors, scratch.rows};
      workers.run([&](int worker) {
        [[maybe_unused]] const FlushSubnormalResults flush;
        sweeps_.run(sweep, job, scratch.of_workers + worker * scratch.worker_bytes);
      });
    };
    const GradientTangents& gradients = tensors.gradients;
    run_sweep(Sweep::queries);
    if (gradients.k.data != nullptr) run_sweep(Sweep::keys);
    if (gradients.bias.data != nullptr && gradients.bias.key_stride != 0) run_sweep(Sweep::bias);

    for (const auto& sums : {RowSums<float>::for_bias(gradients.bias), RowSums<float>::for_sinks(gradients.sinks)}) {
      for (int64_t entry = 0; entry < sums.count(params); ++entry) {
        sums.sum(params, scratch.rows, true, entry, 0, 1,
                 [&](double sum, int64_t offset) { store_float(sums.result.data, sums.result.dtype, offset, sum); });
      }
    }
  }

 private:
  struct Scratch {
    int workers;
    size_t worker_bytes;
    std::byte* of_workers;
    TangentRow<float>* rows;
  };

  Scratch take_scratch(const Params& params, const Machine& machine, WorkspaceCursor& cursor) const {
    const size_t bytes = sweeps_.scratch_bytes(params);
    const int workers = Schedule(params, machine.cpu_threads, bytes).workers;
    return {workers, bytes, cursor.take<std::byte>(static_cast<int64_t>(bytes) * workers),
            cursor.take<TangentRow<float>>(params.row_count())};
  }

  TangentSweeps sweeps_;
};

}  // namespace

std::unique_ptr<TangentKernels> make_tangents(const InstructionSet& instruction_set) {
  return std::make_unique<CpuTangents>(*instruction_set.tangents);
}

}  // namespace cpu

const TangentKernels& cpu_tangents() {
  static const auto kernels =
      cpu::make_tangents(*std::ranges::find_if(cpu::instruction_sets(), &cpu::InstructionSet::available));
  return *kernels;
}

}  // namespace clearhead::detail
