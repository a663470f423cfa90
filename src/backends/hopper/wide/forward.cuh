// The forward. One warpgroup turns each step's keys into weights, and two multiply those by half of the values each.
#pragma once

#include <cfloat>

#include "backends/gpu/remainders.cuh"
#include "backends/hopper/wide/load.cuh"
#include "backends/hopper/wide/scores.cuh"
#include "backends/hopper/wide/sums.cuh"

namespace clearhead::detail::hopper::wide {

/// A row's weights are exp(score - base). Its base moves up to its maximum only when that is kSlack ahead, so most
/// steps shrink no sums. A row's bits depend on no other row.
template <class T>
struct Softmax {
  static constexpr float kSlack = 4;

  float base[2] = {-FLT_MAX, -FLT_MAX};
  // Over this thread's columns.
  float max[2] = {-kInfinity<float>, -kInfinity<float>};
  float sum[2] = {};
  float rounded_sum[2] = {};  // of the weights as the product takes them

  /// Returns in `shrink` the factors for what was summed before.
  __device__ __forceinline__ void update(PackedSquare& weights, const Square& scores, float (&shrink)[2]) {
    float maxima[4] = {max[0], scores[1], max[1], scores[3]};
#pragma unroll
    for (int i = 0; i < Square::kSize; ++i) maxima[i % 4] = fmaxf(maxima[i % 4], scores[i]);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      max[h] = fmaxf(maxima[2 * h], maxima[2 * h + 1]);
      shrink[h] = 1;
    }
    if (agreed(max[0] - base[0] > kSlack || max[1] - base[1] > kSlack)) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const float largest = max_over_row(max[h]);
        const float moved = largest - base[h] > kSlack ? largest : base[h];
        shrink[h] = exp2f((base[h] - moved) * kLog2E);
        base[h] = moved;
        sum[h] *= shrink[h];
        rounded_sum[h] *= shrink[h];
      }
    }
#pragma unroll
    for (int w = 0; w < PackedSquare::kSize; ++w) {
      const int h = half(2 * w);
      const float left = exp2f((scores[2 * w] - base[h]) * kLog2E);
      const float right = exp2f((scores[2 * w + 1] - base[h]) * kLog2E);
      weights.words[w] = pack_pair<T>(left, right);
      sum[h] += left + right;
    }
  }

  __device__ __forceinline__ void count_rounded(const PackedSquare& weights) {
#pragma unroll
    for (int w = 0; w < PackedSquare::kSize; ++w) {
      const float2 pair = unpack_pair<T>(weights.words[w]);
      rounded_sum[half(2 * w)] += pair.x + pair.y;
    }
  }
};

template <class T, bool kGeneral>
struct Forward {
  using Arguments = ForwardArguments;
  using Memory = Shared<false>;
  static constexpr int kWeightReaders = kSummingWarps;
  static constexpr int kScoringRegisters = 112;
  static constexpr int kSummingRegisters = 176;

  Memory& shared;
  const Arguments& arguments;

  __device__ __forceinline__ void load(int warp) const {
    if (arguments.copies_rows) {
      load_items<true>(warp);
    } else {
      load_items<false>(warp);
    }
  }

  __device__ __forceinline__ void score(int /*warp*/) const {
    uint32_t entry = 0;
    uint32_t sent = 0;
    uint32_t loaded = 0;
    for (uint32_t n = 0;; ++n) {
      const Item& item = shared.await_item(n);
      if (agreed(item.number == Item::kNone)) return;
      const int steps = uniform(item.steps());
      const Scorer<kGeneral> scorer(arguments, item);
      Softmax<T> softmax;
      PackedSquare weights{};
      if (steps > 0) shared.rows_ring.wait(loaded++);

      for (int step = 0; step < steps; ++step, entry += entries_in_step()) {
        Square scores;
        if (arguments.values_in_keys) await_both_halves(shared, entry);
        multiply_streamed<T>(scores, shared, entry, Memory::kQueries, arguments.key_panels, !arguments.values_in_keys,
                             [&] { count_late(softmax, weights); });
        if (step == steps - 1) shared.rows_ring.release(0);
        scorer.finish(scores, step, [](int, float) {});
        float shrink[2];
        softmax.update(weights, scores, shrink);
        if (kGeneral) softmax.count_rounded(weights);
        if (scorer.drops()) drop(weights, scorer.kept(step));
        Barrier& filled = shared.weights_ring.acquire(sent++);
        store_packed(shared.panels[Memory::kWeights], lane_offset(warp_first_row()), weights);
        if (lane_index() % kRowLanes < 2) shared.by_row[own_row()] = lane_index() % 2 == 0 ? shrink[0] : shrink[1];
        filled.warp_arrives();
      }

      count_late(softmax, weights);
      const float normaliser = finish_rows(softmax, item);
      Barrier& filled = shared.weights_ring.acquire(sent++);
      if (lane_index() % kRowLanes < 2) shared.by_row[own_row()] = normaliser;
      filled.warp_arrives();
      shared.item_ring.release(n);
    }
  }

  __device__ __forceinline__ void sum(int half_index) const {
    uint32_t entry = entries_in_step() - 1;
    uint32_t received = 0;
    float factors[2];
    const auto receive = [&](auto read_more) {
      shared.weights_ring.wait(received);
      factors[0] = shared.by_row[first_row()];
      factors[1] = shared.by_row[first_row() + 8];
      read_more();
      shared.weights_ring.release(received++);
    };
    for (uint32_t n = 0;; ++n) {
      const Item& item = shared.await_item(n);
      if (agreed(item.number == Item::kNone)) return;
      HalfSums<T> output(half_index, arguments.params.value_dim);
      const int steps = uniform(item.steps());
      for (int left = steps; left > 0; --left, entry += entries_in_step()) {
        PackedSquare weights;
        receive([&] { load_packed(weights, shared.panels[Memory::kWeights], warp_first_row()); });
        if (left < steps && agreed(factors[0] != 1 || factors[1] != 1)) output.shrink(factors);
        if (!arguments.values_in_keys) shared.halves[half_index].wait(entry);
        output.add(weights, shared, entry);
      }
      receive([] {});
      output.for_each_quarter([&](const auto& sums, int first) { store_output(sums, first, factors, item); });
      shared.item_ring.release(n);
    }
  }

 private:
  __device__ __forceinline__ uint32_t entries_in_step() const { return arguments.values_in_keys ? 1 : 2; }

  /// An item's first keys have room before its queries do.
  template <bool kCopiesRows>
  __device__ __forceinline__ void load_items(int warp) const {
    Loader<Memory, Arguments, kCopiesRows> loader(shared, arguments, warp);
    for (uint32_t n = 0;; ++n) {
      if (warp == 0) claim_item(shared, arguments, n);
      const Item& item = shared.await_item(n);
      if (agreed(item.number == Item::kNone)) return loader.finish();
      const int steps = uniform(item.steps());
      SlotKey next_key(arguments, item, lane_slot(0));
      for (int step = 0; step < steps; ++step) {
        const SlotKey key = next_key;
        next_key = {arguments, item, lane_slot(step + 1)};
#pragma unroll 1
        for (uint32_t turn = 0; turn < entries_in_step(); ++turn) {
          loader.stream(item, step, key.get(item), turn == 1);
          if (step == 0 && turn == 0) loader.load_queries(item);
        }
      }
      shared.item_ring.release(n);
    }
  }

  /// The plain variant counts a step's weights during the next step's products. Dropout would have changed them.
  __device__ __forceinline__ static void count_late(Softmax<T>& softmax, PackedSquare& weights) {
    if (kGeneral) return;
    pin(weights);
    softmax.count_rounded(weights);
    asm volatile("" : "+f"(softmax.rounded_sum[0]), "+f"(softmax.rounded_sum[1])::"memory");
  }

  /// Of the four lanes that share two rows, the even ones speak for the upper.
  __device__ __forceinline__ static int own_row() {
    return first_row() + lane_index() % 2 * 8;
  }

  __device__ __forceinline__ static void drop(PackedSquare& weights, uint32_t kept) {
#pragma unroll
    for (int w = 0; w < PackedSquare::kSize; ++w) {
      weights.words[w] &= ((kept >> 2 * w & 1U) != 0 ? 0xFFFFU : 0) | ((kept >> 2 * w & 2U) != 0 ? 0xFFFF0000U : 0);
    }
  }

  /// Stores own_row's statistics, and returns what turns its sums into the output. That divides by the weights as they
  /// were rounded, so that an offset which the values share comes out exactly.
  __device__ __forceinline__ float finish_rows(const Softmax<T>& softmax, const Item& item) const {
    const bool lower = lane_index() % 2 == 1;
    const auto total = [&](const float(&sums)[2]) {
      const float upper_sum = sum_over_row(sums[0]);
      const float lower_sum = sum_over_row(sums[1]);
      return lower ? lower_sum : upper_sum;
    };
    const float maxima[2] = {max_over_row(softmax.max[0]), max_over_row(softmax.max[1])};
    const float max = lower ? maxima[1] : maxima[0];
    const float base = lower ? softmax.base[1] : softmax.base[0];
    const float sum = total(softmax.sum) * exp2f(fminf(base - max, 0) * kLog2E);  // as if the base were the maximum
    const float rounded_sum = total(softmax.rounded_sum);
    const Row row(arguments, item, own_row());
    const float sink = head_value(arguments.params.sinks, item.index, row.head, -kInfinity<float>);
    const FinishedRow<float> finished = finish_row(max, sum, sink);
    if (row.used && lane_index() % kRowLanes < 2) {
      const int64_t index = row.index(arguments.params, item);
      static_cast<float*>(arguments.tensors.lse)[index] = finished.lse;
      static_cast<RowStatistics<float>*>(arguments.tensors.statistics)[index] = finished.statistics;
    }
    return sum == 0 ? 0 : finished.normaliser * (sum / rounded_sum) * arguments.keep_scale;
  }

  template <int kColumns>
  __device__ __forceinline__ void store_output(const Fragment<kColumns>& output, int first, const float (&factors)[2],
                                               const Item& item) const {
    const Remainders& remainders = arguments.tensors.remainders;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const Row row(arguments, item, first_row() + 8 * h);
      store_row(row.in<T>(arguments.tensors.out, item), first, arguments.params.value_dim, output, h, factors[h]);
      uint2* lost =
          lane_remainders(remainders, row.index(arguments.params, item)) + first / kRemainderGroup * kRowLanes;
      const int columns = row.used ? remainders.pitch - first : 0;
      if (remainders.pitch == 0) continue;
#pragma unroll
      for (int group = 0; group < kColumns / kRemainderGroup; ++group) {
        const uint2 words = group_remainders<T>([&](int j) { return pair_of(output, group, h, j, factors[h]); });
        if (group * kRemainderGroup < columns) __stcs(lost + group * kRowLanes, words);
      }
    }
  }
};

}  // namespace clearhead::detail::hopper::wide
