// The backward's writing warps. They walk the same steps as the senders, and copy their parcels out.
//
// A query tile's gradient is a sum over key tiles; see Summing. In deterministic mode each waits for all lower ones.
// Lower tiles are claimed earlier, so every wait is for a block that is running.
#pragma once

#include "backends/hopper/backward/send.cuh"
#include "backends/hopper/backward/tallies.cuh"
#include "backends/hopper/ptx/tma.cuh"

namespace clearhead::detail::hopper {

template <class Shared>
class Writer {
 public:
  __device__ __forceinline__ Writer(Shared& shared, const BackwardArguments& arguments, int index)
      : shared_(shared), arguments_(arguments), index_(index), next_(kCompact ? index : 0), next_of_keys_(index) {}

  __device__ __forceinline__ void run() {
    uint32_t steps = 0;
    uint32_t position = 0;
    for (uint32_t n = 0; shared_.items.wait(n); ++n) {
      const WorkItem& item = shared_.items[n];
      const QuerySide side = query_side(item);
      if constexpr (kCompact) {
        for (bool last = false; !last;) {
          const Step step = shared_.next_step(position, arguments_);
          last = agreed(step.is(Step::kLast));
          write_step(item, side, step, last, panels_of(steps++));
        }
      } else {
        Step step = shared_.next_step(position, arguments_);
        for (; !agreed(step.is(Step::kLast)); step = shared_.next_step(position, arguments_)) {
          write_step(item, side, step, false, panels_of(steps++));
        }
        write_step(item, query_side(item), step, true, panels_of(steps++));
      }
      if constexpr (Shared::kMayBeFollowed) {
        if (index_ == 1 && arguments_.saved.followers != 0) announce_squares(item);
      }
      shared_.items.release(n);
    }
    if (elected()) await_stores_done();
  }

 private:
  using Parcel = typename Shared::Parcel;
  using Cursor = ParcelCursor<Shared::kParcels>;
  using Panel = SharedTile<kGroupRows, kPanelColumns>;
  static constexpr int kWidth = Shared::kPanelWidth;
  static constexpr int kSumRowBytes = kWidth * sizeof(float);

  /// Small heads are short of instruction cache, and the others of registers.
  static constexpr bool kCompact = Shared::kKeyDim <= 64;

  static constexpr bool kByTurns = writers_take_turns({Shared::kKeyDim, Shared::kValueDim}, Shared::kVariant);
  static_assert(!kByTurns || Shared::kParcels == 2, "each writer needs a slot of its own");
  static constexpr int kServed = kByTurns ? Shared::kGroups : 1;

  /// An item's sequence, at head 0.
  struct QuerySide {
    int length;
    uint32_t first_sum;
    int first_tile;
  };

  __device__ __forceinline__ QuerySide query_side(const WorkItem& item) const {
    const Extent& queries = item.sequence.queries;
    return {queries.length, arguments_.grad_q_sums.index(item.index, 0, 0, queries.start),
            arguments_.tallies.tiles.first_of(item.index, queries.start)};
  }

  __device__ __forceinline__ int group_of(int served) const { return kByTurns ? served : index_; }

  __device__ __forceinline__ int ring_of(int served, bool of_keys) const {
    return !kCompact ? group_of(served) : of_keys ? Shared::kKeyParcels : Shared::kQueryParcels;
  }

  /// Those of the first warpgroup served. The second's, if any, is the next.
  __device__ __forceinline__ Range panels_of(uint32_t step) const { return Shared::query_panels(group_of(0), step); }

  /// Counts the next parcels as received if they are the other writer's.
  __device__ __forceinline__ bool passes() {
    if (!kByTurns || next_.slot() == index_) return false;
    next_.advance();
    return true;
  }

  /// Calls copy(parcel, served) for the next parcel of each warpgroup served.
  template <bool kOfKeys, class Copy>
  __device__ __forceinline__ void receive(Copy copy) {
    Cursor& next = kCompact && kOfKeys ? next_of_keys_ : next_;
#pragma unroll
    for (int served = 0; served < kServed; ++served) {
      auto& ring = shared_.parcel_rings[ring_of(served, kOfKeys)];
      kCompact ? ring.wait_asleep(next.number()) : ring.wait(next.number());
      if (elected()) {
        publish_shared_stores();  // those of the sender, whose time is dearer
        copy(shared_.parcels[ring_of(served, kOfKeys)][next.slot()], served);
        if (served == kServed - 1) {
          ptx::cp_async_bulk_commit_group();
          await_stores_read();
        }
      }
    }
#pragma unroll
    for (int served = 0; served < kServed; ++served)
      shared_.parcel_rings[ring_of(served, kOfKeys)].release(next.number());
    next.advance();
    if (kCompact) next.skip_slot();
  }

  __device__ __forceinline__ void write_step(const WorkItem& item, const QuerySide& side, const Step& step, bool last,
                                             Range panels) {
    constexpr bool kKeysLast = Shared::kHalves;
    const bool fetches_early = kCompact && !panels.empty() && agreed(step.is(Step::kFinishes));
    if (fetches_early) {
      await_parts(side, step, panels, step.rank);
      fetch_sum(side, step, panels.begin);
    }

    if constexpr (!Shared::kSumsQueries) {
      if (index_ == 1 && agreed(step.head < arguments_.saved.heads())) save_square(item, side, step);
    }
    if (last && kCompact && !Shared::is_split(item, arguments_)) {
      write_both_sides(item);
    } else if (last) {
      if (kByTurns && agreed(step.is(Step::kFinishes))) next_.skip_slot();  // as the senders do
      if (Shared::kSplitsKeys || index_ == 0) write_key_side(item, true);
      if (!kKeysLast && (Shared::kSplitsKeys || index_ == 1)) write_key_side(item, false);
    }
    write_query_tile(item, last && !kCompact ? query_side(item) : side, step, panels);
    if (last && kKeysLast) write_key_side(item, false);
  }

  __device__ __forceinline__ void save_square(const WorkItem& item, const QuerySide& side, const Step& step) {
    const bool has_queries = step.tile * Shared::kQueries < side.length;
    const int origin = has_queries ? arguments_.saved.origin(side.first_tile + step.tile, step.head) : 0;
    receive<false>([&](const Parcel& parcel, int) {
      if (has_queries) store_once(arguments_.saved.data + (origin + item.tile), parcel.rounded);
    });
  }

  __device__ __forceinline__ void announce_squares(const WorkItem& item) const {
    if (!elected() || item.head * arguments_.heads_per_item >= arguments_.saved.heads()) return;
    await_stores_done();
    count_in(arguments_.tallies.saved_items(item, item.head));
  }

  __device__ __forceinline__ void write_both_sides(const WorkItem& item) {
    receive<true>([&](const Parcel& parcel, int) {
      const int first = item.tile * Shared::kKeys + index_ * kGroupRows;
      if (first >= item.sequence.keys.length) return;
      const auto* halves = reinterpret_cast<const Panel*>(&parcel.rounded);
      store_tile<Use::once>(halves[0], {arguments_.grad_v, item.index, item.sequence.keys, item.head, first});
      store_tile<Use::once>(halves[1], {arguments_.grad_k, item.index, item.sequence.keys, item.head, first});
    });
  }

  __device__ __forceinline__ void write_key_side(const WorkItem& item, bool of_values) {
    const RowsMap& map = of_values ? arguments_.grad_v : arguments_.grad_k;
    const PanelSums& sums = of_values ? arguments_.grad_v_sums : arguments_.grad_k_sums;
    const bool split = Shared::is_split(item, arguments_);
    const int panels = (of_values ? Shared::kValueDim : Shared::kKeyDim) / kWidth;
#pragma unroll 1
    for (int panel = 0; panel < panels; panel += split ? 1 : 2) {
      if (passes()) continue;
      receive<true>([&](const Parcel& parcel, int served) {
        const Extent& keys = item.sequence.keys;
        const int first = item.tile * Shared::kKeys + (Shared::kSplitsKeys ? group_of(served) * kGroupRows : 0);
        if (first >= keys.length) return;
        if (split) {
          float* target = has_mask<Shared::kVariant>(arguments_)
                              ? sums.at(0, item.slot, panel, first % Shared::kKeys)
                              : sums.at(item.index, item.head, panel, keys.start + first);
          ptx::cp_async_bulk(ptx::space_global, ptx::space_shared, target, parcel.panel,
                             lesser(keys.length - first, kGroupRows) * kSumRowBytes);
          return;
        }
        const TilePlace place(map, item.index, keys, item.head, first);
        const auto* halves = reinterpret_cast<const Panel*>(&parcel.rounded);
        store_tile<Use::once>(halves[0], place, panel * kWidth);
        if (2 * kWidth > kPanelColumns && panel + 1 < panels)
          store_tile<Use::once>(halves[1], place, panel * kWidth + kPanelColumns);
      });
    }
  }

  __device__ __forceinline__ void write_query_tile(const WorkItem& item, const QuerySide& side, const Step& step,
                                                   Range panels) {
    if (panels.empty() || passes()) return;
    if (!agreed(step.is(Step::kStoredDirectly | Step::kFinishes))) {
      add_query_tile(side, step, panels);
      return;
    }
    const bool fetches = !kCompact && agreed(step.is(Step::kFinishes));
    if (fetches) await_parts(side, step, panels, step.rank);
#pragma unroll 1
    for (int panel = panels.begin; panel < panels.end; ++panel) {
      if (fetches) fetch_sum(side, step, panel);
      receive<false>([&](const Parcel& parcel, int served) {
        const int first = step.tile * Shared::kQueries;
        if (first >= side.length) return;
        const bool left = Shared::kHalves && kWidth < kPanelColumns && served == 0;
        store_tile<Use::once>(
            reinterpret_cast<const Panel&>(parcel.rounded),
            {left ? arguments_.left_grad_q : arguments_.grad_q, item.index, item.sequence.queries, step.head, first},
            (panel + served) * kWidth);
      });
      if (agreed(step.is(Step::kFinishes))) discard_sum(side, step, panel);
    }
  }

  __device__ __forceinline__ void add_query_tile(const QuerySide& side, const Step& step, Range panels) {
    const bool ordered = arguments_.params.deterministic;
    const bool zeroed = has_mask<Shared::kVariant>(arguments_) ? agreed(step.is(Step::kAddsToZeros))
                                                               : arguments_.summing == Summing::zeroed;
    const bool first_part = step.rank == 0 && !zeroed;
    if (!zeroed && step.rank > 0) await_parts(side, step, panels, ordered ? step.rank : 1);

#pragma unroll 1
    for (int panel = panels.begin; panel < panels.end; ++panel) {
      receive<false>([&](const Parcel& parcel, int served) {
        float* sums = sums_of(side, step, panel + served);
        if (first_part) {
          ptx::cp_async_bulk(ptx::space_global, ptx::space_shared, sums, parcel.panel, sum_bytes(side, step));
        } else {
          ptx::cp_reduce_async_bulk(ptx::space_global, ptx::space_shared, ptx::op_add, sums, parcel.panel,
                                    sum_bytes(side, step));
        }
      });
    }

    if (!zeroed && (first_part || ordered || arguments_.summing == Summing::finished) && elected()) {
      await_stores_done();
      count_in(tally_of(side, step, panels));
    }
  }

  __device__ __forceinline__ void await_parts(const QuerySide& side, const Step& step, Range panels, int count) const {
    await_count(tally_of(side, step, panels), count);
  }

  /// Loads a panel's sum into the next parcel, which this writer has emptied.
  __device__ __forceinline__ void fetch_sum(const QuerySide& side, const Step& step, int panel) const {
    if (!elected()) return;
#pragma unroll
    for (int served = 0; served < kServed; ++served) {
      Barrier& landed = shared_.fetched[ring_of(served, false)][next_.slot()];
      landed.arrive_expecting(sum_bytes(side, step));
      ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global,
                         shared_.parcels[ring_of(served, false)][next_.slot()].panel,
                         sums_of(side, step, panel + served), sum_bytes(side, step), &landed.state);
    }
  }

  /// Spares the cache from writing back a sum that nothing will read again.
  __device__ __forceinline__ void discard_sum(const QuerySide& side, const Step& step, int panel) const {
    constexpr int kLineFloats = 32;
    const int count = sum_bytes(side, step) / sizeof(float);
#pragma unroll 1
    for (int served = 0; served < kServed; ++served) {
      const float* sums = sums_of(side, step, panel + served);
      // Lines that are shared with another tile have to stay.
      const int before_line =
          kWidth % kLineFloats == 0 ? 0 : -reinterpret_cast<uintptr_t>(sums) / sizeof(float) % kLineFloats;
#pragma unroll 1
      for (int at = before_line + lane_index() * kLineFloats; at + kLineFloats <= count; at += 32 * kLineFloats) {
        asm volatile("discard.global.L2 [%0], 128;" ::"l"(sums + at) : "memory");
      }
    }
  }

  __device__ __forceinline__ int& tally_of(const QuerySide& side, const Step& step, Range panels) const {
    return arguments_.tallies.at(side.first_tile + step.tile, step.head, panels.begin == 0 ? 0 : 1);
  }

  __device__ __forceinline__ float* sums_of(const QuerySide& side, const Step& step, int panel) const {
    const PanelSums& all = arguments_.grad_q_sums;
    return all.at(side.first_sum + all.index(0, step.head, panel, step.tile * Shared::kQueries));
  }

  __device__ __forceinline__ static uint32_t sum_bytes(const QuerySide& side, const Step& step) {
    return lesser(side.length - step.tile * Shared::kQueries, Shared::kQueries) * kSumRowBytes;
  }

  Shared& shared_;
  const BackwardArguments& arguments_;
  int index_;
  Cursor next_;
  Cursor next_of_keys_;  // in the other ring, if kCompact
};

}  // namespace clearhead::detail::hopper
