// The forward and the backward as lists of steps. A step is count() independent jobs, each of which owns the values
// that it writes. So any order gives the same bits, and the CPU and the GPU run the same code.
#pragma once

#include "backends/launch.hpp"
#include "backends/reference/rows.hpp"
#include "core/broadcast.hpp"

namespace clearhead::detail::reference {

/// What the backward needs of a query row. It is recomputed in double, because the saved values are rounded.
struct RowTerms {
  FinishedRow<double> softmax;
  double delta;      // dot(grad_out, out) - grad_lse
  double grad_sink;  // this row's share
};

struct Scratch {
  bool* lengths_valid = nullptr;
  RowTerms* rows = nullptr;  // by row_index

  static Scratch for_forward(WorkspaceCursor& cursor) { return {cursor.take<bool>(1), nullptr}; }

  static Scratch for_backward(WorkspaceCursor& cursor, const Params& params) {
    return {cursor.take<bool>(1), cursor.take<RowTerms>(params.row_count())};
  }
};

/// The type of the LSE, its gradient, the statistics and the maximum logit.
CLEARHEAD_HOST_DEVICE DType real_type(const Params& params) {
  return params.dtype == DType::float64 ? DType::float64 : DType::float32;
}

CLEARHEAD_HOST_DEVICE void store_real(const Params& params, void* data, int64_t index, double value) {
  store_float(data, real_type(params), index, params.dtype == DType::float64 ? value : narrow<float>(value));
}

struct AssumeLengthsValid {
  bool* valid;

  static int64_t count() { return 1; }
  CLEARHEAD_HOST_DEVICE void operator()(int64_t /*index*/) const { *valid = true; }
};

struct CheckLengths {
  Params params;
  bool* valid;

  int64_t count() const { return params.ragged() ? params.batch : 0; }

  CLEARHEAD_HOST_DEVICE void operator()(int64_t sequence) const {
    const int index = static_cast<int>(sequence);
    if (!lengths_valid(params, index) ||
        (params.paged() && first_bad_entry(params.pages, index, extent_of(params.keys, index).length) >= 0)) {
      *valid = false;
    }
  }
};

struct Forward {
  Params params;
  ForwardTensors tensors;
  Scratch scratch;
};

struct WriteOutput : Forward {
  int64_t count() const { return params.row_count(); }

  CLEARHEAD_HOST_DEVICE void operator()(int64_t index) const {
    const bool valid = *scratch.lengths_valid;
    const Slot slot = slot_of(params, params.queries, index, valid);
    const Remainders& remainders = tensors.remainders;
    for (int column = 0; column < remainders.pitch; ++column) remainders.row(index)[column] = 0;
    const Vector out = Vector(tensors.out, params.dtype, slot.sequence, slot.head, slot.row).with(remainders, index);
    const double absent = valid ? kHidden : kNan;
    FinishedRow<double> row{{absent, 0}, absent, 0};
    if (slot.used) {
      const Head head(params, slot.sequence, slot.head);
      row = head.softmax(slot.position);
      out.set_to_sum(params.value_dim, [&](auto add) {
        head.for_keys_of(slot.position, [&](int key, Capped<double> capped) {
          add(probability(row, capped.score) * head.dropout(slot.position, key), head.at_key(params.v, key));
        });
      });
    } else {
      out.fill(params.value_dim, valid ? 0 : kNan);
    }
    store_real(params, tensors.lse, index, row.lse);
    store_real(params, tensors.statistics, 2 * index, row.statistics.max);
    store_real(params, tensors.statistics, 2 * index + 1, row.statistics.log_sum);
  }
};

/// Calls visit(row_index) for each row of a query head, used or not.
template <class Visit>
CLEARHEAD_HOST_DEVICE void for_rows_of_head(const Params& params, int head, Visit visit) {
  for (int sequence = 0; sequence < (params.packed ? 1 : params.batch); ++sequence) {
    for (int row = 0; row < params.queries.rows; ++row) visit(params.row_index(sequence, head, row));
  }
}

struct WriteMaxLogit : Forward {
  int64_t count() const { return tensors.max_logit != nullptr ? params.queries.heads : 0; }

  CLEARHEAD_HOST_DEVICE void operator()(int64_t head) const {
    double largest = *scratch.lengths_valid ? kHidden : kNan;
    for_rows_of_head(params, static_cast<int>(head), [&](int64_t index) {
      largest = greater(largest, load_float<double>(tensors.statistics, real_type(params), 2 * index));
    });
    store_real(params, tensors.max_logit, head, largest);
  }
};

struct Backward {
  Params params;
  BackwardTensors tensors;
  Scratch scratch;

  CLEARHEAD_HOST_DEVICE double grad_probability(const Head& head, int query, int key) const {
    return head.dropout(query, key) *
           head.at_query(tensors.grad_out, query).dot(head.at_key(params.v, key), params.value_dim);
  }

  CLEARHEAD_HOST_DEVICE double grad_score(const Head& head, int query, int key, double score) const {
    const RowTerms& row = scratch.rows[head.row_index(query)];
    return probability(row.softmax, score) * (grad_probability(head, query, key) - row.delta);
  }

  CLEARHEAD_HOST_DEVICE double grad_dot(const Head& head, int query, int key, Capped<double> capped) const {
    return grad_score(head, query, key, capped.score) * capped.slope * params.scale;
  }

  CLEARHEAD_HOST_DEVICE double unused_value() const { return *scratch.lengths_valid ? 0 : kNan; }
};

struct WriteRowTerms : Backward {
  int64_t count() const { return params.row_count(); }

  CLEARHEAD_HOST_DEVICE void operator()(int64_t index) const {
    const Slot slot = slot_of(params, params.queries, index, *scratch.lengths_valid);
    RowTerms row{};
    if (slot.used) {
      const Head head(params, slot.sequence, slot.head);
      row.softmax = head.softmax(slot.position);
      if (params.placements != nullptr) {
        join_other_pieces(head, slot.position, row);
      } else {
        head.for_keys_of(slot.position, [&](int key, Capped<double> capped) {
          row.delta += probability(row.softmax, capped.score) * grad_probability(head, slot.position, key);
        });
      }
      if (tensors.grad_lse != nullptr) row.delta -= load_float<double>(tensors.grad_lse, real_type(params), index);
      if (head.sink() != kHidden) row.grad_sink = -std::exp(head.sink() - row.softmax.lse) * row.delta;
    }
    scratch.rows[index] = row;
  }

  /// A piece of a sequence has only some of a row's keys, so the sums over all of them must come from what was saved.
  /// The piece's maximum is rounded as its forward rounded it, which keeps huge scores consistent.
  CLEARHEAD_HOST_DEVICE void join_other_pieces(const Head& head, int query, RowTerms& row) const {
    const int64_t index = head.row_index(query);
    const auto saved = [&](const void* data, int64_t at) { return load_float<double>(data, real_type(params), at); };
    const double max = row.softmax.statistics.max;
    if (max != kHidden) {
      const double rounded = params.dtype == DType::float64 ? max : narrow<float>(max);
      row.softmax.normaliser =
          std::exp((rounded - saved(tensors.statistics, 2 * index)) - saved(tensors.statistics, 2 * index + 1));
    }
    row.softmax.lse = saved(tensors.lse, index);
    const Vector out = head.at_query(tensors.out, query).with(tensors.remainders, index);
    row.delta = out.dot(head.at_query(tensors.grad_out, query), params.value_dim);
  }
};

struct WriteQueryGradient : Backward {
  int64_t count() const { return params.row_count(); }

  CLEARHEAD_HOST_DEVICE void operator()(int64_t index) const {
    const Slot slot = slot_of(params, params.queries, index, *scratch.lengths_valid);
    const Vector grad_q(tensors.grad_q, params.dtype, slot.sequence, slot.head, slot.row);
    if (!slot.used) {
      grad_q.fill(params.key_dim, unused_value());
      return;
    }
    const Head head(params, slot.sequence, slot.head);
    grad_q.set_to_sum(params.key_dim, [&](auto add) {
      head.for_keys_of(slot.position, [&](int key, Capped<double> capped) {
        add(grad_dot(head, slot.position, key, capped), head.at_key(params.k, key));
      });
    });
  }
};

struct WriteKeyAndValueGradients : Backward {
  int64_t count() const { return slot_count(params, params.keys); }

  CLEARHEAD_HOST_DEVICE void operator()(int64_t index) const {
    const Slot slot = slot_of(params, params.keys, index, *scratch.lengths_valid);
    const Vector grad_k(tensors.grad_k, params.dtype, slot.sequence, slot.head, slot.row);
    const Vector grad_v(tensors.grad_v, params.dtype, slot.sequence, slot.head, slot.row);
    if (!slot.used) {
      grad_k.fill(params.key_dim, unused_value());
      grad_v.fill(params.value_dim, unused_value());
      return;
    }
    const int key = slot.position;
    const auto for_queries_of_group = [&](auto visit) {
      for (int member = 0; member < params.group(); ++member) {
        const Head head(params, slot.sequence, slot.head * params.group() + member);
        head.for_queries_of(key, [&](int query, Capped<double> capped) { visit(head, query, capped); });
      }
    };
    grad_k.set_to_sum(params.key_dim, [&](auto add) {
      for_queries_of_group([&](const Head& head, int query, Capped<double> capped) {
        add(grad_dot(head, query, key, capped), head.at_query(params.q, query));
      });
    });
    grad_v.set_to_sum(params.value_dim, [&](auto add) {
      for_queries_of_group([&](const Head& head, int query, Capped<double> capped) {
        const double weight = probability(scratch.rows[head.row_index(query)].softmax, capped.score);
        add(weight * head.dropout(query, key), head.at_query(tensors.grad_out, query));
      });
    });
  }
};

struct WriteBiasGradient : Backward {
  int64_t count() const {
    const ScoreTensor& grad = tensors.grad_bias;
    if (grad.data == nullptr) return 0;
    return entries_along(params.batch, grad.batch_stride) * entries_along(params.queries.heads, grad.head_stride) *
           entries_along(params.queries.rows, grad.query_stride) * entries_along(params.keys.rows, grad.key_stride);
  }

  CLEARHEAD_HOST_DEVICE void operator()(int64_t index) const {
    const ScoreTensor& grad = tensors.grad_bias;
    const Range keys = take_dimension(index, params.keys.rows, grad.key_stride);
    const Range queries = take_dimension(index, params.queries.rows, grad.query_stride);
    const Range heads = take_dimension(index, params.queries.heads, grad.head_stride);
    const Range sequences = take_dimension(index, params.batch, grad.batch_stride);
    double sum = unused_value();
    for (int sequence = sequences.begin; *scratch.lengths_valid && sequence < sequences.end; ++sequence) {
      for (int head = heads.begin; head < heads.end; ++head) sum += sum_over({params, sequence, head}, queries, keys);
    }
    store_float(grad.data, grad.dtype, grad.offset(sequences.begin, heads.begin, queries.begin, keys.begin), sum);
  }

  CLEARHEAD_HOST_DEVICE double sum_over(const Head& head, Range queries, Range keys) const {
    double sum = 0;
    for (int query = queries.begin; query < queries.end; ++query) {
      for (int key = keys.begin; key < keys.end; ++key) {
        const double score = head.visibility().sees(query, key) ? head.score(query, key).score : kHidden;
        if (score != kHidden) sum += grad_score(head, query, key, score);
      }
    }
    return sum;
  }
};

struct WriteSinkGradient : Backward {
  int64_t count() const { return tensors.grad_sinks.data != nullptr ? params.queries.heads : 0; }

  CLEARHEAD_HOST_DEVICE void operator()(int64_t index) const {
    const int head = static_cast<int>(index);
    double sum = unused_value();
    for_rows_of_head(params, head, [&](int64_t row) { sum += scratch.rows[row].grad_sink; });
    store_float(tensors.grad_sinks.data, tensors.grad_sinks.dtype, tensors.grad_sinks.offset(0, head), sum);
  }
};

// Below, run(step) does all of a step's jobs before any job of the next step.

template <class Run>
void forward_pass(const Params& params, const ForwardTensors& tensors, void* workspace, Run run) {
  WorkspaceCursor cursor(workspace);
  const Forward pass{params, tensors, Scratch::for_forward(cursor)};
  run(AssumeLengthsValid{pass.scratch.lengths_valid});
  run(CheckLengths{params, pass.scratch.lengths_valid});
  run(WriteOutput{pass});
  run(WriteMaxLogit{pass});
}

template <class Run>
void backward_pass(const Params& params, const BackwardTensors& tensors, void* workspace, Run run) {
  WorkspaceCursor cursor(workspace);
  const Backward pass{params, tensors, Scratch::for_backward(cursor, params)};
  run(AssumeLengthsValid{pass.scratch.lengths_valid});
  run(CheckLengths{params, pass.scratch.lengths_valid});
  run(WriteRowTerms{pass});
  run(WriteQueryGradient{pass});
  run(WriteKeyAndValueGradients{pass});
  run(WriteBiasGradient{pass});
  run(WriteSinkGradient{pass});
}

// Defined only in builds with CUDA.
void forward_on_gpu(const Params& params, const ForwardTensors& tensors, const Launch& launch);
void backward_on_gpu(const Params& params, const BackwardTensors& tensors, const Launch& launch);

}  // namespace clearhead::detail::reference
