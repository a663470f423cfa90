// A block takes a bundle: as many key heads of one sequence as fit in a tile, laid end to end. It streams past them
// the rows of their query heads, also end to end, and hides the scores that pair different heads. Every result is
// complete inside its block, so each input is read once and nothing is summed in memory.
#include "backends/mma/short_sequences.hpp"

#include "backends/gpu/launch.hpp"
#include "backends/gpu/side_results.hpp"
#include "backends/gpu/unused_rows.cuh"
#include "backends/mma/scores.cuh"
#include "backends/mma/shapes.hpp"
#include "backends/mma/softmax.cuh"

namespace clearhead::detail::gpu {
namespace {

using namespace mma;

constexpr int kSlots = kShortRows;
constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kFillThreads = 1024;

struct Problem {
  Params params;
  ScoreConstants constants;
  int bundle_heads;
};

struct ForwardArguments {
  Problem problem;
  ForwardTensors tensors;
};

struct BackwardArguments {
  Problem problem;
  BackwardTensors tensors;
  float* delta;  // null unless a side result needs it
};

/// What one row of a tile holds. An unused slot repeats a real row, if the sequence has any.
struct Slot {
  int head;
  int row;
  bool used;

  __device__ static Slot at(int index, Range heads, const Side& side, const Extent& extent) {
    const int head = heads.begin + index / side.rows;
    const int row = index % side.rows;
    return {lesser(head, heads.end - 1), lesser(row, extent.length - 1), head < heads.end && row < extent.length};
  }
};

/// In shared memory, by slot.
struct SlotTable {
  SavedRow saved[kSlots];
  uint32_t key_words[kSlots];
  Range seen[kSlots];  // the key slots that a query slot sees
  Slot queries[kSlots];
  Slot keys[kSlots];
};

/// What both passes do alike: placing rows in tiles, moving them, and making scores.
class Bundle {
 public:
  __device__ Bundle(const Problem& problem, SlotTable& table, int index, Range key_heads)
      : params_(problem.params),
        constants_(problem.constants),
        table_(table),
        index_(index),
        sequence_(sequence_of(params_, index)),
        key_heads_(key_heads) {}

  __device__ int index() const { return index_; }
  __device__ int query_slots() const { return key_heads_.size() * params_.group() * params_.queries.rows; }
  __device__ bool dropping() const { return params_.dropout.seed != nullptr; }
  __device__ int64_t row_index(const Slot& query) const { return params_.row_index(index_, query.head, query.row); }

  /// Fills the table for the tile of queries from slot `first` on, between two barriers.
  __device__ __forceinline__ void assign_slots(int first) const {
    __syncthreads();
    if (thread_index() < kSlots) {
      assign_query(first, thread_index());
    } else if (thread_index() < 2 * kSlots && first == 0) {
      assign_key(thread_index() - kSlots);
    }
    __syncthreads();
  }

  /// Starts filling a tile, with zeros in unused slots and past the last column.
  template <class Tile>
  __device__ __forceinline__ void load_async(const Tile& tile, const Slot* slots, const Rows& tensor, int dim) const {
    for_own_chunks(tile, slots, tensor, dim, [](uint32_t shared, const void* global, bool present) {
      copy_async<kChunkBytes>(shared, global, present);
    });
  }

  template <class Tile>
  __device__ __forceinline__ void write(const Tile& tile, const Slot* slots, const Rows& tensor, int dim) const {
    for_own_chunks(tile, slots, tensor, dim, [](uint32_t shared, void* global, bool present) {
      if (present) *static_cast<uint4*>(global) = shared_value<uint4>(shared);
    });
  }

  /// Turns the dot products from the given slots on into scores.
  template <class Scores, class KeepSlope>
  __device__ __forceinline__ void finish_scores(Scores& scores, int row, int column, KeepSlope keep_slope) const {
    if (sequence_.queries.length > 0 && sequence_.keys.length > 0) {
      const auto row_at = [&](int i) {
        const Slot& query = table_.queries[row + Scores::row(i)];
        return ScoreRow{query.head, query.row};
      };
      const ScorePlace<decltype(row_at)> place{index_, column, sequence_.keys.length, sequence_.shift(), row_at};
      change_scores(scores, params_, constants_, place, params_.mask.data != nullptr, keep_slope);
    }
    scores.for_each([&](float& score, int i, int j) {
      if (!table_.seen[row + Scores::row(i)].contains(column + Scores::column(j))) score = -kInfinity<float>;
    });
  }

  /// Multiplies what dropout keeps by `factor`, and clears the rest.
  template <class Scores>
  __device__ __forceinline__ void drop(Scores& values, int row, int column, float factor) const {
    for_each_dropout_decision(
        values, constants_.dropout, [&](int i) { return table_.saved[row + Scores::row(i)].dropout_word; },
        table_.key_words + column, [&](float& value, bool kept) { value = kept ? value * factor : 0.0F; });
  }

 private:
  __device__ __forceinline__ void assign_query(int first, int slot) const {
    const int group = params_.group();
    const Range heads{key_heads_.begin * group, key_heads_.end * group};
    const Slot query = Slot::at(first + slot, heads, params_.queries, sequence_.queries);
    const Range keys = query.used ? Visibility(params_.band, sequence_).keys_of(query.row) : Range{};
    const int first_key_slot = (query.head - heads.begin) / group * params_.keys.rows;
    table_.queries[slot] = query;
    table_.seen[slot] = {first_key_slot + keys.begin, first_key_slot + keys.end};
    if (dropping()) {
      table_.saved[slot].dropout_word =
          DropoutStream(params_.dropout, index_, query.head).query_word(sequence_.placement.query_position + query.row);
    }
  }

  __device__ __forceinline__ void assign_key(int slot) const {
    const Slot key = Slot::at(slot, key_heads_, params_.keys, sequence_.keys);
    table_.keys[slot] = key;
    if (dropping()) {
      table_.key_words[slot] =
          DropoutStream(params_.dropout, index_, 0).key_word(sequence_.placement.key_position + key.row);
    }
  }

  template <class Tile, class Visit>
  __device__ __forceinline__ void for_own_chunks(const Tile& tile, const Slot* slots, const Rows& tensor, int dim,
                                                 Visit visit) const {
    using T = typename Tile::Element;
    constexpr int kLanesPerRow = 8;  // a whole cache line
#pragma unroll
    for (int pass = 0; pass < kSlots; pass += kThreads / kLanesPerRow) {
      const int row = pass + thread_index() / kLanesPerRow;
      const Slot slot = slots[row];
      T* global = tensor.at<T>(index_, slot.head, slot.row);
#pragma unroll
      for (int chunk = 0; chunk < Tile::kChunks; chunk += kLanesPerRow) {
        const int column = (chunk + thread_index() % kLanesPerRow) * kPerChunk<T>;
        visit(tile.at(row, column), global + column, slot.used && column < dim);
      }
    }
  }

  const Params& params_;
  const ScoreConstants& constants_;
  SlotTable& table_;
  const int index_;
  const Sequence sequence_;
  const Range key_heads_;
};

/// Scales a warp's results and rounds them into a tile, from which they leave 16 bytes at a time.
/// Returns a sum that is NaN if any of them is.
template <class Tile, class Values, class FactorOf>
__device__ __forceinline__ float stage(const Tile& tile, Values& values, int row, int column, FactorOf factor_of) {
  float sum = 0;
  values.for_each([&](float& value, int i, int) {
    sum += value;
    value *= factor_of(i);
  });
  tile.store(values, row, column);
  return sum;
}

/// Two warps share each 16 queries: both make their scores, and each makes half of their output.
template <class T, int kDim>
struct Forward {
  using Arguments = ForwardArguments;
  using Tile = SharedTile<T, kSlots, kDim>;
  using Scores = WarpTile<16, kSlots>;
  using Output = WarpTile<16, kDim / 2>;

  struct Shared {
    std::byte queries[Tile::kBytes];  // and then the output
    std::byte keys[Tile::kBytes];
    std::byte values[Tile::kBytes];
    SlotTable table;
  };

  /// Returns whether the thread met a NaN.
  __device__ __forceinline__ static bool run(const Arguments& arguments, Shared& shared, const Bundle& bundle) {
    const Params& params = arguments.problem.params;
    const ScoreConstants& constants = arguments.problem.constants;
    const SlotTable& table = shared.table;
    const Tile queries{shared_address(shared.queries)};
    const Tile keys{shared_address(shared.keys)};
    const Tile values{shared_address(shared.values)};
    const int row = warp_index() % 2 * 16;
    const int column = warp_index() / 2 * (kDim / 2);

    float checksum = 0;
    for (int first = 0; first < bundle.query_slots(); first += kSlots) {
      bundle.assign_slots(first);
      bundle.load_async(queries, table.queries, params.q, params.key_dim);
      if (first == 0) {
        bundle.load_async(keys, table.keys, params.k, params.key_dim);
        bundle.load_async(values, table.keys, params.v, params.value_dim);
      }
      commit_copies();
      await_copies();

      Scores scores{};
      multiply<T, kDim>(scores, rows_of<Factor::left>(queries, row), rows_of<Factor::right>(keys, 0));
      bundle.finish_scores(scores, row, 0, IgnoreSlope{});
      Output out{};
      OnlineSoftmax<T, 16, true> softmax(constants.scale);
      softmax.update(scores, out);
      if (bundle.dropping()) bundle.drop(scores, row, 0, 1.0F);
      multiply<T, kSlots>(out, RegisterOperand<T, Scores>{scores}, columns_of<Factor::right>(values, column));

      // Lanes 0 and 1 of a quad finish one of its two rows each.
      const int own = lane_index() % 2;
      const PartialRow upper = softmax.finish(0);
      const PartialRow lower = softmax.finish(1);
      const PartialRow partial = own == 0 ? upper : lower;
      const Slot query = table.queries[row + Scores::row(own)];
      const float sink = head_value(params.sinks, bundle.index(), query.head, -kInfinity<float>);
      const FinishedRow<float> finished = finish_row(partial.max, partial.sum, sink);
      if (query.used && column == 0 && lane_index() % 4 == own) {
        const int64_t index = bundle.row_index(query);
        static_cast<float*>(arguments.tensors.lse)[index] = finished.lse;
        static_cast<RowStatistics<float>*>(arguments.tensors.statistics)[index] = finished.statistics;
      }
      const float factor = finished.normaliser * partial.weight * constants.keep_scale;
      const float factors[] = {__shfl_sync(kWholeWarp, factor, 0, 4), __shfl_sync(kWholeWarp, factor, 1, 4)};

      __syncthreads();
      checksum += stage(queries, out, row, column, [&](int i) { return factors[i]; });
      write_remainders<T>(out, arguments.tensors.remainders, column, [&](int i) {
        const Slot& slot = table.queries[row + Output::row(i)];
        return slot.used ? bundle.row_index(slot) : -1;
      });
      __syncthreads();
      bundle.write(queries, table.queries, arguments.tensors.out, params.value_dim);
    }
    return isnan(checksum);
  }
};

/// Each warp makes a quarter of the scores' gradient, and then a quarter of the columns of all three results.
template <class T, int kDim>
struct Backward {
  using Arguments = BackwardArguments;
  using Tile = SharedTile<T, kSlots, kDim>;
  using ScoreTile = SharedTile<T, kSlots, kSlots>;
  using Scores = WarpTile<16, 16>;
  using Gradient = WarpTile<kSlots, kDim / kWarps>;

  struct Shared {
    std::byte queries[Tile::kBytes];
    std::byte keys[Tile::kBytes];    // and at last their gradient
    std::byte values[Tile::kBytes];  // likewise
    std::byte grad_q[Tile::kBytes];
    std::byte grad_out[Tile::kBytes];
    std::byte probabilities[ScoreTile::kBytes];
    std::byte score_gradients[ScoreTile::kBytes];
    float delta_halves[kSlots][2];  // by query, and by half of the keys
    SlotTable table;
  };

  __device__ static Tile tile(const std::byte* bytes) { return {shared_address(bytes)}; }
  __device__ static ScoreTile score_tile(const std::byte* bytes) { return {shared_address(bytes)}; }

  /// Returns whether the thread met a NaN.
  __device__ __forceinline__ static bool run(const Arguments& arguments, Shared& shared, const Bundle& bundle) {
    const Params& params = arguments.problem.params;
    const ScoreConstants& constants = arguments.problem.constants;
    const BackwardTensors& tensors = arguments.tensors;
    const int column = warp_index() * (kDim / kWarps);
    const auto scale = [&](int) { return constants.scale; };

    float checksum = 0;
    Gradient grad_k{};
    Gradient grad_v{};
    for (int first = 0; first < bundle.query_slots(); first += kSlots) {
      bundle.assign_slots(first);
      fetch(arguments, shared, bundle, first == 0);
      await_copies();
      differentiate_scores(arguments, shared, bundle);
      __syncthreads();

      Gradient grad_q{};
      multiply<T, kSlots>(grad_q, rows_of<Factor::left>(score_tile(shared.score_gradients), 0),
                          columns_of<Factor::right>(tile(shared.keys), column));
      checksum += stage(tile(shared.grad_q), grad_q, 0, column, scale);
      multiply<T, kSlots>(grad_k, columns_of<Factor::left>(score_tile(shared.score_gradients), 0),
                          columns_of<Factor::right>(tile(shared.queries), column));
      multiply<T, kSlots>(grad_v, columns_of<Factor::left>(score_tile(shared.probabilities), 0),
                          columns_of<Factor::right>(tile(shared.grad_out), column));
      __syncthreads();
      bundle.write(tile(shared.grad_q), shared.table.queries, tensors.grad_q, params.key_dim);
    }

    checksum += stage(tile(shared.keys), grad_k, 0, column, scale);
    checksum += stage(tile(shared.values), grad_v, 0, column, [&](int) { return constants.keep_scale; });
    __syncthreads();
    bundle.write(tile(shared.keys), shared.table.keys, tensors.grad_k, params.key_dim);
    bundle.write(tile(shared.values), shared.table.keys, tensors.grad_v, params.value_dim);
    return isnan(checksum);
  }

  __device__ __forceinline__ static void fetch(const Arguments& arguments, Shared& shared, const Bundle& bundle,
                                               bool with_keys) {
    const Params& params = arguments.problem.params;
    const BackwardTensors& tensors = arguments.tensors;
    SlotTable& table = shared.table;
    bundle.load_async(tile(shared.queries), table.queries, params.q, params.key_dim);
    bundle.load_async(tile(shared.grad_out), table.queries, tensors.grad_out, params.value_dim);
    if (with_keys) {
      bundle.load_async(tile(shared.keys), table.keys, params.k, params.key_dim);
      bundle.load_async(tile(shared.values), table.keys, params.v, params.value_dim);
    }
    commit_copies();

    if (thread_index() < kSlots) {
      const Slot query = table.queries[thread_index()];
      const int64_t index = bundle.row_index(query);
      const auto* statistics = static_cast<const RowStatistics<float>*>(tensors.statistics);
      const auto* grad_lse = static_cast<const float*>(tensors.grad_lse);
      SavedRow& saved = table.saved[thread_index()];
      saved.statistics = query.used ? statistics[index] : RowStatistics<float>{};
      saved.delta = query.used && grad_lse != nullptr ? -grad_lse[index] : 0.0F;  // still without the keys' part
    }
  }

  /// The dot products of 16 rows of one tile with 16 of another.
  __device__ __forceinline__ static Scores dots(const std::byte* left, int row, const std::byte* right, int column) {
    Scores result{};
    multiply<T, kDim>(result, rows_of<Factor::left>(tile(left), row), rows_of<Factor::right>(tile(right), column));
    return result;
  }

  /// Writes the warp's piece of the probabilities, after dropout, and of the scores' gradient.
  __device__ __forceinline__ static void differentiate_scores(const Arguments& arguments, Shared& shared,
                                                              const Bundle& bundle) {
    const ScoreConstants& constants = arguments.problem.constants;
    const int row = warp_index() % 2 * 16;
    const int column = warp_index() / 2 * 16;
    const SavedRow* saved = shared.table.saved + row;

    Scores scores = dots(shared.queries, row, shared.keys, column);
    Scores slopes{};
    bundle.finish_scores(scores, row, column, [&](float slope, int i, int j) { slopes(i, j) = slope; });
    rebuild_probabilities<true>(scores, saved, constants.scale);

    Scores gradients = dots(shared.grad_out, row, shared.values, column);
    if (bundle.dropping()) bundle.drop(gradients, row, column, constants.keep_scale);

    // All of a row's keys are here, so delta = sum(probability * gradient) needs nothing of the rounded output.
    float delta[Scores::kLaneRows] = {};
    gradients.for_each([&](float gradient, int i, int j) { delta[i] = fmaf(scores(i, j), gradient, delta[i]); });
#pragma unroll
    for (int i = 0; i < Scores::kLaneRows; ++i) {
      const float half = sum_over_row(delta[i]);
      if (Scores::first_column() == 0) shared.delta_halves[row + Scores::row(i)][column / 16] = half;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < Scores::kLaneRows; ++i) {
      const float* halves = shared.delta_halves[row + Scores::row(i)];
      delta[i] = halves[0] + halves[1] + saved[Scores::row(i)].delta;
      const Slot& query = shared.table.queries[row + Scores::row(i)];
      if (arguments.delta != nullptr && query.used && column + Scores::first_column() == 0) {
        arguments.delta[bundle.row_index(query)] = delta[i];
      }
    }
    gradients.for_each(
        [&](float& gradient, int i, int j) { gradient = scores(i, j) * slopes(i, j) * (gradient - delta[i]); });
    score_tile(shared.score_gradients).store(gradients, row, column);
    if (bundle.dropping()) bundle.drop(scores, row, column, 1.0F);
    score_tile(shared.probabilities).store(scores, row, column);
  }
};

template <class Pass>
__global__ void __launch_bounds__(kThreads) bundle_kernel(const __grid_constant__ typename Pass::Arguments arguments) {
  auto& shared = dynamic_shared<typename Pass::Shared>();
  const Problem& problem = arguments.problem;
  const int bundles = ceil_div(problem.params.keys.heads, problem.bundle_heads);
  const int index = static_cast<int>(blockIdx.x) / bundles;
  if (!lengths_valid(problem.params, index)) return;

  // A hidden score's zero weight does not stop an infinity or a NaN from reaching the bundle's other heads. So a
  // bundle that meets a NaN starts again, one head at a time.
  int head = static_cast<int>(blockIdx.x) % bundles * problem.bundle_heads;
  const int end = lesser(head + problem.bundle_heads, problem.params.keys.heads);
  int heads = end - head;
  while (head < end) {
    const bool met_nan = Pass::run(arguments, shared, Bundle(problem, shared.table, index, {head, head + heads}));
    if (heads > 1 && __syncthreads_or(met_nan) != 0) {
      heads = 1;
    } else {
      head += heads;
    }
  }
}

/// Runs last, so that invalid lengths leave NaN everywhere.
template <class Arguments>
__global__ void __launch_bounds__(kFillThreads) fill_kernel(const __grid_constant__ Arguments arguments) {
  const Params& params = arguments.problem.params;
  const WarpShare share{static_cast<int>((blockIdx.x * kFillThreads + threadIdx.x) / kWarpSize),
                        static_cast<int>(gridDim.x * kFillThreads / kWarpSize)};
  fill_unused_results(params, arguments.tensors, block_checks_lengths(params), share);
}

int bundle_heads(const Params& params) {
  // These take a key's slot for its position.
  if (params.mask.data != nullptr || params.bias.data != nullptr || params.alibi_slopes.data != nullptr) return 1;
  return greater(kSlots / greater(params.keys.rows, params.group() * params.queries.rows), 1);
}

Problem problem_of(const Params& params) {
  return {params, ScoreConstants(params), bundle_heads(params)};
}

template <template <class, int> class Pass, int kDim = kSmallestHeadClass, class Arguments>
void run_pass(Arguments arguments, const Launch& launch) {
  const Params& params = arguments.problem.params;
  if constexpr (kDim < kLargestHeadClass) {
    if (greater(params.key_dim, params.value_dim) > kDim) return run_pass<Pass, 2 * kDim>(arguments, launch);
  }
  const auto kernel =
      params.dtype == DType::bfloat16 ? bundle_kernel<Pass<Bfloat16, kDim>> : bundle_kernel<Pass<Float16, kDim>>;
  const int64_t blocks = int64_t{params.batch} * ceil_div(params.keys.heads, arguments.problem.bundle_heads);
  launch_kernel(reinterpret_cast<const void*>(kernel), {blocks, kThreads, sizeof(typename Pass<Float16, kDim>::Shared)},
                arguments, launch, "attending to short sequences");
  if (params.ragged()) {
    launch_kernel(reinterpret_cast<const void*>(&fill_kernel<Arguments>),
                  {launch.machine.multiprocessors, kFillThreads, 0}, arguments, launch, "filling unused rows");
  }
}

float* place_delta(const Params& params, const BackwardTensors& tensors, WorkspaceCursor& workspace) {
  const bool side_results = tensors.grad_bias.data != nullptr || tensors.grad_sinks.data != nullptr;
  return side_results ? workspace.take<float>(params.row_count()) : nullptr;
}

}  // namespace

void short_forward(const Params& params, const ForwardTensors& tensors, const Launch& launch) {
  run_pass<Forward>(ForwardArguments{problem_of(params), tensors}, launch);
}

size_t short_backward_workspace(const Params& params, const BackwardTensors& tensors) {
  WorkspaceCursor workspace;
  place_delta(params, tensors, workspace);
  return workspace.used();
}

void short_backward(const Params& params, const BackwardTensors& tensors, const Launch& launch) {
  WorkspaceCursor workspace(launch.workspace);
  float* delta = place_delta(params, tensors, workspace);
  run_pass<Backward>(BackwardArguments{problem_of(params), tensors, delta}, launch);
  write_sink_gradient(params, tensors, delta, launch);
  write_bias_gradient(params, tensors, delta, launch);
}

}  // namespace clearhead::detail::gpu
