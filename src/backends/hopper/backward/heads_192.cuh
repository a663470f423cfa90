// The backward's computing warpgroups for keys of 192 columns and values of 128, in the general variant. Each owns 64
// of the tile's keys. Their gradients leave room for one more fragment at a time, so the probabilities wait in 16 bits
// and little overlaps.
#pragma once

#include "backends/hopper/backward/scores.cuh"
#include "backends/hopper/backward/send.cuh"

namespace clearhead::detail::hopper {

template <class Shared>
__device__ __forceinline__ void compute_heads_192(Shared& shared, const BackwardArguments& arguments, int group) {
  using T = typename Shared::T;
  using Packed = PackedFragment<Shared::kQueries>;

  const int first_key = group * kGroupRows;
  const BackwardScores<Shared> scores{shared, arguments, first_key};
  Sender<Shared> sender(shared, arguments, group);
  uint32_t step = 0;

  for (uint32_t n = 0; shared.items.wait(n); ++n) {
    Fragment<Shared::kKeyDim> grad_k;
    Fragment<Shared::kValueDim> grad_v;
    uint32_t key_words[2];
    scores.draw_key_words(key_words, shared.items[n]);
    shared.k_ring(n).wait(n);

    for (bool add = false, last = false; !last; add = true, ++step) {
      typename BackwardScores<Shared>::Early early;
      Fragment<Shared::kQueries> products;
      Packed kept;
      Packed weights;
      shared.q_ring.wait(step);
      scores.read_flags(early, step);
      multiply<T>(products, rows_of(shared.k(n), first_key), rows_of(shared.q_of(step)));
      scores.read_visible(early, step);
      await_products<0>(products);
      scores.rebuild(products, kept, n, step, early, key_words);
      last = agreed(early.flags & Step::kLast);
      const Delivery delivery = Delivery::of(early.flags);
      if (!add) shared.v_ring(n).wait(n);

      pack<T>(weights, products);
      multiply<T>(grad_v, kept, columns_of(shared.grad_out_of(step)), add);
      await_products<0>(grad_v, kept, weights);
      multiply<T>(products, rows_of(shared.v(n), first_key), rows_of(shared.grad_out_of(step)));
      await_products<0>(products, grad_v);
      if (last) shared.v_ring(n).release(n);

      Packed grad_scores;
      scores.differentiate(grad_scores, weights, products, step);
      scores.share(grad_scores, step);
      multiply<T>(grad_k, grad_scores, columns_of(shared.q_of(step)), add);
      scores.announce(step);
      await_products<0>(grad_k, grad_scores);
      shared.q_ring.release(step);
      if (last) {
        sender.send_key_side(n, grad_v, arguments.keep_scale);
        sender.send_key_side(n, grad_k, arguments.scale * arguments.keep_scale);
      }

      const Range panels = Shared::query_panels(group, step);
      shared.grad_scores_ring.wait(step);
#pragma unroll 1
      for (int panel = panels.begin; panel < panels.end; ++panel) {
        multiply<T>(products, columns_of(shared.grad_scores_of(step)), columns_of(shared.k(n), panel));
        sender.reserve();
        await_products<0>(products);
        sender.send_query_panel(products, delivery);
      }
    }
    shared.k_ring(n).release(n);
    shared.items.release(n);
  }
}

}  // namespace clearhead::detail::hopper
