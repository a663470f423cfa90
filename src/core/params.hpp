// A validated problem in the one form that every backend reads. Plain data, so it can be a kernel argument.
// Strides count elements. A stride is 0 wherever a dimension is broadcast or absent.
#pragma once

#include "core/portable.hpp"

namespace clearhead::detail {

/// The most rows that q or k may have. It keeps all position arithmetic inside 32 bits.
inline constexpr int kMaxRows = 1 << 29;

/// A window side with no limit.
inline constexpr int kUnbounded = 1 << 30;

/// q, k, v, the output or a gradient of one of them, in any layout. Packed tensors have batch_stride 0.
struct Rows {
  void* data = nullptr;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 1;

  CLEARHEAD_HOST_DEVICE int64_t offset(int sequence, int head, int row) const {
    return sequence * batch_stride + head * head_stride + row * row_stride;
  }

  template <class T>
  CLEARHEAD_HOST_DEVICE T* at(int sequence, int head, int row) const {
    return static_cast<T*>(data) + offset(sequence, head, row);
  }
};

/// A mask, a bias or a bias's gradient, broadcast to [batch, heads, queries, keys].
struct ScoreTensor {
  void* data = nullptr;
  DType dtype = DType::float32;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t query_stride = 0;
  int64_t key_stride = 0;

  CLEARHEAD_HOST_DEVICE int64_t offset(int sequence, int head, int query, int key) const {
    return sequence * batch_stride + head * head_stride + query * query_stride + key * key_stride;
  }
};

/// Sinks or ALiBi slopes in any float type, broadcast to [batch, heads].
struct HeadValues {
  void* data = nullptr;
  DType dtype = DType::float32;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;

  CLEARHEAD_HOST_DEVICE int64_t offset(int sequence, int head) const {
    return sequence * batch_stride + head * head_stride;
  }
};

/// Offsets or lengths, int32 or int64, on the same device as q.
struct Integers {
  const void* data = nullptr;
  int64_t stride = 1;
  bool wide = false;

  CLEARHEAD_HOST_DEVICE int64_t operator[](int64_t index) const {
    return wide ? static_cast<const int64_t*>(data)[index * stride]
                : static_cast<const std::int32_t*>(data)[index * stride];
  }
};

/// The query side or the key side of a problem.
struct Side {
  int rows = 0;  // of one sequence; when packed, of all together
  int heads = 0;
  Integers starts;   // [batch + 1], set exactly when packed
  Integers lengths;  // [batch], optional
};

/// Where a piece of a sequence lies in the whole, when the sequence is split among devices.
struct Placement {
  int query_position = 0;
  int key_position = 0;
  int diagonal = 0;  // the query at position p lines up with the key at position p + diagonal
};

/// The restrictions that follow from positions alone. Causality is right == 0.
struct Band {
  int left = kUnbounded;
  int right = kUnbounded;
  int chunk = 0;  // 0 for none; at most kUnbounded
};

/// A Mask: one list for each key, or for each block of queries, of each sequence and head. masks/view.hpp reads it.
struct MaskLists {
  static constexpr int kNoBlock = 0x7FFFFFFF;
  static constexpr int kWhole = -1;
  static constexpr int kPatternSize = 128;

  const int* ranges = nullptr;         // [lists, entries, 2]: the queries that see a key
  const int* blocks = nullptr;         // [lists, entries]: distinct blocks of keys in rising order, then kNoBlock
  const int* cuts = nullptr;           // optional, like blocks: kWhole, or the pattern of a block of kPatternSize
  const uint64_t* patterns = nullptr;  // [pattern_count, kPatternSize, 2]: for each query, a bit for each key
  int64_t batch_stride = 0;            // in lists
  int64_t head_stride = 0;
  int sharing_heads = 1;  // consecutive query heads that have the same lists
  int entries = 0;
  int block_queries = 1;
  int block_keys = 1;
  int pattern_count = 0;

  CLEARHEAD_HOST_DEVICE bool given() const { return ranges != nullptr || blocks != nullptr; }
};

/// A paged cache. The batch_stride of k and v then leads from page to page, and keys.rows is size * most.
struct Pages {
  Integers table;  // [batch, most], whose stride is that between entries; null without paging
  int64_t batch_stride = 0;
  int most = 0;
  int size = 0;
  int count = 0;  // in the cache
};

struct DropoutParams {
  double rate = 0;
  const int64_t* seed = nullptr;  // on q's device; set exactly when rate > 0
  int head_offset = 0;
  int sequence_offset = 0;
};

struct Params {
  DType dtype = DType::bfloat16;
  bool packed = false;
  int batch = 0;  // the number of sequences
  Side queries;
  Side keys;
  int key_dim = 0;
  int value_dim = 0;
  Rows q;
  Rows k;
  Rows v;
  Pages pages;

  Align align = Align::bottom_right;
  const Placement* placements = nullptr;  // [batch] on q's device; null when every sequence is whole
  Band band;
  ScoreTensor mask;  // booleans; never beside mask_lists
  MaskLists mask_lists;

  double scale = 1;
  double softcap = 0;  // 0 for none
  ScoreTensor bias;
  HeadValues alibi_slopes;
  float steepest_slope = 0x1p95F;  // times any distance, it is far from float's limit
  HeadValues sinks;

  DropoutParams dropout;
  bool deterministic = false;
  bool training = true;     // a backward may follow the forward
  int max_seqlen_hint = 0;  // 0 for none; it may be wrong, so no result may depend on it

  /// Query heads for each key head.
  CLEARHEAD_HOST_DEVICE int group() const { return queries.heads / keys.heads; }

  CLEARHEAD_HOST_DEVICE bool masked() const { return mask.data != nullptr || mask_lists.given(); }
  CLEARHEAD_HOST_DEVICE bool paged() const { return pages.table.data != nullptr; }

  /// Whether any lengths have to be read from memory, and so may be invalid or leave rows unused.
  CLEARHEAD_HOST_DEVICE bool ragged() const {
    return packed || queries.lengths.data != nullptr || keys.lengths.data != nullptr;
  }

  /// Values with one entry for each query row are contiguous [batch, heads, rows], or [heads, rows] when packed.
  CLEARHEAD_HOST_DEVICE int64_t row_index(int sequence, int head, int row) const {
    return ((packed ? 0 : int64_t{sequence} * queries.heads) + head) * queries.rows + row;
  }

  CLEARHEAD_HOST_DEVICE int64_t row_count() const { return int64_t{packed ? 1 : batch} * queries.heads * queries.rows; }
};

/// What the forward saves of a row. A probability is exp((score - max) - log_sum). The two stay apart because
/// their sum loses log_sum when max is huge. A row that sees nothing, or is unused, has max -inf and log_sum 0.
template <class Real>
struct alignas(2 * sizeof(Real)) RowStatistics {
  Real max;      // no visible score is greater; the largest of them if it is huge or max_logit is wanted
  Real log_sum;  // log of the sum of exp(score - max), with the sink
};

/// A row's remainders come in groups of this many columns. Those past the head size are 0.
inline constexpr int kRemainderGroup = 32;

/// What rounding took from the output (remainder.hpp), by row_index. Only 16-bit types in training have them.
struct Remainders {
  std::uint8_t* data = nullptr;
  int pitch = 0;

  CLEARHEAD_HOST_DEVICE std::uint8_t* row(int64_t index) const { return data + index * pitch; }

  /// On a GPU, each of the four lanes that share a row of a matrix product has its eight bytes of a group together.
  CLEARHEAD_HOST_DEVICE static int place(int column) {
#ifdef __CUDA_ARCH__
    return (column & ~30) | (column & 6) << 2 | (column & 24) >> 2;
#else
    return column;
#endif
  }
};

// Below, Real is double for float64 inputs and float otherwise. A backend writes every element of every result.

struct ForwardTensors {
  Rows out;
  void* lse = nullptr;         // Real, by row_index
  void* statistics = nullptr;  // RowStatistics<Real>, by row_index
  void* max_logit = nullptr;   // Real [heads]; optional
  Remainders remainders{};
};

struct BackwardTensors {
  Rows out;
  const void* lse = nullptr;
  const void* statistics = nullptr;
  Rows grad_out;
  const void* grad_lse = nullptr;  // Real, by row_index; optional
  Rows grad_q;
  Rows grad_k;
  Rows grad_v;
  ScoreTensor grad_bias;  // optional; the bias's dtype, summed over each dimension whose stride here is 0
  HeadValues grad_sinks;  // optional; the sinks' dtype
  Remainders remainders{};
};

}  // namespace clearhead::detail
