// The forward's arithmetic between its two products: from a step's dot products to the weights of its values.
#pragma once

#include "backends/hopper/forward/shared_memory.cuh"
#include "backends/hopper/forward/softmax.cuh"
#include "backends/hopper/ptx/wgmma.cuh"

namespace clearhead::detail::hopper {

/// One warpgroup's 64 queries, through the steps of one item after another.
template <class Shared>
class ForwardRows {
  using T = typename Shared::T;
  static constexpr int kKeys = Shared::kKeys;
  static constexpr bool kGeneral = Shared::kGeneral;

 public:
  __device__ __forceinline__ ForwardRows(Shared& shared, const ForwardArguments& arguments, int group)
      : shared_(shared), arguments_(arguments), group_(group), unit_(arguments.score_unit) {}

  /// After the item's last step.
  __device__ __forceinline__ const RunningSoftmax& close_item(uint32_t n) {
    if (softmax_.sums_rounded()) [[unlikely]] {
      probed(n).wait(n / ItemQueue::kSlots);
      if (!agreed(shared_.items[n].sums_rounded)) softmax_.drop_rounded_sums();
    }
    return softmax_;
  }

  /// Whether the step that was weighed or skipped last ended its item.
  __device__ __forceinline__ bool item_ended() const { return last_; }

  __device__ __forceinline__ void open_item(uint32_t n) {
    softmax_.reset();
    if (kGeneral) slope_ = alibi_slope(arguments_.params, shared_.items[n].index, shared_.items[n].head, unit_);
  }

  __device__ __forceinline__ void await_keys(uint32_t step) {
    shared_.k_ring.wait(step);
    flags_ = shared_.notes_of(step).flags.values[Shared::kTall ? 0 : threadIdx.x % 4];  // one copy is faster if tall
  }

  __device__ __forceinline__ void read_visible(uint32_t step) {
    if (takes_masks(Shared::kVariant)) visible_.template read<Shared::kGroups>(arguments_.mask, step, flags_);
  }

  /// For paired blocks, after await_keys.
  __device__ __forceinline__ bool sees_step() const {
    return !agreed(Edges::of(flags_).hide_square({Shared::kQueries, kKeys}, group_ * kGroupRows, 0, kKeys));
  }

  /// Releases the keys, and after an item's last step its queries.
  __device__ __forceinline__ void skip(uint32_t n, uint32_t step) {
    shared_.k_ring.release(step);
    last_ = agreed(flags_ & Step::kLast);
    if (last_) shared_.q_ring.release(n);
  }

  /// weights = exp(score - reference), and releases as `skip` does. Returns whether the reference moved, so that the
  /// output so far has to shrink.
  __device__ __forceinline__ bool weigh(PackedFragment<kKeys>& weights, Fragment<kKeys>& scores, uint32_t n,
                                        uint32_t step) {
    const auto keep = [&](int block, float(&values)[8]) {
#pragma unroll
      for (int w = 0; w < 4; ++w) weights.words[4 * block + w] = pack_pair<T>(values[2 * w], values[2 * w + 1]);
    };
    shared_.k_ring.release(step);
    last_ = false;

    // Softcap, bias and ALiBi. A whole tile with only a softcap takes its tanh and its exponentials in one pass.
    if constexpr (kGeneral) {
      if (agreed(arguments_.only_caps && flags_ == 0 && softmax_.settled())) {
        const auto cap = [&](float product) { return capped(arguments_, product); };
        if (softmax_.try_update(scores, cap, keep)) return false;
      } else if (arguments_.only_alibi) {
        score_block(n, step).add_alibi(scores, slope_);
      } else if (arguments_.changes_scores) {
        const auto block = score_block(n, step);
        if (arguments_.softcap != 0) block.cap(scores);
        block.template add_terms<T>(scores, slope_, shared_.bias[group_], 0, shared_.bias_ring[group_], step);
      }
    }

    // Visibility. Most steps have no flags.
    if (agreed(flags_ != 0)) {
      last_ = agreed(flags_ & Step::kLast);
      if (last_) shared_.q_ring.release(n);
      if (takes_masks(Shared::kVariant) && agreed(flags_ & Step::kMasked)) visible_.hide(scores);
      if (agreed(flags_ & Step::kCut)) {
        score_block(n, step).hide(scores);
      } else if (Shared::kPaired) {
        hide_edges<false>(scores, Edges::of(flags_), {Shared::kQueries, kKeys}, group_ * kGroupRows);
      }
    }

    return softmax_.update(scores, unit_, arguments_.needs_maxima, shrink_, keep);
  }

  /// Follows each `weigh` of item n: before dropout, or without it best while the weights' product runs.
  __device__ __forceinline__ void sum_rounded(const PackedFragment<kKeys>& weights, uint32_t n) {
    if (may_sum_rounded(n)) softmax_.template add_rounded<T>(weights);
  }

  /// Waits for the step's values, and with dropout applies that to the weights of item n, after sum_rounded.
  __device__ __forceinline__ void await_values(PackedFragment<kKeys>& weights, uint32_t n, uint32_t step, int warp) {
    shared_.v_ring.wait(step);
    if constexpr (takes_dropout(Shared::kVariant)) {
      if (!drops<Shared::kVariant>(arguments_)) return;
      sum_rounded(weights, n);
      Dropper<kKeys>(shared_.dropout_words_of(step), warp).drop(weights, arguments_.dropout);
      pin(weights);
    }
  }

  __device__ __forceinline__ void shrink(Fragment<Shared::kValueDim>& output) const {
#pragma unroll
    for (int i = 0; i < output.kSize; ++i) output[i] *= shrink_[half(i)];
  }

 private:
  __device__ __forceinline__ Barrier& probed(uint32_t n) const {
    return shared_.probed[shared_.items.ring.slot(n)];
  }

  /// Does not wait for the probe: until it has answered, the rounded weights are summed in case.
  __device__ __forceinline__ bool may_sum_rounded(uint32_t n) {
    if (!softmax_.sums_rounded()) return false;
    const bool answered = ptx::mbarrier_test_wait_parity(&probed(n).state, n / ItemQueue::kSlots & 1U);
    if (!agreed(answered && !shared_.items[n].sums_rounded)) return true;
    softmax_.drop_rounded_sums();
    return false;
  }

  __device__ __forceinline__ ScoreBlock<false, kKeys> score_block(uint32_t n, uint32_t step) const {
    const WorkItem& item = shared_.items[n];
    return {arguments_, item, item.head, item.tile * Shared::kQueries + group_ * kGroupRows,
            shared_.notes_of(step).step.tile * kKeys};
  }

  Shared& shared_;
  const ForwardArguments& arguments_;
  const int group_;
  const float unit_;
  RunningSoftmax softmax_;
  float slope_;
  float shrink_[2];
  uint32_t flags_;  // of the newest step
  VisibleBits<kKeys> visible_;
  bool last_;
};

}  // namespace clearhead::detail::hopper
