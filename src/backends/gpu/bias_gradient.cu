// The bias's gradient. A block owns one tile of it, and for each sequence, head and tile of queries that is summed
// into that tile it recomputes two products. Both stream through one ring in slices of their depth, so a single
// kernel serves every head size.
#include "backends/gpu/launch.hpp"
#include "backends/gpu/mma_scores.cuh"
#include "backends/gpu/mma_softmax.cuh"
#include "backends/gpu/row_sums.hpp"
#include "backends/gpu/side_results.hpp"
#include "backends/gpu/unused_rows.cuh"

namespace clearhead::detail::gpu {
namespace {

using namespace mma;

constexpr int kSide = 128;  // queries and keys in a tile
constexpr int kWarpRows = 32;
constexpr int kWarpColumns = 64;
constexpr int kRowWarps = kSide / kWarpRows;
constexpr int kThreads = kWarpSize * kRowWarps * (kSide / kWarpColumns);
constexpr int kSliceBytes = 64;
constexpr int kStages = 4;

using Scores = WarpTile<kWarpRows, kWarpColumns>;

/// A dimension of the scores, which the gradient either keeps or sums over.
struct Dimension {
  int size;
  bool summed;

  __host__ __device__ int kept() const { return summed ? 1 : size; }
  __device__ Range range(int index) const { return summed ? Range{0, size} : Range{index, index + 1}; }
};

struct Arguments {
  Params params;
  BackwardTensors tensors;
  ScoreConstants constants;
  const float* delta;
  Dimension sequences;
  Dimension heads;
  Dimension query_tiles;
  int key_tiles;
  bool staged;  // the bias's tile and its gradient pass through shared memory
  int64_t first_tile = 0;
};

/// One term of a tile's sum.
struct Step {
  int sequence;
  int head;
  int query_tile;
};

struct Shared {
  std::byte ring[kStages][2][kSide * kSliceBytes];
  union {
    std::byte bias[kSide * kSide * 2];
    float column_sums[kRowWarps][kSide];
  };
  SavedRow rows[kSide];
  uint32_t key_words[kSide];
  Step first;  // the tile's place, in the dimensions that are kept
  int first_key;
};

template <class T>
class BiasBlock {
  static constexpr int kSliceDepth = kSliceBytes / sizeof(T);
  using Slice = SharedTile<T, kSide, kSliceDepth>;
  template <class Half>
  using BiasTile = SharedTile<Half, kSide, kSide>;

 public:
  __device__ BiasBlock(const Arguments& arguments, Shared& shared)
      : arguments_(arguments),
        params_(arguments.params),
        shared_(shared),
        row_(warp_index() % kRowWarps * kWarpRows),
        column_(warp_index() / kRowWarps * kWarpColumns) {}

  __device__ __forceinline__ void run(bool valid) {
    Scores total{};
    if (valid) {
      sum_steps(total);
    } else {
      total.for_each([](float& value, int, int) { value = NAN; });
    }
    await_copies();
    if (arguments_.query_tiles.summed) {
      write_column_sums(total);
    } else if (!arguments_.staged) {
      write_elements(total);
    } else if (params_.bias.dtype == DType::bfloat16) {
      write_staged<Bfloat16>(total);
    } else {
      write_staged<Float16>(total);
    }
  }

 private:
  __device__ __forceinline__ bool is_step(Step step) const {
    return step.sequence < arguments_.sequences.range(shared_.first.sequence).end;
  }

  __device__ __forceinline__ Step following(Step step) const {
    const Range query_tiles = arguments_.query_tiles.range(shared_.first.query_tile);
    const Range heads = arguments_.heads.range(shared_.first.head);
    if (step.query_tile + 1 < query_tiles.end) return {step.sequence, step.head, step.query_tile + 1};
    if (step.head + 1 < heads.end) return {step.sequence, step.head + 1, query_tiles.begin};
    return {step.sequence + 1, heads.begin, query_tiles.begin};
  }

  /// The first step from this one on in which some query sees some key.
  __device__ __forceinline__ Step visible_from(Step step) const {
    for (; is_step(step); step = following(step)) {
      const Sequence sequence = sequence_of(params_, step.sequence);
      const Range queries{step.query_tile * kSide, (step.query_tile + 1) * kSide};
      if (queries.begin < sequence.queries.length &&
          Visibility(params_.band, sequence).keys_of_any(queries).tiles(kSide).contains(shared_.first_key / kSide)) {
        break;
      }
    }
    return step;
  }

  __device__ __forceinline__ Slice slice(unsigned count, int factor) const {
    return {shared_address(shared_.ring[count % kStages][factor])};
  }

  /// Points the loads at the start of a product: that of queries and keys, or of output gradients and values.
  __device__ __forceinline__ void aim_loads() {
    if (!is_step(loading_)) return;
    const Sequence sequence = sequence_of(params_, loading_.sequence);
    const int first_query = loading_.query_tile * kSide;
    const int dim = loading_values_ ? params_.value_dim : params_.key_dim;
    left_ = GlobalRows<T>(loading_values_ ? arguments_.tensors.grad_out : params_.q, loading_.sequence, loading_.head,
                          first_query, sequence.queries.length - first_query, dim);
    right_ = GlobalRows<T>(loading_values_ ? params_.v : params_.k, loading_.sequence, loading_.head / params_.group(),
                           shared_.first_key, sequence.keys.length - shared_.first_key, dim);
  }

  __device__ __forceinline__ void fetch_slice(unsigned count) {
    if (left_.columns > 0) {
      slice(count, 0).template load_async<kThreads>(left_);
      slice(count, 1).template load_async<kThreads>(right_);
      left_.first += kSliceDepth;
      right_.first += kSliceDepth;
      right_.columns = left_.columns -= kSliceDepth;
      if (left_.columns <= 0) {
        if (loading_values_) loading_ = visible_from(following(loading_));
        loading_values_ = !loading_values_;
        aim_loads();
      }
    }
    commit_copies();
  }

  __device__ __forceinline__ Scores next_product(int depth) {
    Scores product{};
#pragma unroll 1
    for (int done = 0; done < depth; done += kSliceDepth, ++slices_used_) {
      await_copies<kStages - 2>();
      fetch_slice(slices_used_ + kStages - 1);
      multiply<T, kSliceDepth>(product, rows_of<Factor::left>(slice(slices_used_, 0), row_),
                               rows_of<Factor::right>(slice(slices_used_, 1), column_));
    }
    return product;
  }

  __device__ __forceinline__ void sum_steps(Scores& total) {
    Step step = loading_ = visible_from(shared_.first);
    if (!is_step(step)) return;
    if (arguments_.staged) {
      BiasTile<Float16>{shared_address(shared_.bias)}.load_async<kThreads>(own_rows<Float16>(params_.bias));
    }
    aim_loads();
#pragma unroll 1
    for (int count = 0; count < kStages - 1; ++count) fetch_slice(count);

    const ScoreConstants& constants = arguments_.constants;
    const SavedRow* rows = shared_.rows + row_;
    for (; is_step(step); step = visible_from(following(step))) {
      const SavedRow saved = saved_row(step);
      Scores probabilities = next_product(params_.key_dim);
      publish(saved, step);
      finish_scores(probabilities, step);
      rebuild_probabilities<true>(probabilities, rows, 1);

      Scores gradients = next_product(params_.value_dim);
      if (params_.dropout.seed != nullptr) {
        for_each_dropout_decision(
            gradients, constants.dropout, [&](int i) { return rows[Scores::row(i)].dropout_word; },
            shared_.key_words + column_,
            [&](float& value, bool kept) { value = kept ? value * constants.keep_scale : 0; });
      }
      total.for_each([&](float& value, int i, int j) {
        value += probabilities(i, j) * (gradients(i, j) - rows[Scores::row(i)].delta);
      });
    }
  }

  /// The first threads read one row each; a row past the end is all zeros.
  __device__ __forceinline__ SavedRow saved_row(Step step) const {
    const int query = step.query_tile * kSide + thread_index();
    if (thread_index() >= kSide || query >= extent_of(params_.queries, step.sequence).length) return {};
    const int64_t index = params_.row_index(step.sequence, step.head, query);
    return {static_cast<const RowStatistics<float>*>(arguments_.tensors.statistics)[index], arguments_.delta[index], 0};
  }

  __device__ __forceinline__ void publish(SavedRow saved, Step step) const {
    if (thread_index() < kSide) {
      if (params_.dropout.seed != nullptr) {
        const Placement placement = sequence_of(params_, step.sequence).placement;
        const DropoutStream stream(params_.dropout, step.sequence, step.head);
        saved.dropout_word = stream.query_word(placement.query_position + step.query_tile * kSide + thread_index());
        shared_.key_words[thread_index()] =
            stream.key_word(placement.key_position + shared_.first_key + thread_index());
      }
      shared_.rows[thread_index()] = saved;
    }
    __syncthreads();
  }

  __device__ __forceinline__ void finish_scores(Scores& scores, Step step) const {
    const Sequence sequence = sequence_of(params_, step.sequence);
    const Range queries{step.query_tile * kSide, (step.query_tile + 1) * kSide};
    const Range keys{shared_.first_key, shared_.first_key + kSide};
    const auto place = place_in_head(step.sequence, sequence, step.head, queries.begin + row_, keys.begin + column_);

    scale_and_cap(scores, arguments_.constants.scale, arguments_.constants.softcap, IgnoreSlope{});
    if (!arguments_.staged) {
      add_bias(scores, params_.bias, place);
    } else if (params_.bias.dtype == DType::bfloat16) {
      add_staged_bias<Bfloat16>(scores);
    } else {
      add_staged_bias<Float16>(scores);
    }
    if (params_.alibi_slopes.data != nullptr) add_alibi(scores, params_.alibi_slopes, place);
    if (params_.mask.data != nullptr) hide_by_mask(scores, params_.mask, place);
    const Visibility visibility(params_.band, sequence);
    if (!visibility.keys_of_all(queries).covers(keys)) hide_by_position(scores, visibility, place);
  }

  /// A left operand's words hold the same elements as a lane of a WarpTile.
  template <class Half>
  __device__ __forceinline__ void add_staged_bias(Scores& scores) const {
    const uint32_t first_column = shared_address(shared_.bias) + column_ * sizeof(Half);
    const auto bias = rows_of<Factor::left>(BiasTile<Half>{first_column}, row_);
#pragma unroll
    for (int j = 0; j < Scores::kLaneColumns; j += 4) {
#pragma unroll
      for (int i = 0; i < Scores::kLaneRows; i += 2) {
        uint32_t words[4];
        bias.load(words, i / 2, j / 4);
#pragma unroll
        for (int word = 0; word < 4; ++word) {
          const float2 pair = unpack<Half>(words[word]);
          scores(i + word % 2, j + word / 2 * 2) += pair.x;
          scores(i + word % 2, j + word / 2 * 2 + 1) += pair.y;
        }
      }
    }
  }

  /// The offset of the block's tile in the bias or its gradient.
  __device__ __forceinline__ int64_t own_offset(const ScoreTensor& tensor) const {
    const Step first = shared_.first;
    return tensor.offset(first.sequence, first.head, first.query_tile * kSide, shared_.first_key);
  }

  __device__ __forceinline__ int own_queries() const {
    return params_.queries.rows - shared_.first.query_tile * kSide;
  }
  __device__ __forceinline__ int own_keys() const {
    return params_.keys.rows - shared_.first_key;
  }

  template <class Half>
  __device__ __forceinline__ GlobalRows<Half> own_rows(const ScoreTensor& tensor) const {
    return {static_cast<Half*>(tensor.data) + own_offset(tensor), tensor.query_stride, own_queries(), own_keys()};
  }

  template <class Half>
  __device__ __forceinline__ void write_staged(const Scores& total) const {
    const BiasTile<Half> tile{shared_address(shared_.bias)};
    tile.store(total, row_, column_);
    __syncthreads();
    tile.template write_to<kThreads>(own_rows<Half>(arguments_.tensors.grad_bias));
  }

  /// Any type and any strides. The floats pass through the ring, so that a warp writes along a row.
  __device__ __forceinline__ void write_elements(const Scores& total) const {
    const SharedTile<float, kSide, kSide> tile{shared_address(shared_.ring)};
    static_assert(tile.kBytes <= sizeof(shared_.ring));
    tile.store(total, row_, column_);
    __syncthreads();
    const ScoreTensor& gradient = arguments_.tensors.grad_bias;
    const int key = thread_index() % kSide;
    if (key >= own_keys()) return;
    const int64_t first = own_offset(gradient) + key * gradient.key_stride;
    for (int query = thread_index() / kSide; query < lesser(own_queries(), kSide); query += kThreads / kSide) {
      store_float(gradient.data, gradient.dtype, first + query * gradient.query_stride,
                  shared_value<float>(tile.at(query, key)));
    }
  }

  __device__ __forceinline__ void write_column_sums(const Scores& total) const {
#pragma unroll
    for (int j = 0; j < Scores::kLaneColumns; ++j) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < Scores::kLaneRows; ++i) sum += total(i, j);
      for (int distance = 4; distance < kWarpSize; distance *= 2) sum += __shfl_xor_sync(kWholeWarp, sum, distance);
      if (Scores::first_row() == 0) shared_.column_sums[row_ / kWarpRows][column_ + Scores::column(j)] = sum;
    }
    __syncthreads();
    const int key = thread_index();
    if (key >= lesser(own_keys(), kSide)) return;
    float sum = 0;
    for (const auto& part : shared_.column_sums) sum += part[key];
    const ScoreTensor& gradient = arguments_.tensors.grad_bias;
    store_float(gradient.data, gradient.dtype, own_offset(gradient) + key * gradient.key_stride, sum);
  }

  const Arguments& arguments_;
  const Params& params_;
  Shared& shared_;
  const int row_;
  const int column_;
  unsigned slices_used_ = 0;

  // The loads run ahead of the products, into later steps too.
  Step loading_{};
  bool loading_values_ = false;
  GlobalRows<T> left_{nullptr, 0, 0, 0};
  GlobalRows<T> right_{nullptr, 0, 0, 0};
};

template <class T>
__global__ void __launch_bounds__(kThreads) bias_gradient_kernel(const __grid_constant__ Arguments arguments) {
  Shared& shared = dynamic_shared<Shared>();
  if (threadIdx.x == 0) {
    int64_t rest = arguments.first_tile + blockIdx.x;
    const auto take = [&rest](int count) {
      const auto index = static_cast<int>(rest % count);
      rest /= count;
      return index;
    };
    shared.first_key = take(arguments.key_tiles) * kSide;
    shared.first.query_tile = take(arguments.query_tiles.kept());
    shared.first.head = take(arguments.heads.kept());
    shared.first.sequence = static_cast<int>(rest);
  }
  const bool valid = block_checks_lengths(arguments.params);  // also a barrier
  BiasBlock<T>(arguments, shared).run(valid);
}

bool has_aligned_rows(const ScoreTensor& tensor) {
  return size_of(tensor.dtype) == 2 && tensor.key_stride == 1 &&
         reinterpret_cast<std::uintptr_t>(tensor.data) % kChunkBytes == 0 &&
         (tensor.batch_stride | tensor.head_stride | tensor.query_stride) % kPerChunk<Float16> == 0;
}

/// Whether a block's tile of the bias is the same in all its steps, and can move in whole chunks.
bool can_stage(const Params& params, const ScoreTensor& gradient) {
  const ScoreTensor& bias = params.bias;
  return has_aligned_rows(bias) && has_aligned_rows(gradient) && params.keys.rows % kPerChunk<Float16> == 0 &&
         gradient.query_stride != 0 && (gradient.batch_stride != 0 || bias.batch_stride == 0) &&
         (gradient.head_stride != 0 || bias.head_stride == 0);
}

const void* kernel_for(DType dtype) {
  if (dtype == DType::bfloat16) return reinterpret_cast<const void*>(&bias_gradient_kernel<Bfloat16>);
  if (dtype == DType::float16) return reinterpret_cast<const void*>(&bias_gradient_kernel<Float16>);
  return reinterpret_cast<const void*>(&bias_gradient_kernel<float>);
}

}  // namespace

void write_bias_gradient(const Params& params, const BackwardTensors& tensors, const float* delta,
                         const Launch& launch) {
  const ScoreTensor& gradient = tensors.grad_bias;
  if (gradient.data == nullptr) return;
  if (gradient.key_stride == 0) return write_row_bias_gradient(params, tensors, delta, launch);

  Arguments arguments{params,
                      tensors,
                      ScoreConstants(params),
                      delta,
                      {params.batch, gradient.batch_stride == 0},
                      {params.queries.heads, gradient.head_stride == 0},
                      {ceil_div(params.queries.rows, kSide), gradient.query_stride == 0},
                      ceil_div(params.keys.rows, kSide),
                      can_stage(params, gradient)};
  const int64_t tiles =
      int64_t{arguments.sequences.kept()} * arguments.heads.kept() * arguments.query_tiles.kept() * arguments.key_tiles;
  constexpr int64_t kMostBlocks = int64_t{1} << 30;
  for (; arguments.first_tile < tiles; arguments.first_tile += kMostBlocks) {
    launch_kernel(kernel_for(params.dtype),
                  {lesser(tiles - arguments.first_tile, kMostBlocks), kThreads, sizeof(Shared)}, arguments, launch,
                  "computing the bias's gradient");
  }
}

}  // namespace clearhead::detail::gpu
