// The tangents as steps, like passes.hpp. core/tangent_math.hpp has the formulas.
#pragma once

#include "backends/reference/passes.hpp"
#include "core/tangent_math.hpp"

namespace clearhead::detail::reference {

struct TangentScratch {
  bool* lengths_valid;
  TangentRow<double>* rows;  // by row_index

  TangentScratch(WorkspaceCursor& cursor, const Params& params)
      : lengths_valid(cursor.take<bool>(1)), rows(cursor.take<TangentRow<double>>(params.row_count())) {}
};

/// A query and a key that it sees.
struct Pair {
  double score;
  double score_tangent;
  Dual<double> slope;
  Dual<double> grad_weight;
  double dropout;
};

struct PairWeights {
  Dual<double> weight;
  Dual<double> grad_score;
  Dual<double> grad_dot;
};

/// A tangent's own tangent needs no formulas of its own. With the first tangent of the scores in place of grad_weight,
/// delta is the LSE's first tangent, and grad_score that of the probabilities.
struct Tangents {
  Params params;
  TangentTensors tensors;
  TangentScratch scratch;

  CLEARHEAD_HOST_DEVICE bool of_tangent() const { return tensors.of == TangentOf::tangent; }
  CLEARHEAD_HOST_DEVICE double unused_value() const { return *scratch.lengths_valid ? 0 : kNan; }

  CLEARHEAD_HOST_DEVICE Pair pair_at(const Head& head, int query, int key, double score) const {
    const auto dot = [&](const Rows& of_query, const Rows& of_key, int size) {
      return head.dot_of(of_query, query, of_key, key, size);
    };
    const auto scaled_dot = [&](const Rows& q, const Rows& k) { return dot(q, k, params.key_dim) * params.scale; };
    const Direction& along = tensors.along;
    const double dot_tangent = scaled_dot(along.q, params.k) + scaled_dot(params.q, along.k);
    Pair pair{score, 0, {1, 0}, {}, head.dropout(query, key)};
    if (params.softcap > 0) {
      pair.slope =
          softcap_slope(std::tanh(scaled_dot(params.q, params.k) / params.softcap), dot_tangent / params.softcap);
    }
    pair.score_tangent = pair.slope.value * dot_tangent + head.element_of(along.bias, query, key);

    if (of_tangent()) {
      const Direction& first = tensors.first;
      pair.grad_weight = pair.slope * Dual<double>{scaled_dot(first.q, params.k) + scaled_dot(params.q, first.k),
                                                   scaled_dot(first.q, along.k) + scaled_dot(along.q, first.k)};
      pair.grad_weight.value += head.element_of(first.bias, query, key);
    } else {
      const int size = params.value_dim;
      pair.grad_weight = {dot(tensors.grad_out, params.v, size),
                          dot(tensors.grad_out_tangent, params.v, size) + dot(tensors.grad_out, along.v, size)};
      pair.grad_weight = pair.grad_weight * pair.dropout;
    }
    return pair;
  }

  CLEARHEAD_HOST_DEVICE PairWeights weights_at(const Head& head, int query, int key, double score) const {
    const Pair pair = pair_at(head, query, key, score);
    const TangentRow<double>& row = scratch.rows[head.row_index(query)];
    const Dual<double> probability = row.probability(std::exp(score - row.max), pair.score_tangent);
    const Dual<double> grad_score = row.grad_score(probability, pair.grad_weight);
    return {probability * pair.dropout, grad_score, grad_score * pair.slope * params.scale};
  }
};

struct WriteTangentRows : Tangents {
  int64_t count() const { return params.row_count(); }

  CLEARHEAD_HOST_DEVICE void operator()(int64_t index) const {
    const Slot slot = slot_of(params, params.queries, index, *scratch.lengths_valid);
    double lse_tangent = unused_value();
    if (slot.used) {
      const Head head(params, slot.sequence, slot.head);
      const double max = head.softmax(slot.position).statistics.max;
      const RowMoments<double> keys = moments_of<2>(max, [&](auto visit) {
        head.for_keys_of(slot.position, [&](int key, Capped<double> capped) {
          const Pair pair = pair_at(head, slot.position, key, capped.score);
          visit(std::exp(pair.score - max), pair.score_tangent, pair.grad_weight);
        });
      });
      RowMoments<double> sink = sink_moments<double>(params, tensors.along, slot.sequence, slot.head);
      sink.grad_weight.value = head_value(tensors.first.sinks, slot.sequence, slot.head, 0.0);
      const TangentRow<double> row =
          tangent_row(keys, sink,
                      params.dtype == DType::float64 ? grad_lse_at<double>(tensors, index)
                                                     : grad_lse_at<float, double>(tensors, index));
      scratch.rows[index] = row;
      lse_tangent = of_tangent() ? row.delta.tangent : row.lse_tangent;
    }
    if (tensors.lse_tangent != nullptr) store_real(params, tensors.lse_tangent, index, lse_tangent);
  }
};

/// The tangent of one result with a row for each query or key. Each is a sum of a dual weight times a dual row.
struct WriteSumTangent : Tangents {
  bool over_keys;  // whether its rows are the keys'
  bool of_values;  // whether it sums rows of the values' size

  CLEARHEAD_HOST_DEVICE const Side& side() const { return over_keys ? params.keys : params.queries; }

  CLEARHEAD_HOST_DEVICE const Rows& result() const {
    if (over_keys) return of_values ? tensors.gradients.v : tensors.gradients.k;
    return of_values ? tensors.out_tangent : tensors.gradients.q;
  }

  int64_t count() const { return result().data == nullptr ? 0 : slot_count(params, side()); }

  CLEARHEAD_HOST_DEVICE void operator()(int64_t index) const {
    const Slot slot = slot_of(params, side(), index, *scratch.lengths_valid);
    const Vector sum(result(), params.dtype, slot.sequence, slot.head, slot.row);
    const int size = of_values ? params.value_dim : params.key_dim;
    if (!slot.used) {
      sum.fill(size, unused_value());
      return;
    }
    sum.set_to_sum(size, [&](auto add) {
      const int heads = over_keys ? params.group() : 1;
      for (int member = 0; member < heads; ++member) {
        const Head head(params, slot.sequence, slot.head * heads + member);
        const Range others =
            over_keys ? head.visibility().queries_of(slot.position) : head.visibility().keys_of(slot.position);
        for (int other = others.begin; other < others.end; ++other) {
          add_terms(head, over_keys ? other : slot.position, over_keys ? slot.position : other, add);
        }
      }
    });
  }

  template <class Add>
  CLEARHEAD_HOST_DEVICE void add_terms(const Head& head, int query, int key, Add add) const {
    const double score = head.score(query, key).score;
    if (score == kHidden) return;
    const PairWeights weights = weights_at(head, query, key, score);
    const auto add_row = [&](double weight, const Rows& rows) {
      if (rows.data != nullptr) add(weight, over_keys ? head.at_query(rows, query) : head.at_key(rows, key));
    };
    Dual<double> factor = of_values ? weights.weight : weights.grad_dot;
    if (of_tangent()) {
      add_row(factor.tangent, tensors.first.v);
      factor = weights.grad_score * head.dropout(query, key);
    }
    const Direction& along = tensors.along;
    add_row(factor.tangent, of_values ? (over_keys ? tensors.grad_out : params.v) : (over_keys ? params.q : params.k));
    add_row(factor.value,
            of_values ? (over_keys ? tensors.grad_out_tangent : along.v) : (over_keys ? along.q : along.k));
  }
};

/// For a bias that varies along the keys.
struct WriteBiasTangent : Tangents {
  int64_t count() const {
    const ScoreTensor& result = tensors.gradients.bias;
    return result.key_stride == 0 ? 0 : RowSums<double>{result}.count(params) * params.keys.rows;
  }

  CLEARHEAD_HOST_DEVICE void operator()(int64_t index) const {
    const ScoreTensor& result = tensors.gradients.bias;
    const int key = take_dimension(index, params.keys.rows, result.key_stride).begin;
    const Range queries = take_dimension(index, params.queries.rows, result.query_stride);
    const Range heads = take_dimension(index, params.queries.heads, result.head_stride);
    const Range sequences = take_dimension(index, params.batch, result.batch_stride);
    double sum = unused_value();
    for (int sequence = sequences.begin; *scratch.lengths_valid && sequence < sequences.end; ++sequence) {
      for (int number = heads.begin; number < heads.end; ++number) {
        const Head head(params, sequence, number);
        for (int query = queries.begin; query < queries.end; ++query) {
          const double score = head.visibility().sees(query, key) ? head.score(query, key).score : kHidden;
          if (score != kHidden) sum += weights_at(head, query, key, score).grad_score.tangent;
        }
      }
    }
    store_float(result.data, result.dtype, result.offset(sequences.begin, heads.begin, queries.begin, key), sum);
  }
};

struct WriteRowSums : Tangents {
  RowSums<double> sums;

  int64_t count() const { return sums.count(params); }

  CLEARHEAD_HOST_DEVICE void operator()(int64_t entry) const {
    sums.sum(params, scratch.rows, *scratch.lengths_valid, entry, 0, 1,
             [&](double sum, int64_t offset) { store_float(sums.result.data, sums.result.dtype, offset, sum); });
  }
};

template <class Run>
void tangent_pass(const Params& params, const TangentTensors& tensors, void* workspace, Run run) {
  WorkspaceCursor cursor(workspace);
  const Tangents pass{params, tensors, {cursor, params}};
  run(AssumeLengthsValid{pass.scratch.lengths_valid});
  run(CheckLengths{params, pass.scratch.lengths_valid});
  run(WriteTangentRows{pass});
  for (const bool over_keys : {false, true}) {
    for (const bool of_values : {false, true}) run(WriteSumTangent{pass, over_keys, of_values});
  }
  run(WriteBiasTangent{pass});
  run(WriteRowSums{pass, RowSums<double>::for_bias(tensors.gradients.bias)});
  run(WriteRowSums{pass, RowSums<double>::for_sinks(tensors.gradients.sinks)});
}

// Defined only in builds with CUDA.
void tangents_on_gpu(const Params& params, const TangentTensors& tensors, const Launch& launch);

}  // namespace clearhead::detail::reference
