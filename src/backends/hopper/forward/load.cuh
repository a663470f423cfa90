// The forward's loading warps. Each walks the steps of every item, and fills one ring or two.
#pragma once

#include "backends/hopper/forward/probe.cuh"
#include "backends/hopper/forward/shared_memory.cuh"
#include "backends/hopper/ptx/tma.cuh"
#include "backends/hopper/scores.cuh"

namespace clearhead::detail::hopper {

/// All blocks start at once, so other tiles would only delay the first scores. Tall items are too long to gain.
template <class Shared>
inline constexpr bool kLoadsQueriesFirst = !Shared::kTall;

template <class Shared, class Visit>
__device__ __forceinline__ void for_each_step(Shared& shared, const ForwardArguments& arguments, const WorkItem& item,
                                              uint32_t& steps, Visit visit) {
  for_each_key_step<Shared::kVariant>(item, arguments, Shared::kKeys, shared.steps, steps, visit);
}

template <class Shared>
__device__ __forceinline__ void load_queries_and_keys(Shared& shared, const ForwardArguments& arguments) {
  constexpr int kQueries = Shared::kQueries;
  constexpr int kKeys = Shared::kKeys;
  constexpr bool kAsksEarly = !Shared::kPaired && !takes_masks(Shared::kVariant);  // paired blocks cover each other
  uint32_t steps = 0;
  for (uint32_t n = 0; shared.items.wait(n); ++n) {
    const WorkItem& item = shared.items[n];
    const int key_head = item.head / arguments.params.group();
    Barrier& q_landed = shared.q_ring.acquire(n);
    if (elected()) {
      load_tile(shared.q_of(n), {arguments.q, item.index, item.sequence.queries, item.head, item.tile * kQueries},
                q_landed);
    }

    for_each_step(shared, arguments, item, steps, [&](const Step& step) {
      const int first_key = step.tile * kKeys;
      if (kAsksEarly ? nears_end(item, step) : step.is(Step::kLast)) shared.items.wanted.warp_arrives();
      shared.notes_of(steps).write(Shared::kPaired ? with_edges(step, arguments.params.band, item.sequence,
                                                                {kQueries, kKeys}, item.tile, step.tile)
                                                   : step);

      const uint32_t slot = shared.k_ring.slot(steps);
      Barrier& k_landed = shared.k_ring.acquire(steps);
      if (elected()) {
        load_tile(shared.k[slot], {arguments.k, item.index, item.sequence.keys, key_head, first_key}, k_landed);
      }
      k_landed.warp_arrives();  // for the notes
      if (kLoadsQueriesFirst<Shared> && steps == 0) {
        shared.q_ring.wait(0);
        shared.first_queries_landed.warp_arrives();
      }
    });
    shared.items.release(n);
  }
}

/// Values are released later than keys, so a warp that loaded both would hold the keys up.
template <class Shared>
__device__ __forceinline__ void load_values(Shared& shared, const ForwardArguments& arguments) {
  uint32_t steps = 0;
  for (uint32_t n = 0; shared.items.wait(n); ++n) {
    const WorkItem& item = shared.items[n];
    const int key_head = item.head / arguments.params.group();
    DropoutLoader<Shared::kKeys> dropout;
    if (drops<Shared::kVariant>(arguments)) dropout.open_item(arguments, item);
    if (kLoadsQueriesFirst<Shared>) shared.first_queries_landed.wait(0);
    for_each_step(shared, arguments, item, steps, [&](const Step& step) {
      Barrier& landed = shared.v_ring.acquire(steps);
      if (elected()) {
        load_tile(shared.v_of(steps),
                  {arguments.v, item.index, item.sequence.keys, key_head, step.tile * Shared::kKeys}, landed);
      }
      if constexpr (takes_dropout(Shared::kVariant)) {
        if (drops<Shared::kVariant>(arguments)) {
          dropout.load(shared.dropout_words_of(steps), arguments.key_words, step.tile, landed);
        }
      }
    });
    shared.items.release(n);
  }
}

template <class Shared>
__device__ __forceinline__ void probe_values_and_load_bias(Shared& shared, const ForwardArguments& arguments,
                                                           bool loads_bias) {
  uint32_t steps = 0;
  for (uint32_t n = 0; shared.items.wait_dozing(n); ++n) {
    if (kLoadsQueriesFirst<Shared> && n == 0 && !loads_bias) shared.first_queries_landed.doze(0);
    WorkItem& item = shared.items.items[shared.items.ring.slot(n)];
    const bool offset =
        values_share_offset<typename Shared::T, Shared::kValueDim>(arguments.params, item, Shared::kKeys);
    if (lane_index() == 0) item.sums_rounded = offset;
    shared.probed[shared.items.ring.slot(n)].warp_arrives();

    if constexpr (Shared::kGeneral) {
      if (loads_bias) {
        for_each_step(shared, arguments, item, steps, [&](const Step& step) {
          for (int group = 0; group < Shared::kGroups; ++group) {
            Barrier& landed = shared.bias_ring[group].acquire(steps);
            if (elected()) {
              load_bias_tile(shared.bias[group], arguments.bias, item.index, item.head,
                             item.tile * Shared::kQueries + group * kGroupRows, step.tile * Shared::kKeys, landed);
            }
          }
        });
      }
    }
    shared.items.release(n);
  }
}

}  // namespace clearhead::detail::hopper
