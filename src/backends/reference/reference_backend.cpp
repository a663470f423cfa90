// The last resort: plain loops in double, for every problem on every device.
#include <sstream>

#include "backends/backend.hpp"
#include "backends/reference/cache_update.hpp"
#include "backends/reference/merge.hpp"
#include "backends/reference/part_sum.hpp"
#include "backends/reference/tangents.hpp"
#include "backends/tangent_kernels.hpp"

namespace clearhead::detail {
namespace {

#ifdef CLEARHEAD_WITH_CUDA
constexpr bool kRunsOnGpu = true;
#else
constexpr bool kRunsOnGpu = false;
#endif

struct RunOnThreads {
  const Launch* launch;

  template <class Step>
  void operator()(const Step& step) const {
    // Runs of jobs are dealt out in turn, which shares a causal triangle evenly.
    constexpr int64_t kRun = 16;
    const int64_t count = step.count();
    const int tasks = static_cast<int>(lesser<int64_t>(ceil_div(count, kRun), launch->machine.cpu_threads));
    if (tasks == 0) return;
    launch->parallel_for(tasks, [&](int task) {
      for (int64_t first = task * kRun; first < count; first += tasks * kRun) {
        for (int64_t index = first; index < lesser(first + kRun, count); ++index) step(index);
      }
    });
  }
};

class ReferenceBackend final : public Backend {
 public:
  std::vector<std::string> notes(const Params& params, const Machine& machine) const override {
    // Two passes of dot products over the keys, and one weighted sum of the values.
    const double per_score = 2.0 * params.key_dim + params.value_dim;
    const double multiply_adds = static_cast<double>(params.row_count()) * params.keys.rows * per_score;
    std::ostringstream note;
    note.precision(2);
    note << "the reference backend runs scalar float64 loops, without "
         << (machine.gpu ? "tensor cores" : "vector instructions") << ": up to " << multiply_adds
         << " multiply-adds in this forward and about four times as many in its backward; for speed, use a dtype "
            "and head size that a fused backend takes, and leave backend unset";
    return {note.str()};
  }

  size_t forward_workspace(const Params& /*params*/, const ForwardTensors& /*tensors*/,
                           const Machine& /*machine*/) const override {
    WorkspaceCursor cursor;
    reference::Scratch::for_forward(cursor);
    return cursor.used();
  }

  size_t backward_workspace(const Params& params, const BackwardTensors& /*tensors*/,
                            const Machine& /*machine*/) const override {
    WorkspaceCursor cursor;
    reference::Scratch::for_backward(cursor, params);
    return cursor.used();
  }

  void forward(const Params& params, const ForwardTensors& tensors, const Launch& launch) const override {
    if (!launch.machine.gpu) {
      reference::forward_pass(params, tensors, launch.workspace, RunOnThreads{&launch});
    } else if constexpr (kRunsOnGpu) {
      reference::forward_on_gpu(params, tensors, launch);
    }
  }

  void backward(const Params& params, const BackwardTensors& tensors, const Launch& launch) const override {
    if (!launch.machine.gpu) {
      reference::backward_pass(params, tensors, launch.workspace, RunOnThreads{&launch});
    } else if constexpr (kRunsOnGpu) {
      reference::backward_on_gpu(params, tensors, launch);
    }
  }
};

class ReferenceTangents final : public TangentKernels {
 public:
  size_t workspace(const Params& params, const TangentTensors& /*tensors*/, const Machine& /*machine*/) const override {
    WorkspaceCursor cursor;
    const reference::TangentScratch scratch(cursor, params);
    return cursor.used();
  }

  void run(const Params& params, const TangentTensors& tensors, const Launch& launch) const override {
    if (!launch.machine.gpu) {
      reference::tangent_pass(params, tensors, launch.workspace, RunOnThreads{&launch});
    } else if constexpr (kRunsOnGpu) {
      reference::tangents_on_gpu(params, tensors, launch);
    }
  }
};

}  // namespace

void reference::merge(const Merge& merge, const Launch& launch) {
  if (!launch.machine.gpu) {
    run_in_dtype<MergeRows>(merge, RunOnThreads{&launch});
  } else if constexpr (kRunsOnGpu) {
    merge_on_gpu(merge, launch);
  }
}

void reference::sum_parts(const PartSum& sum, const Launch& launch) {
  if (!launch.machine.gpu) {
    run_in_dtype<SumRows>(sum, RunOnThreads{&launch});
  } else if constexpr (kRunsOnGpu) {
    sum_parts_on_gpu(sum, launch);
  }
}

void reference::update_cache(const CacheUpdate& update, const Launch& launch) {
  if (!launch.machine.gpu) {
    cache_update_pass(update, 1, RunOnThreads{&launch});
  } else if constexpr (kRunsOnGpu) {
    update_cache_on_gpu(update, launch);
  }
}

const Backend& reference_backend() {
  static const ReferenceBackend backend;
  return backend;
}

const TangentKernels& reference_tangents() {
  static const ReferenceTangents kernels;
  return kernels;
}

}  // namespace clearhead::detail
