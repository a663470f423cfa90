// The forward whose rows' bits depend on nothing but those rows (gpu/invariance.hpp), and which also reads pages. It
// has the roles and the shared memory of forward/kernel.cuh.
#pragma once

#include "backends/hopper/forward/compute.cuh"
#include "backends/hopper/invariant/load.cuh"
#include "backends/hopper/invariant/output.cuh"
#include "backends/hopper/invariant/segments.cuh"
#include "backends/hopper/ptx/wgmma.cuh"

namespace clearhead::detail::hopper {

/// One warpgroup's 64 queries: from each step's dot products to the weights of its values.
template <class Shared>
class InvariantRows {
  static constexpr int kKeys = Shared::kKeys;
  static constexpr int kCount = Fragment<kKeys>::kSize;

 public:
  __device__ __forceinline__ InvariantRows(Shared& shared, const InvariantArguments& arguments, int group)
      : shared_(shared), arguments_(arguments), group_(group) {}

  __device__ __forceinline__ const invariant::Softmax& softmax() const { return softmax_; }

  /// Of the step that was weighed last. An item's end is also a segment's.
  __device__ __forceinline__ bool item_ended() const { return item_ended_; }
  __device__ __forceinline__ bool segment_ended() const { return segment_ended_; }

  __device__ __forceinline__ void open_segment() {
    softmax_.reset();
    settled_ = false;
  }

  __device__ __forceinline__ void await_keys(uint32_t step) {
    shared_.k_ring.wait(step);
    flags_ = shared_.notes_of(step).flags.values[threadIdx.x % 4];
  }

  /// Releases the keys, and after an item's last step its queries. Returns whether the output so far has to shrink.
  __device__ __forceinline__ bool weigh(PackedFragment<kKeys>& weights, Fragment<kKeys>& scores, uint32_t n,
                                        uint32_t step) {
    shared_.k_ring.release(step);
    if (arguments_.changes_scores) change(scores, score_block(n, step));
    item_ended_ = segment_ended_ = false;
    if (agreed(flags_ != 0)) {
      item_ended_ = agreed(flags_ & Step::kLast);
      segment_ended_ = agreed(flags_ & (Step::kLast | kEndsSegment));
      if (item_ended_) shared_.q_ring.release(n);
      if (agreed(flags_ & Step::kCut)) score_block(n, step).hide(scores);
    }

    // Most steps do not look for the maxima: their sums show that no reference would move.
    bool moved = false;
    for (bool follows = !settled_;; follows = true) {
      invariant::Exponents exponents = softmax_.usual_exponents(arguments_.score_unit);
      if (follows) {
        softmax_.note(invariant::lane_maxima<kCount>(scores.values));
        moved = softmax_.follow<kCount>(scores.values, arguments_.score_unit, exponents, shrink_);
        settled_ = softmax_.settled() && !arguments_.needs_maxima;
      }
      const float2 sums = invariant::weigh_tile<typename Shared::T, kCount>(weights.words, scores.values, exponents);
      if (agreed(!follows && softmax_.may_outgrow(sums))) continue;
      softmax_.add_tile(sums);
      return moved;
    }
  }

  template <int kColumns>
  __device__ __forceinline__ void shrink(Fragment<kColumns>& output) const {
    invariant::shrink_output<kColumns / 2>(output.values, shrink_);
  }

 private:
  __device__ __forceinline__ ScoreBlock<false, kKeys> score_block(uint32_t n, uint32_t step) const {
    const WorkItem& item = shared_.items[n];
    return {arguments_, item, item.head, item.tile * Shared::kQueries + group_ * kGroupRows,
            shared_.notes_of(step).step.tile * kKeys};
  }

  __device__ __forceinline__ void change(Fragment<kKeys>& scores, const ScoreBlock<false, kKeys>& block) const {
    const invariant::QuickScores rule(arguments_, arguments_.scales_early,
                                      arguments_.params.alibi_slopes.data != nullptr);
    float slope = 0;
    float corners[2] = {};
    if (rule.has_alibi) {
      slope = rule.slope(arguments_.params, block.item.index, block.head, arguments_.score_unit);
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        corners[h] = static_cast<float>(block.row(h) + block.item.sequence.shift() - block.left - first_column());
      }
    }
    rule.change<kCount>(scores.values, {slope, slope}, corners);
  }

  Shared& shared_;
  const InvariantArguments& arguments_;
  const int group_;
  invariant::Softmax softmax_;
  float shrink_[2];
  uint32_t flags_;  // of the newest step
  bool settled_ = false;
  bool item_ended_;
  bool segment_ended_;
};

/// The steps of all segments of all items form one stream, as in compute_streamed.
template <class Shared>
__device__ __forceinline__ void compute_in_segments(Shared& shared, const InvariantArguments& arguments, int group,
                                                    int warp) {
  using T = typename Shared::T;
  InvariantRows<Shared> rows(shared, arguments, group);
  Segments<Shared> segments(shared, arguments, group, warp);
  Fragment<Shared::kKeys> scores;
  PackedFragment<Shared::kKeys> weights;
  Fragment<Shared::kValueDim> output;
  Fragment<8> rounded_sums{};
  uint32_t n = 0;     // the item of the newest step
  uint32_t step = 0;  // the newest step

  // The first step has no output to run beside it.
  shared.q_ring.wait(0);
  rows.await_keys(step);
  multiply<T>(scores, rows_of(shared.q_of(n), group * kGroupRows), rows_of(shared.k_of(step)));
  await_products<0>(scores);
  rows.weigh(weights, scores, n, step);

  bool add = false;  // whether the output holds earlier steps of the same segment
  while (true) {
    // 1. Move on to the next step, which may open the next segment or item.
    const bool new_item = rows.item_ended();
    const bool new_segment = rows.segment_ended();
    if (new_item) {
      if (!shared.items.wait(n + 1)) break;
      shared.q_ring.wait(++n);
    }
    ++step;
    rows.await_keys(step);

    // 2. Start its scores, and the output of the step before.
    pin(weights);
    pin(output);
    pin(rounded_sums);
    multiply<T>(scores, rows_of(shared.q_of(n), group * kGroupRows), rows_of(shared.k_of(step)));
    shared.v_ring.wait(step - 1);
    start_output(output, rounded_sums, weights, shared, step - 1, add);

    // 3. While they run, close the softmax of a segment that has ended.
    if (new_segment) {
      segments.close_softmax(rows.softmax());
      rows.open_segment();
    }

    // 4. Turn the scores into weights.
    PackedFragment<Shared::kKeys> next_weights;
    await_products<1>(scores);
    const bool moved = rows.weigh(next_weights, scores, n, step);
    await_products<0>(output, rounded_sums, weights);
    copy_packed(weights, next_weights);
    shared.v_ring.release(step - 1);

    // 5. Pass on a segment's output, or bring a running one to the new references.
    if (new_segment) {
      segments.close_output(output, rounded_sums, shared.items[n - 1], new_item);
      if (new_item) shared.items.release(n - 1);
    } else if (moved) {
      rows.shrink(output);
      rows.shrink(rounded_sums);
    }
    add = !new_segment;
  }

  // The last step has no scores to run beside it.
  pin(weights);
  pin(output);
  pin(rounded_sums);
  shared.v_ring.wait(step);
  start_output(output, rounded_sums, weights, shared, step, add);
  segments.close_softmax(rows.softmax());
  await_products<0>(output, rounded_sums);
  segments.close_output(output, rounded_sums, shared.items[n], true);
}

/// Without kInvariant it reads pages for the plain forward's arithmetic, which is faster.
template <class T, int kKeyDim, int kValueDim, bool kInvariant>
struct InvariantForward {
  using Sizes =
      ForwardSizes<T, kKeyDim, kValueDim, Variant::plain, 2 * kGroupRows, invariant_tile({kKeyDim, kValueDim}).keys>;
  using Shared = ForwardShared<std::conditional_t<kInvariant, TilesWithOnes<Sizes>, ForwardTiles<Sizes>>>;
  static_assert(sizeof(Shared) <= kSharedBytes, "the tiles do not fit in shared memory");
  static_assert(32 * Shared::kComputeWarps == kInvariantComputeThreads);

  static constexpr int kBlocksPerMultiprocessor = 1;
  static constexpr int kThreads = 128 + kInvariantComputeThreads;
  static constexpr int kComputeRegisters = 232;
  static constexpr int kSupportRegisters = 504 - 2 * kComputeRegisters;

  const InvariantArguments& arguments;
  Shared& shared;

  __device__ __forceinline__ void run() const {
    const int warp = uniform(threadIdx.x / 32);
    if (threadIdx.x == 0) {
      shared.items.init(Shared::kComputeWarps + (kInvariant ? 2 : 3));
      for (Barrier& barrier : shared.probed) barrier.init(kWarpArrivals);
      shared.q_ring.init(1, Shared::kComputeWarps);
      shared.k_ring.init(1 + kWarpArrivals, Shared::kComputeWarps);
      shared.v_ring.init(1, Shared::kComputeWarps);
      shared.first_queries_landed.init(kWarpArrivals);
      publish_shared_stores();
    } else if (threadIdx.x == 32) {
      prefetch_descriptor(arguments.q);
      prefetch_descriptor(arguments.k);
      prefetch_descriptor(arguments.v);
      prefetch_descriptor(arguments.out);
    } else if constexpr (kInvariant) {
      if (warp >= 8) write_ones<T>(shared.ones);
    }
    __syncthreads();
    cudaTriggerProgrammaticLaunchCompletion();

    if (warp >= 4) {
      grow_registers<kComputeRegisters>();
      if (!shared.items.wait(0)) return;
      if constexpr (kInvariant) {
        compute_in_segments(shared, arguments, warp / 4 - 1, warp - 4);
      } else {
        compute_streamed(shared, arguments, warp / 4 - 1, warp - 4);
      }
      if (elected()) await_stores_read();
    } else {
      shrink_registers<kSupportRegisters>();
      if (warp == 0) schedule(shared.items, arguments, {Shared::kQueries, Shared::kKeys}, arguments.work);
      if (warp == 1) load_queries_and_any_keys(shared, arguments);
      if (warp == 2) load_any_values(shared, arguments);
      if (warp == 3 && !kInvariant) probe_paged_values(shared, arguments);
    }
  }
};

}  // namespace clearhead::detail::hopper
