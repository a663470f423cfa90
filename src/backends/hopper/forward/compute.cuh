// The forward's computing warpgroups. A step is scores = q k, weights = exp(scores - reference), output += weights v.
#pragma once

#include "backends/hopper/forward/results.cuh"
#include "backends/hopper/forward/weights.cuh"
#include "backends/hopper/ptx/wgmma.cuh"

namespace clearhead::detail::hopper {

/// For a block that has its multiprocessor to itself. The steps of all items form one stream: each round starts the
/// scores of one step and the output of the step before, even across items, and weighs the former beside the latter.
template <class Shared>
__device__ __forceinline__ void compute_streamed(Shared& shared, const ForwardArguments& arguments, int group,
                                                 int warp) {
  using T = typename Shared::T;
  // Three warpgroups cover each other's waits, and have no registers for a second set of weights.
  constexpr bool kOverlapsSoftmax = !Shared::kTall;
  constexpr bool kDropsBesideScores = always_drops(Shared::kVariant);
  const bool dropout = drops<Shared::kVariant>(arguments);

  ForwardRows<Shared> rows(shared, arguments, group);
  ForwardResults<Shared> results(shared, arguments, group, warp);
  Fragment<Shared::kKeys> scores;
  PackedFragment<Shared::kKeys> weights;
  PackedFragment<Shared::kKeys> next_weights;  // while a product reads the others
  Fragment<Shared::kValueDim> output;
  uint32_t n = 0;     // the item of the newest step
  uint32_t step = 0;  // the newest step

  // The first step has no output to run beside it.
  shared.q_ring.wait(0);
  rows.await_keys(step);
  multiply<T>(scores, rows_of(shared.q_of(n), group * kGroupRows), rows_of(shared.k_of(step)));
  rows.read_visible(step);
  rows.open_item(n);
  await_products<0>(scores);
  rows.weigh(kDropsBesideScores ? next_weights : weights, scores, n, step);

  bool add = false;  // whether the output holds earlier steps of the same item
  while (true) {
    // 1. Move on to the next step, which may open the next item.
    const bool new_item = rows.item_ended();
    if (new_item) {
      if (!shared.items.wait(n + 1)) break;
      shared.q_ring.wait(++n);
    }
    ++step;
    rows.await_keys(step);

    // 2. Start its scores, and the output of the step before.
    const uint32_t item_before = new_item ? n - 1 : n;
    const auto queries = rows_of(shared.q_of(n), group * kGroupRows);
    if (!kDropsBesideScores) pin(weights);
    pin(output);
    if constexpr (kDropsBesideScores) {
      rows.sum_rounded(next_weights, item_before);
      shared.v_ring.wait(step - 1);
      const Dropper<Shared::kKeys> dropper(shared.dropout_words_of(step - 1), warp);
      multiply<T>(scores, queries, rows_of(shared.k_of(step)));
      copy_packed(weights, next_weights);
      dropper.drop(weights, arguments.dropout);
      pin(weights);
    } else {
      if (dropout || !kOverlapsSoftmax) rows.await_values(weights, item_before, step - 1, warp);
      multiply<T>(scores, queries, rows_of(shared.k_of(step)));
      if constexpr (kOverlapsSoftmax) shared.v_ring.wait(step - 1);
    }
    multiply<T>(output, weights, columns_of(shared.v_of(step - 1)), add);
    rows.read_visible(step);

    // 3. While they run, close the softmax of an item that has ended.
    if (!dropout) rows.sum_rounded(weights, item_before);
    if (new_item) {
      results.store_statistics(results.finish(rows.close_item(n - 1), shared.items[n - 1]));
      rows.open_item(n);
    }

    // 4. Turn the scores into weights.
    bool moved;
    if constexpr (kOverlapsSoftmax) {
      await_products<1>(scores);
      moved = rows.weigh(next_weights, scores, n, step);
      await_products<0>(output, weights);
      if (!kDropsBesideScores) copy_packed(weights, next_weights);
    } else {
      await_products<0>(scores, output, weights);
      moved = rows.weigh(weights, scores, n, step);
    }
    shared.v_ring.release(step - 1);

    // 5. Store an output that is complete, or bring it to the new reference.
    if (new_item) {
      results.store_output(output, shared.items[n - 1]);
      shared.items.release(n - 1);
    } else if (moved) {
      rows.shrink(output);
    }
    add = !new_item;
  }

  // The last step has no scores to run beside it.
  if (kDropsBesideScores) copy_packed(weights, next_weights);
  pin(weights);
  pin(output);
  rows.await_values(weights, n, step, warp);
  multiply<T>(output, weights, columns_of(shared.v_of(step)), add);
  if (!dropout) rows.sum_rounded(weights, n);
  const FinishedRow<float> row = results.finish(rows.close_item(n), shared.items[n]);
  await_products<0>(output);
  results.store_output(output, shared.items[n]);
  results.store_statistics(row);
}

/// For two blocks on each multiprocessor. They have the registers for one product at a time, and cover each other's
/// waits.
template <class Shared>
__device__ __forceinline__ void compute_paired(Shared& shared, const ForwardArguments& arguments, int group, int warp) {
  using T = typename Shared::T;
  ForwardRows<Shared> rows(shared, arguments, group);
  ForwardResults<Shared> results(shared, arguments, group, warp);
  Fragment<Shared::kKeys> scores;
  PackedFragment<Shared::kKeys> weights;
  Fragment<Shared::kValueDim> output;
  uint32_t n = 0;
  uint32_t step = 0;

  do {
    const WorkItem& item = shared.items[n];
    const bool has_rows = agreed(item.tile * Shared::kQueries + group * kGroupRows < item.sequence.queries.length);
    rows.open_item(n);
    output = {};
    shared.q_ring.wait(n);

    do {
      rows.await_keys(step);
      if (has_rows && rows.sees_step()) {
        // 1. The scores.
        multiply<T>(scores, rows_of(shared.q_of(n), group * kGroupRows), rows_of(shared.k_of(step)));
        rows.read_visible(step);
        await_products<0>(scores);

        // 2. The weights. Short of registers, they first go to those that products cannot read.
        constexpr bool kDetour = Shared::kKeyDim == 64 || always_drops(Shared::kVariant);
        PackedFragment<Shared::kKeys> spare;
        if (rows.weigh(kDetour ? spare : weights, scores, n, step)) rows.shrink(output);
        if (kDetour) copy_packed(weights, spare);

        // 3. The output.
        pin(weights);
        pin(output);
        rows.await_values(weights, n, step, warp);
        multiply<T>(output, weights, columns_of(shared.v_of(step)), true);
        if (!drops<Shared::kVariant>(arguments)) rows.sum_rounded(weights, n);
        await_products<0>(output, weights);
      } else {
        rows.skip(n, step);
        shared.v_ring.wait(step);
      }
      shared.v_ring.release(step);
      ++step;
    } while (!rows.item_ended());

    if (has_rows) {
      const FinishedRow<float> row = results.finish(rows.close_item(n), item);
      results.store_output(output, item);
      results.store_statistics(row);  // last, or the output's fence would wait for these stores
    }
    shared.items.release(n);
  } while (shared.items.wait(++n));
}

}  // namespace clearhead::detail::hopper
