// From a warp's tile of dot products to scores: softcap, bias, ALiBi, visibility and masks.
#pragma once

#include "backends/gpu/score_constants.hpp"
#include "backends/mma/tiles.cuh"
#include "core/score.hpp"
#include "core/visibility.hpp"
#include "masks/view.hpp"

namespace clearhead::detail::gpu::mma {

/// What one row of a tile stands for.
struct ScoreRow {
  int head;
  int query;
};

/// Where a warp's tile of scores lies. row_at(i) describes the lane's i-th row, and always names a real query:
/// rows past the end repeat the last one.
template <class RowAt>
struct ScorePlace {
  int sequence;
  int first_key;
  int keys;  // in the sequence, at least 1
  int shift;
  RowAt row_at;
};

/// The place of a tile whose rows are consecutive queries of one head.
__device__ __forceinline__ auto place_in_head(int index, const Sequence& sequence, int head, int first_query,
                                              int first_key) {
  const int last_query = sequence.queries.length - 1;
  const auto row_at = [=](int i) { return ScoreRow{head, lesser(first_query + WarpTile<16, 8>::row(i), last_query)}; };
  return ScorePlace<decltype(row_at)>{index, first_key, sequence.keys.length, sequence.shift(), row_at};
}

/// Calls visit(score, element) with each score's element of a mask or a bias. Keys past the end repeat the last one.
template <class Element, class Scores, class Place, class Visit>
__device__ __forceinline__ void for_each_element(Scores& scores, const ScoreTensor& tensor, const Place& place,
                                                 Visit visit) {
  const int first_key = place.first_key + Scores::first_column();
  const Element* rows[Scores::kLaneRows];
#pragma unroll
  for (int i = 0; i < Scores::kLaneRows; ++i) {
    const ScoreRow row = place.row_at(i);
    rows[i] = static_cast<const Element*>(tensor.data) + tensor.offset(place.sequence, row.head, row.query, 0);
  }

  if constexpr (sizeof(Element) <= sizeof(float)) {
    struct alignas(2 * sizeof(Element)) Pair {
      Element first;
      Element second;
    };
    const auto first_element = static_cast<int64_t>(reinterpret_cast<std::uintptr_t>(tensor.data) / sizeof(Element));
    const bool in_pairs = tensor.key_stride == 1 && place.first_key + 4 * Scores::kLaneColumns <= place.keys &&
                          ((first_element | tensor.batch_stride | tensor.head_stride | tensor.query_stride) & 1) == 0;
    if (in_pairs) {
      scores.for_each([&](float& score, int i, int j) {
        if (j % 2 != 0) return;
        const Pair pair = *reinterpret_cast<const Pair*>(rows[i] + first_key + Scores::column_step(j));
        visit(score, pair.first);
        visit(scores(i, j + 1), pair.second);
      });
      return;
    }
  }
  scores.for_each([&](float& score, int i, int j) {
    visit(score, rows[i][lesser(first_key + Scores::column_step(j), place.keys - 1) * tensor.key_stride]);
  });
}

template <class Scores, class Place>
__device__ __forceinline__ void add_bias(Scores& scores, const ScoreTensor& bias, const Place& place) {
  if (bias.dtype == DType::float32) {
    for_each_element<float>(scores, bias, place, [](float& score, float value) { score += value; });
  } else if (bias.dtype == DType::float64) {
    for_each_element<double>(scores, bias, place, [](float& score, double value) { score += narrow<float>(value); });
  } else {
    const bool brain = bias.dtype == DType::bfloat16;
    for_each_element<std::uint16_t>(scores, bias, place, [brain](float& score, std::uint16_t bits) {
      score += brain ? from_bfloat16(bits) : from_float16(bits);
    });
  }
}

template <class Scores, class Place>
__device__ __forceinline__ void add_alibi(Scores& scores, const Params& params, const Place& place) {
  float slope[Scores::kLaneRows];
  int distance[Scores::kLaneRows];
#pragma unroll
  for (int i = 0; i < Scores::kLaneRows; ++i) {
    const ScoreRow row = place.row_at(i);
    slope[i] = alibi_slope(params, place.sequence, row.head);
    distance[i] = row.query + place.shift - place.first_key - Scores::first_column();
  }
  scores.for_each([&](float& score, int i, int j) {
    score = __fadd_rn(score, alibi(slope[i], static_cast<float>(distance[i] - Scores::column_step(j))));
  });
}

/// Scales and caps dot products, and calls keep_slope(slope, i, j) with the cap's derivative. No step here or above
/// may fuse with the next: each pass must round a score alike, or huge scores would miss their saved maximum.
template <class Scores, class KeepSlope>
__device__ __forceinline__ void scale_and_cap(Scores& scores, const ScoreConstants& constants, KeepSlope keep_slope) {
  if (constants.softcap == 0) {
    scores.for_each([&](float& score, int i, int j) {
      score = __fmul_rn(score, constants.scale);
      keep_slope(1.0F, i, j);
    });
    return;
  }
  scores.for_each([&](float& score, int i, int j) {
    const Capped<float> capped = softcap_from_tanh(tanhf(score * constants.scale_over_cap), constants.softcap);
    score = __fadd_rn(capped.score, 0.0F);
    keep_slope(capped.slope, i, j);
  });
}

template <class Scores, class Place>
__device__ __forceinline__ void hide_by_position(Scores& scores, const Visibility& visibility, const Place& place) {
  Range seen[Scores::kLaneRows];
  const int first_key = place.first_key + Scores::first_column();
#pragma unroll
  for (int i = 0; i < Scores::kLaneRows; ++i) {
    const Range keys = visibility.keys_of(place.row_at(i).query);
    seen[i] = {keys.begin - first_key, keys.end - first_key};
  }
  scores.for_each([&](float& score, int i, int j) {
    if (!seen[i].contains(Scores::column_step(j))) score = -kInfinity<float>;
  });
}

template <class Scores, class Place>
__device__ __forceinline__ void hide_by_mask(Scores& scores, const ScoreTensor& mask, const Place& place) {
  for_each_element<std::uint8_t>(scores, mask, place, [](float& score, std::uint8_t keep) {
    if (keep == 0) score = -kInfinity<float>;
  });
}

/// For a tile of consecutive queries of one head. Its keys start at a multiple of their count.
template <class Scores>
__device__ __forceinline__ void hide_by_lists(Scores& scores, const MaskLists& lists, int index,
                                              const Sequence& sequence, int head, int first_query, int first_key) {
  constexpr int kRows = Scores::kLaneRows;
  constexpr int kColumns = Scores::kLaneColumns;
  static_assert(kRows <= 4 && kColumns <= 16, "a tile's queries fit 32 bits, and its keys one of the mask's words");
  using Bits = std::conditional_t<kRows * kColumns <= 32, uint32_t, uint64_t>;
  const MaskView view(lists, index, sequence, head);
  Bits kept = 0;
  if (view.by_key()) {
#pragma unroll 2
    for (int j = 0; j < kColumns; ++j) {
      const int key = lesser(first_key + Scores::column(j), sequence.keys.length - 1);
      const auto queries = static_cast<uint32_t>(view.queries_of(key, first_query + Scores::first_row()));
#pragma unroll
      for (int i = 0; i < kRows; ++i) kept |= Bits{queries >> Scores::row_step(i) & 1U} << (i * kColumns + j);
    }
  } else {
#pragma unroll 1
    for (int i = 0; i < kRows; ++i) {
      const int query = lesser(first_query + Scores::row(i), sequence.queries.length - 1);
      const uint64_t keys =
          view.keys_of(query, first_key - first_key % 64) >> (first_key % 64 + Scores::first_column());
#pragma unroll
      for (int j = 0; j < kColumns; j += 2) {
        kept |= (static_cast<Bits>(keys >> Scores::column_step(j)) & 3U) << (i * kColumns + j);
      }
    }
  }
  scores.for_each([&](float& score, int i, int j) {
    if ((kept >> (i * kColumns + j) & 1U) == 0) score = -kInfinity<float>;
  });
}

/// For either kind of mask.
template <class Scores>
__device__ __forceinline__ void hide_masked(Scores& scores, const Params& params, int index, const Sequence& sequence,
                                            int head, int first_query, int first_key) {
  if (params.mask_lists.given()) {
    hide_by_lists(scores, params.mask_lists, index, sequence, head, first_query, first_key);
  } else {
    hide_by_mask(scores, params.mask, place_in_head(index, sequence, head, first_query, first_key));
  }
}

/// Calls visit(value, kept) for each value of a tile. key_words starts at the tile's first key.
template <class Scores, class QueryWord, class Visit>
__device__ __forceinline__ void for_each_dropout_decision(Scores& scores, const DropoutRule& rule, QueryWord query_word,
                                                          const uint32_t* key_words, Visit visit) {
  const auto* pairs = reinterpret_cast<const uint2*>(key_words + Scores::first_column());
  scores.for_each([&](float& value, int i, int j) {
    const uint2 pair = pairs[Scores::column_step(j) / 2];
    visit(value, rule.keeps(query_word(i), j % 2 == 0 ? pair.x : pair.y));
  });
}

/// Everything that makes a score of a dot product, except for hiding by position or by a Mask. `masked` applies the
/// booleans.
template <class Scores, class Place, class KeepSlope>
__device__ __forceinline__ void change_scores(Scores& scores, const Params& params, const ScoreConstants& constants,
                                              const Place& place, bool masked, KeepSlope keep_slope) {
  scale_and_cap(scores, constants, keep_slope);
  if (params.bias.data != nullptr) add_bias(scores, params.bias, place);
  if (params.alibi_slopes.data != nullptr) add_alibi(scores, params, place);
  if (masked) hide_by_mask(scores, params.mask, place);
}

struct IgnoreSlope {
  __device__ void operator()(float /*slope*/, int /*i*/, int /*j*/) const {}
};

}  // namespace clearhead::detail::gpu::mma
