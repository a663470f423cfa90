// The table of this translation unit's kernels.
#pragma once

#include "backends/cpu/kernels/backward.hpp"
#include "backends/cpu/kernels/bias_gradient.hpp"
#include "backends/cpu/kernels/forward.hpp"

CLEARHEAD_BEGIN_TARGET

/// Flattened, so that all but the arithmetic of the sizes falls away.
template <class Pass>
[[gnu::flatten]] size_t scratch_bytes(const Params& params, int panel_blocks) {
  WorkspaceCursor cursor;
  const Pass pass(params, panel_blocks, cursor);
  return cursor.used();
}

template <class Pass, class Job>
void run(const Job& job, int worker, int panel_blocks, void* scratch) {
  WorkspaceCursor cursor(scratch);
  begin_products();
  Pass(job.params, panel_blocks, cursor).run(job, worker);
  end_products();
}

inline constexpr Kernels kKernels{{scratch_bytes<Forward>, run<Forward, ForwardJob>},
                                  {scratch_bytes<Backward>, run<Backward, BackwardJob>},
                                  {scratch_bytes<BiasGradient>, run<BiasGradient, BiasGradientJob>}};

CLEARHEAD_END_TARGET
