// The backward's computing warpgroups for heads of more than 128 columns, where a warpgroup has registers for only one
// gradient. The first rebuilds the probabilities and sums grad_v; the second takes them from it and sums grad_k.
#pragma once

#include "backends/hopper/backward/scores.cuh"
#include "backends/hopper/backward/send.cuh"

namespace clearhead::detail::hopper {

template <class Shared>
class WideHeads {
 public:
  __device__ __forceinline__ WideHeads(Shared& shared, const BackwardArguments& arguments, int group)
      : shared_(shared), arguments_(arguments), scores_{shared, arguments, 0}, sender_(shared, arguments, group) {}

  /// Works on a step's query gradient one step late, by when the other warpgroup has made its score gradients.
  __device__ __forceinline__ void sum_grad_v() {
    uint32_t step = 0;
    for (uint32_t n = 0; shared_.items.wait(n); ++n) {
      Fragment<Shared::kValueDim> grad_v;
      uint32_t key_words[2];
      scores_.draw_key_words(key_words, shared_.items[n]);
      uint32_t flags = 0;
      Held<Shared::kKeyDim> held_k;
      Packed kept;
      take(held_k, shared_.k(n), shared_.k_ring(n), n);
      for (bool add = false; !agreed(flags & Step::kLast); add = true, ++step) {
        const uint32_t previous_flags = flags;
        typename BackwardScores<Shared>::Early early;
        Scores weights;
        shared_.q_ring.wait(step);
        scores_.read_flags(early, step);
        flags = early.flags;
        multiply<T>(weights, held_k, rows_of(shared_.k(n)), rows_of(shared_.q_of(step)), scores_.less_offsets(step));
        scores_.read_visible(early, step);
        if constexpr (kRunsOn) {
          await_products<1>(grad_v, kept);
          if (add) shared_.grad_out_ring.release(step - 1);
        }
        await_products<0>(weights);
        if (kReleasesAtLastStep && agreed(flags & Step::kLast)) shared_.k_ring(n).release(n);
        scores_.rebuild(weights, kept, n, step, early, key_words);
        shared_.q_ring.release(step);

        Barrier& filled = shared_.weights_ring.acquire(step);
#pragma unroll
        for (int i = 0; i < Scores::kSize; i += 4) {
          shared_.weights[i / 4][threadIdx.x % 128] = {weights[i], weights[i + 1], weights[i + 2], weights[i + 3]};
        }
        filled.warp_arrives();
        shared_.grad_out_ring.wait(step);
        multiply<T>(grad_v, kept, columns_of(shared_.grad_out_of(step)), add);
        if constexpr (!kRunsOn) {
          await_products<0>(grad_v, kept);
          shared_.grad_out_ring.release(step);
          if (add) send_grad_q<0>(n, step - 1, previous_flags);
        }
      }
      if constexpr (kRunsOn) {
        await_products<0>(grad_v, kept);
        shared_.grad_out_ring.release(step - 1);
      }
      sender_.send_key_side(n, grad_v, arguments_.keep_scale);
      send_grad_q<0>(n, step - 1, flags);
      release_item(n);
    }
  }

  __device__ __forceinline__ void sum_grad_k() {
    uint32_t step = 0;
    for (uint32_t n = 0; shared_.items.wait(n); ++n) {
      Fragment<Shared::kKeyDim> grad_k;
      uint32_t flags = 0;
      Held<Shared::kValueDim> held_v;
      Packed grad_scores;
      take(held_v, shared_.v(n), shared_.v_ring(n), n);
      if constexpr (Shared::kSumsQueries) shared_.k_ring(n).wait(n);
      for (bool add = false; !agreed(flags & Step::kLast); add = true, ++step) {
        Scores grad_weights;
        Scores weights;
        shared_.grad_out_ring.wait(step);
        if (Shared::kSubtractsInProducts) shared_.q_ring.wait(step);
        multiply<T>(grad_weights, held_v, rows_of(shared_.v(n)), rows_of(shared_.grad_out_of(step)),
                    scores_.less_deltas(step));
        if constexpr (kRunsOn) {
          await_products<1>(grad_k, grad_scores);
          if (add) shared_.q_ring.release(step - 1);
        }
        if (!Shared::kSubtractsInProducts) shared_.q_ring.wait(step);
        flags = shared_.notes_of(step).step.flags[0];
        await_products<0>(grad_weights);
        shared_.grad_out_ring.release(step);
        if (kReleasesAtLastStep && agreed(flags & Step::kLast)) shared_.v_ring(n).release(n);

        shared_.weights_ring.wait(step);
#pragma unroll
        for (int i = 0; i < Scores::kSize; i += 4) {
          const float4 four = shared_.weights[i / 4][threadIdx.x % 128];
          weights[i] = four.x;
          weights[i + 1] = four.y;
          weights[i + 2] = four.z;
          weights[i + 3] = four.w;
        }
        scores_.differentiate(grad_scores, weights, grad_weights, step);
        shared_.weights_ring.release(step);
        if constexpr (Shared::kSumsQueries) {
          shared_.grad_scores_ring.acquire(step);
          scores_.share(grad_scores, step);
        } else if (agreed(flags & Step::kSaved)) {
          sender_.send_square(grad_scores);
        }
        multiply<T>(grad_k, grad_scores, columns_of(shared_.q_of(step)), add);
        if constexpr (Shared::kSumsQueries) scores_.announce(step);
        if constexpr (!kRunsOn) {
          await_products<0>(grad_k, grad_scores);
          shared_.q_ring.release(step);
          if (!agreed(flags & Step::kLast)) send_grad_q<1>(n, step, flags);
        }
      }
      if constexpr (kRunsOn) {
        await_products<0>(grad_k, grad_scores);
        shared_.q_ring.release(step - 1);
      }
      sender_.send_key_side(n, grad_k, arguments_.scale * arguments_.keep_scale);
      send_grad_q<1>(n, step - 1, flags);
      release_item(n);
    }
  }

 private:
  using T = typename Shared::T;
  using Scores = Fragment<Shared::kQueries>;
  using Packed = PackedFragment<Shared::kQueries>;

  /// The columns of its keys or values for which a warpgroup has registers.
  template <int kColumns>
  using Held = PackedFragment < Shared::kSumsQueries ? 0 : kColumns<256 ? kColumns : 64>;

  /// Whether a step's last product runs on while the next step starts.
  static constexpr bool kRunsOn = !Shared::kSumsQueries;

  // Without the query gradient, one warpgroup reads the keys and the other the values, for the first product alone.
  static constexpr bool kReleasesAtOnce = !Shared::kSumsQueries && Shared::kKeyDim < 256;
  static constexpr bool kReleasesAtLastStep = !Shared::kSumsQueries && !kReleasesAtOnce;

  template <class Tile>
  __device__ __forceinline__ static void take(Held<Tile::kColumns>& held, Tile& tile, Ring<1>& ring, uint32_t n) {
    ring.wait(n);
    hold(held, tile, 0);
    if constexpr (kReleasesAtOnce) ring.release(n);
  }

  template <int kGroup>
  __device__ __forceinline__ void send_grad_q(uint32_t n, uint32_t step, uint32_t flags) {
    if constexpr (Shared::kSumsQueries) {
      const Range panels = Shared::query_panels(kGroup, step);
      shared_.grad_scores_ring.wait(step);
#pragma unroll 1
      for (int panel = panels.begin; panel < panels.end; ++panel) {
        Fragment<kPanelColumns> grad_q;
        multiply<T>(grad_q, columns_of(shared_.grad_scores_of(step)), columns_of(shared_.k(n), panel));
        await_products<0>(grad_q);
        sender_.reserve();
        sender_.send_query_panel(grad_q, Delivery::of(flags));
      }
      shared_.grad_scores_ring.release(step);
    }
  }

  __device__ __forceinline__ void release_item(uint32_t n) {
    if constexpr (Shared::kSumsQueries) {
      shared_.k_ring(n).release(n);
      shared_.v_ring(n).release(n);
    }
    shared_.items.release(n);
  }

  Shared& shared_;
  const BackwardArguments& arguments_;
  BackwardScores<Shared> scores_;
  Sender<Shared> sender_;
};

}  // namespace clearhead::detail::hopper
