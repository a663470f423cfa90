// The backward. A block keeps one tile of keys and values, and streams past it the queries of every head that reads
// them. So the gradients of keys and values stay in registers, and only the queries' gradient is summed in memory.
//
// A step first writes its probabilities and their gradient to shared memory. Then half of the warps add to the values'
// gradient and half to the keys', which gives each warp the squarest tile and so the fewest shared-memory loads.
#pragma once

#include "backends/ampere/arguments.hpp"
#include "backends/ampere/gradient_sums.cuh"
#include "backends/ampere/schedule.cuh"
#include "backends/mma/scores.cuh"
#include "backends/mma/softmax.cuh"

namespace clearhead::detail::ampere {

using namespace gpu::basics;
using namespace gpu::mma;

/// A matrix cut into up to kParts near-square pieces of at least 16 x 16, and more if a piece would exceed kLargest.
template <int kRows, int kColumns, int kParts, int kLargest = kRows* kColumns>
struct Pieces {
  static constexpr int kArea = greater(lesser(kRows * kColumns / kParts, kLargest), 16 * 16);
  static constexpr int kSquareSide = kArea >= 64 * 64 ? 64 : (kArea >= 32 * 32 ? 32 : 16);
  static constexpr int kPieceRows = greater(lesser(kSquareSide, kRows), kArea / kColumns);
  static constexpr int kPieceColumns = kArea / kPieceRows;
  static constexpr int kCount = kRows * kColumns / kArea;

  using Tile = WarpTile<kPieceRows, kPieceColumns>;

  __device__ static int row(unsigned piece) { return piece % (kRows / kPieceRows) * kPieceRows; }
  __device__ static int column(unsigned piece) { return piece / (kRows / kPieceRows) * kPieceColumns; }
};

/// Config has kKey and kShape.
template <class Config>
class BackwardBlock {
  using T = Element<Config::kKey.dtype>;
  static constexpr int kDim = Config::kKey.dim;
  static constexpr bool kGeneral = Config::kKey.variant == Variant::general;
  static constexpr bool kDropout = Config::kKey.variant == Variant::dropout;
  static constexpr int kQueries = Config::kShape.queries;
  static constexpr int kKeys = Config::kShape.keys;
  static constexpr int kWarps = Config::kShape.warps;
  static constexpr int kStages = Config::kShape.stages;
  static constexpr int kThreads = Config::kShape.threads();
  static constexpr bool kValuesInShared = Config::kShape.values_in_shared;

  using QueryTile = SharedTile<T, kQueries, kDim>;
  using KeyTile = SharedTile<T, kKeys, kDim>;
  using ScoreTile = SharedTile<T, kQueries, kKeys>;
  using ScorePieces = Pieces<kQueries, kKeys, kWarps, kGeneral ? 16 * 32 : 32 * 32>;
  using KeyPieces = Pieces<kKeys, kDim, kWarps / 2>;
  using QueryPieces = Pieces<kQueries, kDim, kWarps, 32 * 64>;
  using Scores = typename ScorePieces::Tile;
  static_assert(KeyPieces::kCount == kWarps / 2 && QueryPieces::kCount == kWarps);

  /// One tile of queries of one head.
  struct Step {
    int tile;  // negative past the last step
    int head;
  };

  /// The block's tiles of queries. Steps go down from `start`, and wrap around.
  struct Plan {
    Range tiles;        // that see any of the keys
    Range whole_tiles;  // that see all of them
    int start;          // negative if there are none
  };

 public:
  struct Shared {
    std::byte keys_and_values[kValuesInShared ? 2 : 1][KeyTile::kBytes];
    std::byte queries[kStages][QueryTile::kBytes];
    std::byte output_gradients[kStages][QueryTile::kBytes];
    std::byte probabilities[ScoreTile::kBytes];
    std::byte score_gradients[ScoreTile::kBytes];
    SavedRow rows[kQueries];
    uint32_t key_words[kKeys];
    WorkItem work;
    Plan plan;
  };
  static_assert(sizeof(Shared) <= Config::kShape.shared_bytes(Config::kKey));

  __device__ BackwardBlock(const BackwardArguments& arguments, Shared& shared)
      : arguments_(arguments), params_(arguments.params), shared_(shared), work_(shared.work), warp_(warp_index()) {}

  __device__ __forceinline__ void run() {
    key_tile().template load_async<kThreads>(key_rows<T>(params_.k, key_head(), params_.key_dim));
    if constexpr (kValuesInShared) {
      value_tile().template load_async<kThreads>(key_rows<T>(params_.v, key_head(), params_.value_dim));
    }
    commit_copies();

    if (dropping() && thread_index() < kKeys) {
      shared_.key_words[thread_index()] =
          DropoutStream(params_.dropout, work_.index, heads().begin)
              .key_word(work_.sequence.placement.key_position + first_key() + thread_index());
    }

    make_plan();
    Step step = masked() ? seen_before({kMaxRows, heads().begin}) : Step{shared_.plan.start, heads().begin};
    if (step.tile >= 0) fetch(step, 0);

    int stage = 0;
    while (step.tile >= 0) {
      await_copies();
#pragma unroll 1
      for (int piece = warp_; piece < ScorePieces::kCount; piece += kWarps) {
        differentiate_scores(step, stage, piece);
        if (ScorePieces::kCount <= kWarps) break;
      }
      if (ordered() && thread_index() == 0) await_turn(step);
      __syncthreads();

      // The next tiles arrive during as much of the rest as there is room for.
      const Step next = masked() ? seen_before(step) : following(step);
      if (kStages == 2 && next.tile >= 0) fetch(next, stage ^ 1);
      if (!summing_rows()) add_to_key_or_value_gradient(stage);
      if constexpr (kStages == 1) {
        __syncthreads();
        if (next.tile >= 0) fetch(next, 0);
      }
      if (summing_rows()) {
        add_to_row_sums(step);
      } else {
        add_to_query_gradient(step);
      }
      if (ordered()) {
        __syncthreads();
        if (thread_index() == 0) pass_turn(step);
      }
      step = next;
      stage ^= kStages - 1;
    }
    if (summing_rows()) return await_copies();
    write_results();
  }

 private:
  __device__ __forceinline__ int first_key() const {
    return work_.rank * kKeys;
  }
  __device__ __forceinline__ int key_head() const {
    return work_.head / arguments_.parts.count;
  }
  __device__ __forceinline__ bool dropping() const {
    return kDropout || (kGeneral && params_.dropout.seed != nullptr);
  }
  __device__ __forceinline__ bool ordered() const {
    return arguments_.turns != nullptr;
  }
  __device__ __forceinline__ bool summing_rows() const {
    return kIsFloat<T> && arguments_.row_sums.running;
  }
  __device__ __forceinline__ bool has_keys_gradient() const {
    return warp_ >= kWarps / 2;
  }

  __device__ __forceinline__ Range heads() const {
    return {work_.head * arguments_.parts.heads, (work_.head + 1) * arguments_.parts.heads};
  }

  __device__ __forceinline__ KeyTile key_tile() const {
    return {shared_address(shared_.keys_and_values[0])};
  }
  __device__ __forceinline__ KeyTile value_tile() const {
    return {key_tile().address + KeyTile::kBytes};
  }
  __device__ __forceinline__ ScoreTile probability_tile() const {
    return {shared_address(shared_.probabilities)};
  }
  __device__ __forceinline__ ScoreTile score_gradient_tile() const {
    return {shared_address(shared_.score_gradients)};
  }
  __device__ __forceinline__ QueryTile query_tile(int stage) const {
    return {shared_address(shared_.queries[stage])};
  }
  __device__ __forceinline__ QueryTile output_gradient_tile(int stage) const {
    return {shared_address(shared_.output_gradients[stage])};
  }

  template <class Value>
  __device__ __forceinline__ GlobalRows<Value> key_rows(const Rows& tensor, int head, int dim) const {
    const Extent& extent = work_.sequence.keys;
    return {tensor, work_.index, head, extent.start + first_key(), extent.length - first_key(), dim};
  }

  __device__ __forceinline__ bool masked() const {
    return kGeneral && params_.masked();
  }

  __device__ __forceinline__ gpu::TileLine mask_line(int head) const {
    return arguments_.mask.of_keys.at(work_.index, work_.sequence.keys, work_.rank, head);
  }

  /// Blocks that start together should be at the same tile, to share the L2 cache and to take their turns promptly.
  /// Most start at the sequence's last tile. Under a window, they start at the one tile in every window's length that
  /// all who see it agree on.
  __device__ __forceinline__ void make_plan() const {
    if (thread_index() == 0) {
      const Range keys{first_key(), first_key() + kKeys};
      const Visibility visibility(params_.band, work_.sequence);
      Plan plan{visibility.queries_of_any(keys).tiles(kQueries), {}, 0};
      // Rows past the last key load as zeros, but their scores still have to be hidden.
      if (keys.end <= work_.sequence.keys.length)
        plan.whole_tiles = tiles_inside(visibility.queries_of_all(keys), kQueries);
      plan.start = plan.tiles.end - 1;
      if (params_.band.left < work_.sequence.queries.length && !plan.tiles.empty()) {
        plan.start -= plan.start % plan.tiles.size();
      }
      shared_.plan = plan;
    }
    __syncthreads();
  }

  __device__ __forceinline__ Step following(Step step) const {
    if (step.head + 1 < heads().end) return {step.tile, step.head + 1};
    const Plan& plan = shared_.plan;
    const int tile = (step.tile == plan.tiles.begin ? plan.tiles.end : step.tile) - 1;
    return {tile == plan.start ? -1 : tile, heads().begin};
  }

  /// Under a mask, steps go head by head, each from its last seen tile to its first.
  __device__ __forceinline__ Step seen_before(Step step) const {
    for (; step.head < heads().end; step = {kMaxRows, step.head + 1}) {
      if (const int tile = mask_line(step.head).seen_before(step.tile); tile >= 0) return {tile, step.head};
    }
    return {-1, 0};
  }

  // In a deterministic run, key tiles add to a query tile in their own order. One thread acts for the block.

  __device__ __forceinline__ int* turn_counter(Step step) const {
    const int64_t first_tile = params_.packed ? work_.sequence.queries.start / kQueries + int64_t{work_.index}
                                              : int64_t{work_.index} * ceil_div(params_.queries.rows, kQueries);
    return arguments_.turns + (first_tile + step.tile) * params_.queries.heads + step.head;
  }

  __device__ __forceinline__ void await_turn(Step step) const {
    const int turn =
        masked() ? arguments_.mask.of_queries.at(work_.index, work_.sequence.queries, step.tile, step.head)
                       .count_before(work_.rank)
                 : work_.rank - Visibility(params_.band, work_.sequence).keys_of(step.tile * kQueries).begin / kKeys;
    const volatile int* counter = turn_counter(step);
    while (*counter != turn) {
    }
    __threadfence();
  }

  __device__ __forceinline__ void pass_turn(Step step) const {
    __threadfence();
    atomicAdd(turn_counter(step), 1);
  }

  __device__ __forceinline__ void fetch(Step step, int stage) const {
    const Sequence& sequence = work_.sequence;
    const int first_query = step.tile * kQueries;
    const int first_row = sequence.queries.start + first_query;
    const int count = sequence.queries.length - first_query;
    query_tile(stage).template load_async<kThreads>(
        {params_.q, work_.index, step.head, first_row, count, params_.key_dim});
    output_gradient_tile(stage).template load_async<kThreads>(
        {arguments_.tensors.grad_out, work_.index, step.head, first_row, count, params_.value_dim});

    const int query = thread_index();
    if (query < kQueries) {
      load_saved_row(shared_.rows[query], arguments_.tensors.statistics, arguments_.delta,
                     params_.row_index(work_.index, step.head, first_row + query), query < count);
    }
    commit_copies();
    if (dropping() && query < kQueries) {
      shared_.rows[query].dropout_word = DropoutStream(params_.dropout, work_.index, step.head)
                                             .query_word(sequence.placement.query_position + first_query + query);
    }
  }

  /// Writes one piece of the probabilities, after dropout, and of the scores' gradient.
  __device__ __forceinline__ void differentiate_scores(Step step, int stage, int piece) const {
    const int row = ScorePieces::row(piece);
    const int column = ScorePieces::column(piece);
    const SavedRow* rows = shared_.rows + row;
    const gpu::ScoreConstants& constants = arguments_.constants;
    const auto place = [&] {
      return place_in_head(work_.index, work_.sequence, step.head, step.tile * kQueries + row, first_key() + column);
    };

    Scores scores{};
    Scores slopes;
    multiply<T, kDim>(scores, rows_of<Factor::left>(query_tile(stage), row),
                      rows_of<Factor::right>(key_tile(), column));
    if constexpr (kGeneral) {
      change_scores(scores, params_, constants, place(), false,
                    [&](float slope, int i, int j) { slopes(i, j) = slope; });
      if (masked() && mask_line(step.head).is_cut(step.tile)) {
        hide_masked(scores, params_, work_.index, work_.sequence, step.head, step.tile * kQueries + row,
                    first_key() + column);
      }
    }
    if (!shared_.plan.whole_tiles.contains(step.tile))
      hide_by_position(scores, Visibility(params_.band, work_.sequence), place());
    rebuild_probabilities<kGeneral>(scores, rows, constants.scale);

    // The sign marks what is dropped.
    constexpr bool kSigned = kDropout || kGeneral;
    if (dropping()) {
      for_each_dropout_decision(
          scores, constants.dropout, [&](int i) { return rows[Scores::row(i)].dropout_word; },
          shared_.key_words + column,
          [](float& probability, bool kept) { probability = kept ? probability : -probability; });
    }
    // An early store frees the slopes' registers. A late one lets the exponentials overlap with the next product.
    if constexpr (kGeneral) {
      probability_tile().template store<kSigned>(scores, row, column);
      if (!summing_rows()) scores.for_each([&](float& probability, int i, int j) { probability *= slopes(i, j); });
    }

    Scores gradients{};
    multiply<T, kDim>(gradients, rows_of<Factor::left>(output_gradient_tile(stage), row), value_operand(column));
    if constexpr (!kGeneral) probability_tile().template store<kSigned>(scores, row, column);
    gradients.for_each([&](float& gradient, int i, int j) {
      const float probability = scores(i, j);
      const float delta = rows[Scores::row(i)].delta;
      if constexpr (kSigned) {
        gradient = probability * (probability > 0 ? fmaf(gradient, constants.keep_scale, -delta) : delta);
      } else {
        gradient = probability * (gradient - delta);
      }
    });
    score_gradient_tile().store(gradients, row, column);
  }

  __device__ __forceinline__ auto value_operand(int first) const {
    if constexpr (kValuesInShared) {
      return rows_of<Factor::right>(value_tile(), first);
    } else {
      return GlobalFloatsOperand{key_rows<T>(params_.v, key_head(), params_.value_dim).from(first)};
    }
  }

  __device__ __forceinline__ void add_to_key_or_value_gradient(int stage) {
    const int piece = warp_ % (kWarps / 2);
    const ScoreTile weights = has_keys_gradient() ? score_gradient_tile() : probability_tile();
    const QueryTile rows = has_keys_gradient() ? query_tile(stage) : output_gradient_tile(stage);
    multiply<T, kQueries>(gradient_, columns_of<Factor::left>(weights, KeyPieces::row(piece)),
                          columns_of<Factor::right>(rows, KeyPieces::column(piece)));
  }

  __device__ __forceinline__ void add_to_query_gradient(Step step) const {
    using Tile = typename QueryPieces::Tile;
    const int row = QueryPieces::row(warp_);
    const int column = QueryPieces::column(warp_);
    const Extent& extent = work_.sequence.queries;
    const int first_query = step.tile * kQueries + row;
    const int rows = extent.length - first_query;
    const int columns = params_.key_dim - column;
    if (rows <= 0 || columns <= 0) return;

    Tile gradient{};
    multiply<T, kKeys>(gradient, rows_of<Factor::left>(score_gradient_tile(), row),
                       columns_of<Factor::right, Terms::apart>(key_tile(), column));
    add_to_sums(arguments_.sums, gradient, params_.row_index(work_.index, step.head, extent.start + first_query),
                column, rows, columns);
  }

  __device__ __forceinline__ void add_to_row_sums(Step step) const {
    const Extent& extent = work_.sequence.queries;
    const int row = thread_index();
    const int query = step.tile * kQueries + row;
    if (row >= kQueries || query >= extent.length) return;
    float sum = 0;
#pragma unroll 1
    for (int key = 0; key < kKeys; key += 4) {
      const float4 gradients = shared_value<float4>(score_gradient_tile().at(row, key));
      sum += (gradients.x + gradients.y) + (gradients.z + gradients.w);
    }
    atomicAdd(arguments_.row_sums.data + params_.row_index(work_.index, step.head, extent.start + query), sum);
  }

  __device__ __forceinline__ void write_results() {
    const BackwardTensors& tensors = arguments_.tensors;
    const GroupParts& parts = arguments_.parts;
    const int piece = warp_ % (kWarps / 2);
    const int row = KeyPieces::row(piece);
    const int column = KeyPieces::column(piece);
    const float factor = has_keys_gradient() ? arguments_.constants.scale : arguments_.constants.keep_scale;
    gradient_.for_each([&](float& value, int, int) { value *= factor; });
    await_copies();

    if (kIsFloat<T> || parts.count > 1) {
      const Rows& of_keys = parts.count > 1 ? parts.grad_k : tensors.grad_k;
      const Rows& of_values = parts.count > 1 ? parts.grad_v : tensors.grad_v;
      const GlobalRows<float> destination = has_keys_gradient()
                                                ? key_rows<float>(of_keys, work_.head, params_.key_dim)
                                                : key_rows<float>(of_values, work_.head, params_.value_dim);
      write_floats(gradient_, destination, row, column);
    } else {
      // Passing through shared memory makes the stores 16 bytes wide.
      (has_keys_gradient() ? key_tile() : value_tile()).store(gradient_, row, column);
      __syncthreads();
      key_tile().template write_to<kThreads>(key_rows<T>(tensors.grad_k, work_.head, params_.key_dim));
      value_tile().template write_to<kThreads>(key_rows<T>(tensors.grad_v, work_.head, params_.value_dim));
    }
  }

  const BackwardArguments& arguments_;
  const Params& params_;
  Shared& shared_;
  const WorkItem& work_;
  const int warp_;
  typename KeyPieces::Tile gradient_{};  // of the keys or of the values
};

template <class Config>
__global__ void __launch_bounds__(Config::kShape.threads(), Config::kShape.resident)
    backward_kernel(const __grid_constant__ BackwardArguments arguments) {
  auto& shared = dynamic_shared<typename BackwardBlock<Config>::Shared>();
  if (take_work<Config::kKey.variant == Variant::general>(arguments, shared.work).index < 0) return;
  BackwardBlock<Config>(arguments, shared).run();
}

}  // namespace clearhead::detail::ampere
