#include "backends/gpu/launch.hpp"
#include "backends/hopper/round_sums.hpp"
#include "backends/hopper/tile.cuh"

namespace clearhead::detail::hopper {
namespace {

constexpr int kThreads = 4 * kGroupRows;  // four for each row

struct Gradient {
  PanelSums sums;
  Rows target;
  TileNumbers<kGroupRows> tiles;
  int heads;
  int dim;
  int copies;
  float factor;

  CLEARHEAD_HOST_DEVICE int64_t blocks() const { return int64_t{tiles.count} * heads; }
};

struct Job {
  Params params;
  Gradient gradients[3];  // of q, and of k and v where heads were split
  Tallies tallies;
  TileShape shape;
  const gpu::WorkTable* table;
  bool sums_zeroed;
};

/// A block takes 64 rows of one head of one gradient.
template <class T>
__global__ void __launch_bounds__(kThreads) round_sums_kernel(const __grid_constant__ Job job) {
  const Params& params = job.params;
  uint32_t number = gridDim.x - 1 - blockIdx.x;  // the last sums written are still in the cache
  int which = 0;
  for (; number >= job.gradients[which].blocks(); ++which) number -= job.gradients[which].blocks();
  const Gradient& gradient = job.gradients[which];
  const Side& side = which == 0 ? params.queries : params.keys;
  const int head = static_cast<int>(number % side.heads);
  const int tile_number = static_cast<int>(number / side.heads);
  const int index = gradient.tiles.sequence_with(tile_number, params, side);
  const Sequence sequence = sequence_of(params, index);
  const Extent extent = which == 0 ? sequence.queries : sequence.keys;
  const int tile = tile_number - gradient.tiles.first_of(index, extent.start);
  const int row_in_tile = threadIdx.x / 4;

  cudaGridDependencySynchronize();
  if (job.table->lengths_valid == 0 || tile * kGroupRows + row_in_tile >= extent.length) return;
  int copies = gradient.copies;
  if (which == 0) {
    if (stored_directly(params, contributors(params.band, sequence, job.shape, tile))) return;
    if (!job.sums_zeroed && job.tallies.at(tile_number, head, 0) == 0) copies = 0;  // these queries see nothing
  }

  const int row = extent.start + tile * kGroupRows + row_in_tile;
  T* target = gradient.target.at<T>(index, head, row);
  // Four groups of eight columns at a time, to have enough loads in flight.
  for (int first = threadIdx.x % 4; 8 * first < gradient.dim; first += 16) {
    float sums[4][8] = {};
    for (int copy = 0; copy < copies; ++copy) {
#pragma unroll
      for (int part = 0; part < 4; ++part) {
        const int octet = first + 4 * part;
        if (8 * octet >= gradient.dim) continue;
        const auto* source =
            reinterpret_cast<const float4*>(gradient.sums.at(index, head * gradient.copies + copy, octet / 8, row) +
                                            8 * PanelSums::octet_at(row_in_tile, octet % 8));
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
      const int octet = first + 4 * part;
      if (8 * octet < gradient.dim) reinterpret_cast<uint4*>(target)[octet] = {pair(0), pair(2), pair(4), pair(6)};
    }
  }
}

}  // namespace

void round_sums(const BackwardArguments& arguments, const BackwardTensors& tensors, const Launch& launch) {
  const Params& params = arguments.params;
  const float score_factor = arguments.scale * arguments.keep_scale;
  const int splits = arguments.head_splits;
  const auto key_tiles = splits > 1 ? TileNumbers<kGroupRows>::of(params, params.keys) : TileNumbers<kGroupRows>{};
  Job job{params,
          {{arguments.grad_q_sums, tensors.grad_q, arguments.tallies.tiles, params.queries.heads, params.key_dim, 1,
            score_factor},
           {arguments.grad_k_sums, tensors.grad_k, key_tiles, params.keys.heads, params.key_dim, splits, score_factor},
           {arguments.grad_v_sums, tensors.grad_v, key_tiles, params.keys.heads, params.value_dim, splits,
            arguments.keep_scale}},
          arguments.tallies,
          backward_tile(head_class_of(params.key_dim, params.value_dim)),
          arguments.work.table,
          arguments.sums_zeroed};
  const int64_t blocks = job.gradients[0].blocks() + job.gradients[1].blocks() + job.gradients[2].blocks();
  const auto kernel = params.dtype == DType::bfloat16 ? round_sums_kernel<__nv_bfloat16> : round_sums_kernel<__half>;
  gpu::launch_kernel(reinterpret_cast<const void*>(kernel), {blocks, kThreads, 0, true}, job, launch,
                     "rounding the hopper backward's sums");
}

}  // namespace clearhead::detail::hopper
