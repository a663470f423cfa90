// The backward's computing warpgroups for head sizes from 80 to 128. Each owns 64 of the tile's keys and keeps their
// gradients in registers. The loop is ordered so that arithmetic always has one of its own products running beside it.
#pragma once

#include "backends/hopper/backward/scores.cuh"
#include "backends/hopper/backward/send.cuh"

namespace clearhead::detail::hopper {

template <class Shared>
__device__ __forceinline__ void compute_heads_up_to_128(Shared& shared, const BackwardArguments& arguments, int group) {
  using T = typename Shared::T;
  constexpr int kDim = Shared::kKeyDim;
  constexpr bool kDropsLate = BackwardScores<Shared>::kDropsLate;
  // Half of grad_v's product runs while grad_q is sent.
  constexpr bool kSplitsGradV = BackwardScores<Shared>::kKeepsByHalves;
  // The registers that are left hold columns of the keys, and then of the values.
  constexpr int kHeld = (kDim == 128 ? 0 : kDim == 96 ? 128 : 160) + (kSplitsGradV ? 32 : 0);
  constexpr int kHeldKeys = lesser(kHeld, kDim);
  constexpr int kHeldValues = lesser(kHeld - kHeldKeys, kDim);
  using QueryHalf = Fragment<Shared::kPanelWidth>;

  const int first_key = group * kGroupRows;
  const BackwardScores<Shared> scores{shared, arguments, first_key};
  Sender<Shared> sender(shared, arguments, group);
  uint32_t step = 0;

  for (uint32_t n = 0; shared.items.wait(n); ++n, ++step) {
    Fragment<kDim> grad_k;
    Fragment<kDim> grad_v;
    Fragment<Shared::kQueries> weights;
    PackedFragment<Shared::kQueries> kept;
    PackedFragment<Shared::kQueries> grad_scores;
    PackedFragment<kHeldKeys> held_k;
    PackedFragment<kHeldValues> held_v;
    uint32_t key_words[2];
    typename BackwardScores<Shared>::Early early;

    const auto start_scores = [&](uint32_t of_step) {
      shared.q_ring.wait(of_step);
      scores.read_flags(early, of_step);
      scores.read_offsets(early, of_step);
      multiply<T>(weights, held_k, rows_of(shared.k(n), first_key), rows_of(shared.q_of(of_step)),
                  scores.less_offsets(of_step));
      scores.read_visible(early, of_step);
    };
    const auto start_grad_q = [&](QueryHalf& grad_q) {
      // This also shows that none still reads the buffer of the step before.
      shared.grad_scores_ring.wait(step);
      multiply<T>(grad_q, columns_of(shared.grad_scores_of(step)), columns_of(shared.k(n), group));
    };

    scores.draw_key_words(key_words, shared.items[n]);
    shared.k_ring(n).wait(n);
    hold(held_k, shared.k(n), first_key);
    start_scores(step);
    await_products<0>(weights);
    scores.rebuild(weights, kept, n, step, early, key_words);
    shared.v_ring(n).wait(n);
    hold(held_v, shared.v(n), first_key);

    if constexpr (kSplitsGradV) {
      multiply<T, 0, 32>(grad_v, kept, columns_of(shared.grad_out_of(step)));
      await_products<0>(grad_v);
    }
    Delivery delivery;
    for (bool add = false;; add = true, ++step) {
      Fragment<Shared::kQueries> grad_weights;
      if constexpr (kSplitsGradV) scores.pack_second_half(kept, weights);
      typename BackwardScores<Shared>::EarlyDeltas deltas;
      if constexpr (!kDropsLate) deltas = scores.read_deltas(step);
      const auto query_words = scores.read_query_words(step);
      multiply<T>(grad_weights, held_v, rows_of(shared.v(n), first_key), rows_of(shared.grad_out_of(step)),
                  scores.less_deltas(step));
      if constexpr (kDropsLate) {
        scores.drop(weights, kept, query_words, key_words);
        deltas = scores.read_deltas(step);  // only now are there registers for them
      }
      multiply<T, kSplitsGradV ? 32 : 0>(grad_v, kept, columns_of(shared.grad_out_of(step)), kSplitsGradV || add);
      const bool last = agreed(early.flags & Step::kLast);
      delivery = Delivery::of(early.flags);

      await_products<1>(grad_weights);
      if (last) shared.v_ring(n).release(n);
      scores.differentiate(grad_scores, weights, grad_weights, step, deltas);
      scores.share(grad_scores, step);
      multiply<T>(grad_k, grad_scores, columns_of(shared.q_of(step)), add);
      scores.announce(step);
      await_products<1>(grad_v, kept);
      if (last) break;

      QueryHalf grad_q;
      start_scores(step + 1);
      await_products<1>(grad_k, grad_scores);
      shared.q_ring.release(step);
      start_grad_q(grad_q);
      await_products<1>(weights);
      scores.rebuild(weights, kept, n, step + 1, early, key_words);
      sender.reserve();  // its branch also stops ptxas from moving the next wait above the exponentials
      if constexpr (kSplitsGradV) multiply<T, 0, 32>(grad_v, kept, columns_of(shared.grad_out_of(step + 1)), true);
      await_products<kSplitsGradV ? 1 : 0>(grad_q);
      sender.send_query_panel(grad_q, delivery);
      if constexpr (kSplitsGradV) await_products<0>(grad_v);  // frees its weights' registers for the second half
    }

    if (!Shared::kGeneral && delivery.finishes) sender.skip_slot();
    sender.send_key_side(n, grad_v, arguments.keep_scale);
    await_products<0>(grad_k, grad_scores);
    shared.q_ring.release(step);
    QueryHalf grad_q;
    start_grad_q(grad_q);
    await_products<0>(grad_q);
    shared.k_ring(n).release(n);
    sender.reserve();
    sender.send_query_panel(grad_q, delivery);
    sender.send_key_side(n, grad_k, arguments.scale * arguments.keep_scale);
    shared.items.release(n);
  }
}

}  // namespace clearhead::detail::hopper
