// The output and its tangent in one pass: six products for each step, where the forward alone has two.
//
// With w = exp(score - reference), the output is the sum of w v, and its tangent that of w (v's tangent) +
// w (score's tangent - the LSE's tangent) v. The LSE's tangent is known only at the end. So the sum is taken about a
// centre that trails it, as the reference trails the maximum, and moving the centre subtracts a multiple of the output.
#pragma once

#include <cfloat>

#include "backends/gpu/remainders.cuh"
#include "backends/hopper/tangents/options.cuh"

namespace clearhead::detail::hopper {

/// The running softmax of a thread's two rows, and the running mean of their scores' tangents.
template <class T>
class DualSoftmax {
 public:
  __device__ __forceinline__ explicit DualSoftmax(float scale) : scale_(scale) {}

  /// Turns dot products into weights. Returns whether the references moved; then `recentre` has to follow.
  template <int kColumns>
  __device__ __forceinline__ bool exponentiate(Fragment<kColumns>& dots) {
    float maxima[4] = {lane_max_[0], dots[1], lane_max_[1], dots[3]};
#pragma unroll
    for (int i = 0; i < dots.kSize; ++i) maxima[i % 4] = fmaxf(maxima[i % 4], dots[i]);
    bool outgrown = false;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      lane_max_[h] = fmaxf(maxima[2 * h], maxima[2 * h + 1]);
      outgrown |= scaled(lane_max_[h]) > reference_[h] + kSlack;
    }
    const bool moves = agreed(outgrown);
    if (moves) move_references();

    if (huge_) {
#pragma unroll
      for (int i = 0; i < dots.kSize; ++i) dots[i] = scaled(dots[i]) - reference_[half(i)];
    }
    const float factor = huge_ ? kLog2E : scale_ * kLog2E;
    const float offsets[2] = {huge_ ? 0 : reference_[0] * -kLog2E, huge_ ? 0 : reference_[1] * -kLog2E};
#pragma unroll
    for (int i = 0; i < dots.kSize; ++i) dots[i] = exp2f(fmaf(dots[i], factor, offsets[half(i)]));
    return moves;
  }

  /// Brings the sums so far to the new references, and to the means of the tangents with this step's.
  template <int kColumns, int kDim>
  __device__ __forceinline__ void recentre(const DualFragment<kColumns>& step, DualFragment<kDim>& output) {
    float sums[2];
    float moments[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      sums[h] = sum_[h] *= shrink_[h];
      moments[h] = moment_[h] *= shrink_[h];
      rounded_sum_[h] *= shrink_[h];
    }
#pragma unroll
    for (int i = 0; i < step.value.kSize; ++i) {
      sums[half(i)] += step.value[i];
      moments[half(i)] += step.value[i] * distance(step.tangent[i], half(i));
    }
    float shift[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      shift[h] = mean(sum_over_row(moments[h]), sum_over_row(sums[h]));
      centre_[h] += shift[h];
      moment_[h] -= shift[h] * sum_[h];
    }
#pragma unroll
    for (int i = 0; i < output.value.kSize; ++i) {
      output.value[i] *= shrink_[half(i)];
      output.tangent[i] = output.tangent[i] * shrink_[half(i)] - shift[half(i)] * output.value[i];
    }
  }

  /// Turns the dot products' tangents into the weights', and adds the step to the rows' sums.
  template <int kColumns>
  __device__ __forceinline__ void weigh_tangents(DualFragment<kColumns>& step) {
#pragma unroll
    for (int i = 0; i < step.value.kSize; ++i) {
      step.tangent[i] = step.value[i] * distance(step.tangent[i], half(i));
      sum_[half(i)] += step.value[i];
      moment_[half(i)] += step.tangent[i];
    }
#pragma unroll
    for (int i = 0; i < step.value.kSize; i += 2) {
      const float2 rounded = unpack_pair<T>(pack_pair<T>(step.value[i], step.value[i + 1]));
      rounded_sum_[half(i)] += rounded.x + rounded.y;
    }
  }

  struct Row {
    RowMoments<float> keys;
    float weight;  // turns the sums against the reference into those against the maximum
    float centre;
  };

  /// The whole warp calls this.
  __device__ __forceinline__ Row finish(int h) const {
    const float max = row_max(h);
    const float weight = exp2f((reference_[h] - max) * kLog2E);
    const float sum = sum_over_row(sum_[h]);
    const float exact_over_rounded = mean(sum, sum_over_row(rounded_sum_[h]));  // see forward/probe.cuh
    return {
        {max, sum * weight, centre_[h] + mean(sum_over_row(moment_[h]), sum)}, weight * exact_over_rounded, centre_[h]};
  }

 private:
  /// float16 has no range to spare for weights above 1, since they multiply tangents of any size.
  static constexpr float kSlack = kIsBfloat16<T> ? 4 : 0;

  /// Up to this size of a reference, one fused multiply-add both scales a score and subtracts it.
  static constexpr float kModerateScore = 256;

  __device__ __forceinline__ float scaled(float dot) const {
    return __fmul_rn(dot, scale_);
  }
  __device__ __forceinline__ float distance(float dot_tangent, int h) const {
    return fmaf(dot_tangent, scale_, -centre_[h]);
  }
  __device__ __forceinline__ float row_max(int h) const {
    return fmaxf(scaled(max_over_row(lane_max_[h])), -FLT_MAX);
  }
  __device__ __forceinline__ static float mean(float moment, float sum) {
    return sum == 0 ? 0 : moment / sum;
  }

  __device__ __forceinline__ void move_references() {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float max = row_max(h);
      shrink_[h] = exp2f((reference_[h] - max) * kLog2E);
      reference_[h] = max;
    }
    huge_ = agreed(fmaxf(fabsf(reference_[0]), fabsf(reference_[1])) > kModerateScore);
  }

  const float scale_;
  float lane_max_[2] = {-kInfinity<float>, -kInfinity<float>};  // of the dot products
  float reference_[2] = {-FLT_MAX, -FLT_MAX};
  float centre_[2] = {};
  float sum_[2] = {};     // of this thread's weights
  float moment_[2] = {};  // of their distances from the centre
  float rounded_sum_[2] = {};
  float shrink_[2];
  bool huge_ = true;
};

/// The LSE, the statistics and the remainders of one of a thread's rows, as a plain forward leaves them.
template <class Block>
__device__ __forceinline__ void write_saved_row(const Block& block, int64_t index, const FinishedRow<float>& row, int h,
                                                const Fragment<Block::kDim>& output, float factor) {
  const ForwardTensors& forward = block.arguments.tensors.forward;
  if (first_column() == 0) {
    static_cast<float*>(forward.lse)[index] = row.lse;
    static_cast<RowStatistics<float>*>(forward.statistics)[index] = row.statistics;
  }
#pragma unroll
  for (int left = 0; left < Block::kDim; left += kRemainderGroup) {
    if (left >= forward.remainders.pitch) break;
    lane_remainders(forward.remainders, index)[left / kRemainderGroup * kRowLanes] =
        group_remainders<typename Block::T>([&](int j) {
          const int i = left / 2 + 4 * j + 2 * h;
          return float2{output[i] * factor, output[i + 1] * factor};
        });
  }
}

template <class Block>
__device__ __forceinline__ void write_forward_results(const Block& block, const DualSoftmax<typename Block::T>& softmax,
                                                      DualFragment<Block::kDim>& output) {
  const Params& params = block.arguments.params;
  const TangentTensors& tensors = block.arguments.tensors;
  const RowMoments<float> sink = sink_moments<float>(params, tensors.along, block.own.index, block.own.head);
  float factors[2];
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const auto row = softmax.finish(h);
    const FinishedRow<float> finished = finish_row(row.keys.max, row.keys.sum, sink.max);
    const float lse_tangent = merged(row.keys, sink).score_tangent;
    factors[h] = finished.normaliser * row.weight * block.arguments.constants.keep_scale;
#pragma unroll
    for (int i = 0; i < output.value.kSize; ++i) {
      if (half(i) == h) output.tangent[i] -= (lse_tangent - row.centre) * output.value[i];
    }
    if (block.own_row(h) >= block.own_extent().length) continue;
    const int64_t index =
        params.row_index(block.own.index, block.own.head, block.own_extent().start + block.own_row(h));
    if (first_column() == 0) static_cast<float*>(tensors.lse_tangent)[index] = lse_tangent;
    if (tensors.forward.lse != nullptr) write_saved_row(block, index, finished, h, output.value, factors[h]);
  }
  block.write(tensors.forward.out, params.value_dim, output.value, factors[0], factors[1]);
  block.write(tensors.out_tangent, params.value_dim, output.tangent, factors[0], factors[1]);
}

template <class Block>
__device__ __forceinline__ void compute_forward(const Block& block) {
  using T = typename Block::T;
  constexpr int kKeys = Block::kStepRows;
  const int row = Block::group_row();
  DualSoftmax<T> softmax(Block::kGeneral ? 1 : block.arguments.constants.scale);
  DualFragment<Block::kDim> output{};
  block.await_own_rows();

  block.for_each_step([&](const TangentStep& step) {
    // 1. The dot products. Plain ones are exponentiated while their tangents are still being multiplied.
    const ScoreOptions<Block> options(block, step);
    DualFragment<kKeys> scores;
    Block::start_dots(scores, block.shared.kept[0], row, block.await_entry(2 * step.n));
    if constexpr (Block::kGeneral) {
      await_products<0>(scores.value, scores.tangent);
      options.finish(scores);
    } else {
      await_products<2>(scores.value);
      block.hide(scores.value, step.first);
    }
    const bool moved = softmax.exponentiate(scores.value);
    pin(scores.value);
    await_products<0>(scores.tangent);
    block.shared.ring.release(2 * step.n);

    // 2. The weights and their tangents.
    if (moved) softmax.recentre(scores, output);
    softmax.weigh_tangents(scores);
    if (block.drops()) Block::drop(scores, block.draw_kept(step.head, step.first));
    PackedFragment<kKeys> weights;
    PackedFragment<kKeys> weight_tangents;
    pack<T>(weights, scores.value);
    pack<T>(weight_tangents, scores.tangent);

    // 3. The sums.
    const auto& values = block.await_entry(2 * step.n + 1);
    pin(weights);
    pin(weight_tangents);
    pin(output.value);
    pin(output.tangent);
    multiply<T>(output.value, weights, columns_of(values.value), true);
    multiply<T>(output.tangent, weights, columns_of(values.tangent), true);
    multiply<T>(output.tangent, weight_tangents, columns_of(values.value), true);
    await_products<0>(output.value, output.tangent, weights, weight_tangents);
    block.shared.ring.release(2 * step.n + 1);
  });
  write_forward_results(block, softmax, output);
}

}  // namespace clearhead::detail::hopper
