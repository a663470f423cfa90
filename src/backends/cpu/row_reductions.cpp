#include "backends/cpu/row_reductions.hpp"

#include "backends/cpu/bias_dimension.hpp"
#include "core/score.hpp"

namespace clearhead::detail::cpu {
namespace {

constexpr float kHidden = -kInfinity<float>;

template <class Visit>
void share_out(int64_t count, const Workers& workers, Visit visit) {
  workers.run([&](int worker) {
    const int64_t end = count * (worker + 1) / workers.count;
    for (int64_t index = count * worker / workers.count; index < end; ++index) visit(index);
  });
}

/// Calls visit(row_index) for each of these queries of a head that is in use.
template <class Visit>
void for_used_rows(const Params& params, Range sequences, int head, Range queries, Visit visit) {
  for (int sequence = sequences.begin; sequence < sequences.end; ++sequence) {
    const Extent extent = extent_of(params.queries, sequence);
    for (int query = queries.begin; query < lesser(queries.end, extent.length); ++query) {
      visit(params.row_index(sequence, head, extent.start + query));
    }
  }
}

template <class Visit>
void for_used_rows(const Params& params, int head, Visit visit) {
  for_used_rows(params, {0, params.batch}, head, {0, params.queries.rows}, visit);
}

RowStatistics<float> statistics_of(const void* statistics, int64_t row) {
  return static_cast<const RowStatistics<float>*>(statistics)[row];
}

/// The sink's probability times the row's delta.
double delta_at_sink(float sink, RowStatistics<float> statistics, float delta) {
  if (sink == kHidden) return 0;
  return statistics.max == kHidden ? delta : std::exp(double{(sink - statistics.max) - statistics.log_sum}) * delta;
}

}  // namespace

void write_max_logit(const Params& params, const ForwardTensors& tensors, const Workers& workers) {
  share_out(params.queries.heads, workers, [&](int64_t head) {
    float largest = kHidden;
    for_used_rows(params, static_cast<int>(head),
                  [&](int64_t row) { largest = greater(largest, statistics_of(tensors.statistics, row).max); });
    static_cast<float*>(tensors.max_logit)[head] = largest;
  });
}

void write_sink_gradient(const Params& params, const BackwardTensors& tensors, const float* deltas,
                         const Workers& workers) {
  share_out(params.queries.heads, workers, [&](int64_t index) {
    const int head = static_cast<int>(index);
    const float sink = head_value(params.sinks, 0, head, kHidden);
    double sum = 0;
    for_used_rows(params, head, [&](int64_t row) {
      sum -= delta_at_sink(sink, statistics_of(tensors.statistics, row), deltas[row]);
    });
    store_float(tensors.grad_sinks.data, tensors.grad_sinks.dtype, tensors.grad_sinks.offset(0, head), sum);
  });
}

void write_row_bias_gradient(const Params& params, const BackwardTensors& tensors, const float* deltas,
                             const Workers& workers) {
  const ScoreTensor& grad = tensors.grad_bias;
  const auto* grad_lse = static_cast<const float*>(tensors.grad_lse);
  const BiasDimension all_queries{params.queries.rows, 1, grad.query_stride == 0};
  const BiasDimension all_heads{params.queries.heads, 1, grad.head_stride == 0};
  const BiasDimension all_sequences{params.batch, 1, grad.batch_stride == 0};
  share_out(int64_t{all_queries.parts()} * all_heads.parts() * all_sequences.parts(), workers, [&](int64_t entry) {
    const Range queries = all_queries.take_part(entry);
    const Range heads = all_heads.take_part(entry);
    const Range sequences = all_sequences.take_part(entry);
    double sum = 0;
    for (int head = heads.begin; head < heads.end; ++head) {
      const float sink = head_value(params.sinks, 0, head, kHidden);
      for_used_rows(params, sequences, head, queries, [&](int64_t row) {
        const RowStatistics<float> statistics = statistics_of(tensors.statistics, row);
        if (statistics.max == kHidden) return;
        sum += delta_at_sink(sink, statistics, deltas[row]) + (grad_lse != nullptr ? grad_lse[row] : 0);
      });
    }
    store_float(grad.data, grad.dtype, grad.offset(sequences.begin, heads.begin, queries.begin, 0), sum);
  });
}

}  // namespace clearhead::detail::cpu
