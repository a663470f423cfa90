// The mathematics of every derivative beyond the gradient: the backward, computed on dual numbers.
//
// With p the probabilities and d the dropout factors, each of these has a value and a tangent along a direction:
//   weight      = d p                            out    = sum over keys of weight v
//   grad_weight = d dot(grad_out, v)             grad_v = sum over queries of weight grad_out
//   delta       = mean of grad_weight - grad_lse
//   grad_score  = p (grad_weight - delta)        grad_q = scale * sum over keys of grad_score slope k, likewise grad_k
// The tangent of p is p (score's tangent - the LSE's), the LSE's is the mean of the scores', and delta's has a
// covariance in it. A first pass takes those moments of each row from the very dot products that the later passes
// use, so that offsets which the keys or the values share cancel as they should.
#pragma once

#include "core/broadcast.hpp"
#include "core/score.hpp"
#include "core/tangent_tensors.hpp"

namespace clearhead::detail {

template <class Real>
struct Dual {
  Real value = 0;
  Real tangent = 0;

  friend CLEARHEAD_HOST_DEVICE Dual operator+(Dual a, Dual b) { return {a.value + b.value, a.tangent + b.tangent}; }
  friend CLEARHEAD_HOST_DEVICE Dual operator-(Dual a, Dual b) { return {a.value - b.value, a.tangent - b.tangent}; }
  friend CLEARHEAD_HOST_DEVICE Dual operator*(Dual a, Real b) { return {a.value * b, a.tangent * b}; }
  friend CLEARHEAD_HOST_DEVICE Dual operator*(Dual a, Dual b) {
    return {a.value * b.value, a.tangent * b.value + a.value * b.tangent};
  }
};

/// The softcap's derivative, from tanh(x) and the tangent of x = dot * scale / cap.
template <class Real>
CLEARHEAD_HOST_DEVICE Dual<Real> softcap_slope(Real tanh, Real tangent) {
  const Real slope = 1 - tanh * tanh;
  return {slope, -2 * tanh * slope * tangent};
}

/// Means over some of a row's keys, weighted by exp(score - max).
template <class Real>
struct RowMoments {
  Real max = -kInfinity<Real>;
  Real sum = 0;  // of the weights; 0 if there is no key
  Real score_tangent = 0;
  Dual<Real> grad_weight{};
  Real covariance = 0;  // of score_tangent and grad_weight.value
};

/// Weighted sums of distances from a centre. They cancel less the nearer that is to the means.
template <class Real>
struct MomentSums {
  Real weight = 0;
  Real score_tangent = 0;
  Dual<Real> grad_weight{};
  Real product = 0;

  CLEARHEAD_HOST_DEVICE void add(Real key_weight, Real tangent_distance, Dual<Real> grad_distance) {
    const Real weighted = key_weight * tangent_distance;
    weight += key_weight;
    score_tangent += weighted;
    grad_weight = grad_weight + grad_distance * key_weight;
    product += weighted * grad_distance.value;
  }

  CLEARHEAD_HOST_DEVICE RowMoments<Real> about(const RowMoments<Real>& centre) const {
    if (weight == 0) return {};
    const Real share = 1 / weight;
    const Real tangent_shift = score_tangent * share;
    const Dual<Real> grad_shift = grad_weight * share;
    return {centre.max, weight, centre.score_tangent + tangent_shift, centre.grad_weight + grad_shift,
            product * share - tangent_shift * grad_shift.value};
  }
};

/// for_keys(visit) calls visit(exp(score - max), score's tangent, grad_weight) for each key. A second round, about the
/// means of the first, keeps all of Real's precision.
template <int kRounds, class Real, class ForKeys>
CLEARHEAD_HOST_DEVICE RowMoments<Real> moments_of(Real max, ForKeys for_keys) {
  RowMoments<Real> moments{max};
  for (int round = 0; round < kRounds; ++round) {
    MomentSums<Real> sums;
    for_keys([&](Real weight, Real score_tangent, Dual<Real> grad_weight) {
      sums.add(weight, score_tangent - moments.score_tangent, grad_weight - moments.grad_weight);
    });
    moments = sums.about(moments);
  }
  return moments;
}

/// Of two disjoint sets of keys (Chan, Golub and LeVeque, 1979). It starts from the heavier, so that a set without
/// weight changes nothing.
template <class Real>
CLEARHEAD_HOST_DEVICE RowMoments<Real> merged(RowMoments<Real> heavy, RowMoments<Real> light) {
  if (light.sum == 0) return heavy;
  const Real max = greater(heavy.max, light.max);
  heavy.sum *= std::exp(heavy.max - max);
  light.sum *= std::exp(light.max - max);
  if (heavy.sum < light.sum) {
    const RowMoments<Real> former = heavy;
    heavy = light;
    light = former;
  }
  const Real sum = heavy.sum + light.sum;
  const Real share = light.sum / sum;
  const Real tangent_step = light.score_tangent - heavy.score_tangent;
  const Dual<Real> grad_step = light.grad_weight - heavy.grad_weight;
  return {
      max, sum, heavy.score_tangent + tangent_step * share, heavy.grad_weight + grad_step * share,
      heavy.covariance + (light.covariance - heavy.covariance + (1 - share) * tangent_step * grad_step.value) * share};
}

/// The sink counts as one more key, which has no value.
template <class Real>
CLEARHEAD_HOST_DEVICE RowMoments<Real> sink_moments(const Params& params, const Direction& along, int sequence,
                                                    int head) {
  const Real sink = head_value(params.sinks, sequence, head, -kInfinity<Real>);
  if (sink == -kInfinity<Real>) return {};
  return {sink, 1, head_value(along.sinks, sequence, head, Real{0})};
}

/// What the later passes need of a query row. All zeros stand for one that has neither a key nor a sink.
template <class Real>
struct alignas(16) TangentRow {
  Real max = 0;
  Real normaliser = 0;
  Dual<Real> delta{};
  Real lse_tangent = 0;
  Real of_sink = 0;  // the row's share in the tangent of the sink's gradient
  Real of_keys = 0;  // the sum of its grad_scores' tangents, in a closed form since they nearly cancel

  /// `weight` is exp(score - max).
  CLEARHEAD_HOST_DEVICE Dual<Real> probability(Real weight, Real score_tangent) const {
    const Real value = weight * normaliser;
    return {value, value * (score_tangent - lse_tangent)};
  }

  CLEARHEAD_HOST_DEVICE Dual<Real> grad_score(Dual<Real> of_probability, Dual<Real> grad_weight) const {
    return of_probability * (grad_weight - delta);
  }
};

template <class Real>
CLEARHEAD_HOST_DEVICE TangentRow<Real> tangent_row(const RowMoments<Real>& keys, const RowMoments<Real>& sink,
                                                   Dual<Real> grad_lse) {
  const RowMoments<Real> all = merged(keys, sink);
  if (all.sum == 0) return {};
  TangentRow<Real> row{all.max, 1 / all.sum, all.grad_weight + Dual<Real>{0, all.covariance} - grad_lse,
                       all.score_tangent};
  if (sink.sum != 0) {
    row.of_sink = row.grad_score(row.probability(std::exp(sink.max - row.max), sink.score_tangent), {}).tangent;
  }
  if (keys.sum != 0) row.of_keys = grad_lse.tangent - row.of_sink;
  return row;
}

/// Stored is the type of the LSE.
template <class Stored, class Real = Stored>
CLEARHEAD_HOST_DEVICE Dual<Real> grad_lse_at(const TangentTensors& tensors, int64_t index) {
  const auto at = [&](const void* data) { return data == nullptr ? 0 : static_cast<const Stored*>(data)[index]; };
  return {at(tensors.grad_lse), at(tensors.grad_lse_tangent)};
}

/// A result that is a sum of one value of each row: of the sinks, or of a bias that is the same for all keys.
template <class Real>
struct RowSums {
  ScoreTensor result;
  bool of_sinks = false;

  static RowSums for_sinks(const HeadValues& sinks) {
    return {{sinks.data, sinks.dtype, sinks.batch_stride, sinks.head_stride}, true};
  }
  static RowSums for_bias(const ScoreTensor& bias) { return {bias.key_stride == 0 ? bias : ScoreTensor{}, false}; }

  CLEARHEAD_HOST_DEVICE int64_t count(const Params& params) const {
    if (result.data == nullptr) return 0;
    return entries_along(params.batch, result.batch_stride) * entries_along(params.queries.heads, result.head_stride) *
           entries_along(params.queries.rows, result.query_stride);
  }

  /// Sums every step-th query from `first` on, and calls finish(sum, the entry's offset).
  template <class Finish>
  CLEARHEAD_HOST_DEVICE void sum(const Params& params, const TangentRow<Real>* rows, bool lengths_valid, int64_t entry,
                                 int first, int step, Finish finish) const {
    const Range queries = take_dimension(entry, params.queries.rows, result.query_stride);
    const Range heads = take_dimension(entry, params.queries.heads, result.head_stride);
    const Range sequences = take_dimension(entry, params.batch, result.batch_stride);
    double total = lengths_valid ? 0 : NAN;
    for (int sequence = sequences.begin; lengths_valid && sequence < sequences.end; ++sequence) {
      const Extent extent = extent_of(params.queries, sequence);
      for (int head = heads.begin; head < heads.end; ++head) {
        const TangentRow<Real>* own = rows + params.row_index(sequence, head, extent.start);
        for (int query = queries.begin + first; query < lesser(queries.end, extent.length); query += step) {
          total += of_sinks ? own[query].of_sink : own[query].of_keys;
        }
      }
    }
    finish(total, result.offset(sequences.begin, heads.begin, queries.begin, 0));
  }
};

}  // namespace clearhead::detail
