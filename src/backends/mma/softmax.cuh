// Softmax over a warp's rows: one tile of keys at a time in the forward, and from saved statistics in the backward.
#pragma once

#include <cfloat>

#include "backends/mma/tiles.cuh"
#include "core/score.hpp"

namespace clearhead::detail::gpu::mma {

/// Up to this size of a row's maximum, one fused multiply-add both scales a score and subtracts the maximum. Its
/// error grows with the maximum, so larger ones are subtracted exactly.
inline constexpr float kModerateScore = 256;

/// A row after some or all of its keys.
struct PartialRow {
  float max;     // -FLT_MAX if it saw nothing
  float sum;     // of exp(score - max)
  float weight;  // turns the accumulated output into the sum of exp(score - max) * value
};

/// Weights are taken against a reference that trails each row's maximum, so that the output is rarely rescaled
/// (as in FlashAttention-4). With kScaled the scores arrive finished; otherwise `scale` is positive and still due.
/// T is the type that the weights are rounded to for their product.
template <class T, int kRows, bool kScaled>
class OnlineSoftmax {
 public:
  __device__ explicit OnlineSoftmax(float scale) : scale_(kScaled ? 1.0F : scale) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      lane_max_[i] = -kInfinity<float>;
      reference_[i] = -FLT_MAX;
    }
  }

  /// Turns scores into weights, and keeps `out` in step with them.
  template <class Scores, class Output>
  __device__ __forceinline__ void update(Scores& scores, Output& out) {
    scores.for_each([&](float score, int i, int) { lane_max_[i] = fmaxf(lane_max_[i], score); });
    bool outgrown = false;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) outgrown |= scaled(lane_max_[i]) > reference_[i] + kSlack;
    if (__any_sync(kWholeWarp, outgrown)) move_references(out);

    const bool exact = kScaled || huge_;
    if (exact) scores.for_each([&](float& score, int i, int) { score = scaled(score) - reference_[i]; });
    const float factor = exact ? kLog2E : scale_ * kLog2E;
    const float reference_factor = exact ? 0.0F : -kLog2E;
    scores.for_each([&](float& score, int i, int) {
      score = fast_exp2(kScaled ? score * factor : fmaf(score, factor, reference_[i] * reference_factor));
      lane_sum_[i] += score;
    });
    if constexpr (!kIsFloat<T>) {
      scores.for_each([&](float score, int i, int j) {
        if (j % 2 != 0) return;
        const float2 rounded = unpack_pair<T>(pack_pair<T>(score, scores(i, j + 1)));
        rounded_sum_[i] += rounded.x + rounded.y;
      });
    }
  }

  /// The whole warp calls this for each of a lane's rows.
  __device__ __forceinline__ PartialRow finish(int i) const {
    const float max = row_max(i);
    const float weight = fast_exp2((reference_[i] - max) * kLog2E);
    const float sum = sum_over_row(lane_sum_[i]);
    // The output is divided by what its weights really add up to, or their rounding would scale an offset of the
    // values.
    const float rounded = kIsFloat<T> ? 0 : sum_over_row(rounded_sum_[i]);
    return {max, sum * weight, rounded > 0 ? weight * __fdividef(sum, rounded) : weight};
  }

 private:
  static constexpr int kLaneRows = kRows / 8;
  static constexpr float kSlack = 5;  // weights stay under 150, far from any type's limit

  __device__ __forceinline__ float scaled(float score) const {
    return kScaled ? score : __fmul_rn(score, scale_);
  }
  __device__ __forceinline__ float row_max(int i) const {
    return fmaxf(scaled(max_over_row(lane_max_[i])), -FLT_MAX);
  }

  template <class Output>
  __device__ __forceinline__ void move_references(Output& out) {
    float shrink[kLaneRows];
    bool huge = false;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const float max = row_max(i);
      shrink[i] = fast_exp2((reference_[i] - max) * kLog2E);
      reference_[i] = max;
      lane_sum_[i] *= shrink[i];
      rounded_sum_[i] *= shrink[i];
      huge |= fabsf(max) > kModerateScore;
    }
    huge_ = __any_sync(kWholeWarp, huge);
    out.for_each([&](float& value, int i, int) { value *= shrink[i]; });
  }

  float scale_;
  float lane_max_[kLaneRows];
  float reference_[kLaneRows];
  float lane_sum_[kLaneRows] = {};
  float rounded_sum_[kLaneRows] = {};
  bool huge_ = true;
};

/// What the backward needs to know of a query.
struct alignas(16) SavedRow {
  RowStatistics<float> statistics;
  float delta;
  uint32_t dropout_word;
};

/// Starts fetching a row's saved values, or zeros unless `present`. It leaves dropout_word alone.
__device__ __forceinline__ void load_saved_row(SavedRow& row, const void* statistics, const float* delta, int64_t index,
                                               bool present) {
  copy_async<sizeof(row.statistics)>(shared_address(&row.statistics),
                                     static_cast<const RowStatistics<float>*>(statistics) + index, present);
  copy_async<sizeof(float)>(shared_address(&row.delta), delta + index, present);
}

/// Turns scores into probabilities. `rows` starts at the tile's first row, and kScaled is as for OnlineSoftmax.
template <bool kScaled, class Scores>
__device__ __forceinline__ void rebuild_probabilities(Scores& scores, const SavedRow* rows, float scale) {
  RowStatistics<float> statistics[Scores::kLaneRows];
  bool huge = false;
#pragma unroll
  for (int i = 0; i < Scores::kLaneRows; ++i) {
    statistics[i] = rows[Scores::row(i)].statistics;
    if (statistics[i].max == -kInfinity<float>) statistics[i].max = 0;
    huge |= fabsf(statistics[i].max) > kModerateScore;
  }

  const bool exact = kScaled || __any_sync(kWholeWarp, huge);
  if (exact) {
    scores.for_each([&](float& score, int i, int) {
      score = fminf((kScaled ? score : __fmul_rn(score, scale)) - statistics[i].max, 0.0F);
    });
  }
  const float factor = exact ? kLog2E : scale * kLog2E;
  scores.for_each([&](float& score, int i, int) {
    const float subtracted = statistics[i].log_sum + (exact ? 0.0F : statistics[i].max);
    score = fast_exp2(fmaf(score, factor, subtracted * -kLog2E));
  });
}

}  // namespace clearhead::detail::gpu::mma
