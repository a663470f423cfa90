// The tangent of the backward. core/tangent_math.hpp has the formulas. A block's own rows are the rows of its
// fragments, so one that keeps keys has its scores transposed, and no weight passes through shared memory.
#pragma once

#include <cfloat>

#include "backends/hopper/tangents/options.cuh"

namespace clearhead::detail::hopper {

/// One step's scores and grad_weight, each with its tangent.
template <class Block>
struct DualScores {
  DualFragment<Block::kStepRows> scores;
  DualFragment<Block::kStepRows> grad_weights;
  uint64_t kept;  // by dropout

  __device__ __forceinline__ void compute(const Block& block, int row, const TangentStep& step) {
    const ScoreOptions<Block> options(block, step);
    Block::start_dots(scores, block.shared.kept[0], row, block.await_entry(2 * step.n));
    Block::start_dots(grad_weights, block.shared.kept[1], row, block.await_entry(2 * step.n + 1),
                      block.arguments.maps[0][1].has_tangent);
    await_products<0>(scores.value, scores.tangent, grad_weights.value, grad_weights.tangent);
    options.finish(scores);
    if (block.drops()) {
      kept = block.draw_kept(step.head, step.first);
      Block::drop(grad_weights, kept, block.arguments.constants.keep_scale);
    }
  }
};

template <class Block>
__device__ __forceinline__ void compute_moments(const Block& block) {
  constexpr int kSize = Fragment<Block::kStepRows>::kSize;
  const int row = Block::group_row();
  RowMoments<float> moments[2];
  block.await_own_rows();

  block.for_each_step([&](const TangentStep& step) {
    DualScores<Block> dual;
    dual.compute(block, row, step);
    block.shared.ring.release(2 * step.n);
    block.shared.ring.release(2 * step.n + 1);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float max = -FLT_MAX;
#pragma unroll
      for (int i = 0; i < kSize; ++i) max = half(i) == h ? fmaxf(max, dual.scores.value[i]) : max;
      const auto for_keys = [&](auto visit) {
#pragma unroll
        for (int i = 0; i < kSize; ++i) {
          if (half(i) != h) continue;
          visit(exp2f((dual.scores.value[i] - max) * kLog2E), dual.scores.tangent[i], dual.grad_weights[i]);
        }
      };
      moments[h] = merged(moments[h], moments_of<1>(max, for_keys));
    }
  });

  RowMoments<float> own = gpu::merged_over_row(moments[0]);
  const RowMoments<float> lower = gpu::merged_over_row(moments[1]);
  const int h = lane_index() % kRowLanes;
  if (h == 1) own = lower;
  if (h >= 2 || block.own_row(h) >= block.own_extent().length) return;
  gpu::write_tangent_row(block.arguments, own, block.own.index, block.own.head,
                         block.own_extent().start + block.own_row(h));
}

/// The TangentRow of each of a thread's elements. A block that keeps queries has two for good. Otherwise each lane
/// fetches some of a step's, and hands them round.
template <class Block>
class RowsOfElements {
 public:
  __device__ __forceinline__ explicit RowsOfElements(const Block& block) : block_(block) {
    if constexpr (!Block::kOverKeys) {
      rows_[0] = fetch(block.own.head, block.own_row(0));
      rows_[1] = fetch(block.own.head, block.own_row(1));
    }
  }

  __device__ __forceinline__ void open_step(int head, int first_query) {
#pragma unroll
    for (int part = 0; Block::kOverKeys && part < kCount; ++part) {
      rows_[part] = fetch(head, first_query + part * kWarpSize + lane_index());
    }
  }

  __device__ __forceinline__ TangentRow<float> of(int i) const {
    if constexpr (!Block::kOverKeys) return rows_[half(i)];
    const TangentRow<float>& held = rows_[column(i) / kWarpSize];
    const auto get = [&](float value) {
      return __shfl_sync(kWholeWarp, value, first_column() + column(i) % kWarpSize);
    };
    return {
        get(held.max), get(held.normaliser), {get(held.delta.value), get(held.delta.tangent)}, get(held.lse_tangent)};
  }

 private:
  static constexpr int kCount = Block::kOverKeys ? Block::kStepRows / kWarpSize : 2;

  __device__ __forceinline__ TangentRow<float> fetch(int head, int query) const {
    const Extent& extent = block_.own.sequence.queries;
    const int row = extent.start + lesser(query, extent.length - 1);
    return block_.arguments.rows[block_.arguments.params.row_index(block_.own.index, head, row)];
  }

  const Block& block_;
  TangentRow<float> rows_[kCount];
};

/// The results of the block's own side: each is the tangent of a sum of weights times the other side's rows.
template <class Block>
__device__ __forceinline__ void compute_sums(const Block& block) {
  using T = typename Block::T;
  constexpr int kRows = Block::kStepRows;
  const TangentArguments& arguments = block.arguments;
  const gpu::SideTensors& side = arguments.sides[Block::kOverKeys];
  const int row = Block::group_row();
  RowsOfElements<Block> rows(block);
  Fragment<Block::kDim> keyed_sums{};
  Fragment<Block::kDim> valued_sums{};
  block.await_own_rows();

  block.for_each_step([&](const TangentStep& step) {
    // 1. The dot products.
    DualScores<Block> dual;
    rows.open_step(step.head, step.first);
    dual.compute(block, row, step);

    // 2. Scores become probabilities, and grad_weight the dot products' gradient.
    const float softcap = arguments.constants.softcap;
    const auto weigh = [&](int i, const TangentRow<float>& of_query) {
      const Dual<float> probability =
          of_query.probability(gpu::weight_of(dual.scores.value[i], of_query.max), dual.scores.tangent[i]);
      Dual<float> grad = of_query.grad_score(probability, dual.grad_weights[i]);
      if (Block::kGeneral && softcap != 0) grad = grad * slope_at(dual.scores[i], 1 / softcap);
      dual.grad_weights.set(i, grad);
      dual.scores.set(i, probability);
    };
#pragma unroll
    for (int i = 0; i < dual.scores.value.kSize; ++i) {
      if (half(i) == 1) continue;
      const TangentRow<float> of_upper = rows.of(i);
      weigh(i, of_upper);
      weigh(i + 2, Block::kOverKeys ? of_upper : rows.of(i + 2));
    }
    if (block.drops()) Block::drop(dual.scores, dual.kept);
    PackedFragment<kRows> factors[4];
    pack<T>(factors[0], dual.grad_weights.tangent);
    pack<T>(factors[1], dual.grad_weights.value);
    pack<T>(factors[2], dual.scores.tangent);
    pack<T>(factors[3], dual.scores.value);

    // 3. The sums.
    const auto& keyed = block.entry(2 * step.n);
    const auto& valued = block.entry(2 * step.n + 1);
#pragma unroll
    for (auto& factor : factors) pin(factor);
    pin(keyed_sums);
    pin(valued_sums);
    multiply<T>(keyed_sums, factors[0], columns_of(keyed.value), true);
    multiply<T>(keyed_sums, factors[1], columns_of(keyed.tangent), true);
    if (side.valued_result.data != nullptr) {
      multiply<T>(valued_sums, factors[2], columns_of(valued.value), true);
      if (arguments.maps[!Block::kOverKeys][1].has_tangent) {
        multiply<T>(valued_sums, factors[3], columns_of(valued.tangent), true);
      }
    }
    await_products<0>(keyed_sums, valued_sums, factors[0], factors[1], factors[2], factors[3]);
    block.shared.ring.release(2 * step.n);
    block.shared.ring.release(2 * step.n + 1);
  });

  const gpu::ScoreConstants& constants = arguments.constants;
  block.write(side.keyed_result, arguments.params.key_dim, keyed_sums, constants.scale, constants.scale);
  block.write(side.valued_result, arguments.params.value_dim, valued_sums, constants.keep_scale, constants.keep_scale);
}

}  // namespace clearhead::detail::hopper
