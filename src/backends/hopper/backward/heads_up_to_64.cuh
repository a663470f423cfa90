// The backward's computing warpgroups for head sizes up to 64. Each owns 64 of the tile's keys, and keeps them, their
// values and both gradients in registers. They take turns at the query gradient, one step late.
//
// Small heads come with short sequences, and an item's whole path has to fit the instruction cache. So one loop holds
// one copy of everything, and its last round for an item only sends.
#pragma once

#include "backends/hopper/backward/scores.cuh"
#include "backends/hopper/backward/send.cuh"

namespace clearhead::detail::hopper {

template <class Shared>
__device__ __forceinline__ void compute_heads_up_to_64(Shared& shared, const BackwardArguments& arguments, int group) {
  using T = typename Shared::T;
  constexpr int kDim = Shared::kKeyDim;

  const int first_key = group * kGroupRows;
  const BackwardScores<Shared> scores{shared, arguments, first_key};
  Sender<Shared> sender(shared, arguments, group);
  uint32_t step = 0;

  for (uint32_t n = 0; shared.items.wait(n); ++n) {
    Fragment<kDim> grad_k;
    Fragment<kDim> grad_v;
    PackedFragment<kDim> held_k;
    PackedFragment<kDim> held_v;
    uint32_t key_words[2];
    scores.draw_key_words(key_words, shared.items[n]);
    shared.k_ring(n).wait(n);
    load_packed(held_k, shared.k(n), first_key + warp_first_row());
    shared.v_ring(n).wait(n);
    load_packed(held_v, shared.v(n), first_key + warp_first_row());
    pin(held_k);
    pin(held_v);
    shared.v_ring(n).release(n);

    uint32_t flags = 0;
    for (bool add = false;; add = true, ++step) {
      const uint32_t previous_flags = flags;
      const bool ended = agreed(previous_flags & Step::kLast);
      const bool has_turn = add && !Shared::query_panels(group, step - 1).empty();
      if (ended) {
        sender.send_both_sides(n, grad_v, grad_k);
      } else {
        Fragment<Shared::kQueries> weights;
        Fragment<Shared::kQueries> grad_weights;
        PackedFragment<Shared::kQueries> kept;
        PackedFragment<Shared::kQueries> grad_scores;
        typename BackwardScores<Shared>::Early early;
        shared.q_ring.wait(step);
        scores.read_flags(early, step);
        scores.read_offsets(early, step);
        flags = early.flags;
        multiply<T>(weights, held_k, rows_of(shared.q_of(step)));
        multiply<T>(grad_weights, held_v, rows_of(shared.grad_out_of(step)));
        scores.read_visible(early, step);
        await_products<1>(weights);
        scores.rebuild(weights, kept, n, step, early, key_words);
        const auto deltas = scores.read_deltas(step);
        multiply<T>(grad_v, kept, columns_of(shared.grad_out_of(step)), add);
        await_products<1>(grad_weights);
        scores.differentiate(grad_scores, weights, grad_weights, step, deltas);
        shared.grad_scores_ring.acquire(step);
        scores.share(grad_scores, step);
        multiply<T>(grad_k, grad_scores, columns_of(shared.q_of(step)), add);
        scores.announce(step);
        await_products<0>(grad_v, kept, grad_k, grad_scores);
        shared.q_ring.release(step);
      }

      if (has_turn) {
        Fragment<Shared::kPanelWidth> grad_q;
        shared.grad_scores_ring.wait(step - 1);
        multiply<T>(grad_q, columns_of(shared.grad_scores_of(step - 1)), columns_of(shared.k(n)));
        sender.reserve();
        await_products<0>(grad_q);
        shared.grad_scores_ring.release(step - 1);
        sender.send_query_panel(grad_q, Delivery::of(previous_flags));
      }
      if (ended) break;
    }
    shared.k_ring(n).release(n);
    shared.items.release(n);
  }
}

}  // namespace clearhead::detail::hopper
