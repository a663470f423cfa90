// The forward's running softmax over a thread's two rows.
#pragma once

#include "backends/hopper/scores.cuh"

namespace clearhead::detail::hopper {

__device__ __forceinline__ FinishedRow<float> with_sink(const FinishedRow<float>& row, float sink) {
  const float sum = row.normaliser == 0 ? 0 : expf(row.statistics.log_sum);
  FinishedRow<float> result = finish_row(row.statistics.max, sum, sink);
  result.normaliser *= sum * row.normaliser;
  return result;
}

/// Exponentials are taken against a reference, which is the row's maximum as of some earlier step. FlashAttention-4
/// moves it only when the maximum has outgrown it. Here most steps do not even look for the maximum: their sum shows
/// whether the reference was good enough, and if not the step is taken again.
class RunningSoftmax {
 public:
  __device__ __forceinline__ void reset() {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      reference_[h] = -kInfinity<float>;
      sum_[h] = 0;
      rounded_sum_[h] = 0;
    }
    unsettled_ = true;
  }

  /// Calls keep(block, values) with the exponentials of each block of 16 columns, perhaps twice over. Returns whether
  /// what was summed before has to shrink by `shrink`.
  template <int kColumns, class Keep>
  __device__ __forceinline__ bool update(Fragment<kColumns>& scores, float unit, bool exact, float (&shrink)[2],
                                         Keep keep) {
    bool moves = unsettled_;
    while (true) {
      if (moves) move_reference(scores, unit, exact, shrink);
      if (add_exponentials(
              scores, moves, [](float score) { return score; }, keep))
        return moves;
      moves = true;
    }
  }

  __device__ __forceinline__ bool settled() const {
    return !unsettled_;
  }

  /// For a settled softmax: replaces each score by change(score) on the way. If this fails, call update.
  template <int kColumns, class Change, class Keep>
  __device__ __forceinline__ bool try_update(Fragment<kColumns>& scores, Change change, Keep keep) {
    unsettled_ = !add_exponentials(scores, false, change, keep);
    return !unsettled_;
  }

  /// Until this is called, each step's weights also go to add_rounded; see probe.cuh.
  __device__ __forceinline__ void drop_rounded_sums() {
    rounded_sum_[0] = NAN;
  }
  __device__ __forceinline__ bool sums_rounded() const {
    return agreed(rounded_sum_[0] >= 0);
  }

  template <class T, int kColumns>
  __device__ __forceinline__ void add_rounded(const PackedFragment<kColumns>& weights) {
#pragma unroll
    for (int w = 0; w < weights.kSize; ++w) {
      const float2 pair = unpack_pair<T>(weights.words[w]);
      rounded_sum_[w % 2] += pair.x + pair.y;
    }
  }

  /// What corrects a row's normaliser for the rounding of its weights.
  __device__ __forceinline__ float exact_over_rounded(int h, float sum) const {
    const float rounded = sum_over_row(rounded_sum_[h]);
    return rounded > 0 ? sum / rounded : 1;
  }

  /// Each row's sum over all its columns.
  __device__ __forceinline__ void total(float (&sums)[2]) const {
    sums[0] = sum_over_row(sum_[0]);
    sums[1] = sum_over_row(sum_[1]);
  }

  /// Finishes the thread's upper or lower row. The normaliser applies to the output as summed against the reference.
  /// Unless `exact`, the reference may be below some scores, so the statistics get the log-sum-exp of the scores, which
  /// bounds them all.
  __device__ __forceinline__ FinishedRow<float> finish(bool lower, float sum, float unit, bool exact) const {
    const float reference = __fmul_rn(lower ? reference_[1] : reference_[0], unit);
    const bool is_maximum = exact || fabsf(reference * kLog2E) > 2 * kHugeExponent;
    const float log_sum = logf(sum);
    const float lse = reference + log_sum;
    const float bound = is_maximum ? reference : lse;
    if (sum == 0) return {{-kInfinity<float>, 0}, -kInfinity<float>, 0};
    return {{bound, (reference - bound) + log_sum}, lse, 1 / sum};
  }

 private:
  static constexpr float kLargestSum = 4096;  // keeps each exponential well inside float16's range

  /// Adds nothing and returns false if the reference proves too low.
  template <int kColumns, class Change, class Keep>
  __device__ __forceinline__ bool add_exponentials(Fragment<kColumns>& scores, bool at_maxima, Change change,
                                                   Keep keep) {
    float sums[2];
#pragma unroll
    for (int block = 0; block < kColumns / kBlockColumns; ++block) {
      float values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        scores[8 * block + i] = change(scores[8 * block + i]);
        values[i] = exp2f(fmaf(scores[8 * block + i], factor_, -offset_[half(i)]));
        sums[half(i)] = block == 0 && own_column(i) == 0 ? values[i] : sums[half(i)] + values[i];
      }
      keep(block, values);
    }
    if (__any_sync(kWholeWarp, !at_maxima && fmaxf(sums[0], sums[1]) > kLargestSum)) return false;
    sum_[0] += sums[0];
    sum_[1] += sums[1];
    return true;
  }

  /// Where the maxima are huge, or a row has seen nothing yet, this also subtracts them from the scores.
  template <int kColumns>
  __device__ __forceinline__ void move_reference(Fragment<kColumns>& scores, float unit, bool exact,
                                                 float (&shrink)[2]) {
    float maxima[4] = {reference_[0], scores[1], reference_[1], scores[3]};
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) maxima[i % 4] = fmaxf(maxima[i % 4], scores[i]);
    float base[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float previous = __fmul_rn(reference_[h], unit);
      reference_[h] = max_over_row(fmaxf(maxima[2 * h], maxima[2 * h + 1]));
      base[h] = reference_[h] == -kInfinity<float> ? 0 : __fmul_rn(reference_[h], unit);
      shrink[h] = exp2f((previous - base[h]) * kLog2E);
      sum_[h] *= shrink[h];
      rounded_sum_[h] *= shrink[h];
    }
    factor_ = unit * kLog2E;
    offset_[0] = reference_[0] * factor_;
    offset_[1] = reference_[1] * factor_;
    const bool huge = __any_sync(kWholeWarp, fmaxf(fabsf(offset_[0]), fabsf(offset_[1])) > kHugeExponent);
    unsettled_ = huge || exact;
    if (huge) {
      factor_ = kLog2E;
      offset_[0] = offset_[1] = 0;
#pragma unroll
      for (int i = 0; i < scores.kSize; ++i) scores[i] = __fmul_rn(scores[i], unit) - base[half(i)];
    }
  }

  float reference_[2];    // in the fragments' units; see CommonArguments::score_unit
  float sum_[2];          // over this thread's columns
  float rounded_sum_[2];  // the first is NaN once dropped
  float factor_;          // an exponential is exp2(value * factor_ - offset_)
  float offset_[2];
  bool unsettled_;  // the next step has to find the maxima
};

}  // namespace clearhead::detail::hopper
