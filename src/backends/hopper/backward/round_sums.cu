#include "backends/gpu/launch.hpp"
#include "backends/hopper/backward/round_sums.hpp"
#include "backends/hopper/ptx/sync.cuh"
#include "backends/hopper/ptx/tile.cuh"

namespace clearhead::detail::hopper {
namespace {

constexpr int kThreads = 4 * kGroupRows;  // four for each row
constexpr int kResidentBlocks = 4;
constexpr int kOctetsInFlight = 16;  // groups of eight columns, for each row

struct Gradient {
  PanelSums sums;
  Rows target;
  TileNumbers<kGroupRows> tiles;
  int heads;
  int dim;
  int copies;
  float factor;
  int numbers = tiles.likely_count();  // that the grid covers at once

  // A block takes several small heads at once, to have as many loads in flight as with a large one.
  int heads_together = sums.panels == 1 ? kOctetsInFlight * 8 / sums.width : 1;
  int head_runs = ceil_div(heads, heads_together);

  CLEARHEAD_HOST_DEVICE int64_t blocks() const { return int64_t{numbers} * head_runs; }
};

struct Job {
  Params params;
  Gradient gradients[3];  // of q, and of k and v where heads or tiles were split
  Tallies tallies;
  TileShape shape;
  const gpu::WorkTable* table;
  bool sums_zeroed;
  MaskPlan mask;
};

/// Four threads round one row of `heads` heads. Each is the total of `copies` consecutive heads of the sums, which
/// start at `head`.
template <class T, int kWidth>
__device__ void round_row(const Gradient& gradient, int sequence, int head, int row, int copies, T* target,
                          int heads = 1) {
  constexpr int kOctets = kWidth / 8;
  // Several heads have one panel each, and take the place of further panels.
  const auto own_head = [&](int slot) { return heads > 1 ? slot / kOctets : 0; };
  const auto own_octet = [&](int slot) { return heads > 1 ? slot % kOctets : slot; };
  const auto used = [&](int slot) { return own_head(slot) < heads && 8 * own_octet(slot) < gradient.dim; };
  const int slots = heads > 1 ? kOctetsInFlight : gradient.dim / 8;
  for (int first = threadIdx.x % 4; first < slots; first += kOctetsInFlight) {
    float sums[4][8] = {};
    for (int copy = 0; copy < copies; ++copy) {
#pragma unroll
      for (int part = 0; part < 4; ++part) {
        const int slot = first + 4 * part;
        if (!used(slot)) continue;
        const int octet = own_octet(slot);
        const auto* source = reinterpret_cast<const float4*>(
            gradient.sums.at(sequence, head + own_head(slot) * gradient.copies + copy, octet / kOctets, row) +
            8 * PanelSums::octet_at<kWidth>(threadIdx.x / 4, octet % kOctets));
        const float4 low = source[0];
        const float4 high = source[1];
        const float values[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
        for (int i = 0; i < 8; ++i) sums[part][i] += values[i];
      }
    }
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const auto pair = [&](int i) {
        return pack_pair<T>(sums[part][i] * gradient.factor, sums[part][i + 1] * gradient.factor);
      };
      const int slot = first + 4 * part;
      if (!used(slot)) continue;
      auto* octets = reinterpret_cast<uint4*>(target + own_head(slot) * gradient.target.head_stride);
      octets[own_octet(slot)] = {pair(0), pair(2), pair(4), pair(6)};
    }
  }
}

/// A block takes 64 rows of one gradient, in a run of heads that starts at `head`.
template <class T, int kWidth>
__device__ void round_tile(const Job& job, int which, int index, int tile_number, int head) {
  const Params& params = job.params;
  const Gradient& gradient = job.gradients[which];
  const Sequence sequence = sequence_of(params, index);
  const Extent extent = which == 0 ? sequence.queries : sequence.keys;
  const int tile = tile_number - gradient.tiles.first_of(index, extent.start);
  const int row_in_tile = threadIdx.x / 4;

  cudaGridDependencySynchronize();
  if ((params.ragged() && job.table->lengths_valid == 0) || tile * kGroupRows + row_in_tile >= extent.length) return;
  int copies = gradient.copies;
  if (which == 0) {
    if (stored_directly(contributors(params.band, sequence, job.shape, tile))) return;
    if (!job.sums_zeroed && job.tallies.at(tile_number, head, 0) == 0) copies = 0;  // these queries see nothing
  }
  const int row = extent.start + tile * kGroupRows + row_in_tile;
  round_row<T, kWidth>(gradient, index, head * gradient.copies, row, copies, gradient.target.at<T>(index, head, row),
                       lesser(gradient.heads_together, gradient.heads - head));
}

/// Under a mask, few tiles of q's gradient may be left to round. So each lane asks the plan about one tile of one head.
template <class T, int kWidth>
__device__ void round_masked_tiles(const Job& job) {
  const Params& params = job.params;
  const Gradient& gradient = job.gradients[0];
  const auto blocks = static_cast<int>(gridDim.x);
  const int tasks = gradient.tiles.count * gradient.heads;
#pragma unroll 1
  for (int first = blockIdx.x; first < tasks; first += kWarpSize * blocks) {
    const int task = first + (kWarpSize - 1 - lane_index()) * blocks;  // the last sums written are still in the cache
    const int number = lesser(task, tasks - 1) / gradient.heads;
    const int head = task % gradient.heads;
    const int index = gradient.tiles.sequence_with(number, params, params.queries);
    const Sequence sequence = sequence_of(params, index);
    const int tile = number - gradient.tiles.first_of(index, sequence.queries.start);
    const int rows = task >= tasks ? 0 : sequence.queries.length - tile * kGroupRows;
    uint32_t lanes = __ballot_sync(kWholeWarp, rows > 0 && job.mask.sum_of(index, sequence, tile, head).zeroed);
    if (lanes != 0) cudaGridDependencySynchronize();
#pragma unroll 1
    for (; lanes != 0; lanes &= lanes - 1) {
      const auto chosen = [&](int own) { return __shfl_sync(kWholeWarp, own, __ffs(lanes) - 1); };
      const int its_index = chosen(index);
      const int its_head = chosen(head);
      const int row = chosen(sequence.queries.start + tile * kGroupRows) + thread_index() / 4;
      if (thread_index() / 4 >= chosen(rows)) continue;
      round_row<T, kWidth>(gradient, its_index, its_head, row, 1, gradient.target.at<T>(its_index, its_head, row));
    }
    if (agreed(gradient.tiles.is_past_rows(index, params, params.queries))) return;
  }
}

/// A block takes 64 rows of one gradient of a tile that was split under a mask.
template <class T, int kWidth>
__device__ void round_split_tile(const Job& job, const Gradient& gradient, uint32_t block) {
  const int slot = block / gradient.numbers;
  cudaGridDependencySynchronize();
  const gpu::SplitTile split = job.mask.work.splits[slot];
  const Extent keys = extent_of(job.params.keys, split.sequence);
  const int row_in_tile = block % gradient.numbers * kGroupRows + threadIdx.x / 4;
  const int row = split.tile * job.shape.keys + row_in_tile;
  if (split.slots == 0 || row >= keys.length) return;
  round_row<T, kWidth>(gradient, 0, slot, row_in_tile, split.slots,
                       gradient.target.at<T>(split.sequence, split.head, keys.start + row));
}

/// The plan is complete before the backward starts. So a block waits for that only once it has found work.
template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads, kResidentBlocks) round_masked_sums_kernel(const __grid_constant__ Job job) {
  acquire_early_inputs();
  const gpu::MaskedCounter& counter = *job.mask.work.counter;
  const int split_tasks = 2 * counter.slots * job.gradients[1].numbers;
  if (counter.items != 0) round_masked_tiles<T, kWidth>(job);  // invalid lengths leave no items
#pragma unroll 1
  for (int task = blockIdx.x; task < split_tasks; task += gridDim.x) {
    round_split_tile<T, kWidth>(job, job.gradients[1 + task % 2], task / 2);
  }
  if (blockIdx.x == 0) cudaGridDependencySynchronize();  // the next kernel waits for this one alone
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads, kResidentBlocks) round_sums_kernel(const __grid_constant__ Job job) {
  uint32_t block = gridDim.x - 1 - blockIdx.x;  // the last sums written are still in the cache
  int which = 0;
  for (; block >= job.gradients[which].blocks(); ++which) block -= job.gradients[which].blocks();
  const Gradient& gradient = job.gradients[which];
  const Side& side = which == 0 ? job.params.queries : job.params.keys;
#pragma unroll 1
  for (int number = block / gradient.head_runs; number < gradient.tiles.count; number += gradient.numbers) {
    const int index = gradient.tiles.sequence_with(number, job.params, side);
    if (gradient.tiles.is_past_rows(index, job.params, side)) break;
    round_tile<T, kWidth>(job, which, index, number, block % gradient.head_runs * gradient.heads_together);
  }
  // Even with nothing to do, since the next kernel waits for this one alone.
  if (blockIdx.x == 0) cudaGridDependencySynchronize();
}

template <int kWidth, bool kMasked>
const void* kernel_for(DType dtype) {
  if constexpr (kMasked) {
    return reinterpret_cast<const void*>(dtype == DType::bfloat16 ? round_masked_sums_kernel<__nv_bfloat16, kWidth>
                                                                  : round_masked_sums_kernel<__half, kWidth>);
  } else {
    return reinterpret_cast<const void*>(dtype == DType::bfloat16 ? round_sums_kernel<__nv_bfloat16, kWidth>
                                                                  : round_sums_kernel<__half, kWidth>);
  }
}

/// For each sum_width.
const void* kernel_for(const Params& params, int width) {
  const DType dtype = params.dtype;
  if (params.masked()) return width == 32 ? kernel_for<32, true>(dtype) : kernel_for<64, true>(dtype);
  if (width == 16) return kernel_for<16, false>(dtype);
  if (width == 32) return kernel_for<32, false>(dtype);
  if (width == 40) return kernel_for<40, false>(dtype);
  return width == 48 ? kernel_for<48, false>(dtype) : kernel_for<64, false>(dtype);
}

}  // namespace

void round_sums(const BackwardArguments& arguments, const BackwardTensors& tensors, const Launch& launch) {
  const Params& params = arguments.params;
  const TileShape shape = backward_tile(head_class_of(params), variant_of(params));
  const float score_factor = arguments.scale * arguments.keep_scale;
  const auto key_side = [&](const PanelSums& sums, const Rows& target, int dim, float factor) {
    if (params.masked()) return Gradient{sums, target, {}, sums.heads, dim, 1, factor, shape.keys / kGroupRows};
    const int splits = arguments.head_splits;
    const auto tiles = splits > 1 ? TileNumbers<kGroupRows>::of(params, params.keys) : TileNumbers<kGroupRows>{};
    return Gradient{sums, target, tiles, params.keys.heads, dim, splits, factor};
  };
  const bool rounds_queries = arguments.summing == Summing::zeroed || arguments.summing == Summing::started ||
                              (params.masked() && arguments.summing == Summing::finished && !params.deterministic);
  const auto query_tiles = rounds_queries ? arguments.tallies.tiles : TileNumbers<kGroupRows>{};
  Job job{params,
          {{arguments.grad_q_sums, tensors.grad_q, query_tiles, params.queries.heads, params.key_dim, 1, score_factor},
           key_side(arguments.grad_k_sums, tensors.grad_k, params.key_dim, score_factor),
           key_side(arguments.grad_v_sums, tensors.grad_v, params.value_dim, arguments.keep_scale)},
          arguments.tallies,
          shape,
          arguments.work.table,
          arguments.summing == Summing::zeroed,
          arguments.mask};
  int64_t blocks = job.gradients[0].blocks() + job.gradients[1].blocks() + job.gradients[2].blocks();
  if (params.masked()) blocks = lesser<int64_t>(blocks, kResidentBlocks * launch.machine.multiprocessors);
  gpu::launch_kernel(kernel_for(params, arguments.grad_q_sums.width),
                     {blocks, kThreads, 0, /*early=*/true, /*streams=*/true}, job, launch,
                     "rounding the hopper backward's sums");
}

}  // namespace clearhead::detail::hopper
