// A softmax in which a row's bits depend on that row alone, in the order that invariance.hpp lays down. A warp's votes
// only skip work that would change nothing. It serves wgmma and mma.sync alike: both give a lane two rows of a 16-row
// block, as a flat array whose element i is in row i / 2 % 2 and column i / 4 * 8 + i % 2 of the lane's own.
#pragma once

#include <cfloat>

#include "backends/gpu/invariance.hpp"
#include "backends/gpu/pairs.cuh"
#include "backends/gpu/score_constants.hpp"
#include "backends/gpu/warp.cuh"

namespace clearhead::detail::gpu::invariant {

// Spelled as instructions, so that no compiler option or fusing can make two kernels round differently.

__device__ __forceinline__ float add(float a, float b) {
  asm("add.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

/// Exact if b is 1.
__device__ __forceinline__ float times(float a, float b) {
  asm("mul.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

/// Takes denormal numbers for zero, as the hopper kernels do throughout.
__device__ __forceinline__ float times_flushed(float a, float b) {
  asm("mul.rn.ftz.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ __forceinline__ float times_plus(float a, float b, float c) {
  asm("fma.rn.f32 %0, %0, %1, %2;" : "+f"(a) : "f"(b), "f"(c));
  return a;
}

__device__ __forceinline__ float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// exp(a - b), which is exactly 1 where they are equal.
__device__ __forceinline__ float relative_weight(float a, float b) {
  return power_of_two(times(add(a, -b), kLog2E));
}

__device__ __forceinline__ float logarithm(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return times(x, 0.6931471805599453F);
}

__device__ __forceinline__ float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ constexpr int row_of(int i) {
  return i / 2 % 2;
}

template <class T>
inline constexpr uint32_t kPairOfOnes = kIsBfloat16<T> ? 0x3F803F80U : 0x3C003C00U;

/// Beyond this size, the rounding of a reference would show in a fused multiply-add, so it is subtracted first.
inline constexpr float kHugeScore = 700;

/// What turns dot products into scores in the hopper kernels, whose backward has to round them as the forward does.
struct QuickScores {
  const ScoreConstants& constants;
  bool scales_early;  // by an odd scale, which leaves the scores in a unit of 1
  bool has_alibi;

  __device__ __forceinline__ QuickScores(const ScoreConstants& given, bool early, bool alibi)
      : constants(given), scales_early(early), has_alibi(alibi) {}

  /// alibi_slope, with the division that the hopper kernels are compiled to.
  __device__ __forceinline__ static float slope(const Params& params, int sequence, int head, float unit) {
    const float limit = times_flushed(params.steepest_slope, lesser(unit, 1.0F));
    float slope = greater(lesser(head_value(params.alibi_slopes, sequence, head, 0.0F), limit), -limit);
    asm("div.approx.ftz.f32 %0, %0, %1;" : "+f"(slope) : "f"(unit));
    return slope;
  }

  /// `slopes` are in the scores' unit. `corners` are the distances from each row to the lane's first key of the tile,
  /// and `first` is where these scores start in the tile.
  template <int kCount>
  __device__ __forceinline__ void change(float* scores, const float (&slopes)[2], const float (&corners)[2],
                                         float first = 0) const {
    if (constants.softcap != 0) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        asm("tanh.approx.f32 %0, %1;" : "=f"(scores[i]) : "f"(times_flushed(scores[i], constants.scale_over_cap)));
      }
    }
    if (scales_early) {
      const float early_unit = constants.softcap != 0 ? constants.softcap : constants.scale;
#pragma unroll
      for (int i = 0; i < kCount; ++i) scores[i] = times_flushed(scores[i], early_unit);
    }
    if (has_alibi) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const float distance = add(corners[row_of(i)], -(first + static_cast<float>(i / 4 * 8 + i % 2)));
        scores[i] = times_plus(-slopes[row_of(i)], fabsf(distance), scores[i]);
      }
    }
  }
};

/// How two results of a row come together.
struct Fold {
  float kept;
  float added;

  /// The last step gives a zero one sign, whether or not empty segments follow.
  __device__ __forceinline__ float operator()(float total, float part) const {
    return add(times_plus(total, kept, times(part, added)), 0.0F);
  }

  __device__ __forceinline__ float4 operator()(const float4& total, const float4& part) const {
    return {(*this)(total.x, part.x), (*this)(total.y, part.y), (*this)(total.z, part.z), (*this)(total.w, part.w)};
  }
};

/// A row's sums over some of its keys. A weight is exp(score - reference).
struct alignas(16) RowSums {
  float reference = -FLT_MAX;
  float sum = 0;
  float rounded_sum = 0;  // divides the output, or the weights' rounding would scale what the values share
  float max = -kInfinity<float>;

  /// Returns how the outputs have to follow.
  __device__ __forceinline__ Fold take_in(const RowSums& part) {
    const float both = fmaxf(reference, part.reference);
    const Fold fold{relative_weight(reference, both), relative_weight(part.reference, both)};
    *this = {both, fold(sum, part.sum), fold(rounded_sum, part.rounded_sum), fmaxf(max, part.max)};
    return fold;
  }

  /// Unless `knows_max`, the statistics get the log-sum-exp of the scores, which bounds them all. A huge reference is
  /// the maximum in any case.
  __device__ __forceinline__ FinishedRow<float> finish(float sink, bool knows_max) const {
    if (sum == 0) return {{-kInfinity<float>, 0}, sink, 0};
    const float top = fmaxf(reference, sink);
    const float shrink = relative_weight(reference, top);
    const float total = times_plus(sum, shrink, sink > reference ? 1 : relative_weight(sink, top));
    const float log_total = logarithm(total);
    const float share = sink == -kInfinity<float> ? 1 : times(times(sum, shrink), reciprocal(total));
    const float bound = knows_max                           ? max
                        : fabsf(reference) > 2 * kHugeScore ? reference
                                                            : add(reference, logarithm(sum));
    return {{bound, add(add(top, -bound), log_total)}, add(top, log_total), times(share, reciprocal(rounded_sum))};
  }
};

/// A weight is exp2(score * factor - offset).
struct Exponents {
  float factor[2];
  float offset[2];
};

/// Of a lane's scores in its two rows.
template <int kCount>
__device__ __forceinline__ float2 lane_maxima(const float* scores) {
  float maxima[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
  for (int i = 4; i < kCount; ++i) maxima[i % 4] = fmaxf(maxima[i % 4], scores[i]);
  return {fmaxf(maxima[0], maxima[1]), fmaxf(maxima[2], maxima[3])};
}

/// A tile's weights are summed in this many parts, so that as many warps can share it.
inline constexpr int kTileParts = 4;

/// Makes a part's weights a left factor of type T. Returns their sums before rounding.
template <class T, int kCount>
__device__ __forceinline__ float2 weigh_part(uint32_t* words, const float* scores, const Exponents& exponents) {
  float sums[2];
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    const int h = row_of(i);
    const float first = power_of_two(times_plus(scores[i], exponents.factor[h], -exponents.offset[h]));
    const float second = power_of_two(times_plus(scores[i + 1], exponents.factor[h], -exponents.offset[h]));
    if constexpr (std::is_same_v<T, float>) {
      words[i / 4 * 4 + h] = __float_as_uint(first);
      words[i / 4 * 4 + h + 2] = __float_as_uint(second);
    } else {
      words[i / 2] = pack_pair<T>(first, second);
    }
    sums[h] = i < 4 ? add(first, second) : add(add(sums[h], first), second);
  }
  return {sums[0], sums[1]};
}

template <int kParts = kTileParts, class SumsOf>
__device__ __forceinline__ float2 sum_of_parts(SumsOf sums_of) {
  float2 sums = sums_of(0);
#pragma unroll
  for (int part = 1; part < kParts; ++part) {
    const float2 next = sums_of(part);
    sums = {add(sums.x, next.x), add(sums.y, next.y)};
  }
  return sums;
}

/// weigh_part for a whole tile.
template <class T, int kCount>
__device__ __forceinline__ float2 weigh_tile(uint32_t* words, const float* scores, const Exponents& exponents) {
  constexpr int kPartCount = greater(kCount / kTileParts, 4);
  return sum_of_parts<kCount / kPartCount>([&](int part) {
    return weigh_part<T, kPartCount>(words + part * kPartCount * sizeof(T) / 4, scores + part * kPartCount, exponents);
  });
}

/// A lane's two rows over one segment. A row's reference moves to its maximum once that is kSlack ahead, as in
/// FlashAttention-4, or ahead at all if it is huge. Scores are in a positive `unit`.
template <bool kAllHuge>
class SegmentSoftmax {
 public:
  __device__ __forceinline__ void reset() { *this = {}; }

  /// Whether a tile may be weighed by the usual exponents without being followed.
  __device__ __forceinline__ bool settled() const { return !__any_sync(kWholeWarp, is_huge(0) || is_huge(1)); }

  __device__ __forceinline__ Exponents usual_exponents(float unit) const {
    const float factor = times(unit, kLog2E);
    return {{factor, factor}, {times(reference_[0], kLog2E), times(reference_[1], kLog2E)}};
  }

  __device__ __forceinline__ void note(float2 maxima) {
    lane_max_[0] = fmaxf(lane_max_[0], maxima.x);
    lane_max_[1] = fmaxf(lane_max_[1], maxima.y);
  }

  /// Moves the references for a tile whose maxima are noted. Returns whether the output so far has to be multiplied by
  /// `shrink`.
  template <int kCount>
  __device__ __forceinline__ bool follow(float* scores, float unit, Exponents& exponents, float (&shrink)[2]) {
    bool moves = false;
#pragma unroll
    for (int h = 0; h < 2; ++h) moves |= is_huge(h) || outgrows(h, times_flushed(lane_max_[h], unit));
    exponents = usual_exponents(unit);
    if (!__any_sync(kWholeWarp, moves)) return false;

#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float max = row_max(h, unit);
      const float reference = outgrows(h, max) ? max : reference_[h];
      shrink[h] = relative_weight(reference_[h], reference);
      reference_[h] = reference;
      sum_[h] = times(sum_[h], shrink[h]);
    }
    exponents = usual_exponents(unit);
    if (!settled()) subtract_huge_references<kCount>(scores, unit, exponents);
    return true;
  }

  /// Of a tile that was not followed: false only if that would have moved no reference.
  __device__ __forceinline__ static bool may_outgrow(float2 sums) {
    return !(sums.x <= kHarmlessSum && sums.y <= kHarmlessSum);
  }

  __device__ __forceinline__ void add_tile(float2 sums) {
    sum_[0] = add(sum_[0], sums.x);
    sum_[1] = add(sum_[1], sums.y);
  }

  /// The whole warp calls this. The maximum is that of the tiles that were followed. The sum stands in for the
  /// rounded one, which is a product of the weights with ones, and which the caller keeps beside its output.
  __device__ __forceinline__ RowSums close(int h, float unit) const {
    const float sum = reduce_lanes<1, kRowLanes>(sum_[h], add);
    return {reference_[h], sum, sum, row_max(h, unit)};
  }

 private:
  static constexpr float kSlack = 8;           // keeps each weight well inside float16's range
  static constexpr float kHarmlessSum = 2900;  // under exp(kSlack) by more than any rounding

  /// So is the reference of a row that has seen nothing.
  __device__ __forceinline__ bool is_huge(int h) const {
    return kAllHuge || fabsf(reference_[h]) > kHugeScore;
  }

  __device__ __forceinline__ bool outgrows(int h, float max) const {
    return max > add(reference_[h], is_huge(h) ? 0 : kSlack);
  }

  __device__ __forceinline__ float row_max(int h, float unit) const {
    return times_flushed(max_over_row(lane_max_[h]), unit);
  }

  template <int kCount>
  __device__ __forceinline__ void subtract_huge_references(float* scores, float unit, Exponents& exponents) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (is_huge(row_of(i))) scores[i] = add(times_flushed(scores[i], unit), -reference_[row_of(i)]);
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      if (!is_huge(h)) continue;
      exponents.factor[h] = kLog2E;
      exponents.offset[h] = 0;
    }
  }

  float reference_[2] = {-FLT_MAX, -FLT_MAX};
  float lane_max_[2] = {-kInfinity<float>, -kInfinity<float>};
  float sum_[2] = {};  // over this lane's columns
};

using Softmax = SegmentSoftmax<false>;

/// For float32, where the rounding of any reference would show.
using ExactSoftmax = SegmentSoftmax<true>;

template <int kCount>
__device__ __forceinline__ void shrink_output(float* output, const float (&shrink)[2]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) output[i] = times(output[i], shrink[row_of(i)]);
}

/// A lane's part of a row's result in memory: its four values of each 16 columns, and then the RowSums, kStep apart.
/// With a step of kRowLanes, the row's lanes fill stored_row_floats(kColumns) floats between them.
template <int kColumns, int kStep = kRowLanes>
struct StoredRow {
  static constexpr int kBlocks = kColumns / 16;

  float4* first;

  __device__ __forceinline__ RowSums sums() const {
    const float4 four = __ldcg(first + kBlocks * kStep);
    return {four.x, four.y, four.z, four.w};
  }

  __device__ __forceinline__ void store_sums(const RowSums& sums) const {
    __stcg(first + kBlocks * kStep, float4{sums.reference, sums.sum, sums.rounded_sum, sums.max});
  }

  /// `h` is the row's place in the output.
  __device__ __forceinline__ void store_values(const float* output, int h) const {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const float* x = output + 8 * block + 2 * h;
      __stcg(first + block * kStep, float4{x[0], x[1], x[4], x[5]});
    }
  }

  /// Replaces a segment's output and sums with their fold onto the stored ones.
  __device__ __forceinline__ void fold_into(float* output, int h, RowSums& of_segment) const {
    RowSums total = sums();
    const Fold fold = total.take_in(of_segment);
    of_segment = total;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      float* x = output + 8 * block + 2 * h;
      const float4 both = fold(__ldcg(first + block * kStep), float4{x[0], x[1], x[4], x[5]});
      x[0] = both.x;
      x[1] = both.y;
      x[4] = both.z;
      x[5] = both.w;
    }
  }
};

}  // namespace clearhead::detail::gpu::invariant
