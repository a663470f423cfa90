// The side results that follow from saved row values alone, each reduced in a fixed order.
#include "backends/gpu/row_sums.hpp"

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

/// The sizes of the dimensions that a gradient keeps, or of those that it sums over.
struct RowSpace {
  int sequences;
  int heads;
  int queries;

  __host__ __device__ RowSpace(const Params& params, const ScoreTensor& gradient, bool summed)
      : sequences((gradient.batch_stride == 0) == summed ? params.batch : 1),
        heads((gradient.head_stride == 0) == summed ? params.queries.heads : 1),
        queries((gradient.query_stride == 0) == summed ? params.queries.rows : 1) {}

  __host__ __device__ int64_t size() const { return int64_t{sequences} * heads * queries; }

  /// The sequence, head and query with this index.
  __device__ int3 at(int64_t index) const {
    const auto unit = static_cast<int>(index / queries);
    return {unit / heads, unit % heads, static_cast<int>(index % queries)};
  }
};

/// Adding to all of a row's scores moves its LSE, and takes weight from the sink, but changes nothing else.
__device__ float row_shift_gradient(const Params& params, const BackwardTensors& tensors, const float* delta,
                                    int sequence, int head, int query) {
  const int64_t row = params.row_index(sequence, head, query);
  if (static_cast<const RowStatistics<float>*>(tensors.statistics)[row].max == -kInfinity<float>) return 0;
  const float sink = head_value(params.sinks, sequence, head, -kInfinity<float>);
  const float through_sink = expf(sink - static_cast<const float*>(tensors.lse)[row]) * delta[row];
  return through_sink + (tensors.grad_lse == nullptr ? 0 : static_cast<const float*>(tensors.grad_lse)[row]);
}

/// kTeam threads, either one or a whole block, sum each element.
template <int kTeam>
__global__ void __launch_bounds__(kThreads)
    row_bias_gradient_kernel(const __grid_constant__ Params params, const __grid_constant__ BackwardTensors tensors,
                             const float* delta) {
  constexpr int kTeams = kThreads / kTeam;
  const ScoreTensor& gradient = tensors.grad_bias;
  const RowSpace kept(params, gradient, false);
  const RowSpace summed(params, gradient, true);
  const bool valid = block_checks_lengths(params);

  for (int64_t element = blockIdx.x * kTeams + threadIdx.x / kTeam; element < kept.size();
       element += gridDim.x * kTeams) {
    const int3 own = kept.at(element);
    float sum = 0;
    for (int64_t term = threadIdx.x % kTeam; term < summed.size(); term += kTeam) {
      const int3 other = summed.at(term);
      sum += row_shift_gradient(params, tensors, delta, own.x + other.x, own.y + other.y, own.z + other.z);
    }
    if constexpr (kTeam > 1) {
      __shared__ typename cub::BlockReduce<float, kThreads>::TempStorage storage;
      sum = cub::BlockReduce<float, kThreads>(storage).Sum(sum);
      __syncthreads();
    }
    if (threadIdx.x % kTeam == 0) {
      store_float(gradient.data, gradient.dtype, gradient.offset(own.x, own.y, own.z, 0), valid ? sum : NAN);
    }
  }
}

}  // namespace

void write_row_bias_gradient(const Params& params, const BackwardTensors& tensors, const float* delta,
                             const Launch& launch) {
  constexpr int kMostTermsForOneThread = 128;
  const int64_t elements = RowSpace(params, tensors.grad_bias, false).size();
  if (elements == 0) return;
  const bool alone = RowSpace(params, tensors.grad_bias, true).size() <= kMostTermsForOneThread;
  const int64_t blocks =
      lesser<int64_t>(alone ? ceil_div<int64_t>(elements, kThreads) : elements, 2 * launch.machine.multiprocessors);
  const auto kernel = alone ? row_bias_gradient_kernel<1> : row_bias_gradient_kernel<kThreads>;
  kernel<<<static_cast<unsigned>(blocks), kThreads, 0, static_cast<cudaStream_t>(launch.stream)>>>(params, tensors,
                                                                                                   delta);
  check(cudaGetLastError(), "summing the bias's gradient");
}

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
