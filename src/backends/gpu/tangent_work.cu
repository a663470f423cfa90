#include "backends/gpu/launch.hpp"
#include "backends/gpu/tangent_work.cuh"
#include "backends/gpu/unused_rows.cuh"

namespace clearhead::detail::gpu {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;

__global__ void __launch_bounds__(kThreads)
    prepare_tangents_kernel(const __grid_constant__ TangentArguments arguments) {
  const Params& params = arguments.params;
  const bool valid = block_checks_lengths(params);
  if (blockIdx.x == 0 && threadIdx.x == 0) *arguments.lengths_valid = valid;
  const WarpShare share{static_cast<int>(blockIdx.x) * kWarps + thread_index() / kWarpSize,
                        static_cast<int>(gridDim.x) * kWarps};
#pragma unroll 1
  for (int part = 0; part < 4; ++part) {
    const SideTensors& side = arguments.sides[part / 2];
    const Rows& result = part % 2 == 0 ? side.keyed_result : side.valued_result;
    if (result.data == nullptr) continue;
    fill_unused_rows(params, part / 2 == 0 ? params.queries : params.keys, result,
                     part % 2 == 0 ? params.key_dim : params.value_dim, valid, share);
  }
  if (arguments.tensors.forward.lse != nullptr) fill_unused_results(params, arguments.tensors.forward, valid, share);
  if (arguments.tensors.lse_tangent == nullptr) return;
  for_unused_rows(params, params.queries, valid, share, [&](int sequence, int row) {
    for (int head = lane_index(); head < params.queries.heads; head += kWarpSize) {
      static_cast<float*>(arguments.tensors.lse_tangent)[params.row_index(sequence, head, row)] = valid ? 0 : NAN;
    }
  });
}

struct SumArguments {
  TangentArguments common;
  RowSums<float> sums;
};

/// A block shares an entry that sums over the queries. Otherwise each thread has its own.
__global__ void __launch_bounds__(kThreads) row_sums_kernel(const __grid_constant__ SumArguments arguments) {
  __shared__ double parts[kThreads];
  const Params& params = arguments.common.params;
  const RowSums<float>& sums = arguments.sums;
  const bool shared = sums.result.query_stride == 0;
  const int64_t entry = shared ? blockIdx.x : int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (entry >= sums.count(params)) return;
  sums.sum(params, arguments.common.rows, has_valid_lengths(arguments.common), entry, shared ? thread_index() : 0,
           shared ? kThreads : 1, [&](double sum, int64_t offset) {
             if (shared) {
               parts[threadIdx.x] = sum;
               __syncthreads();
               if (threadIdx.x != 0) return;
               for (int part = 1; part < kThreads; ++part) sum += parts[part];
             }
             store_float(sums.result.data, sums.result.dtype, offset, sum);
           });
}

}  // namespace

TangentArguments::TangentArguments(const Params& problem, const TangentTensors& given, int mask_rows,
                                   WorkspaceCursor& workspace)
    : params(problem),
      tensors(given),
      constants(problem),
      sides{
          {{problem.q, given.along.q}, {given.grad_out, given.grad_out_tangent}, given.gradients.q, given.out_tangent},
          {{problem.k, given.along.k}, {problem.v, given.along.v}, given.gradients.k, given.gradients.v}},
      rows(workspace.take<TangentRow<float>>(problem.row_count())),
      lengths_valid(problem.ragged() ? workspace.take<int>(1) : nullptr) {
  const bool over_keys = sides[1].has_results() || given.gradients.bias.data != nullptr;
  mask = place_mask_tiles(problem, {mask_rows, mask_rows}, LineDetail::bits,
                          over_keys ? LineDetail::bits : LineDetail::none, workspace);
}

int64_t TangentArguments::list_tiles(bool over_keys, int tile_rows, const Machine& machine) {
  constexpr int64_t kSectionBytes = 16 << 20;  // that the blocks which run together stream, and find in the L2 cache
  const int64_t row_bytes = 2 * (params.key_dim + params.value_dim) * size_of(params.dtype);
  const int64_t streamed = over_keys ? row_bytes * params.group() : greater<int64_t>(row_bytes / params.group(), 1);
  list = {.over_keys = over_keys,
          .tile_rows = tile_rows,
          .heads = over_keys ? params.keys.heads : params.queries.heads,
          .section_items = static_cast<int>(kSectionBytes / (streamed * tile_rows)),
          .last_section_items = machine.multiprocessors * 5 / 2};
  numbers = TileNumbers<>::of(params, over_keys ? params.keys : params.queries, tile_rows);
  return int64_t{numbers.count} * list.heads;
}

void prepare_tangents(const TangentArguments& arguments, const Launch& launch) {
  classify_tiles(arguments.params, arguments.mask, launch);
  if (arguments.lengths_valid == nullptr) return;
  TangentArguments copy = arguments;
  launch_kernel(reinterpret_cast<const void*>(prepare_tangents_kernel), {launch.machine.multiprocessors, kThreads, 0},
                copy, launch, "checking the lengths for tangents");
}

void write_row_sums(const TangentArguments& arguments, const Launch& launch) {
  const GradientTangents& results = arguments.tensors.gradients;
  for (const auto& sums : {RowSums<float>::for_bias(results.bias), RowSums<float>::for_sinks(results.sinks)}) {
    const int64_t count = sums.count(arguments.params);
    SumArguments own{arguments, sums};
    launch_kernel(reinterpret_cast<const void*>(row_sums_kernel),
                  {sums.result.query_stride == 0 ? count : ceil_div<int64_t>(count, kThreads), kThreads, 0}, own,
                  launch, "summing the rows' second derivatives");
  }
}

}  // namespace clearhead::detail::gpu
