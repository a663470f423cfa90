// The bias's gradient. A block owns one tile of it, and for each sequence, head and tile of queries that is summed
// into that tile it recomputes two products. Both stream through one ring in slices of their depth, so a single
// kernel serves every head size.
#include "backends/gpu/launch.hpp"
#include "backends/gpu/row_sums.hpp"
#include "backends/gpu/side_results.hpp"
#include "backends/gpu/unused_rows.cuh"
#include "backends/mma/scores.cuh"
#include "backends/mma/softmax.cuh"

namespace clearhead::detail::gpu {
namespace {

using namespace mma;

constexpr int kSide = 128;  // queries and keys in a tile
constexpr int kWarpRows = 32;
constexpr int kWarpColumns = 64;
constexpr int kRowWarps = kSide / kWarpRows;
constexpr int kThreads = kWarpSize * kRowWarps * (kSide / kWarpColumns);
constexpr int kSliceBytes = 128;
constexpr int kStageBytes = 2 * kSide * kSliceBytes;
constexpr int kFewStages = 2;  // for consumer cards
constexpr int kManyStages = 4;
constexpr int kListedTerms = 8;

using Scores = WarpTile<kWarpRows, kWarpColumns>;

/// Counts of sequences, heads and tiles of queries; or one of each.
struct Triple {
  int sequence;
  int head;
  int query_tile;

  __host__ __device__ int64_t volume() const { return int64_t{sequence} * head * query_tile; }

  __device__ Triple at(int64_t index) const {
    const auto unit = static_cast<int>(index / query_tile);
    return {unit / head, unit % head, static_cast<int>(index - int64_t{unit} * query_tile)};
  }
};

struct Arguments {
  Params params;
  BackwardTensors tensors;
  ScoreConstants constants;
  const float* delta;
  Triple kept;  // each dimension has its size in one of these two, and 1 in the other
  Triple summed;
  int key_tiles;
  int stages;
  bool staged;                // the bias's tile and its gradient pass through shared memory
  int depths[2];              // of the two products
  int64_t row_strides[2][2];  // of Term::factors
  int64_t first_tile = 0;
};

/// One term of a tile's sum.
struct Term {
  void* factors[2][2];  // queries and keys; output gradients and values
  int queries;          // from the tile's first to the end of the sequence
  int keys;
  Triple place;
  bool whole;  // positions hide none of its scores
};

/// The ring follows this, as its size depends on the GPU.
struct alignas(128) Shared {
  union {
    std::byte bias[kSide * kSide * 2];
    float column_sums[kRowWarps][kSide];
  };
  SavedRow rows[kSide];
  uint32_t key_words[kSide];
  Term terms[kListedTerms];
  int term_count;
  Triple first;  // the tile's place
  int first_key;
};

constexpr int shared_bytes(int stages) {
  return stages * kStageBytes + static_cast<int>(sizeof(Shared));
}

static_assert(shared_bytes(kFewStages) <= 99 * 1024);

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
    Scores total;
    total.for_each([valid](float& value, int, int) { value = valid ? 0.0F : NAN; });
    bool bias_due = arguments_.staged;
    for (int64_t first = 0; valid && first < arguments_.summed.volume(); first += kListedTerms) {
      list_terms(first);
      if (shared_.term_count == 0) continue;
      if (bias_due)
        BiasTile<Float16>{shared_address(shared_.bias)}.load_async<kThreads>(own_rows<Float16>(params_.bias));
      bias_due = false;
      add_listed_terms(total);
    }
    await_copies();
    if (arguments_.tensors.grad_bias.query_stride == 0) {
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
  /// Of the next few terms, lists those in which some query sees some key. Each lane of one warp looks at one.
  __device__ __forceinline__ void list_terms(int64_t first) const {
    await_copies();
    if (thread_index() < kWarpSize) {
      const int lane = thread_index();
      Term term{};
      const bool visible =
          lane < kListedTerms && first + lane < arguments_.summed.volume() && describe(first + lane, term);
      const unsigned lanes = __ballot_sync(kWholeWarp, visible);
      if (visible) shared_.terms[__popc(lanes & ((1U << lane) - 1))] = term;
      if (lane == 0) shared_.term_count = __popc(lanes);
    }
    __syncthreads();
  }

  __device__ __forceinline__ bool describe(int64_t index, Term& term) const {
    const Triple step = arguments_.summed.at(index);
    const Triple first = shared_.first;
    const Triple place{first.sequence + step.sequence, first.head + step.head, first.query_tile + step.query_tile};
    const Sequence sequence = sequence_of(params_, place.sequence);
    const Visibility visibility(params_.band, sequence);
    const Range queries{place.query_tile * kSide, (place.query_tile + 1) * kSide};
    const Range keys{shared_.first_key, shared_.first_key + kSide};
    if (queries.begin >= sequence.queries.length) return false;

    const auto of_queries = [&](const Rows& rows) { return rows.at<T>(place.sequence, place.head, queries.begin); };
    const int key_head = place.head / params_.group();
    const auto of_keys = [&](const Rows& rows) { return rows.at<T>(place.sequence, key_head, keys.begin); };
    term = Term{
        {{of_queries(params_.q), of_keys(params_.k)}, {of_queries(arguments_.tensors.grad_out), of_keys(params_.v)}},
        sequence.queries.length - queries.begin,
        sequence.keys.length - keys.begin,
        place,
        visibility.keys_of_all(queries).covers(keys)};
    return visibility.keys_of_any(queries).tiles(kSide).contains(keys.begin / kSide);
  }

  __device__ __forceinline__ uint32_t ring() const { return shared_address(&shared_ + 1); }

  __device__ __forceinline__ Slice slice(int count, int factor) const {
    return {ring() + (count & (arguments_.stages - 1)) * kStageBytes + factor * Slice::kBytes};
  }

  /// The loads run ahead of the products, into later terms too. Past the last term they write zeros, since without a
  /// branch their address arithmetic hides among the matrix instructions.
  __device__ __forceinline__ void fetch_slice(int count) {
    const Term& term = shared_.terms[lesser<int>(loading_product_ / 2, shared_.term_count - 1)];
    const int second = loading_product_ % 2;
    const int columns = arguments_.depths[second] - loading_column_;
    const int present = loading_product_ < 2U * shared_.term_count ? columns : 0;
#pragma unroll
    for (int factor = 0; factor < 2; ++factor) {
      slice(count, factor)
          .template load_async<kThreads>(GlobalRows<T>(static_cast<T*>(term.factors[second][factor]) + loading_column_,
                                                       arguments_.row_strides[second][factor],
                                                       factor == 0 ? term.queries : term.keys, present));
    }
    commit_copies();
    loading_column_ = columns > kSliceDepth ? loading_column_ + kSliceDepth : 0;
    loading_product_ += columns > kSliceDepth ? 0 : 1;
  }

  /// meanwhile() overlaps with the slice's matrix instructions.
  template <class Meanwhile>
  __device__ __forceinline__ void add_slice(Scores& product, Meanwhile meanwhile) {
    if (arguments_.stages == kManyStages) {
      await_copies<kManyStages - 2>();
    } else {
      await_copies<kFewStages - 2>();
    }
    multiply<T, kSliceDepth>(product, rows_of<Factor::left>(slice(slices_used_, 0), row_),
                             rows_of<Factor::right>(slice(slices_used_, 1), column_));
    meanwhile();
    fetch_slice(slices_used_++ + arguments_.stages - 1);
  }

  template <class Meanwhile>
  __device__ __forceinline__ Scores next_product(int depth, Meanwhile meanwhile) {
    Scores product{};
    add_slice(product, meanwhile);
#pragma unroll 1
    for (int done = kSliceDepth; done < depth; done += kSliceDepth) add_slice(product, [] {});
    return product;
  }

  __device__ __forceinline__ void add_listed_terms(Scores& total) {
    slices_used_ = 0;
    loading_product_ = 0;
    loading_column_ = 0;
#pragma unroll 1
    for (int count = 0; count < arguments_.stages - 1; ++count) fetch_slice(count);

    const ScoreConstants& constants = arguments_.constants;
    const SavedRow* rows = shared_.rows + row_;
    for (int index = 0; index < shared_.term_count; ++index) {
      const Term& term = shared_.terms[index];
      const SavedRow saved = saved_row(term);
      Scores probabilities = next_product(params_.key_dim, [] {});
      publish(saved, term.place);
      finish_scores(probabilities, term);
      Scores gradients = next_product(params_.value_dim, [&] { rebuild_probabilities<true>(probabilities, rows, 1); });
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
  __device__ __forceinline__ SavedRow saved_row(const Term& term) const {
    if (thread_index() >= lesser(term.queries, kSide)) return {};
    const Triple place = term.place;
    const int64_t index = params_.row_index(place.sequence, place.head, place.query_tile * kSide + thread_index());
    return {static_cast<const RowStatistics<float>*>(arguments_.tensors.statistics)[index], arguments_.delta[index], 0};
  }

  /// The next slice's barrier makes this visible.
  __device__ __forceinline__ void publish(SavedRow saved, const Triple& place) const {
    if (thread_index() < kSide) {
      if (params_.dropout.seed != nullptr) {
        const Placement placement = sequence_of(params_, place.sequence).placement;
        const DropoutStream stream(params_.dropout, place.sequence, place.head);
        saved.dropout_word = stream.query_word(placement.query_position + place.query_tile * kSide + thread_index());
        shared_.key_words[thread_index()] =
            stream.key_word(placement.key_position + shared_.first_key + thread_index());
      }
      shared_.rows[thread_index()] = saved;
    }
  }

  __device__ __forceinline__ void finish_scores(Scores& scores, const Term& term) const {
    scale_and_cap(scores, arguments_.constants, IgnoreSlope{});
    if (arguments_.staged && params_.bias.dtype == DType::bfloat16) {
      add_staged_bias<Bfloat16>(scores);
    } else if (arguments_.staged) {
      add_staged_bias<Float16>(scores);
    }
    const bool alibi = params_.alibi_slopes.data != nullptr;
    const bool masked = params_.masked();
    if (arguments_.staged && term.whole && !alibi && !masked) return;

    const Sequence sequence = sequence_of(params_, term.place.sequence);
    const auto place = place_in_head(term.place.sequence, sequence, term.place.head,
                                     term.place.query_tile * kSide + row_, shared_.first_key + column_);
    if (!arguments_.staged) add_bias(scores, params_.bias, place);
    if (alibi) add_alibi(scores, params_, place);
    if (masked) {
      hide_masked(scores, params_, term.place.sequence, sequence, term.place.head, term.place.query_tile * kSide + row_,
                  place.first_key);
    }
    if (!term.whole) hide_by_position(scores, Visibility(params_.band, sequence), place);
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
          const float2 pair = unpack_pair<Half>(words[word]);
          scores(i + word % 2, j + word / 2 * 2) += pair.x;
          scores(i + word % 2, j + word / 2 * 2 + 1) += pair.y;
        }
      }
    }
  }

  /// The offset of the block's tile in the bias or its gradient.
  __device__ __forceinline__ int64_t own_offset(const ScoreTensor& tensor) const {
    const Triple first = shared_.first;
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
    const SharedTile<float, kSide, kSide> tile{ring()};
    static_assert(tile.kBytes <= kFewStages * kStageBytes);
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
      sum = sum_over_column(sum);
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
  int slices_used_ = 0;
  unsigned loading_product_ = 0;  // two for each term
  int loading_column_ = 0;
};

template <class T>
__global__ void __launch_bounds__(kThreads) bias_gradient_kernel(const __grid_constant__ Arguments arguments) {
  Shared& shared = dynamic_shared<Shared>();
  if (threadIdx.x == 0) {
    const int64_t tile = arguments.first_tile + blockIdx.x;
    shared.first = arguments.kept.at(tile / arguments.key_tiles);
    shared.first_key = static_cast<int>(tile % arguments.key_tiles) * kSide;
  }
  // A bias rules packing out. Saying so spares the check its shared memory, of which a consumer card has none left.
  __builtin_assume(!arguments.params.packed);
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

  const auto sizes = [&](bool summed) {
    const auto size = [summed](int64_t stride, int count) { return (stride == 0) == summed ? count : 1; };
    return Triple{size(gradient.batch_stride, params.batch), size(gradient.head_stride, params.queries.heads),
                  size(gradient.query_stride, ceil_div(params.queries.rows, kSide))};
  };
  const int stages = launch.machine.shared_memory_bytes >= shared_bytes(kManyStages) ? kManyStages : kFewStages;
  Arguments arguments{params,
                      tensors,
                      ScoreConstants(params),
                      delta,
                      sizes(false),
                      sizes(true),
                      ceil_div(params.keys.rows, kSide),
                      stages,
                      can_stage(params, gradient),
                      {params.key_dim, params.value_dim},
                      {{params.q.row_stride, params.k.row_stride}, {tensors.grad_out.row_stride, params.v.row_stride}}};
  const int64_t tiles = arguments.kept.volume() * arguments.key_tiles;
  constexpr int64_t kMostBlocks = int64_t{1} << 30;
  for (; arguments.first_tile < tiles; arguments.first_tile += kMostBlocks) {
    launch_kernel(kernel_for(params.dtype),
                  {lesser(tiles - arguments.first_tile, kMostBlocks), kThreads, shared_bytes(stages)}, arguments,
                  launch, "computing the bias's gradient");
  }
}

}  // namespace clearhead::detail::gpu
