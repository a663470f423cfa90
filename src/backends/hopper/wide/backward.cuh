// The backward over an item's rows. One warpgroup turns each step into P and dS, and two sum half of dQ each. The first
// scatters each step's share of dK and dV if kGathers, or else loads, and hands P and dS over.
#pragma once

#include "backends/hopper/wide/deltas.cuh"
#include "backends/hopper/wide/load.cuh"
#include "backends/hopper/wide/scatter.cuh"
#include "backends/hopper/wide/scores.cuh"
#include "backends/hopper/wide/sums.cuh"

namespace clearhead::detail::hopper::wide {

/// With kNinthPanel, the first warpgroup also sums that panel of dQ, for which the others have no room.
template <class T, bool kGeneral, bool kGathers, bool kNinthPanel>
struct Backward {
  using Arguments = BackwardArguments;
  using Memory = Shared<true, kGathers && !kNinthPanel ? 2 : 1>;
  static constexpr int kWeightReaders = kSummingWarps + kGroupWarps;
  static constexpr int kScoringRegisters = kGathers ? 96 : 120;
  static constexpr int kSummingRegisters = 160;

  Memory& shared;
  const Arguments& arguments;

  __device__ __forceinline__ void load(int warp) const {
    if constexpr (kGathers) {
      scatter_items();
    } else {
      load_and_hand_over(warp);
    }
  }

  /// If kGathers this also loads, since the scatter is what takes longest.
  __device__ __forceinline__ void score(int warp) const {
    [[maybe_unused]] Loader<Memory, Arguments, true> loader(shared, arguments, warp);
    uint32_t entry = 0;
    uint32_t sent = 0;
    uint32_t loaded = 0;
    for (uint32_t n = 0;; ++n) {
      const Item& item = shared.await_item(n);
      if (agreed(item.number == Item::kNone)) return kGathers ? loader.finish() : void();
      const int steps = uniform(item.steps());
      SlotKey next_key = kGathers ? SlotKey(arguments, item, lane_slot(item.first_step)) : SlotKey();
      const Scorer<kGeneral> scorer(arguments, item);
      SavedRows saved = read_statistics(scorer, item);

      for (int step = 0; step < steps; ++step, ++entry, ++sent) {
        const int key = next_key.get(item);
        if constexpr (kGathers) {
          next_key = {arguments, item, lane_slot(item.step_after(step + 1))};
          const uint32_t homes = homes_of(item, key);
          if (kNinthPanel) shared.ninth_summed.wait(sent - 1);
          loader.stream(item, step, key, !arguments.values_in_keys);
          auto& targets = shared.targets_of(sent);  // two lanes have each slot, and write the same
          targets.keys[lane_slot(0)] = key;
          targets.copies[lane_slot(0)] =
              item.reach <= arguments.scatter.copies.most_keys ? homes ^ shared.cache_half : 0;
          if (step == 0) loader.load_row_panels(item);
        }
        Square gradients;
        Square scores;
        if (!kGeneral && arguments.values_in_keys) {  // the general variant lacks the registers
          multiply_both(gradients, scores, entry, loaded, step == 0);
        } else {
          if (step == 0) shared.await_row_panels(loaded, 0, arguments.row_panels());
          if (arguments.values_in_keys) await_both_halves(shared, entry);
          multiply_streamed<T>(gradients, shared, entry, Memory::kGradOut, arguments.value_panels,
                               !arguments.values_in_keys, [] {});
          if (!arguments.values_in_keys) {
            if constexpr (kGathers) loader.stream(item, step, key, false);
            await_both_halves(shared, ++entry);
          }
          multiply_streamed<T>(scores, shared, entry, Memory::kQueries, arguments.key_panels, false, [] {});
        }
        if (step == 0) receive_deltas(saved);

        PackedSquare weights;
        PackedSquare grad_scores;
        differentiate(weights, grad_scores, scores, gradients, scorer, saved, kGathers ? item.step_after(step) : step);
        Barrier& filled = shared.weights_ring.acquire(sent);
        store_packed(shared.panels[Memory::grad_scores_of(sent)], lane_offset(warp_first_row()), grad_scores);
        store_packed(shared.panels[Memory::probabilities_of(sent)], lane_offset(warp_first_row()), weights);
        publish_shared_stores();
        filled.warp_arrives();
      }
      if (steps > 0) ++loaded;
      shared.item_ring.release(n);
    }
  }

  /// Its first warp also claims the items, since it has the most time.
  __device__ __forceinline__ void sum(int half_index) const {
    const bool claims = half_index == 0 && agreed(warp_first_row() == 0);
    uint32_t received = 0;
    uint32_t loaded = 0;
    if (claims) claim_item<kGathers>(shared, arguments, 0);
    for (uint32_t n = 0;; ++n) {
      const Item& item = shared.await_item(n);
      if (agreed(item.number == Item::kNone)) return;
      const int steps = uniform(item.steps());
      if (steps > 0) {
        find_deltas<T>(shared, arguments, item, warp_first_row() + 8 * half_index, loaded++);
        __syncwarp();
        asm volatile("bar.arrive %0, %1;" ::"n"(kDeltasBarrier), "n"(3 * kGroupThreads) : "memory");
      } else {
        find_deltas_without_keys<T>(arguments, item, warp_first_row() + 8 * half_index);
      }

      HalfSums<T> grad_q(half_index, arguments.params.key_dim);
      for (int left = steps;; --left) {
        if (claims && left == lesser(steps, 1)) claim_item<kGathers>(shared, arguments, n + 1);
        if (left == 0) break;
        shared.weights_ring.wait(received);
        grad_q.add(shared.rows(Memory::grad_scores_of(received)), shared, 0);
        shared.weights_ring.release(received++);
        if (kGathers && claims && elected()) atomicAdd(&arguments.work.pieces[arguments.piece].steps_taken, 1);
      }
      grad_q.for_each_quarter([&](const auto& sums, int first) { store_grad_q(item, sums, first); });
      shared.item_ring.release(n);
    }
  }

 private:
  /// The next item's deltas are written only after this one's last step, so one barrier is enough.
  static constexpr int kDeltasBarrier = 2;

  /// A probability is exp2((score - max) * log2(e) - offset).
  struct SavedRows {
    float max[2];
    float offset[2];
    float delta[2];
  };

  /// The values take the keys' place in shared memory until dP is done.
  __device__ __forceinline__ void load_and_hand_over(int warp) const {
    Loader<Memory, Arguments, false> loader(shared, arguments, warp);
    const int entries = arguments.values_in_keys ? 1 : 2;
    uint32_t received = 0;
    for (uint32_t n = 0;; ++n) {
      const Item& item = shared.await_item(n);
      if (agreed(item.number == Item::kNone)) return;
      const int steps = uniform(item.steps());
      Square ninth{};
      if (steps > 0) loader.load_row_panels(item);

      // Each turn hands one step over, and meanwhile loads the next.
      for (int step = -1; step < steps; ++step) {
        const bool sends = step >= 0;
        if (sends) {
          shared.weights_ring.wait(received);
          if constexpr (kNinthPanel) {
            add_ninth_panel(ninth);
            sync_warpgroup(0);  // or a warp might load over the keys that another still reads
          }
          hand_over(item.place + step, warp);
        }
#pragma unroll 1
        for (int turn = 0; turn < entries; ++turn) {
          if (step + 1 < steps) loader.stream(item, step + 1, -1, turn + 1 < entries);
          if (sends && turn == 0) {
            if (elected()) await_stores_read();
            shared.weights_ring.release(received++);
          }
        }
      }

#pragma unroll 1
      for (int panel = 0; steps > 0 && panel < arguments.row_panels(); ++panel) shared.row_panels[panel].release(0);
      if constexpr (kNinthPanel) store_grad_q(item, ninth, kNinth * kPanelColumns);
      shared.item_ring.release(n);
    }
  }

  __device__ __forceinline__ void scatter_items() const {
    uint32_t received = 0;
    for (uint32_t n = 0;; ++n) {
      const Item& item = shared.await_item(n);
      if (agreed(item.number == Item::kNone)) return;
      const int steps = uniform(item.steps());
      Square ninth{};
      for (int step = 0; step < steps; ++step) {
        shared.weights_ring.wait(received++);
        if constexpr (kNinthPanel) {
          add_ninth_panel(ninth);
          shared.ninth_summed.warp_arrives();
        }
        StepScatter<T, Memory>{shared, arguments, item, received - 1, step + 1 == steps}.send(step);
      }
      if constexpr (kNinthPanel) store_grad_q(item, ninth, kNinth * kPanelColumns);
      shared.item_ring.release(n);
    }
  }

  /// dP and S from one tile of keys. An item's first step starts before the last panels of its rows have landed.
  __device__ __forceinline__ void multiply_both(Square& gradients, Square& scores, uint32_t entry, uint32_t rows_entry,
                                                bool starts_item) const {
    constexpr int kEarlyPanels = 6;
    if (starts_item) shared.await_row_panels(rows_entry, 0, lesser(arguments.key_panels, kEarlyPanels));
    await_both_halves(shared, entry);
#pragma unroll
    for (int panel = 0; panel < kNinth + (kNinthPanel ? 1 : 0); ++panel) {
      if (panel > 0 && panel >= arguments.key_panels) break;
      if (panel == kEarlyPanels && starts_item) shared.await_row_panels(rows_entry, panel, arguments.key_panels);
      const auto keys = shared.rows(Memory::kStream + panel);
      if (panel == 0 || (panel < kNinth && panel < arguments.value_panels)) {
        multiply<T>(gradients, shared.rows(Memory::kGradOut + panel), keys, panel > 0);
      }
      multiply<T>(scores, shared.rows(Memory::kQueries + panel), keys, panel > 0);
    }
    await_products<0>(gradients, scores);
  }

  /// Starts to read the key's entry of Copies::homes. A branch would make ptxas take the scoring loop for divergent.
  __device__ __forceinline__ uint32_t homes_of(const Item& item, int key) const {
    const Copies& copies = arguments.scatter.copies;
    uint32_t homes = 0;
    asm volatile("{ .reg .pred p; setp.le.s32 p, %2, %3; @p ld.global.nc.u32 %0, [%1]; }"
                 : "+r"(homes)
                 : "l"(copies.homes + static_cast<uint32_t>(item.place + greater(key, 0)) / Copies::kKeys),
                   "r"(item.reach), "r"(copies.most_keys));
    return homes;
  }

  __device__ __forceinline__ SavedRows read_statistics(const Scorer<kGeneral>& scorer, const Item& item) const {
    SavedRows saved{};
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const Row row = scorer.row(h);
      const auto statistics =
          static_cast<const RowStatistics<float>*>(arguments.tensors.statistics)[row.index(arguments.params, item)];
      const bool empty = !row.used || statistics.max == -kInfinity<float>;
      saved.max[h] = empty ? 0 : statistics.max;
      saved.offset[h] = empty ? kInfinity<float> : statistics.log_sum * kLog2E;
    }
    return saved;
  }

  __device__ __forceinline__ void receive_deltas(SavedRows& saved) const {
    asm volatile("bar.sync %0, %1;" ::"n"(kDeltasBarrier), "n"(3 * kGroupThreads) : "memory");
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float delta = shared.by_row[first_row() + 8 * h] * arguments.kept_share;
      saved.delta[h] = saved.offset[h] == kInfinity<float> ? 0 : delta;
    }
  }

  /// From the two products to P after dropout, and dS.
  __device__ __forceinline__ void differentiate(PackedSquare& weights, PackedSquare& grad_scores, Square& scores,
                                                Square& gradients, const Scorer<kGeneral>& scorer,
                                                const SavedRows& saved, int step) const {
    uint32_t kept = 0;
    if (scorer.drops()) {
      kept = scorer.kept(step);
#pragma unroll
      for (int i = 0; i < Square::kSize; ++i) gradients[i] = (kept >> i & 1U) != 0 ? gradients[i] : 0;
    }
#pragma unroll
    for (int i = 0; i < Square::kSize; ++i) {
      gradients[i] -= saved.delta[half(i)];
      if (kFoldsGains<T>) gradients[i] *= arguments.score_gain;
    }
    scorer.finish(scores, step, [&](int i, float slope) { gradients[i] *= slope; });
#pragma unroll
    for (int i = 0; i < Square::kSize; ++i) {
      scores[i] = exp2f(fmaf(scores[i] - saved.max[half(i)], kLog2E, -saved.offset[half(i)]));
      gradients[i] *= scores[i];
    }
    pack<T>(grad_scores, gradients);
    if (scorer.drops()) {
      const float gain = kFoldsGains<T> ? arguments.weight_gain : 1;
#pragma unroll
      for (int i = 0; i < Square::kSize; ++i) scores[i] = (kept >> i & 1U) != 0 ? scores[i] * gain : 0;
    }
    pack<T>(weights, scores);
  }

  __device__ __forceinline__ void add_ninth_panel(Square& sums) const {
    multiply<T>(sums, shared.rows(Memory::kWeights), shared.columns(Memory::kStream + kNinth), true);
    await_products<0>(sums);
  }

  /// Each warp sends a quarter of the two panels, as they lie in shared memory.
  __device__ __forceinline__ void hand_over(int place, int warp) const {
    constexpr int kBytes = Handover::kStepBytes / kGroupWarps;
    std::byte* target = arguments.handover.steps[arguments.piece % 2] + int64_t{place} * Handover::kStepBytes;
    if (elected()) {
      ptx::cp_async_bulk(ptx::space_global, ptx::space_shared, target + warp * kBytes,
                         reinterpret_cast<const std::byte*>(shared.panels) + warp * kBytes, kBytes);
      ptx::cp_async_bulk_commit_group();
    }
    __syncwarp();
  }

  template <int kColumns>
  __device__ __forceinline__ void store_grad_q(const Item& item, const Fragment<kColumns>& sums, int first) const {
    // The shuffle keeps ptxas from holding the rows' numbers in the scattering warps' registers.
    const int upper = kColumns == kTile ? __shfl_sync(kWholeWarp, first_row(), lane_index()) : first_row();
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      store_row(Row(arguments, item, upper + 8 * h).in<T>(arguments.tensors.grad_q, item), first,
                arguments.params.key_dim, sums, h, kFoldsGains<T> ? 1 : arguments.score_gain);
    }
  }
};

}  // namespace clearhead::detail::hopper::wide
