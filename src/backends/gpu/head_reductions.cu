// The side results with one value for each head. One block reduces a head's rows in a fixed order.
#include <cub/block/block_reduce.cuh>

#include "backends/gpu/check.hpp"
#include "backends/gpu/side_results.hpp"
#include "backends/gpu/unused_rows.cuh"

namespace clearhead::detail::gpu {
namespace {

constexpr int kThreads = 1024;

struct Sum {
  static constexpr float kIdentity = 0;
  __device__ float operator()(float a, float b) const { return a + b; }
};

/// Unlike fmaxf, keeps a NaN.
struct Largest {
  static constexpr float kIdentity = -kInfinity<float>;
  __device__ float operator()(float a, float b) const { return a > b || isnan(a) ? a : b; }
};

/// Combines value_at(row_index) over all rows of a head. Thread 0 gets the result.
template <class Combine, class ValueAt>
__device__ float reduce_head(const Params& params, int head, ValueAt value_at) {
  using BlockReduce = cub::BlockReduce<float, kThreads>;
  __shared__ typename BlockReduce::TempStorage storage;
  if (!block_checks_lengths(params)) return NAN;

  // Short sequences share the block: `lanes` threads take one sequence, and `teams` sequences run at once.
  const int rows = params.queries.rows;
  const int lanes = lesser(greater(rows, 1), kThreads);
  const int teams = kThreads / lanes;
  const int team = static_cast<int>(threadIdx.x) / lanes;
  const int sequences = team >= teams ? 0 : (params.packed ? 1 : params.batch);

  const Combine combine;
  float result = Combine::kIdentity;
  for (int64_t sequence = team; sequence < sequences; sequence += teams) {
    const int64_t first = params.row_index(static_cast<int>(sequence), head, 0);
#pragma unroll 4
    for (int row = static_cast<int>(threadIdx.x) % lanes; row < rows; row += lanes) {
      result = combine(result, value_at(first + row));
    }
  }
  return BlockReduce(storage).Reduce(result, combine);
}

__global__ void __launch_bounds__(kThreads)
    max_logit_kernel(const __grid_constant__ Params params, const RowStatistics<float>* statistics, float* max_logit) {
  const int head = static_cast<int>(blockIdx.x);
  const float largest = reduce_head<Largest>(params, head, [&](int64_t row) { return statistics[row].max; });
  if (threadIdx.x == 0) max_logit[head] = largest;
}

__global__ void __launch_bounds__(kThreads)
    sink_gradient_kernel(const __grid_constant__ Params params, const float* lse, const float* delta,
                         const HeadValues gradient) {
  const int head = static_cast<int>(blockIdx.x);
  const float sink = head_value(params.sinks, 0, head, -kInfinity<float>);
  const float sum = reduce_head<Sum>(params, head, [&](int64_t row) {
    const bool used = lse[row] != -kInfinity<float>;
    return used ? -expf(sink - lse[row]) * delta[row] : 0.0F;
  });
  if (threadIdx.x == 0) store_float(gradient.data, gradient.dtype, gradient.offset(0, head), sum);
}

}  // namespace

void write_max_logit(const Params& params, const ForwardTensors& tensors, const Launch& launch) {
  if (tensors.max_logit == nullptr) return;
  max_logit_kernel<<<params.queries.heads, kThreads, 0, static_cast<cudaStream_t>(launch.stream)>>>(
      params, static_cast<const RowStatistics<float>*>(tensors.statistics), static_cast<float*>(tensors.max_logit));
  check(cudaGetLastError(), "finding the largest logit");
}

void write_sink_gradient(const Params& params, const BackwardTensors& tensors, const float* delta,
                         const Launch& launch) {
  if (tensors.grad_sinks.data == nullptr) return;
  sink_gradient_kernel<<<params.queries.heads, kThreads, 0, static_cast<cudaStream_t>(launch.stream)>>>(
      params, static_cast<const float*>(tensors.lse), delta, tensors.grad_sinks);
  check(cudaGetLastError(), "summing the sinks' gradient");
}

}  // namespace clearhead::detail::gpu
