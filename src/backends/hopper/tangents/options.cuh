// From a step's dot products to scores, each with its tangent, in either orientation: softcap, bias, ALiBi and masks.
#pragma once

#include "backends/hopper/tangents/block.cuh"

namespace clearhead::detail::hopper {

/// Only the general variant has any of them. No step may fuse with the next: each kernel must round a score alike.
template <class Block>
class ScoreOptions {
  using Scores = Fragment<Block::kStepRows>;
  static constexpr bool kOverKeys = Block::kOverKeys;

 public:
  /// Comes before the step's products, while there are registers to spare.
  __device__ __forceinline__ ScoreOptions(const Block& block, const TangentStep& step)
      : block_(block), params_(block.arguments.params), step_(step) {
    if constexpr (Block::kGeneral) {
      if (step.cut) visible_ = mask_bits();
    }
  }

  /// Also hides by position.
  __device__ __forceinline__ void finish(DualFragment<Block::kStepRows>& dots) const {
    const gpu::ScoreConstants& constants = block_.arguments.constants;
    if (Block::kGeneral && constants.softcap != 0) {
#pragma unroll
      for (int i = 0; i < Scores::kSize; ++i) {
        float tanh;
        asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(dots.value[i] * constants.scale_over_cap));
        const float slope = softcap_slope(tanh, 0.0F).value;
        dots.set(i, {__fmul_rn(constants.softcap, tanh), dots.tangent[i] * constants.scale * slope});
      }
    } else {
#pragma unroll
      for (int i = 0; i < Scores::kSize; ++i) {
        dots.set(i, {__fmul_rn(dots.value[i], constants.scale), dots.tangent[i] * constants.scale});
      }
    }
    if constexpr (Block::kGeneral) {
      if (params_.bias.data != nullptr) add_bias(dots.value, params_.bias);
      if (params_.alibi_slopes.data != nullptr) add_alibi(dots.value);
      if (step_.cut) {
#pragma unroll
        for (int i = 0; i < Scores::kSize; ++i) {
          if ((visible_ >> i & 1U) == 0) dots.value[i] = -kInfinity<float>;
        }
      }
    }
    block_.hide(dots.value, step_.first);
    if (const ScoreTensor& bias = block_.arguments.tensors.along.bias; Block::kGeneral && bias.data != nullptr) {
      add_bias(dots.tangent, bias);
#pragma unroll
      for (int i = 0; i < Scores::kSize; ++i) {
        if (dots.value[i] == -kInfinity<float>) dots.tangent[i] = 0;
      }
    }
  }

 private:
  __device__ __forceinline__ int own_row(int h) const {
    return lesser(block_.own_row(h), block_.own_extent().length - 1);
  }
  __device__ __forceinline__ int streamed_row(int offset) const {
    return lesser(step_.first + offset, block_.extent(!kOverKeys).length - 1);
  }

  template <class Element, class Convert>
  __device__ __forceinline__ void add_elements(Scores& scores, const ScoreTensor& tensor, Convert convert) const {
    const auto* corner = static_cast<const Element*>(tensor.data) + tensor.offset(block_.own.index, step_.head, 0, 0);
    const int64_t own_stride = kOverKeys ? tensor.key_stride : tensor.query_stride;
    const int64_t streamed_stride = kOverKeys ? tensor.query_stride : tensor.key_stride;
    const Element* rows[2] = {corner + own_row(0) * own_stride, corner + own_row(1) * own_stride};
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) {
      const Element element = __ldg(rows[half(i)] + streamed_row(first_column() + column(i)) * streamed_stride);
      scores[i] = __fadd_rn(scores[i], convert(element));
    }
  }

  __device__ __forceinline__ void add_bias(Scores& scores, const ScoreTensor& bias) const {
    if (bias.dtype == DType::float32) {
      add_elements<float>(scores, bias, [](float value) { return value; });
    } else {
      add_elements<typename Block::T>(scores, bias, [](auto value) { return static_cast<float>(value); });
    }
  }

  __device__ __forceinline__ void add_alibi(Scores& scores) const {
    const float slope = alibi_slope(params_, block_.own.index, step_.head);
    const int shift = block_.own.sequence.shift();
    const int distance = block_.own_row(0) - step_.first - first_column() + (kOverKeys ? -shift : shift);
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) {
      scores[i] = __fadd_rn(scores[i], alibi(slope, static_cast<float>(distance + 8 * half(i) - column(i))));
    }
  }

  /// The mask's bits of one query, or under ranges of one key, for the other side's rows from `first` on.
  __device__ __forceinline__ uint64_t mask_line(int member, int first) const {
    const int corner = first - first % 64;
    if (!params_.mask_lists.given()) {
      const gpu::PackedBooleans& booleans = block_.arguments.mask.booleans;
      return booleans.at(block_.own.index, step_.head, corner)[int64_t{member} * booleans.query_stride] >> first % 64;
    }
    const MaskView view(params_.mask_lists, block_.own.index, block_.own.sequence, step_.head);
    return view.by_key() ? view.queries_of(member, first) : view.keys_of(member, corner) >> first % 64;
  }

  /// A bit for each of the thread's elements.
  __device__ __forceinline__ uint32_t mask_bits() const {
    static_assert(Scores::kSize <= 32, "they fit in a word");
    uint32_t bits = 0;
    if ((params_.mask_lists.ranges != nullptr) == kOverKeys) {
#pragma unroll 1
      for (int h = 0; h < 2; ++h) {
        const uint64_t line = mask_line(own_row(h), step_.first) >> first_column();
#pragma unroll
        for (int i = 0; i < Scores::kSize; i += 4)
          bits |= (static_cast<uint32_t>(line >> column(i)) & 3U) << (i + 2 * h);
      }
      return bits;
    }
    // Each lane fetches a column of the warp's rows, and hands it round.
#pragma unroll 1
    for (int part = 0; part < Block::kStepRows / kWarpSize; ++part) {
      const auto line = static_cast<uint32_t>(
          mask_line(streamed_row(part * kWarpSize + lane_index()), block_.own_row(0) / kWarpRows * kWarpRows));
#pragma unroll
      for (int i = 0; i < kWarpSize / 2; ++i) {
        const uint32_t own = __shfl_sync(kWholeWarp, line, first_column() + column(i)) >> lane_index() / kRowLanes;
        bits |= (own >> 8 * half(i) & 1U) << (i + part * (kWarpSize / 2));
      }
    }
    return bits;
  }

  const Block& block_;
  const Params& params_;
  const TangentStep step_;
  uint32_t visible_ = 0;
};

/// The softcap's derivative, from a finished score and its tangent. These kernels add nothing to a capped score.
__device__ __forceinline__ Dual<float> slope_at(Dual<float> score, float over_cap) {
  const float tanh = fmaxf(score.value * over_cap, -1.0F);  // a hidden one is -inf
  return {softcap_slope(tanh, 0.0F).value, -2 * tanh * score.tangent * over_cap};
}

}  // namespace clearhead::detail::hopper
