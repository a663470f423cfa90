#include <utility>

#include "backends/gpu/launch.hpp"
#include "backends/gpu/warp.cuh"
#include "backends/hopper/schedule/mask_pieces.hpp"
#include "core/dropout.hpp"

namespace clearhead::detail::hopper {
namespace {

using namespace gpu::basics;

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / kWarpSize;

/// A cut may add an item. It saves half a step for each tile of the queries that see the keys right after it.
constexpr int kLeastReach = 384;

/// With fewer tokens times heads, finding the pieces takes about as long as they can save.
constexpr int64_t kLeastRows = 1 << 18;

struct Job {
  MaskPieces pieces;
  const int* ranges;
  int entries;
  int rows;
  int heads;  // of the mask
  int run;    // stretches for each cut
  DropoutParams dropout;
  uint4* zeroed;
  int64_t zeroed_count;
};

int run_of_stretches(int rows) {
  return ceil_div(rows, kThreads * kThreads);
}

/// Of the block's spans: the least begin from this thread on, and the greatest end before it and up to it.
struct Surroundings {
  int begin;
  int end_before;
  int end;

  __device__ bool allow(int cut) const { return end_before <= cut && cut <= begin; }
};

__device__ Surroundings survey(Range span) {
  __shared__ Range of_warps[kWarps];
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    span.begin = min(span.begin, __shfl_down_sync(kWholeWarp, span.begin, distance));
    span.end = max(span.end, __shfl_up_sync(kWholeWarp, span.end, distance));
  }
  const int warp = thread_index() / kWarpSize;
  const int lane = lane_index();
  if (lane == 0) of_warps[warp].begin = span.begin;
  if (lane == kWarpSize - 1) of_warps[warp].end = span.end;
  __syncthreads();
  const int later = __reduce_min_sync(kWholeWarp, lane > warp && lane < kWarps ? of_warps[lane].begin : kMaxRows);
  const int earlier = __reduce_max_sync(kWholeWarp, lane < warp ? of_warps[lane].end : 0);
  const int before = __shfl_up_sync(kWholeWarp, span.end, 1);
  return {min(span.begin, later), max(lane == 0 ? 0 : before, earlier), max(span.end, earlier)};
}

__device__ Range span_of(const Job& job, int key) {
  if (key >= job.rows) return {kMaxRows, 0};
  Range span{key, key + 1};
  for (int64_t list = key; list < int64_t{job.heads} * job.rows; list += job.rows) {
    for (int entry = 0; entry < job.entries; ++entry) {
      const int* ends = job.ranges + 2 * (list * job.entries + entry);
      const Range queries{max(ends[0], 0), min(ends[1], job.rows)};
      if (!queries.empty()) span = {min(span.begin, queries.begin), max(span.end, queries.end)};
    }
  }
  return span;
}

/// A block takes a stretch, and a thread a key.
__global__ void __launch_bounds__(kThreads) survey_stretches(const __grid_constant__ Job job) {
  __shared__ int last_cut;
  if (threadIdx.x == 0) last_cut = 0;
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
  const int key = static_cast<int>(blockIdx.x) * kThreads + thread_index();
  const Surroundings around = survey(span_of(job, key));
  const int cut = __reduce_max_sync(kWholeWarp, key < job.rows && around.allow(key) ? key : 0);
  if (lane_index() == 0) atomicMax(&last_cut, cut);
  __syncthreads();
  Stretch& stretch = job.pieces.stretches[blockIdx.x];
  if (threadIdx.x == 0) stretch.span.begin = around.begin;
  if (threadIdx.x == 0) stretch.last_cut = last_cut;
  if (threadIdx.x == kThreads - 1) stretch.span.end = around.end;
  for (int64_t index = key; index < job.zeroed_count; index += gridDim.x * kThreads) job.zeroed[index] = {};
}

/// It may miss a cut, which only costs time.
__device__ Stretch joined(const Stretch& first, const Stretch& second) {
  const int cut = first.span.end <= second.last_cut     ? second.last_cut
                  : first.last_cut <= second.span.begin ? first.last_cut
                                                        : 0;
  return {{min(first.span.begin, second.span.begin), max(first.span.end, second.span.end)}, cut};
}

__device__ void write_piece(const Job& job, int index, int start) {
  const MaskPieces& pieces = job.pieces;
  pieces.starts[index] = start;
  if (index == pieces.count) return;
  if (pieces.placements != nullptr) pieces.placements[index] = {start, start, 0};
  if (pieces.seeds == nullptr) return;
  const DropoutParams& dropout = job.dropout;
  pieces.seeds[2 * index] = dropout.seed[0];
  pieces.seeds[2 * index + 1] = dropout.sequence_offset == kListedSequences ? dropout.seed[1] : dropout.sequence_offset;
}

/// One block, in which a thread takes a run of stretches and may cut once.
__global__ void __launch_bounds__(kThreads) choose_cuts(const __grid_constant__ Job job) {
  __shared__ int later_begins[kThreads + 1];
  __shared__ int cuts_of_warps[kWarps];
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
  Stretch own{{kMaxRows, 0}, 0};
  const int first = thread_index() * job.run;
  for (int index = first; index < min(first + job.run, ceil_div(job.rows, kThreads)); ++index) {
    own = joined(own, job.pieces.stretches[index]);
  }
  Surroundings around = survey(own.span);
  later_begins[threadIdx.x] = around.begin;
  if (threadIdx.x == 0) later_begins[kThreads] = kMaxRows;
  __syncthreads();
  around.begin = later_begins[threadIdx.x + 1];
  const bool cuts = own.last_cut != 0 && around.allow(own.last_cut) && around.end - own.last_cut >= kLeastReach;

  const int warp = thread_index() / kWarpSize;
  const uint32_t in_warp = __ballot_sync(kWholeWarp, cuts);
  if (lane_index() == 0) cuts_of_warps[warp] = __popc(in_warp);
  __syncthreads();
  const int counted = lane_index() < kWarps ? cuts_of_warps[lane_index()] : 0;
  const int all = __reduce_add_sync(kWholeWarp, counted);
  const int before =
      __reduce_add_sync(kWholeWarp, lane_index() < warp ? counted : 0) + __popc(in_warp & ((1U << lane_index()) - 1));
  if (cuts) write_piece(job, 1 + before, own.last_cut);
  for (int index = thread_index(); index <= job.pieces.count; index += kThreads) {
    if (index == 0 || index > all) write_piece(job, index, index == 0 ? 0 : job.rows);
  }
}

template <class... Tensors>
void drop_batch(Tensors&... tensors) {
  ((tensors.batch_stride = 0), ...);
}

}  // namespace

Params MaskPieces::packed(Params params) const {
  if (!given()) return params;
  params.packed = true;
  params.batch = count;
  params.queries.starts = params.keys.starts = {starts};
  params.placements = placements;
  if (seeds != nullptr) {
    params.dropout.seed = seeds;
    params.dropout.sequence_offset = kListedSequences;
  }
  drop_batch(params.q, params.k, params.v, params.mask_lists, params.alibi_slopes, params.sinks);
  return params;
}

ForwardTensors MaskPieces::packed(ForwardTensors tensors) const {
  if (given()) drop_batch(tensors.out);
  return tensors;
}

BackwardTensors MaskPieces::packed(BackwardTensors tensors) const {
  if (given()) drop_batch(tensors.out, tensors.grad_out, tensors.grad_q, tensors.grad_k, tensors.grad_v);
  return tensors;
}

MaskPieces place_mask_pieces(const Params& params, Pass pass, WorkspaceCursor& workspace) {
  if (pass == Pass::forward && params.deterministic) return {};  // its bits must be those that it has in a batch
  // Only a single sequence has its rows' statistics where a pack has them, and a pack has no bias.
  const int rows = params.keys.rows;
  if (params.mask_lists.ranges == nullptr || params.batch != 1 || params.ragged() || params.queries.rows != rows ||
      params.placements != nullptr || params.bias.data != nullptr || params.row_count() < kLeastRows ||
      rows <= kLeastReach) {
    return {};
  }
  const int stretches = ceil_div(rows, kThreads);
  MaskPieces pieces{.count = ceil_div(stretches, run_of_stretches(rows)) + 1};
  pieces.stretches = workspace.take<Stretch>(stretches);
  pieces.starts = workspace.take<int>(pieces.count + 1);
  const bool drops = params.dropout.rate > 0;
  if (drops || params.band.chunk != 0) pieces.placements = workspace.take<Placement>(pieces.count);
  if (drops) pieces.seeds = workspace.take<int64_t>(int64_t{2} * pieces.count);
  return pieces;
}

void find_mask_pieces(const Params& params, const MaskPieces& pieces, gpu::MaskTiles& tiles, const Launch& launch) {
  if (!pieces.given()) return;
  const MaskLists& lists = params.mask_lists;
  const int rows = params.keys.rows;
  Job job{.pieces = pieces,
          .ranges = lists.ranges,
          .entries = lists.entries,
          .rows = rows,
          .heads = params.queries.heads / lists.sharing_heads,
          .run = run_of_stretches(rows),
          .dropout = params.dropout,
          .zeroed = static_cast<uint4*>(tiles.zeroed),
          .zeroed_count = static_cast<int64_t>(std::exchange(tiles.zeroed_bytes, 0) / sizeof(uint4))};
  gpu::launch_kernel(reinterpret_cast<const void*>(survey_stretches),
                     {ceil_div(rows, kThreads), kThreads, 0, /*early=*/true}, job, launch, "surveying the mask");
  gpu::launch_kernel(reinterpret_cast<const void*>(choose_cuts), {1, kThreads, 0, /*early=*/true}, job, launch,
                     "cutting the mask into pieces");
}

}  // namespace clearhead::detail::hopper
