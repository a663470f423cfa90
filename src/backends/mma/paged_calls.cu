// The small kernels around a tiled kernel that reads a paged cache.
#include "backends/gpu/launch.hpp"
#include "backends/gpu/pages.cuh"
#include "backends/gpu/work_list.cuh"
#include "backends/mma/decoding.hpp"
#include "backends/mma/instructions.cuh"

namespace clearhead::detail::gpu {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;

struct ListJob {
  Params params;
  WorkList list;
};

__global__ void __launch_bounds__(kThreads) list_long_sequences_kernel(const __grid_constant__ ListJob job) {
  const Params& params = job.params;
  __shared__ Run runs[kRuns];
  if (threadIdx.x < kRuns) runs[threadIdx.x] = {};
  mma::await_previous_kernel();
  const bool valid = block_checks_lengths(params);
  if (threadIdx.x == 0) job.list.table->next_item = 0;
  list_sequences(job.list, runs, [&](auto visit) {
#pragma unroll 1
    for (int index = thread_index(); valid && index < params.batch; index += kThreads) {
      const Sequence sequence = sequence_of(params, index);
      if (sequence.queries.length > decoding::kFewQueries) visit(index, sequence, job.list.tiles_of(sequence));
    }
  });
}

struct CheckJob {
  Params params;
  ForwardTensors tensors;
};

/// Each block checks the whole table, since it has to know the verdict.
__global__ void __launch_bounds__(kThreads) check_page_table_kernel(const __grid_constant__ CheckJob job) {
  const int warp = thread_index() / kWarpSize;
  if (!block_checks_lengths(job.params)) return;
  if (__syncthreads_and(entries_valid(job.params, {warp, kWarps})) != 0) return;
  fill_unused_results(job.params, job.tensors, false,
                      {static_cast<int>(blockIdx.x) * kWarps + warp, static_cast<int>(gridDim.x) * kWarps});
}

}  // namespace

void list_long_sequences(const Params& params, const WorkList& list, const Launch& launch) {
  ListJob job{params, list};
  launch_kernel(reinterpret_cast<const void*>(list_long_sequences_kernel), {1, kThreads, 0, true}, job, launch,
                "listing a paged call's prompts");
}

void check_page_table(const Params& params, const ForwardTensors& tensors, const Launch& launch) {
  constexpr int kBlocks = 8;
  CheckJob job{params, tensors};
  launch_kernel(reinterpret_cast<const void*>(check_page_table_kernel), {kBlocks, kThreads, 0}, job, launch,
                "checking the page table");
}

}  // namespace clearhead::detail::gpu
