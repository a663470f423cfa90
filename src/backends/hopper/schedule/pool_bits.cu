#include "backends/gpu/launch.hpp"
#include "backends/gpu/line_place.cuh"
#include "backends/hopper/schedule/pool_bits.hpp"
#include "backends/hopper/schedule/visible_bits.cuh"

namespace clearhead::detail::hopper {
namespace {

constexpr int kWarps = 8;

struct Job {
  Params params;
  MaskPlan plan;
  int heads;   // of the mask
  int slices;  // blocks that share a line
};

/// The block's warps share the squares of each word's cut tiles.
__device__ void pool_line(const Job& job, int number, int head, int slice) {
  __shared__ int first;
  const Params& params = job.params;
  const MaskPlan& plan = job.plan;
  const bool over_keys = plan.work.over_keys;
  const gpu::TileLines& lines = plan.tiles.lines(over_keys);
  const gpu::TileLine line = lines.at(number, head);
  const gpu::LineSummary summary = *line.summary;
  const auto [index, sequence, tile, used] = gpu::place_of_line(params, lines.numbers, over_keys, number);
  if (!used) return;
  const Range words = summary.span().tiles(gpu::kTilesPerWord);
  const TileShape shape{plan.tiles.of_queries.numbers.rows(), plan.tiles.of_keys.numbers.rows()};
  CutTile cut{params, plan.tiles.booleans, index, sequence, head, shape, over_keys, tile, 0};

  for (int word = words.begin + slice; word < words.end; word += job.slices) {
    const uint32_t bits = line.bits[word].cut;
    if (bits == 0) continue;
    __syncthreads();
    if (threadIdx.x == 0) {
      first = static_cast<int>(lesser<unsigned long long>(atomicAdd(plan.pooled, __popc(bits)), plan.pool_tiles));
      plan.first_pooled[line.bits - lines.bits + word] = first;
    }
    __syncthreads();
    const int squares = lesser(__popc(bits), plan.pool_tiles - first) * cut.squares();
    for (int square = uniform(thread_index() / kWarpSize); square < squares; square += kWarps) {
      const int nth = square / cut.squares();
      cut.streamed_tile = word * gpu::kTilesPerWord + static_cast<int>(__fns(bits, 0, nth + 1));
      cut.write(plan.pool + int64_t{first + nth} * cut.squares() * MaskPlan::kSquareWords, square % cut.squares());
    }
  }
}

__global__ void __launch_bounds__(kWarps* kWarpSize) pool_bits_kernel(const __grid_constant__ Job job) {
  acquire_early_inputs();
  cudaTriggerProgrammaticLaunchCompletion();
  const int line = blockIdx.x / job.slices;
  pool_line(job, line / job.heads, line % job.heads * job.plan.tiles.of_keys.sharing_heads, blockIdx.x % job.slices);
  if (blockIdx.x == 0) cudaGridDependencySynchronize();  // the next kernel waits for this one alone
}

}  // namespace

void pool_bits(const Params& params, const MaskPlan& plan, const Launch& launch) {
  if (!params.masked()) return;
  const gpu::TileLines& lines = plan.tiles.lines(plan.work.over_keys);
  Job job{params, plan, params.queries.heads / lines.sharing_heads, 1};
  const int64_t count = int64_t{lines.numbers.count} * job.heads;
  if (count == 0 || lines.words == 0) return;
  job.slices =
      static_cast<int>(lesser<int64_t>(ceil_div<int64_t>(2 * launch.machine.multiprocessors, count), lines.words));
  gpu::launch_kernel(reinterpret_cast<const void*>(pool_bits_kernel),
                     {count * job.slices, kWarps * kWarpSize, 0, /*early=*/true}, job, launch,
                     "making the bits of the mask's cut tiles");
}

}  // namespace clearhead::detail::hopper
