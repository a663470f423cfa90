// Tangents on mma.sync, for every GPU, option and head size. core/tangent_math.hpp has the formulas.
//
// One kernel takes the rows' moments. A second gives the results of one side, and runs for each. A third gives the
// bias's. Every block owns what it writes, and walks the squares of scores that add to it.
#include <cfloat>

#include "backends/gpu/aligned.hpp"
#include "backends/gpu/launch.hpp"
#include "backends/mma/dual_tiles.cuh"

namespace clearhead::detail {
namespace gpu::mma {
namespace {

/// The stages whose sums a block holds. Wider heads are shared among blocks, each of which makes the scores again.
constexpr int kHeldStages = 2;
constexpr int kHeldColumns = kHeldStages * kStageColumns;

__host__ __device__ int summed_columns(const Params& params, const SideTensors& side) {
  return greater(side.keyed_result.data != nullptr ? params.key_dim : 0,
                 side.valued_result.data != nullptr ? params.value_dim : 0);
}

/// The squares that may be seen in some sequences and heads, backwards along a row or a column of tiles.
template <int kRows>
class Walk {
 public:
  /// With `over_keys` it keeps a tile of keys, and passes those of `others` that are the queries'.
  __device__ Walk(const TangentArguments& arguments, Range sequences, Range heads, bool over_keys, int own,
                  Range others = {0, kMaxRows})
      : params_(arguments.params),
        lines_(arguments.mask.lines(over_keys)),
        last_sequence_(sequences.end - 1),
        heads_(heads),
        others_(others),
        over_keys_(over_keys),
        own_(own),
        index_(sequences.begin - 1),
        head_(heads.end - 1) {}

  __device__ __forceinline__ Square next() {
    for (step_back(); tile_ < tiles_.begin; step_back()) {
      if (head_ + 1 < heads_.end) {
        ++head_;
      } else if (index_ < last_sequence_) {
        head_ = heads_.begin;
        tiles_ = seen_tiles(++index_);
      } else {
        return {};
      }
      tile_ = tiles_.end;
      key_head_ = head_ / params_.group();
    }
    const bool cut = params_.masked() && line().is_cut(tile_);
    return {index_, head_, over_keys_ ? tile_ : own_, over_keys_ ? own_ : tile_, key_head_, cut};
  }

 private:
  __device__ __forceinline__ TileLine line() const {
    return lines_.at(index_, extent_of(over_keys_ ? params_.keys : params_.queries, index_), own_, head_);
  }

  __device__ __forceinline__ void step_back() {
    tile_ = params_.masked() && tile_ > tiles_.begin ? line().seen_before(tile_) : tile_ - 1;
  }

  __device__ __forceinline__ Range seen_tiles(int index) const {
    const Sequence sequence = sequence_of(params_, index);
    const Range own{own_ * kRows, (own_ + 1) * kRows};
    if (own.begin >= (over_keys_ ? sequence.keys : sequence.queries).length) return {};
    const Visibility visibility(params_.band, sequence);
    const Range tiles = (over_keys_ ? visibility.queries_of_any(own) : visibility.keys_of_any(own)).tiles(kRows);
    return {greater(tiles.begin, others_.begin), lesser(tiles.end, others_.end)};
  }

  const Params& params_;
  const TileLines& lines_;
  const int last_sequence_;
  const Range heads_;
  const Range others_;
  const bool over_keys_;
  const int own_;
  int index_;
  int head_;
  Range tiles_;
  int tile_ = 0;
  int key_head_ = 0;
};

template <DType kDType>
class TangentBlock {
  using Shape = DualShape<kDType>;
  using T = typename Shape::T;
  using Scores = typename Shape::Scores;
  using Sums = typename Shape::Sums;
  using Weights = typename Shape::Weights;
  static constexpr int kRows = Shape::kRows;

 public:
  __device__ explicit TangentBlock(const TangentArguments& arguments)
      : arguments_(arguments), params_(arguments.params), shared_(dynamic_shared<typename Shape::Shared>()) {}

  __device__ __forceinline__ void write_moments() {
    const OwnTile own = tile_of_block(arguments_, static_cast<int>(blockIdx.x));
    if (own.index < 0) return;
    RowMoments<float> moments[2];
    Stages<kDType> stages(arguments_, shared_, 0, 0);
    for_squares(walk_from(own), stages, [&](const Square& /*square*/, const Square& /*next*/) {
#pragma unroll
      for (int i = 0; i < 2; ++i) moments[i] = merged(moments[i], moments_of_row(i));
    });

    // Two warps share each row.
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      moments[i] = merged_over_row(moments[i]);
      if (Shape::warp_half() == 1 && Scores::first_column() == 0) shared_.moments[row_in_square(i)] = moments[i];
    }
    __syncthreads();
    const int i = lane_index() % kRowLanes;
    const int query = own.tile * kRows + row_in_square(i);
    if (Shape::warp_half() == 1 || i >= 2 || query >= own.sequence.queries.length) return;
    write_tangent_row(arguments_, merged(i == 0 ? moments[0] : moments[1], shared_.moments[row_in_square(i)]),
                      own.index, own.head, own.sequence.queries.start + query);
  }

  __device__ __forceinline__ void write_sums() {
    const bool over_keys = arguments_.list.over_keys;
    const SideTensors& side = arguments_.sides[over_keys];
    const SideTensors& other = arguments_.sides[!over_keys];
    const int columns = summed_columns(params_, side);
    const unsigned parts = ceil_div(columns, kHeldColumns);
    const OwnTile own = tile_of_block(arguments_, static_cast<int>(blockIdx.x / parts));
    if (own.index < 0) return;
    const int first_column = static_cast<int>(blockIdx.x % parts) * kHeldColumns;
    const int keyed_columns = side.keyed_result.data != nullptr ? params_.key_dim - first_column : 0;
    const int valued_columns = side.valued_result.data != nullptr ? params_.value_dim - first_column : 0;
    const int sum_count = lesser(ceil_div(columns - first_column, kStageColumns), int{kHeldStages});

    Sums keyed[kHeldStages] = {};
    Sums valued[kHeldStages] = {};
    Stages<kDType> stages(arguments_, shared_, first_column, sum_count);
    for_squares</*kKeepsSlopes=*/true>(walk_from(own), stages, [&](const Square& square, const Square& next) {
      weigh(square);
      stage_weights();
#pragma unroll
      for (int held = 0; held < kHeldStages; ++held) {
        if (held >= sum_count) break;
        const auto stage = stages.take(square, stages.dot_count + held, next);
        if (held * kStageColumns < keyed_columns) add_sums(keyed[held], 0, stage.first, other.keyed);
        if (held * kStageColumns < valued_columns) add_sums(valued[held], 2, stage.second, other.valued);
      }
    });

    const Extent extent = extent_of(over_keys ? params_.keys : params_.queries, own.index);
    const auto write = [&](Sums& sums, int held, const Rows& result, int result_columns, float factor) {
      sums.for_each([&](float value, int i, int j) {
        const int row = own.tile * kRows + row_in_square(i);
        const int column = held * kStageColumns + Shape::warp_half() * (kStageColumns / 2) + Sums::column(j);
        if (j % 2 != 0 || row >= extent.length || column >= result_columns) return;
        store_pair(result.at<T>(own.index, own.head, extent.start + row) + first_column + column, value * factor,
                   sums(i, j + 1) * factor);
      });
    };
#pragma unroll
    for (int held = 0; held < kHeldStages; ++held) {
      write(keyed[held], held, side.keyed_result, keyed_columns, arguments_.constants.scale);
      write(valued[held], held, side.valued_result, valued_columns, arguments_.constants.keep_scale);
    }
  }

  /// For a bias that varies along the keys. A block has one square of the result.
  __device__ __forceinline__ void write_bias() {
    const ScoreTensor& result = arguments_.tensors.gradients.bias;
    int64_t block = blockIdx.x;
    const int key_tile = take_dimension(block, ceil_div(params_.keys.rows, kRows), 1).begin;
    const Range query_tiles = take_dimension(block, ceil_div(params_.queries.rows, kRows), result.query_stride);
    const Range heads = take_dimension(block, params_.queries.heads, result.head_stride);
    const Range sequences = take_dimension(block, params_.batch, result.batch_stride);
    const bool valid = has_valid_lengths(arguments_);

    Scores sums;
    sums.for_each([&](float& sum, int, int) { sum = valid ? 0 : NAN; });
    Stages<kDType> stages(arguments_, shared_, 0, 0);
    for_squares(Walk<kRows>(arguments_, valid ? sequences : Range{}, heads, true, key_tile, query_tiles), stages,
                [&](const Square& square, const Square& /*next*/) {
                  weigh(square);
                  sums.for_each([&](float& sum, int i, int j) { sum += dual_.grad_weights.tangent(i, j); });
                });

    const int first_column = Shape::warp_half() * (kRows / 2);
    const auto store = [&](int query, int column, float value) {
      const int key = key_tile * kRows + column;
      if (key >= params_.keys.rows) return;
      store_float(result.data, result.dtype, result.offset(sequences.begin, heads.begin, query, key), value);
    };
    if (result.query_stride != 0) {
      sums.for_each([&](float sum, int i, int j) {
        const int query = query_tiles.begin * kRows + row_in_square(i);
        if (query < params_.queries.rows) store(query, first_column + Scores::column(j), sum);
      });
      return;
    }
#pragma unroll
    for (int j = 0; j < Scores::kLaneColumns; ++j) {
      const float sum = sum_over_column(sums(0, j) + sums(1, j));
      if (Scores::first_row() == 0) shared_.column_sums[Shape::warp_row() / 16][first_column + Scores::column(j)] = sum;
    }
    __syncthreads();
    if (thread_index() >= kRows) return;
    float total = 0;
    for (const auto& of_warp : shared_.column_sums) total += of_warp[thread_index()];
    store(0, thread_index(), total);
  }

 private:
  __device__ __forceinline__ static int row_in_square(int i) {
    return Shape::warp_row() + Scores::row(i);
  }

  __device__ __forceinline__ Walk<kRows> walk_from(const OwnTile& own) const {
    const bool over_keys = arguments_.list.over_keys;
    const int heads = over_keys ? params_.group() : 1;
    return {arguments_, {own.index, own.index + 1}, {own.head * heads, (own.head + 1) * heads}, over_keys, own.tile};
  }

  /// Calls visit(square, the next) with each square's scores in dual_.
  template <bool kKeepsSlopes = false, class Visit>
  __device__ __forceinline__ void for_squares(Walk<kRows> walk, Stages<kDType>& stages, Visit visit) {
    Square square = walk.next();
    stages.start(square);
    while (square.index >= 0) {
      const Square next = walk.next();
      dual_.compute(arguments_, stages, square, next, [&](Dual<float> slope, int i, int j) {
        if (kKeepsSlopes) slope_at(i, j) = slope;
      });
      visit(square, next);
      square = next;
    }
  }

  __device__ __forceinline__ RowMoments<float> moments_of_row(int i) {
    Scores& weights = dual_.scores.value;
    float max = -FLT_MAX;
#pragma unroll
    for (int j = 0; j < Scores::kLaneColumns; ++j) max = fmaxf(max, weights(i, j));
#pragma unroll
    for (int j = 0; j < Scores::kLaneColumns; ++j) weights(i, j) = fast_exp2((weights(i, j) - max) * kLog2E);
    return moments_of < kIsFloat<T>
               ? 2
               : 1 > (max, [&](auto visit) {
#pragma unroll
                   for (int j = 0; j < Scores::kLaneColumns; ++j) {
                     visit(weights(i, j), dual_.scores.tangent(i, j),
                           Dual<float>{dual_.grad_weights.value(i, j), dual_.grad_weights.tangent(i, j)});
                   }
                 });
  }

  /// Turns the scores into probabilities, and grad_weights into the scores' gradients.
  __device__ __forceinline__ void weigh(const Square& square) {
    const Extent extent = extent_of(params_.queries, square.index);
    TangentRow<float> rows[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int query = square.query_tile * kRows + row_in_square(i);
      if (query < extent.length) {
        rows[i] = arguments_.rows[params_.row_index(square.index, square.head, extent.start + query)];
      }
    }
    dual_.scores.value.for_each([&](float& score, int i, int j) {
      const Dual<float> probability = rows[i].probability(weight_of(score, rows[i].max), dual_.scores.tangent(i, j));
      set(dual_.scores, i, j, probability);
      set(dual_.grad_weights, i, j, rows[i].grad_score(probability, get(dual_.grad_weights, i, j)));
    });
  }

  /// Rounds the factors of the keyed rows, and then those of the valued ones, into shared memory.
  __device__ __forceinline__ void stage_weights() {
    if (arguments_.constants.softcap != 0) {
      dual_.scores.value.for_each(
          [&](float, int i, int j) { set(dual_.grad_weights, i, j, get(dual_.grad_weights, i, j) * slope_at(i, j)); });
      __syncthreads();  // the weights take the slopes' place
    }
    dual_.scores.value.for_each([&](float&, int i, int j) {
      if ((dual_.kept & dual_.bit_of(i, j)) == 0) set(dual_.scores, i, j, {});
    });
    const auto store = [&](int place, const Scores& values) {
      weights(place).store(values, Shape::warp_row(), Shape::warp_half() * (kRows / 2));
    };
    store(0, dual_.grad_weights.value);
    store(1, dual_.grad_weights.tangent);
    store(2, dual_.scores.value);
    store(3, dual_.scores.tangent);
  }

  /// Adds the tangent of the weights at `place` times `rows`, which are part of `tensor`.
  __device__ __forceinline__ void add_sums(Sums& sums, int place, const DualOf<typename Shape::Operand>& rows,
                                           const DualRows& tensor) const {
    const int terms = tensor.tangent.data != nullptr ? 2 : 1;
    const int column = Shape::warp_half() * (kStageColumns / 2);
#pragma unroll 1
    for (int term = 0; term < terms; ++term) {
      const Weights left = weights(place + 1 - term);
      const auto right = columns_of<Factor::right, Terms::apart>(term == 0 ? rows.value : rows.tangent, column);
      if (arguments_.list.over_keys) {
        multiply<T, kRows>(sums, columns_of<Factor::left, Terms::apart>(left, Shape::warp_row()), right);
      } else {
        multiply<T, kRows>(sums, rows_of<Factor::left>(left, Shape::warp_row()), right);
      }
    }
  }

  __device__ __forceinline__ Dual<float>& slope_at(int i, int j) const {
    return shared_.slopes[dual_.place_of(i, j)][threadIdx.x];
  }

  __device__ __forceinline__ Weights weights(int place) const {
    return {shared_address(shared_.weights) + place * Weights::kBytes};
  }

  __device__ __forceinline__ static Dual<float> get(const DualOf<Scores>& tile, int i, int j) {
    return {tile.value(i, j), tile.tangent(i, j)};
  }

  __device__ __forceinline__ static void set(DualOf<Scores>& tile, int i, int j, Dual<float> element) {
    tile.value(i, j) = element.value;
    tile.tangent(i, j) = element.tangent;
  }

  const TangentArguments& arguments_;
  const Params& params_;
  typename Shape::Shared& shared_;
  DualScores<kDType> dual_;
};

enum class Role : std::uint8_t { moments, sums, bias };

template <DType kDType, Role kRole>
__global__ void __launch_bounds__(DualShape<kDType>::kThreads)
    tangent_kernel(const __grid_constant__ TangentArguments arguments) {
  TangentBlock<kDType> block(arguments);
  if constexpr (kRole == Role::moments) block.write_moments();
  if constexpr (kRole == Role::sums) block.write_sums();
  if constexpr (kRole == Role::bias) block.write_bias();
}

template <DType kDType>
void run_kernels(TangentArguments& arguments, const Launch& launch) {
  using Shape = DualShape<kDType>;
  const Params& params = arguments.params;
  const auto run = [&](auto kernel, int64_t blocks) {
    launch_kernel(reinterpret_cast<const void*>(kernel), {blocks, Shape::kThreads, sizeof(typename Shape::Shared)},
                  arguments, launch, "running the mma.sync kernels for tangents");
  };
  prepare_tangents(arguments, launch);
  run(tangent_kernel<kDType, Role::moments>, arguments.list_tiles(false, Shape::kRows, launch.machine));
  for (const bool over_keys : {false, true}) {
    const int parts = ceil_div(summed_columns(params, arguments.sides[over_keys]), kHeldColumns);
    run(tangent_kernel<kDType, Role::sums>, arguments.list_tiles(over_keys, Shape::kRows, launch.machine) * parts);
  }
  if (const ScoreTensor& bias = arguments.tensors.gradients.bias; bias.data != nullptr && bias.key_stride != 0) {
    run(tangent_kernel<kDType, Role::bias>,
        ceil_div(params.keys.rows, Shape::kRows) *
            entries_along(ceil_div(params.queries.rows, Shape::kRows), bias.query_stride) *
            entries_along(params.queries.heads, bias.head_stride) * entries_along(params.batch, bias.batch_stride));
  }
  write_row_sums(arguments, launch);
}

class MmaTangents final : public TangentKernels {
 public:
  size_t workspace(const Params& params, const TangentTensors& tensors, const Machine& /*machine*/) const override {
    WorkspaceCursor workspace;
    const TangentArguments arguments(params, tensors, square_rows(params.dtype), workspace);
    return workspace.used();
  }

  void run(const Params& params, const TangentTensors& tensors, const Launch& launch) const override {
    WorkspaceCursor workspace(launch.workspace);
    TangentArguments arguments(params, tensors, square_rows(params.dtype), workspace);
    if (params.dtype == DType::bfloat16) run_kernels<DType::bfloat16>(arguments, launch);
    if (params.dtype == DType::float16) run_kernels<DType::float16>(arguments, launch);
    if (params.dtype == DType::float32) run_kernels<DType::float32>(arguments, launch);
  }
};

}  // namespace
}  // namespace gpu::mma

const TangentKernels& mma_tangents() {
  static const auto kernels = gpu::with_aligned_rows(std::make_unique<gpu::mma::MmaTangents>());
  return *kernels;
}

}  // namespace clearhead::detail
