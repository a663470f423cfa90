#include "backends/gpu/launch.hpp"
#include "backends/gpu/line_place.cuh"
#include "backends/gpu/unused_rows.cuh"
#include "backends/gpu/warp_list.cuh"
#include "backends/gpu/warp_search.cuh"
#include "backends/gpu/work_list.cuh"
#include "backends/hopper/backward/divide_heads.cuh"
#include "backends/hopper/backward/query_blocks.cuh"
#include "backends/hopper/prepare.hpp"

namespace clearhead::detail::hopper {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;

/// With an Overlap, a block takes a whole multiprocessor, so that those which go on leave the others to the backward.
constexpr int kOverlapThreads = 1024;

/// The first blocks of both kernels: one builds the work list, and the others fill.
int listing_blocks(const Params& params, const Machine& machine) {
  if (!params.ragged()) return 1;
  // Without lengths, usually no row is unused, and a block that starts here delays one of the attention kernel.
  const bool padded = params.queries.lengths.data != nullptr || params.keys.lengths.data != nullptr;
  const int64_t row_blocks =
      ceil_div<int64_t>(int64_t{params.packed ? 1 : params.batch} * greater(params.queries.rows, params.keys.rows),
                        padded ? kWarps : 256);
  return 1 + static_cast<int>(lesser<int64_t>(row_blocks, machine.multiprocessors));
}

// These kernels are short, and their code is seldom in a cache. So their rare parts are kept out of line.

__device__ __noinline__ void build_any_list(const Params& params, const gpu::WorkList& work) {
  gpu::build_work_list(params, work, gpu::block_checks_lengths(params));
}

/// A whole block calls this.
__device__ void build_list(const Params& params, const gpu::WorkList& work) {
  if (work.sorted == nullptr) {
    gpu::build_work_list(params, work, true);
  } else if (gpu::fits_a_warp(params)) {
    if (threadIdx.x < 32) gpu::build_work_list_in_warp(params, work);
  } else if (params.batch <= blockDim.x) {
    gpu::build_short_work_list(params, work);
  } else {
    build_any_list(params, work);
  }
}

template <class Tensors>
__device__ __noinline__ void fill_rows(const Params& params, const Tensors& tensors, bool valid, int blocks) {
  const auto warps = static_cast<int>(blockDim.x / 32);
  const gpu::WarpShare share{static_cast<int>((blockIdx.x - 1) * warps + threadIdx.x / 32), (blocks - 1) * warps};
  gpu::fill_unused_results(params, tensors, valid, share);
}

/// The listing blocks after the first call this.
template <class Tensors>
__device__ void fill_unused(const Params& params, const Tensors& tensors, int blocks) {
  const bool valid = gpu::block_checks_lengths(params);
  if (!valid || gpu::has_unused_rows(params.queries, params.batch) || gpu::has_unused_rows(params.keys, params.batch)) {
    fill_rows(params, tensors, valid, blocks);
  }
}

struct ForwardJob {
  Params params;
  ForwardTensors tensors;
  gpu::WorkList work;
  KeyWords key_words;
  int listing_blocks;  // the others draw
};

/// A warp takes one tile at a time.
__device__ __noinline__ void draw_key_words(const ForwardJob& job) {
  const TileNumbers<>& tiles = job.key_words.tiles;
  const auto first = static_cast<int>((blockIdx.x - job.listing_blocks) * kWarps + threadIdx.x / 32);
  for (int number = first; number < tiles.count; number += (gridDim.x - job.listing_blocks) * kWarps) {
    const gpu::LinePlace place = gpu::place_of_line(job.params, tiles, /*over_keys=*/true, number);
    if (!place.used) {
      if (tiles.is_past_rows(place.index, job.params, job.params.keys)) return;
      continue;
    }
    const DropoutStream stream(job.params.dropout, place.index, 0);
    const int position = place.sequence.placement.key_position + place.tile * tiles.rows();
#pragma unroll 1
    for (int key = lane_index(); key < tiles.rows(); key += 32) {
      job.key_words.of_tile(number)[key / kBlockColumns][key % kBlockColumns] = stream.key_word(position + key);
    }
  }
}

__global__ void __launch_bounds__(kThreads) prepare_forward_kernel(const __grid_constant__ ForwardJob job) {
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
  if (blockIdx.x >= job.listing_blocks) {
    draw_key_words(job);
  } else if (blockIdx.x == 0) {
    build_list(job.params, job.work);
  } else {
    fill_unused(job.params, job.tensors, job.listing_blocks);
  }
}

/// The blocks that write the QueryBlocks of some query heads.
struct Crew {
  int first_block;
  int blocks;
  int warps;  // that take part in each
  int first_head;
  int heads;
  int run = 1;  // heads that a warp takes in a row, once it has found their queries
};

struct BackwardJob {
  Params params;
  BackwardTensors tensors;
  gpu::TwoPartList work;
  gpu::WorkList query_work;
  SavedSquares saved;
  gpu::WorkPlace* places;
  QueryBlocks blocks;
  Tallies tallies;
  QuerySources sources;
  Crew trailing;  // the blocks that fill; they have heads only with an Overlap
  Crew leading;
  Crew all;                 // replaces both where a mask leaves the leading items too short
  PanelSums zeroed_sums;    // with no panels if the first addition stores
  bool zeroes_blind_tiles;  // as no later kernel will
  MaskPlan mask;            // if given, it says for each tile and head which of those two applies
};

/// With an Overlap, the backward starts once the first block and the leading ones have called this.
__device__ void release_leading_items(const BackwardJob& job) {
  if (job.work.leading_heads == 0) return;
  __syncthreads();
  if (threadIdx.x == 0) __threadfence();
  __syncthreads();
  cudaTriggerProgrammaticLaunchCompletion();
}

/// The block that built the work list calls this.
__device__ void write_places(const BackwardJob& job) {
  __shared__ gpu::Run runs[gpu::kRuns];
  const gpu::WorkList& rest = job.work.rest;
  const bool ragged = rest.sorted != nullptr;
  __syncthreads();
  if (ragged && threadIdx.x < gpu::kRuns) runs[threadIdx.x] = rest.table->runs[threadIdx.x];
  const gpu::Run dense = rest.dense_run(job.params);
  const int count = ragged ? rest.table->items : dense.sequences * dense.tiles * rest.heads;
  const int leading = job.work.leading_items(count);
  const auto run_with = [&](int item) {
    if (!ragged) return dense;
    return runs[last_index_where(gpu::kRuns, [&](int index) { return runs[index].first_item <= item; })];
  };
  __syncthreads();

  if (threadIdx.x == 0) {
    rest.table->items = leading + count;
    rest.table->leading_items = leading;
  }
  for (int item = threadIdx.x; item < leading; item += blockDim.x) {
    job.places[item] = job.work.locate_leading(item, run_with);
  }
  release_leading_items(job);
  for (int item = threadIdx.x; item < count; item += blockDim.x) {
    job.places[leading + item] = job.work.locate_rest(item, run_with);
  }
}

/// The queries of a QueryBlock.
struct BlockRows {
  BlockPlace place;  // with no rows if the number is unused
  bool blind;        // no item will write their gradient
  bool past_all;
};

__device__ BlockRows find_rows(const BackwardJob& job, int number) {
  return gpu::read_lengths(job.params, [&](const Params& params) {
    const TileNumbers<kBlockColumns>& numbers = job.blocks.numbers;
    const int index = numbers.sequence_with(number, params, params.queries,
                                            [](int count, auto holds) { return gpu::search_together(count, holds); });
    const Sequence sequence = sequence_of(params, index);
    const int first = (number - numbers.first_of(index, sequence.queries.start)) * kBlockColumns;
    const bool used = lengths_valid(params, index) && first >= 0 && first < sequence.queries.length;
    const TileShape shape{kGroupRows, job.work.rest.tile_rows};
    return BlockRows{
        {index, sequence.queries.start + first, used ? lesser(sequence.queries.length - first, kBlockColumns) : 0,
         sequence.placement.query_position + first},
        used && job.zeroes_blind_tiles && contributors(job.params.band, sequence, shape, first / kGroupRows).empty(),
        numbers.is_past_rows(index, params, params.queries)};
  });
}

__device__ __noinline__ MaskedSum masked_sum(const BackwardJob& job, int index, int row, int head) {
  const Sequence sequence = sequence_of(job.params, index);
  return job.mask.sum_of(index, sequence, (row - sequence.queries.start) / kGroupRows, head);
}

/// A whole warp calls this.
template <class T>
__device__ void write_zeros(const BackwardJob& job, const BlockPlace& place, bool blind, int head) {
  int panels = job.zeroed_sums.panels;
  if (job.mask.given()) {
    const MaskedSum sum = masked_sum(job, place.sequence, place.start, head);
    blind = sum.parts == 0;
    if (!sum.zeroed) panels = 0;
  }
#pragma unroll 1
  for (int panel = 0; panel < panels; ++panel) {
    auto* sums = reinterpret_cast<float4*>(job.zeroed_sums.at(place.sequence, head, panel, place.start));
    for (int i = lane_index(); i < place.rows * job.zeroed_sums.width / 4; i += 32) sums[i] = {};
  }
#pragma unroll 1
  for (int row = 0; blind && row < place.rows; ++row) {
    auto* gradient = reinterpret_cast<uint4*>(job.tensors.grad_q.at<T>(place.sequence, head, place.start + row));
    if (8 * lane_index() < job.params.key_dim) gradient[lane_index()] = {};
  }
}

template <class T>
__device__ void prepare_queries(const BackwardJob& job, const Crew& crew) {
  // What is the same in all lanes is marked so, or the rows in flight would leave it no registers.
  const int warp = uniform(threadIdx.x / 32);
  if (warp >= crew.warps) return;
  const auto runs = static_cast<uint32_t>(ceil_div(crew.heads, crew.run));
#pragma unroll 1
  for (uint32_t task = (blockIdx.x - crew.first_block) * crew.warps + warp; task < job.blocks.numbers.count * runs;
       task += crew.blocks * crew.warps) {
    const int number = uniform(static_cast<int>(task / runs));
    const BlockRows rows = find_rows(job, number);
    if (agreed(rows.past_all)) return;
    const BlockPlace place{uniform(rows.place.sequence), uniform(rows.place.start), uniform(rows.place.rows),
                           uniform(rows.place.position)};
    const bool blind = agreed(rows.blind);
    if (place.rows == 0) continue;
    const int first = crew.first_head + static_cast<int>(task - number * runs) * crew.run;
    const Range heads{first, lesser(first + crew.run, crew.first_head + crew.heads)};
    if (blind || job.zeroed_sums.panels != 0 || job.mask.given()) {
#pragma unroll 1
      for (int head = heads.begin; head < heads.end; ++head) write_zeros<T>(job, place, blind, head);
    }
    write_query_blocks<T, /*kQuick=*/true>(job.blocks, job.blocks.holds_terms, number, job.params, job.sources, place,
                                           heads);
  }
}

__device__ __noinline__ int lay_out_squares(const BackwardJob& job) {
  return divide_heads(job.params, job.saved);
}

/// Those of the kernels for the query gradient.
__device__ __noinline__ void build_query_lists(const BackwardJob& job, int saved_heads) {
#pragma unroll 1
  for (int saved = 0; saved < 2; ++saved) {
    gpu::WorkList list = saved != 0 ? job.saved.work : job.query_work;
    list.heads = saved != 0 ? saved_heads : list.heads - saved_heads;
    __syncthreads();
    if (list.table != nullptr) build_list(job.params, list);
  }
}

/// The leading blocks call this.
__device__ void zero_tallies(const BackwardJob& job) {
  const int64_t threads = int64_t{job.leading.blocks} * blockDim.x;
#pragma unroll 1
  for (int64_t tally = int64_t{blockIdx.x - job.leading.first_block} * blockDim.x + threadIdx.x;
       tally < job.tallies.size(); tally += threads) {
    job.tallies.data[tally] = 0;
  }
}

template <class T>
__global__ void __launch_bounds__(kOverlapThreads, 1) prepare_backward_kernel(const __grid_constant__ BackwardJob job) {
  const bool lists = blockIdx.x == 0;
  const bool leads = blockIdx.x >= job.leading.first_block;
  cudaGridDependencySynchronize();
  if (job.work.leading_heads == 0 || !(lists || leads)) cudaTriggerProgrammaticLaunchCompletion();

  if (lists) {
    write_zero_blocks(job.blocks);
    build_list(job.params, job.work.rest);
    const int saved_heads = job.saved.data != nullptr ? lay_out_squares(job) : 0;
    write_places(job);
    if (job.saved.data != nullptr || job.query_work.table != nullptr) build_query_lists(job, saved_heads);
    return;
  }
  if (leads) {
    zero_tallies(job);
  } else if (job.params.ragged()) {
    fill_unused(job.params, job.tensors, job.leading.first_block);
  }
  const bool together = job.all.blocks != 0 && job.mask.work.counter->leading_items == 0;
  prepare_queries<T>(job, together ? job.all : leads ? job.leading : job.trailing);
  if (leads) release_leading_items(job);
}

/// Longer runs save finding the queries, which costs about as much as a head, but may leave warps idle at the end.
int cheapest_run(const Crew& crew, int64_t numbers) {
  const auto cost = [&](int run) {
    return ceil_div<int64_t>(numbers * ceil_div(crew.heads, run), crew.blocks * crew.warps) * (run + 1);
  };
  int best = 1;
  for (const int run : {2, 3, 4, 6}) {
    if (cost(run) < cost(best)) best = run;
  }
  return best;
}

void assign_crews(BackwardJob& job, const BackwardArguments& arguments, const Machine& machine) {
  const int heads = job.params.queries.heads;
  const int64_t numbers = job.blocks.numbers.likely_count();
  if (arguments.overlap.leading_heads == 0) {
    const auto blocks = static_cast<int>(ceil_div<int64_t>(numbers * heads, kWarps));
    job.leading = {listing_blocks(job.params, machine), blocks, kWarps, 0, heads};
    return;
  }
  constexpr int kMostWarps = kOverlapThreads / 32;
  const int leading_heads = arguments.overlap.leading_heads * arguments.heads_per_item;
  job.trailing = {1, arguments.overlap.multiprocessors, kMostWarps, leading_heads, heads - leading_heads};
  const int blocks = greater(machine.multiprocessors - 1 - job.trailing.blocks, 1);
  const auto warps = static_cast<int>(lesser<int64_t>(ceil_div<int64_t>(numbers * leading_heads, blocks), kMostWarps));
  job.leading = {1 + job.trailing.blocks, blocks, warps, 0, leading_heads};
  job.leading.run = cheapest_run(job.leading, numbers);
  job.trailing.run = cheapest_run(job.trailing, numbers);
  if (!job.mask.given()) return;
  job.all = {1, job.trailing.blocks + blocks, kMostWarps, 0, heads};
  job.all.run = cheapest_run(job.all, numbers);
}

}  // namespace

void prepare_forward(const ForwardArguments& arguments, const ForwardTensors& tensors, bool lists,
                     const Launch& launch) {
  ForwardJob job{arguments.params, tensors, arguments.work, arguments.key_words,
                 lists ? listing_blocks(arguments.params, launch.machine) : 0};
  const int drawing_blocks = ceil_div(job.key_words.tiles.likely_count(), kWarps);
  gpu::launch_kernel(reinterpret_cast<const void*>(prepare_forward_kernel),
                     {job.listing_blocks + drawing_blocks, kThreads, 0, true}, job, launch,
                     "preparing the hopper forward");
}

void prepare_backward(const BackwardArguments& arguments, const BackwardTensors& tensors, const Launch& launch) {
  const Params& params = arguments.params;
  const bool masked = params.masked() && arguments.summing != Summing::none;
  BackwardJob job{.params = params,
                  .tensors = tensors,
                  .work = {arguments.work, arguments.overlap.leading_heads},
                  .query_work = arguments.query_work,
                  .saved = arguments.saved,
                  .places = arguments.places,
                  .blocks = arguments.query_blocks,
                  .tallies = arguments.tallies,
                  .sources = arguments.sources,
                  .trailing = {},
                  .leading = {},
                  .all = {},
                  .zeroed_sums = arguments.summing == Summing::zeroed || masked ? arguments.grad_q_sums : PanelSums{},
                  .zeroes_blind_tiles = arguments.summing == Summing::finished,
                  .mask = masked ? arguments.mask : MaskPlan{}};
  job.work.rest.heads -= job.work.leading_heads;
  assign_crews(job, arguments, launch.machine);
  const auto kernel =
      params.dtype == DType::bfloat16 ? prepare_backward_kernel<__nv_bfloat16> : prepare_backward_kernel<__half>;
  const int threads = job.work.leading_heads == 0 ? kThreads : kOverlapThreads;
  gpu::launch_kernel(reinterpret_cast<const void*>(kernel),
                     {job.leading.first_block + job.leading.blocks, threads, 0, /*early=*/true, /*streams=*/true}, job,
                     launch, "preparing the hopper backward");
}

}  // namespace clearhead::detail::hopper
