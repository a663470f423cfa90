// The backward over an item's rows. One warpgroup turns each step into P and dS, and two sum half of dQ each. For the
// gradients of keys and values, the one that loads scatters each step's share if kGathers, or else hands P and dS over.
#pragma once

#include "backends/gpu/remainders.cuh"
#include "backends/hopper/wide/load.cuh"
#include "backends/hopper/wide/scatter.cuh"
#include "backends/hopper/wide/scores.cuh"
#include "backends/hopper/wide/sums.cuh"

namespace clearhead::detail::hopper::wide {

/// With kNinthPanel, the loading warpgroup also sums that panel of dQ, for which the others have no room.
template <class T, bool kGeneral, bool kGathers, bool kNinthPanel>
struct Backward {
  using Arguments = BackwardArguments;
  using Memory = Shared<true>;
  static constexpr int kWeightReaders = kSummingWarps + kGroupWarps;
  static constexpr int kScoringRegisters = kGathers ? 96 : 120;
  static constexpr int kSummingRegisters = 160;

  Memory& shared;
  const Arguments& arguments;

  /// The values take the keys' place in shared memory until dP is done.
  __device__ __forceinline__ void load(int warp) const {
    Loader<Memory, Arguments, kGathers> loader(shared, arguments, warp);
    const int entries = arguments.values_in_keys ? 1 : 2;
    uint32_t received = 0;
    for (uint32_t n = 0;; ++n) {
      const Item& item = shared.await_item(n);
      if (agreed(item.number == Item::kNone)) return loader.finish();
      const int steps = uniform(item.steps());
      Square ninth{};
      int key = -1;
      if (steps > 0) loader.load_rows(item);

      // Each turn sends one step's gradients, and meanwhile loads the next step.
      for (int step = -1; step < steps; ++step) {
        const bool sends = step >= 0;
        const SlotKey next_key = kGathers ? SlotKey(arguments, item, lane_slot(step + 1)) : SlotKey();
        [[maybe_unused]] StepScatter<T> scatter(arguments, item, step, key);
        if (sends) {
          shared.weights_ring.wait(received);
          if constexpr (kNinthPanel) add_ninth_panel(ninth);
          if constexpr (!kGathers) hand_over(item.place + step, warp);
        }
#pragma unroll 1
        for (int turn = 0; turn <= entries; ++turn) {
          if (kGathers && sends)
            scatter.send_until(shared, turn == entries ? kPanelsToTheEnd : kPanelsDuringValues * turn);
          if (turn < entries && step + 1 < steps) loader.stream(item, step + 1, next_key, turn + 1 < entries);
          if (!kGathers && sends && turn == 0) {
            if (elected()) await_stores_read();
            shared.weights_ring.release(received++);
          }
        }
        if (kGathers && sends) shared.weights_ring.release(received++);
        if constexpr (kGathers) key = next_key.get(item);
      }

      if (steps > 0) shared.rows_ring.release(0);
      if constexpr (kNinthPanel) store_grad_q(item, ninth, kNinth * kPanelColumns);
      shared.item_ring.release(n);
    }
  }

  __device__ __forceinline__ void score() const {
    uint32_t entry = 0;
    uint32_t sent = 0;
    uint32_t loaded = 0;
    for (uint32_t n = 0;; ++n) {
      const Item& item = shared.await_item(n);
      if (agreed(item.number == Item::kNone)) return;
      const int steps = uniform(item.steps());
      const Scorer<kGeneral> scorer(arguments, item);
      SavedRows saved = read_statistics(scorer, item);
      if (steps > 0) shared.rows_ring.wait(loaded++);

      for (int step = 0; step < steps; ++step, ++entry) {
        Square gradients;
        Square scores;
        if (arguments.values_in_keys) await_both_halves(shared, entry);
        multiply_streamed<T>(gradients, shared, entry, Memory::kGradOut, arguments.value_panels,
                             !arguments.values_in_keys);
        if (!arguments.values_in_keys) await_both_halves(shared, ++entry);
        multiply_streamed<T>(scores, shared, entry, Memory::kQueries, arguments.key_panels, false);
        if (step == 0) receive_deltas(saved);

        PackedSquare weights;
        PackedSquare grad_scores;
        differentiate(weights, grad_scores, scores, gradients, scorer, saved, step);
        Barrier& filled = shared.weights_ring.acquire(sent++);
        store_packed(shared.panels[Memory::kWeights], lane_offset(warp_first_row()), grad_scores);
        store_packed(shared.panels[Memory::kProbabilities], lane_offset(warp_first_row()), weights);
        publish_shared_stores();
        filled.warp_arrives();
      }
      shared.item_ring.release(n);
    }
  }

  /// Its first warp also claims the items, since it has the most time.
  __device__ __forceinline__ void sum(int half_index) const {
    const bool claims = half_index == 0 && agreed(warp_first_row() == 0);
    uint32_t received = 0;
    if (claims) claim_item(shared, arguments, 0);
    for (uint32_t n = 0;; ++n) {
      const Item& item = shared.await_item(n);
      if (agreed(item.number == Item::kNone)) return;
      const int steps = uniform(item.steps());
      const int row = first_row() + 8 * half_index;
      const float delta = find_delta(item, row);
      if (steps > 0) {
        if (lane_index() % kRowLanes == 0) shared.by_row[row] = delta;
        asm volatile("bar.arrive %0, %1;" ::"n"(kDeltasBarrier), "n"(3 * kGroupThreads) : "memory");
      }

      HalfSums<T> grad_q(half_index, arguments.params.key_dim);
      for (int left = steps;; --left) {
        if (claims && left == lesser(steps, 1)) claim_item(shared, arguments, n + 1);
        if (left == 0) break;
        shared.weights_ring.wait(received);
        grad_q.add(shared.rows(Memory::kWeights), shared, 0);
        shared.weights_ring.release(received++);
      }
      grad_q.for_each_quarter([&](const auto& sums, int first) { store_grad_q(item, sums, first); });
      shared.item_ring.release(n);
    }
  }

 private:
  /// The next item's deltas are written only after this one's last step, so one barrier is enough.
  static constexpr int kDeltasBarrier = 2;

  /// About as many panels are scattered while the next values land and dP is computed.
  static constexpr int kPanelsDuringValues = 3;
  static constexpr int kPanelsToTheEnd = 2 * (kNinth + 1);

  /// A probability is exp2((score - max) * log2(e) - offset).
  struct SavedRows {
    float max[2];
    float offset[2];
    float delta[2];
  };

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

  /// Four lanes read a row, half of it at a time. The sums' registers are free for that between items.
  __device__ __forceinline__ float find_delta(const Item& item, int number) const {
    constexpr int kGroups = 8;
    const BackwardTensors& tensors = arguments.tensors;
    const Row row(arguments, item, number);
    const int64_t index = row.index(arguments.params, item);
    const int own = lane_index() % kRowLanes * 8;
    const T* out = row.in<T>(tensors.out, item) + own;
    const T* grad_out = row.in<T>(tensors.grad_out, item) + own;
    const std::uint8_t* remainders = tensors.remainders.row(index) + own;
    const int columns = row.used ? arguments.params.value_dim - own : 0;
    const int pitch = row.used ? tensors.remainders.pitch : 0;
    const float grad_lse = tensors.grad_lse == nullptr ? 0 : static_cast<const float*>(tensors.grad_lse)[index];
    float sum = 0;
#pragma unroll 1
    for (int first = 0; first < arguments.params.value_dim; first += kGroups * kRemainderGroup) {
      uint4 values[kGroups];
      uint4 gradients[kGroups];
      uint2 lost[kGroups];
#pragma unroll
      for (int g = 0; g < kGroups; ++g) {
        const int column = first + g * kRemainderGroup;
        values[g] = column < columns ? __ldcs(reinterpret_cast<const uint4*>(out + column)) : uint4{};
        gradients[g] = column < columns ? __ldcs(reinterpret_cast<const uint4*>(grad_out + column)) : uint4{};
        lost[g] = column < pitch ? __ldcs(reinterpret_cast<const uint2*>(remainders + column)) : uint2{};
      }
      // Always true. Without a branch here, ptxas would issue the loads a few at a time, between their uses.
      if (agreed(first >= 0 || columns > 0)) {
#pragma unroll
        for (int g = 0; g < kGroups; ++g)
          sum = add_exact_dot<T>(sum, gradients[g], values[g], in_column_order(lost[g]));
      }
    }
    const float delta = sum_over_row(sum) - grad_lse;
    if (arguments.delta != nullptr && row.used && own == 0) arguments.delta[index] = delta;
    return delta;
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

  /// The barrier keeps any warp from loading over the keys that another still reads.
  __device__ __forceinline__ void add_ninth_panel(Square& sums) const {
    multiply<T>(sums, shared.rows(Memory::kWeights), shared.columns(Memory::kStream + kNinth), true);
    await_products<0>(sums);
    sync_warpgroup(0);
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
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      store_row(Row(arguments, item, first_row() + 8 * h).in<T>(arguments.tensors.grad_q, item), first,
                arguments.params.key_dim, sums, h, kFoldsGains<T> ? 1 : arguments.score_gain);
    }
  }
};

}  // namespace clearhead::detail::hopper::wide
