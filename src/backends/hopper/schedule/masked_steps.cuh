// Under a mask, one warp of each block claims items, walks their seen tiles, and queues a step for each.
#pragma once

#include "backends/hopper/schedule/scheduler.cuh"
#include "backends/hopper/schedule/step_queue.cuh"
#include "backends/hopper/schedule/visible_bits.cuh"

namespace clearhead::detail::hopper {

/// With kOverKeys an item is a tile of keys. complete(step, item) adds what a pass needs to know of a step.
template <bool kOverKeys, int kQueries, int kKeys, class Queue, class Complete>
class MaskedPlanner {
 public:
  __device__ __forceinline__ MaskedPlanner(Queue& queue, const CommonArguments& arguments, Complete complete)
      : queue_(queue), arguments_(arguments), mask_(arguments.mask), complete_(complete) {}

  /// The queue's length keeps this from claiming an item long before its turn. With an Overlap, only the items after
  /// the leading ones wait for the kernel before.
  __device__ __forceinline__ void run(ItemQueue& items, bool overlaps, int first_head = 0) {
    if (overlaps) {
      acquire_early_inputs();
    } else {
      cudaGridDependencySynchronize();
    }
    hand_out</*kWhenWanted=*/false>(
        items, [&](WorkItem& item) { return claim(item, first_head); }, [&](const WorkItem& item) { plan(item); });
  }

 private:
  static constexpr int kSquares = kQueries * kKeys / (kGroupRows * kGroupRows);

  /// Enough to cover a claim and the planning of its first step.
  static constexpr int kStepsLeftAtLateClaim = 5;

  __device__ __forceinline__ gpu::TileLine line_of(const WorkItem& item, int head) const {
    const Extent& extent = kOverKeys ? item.sequence.keys : item.sequence.queries;
    return mask_.tiles.lines(kOverKeys).at(item.index, extent, item.tile, head);
  }

  __device__ __forceinline__ bool claim(WorkItem& item, int first_head) const {
    const int count = mask_.work.counter->items;
    const int leading = mask_.work.counter->leading_items;
    int number = next_number(*mask_.work.counter);
    while (first_head != 0 && agreed(number < count && mask_.work.item_at(number).head < first_head)) {
      number = next_number(*mask_.work.counter);
    }
    if (kOverKeys && agreed(number >= leading)) cudaGridDependencySynchronize();
    if (agreed(number >= count)) return false;
    if (lane_index() == 0) {
      const gpu::MaskedItem listed = mask_.work.item_at(number);
      item.index = listed.sequence;
      item.head = listed.head;
      item.tile = listed.tile;
      item.slot = listed.slot;
      item.steps = listed.steps;
      item.sequence = sequence_of(arguments_.params, item.index);
      find_steps(item, arguments_.params.band, {kQueries, kKeys}, kOverKeys);
      if (kOverKeys) {
        item.run = listed.run;
      } else {
        const gpu::LineSummary line = *line_of(item, item.head).summary;
        item.streamed = line.span();
        item.steps = {0, line.count};
      }
    }
    return true;
  }

  __device__ __forceinline__ static int run_of_heads(const WorkItem& item) { return kOverKeys ? item.run : 1; }

  __device__ __forceinline__ void plan(const WorkItem& item) {
    if (agreed(item.steps.empty())) {
      const Extent& across = kOverKeys ? item.sequence.queries : item.sequence.keys;
      queue_.reserve(planned_);
      queue_.push(planned_++, empty_step(across.length, kOverKeys ? kQueries : kKeys, 0), 0);
      return;
    }
    // One loop over heads and words: with two, ptxas serialises the backward's products.
    int head = item.head * (kOverKeys ? mask_.work.unit_heads : 1);
    int word = last_word(item, head);
#pragma unroll 1
    for (int number = 0; agreed(number < item.steps.end);) {
      if (agreed(word < 0)) {
        head += run_of_heads(item);
        word = last_word(item, head);
        continue;
      }
      plan_word(item, head, word--, number);
    }
  }

  __device__ __forceinline__ int last_word(const WorkItem& item, int head) const {
    return ceil_div(line_of(item, head).summary->end, gpu::kTilesPerWord) - 1;
  }

  /// Each lane works out the step of one tile. `number` counts the steps of the item's whole line.
  __device__ __forceinline__ void plan_word(const WorkItem& item, int head, int word, int& number) {
    const gpu::TileBits* at = line_of(item, head).bits + word;
    const gpu::TileBits bits = *at;
    const int count = __popc(bits.seen) * run_of_heads(item);
    if (agreed(kOverKeys ? number + count <= greater(item.steps.begin, number) : bits.seen == 0)) {
      number += count;  // none, or all are an earlier piece's
      return;
    }
    int pooled = bits.cut != 0 ? mask_.first_pooled[at - mask_.tiles.lines(kOverKeys).bits] : 0;
    pooled += __popc(bits.cut & ((1U << lane_index()) - 1));
    Step own{word * gpu::kTilesPerWord + lane_index(), head, 0, 0};
    if ((bits.seen >> lane_index() & 1U) != 0) {
      own.flags = hiding_flags(item, own.tile) | ((bits.cut >> lane_index() & 1U) != 0 ? Step::kMasked : 0U);
      complete_(own, item);
    }
#pragma unroll 1
    for (uint32_t left = bits.seen; agreed(left != 0); left ^= 1U << (31 - __clz(left))) {
      const int lane = 31 - __clz(left);
      const bool cut = agreed(lane_index() == lane && own.is(Step::kMasked));
#pragma unroll 1
      for (int member = 0; member < run_of_heads(item); ++member) {
        if (agreed(number++ < item.steps.begin)) continue;
        queue_.reserve(planned_);
        if (cut)
          write_bits(item, own.head, own.tile - lane_index() + lane,
                     __reduce_max_sync(kWholeWarp, lane_index() == lane ? pooled : 0));
        const bool last = agreed(number == item.steps.end);
        queue_.push(planned_++, {own.tile, own.head + member, own.rank, own.flags | (last ? Step::kLast : 0U)}, lane);
        if (!last) continue;
        if (kOverKeys && agreed(lane_index() == lane && own.is(Step::kFinishes))) delay_claim();
        return;
      }
    }
  }

  /// Steps that finish sums may stall. An item claimed before that would start late, and stall those after it in turn.
  __device__ __forceinline__ void delay_claim() {
    queue_.reserve(planned_ + kMaskedQueueSlots - 1 - kStepsLeftAtLateClaim);
  }

  __device__ __forceinline__ void write_bits(const WorkItem& item, int head, int tile, int pooled) const {
    uint32_t* words = bits_of_step<kSquares>(mask_, planned_);
    if (pooled < mask_.pool_tiles) [[likely]] {
      const uint4* source = reinterpret_cast<const uint4*>(mask_.pool) + int64_t{pooled} * kSquares * 32 + lane_index();
      uint4 copies[kSquares];
#pragma unroll
      for (int square = 0; square < kSquares; ++square) copies[square] = source[square * 32];
#pragma unroll
      for (int square = 0; square < kSquares; ++square)
        reinterpret_cast<uint4*>(words)[square * 32 + lane_index()] = copies[square];
      return;
    }
    const CutTile cut{arguments_.params,
                      mask_.tiles.booleans,
                      item.index,
                      item.sequence,
                      head,
                      {kQueries, kKeys},
                      kOverKeys,
                      item.tile,
                      tile};
#pragma unroll 1
    for (int square = 0; square < kSquares; ++square) cut.write(words, square);
  }

  Queue& queue_;
  const CommonArguments& arguments_;
  const MaskPlan& mask_;
  Complete complete_;
  uint32_t planned_ = 0;
};

/// The scheduling warp of a kernel whose items are tiles of queries, with a mask or without. It leaves out the heads
/// before `first_head`, and so does `list`.
template <Variant kVariant, int kQueries, int kKeys, class Queue>
__device__ __forceinline__ void schedule_queries(ItemQueue& items, Queue& steps, const CommonArguments& arguments,
                                                 const gpu::WorkList& list, int first_head = 0) {
  if constexpr (takes_masks(kVariant)) {
    const auto complete = [](Step& /*step*/, const WorkItem& /*item*/) {};
    using Planner = MaskedPlanner<false, kQueries, kKeys, Queue, decltype(complete)>;
    if (has_mask<kVariant>(arguments)) return Planner(steps, arguments, complete).run(items, false, first_head);
  }
  schedule(items, arguments, {kQueries, kKeys}, list, first_head);
}

/// The same for tiles of keys. With kSums, their steps add to the query gradient.
template <Variant kVariant, int kQueries, int kKeys, bool kSums, class Queue>
__device__ __forceinline__ void schedule_keys(ItemQueue& items, Queue& steps, const BackwardArguments& arguments) {
  constexpr TileShape kShape{kQueries, kKeys};
  constexpr bool kEdges = kVariant != Variant::general;
  const auto complete = [&](Step& step, const WorkItem& item) {
    if (kEdges) step = with_edges(step, arguments.params.band, item.sequence, kShape, step.tile, item.tile);
    if (!kSums) return;
    const MaskedSum sum = arguments.mask.sum_of(item.index, item.sequence, step.tile, step.head);
    const bool last = item.tile == sum.key_tiles.end - 1;
    if (sum.parts == 1) {
      step.flags |= Step::kStoredDirectly;
    } else if (sum.zeroed) {
      step.flags |= Step::kAddsToZeros;
    } else if (last) {
      step.flags |= Step::kFinishes;
      step.rank = sum.parts - 1;
    } else if (arguments.params.deterministic) {
      const gpu::TileLines& lines = arguments.mask.tiles.of_queries;
      step.rank = lines.at(item.index, item.sequence.queries, step.tile, step.head).count_before(item.tile);
    } else {
      step.rank = item.tile == sum.key_tiles.begin ? 0 : 1;
    }
  };
  if constexpr (takes_masks(kVariant)) {
    using Planner = MaskedPlanner<true, kQueries, kKeys, Queue, decltype(complete)>;
    if (has_mask<kVariant>(arguments)) {
      return Planner(steps, arguments, complete).run(items, arguments.overlap.leading_heads != 0);
    }
  }
  schedule_listed(items, arguments, kShape, [&, batches = 0U](const WorkItem& item) mutable {
    steps.template plan<kEdges>(item, arguments, kShape, batches);
  });
}

/// The queue of a kernel whose items are tiles of queries.
template <Variant kVariant>
using KeyStepQueue = Optional<takes_masks(kVariant), StepQueue<kMaskedQueueSlots, 1>>;

/// Calls visit(step) for each step of a tile of queries. `position` counts the steps so far.
template <Variant kVariant, class Visit>
__device__ __forceinline__ void for_each_key_step(const WorkItem& item, const CommonArguments& arguments, int tile_keys,
                                                  KeyStepQueue<kVariant>& queue, uint32_t& position, Visit visit) {
  int tile = item.streamed.end - 1;
  for (bool last = false; !last; --tile, ++position) {
    Step step = key_step(item, tile, tile_keys);
    if constexpr (takes_masks(kVariant)) {
      uint32_t entry = position;
      if (has_mask<kVariant>(arguments)) step = queue.next(entry, true);
    }
    last = step.is(Step::kLast);
    visit(step);
  }
}

}  // namespace clearhead::detail::hopper
