// The backward's computing warpgroups for head sizes up to 64, where each warp's own instructions take longer than the
// products. Two own 64 of the tile's keys each, and keep them, their values and both gradients in registers. A third
// takes the query gradient off their hands.
#pragma once

#include "backends/hopper/backward/scores.cuh"
#include "backends/hopper/backward/send.cuh"

namespace clearhead::detail::hopper {

template <class Shared>
__device__ __forceinline__ void compute_key_side_up_to_64(Shared& shared, const BackwardArguments& arguments,
                                                          int group) {
  using T = typename Shared::T;
  constexpr int kDim = Shared::kKeyDim;

  const int first_key = group * kGroupRows;
  const BackwardScores<Shared> scores{shared, arguments, first_key};
  Sender<Shared, true> sender(shared, arguments, Shared::kKeyParcels, group);
  uint32_t step = 0;

  for (uint32_t n = 0; shared.items.wait(n); ++n) {
    Fragment<kDim> grad_k;
    Fragment<kDim> grad_v;
    PackedFragment<kDim> held_k;
    PackedFragment<kDim> held_v;
    uint32_t key_words[2];
    scores.draw_key_words(key_words, shared.items[n]);
    shared.k_ring(n).wait(n);
    hold(held_k, shared.k(n), first_key);
    shared.v_ring(n).wait(n);
    hold(held_v, shared.v(n), first_key);
    shared.k_ring(n).release(n);
    shared.v_ring(n).release(n);

    typename BackwardScores<Shared>::Early early;
    const auto await_step = [&](uint32_t number) {
      shared.q_ring.wait(number);
      scores.read_flags(early, number);
      scores.read_offsets(early, number);
    };
    await_step(step);
    for (bool add = false, last = false; !last; add = true, ++step) {
      Fragment<Shared::kQueries> weights;
      Fragment<Shared::kQueries> grad_weights;
      PackedFragment<Shared::kQueries> kept;
      PackedFragment<Shared::kQueries> grad_scores;
      multiply<T>(weights, held_k, rows_of(shared.k(n)), rows_of(shared.q_of(step)), scores.less_offsets(step));
      multiply<T>(grad_weights, held_v, rows_of(shared.v(n)), rows_of(shared.grad_out_of(step)),
                  scores.less_deltas(step));
      scores.read_visible(early, step);
      last = agreed(early.flags & Step::kLast);
      await_products<1>(weights);
      scores.rebuild(weights, kept, n, step, early, key_words);

      const auto deltas = scores.read_deltas(step);
      shared.grad_scores_ring.acquire_asleep(step);  // 5% faster than acquire at head size 16
      multiply<T>(grad_v, kept, columns_of(shared.grad_out_of(step)), add);
      await_products<1>(grad_weights);
      scores.differentiate(grad_scores, weights, grad_weights, step, deltas);
      scores.share(grad_scores, step);
      multiply<T>(grad_k, grad_scores, columns_of(shared.q_of(step)), add);
      shared.grad_scores_ring.filled[step % 2].warp_arrives();

      await_step(last ? step : step + 1);  // without a branch, or the offsets would take registers for good
      await_products<0>(grad_v, kept, grad_k, grad_scores);
      shared.q_ring.release(step);
    }
    sender.send_both_sides(n, grad_v, grad_k);
    shared.items.release(n);
  }
}

template <class Shared>
__device__ __forceinline__ void compute_query_side_up_to_64(Shared& shared, const BackwardArguments& arguments) {
  Sender<Shared> sender(shared, arguments, Shared::kQueryParcels);
  uint32_t step = 0;
  uint32_t position = 0;
  for (uint32_t n = 0; shared.items.wait(n); ++n) {
    shared.k_ring(n).wait(n);
    for (bool last = false; !last; ++step) {
      Fragment<Shared::kKeyDim> grad_q;
      const uint32_t flags = shared.next_step(position, arguments).flags;
      last = agreed(flags & Step::kLast);
      const Delivery delivery = Delivery::of(flags);
      shared.grad_scores_ring.wait_asleep(step);
      publish_shared_stores();  // those of the other warpgroups, whose time is dearer
      multiply<typename Shared::T>(grad_q, columns_of(shared.grad_scores_of(step)), columns_of(shared.k(n)));
      await_products<0>(grad_q);
      shared.grad_scores_ring.release(step);
      sender.reserve();
      sender.send_query_panel(grad_q, delivery);
    }
    shared.k_ring(n).release(n);
    shared.items.release(n);
  }
}

}  // namespace clearhead::detail::hopper
