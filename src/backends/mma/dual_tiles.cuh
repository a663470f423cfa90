// A block's square of scores on dual numbers: its operands' way through shared memory, and its dot products.
//
// Operands pass in stages of 64 columns, so one kernel serves every head size. While one stage is multiplied, the next
// arrives. Each warp has 16 of the square's queries, and half of its keys.
#pragma once

#include "backends/gpu/tangent_work.cuh"
#include "backends/mma/scores.cuh"

namespace clearhead::detail::gpu::mma {

inline constexpr int kStageColumns = 64;

/// The side of the square.
constexpr int square_rows(DType dtype) {
  return dtype == DType::float32 ? 32 : 64;
}

struct Square {
  int index = -1;  // of the sequence; negative for none
  int head = 0;    // of the queries
  int query_tile = 0;
  int key_tile = 0;
  int key_head = 0;
  bool cut = false;  // by a mask
};

template <class Part>
struct DualOf {
  Part value;
  Part tangent;
};

template <DType kDType>
struct DualShape {
  using T = Element<kDType>;
  static constexpr int kRows = square_rows(kDType);
  static constexpr int kThreads = kRows / 16 * 2 * kWarpSize;

  using Operand = SharedTile<T, kRows, kStageColumns>;
  using Weights = SharedTile<T, kRows, kRows>;
  using Scores = WarpTile<16, kRows / 2>;
  using Sums = WarpTile<16, kStageColumns / 2>;

  struct Shared {
    std::byte stages[2][4][Operand::kBytes];
    union {
      std::byte weights[4][Weights::kBytes];
      Dual<float> slopes[kRows * kRows / kThreads][kThreads];  // of the softcap
      RowMoments<float> moments[kRows];
      float column_sums[kRows / 16][kRows];
    };
  };
  static_assert(sizeof(Shared) <= 99 * 1024, "every GPU has room for it");

  // Not by warp_index(), whose shuffle needs the whole warp.
  __device__ static int warp_row() { return static_cast<int>(threadIdx.x / (2 * kWarpSize) * 16); }
  __device__ static int warp_half() { return static_cast<int>(threadIdx.x / kWarpSize % 2); }
};

/// A square's stages are those of q and k, those of grad_out and v, and then the rows that its weights multiply: the
/// keyed and the valued ones of one side. Each holds two tiles with their tangents.
template <DType kDType>
class Stages {
  using Shape = DualShape<kDType>;
  using T = typename Shape::T;
  using Operand = typename Shape::Operand;

 public:
  struct Stage {
    DualOf<Operand> first;
    DualOf<Operand> second;
  };

  const int keyed_count;
  const int dot_count;

  /// The sums take `sum_count` stages, from column `first_summed` on.
  __device__ Stages(const TangentArguments& arguments, typename Shape::Shared& shared, int first_summed, int sum_count)
      : keyed_count(ceil_div(arguments.params.key_dim, kStageColumns)),
        dot_count(keyed_count + (arguments.tensors.grad_out.data == nullptr
                                     ? 0
                                     : ceil_div(arguments.params.value_dim, kStageColumns))),
        arguments_(arguments),
        address_(shared_address(shared.stages)),
        first_summed_(first_summed),
        count_(dot_count + sum_count) {}

  __device__ __forceinline__ void start(const Square& first) { fetch(first, 0); }

  /// Waits for a stage of `square`, and sends for the one after it.
  __device__ __forceinline__ Stage take(Square square, int number, const Square& next) {
    await_copies();
    const Stage arrived = stage();
    parity_ ^= 1;
    if (++number == count_) {
      square = next;
      number = 0;
    }
    fetch(square, number);
    return arrived;
  }

 private:
  __device__ __forceinline__ Operand tile(int place) const {
    return {address_ + (4 * parity_ + place) * Operand::kBytes};
  }
  __device__ __forceinline__ Stage stage() const { return {{tile(0), tile(1)}, {tile(2), tile(3)}}; }

  __device__ __forceinline__ void fetch(const Square square, int number) const {
    if (square.index < 0) return;
    const Params& params = arguments_.params;
    const bool sums = number >= dot_count;
    const int column = sums ? first_summed_ + (number - dot_count) * kStageColumns
                            : (number < keyed_count ? number : number - keyed_count) * kStageColumns;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool of_keys = sums ? !arguments_.list.over_keys : half == 1;
      const bool valued = sums ? half == 1 : number >= keyed_count;
      const DualRows& rows = valued ? arguments_.sides[of_keys].valued : arguments_.sides[of_keys].keyed;
      const Extent extent = extent_of(of_keys ? params.keys : params.queries, square.index);
      const int first = (of_keys ? square.key_tile : square.query_tile) * Shape::kRows;
      const int head = of_keys ? square.key_head : square.head;
      const auto load = [&](int place, const Rows& tensor) {
        if (tensor.data == nullptr && (sums || !of_keys)) return;  // the dot products read zeros for the keys' side
        tile(place).template load_async<Shape::kThreads>(
            {tensor.at<T>(square.index, head, extent.start + first) + column, tensor.row_stride,
             tensor.data != nullptr ? extent.length - first : 0,
             (valued ? params.value_dim : params.key_dim) - column});
      };
      load(2 * half, rows.value);
      load(2 * half + 1, rows.tangent);
    }
    commit_copies();
  }

  const TangentArguments& arguments_;
  const uint32_t address_;
  const int first_summed_;
  const int count_;
  int parity_ = 0;
};

/// A warp's part of a square.
template <DType kDType>
struct DualScores {
  using Shape = DualShape<kDType>;
  using Scores = typename Shape::Scores;

  DualOf<Scores> scores;  // a hidden one is -inf, and has no tangent
  DualOf<Scores> grad_weights;
  uint32_t kept;  // by dropout: a bit for each of the lane's scores

  __device__ static constexpr int place_of(int i, int j) { return 2 * j + i; }
  __device__ static constexpr uint32_t bit_of(int i, int j) { return 1U << place_of(i, j); }

  /// Under a softcap it calls keep_slope(slope, i, j).
  template <class KeepSlope>
  __device__ __forceinline__ void compute(const TangentArguments& arguments, Stages<kDType>& stages,
                                          const Square& square, const Square& next, KeepSlope keep_slope) {
    scores = {};
    for (int number = 0; number < stages.keyed_count; ++number) {
      add_dots(scores, stages.take(square, number, next), arguments.sides[0].keyed);
    }
    grad_weights = {};
    for (int number = stages.keyed_count; number < stages.dot_count; ++number) {
      add_dots(grad_weights, stages.take(square, number, next), arguments.sides[0].valued);
    }
    const Sequence sequence = sequence_of(arguments.params, square.index);
    const int first_query = square.query_tile * Shape::kRows + Shape::warp_row();
    const int first_key = square.key_tile * Shape::kRows + Shape::warp_half() * (Shape::kRows / 2);
    finish_scores(arguments, square, sequence, first_query, first_key, keep_slope);
    kept = ~0U;
    if (arguments.params.dropout.seed != nullptr) {
      drop(arguments, DropoutStream(arguments.params.dropout, square.index, square.head), first_query, first_key);
    }
  }

 private:
  __device__ __forceinline__ static void add_dots(DualOf<Scores>& dots, const typename Stages<kDType>::Stage& stage,
                                                  const DualRows& of_queries) {
    using T = typename Shape::T;
    const int first_key = Shape::warp_half() * (Shape::kRows / 2);
    const DualOf<RowsOperand<Factor::left, typename Shape::Operand>> left{{stage.first.value, Shape::warp_row()},
                                                                          {stage.first.tangent, Shape::warp_row()}};
    const DualOf<RowsOperand<Factor::right, typename Shape::Operand>> right{{stage.second.value, first_key},
                                                                            {stage.second.tangent, first_key}};
    // Shared memory bounds these products, so the three of them share their operands' loads.
    constexpr int kSteps = kStageColumns / (2 * kPerChunk<T>);
    constexpr int kUnrolled = kIsFloat<T> ? 1 : kSteps;
    const auto add = [&](auto with_left_tangent) {
#pragma unroll kUnrolled
      for (int step = 0; step < kSteps; ++step) {
        DualOf<uint32_t[4]> queries;
        left.value.load(queries.value, 0, step);
        if (with_left_tangent) left.tangent.load(queries.tangent, 0, step);
#pragma unroll
        for (int n = 0; n < Shape::kRows / 32; ++n) {
          DualOf<uint32_t[4]> keys;
          right.value.load(keys.value, n, step);
          right.tangent.load(keys.tangent, n, step);
          const auto multiply_into = [&](Scores& sum, const auto& of_left, const auto& of_right) {
            multiply_step<T>(sum.blocks[0][2 * n], sum.blocks[0][2 * n + 1], of_left, of_right);
          };
          multiply_into(dots.tangent, queries.value, keys.tangent);
          multiply_into(dots.value, queries.value, keys.value);
          if (with_left_tangent) multiply_into(dots.tangent, queries.tangent, keys.value);
        }
      }
    };
    of_queries.tangent.data != nullptr ? add(std::true_type{}) : add(std::false_type{});
  }

  template <class KeepSlope>
  __device__ __forceinline__ void finish_scores(const TangentArguments& arguments, const Square& square,
                                                const Sequence& sequence, int first_query, int first_key,
                                                KeepSlope keep_slope) {
    const auto place = place_in_head(square.index, sequence, square.head, first_query, first_key);
    const Params& params = arguments.params;
    const ScoreConstants& constants = arguments.constants;
    if (constants.softcap != 0) {
      scores.tangent.for_each([&](float& tangent, int i, int j) {
        const float factor = constants.scale_over_cap;
        const Dual<float> slope = softcap_slope(tanhf(scores.value(i, j) * factor), tangent * factor);
        keep_slope(slope, i, j);
        tangent *= slope.value;
      });
    }
    scores.tangent.for_each([&](float& tangent, int, int) { tangent = __fmul_rn(tangent, constants.scale); });
    if (arguments.tensors.along.bias.data != nullptr) add_bias(scores.tangent, arguments.tensors.along.bias, place);
    change_scores(scores.value, params, constants, place, false, IgnoreSlope{});
    if (square.cut) hide_masked(scores.value, params, square.index, sequence, square.head, first_query, first_key);
    hide_by_position(scores.value, Visibility(params.band, sequence), place);
    scores.tangent.for_each([&](float& tangent, int i, int j) {
      if (scores.value(i, j) == -kInfinity<float>) tangent = 0;
    });
  }

  __device__ __forceinline__ void drop(const TangentArguments& arguments, const DropoutStream& stream, int first_query,
                                       int first_key) {
    const uint32_t key_words = stream.key_word(first_key + lane_index());
    const uint32_t query_words[2] = {stream.query_word(first_query + Scores::row(0)),
                                     stream.query_word(first_query + Scores::row(1))};
    grad_weights.value.for_each([&](float& value, int i, int j) {
      const uint32_t key_word = __shfl_sync(kWholeWarp, key_words, Scores::column(j));
      const bool keeps = arguments.constants.dropout.keeps(query_words[i], key_word);
      const float factor = keeps ? arguments.constants.keep_scale : 0;
      value = __fmul_rn(value, factor);
      grad_weights.tangent(i, j) = __fmul_rn(grad_weights.tangent(i, j), factor);
      if (!keeps) kept &= ~bit_of(i, j);
    });
  }
};

}  // namespace clearhead::detail::gpu::mma
