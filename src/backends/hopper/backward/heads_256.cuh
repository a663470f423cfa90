// The backward's computing warpgroups for the widest heads, where one gradient fills a warpgroup's registers.
// The first rebuilds the probabilities and sums grad_v; the second takes them from it and sums grad_k.
#pragma once

#include "backends/hopper/backward/scores.cuh"
#include "backends/hopper/backward/send.cuh"

namespace clearhead::detail::hopper {

template <class Shared>
class Heads256 {
 public:
  __device__ __forceinline__ Heads256(Shared& shared, const BackwardArguments& arguments, int group)
      : shared_(shared), arguments_(arguments), scores_{shared, arguments, 0}, sender_(shared, arguments, group) {}

  /// Works on a step's query gradient one step late, by when the other warpgroup has made its score gradients.
  __device__ __forceinline__ void sum_grad_v() {
    uint32_t step = 0;
    for (uint32_t n = 0; shared_.items.wait(n); ++n) {
      Fragment<Shared::kValueDim> grad_v;
      uint32_t key_words[2];
      scores_.draw_key_words(key_words, shared_.items[n]);
      uint32_t flags = 0;
      shared_.k_ring(n).wait(n);
      for (bool add = false; !agreed(flags & Step::kLast); add = true, ++step) {
        const uint32_t previous_flags = flags;
        typename BackwardScores<Shared>::Early early;
        Scores weights;
        Packed kept;
        shared_.q_ring.wait(step);
        scores_.read_flags(early, step);
        flags = early.flags;
        multiply<T>(weights, rows_of(shared_.k(n)), rows_of(shared_.q_of(step)));
        scores_.read_visible(early, step);
        await_products<0>(weights);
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
        await_products<0>(grad_v, kept);
        shared_.grad_out_ring.release(step);
        if (add) send_grad_q<0>(n, step - 1, previous_flags);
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
      shared_.v_ring(n).wait(n);
      shared_.k_ring(n).wait(n);
      for (bool add = false; !agreed(flags & Step::kLast); add = true, ++step) {
        Scores grad_weights;
        Scores weights;
        Packed grad_scores;
        shared_.grad_out_ring.wait(step);
        multiply<T>(grad_weights, rows_of(shared_.v(n)), rows_of(shared_.grad_out_of(step)));
        shared_.q_ring.wait(step);
        flags = shared_.notes_of(step).step.flags;
        await_products<0>(grad_weights);
        shared_.grad_out_ring.release(step);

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
        }
        multiply<T>(grad_k, grad_scores, columns_of(shared_.q_of(step)), add);
        if constexpr (Shared::kSumsQueries) scores_.announce(step);
        await_products<0>(grad_k, grad_scores);
        shared_.q_ring.release(step);

        if (agreed(flags & Step::kLast)) sender_.send_key_side(n, grad_k, arguments_.scale * arguments_.keep_scale);
        send_grad_q<1>(n, step, flags);
      }
      release_item(n);
    }
  }

 private:
  using T = typename Shared::T;
  using Scores = Fragment<Shared::kQueries>;
  using Packed = PackedFragment<Shared::kQueries>;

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
    shared_.k_ring(n).release(n);
    shared_.v_ring(n).release(n);
    shared_.items.release(n);
  }

  Shared& shared_;
  const BackwardArguments& arguments_;
  BackwardScores<Shared> scores_;
  Sender<Shared> sender_;
};

}  // namespace clearhead::detail::hopper
