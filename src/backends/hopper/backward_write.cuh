// How gradients leave the backward kernel. A computing warpgroup puts each into a parcel through its Sender, and its
// Writer, a warp that walks the same steps, copies the parcel out. For each step come the query gradient's panels;
// before those of an item's last step come grad_v and then grad_k.
//
// A query tile's gradient is a sum over key tiles. Unless the sums were zeroed, the lowest key tile stores its part,
// and the others wait for that before they add theirs. In deterministic mode each waits for all lower ones. Lower
// tiles are claimed earlier, so every wait is for a block that is running.
#pragma once

#include <cuda/atomic>

#include "backends/hopper/backward_shared.cuh"
#include "backends/hopper/tma.cuh"

namespace clearhead::detail::hopper {

template <class Shared>
class Sender {
 public:
  __device__ __forceinline__ Sender(Shared& shared, const BackwardArguments& arguments, int group)
      : shared_(shared), arguments_(arguments), group_(group) {}

  /// Waits for room for the next parcel. Each send_query_panel needs this first.
  __device__ __forceinline__ void reserve() { shared_.parcel_rings[group_].acquire(sent_); }

  __device__ __forceinline__ void send_query_panel(const Fragment<kPanelColumns>& gradient, bool stored_directly) {
    if (stored_directly) {
      send_rounded<kPanelColumns>(gradient, 0, arguments_.scale * arguments_.keep_scale);
    } else {
      send_panel(gradient, 0);
    }
  }

  /// grad_k or grad_v. Sums are scaled when they are rounded, by a later kernel.
  template <int kColumns>
  __device__ __forceinline__ void send_key_side(const Fragment<kColumns>& gradient, float factor) {
    if (arguments_.head_splits > 1) {
#pragma unroll
      for (int first = 0; first < kColumns; first += kPanelColumns) {
        reserve();
        send_panel(gradient, first);
      }
      return;
    }
    constexpr int kWidth = 2 * kPanelColumns;
#pragma unroll
    for (int first = 0; first + kWidth <= kColumns; first += kWidth) {
      reserve();
      send_rounded<kWidth>(gradient, first, factor);
    }
    if constexpr (kColumns % kWidth != 0) {
      reserve();
      send_rounded<kPanelColumns>(gradient, kColumns - kPanelColumns, factor);
    }
  }

 private:
  template <class Fill>
  __device__ __forceinline__ void send(Fill fill) {
    auto& ring = shared_.parcel_rings[group_];
    fill(shared_.parcels[group_][ring.slot(sent_)]);
    ring.filled[ring.slot(sent_++)].warp_arrives();
  }

  template <int kWidth, int kColumns>
  __device__ __forceinline__ void send_rounded(const Fragment<kColumns>& gradient, int first, float factor) {
    send([&](Parcel& parcel) {
      store_scaled<typename Shared::T>(reinterpret_cast<SharedTile<kGroupRows, kWidth>&>(parcel.rounded),
                                       warp_first_row(), gradient, first, factor, factor);
    });
  }

  template <int kColumns>
  __device__ __forceinline__ void send_panel(const Fragment<kColumns>& gradient, int first) {
    send([&](Parcel& parcel) {
#pragma unroll
      for (int i = 0; i < kPanelColumns / 2; i += 2) {
        const int at = 8 * PanelSums::octet_at(lane_index() / 4, i / 4) + first_column();
        reinterpret_cast<float2&>(parcel.panel[first_row() + 8 * half(i)][at]) = {gradient[first / 2 + i],
                                                                                  gradient[first / 2 + i + 1]};
      }
    });
  }

  Shared& shared_;
  const BackwardArguments& arguments_;
  int group_;
  uint32_t sent_ = 0;
};

template <class Shared>
class Writer {
 public:
  __device__ __forceinline__ Writer(Shared& shared, const BackwardArguments& arguments, int group)
      : shared_(shared), arguments_(arguments), group_(group) {}

  __device__ __forceinline__ void run() {
    uint32_t steps = 0;
    uint32_t position = 0;
    for (uint32_t n = 0; shared_.items.wait(n); ++n) {
      const WorkItem& item = shared_.items[n];
      const QuerySide side = query_side(item);
      Step step = shared_.steps.next(position);
      for (; !agreed(step.is(Step::kLast)); step = shared_.steps.next(position)) {
        write_query_tile(item, side, step, Shared::query_panels(group_, steps++));
      }
      write_key_sides(item);
      write_query_tile(item, query_side(item), step, Shared::query_panels(group_, steps++));
      shared_.items.release(n);
    }
    if (elected()) await_stores_done();
  }

 private:
  using Panel = SharedTile<kGroupRows, kPanelColumns>;
  static constexpr int kSumRowBytes = kPanelColumns * sizeof(float);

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

  template <class Copy>
  __device__ __forceinline__ void receive(Copy copy) {
    auto& ring = shared_.parcel_rings[group_];
    ring.wait(received_);
    if (elected()) {
      publish_shared_stores();  // those of the sender, whose time is dearer
      copy(shared_.parcels[group_][ring.slot(received_)]);
      ptx::cp_async_bulk_commit_group();
      await_stores_read();
    }
    ring.release(received_++);
  }

  __device__ __forceinline__ void write_key_sides(const WorkItem& item) {
    if (Shared::kSplitsKeys || group_ == 0) {
      write_key_side(item, arguments_.grad_v, arguments_.grad_v_sums, Shared::kValueDim / kPanelColumns);
    }
    if (Shared::kSplitsKeys || group_ == 1) {
      write_key_side(item, arguments_.grad_k, arguments_.grad_k_sums, Shared::kKeyDim / kPanelColumns);
    }
  }

  __device__ __forceinline__ void write_key_side(const WorkItem& item, const RowsMap& map, const PanelSums& sums,
                                                 int panels) {
    const bool split = arguments_.head_splits > 1;
#pragma unroll 1
    for (int panel = 0; panel < panels; panel += split ? 1 : 2) {
      receive([&](const Parcel& parcel) {
        const Extent& keys = item.sequence.keys;
        const int first = item.tile * Shared::kKeys + (Shared::kSplitsKeys ? group_ * kGroupRows : 0);
        if (first >= keys.length) return;
        if (split) {
          ptx::cp_async_bulk(ptx::space_global, ptx::space_shared,
                             sums.at(item.index, item.head, panel, keys.start + first), parcel.panel,
                             lesser(keys.length - first, kGroupRows) * kSumRowBytes);
          return;
        }
        const TilePlace place(map, item.index, keys, item.head, first);
        const auto* halves = reinterpret_cast<const Panel*>(&parcel.rounded);
        store_tile(halves[0], place, panel * kPanelColumns);
        if (panel + 1 < panels) store_tile(halves[1], place, (panel + 1) * kPanelColumns);
      });
    }
  }

  __device__ __forceinline__ void write_query_tile(const WorkItem& item, const QuerySide& side, const Step& step,
                                                   Range panels) {
    if (panels.empty()) return;
    if (agreed(step.is(Step::kStoredDirectly))) {
      store_query_tile(item, step, panels);
    } else {
      add_query_tile(side, step, panels);
    }
  }

  __device__ __forceinline__ void store_query_tile(const WorkItem& item, const Step& step, Range panels) {
#pragma unroll 1
    for (int panel = panels.begin; panel < panels.end; ++panel) {
      receive([&](const Parcel& parcel) {
        const int first = step.tile * Shared::kQueries;
        if (first >= item.sequence.queries.length) return;
        store_tile(reinterpret_cast<const Panel&>(parcel.rounded),
                   {arguments_.grad_q, item.index, item.sequence.queries, step.head, first}, panel * kPanelColumns);
      });
    }
  }

  __device__ __forceinline__ void add_query_tile(const QuerySide& side, const Step& step, Range panels) {
    const bool ordered = arguments_.params.deterministic;
    const cuda::atomic_ref<int, cuda::thread_scope_device> tally(
        arguments_.tallies.at(side.first_tile + step.tile, step.head, panels.begin == 0 ? 0 : 1));
    const bool first_part = step.rank == 0 && !arguments_.sums_zeroed;
    if (!arguments_.sums_zeroed && step.rank > 0 && elected()) {
      while (tally.load(cuda::memory_order_acquire) < (ordered ? step.rank : 1)) {
      }
      ptx::fence_proxy_async(ptx::space_global);
    }

    const int first = step.tile * Shared::kQueries;
    const uint32_t bytes = lesser(side.length - first, Shared::kQueries) * kSumRowBytes;
#pragma unroll 1
    for (int panel = panels.begin; panel < panels.end; ++panel) {
      receive([&](const Parcel& parcel) {
        const PanelSums& all = arguments_.grad_q_sums;
        float* sums = all.at(side.first_sum + all.index(0, step.head, panel, first));
        const auto* part = &parcel.panel[0][0];
        if (first_part) {
          ptx::cp_async_bulk(ptx::space_global, ptx::space_shared, sums, part, bytes);
        } else {
          ptx::cp_reduce_async_bulk(ptx::space_global, ptx::space_shared, ptx::op_add, sums, part, bytes);
        }
      });
    }

    if ((first_part || ordered) && elected()) {
      await_stores_done();
      tally.store(step.rank + 1, cuda::memory_order_release);
    }
  }

  Shared& shared_;
  const BackwardArguments& arguments_;
  int group_;
  uint32_t received_ = 0;
};

}  // namespace clearhead::detail::hopper
