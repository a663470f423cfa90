// The scores of one head of one sequence, and the rows they combine, all in double. For host and device.
#pragma once

#include "core/dropout.hpp"
#include "core/pages.hpp"
#include "core/remainder.hpp"
#include "core/score.hpp"
#include "core/visibility.hpp"
#include "masks/view.hpp"

namespace clearhead::detail::reference {

inline constexpr double kHidden = -kInfinity<double>;
inline constexpr double kNan = NAN;

/// One row of q, k, v, the output or a gradient.
class Vector {
 public:
  CLEARHEAD_HOST_DEVICE Vector(const Rows& rows, DType dtype, int sequence, int head, int row)
      : data_(rows.data), first_(rows.offset(sequence, head, row)), stride_(rows.column_stride), dtype_(dtype) {}

  CLEARHEAD_HOST_DEVICE double operator[](int column) const {
    return load_float<double>(data_, dtype_, first_ + column * stride_);
  }

  /// For a row of the output: `set` also writes its remainders, and `dot` reads them.
  CLEARHEAD_HOST_DEVICE Vector with(const Remainders& remainders, int64_t row_index) const {
    Vector row = *this;
    if (remainders.data != nullptr) row.remainders_ = remainders.row(row_index);
    return row;
  }

  CLEARHEAD_HOST_DEVICE void set(int column, double value) const {
    store_float(data_, dtype_, first_ + column * stride_, value);
    if (remainders_ == nullptr) return;
    const auto exact = static_cast<float>(value);
    remainders_[Remainders::place(column)] = remainder_of(exact, rounded_to(dtype_, exact), dropped_bits(dtype_));
  }

  CLEARHEAD_HOST_DEVICE void fill(int size, double value) const {
    for (int column = 0; column < size; ++column) set(column, value);
  }

  CLEARHEAD_HOST_DEVICE double dot(const Vector& other, int size) const {
    double sum = 0;
    for (int column = 0; column < size; ++column) sum += exact(column) * other[column];
    return sum;
  }

  /// Stores the sum of weight * vector over all that `terms` passes to its argument. `terms` runs once for each
  /// block of columns, so that any head size fits on the stack.
  template <class Terms>
  CLEARHEAD_HOST_DEVICE void set_to_sum(int size, Terms terms) const {
    constexpr int kBlock = 128;
    for (int first = 0; first < size; first += kBlock) {
      const int count = lesser(size - first, int{kBlock});
      double sums[kBlock] = {};  // NOLINT(*-avoid-c-arrays): std::array is not device code
      terms([&](double weight, const Vector& vector) {
        for (int column = 0; column < count; ++column) sums[column] += weight * vector[first + column];
      });
      for (int column = 0; column < count; ++column) set(first + column, sums[column]);
    }
  }

 private:
  CLEARHEAD_HOST_DEVICE double exact(int column) const {
    const double rounded = (*this)[column];
    if (remainders_ == nullptr) return rounded;
    return unrounded(static_cast<float>(rounded), remainders_[Remainders::place(column)], dropped_bits(dtype_));
  }

  void* data_;
  int64_t first_;
  int64_t stride_;
  DType dtype_;
  std::uint8_t* remainders_ = nullptr;
};

/// Which row of which head a flat index means, in the order of Params::row_index.
struct Slot {
  int sequence = 0;
  int head = 0;
  int row = 0;       // in the tensor
  int position = 0;  // in the sequence
  bool used = false;
};

CLEARHEAD_HOST_DEVICE int64_t slot_count(const Params& params, const Side& side) {
  return int64_t{params.packed ? 1 : params.batch} * side.heads * side.rows;
}

/// Reads no lengths unless they are valid.
CLEARHEAD_HOST_DEVICE Slot slot_of(const Params& params, const Side& side, int64_t index, bool valid) {
  Slot slot;
  slot.row = static_cast<int>(index % side.rows);
  slot.head = static_cast<int>(index / side.rows % side.heads);
  slot.sequence = static_cast<int>(index / side.rows / side.heads);
  if (!valid || params.batch == 0) return slot;
  if (params.packed) {
    // Bisects for the last sequence that starts at or before the row.
    for (int end = params.batch; end - slot.sequence > 1;) {
      const int middle = slot.sequence + (end - slot.sequence) / 2;
      (side.starts[middle] <= slot.row ? slot.sequence : end) = middle;
    }
  }
  const Extent extent = extent_of(side, slot.sequence);
  slot.position = slot.row - extent.start;
  slot.used = slot.position < extent.length;
  return slot;
}

/// One query head of one sequence. Queries and keys count from the start of the sequence.
class Head {
 public:
  CLEARHEAD_HOST_DEVICE Head(const Params& params, int sequence, int head)
      : params_(&params),
        index_(sequence),
        head_(head),
        key_head_(head / params.group()),
        sequence_(sequence_of(params, sequence)),
        visibility_(params.band, sequence_),
        alibi_slope_(head_value(params.alibi_slopes, sequence, head, 0.0)),
        dropout_rule_(params.dropout.rate) {
    if (params.dropout.rate > 0) dropout_stream_ = DropoutStream(params.dropout, sequence, head);
  }

  CLEARHEAD_HOST_DEVICE const Visibility& visibility() const { return visibility_; }
  CLEARHEAD_HOST_DEVICE double sink() const { return head_value(params_->sinks, index_, head_, double{kHidden}); }

  CLEARHEAD_HOST_DEVICE int64_t row_index(int query) const {
    return params_->row_index(index_, head_, sequence_.queries.start + query);
  }

  CLEARHEAD_HOST_DEVICE Vector at_query(const Rows& rows, int query) const {
    return {rows, params_->dtype, index_, head_, sequence_.queries.start + query};
  }

  CLEARHEAD_HOST_DEVICE Vector at_key(const Rows& rows, int key) const {
    const KeyPlace place = place_of_key(*params_, index_, sequence_, key);
    return {rows, params_->dtype, place.block, key_head_, place.row};
  }

  /// 0 if either tensor is absent.
  CLEARHEAD_HOST_DEVICE double dot_of(const Rows& of_queries, int query, const Rows& of_keys, int key, int size) const {
    if (of_queries.data == nullptr || of_keys.data == nullptr) return 0;
    return at_query(of_queries, query).dot(at_key(of_keys, key), size);
  }

  CLEARHEAD_HOST_DEVICE double element_of(const ScoreTensor& tensor, int query, int key) const {
    if (tensor.data == nullptr) return 0;
    return load_float<double>(tensor.data, tensor.dtype, tensor.offset(index_, head_, query, key));
  }

  /// For a pair that is visible by position. The score is kHidden where the mask or the bias hides it.
  CLEARHEAD_HOST_DEVICE Capped<double> score(int query, int key) const {
    const ScoreTensor& mask = params_->mask;
    if (mask.data != nullptr &&
        static_cast<const std::uint8_t*>(mask.data)[mask.offset(index_, head_, query, key)] == 0) {
      return {kHidden, 0};
    }
    if (params_->mask_lists.given() && !MaskView(params_->mask_lists, index_, sequence_, head_).sees(query, key)) {
      return {kHidden, 0};
    }
    const double dot = at_query(params_->q, query).dot(at_key(params_->k, key), params_->key_dim);
    Capped<double> result{dot * params_->scale, 1};
    if (params_->softcap > 0) result = softcap_from_tanh(std::tanh(result.score / params_->softcap), params_->softcap);
    result.score += element_of(params_->bias, query, key);
    result.score += alibi(alibi_slope_, static_cast<double>(query + sequence_.shift() - key));
    return result;
  }

  /// What dropout multiplies a probability by.
  CLEARHEAD_HOST_DEVICE double dropout(int query, int key) const {
    if (params_->dropout.rate == 0) return 1;
    const bool kept = dropout_rule_.keeps(dropout_stream_.query_word(sequence_.placement.query_position + query),
                                          dropout_stream_.key_word(sequence_.placement.key_position + key));
    return kept ? dropout_rule_.keep_scale : 0;
  }

  /// Calls visit(key, score) for each key that the query sees.
  template <class Visit>
  CLEARHEAD_HOST_DEVICE void for_keys_of(int query, Visit visit) const {
    const Range keys = visibility_.keys_of(query);
    for (int key = keys.begin; key < keys.end; ++key) {
      const Capped<double> capped = score(query, key);
      if (capped.score != kHidden) visit(key, capped);
    }
  }

  /// Calls visit(query, score) for each query that sees the key.
  template <class Visit>
  CLEARHEAD_HOST_DEVICE void for_queries_of(int key, Visit visit) const {
    const Range queries = visibility_.queries_of(key);
    for (int query = queries.begin; query < queries.end; ++query) {
      const Capped<double> capped = score(query, key);
      if (capped.score != kHidden) visit(query, capped);
    }
  }

  CLEARHEAD_HOST_DEVICE FinishedRow<double> softmax(int query) const {
    double max = kHidden;
    double sum = 0;
    for_keys_of(query, [&](int /*key*/, Capped<double> capped) {
      if (capped.score > max) {
        sum *= std::exp(max - capped.score);
        max = capped.score;
      }
      sum += std::exp(capped.score - max);
    });
    return finish_row(max, sum, sink());
  }

 private:
  const Params* params_;
  int index_;
  int head_;
  int key_head_;
  Sequence sequence_;
  Visibility visibility_;
  double alibi_slope_;
  DropoutRule dropout_rule_;
  DropoutStream dropout_stream_;
};

CLEARHEAD_HOST_DEVICE double probability(const FinishedRow<double>& row, double score) {
  return std::exp(score - row.statistics.max) * row.normaliser;
}

}  // namespace clearhead::detail::reference
