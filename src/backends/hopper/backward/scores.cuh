// The backward's arithmetic between its products. Fragments have keys as rows and queries as columns.
#pragma once

#include "backends/hopper/backward/shared_memory.cuh"
#include "backends/hopper/ptx/wgmma.cuh"
#include "backends/hopper/scores.cuh"

namespace clearhead::detail::hopper {

template <class Shared>
struct BackwardScores {
  using T = typename Shared::T;
  using Scores = Fragment<Shared::kQueries>;
  using Packed = PackedFragment<Shared::kQueries>;
  static constexpr int kBlocks = QueryBlocks::kPerTile;
  static constexpr bool kInProducts = Shared::kSubtractsInProducts;
  static constexpr bool kReadsOffsetsEarly = Shared::kKeyDim <= 128;
  /// Then `drop` finishes what `rebuild` begins, beside the product that gives the weights' gradients.
  static constexpr bool kDropsLate = Shared::kHalves && always_drops(Shared::kVariant);
  /// Then `rebuild` leaves the second half of `kept` to pack_second_half, which can have the first one's registers.
  static constexpr bool kKeepsByHalves = Shared::kHalves && kInProducts;

  Shared& shared;
  const BackwardArguments& arguments;
  int first_key;  // of this warpgroup, within the tile

  /// Shared memory answers slowly while a product reads it, so these are read ahead of the products.
  struct Early {
    uint32_t flags;
    uint32_t huge_rows;  // of one block of queries, by lane
    float slope;
    int tile;
    VisibleBits<Shared::kQueries> visible;
    Four<float> offsets[kBlocks];
  };

  __device__ __forceinline__ void read_flags(Early& early, uint32_t step) const {
    const Notes& notes = shared.notes_of(step);
    const uint32_t own = threadIdx.x % kBlocks;
    early.flags = notes.step.flags[threadIdx.x % 2];
    if constexpr (kInProducts) {
      early.huge_rows = notes.blocks[own].rows[own].values[3];
    } else {
      early.huge_rows = notes.blocks[own].huge_rows;
    }
    early.tile = notes.step.tile;
    if constexpr (Shared::kGeneral) early.slope = notes.blocks[0].alibi_slope;
  }

  /// What the product that gives the scores adds; see multiply.
  __device__ __forceinline__ auto less_offsets(uint32_t step) const { return addend(TermPicker::kOffsets, step); }

  /// And the one that gives the weights' gradients.
  __device__ __forceinline__ auto less_deltas(uint32_t step) const { return addend(TermPicker::kDeltas, step); }

  __device__ __forceinline__ void read_visible(Early& early, uint32_t step) const {
    if (takes_masks(Shared::kVariant))
      early.visible.template read<Shared::kKeys / kGroupRows>(arguments.mask, step, early.flags);
  }

  __device__ __forceinline__ void read_offsets(Early& early, uint32_t step) const {
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) early.offsets[b] = own_offsets(shared.notes_of(step).blocks[b]);
  }

  __device__ __forceinline__ void draw_key_words(uint32_t (&words)[2], const WorkItem& item) const {
    if (!drops<Shared::kVariant>(arguments)) return;
    const DropoutStream stream(arguments.params.dropout, item.index, 0);
    const int position = item.sequence.placement.key_position + item.tile * Shared::kKeys + first_key + first_row();
    words[0] = stream.key_word(position);
    words[1] = stream.key_word(position + 8);
  }

  /// Rebuilds the probabilities from the dot products in `weights`. `kept` gets them after dropout. `weights` gets
  /// them times the softcap's slope, with the sign set where dropped.
  __device__ __forceinline__ void rebuild(Scores& weights, Packed& kept, uint32_t n, uint32_t step, Early& early,
                                          const uint32_t (&key_words)[2]) const {
    const bool irregular =
        agreed((early.flags & (Step::kCut | Step::kMasked | Edges::kBits)) != 0 || early.huge_rows != 0);
    if (!Shared::kGeneral || arguments.softcap == 0) {
      rebuild_any<false>(weights, kept, shared.items[n], step, early, key_words, irregular);
    } else if (arguments.only_caps && !irregular) {
      if constexpr (!kReadsOffsetsEarly) read_offsets(early, step);
      rebuild_capped(weights, kept, early, arguments.score_unit * kLog2E);
    } else {
      rebuild_any<true>(weights, kept, shared.items[n], step, early, key_words, irregular);
    }
    pin(weights);
    if (!kDropsLate) pin<0, kKeptAtOnce>(kept);
  }

  __device__ __forceinline__ static void pack_second_half(Packed& kept, const Scores& weights) {
#pragma unroll
    for (int w = kKeptAtOnce; w < Packed::kSize; ++w) kept.words[w] = pack_pair<T>(weights[2 * w], weights[2 * w + 1]);
    pin<kKeptAtOnce>(kept);
  }

  struct QueryWords {
    Four<uint32_t> fours[kBlocks];
  };

  __device__ __forceinline__ QueryWords read_query_words(uint32_t step) const {
    QueryWords words{};
    if constexpr (takes_dropout(Shared::kVariant)) {
#pragma unroll
      for (int b = 0; b < kBlocks; ++b)
        words.fours[b] = shared.notes_of(step).blocks[b].dropout_words.fours[threadIdx.x % 4];
    }
    return words;
  }

  /// See kDropsLate.
  __device__ __forceinline__ void drop(Scores& weights, Packed& kept, const QueryWords& query_words,
                                       const uint32_t (&key_words)[2]) const {
    mark_dropped(weights, query_words, key_words);
    pack<T, true>(kept, weights);
    pin(kept);
    pin(weights);
  }

  /// As many of a step's deltas as there are registers for ahead of time.
  struct EarlyDeltas {
    static constexpr int kCount = Shared::kKeyDim == 128 ? 2 : Shared::kKeyDim < 128 && !Shared::kGeneral ? 4 : 0;
    Four<float> fours[greater(kCount, 1)];
  };

  __device__ __forceinline__ EarlyDeltas read_deltas(uint32_t step) const {
    EarlyDeltas deltas;
#pragma unroll
    for (int b = 0; b < EarlyDeltas::kCount; ++b) deltas.fours[b] = own_deltas(shared.notes_of(step).blocks[b]);
    return deltas;
  }

  /// The gradient of the dot products, short of the factor scale * keep_scale.
  template <class Weights>
  __device__ __forceinline__ void differentiate(Packed& grad_scores, const Weights& weights, Scores& grad_weights,
                                                uint32_t step, const EarlyDeltas& deltas = {}) const {
    if (drops<Shared::kVariant>(arguments)) {
      combine(grad_scores, weights, grad_weights, step, deltas, [](float weight, float gradient, float delta) {
        return fmaf(__saturatef(weight), gradient, -fabsf(weight) * delta);
      });
    } else {
      combine(grad_scores, weights, grad_weights, step, deltas, [](float weight, float gradient, float delta) {
        return weight * (kInProducts ? gradient : gradient - delta);
      });
    }
    pin(grad_scores);
  }

  /// Makes a step's score gradients available to the products for the query gradient.
  __device__ __forceinline__ void share(const Packed& grad_scores, uint32_t step) const {
    store_packed(shared.grad_scores_of(step), lane_offset(first_key + warp_first_row()), grad_scores);
  }

  __device__ __forceinline__ void announce(uint32_t step) const {
    publish_shared_stores();
    shared.grad_scores_ring.filled[step % 2].warp_arrives();
  }

 private:
  using Notes = typename Shared::StepNotes;
  static constexpr int kKeptAtOnce = Packed::kSize / (kKeepsByHalves ? 2 : 1);

  __device__ __forceinline__ auto addend(TermPicker::Part part, uint32_t step) const {
    if constexpr (kInProducts) {
      return shared.picker.pick(part, shared.notes_of(step).blocks);
    } else {
      return false;
    }
  }

  // What is left to subtract from this thread's columns of a block.
  __device__ __forceinline__ static Four<float> own_offsets(const QueryTerms& /*terms*/) {
    return {};
  }
  __device__ __forceinline__ static Four<float> own_deltas(const QueryTerms& /*terms*/) {
    return {};
  }
  __device__ __forceinline__ static Four<float> own_offsets(const QueryBlock& block) {
    return block.offset.fours[threadIdx.x % 4];
  }
  __device__ __forceinline__ static Four<float> own_deltas(const QueryBlock& block) {
    return block.delta.fours[threadIdx.x % 4];
  }

  __device__ __forceinline__ static float slope_of(float tanh) {
    return softcap_from_tanh(tanh, 1.0F).slope;
  }

  template <bool kCapped>
  __device__ __forceinline__ void rebuild_any(Scores& weights, Packed& kept, const WorkItem& item, uint32_t step,
                                              Early& early, const uint32_t (&key_words)[2], bool irregular) const {
    const Notes& notes = shared.notes_of(step);
    const auto block = [&](int tile) -> ScoreBlock<true, Shared::kQueries> {
      return {arguments, item, notes.step.head, item.tile * Shared::kKeys + first_key, tile * Shared::kQueries};
    };
    const auto add_terms = [&] {
      block(early.tile).template add_terms<T>(weights, early.slope, shared.bias, first_key, shared.bias_ring, step);
    };
    if constexpr (kCapped) {
      block(early.tile).cap(weights);
      // There are no registers for the slopes but those that `kept` is about to take.
#pragma unroll
      for (int w = 0; w < Packed::kSize; ++w) {
        kept.words[w] = pack_pair<__half>(slope_of(weights[2 * w]), slope_of(weights[2 * w + 1]));
      }
      add_terms();
    } else if constexpr (Shared::kGeneral) {
      if (arguments.only_alibi) {
        block(early.tile).add_alibi(weights, early.slope);
      } else if (arguments.changes_scores) {
        add_terms();
        if constexpr (kReadsOffsetsEarly) read_offsets(early, step);  // again, so that their registers were free
      }
    }

    float factor = arguments.score_unit * kLog2E;
    if (irregular) {
      if (__any_sync(kWholeWarp, early.huge_rows != 0)) {
        subtract_maxima(weights, notes, item, arguments.score_unit);
        factor = kLog2E;
      }
      if (takes_masks(Shared::kVariant) && agreed(early.flags & Step::kMasked)) early.visible.hide(weights);
      if (agreed(early.flags & Step::kCut)) {
        block(notes.step.tile).hide(weights);
      } else if (!Shared::kGeneral) {
        hide_edges<true>(weights, Edges::of(early.flags), {Shared::kQueries, Shared::kKeys}, first_key);
      }
    }

#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      const Four<float> offsets = kReadsOffsetsEarly && !kCapped ? early.offsets[b] : own_offsets(notes.blocks[b]);
#pragma unroll
      for (int i = 8 * b; i < 8 * b + 8; ++i) weights[i] = exp2f(fmaf(weights[i], factor, -for_element(offsets, i)));
    }
    if constexpr (kDropsLate) return;
    if (drops<Shared::kVariant>(arguments)) mark_dropped(weights, read_query_words(step), key_words);

#pragma unroll
    for (int w = 0; w < kKeptAtOnce; ++w) {
      const float2 slopes = kCapped ? unpack_pair<__half>(kept.words[w]) : float2{};
      kept.words[w] = pack_pair<T, true>(weights[2 * w], weights[2 * w + 1]);
      if constexpr (kCapped) {
        weights[2 * w] *= slopes.x;
        weights[2 * w + 1] *= slopes.y;
      }
    }
  }

  /// A whole tile with nothing but a softcap.
  __device__ __forceinline__ void rebuild_capped(Scores& weights, Packed& kept, const Early& early,
                                                 float factor) const {
#pragma unroll
    for (int w = 0; w < Packed::kSize; ++w) {
      float probabilities[2];
#pragma unroll
      for (int i = 2 * w; i < 2 * w + 2; ++i) {
        const float tanh = capped(arguments, weights[i]);
        probabilities[i % 2] = exp2f(fmaf(tanh, factor, -for_element(early.offsets[i / 8], i)));
        weights[i] = probabilities[i % 2] * slope_of(tanh);
      }
      kept.words[w] = pack_pair<T>(probabilities[0], probabilities[1]);
    }
  }

  __device__ __forceinline__ static float2 pair_at(const Scores& weights, int i) {
    return {weights[i], weights[i + 1]};
  }
  __device__ __forceinline__ static float2 pair_at(const Packed& weights, int i) {
    return unpack_pair<T>(weights.words[i / 2]);
  }

  template <class Weights, class Rule>
  __device__ __forceinline__ void combine(Packed& result, const Weights& weights, Scores& gradients, uint32_t step,
                                          const EarlyDeltas& deltas, Rule rule) const {
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
      const auto delta = b < EarlyDeltas::kCount ? deltas.fours[b] : own_deltas(shared.notes_of(step).blocks[b]);
#pragma unroll
      for (int i = 8 * b; i < 8 * b + 8; i += 2) {
        const float2 pair = pair_at(weights, i);
        result.words[i / 2] = pack_pair<T>(rule(pair.x, gradients[i], for_element(delta, i)),
                                           rule(pair.y, gradients[i + 1], for_element(delta, i + 1)));
      }
    }
  }

  // Columns count from first_column().
  __device__ __forceinline__ static bool is_huge(const QueryBlock& block, int column) {
    return (block.huge_rows >> first_column() & 1U << column) != 0;
  }
  __device__ __forceinline__ static bool is_huge(const QueryTerms& terms, int column) {
    return (terms.rows[first_column() + column].values[3] & QueryTerms::kHuge) != 0;
  }

  /// The clamp keeps a probability at most 1 even if this product was rounded unlike the forward's.
  __device__ __forceinline__ void subtract_maxima(Scores& scores, const Notes& notes, const WorkItem& item,
                                                  float unit) const {
    const RowStatistics<float>* statistics =
        arguments.sources.statistics +
        arguments.params.row_index(item.index, notes.step.head,
                                   item.sequence.queries.start + notes.step.tile * Shared::kQueries + first_column());
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) {
      scores[i] = __fmul_rn(scores[i], unit);
      if (is_huge(notes.blocks[i / 8], column(i) % kBlockColumns)) {
        scores[i] = fminf(scores[i] - statistics[column(i)].max, 0);
        if (kInProducts) scores[i] -= statistics[column(i)].log_sum;
      }
    }
  }

  __device__ __forceinline__ void mark_dropped(Scores& weights, const QueryWords& query_words,
                                               const uint32_t (&key_words)[2]) const {
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) {
      const bool keeps = arguments.dropout.keeps(for_element(query_words.fours[i / 8], i), key_words[half(i)]);
      weights[i] = keeps ? weights[i] : -weights[i];
    }
  }
};

}  // namespace clearhead::detail::hopper
