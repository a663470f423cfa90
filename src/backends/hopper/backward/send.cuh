// How gradients leave the backward's computing warpgroups: each puts them into parcels through its Sender. For each
// step come the query gradient's panels. Before those of an item's last step come grad_v and grad_k, but in
// heads_up_to_128.cuh grad_k follows them. A saved square comes first.
#pragma once

#include "backends/hopper/backward/shared_memory.cuh"

namespace clearhead::detail::hopper {

/// What a Sender has to know of a step.
struct Delivery {
  bool rounded;
  bool finishes;

  __device__ __forceinline__ static Delivery of(uint32_t flags) {
    return {agreed(flags & (Step::kStoredDirectly | Step::kFinishes)), agreed(flags & Step::kFinishes)};
  }
};

/// Which parcel of a ring of one or two slots is next. A slot can be passed over, so each counts its own rounds.
template <int kSlots>
class ParcelCursor {
 public:
  __device__ __forceinline__ explicit ParcelCursor(uint32_t slot = 0) : bits_(slot) {}

  __device__ __forceinline__ uint32_t slot() const { return bits_ % kSlots; }

  /// As far as a Ring cares.
  __device__ __forceinline__ uint32_t number() const { return kSlots == 1 ? bits_ : slot() | (bits_ >> slot() & 2U); }

  /// One slot counts up. If its parity were toggled, ptxas would keep the general variant's loop out of the uniform
  /// registers, which costs a sixth of its time.
  __device__ __forceinline__ void advance() { bits_ = kSlots == 1 ? bits_ + 1 : bits_ ^ (3U + 2 * slot()); }
  __device__ __forceinline__ void skip_slot() { bits_ ^= 1U; }

 private:
  uint32_t bits_;  // with two slots: the next, and then the parity of each one's rounds
};

/// With kKeepsSlot, it fills only the slot that it starts with.
template <class Shared, bool kKeepsSlot = false>
class Sender {
  using Parcel = typename Shared::Parcel;
  static constexpr int kWidth = Shared::kPanelWidth;

 public:
  __device__ __forceinline__ Sender(Shared& shared, const BackwardArguments& arguments, int ring, uint32_t slot = 0)
      : shared_(shared), arguments_(arguments), ring_(ring), next_(slot) {}

  /// Waits for room for the next parcel. Each send_query_panel needs this first.
  __device__ __forceinline__ void reserve() { shared_.parcel_rings[ring_].acquire(next_.number()); }

  /// Before the key side of a last step that finishes a sum. Its writer is then free to fetch that sum early.
  __device__ __forceinline__ void skip_slot() { next_.skip_slot(); }

  __device__ __forceinline__ void send_query_panel(Fragment<kWidth>& gradient, Delivery delivery) {
    if (delivery.rounded) {
      if (delivery.finishes) add_fetched_sum(gradient);
      send_rounded<kWidth>(gradient, 0, arguments_.scale * arguments_.keep_scale);
    } else {
      send_panel(gradient, 0);
    }
  }

  /// See SavedSquares.
  __device__ __forceinline__ void send_square(const PackedFragment<kGroupRows>& grad_scores) {
    reserve();
    send([&](Parcel& parcel) { store_packed(parcel.rounded, lane_offset(warp_first_row()), grad_scores); });
  }

  /// Item n's grad_k or grad_v. Sums are scaled when they are rounded, by a later kernel.
  template <int kColumns>
  __device__ __forceinline__ void send_key_side(uint32_t n, const Fragment<kColumns>& gradient, float factor) {
    if (Shared::is_split(shared_.items[n], arguments_)) {
#pragma unroll
      for (int first = 0; first < kColumns; first += kWidth) {
        reserve();
        send_panel(gradient, first);
      }
      return;
    }
#pragma unroll
    for (int first = 0; first + 2 * kWidth <= kColumns; first += 2 * kWidth) {
      reserve();
      send_rounded<2 * kWidth>(gradient, first, factor);
    }
    if constexpr (kColumns % (2 * kWidth) != 0) {
      reserve();
      send_rounded<kWidth>(gradient, kColumns - kWidth, factor);
    }
  }

  /// Small heads' rounded gradients share a parcel.
  __device__ __forceinline__ void send_both_sides(uint32_t n, const Fragment<kWidth>& grad_v,
                                                  const Fragment<kWidth>& grad_k) {
    reserve();
    if (Shared::is_split(shared_.items[n], arguments_)) {
      send_panel(grad_v, 0);
      reserve();
      send_panel(grad_k, 0);
      return;
    }
    send([&](Parcel& parcel) {
      auto* halves = reinterpret_cast<SharedTile<kGroupRows, kWidth>*>(&parcel.rounded);
      const float factor = arguments_.scale * arguments_.keep_scale;
      store_scaled<typename Shared::T>(halves[0], warp_first_row(), grad_v, 0, arguments_.keep_scale,
                                       arguments_.keep_scale);
      store_scaled<typename Shared::T>(halves[1], warp_first_row(), grad_k, 0, factor, factor);
    });
  }

 private:
  template <class Fill>
  __device__ __forceinline__ void send(Fill fill) {
    auto& ring = shared_.parcel_rings[ring_];
    fill(shared_.parcels[ring_][next_.slot()]);
    ring.filled[next_.slot()].warp_arrives();
    next_.advance();
    if (kKeepsSlot) next_.skip_slot();
  }

  template <int kSent, int kColumns>
  __device__ __forceinline__ void send_rounded(const Fragment<kColumns>& gradient, int first, float factor) {
    send([&](Parcel& parcel) {
      store_scaled<typename Shared::T>(reinterpret_cast<SharedTile<kGroupRows, kSent>&>(parcel.rounded),
                                       warp_first_row(), gradient, first, factor, factor);
    });
  }

  /// Where a panel keeps elements i and i + 1 of this thread's fragment.
  __device__ __forceinline__ static float2& pair_in(Parcel& parcel, int i) {
    const int column = 8 * PanelSums::octet_at<kWidth>(lane_index() / 4, i / 4) + first_column();
    return reinterpret_cast<float2&>(parcel.panel[(first_row() + 8 * half(i)) * kWidth + column]);
  }

  template <int kColumns>
  __device__ __forceinline__ void send_panel(const Fragment<kColumns>& gradient, int first) {
    send([&](Parcel& parcel) {
#pragma unroll
      for (int i = 0; i < kWidth / 2; i += 2)
        pair_in(parcel, i) = {gradient[first / 2 + i], gradient[first / 2 + i + 1]};
    });
  }

  __device__ __forceinline__ void add_fetched_sum(Fragment<kWidth>& gradient) {
    const uint32_t slot = next_.slot();
    shared_.fetched[ring_][slot].wait(fetches_ >> slot);
    fetches_ ^= 1U << slot;
#pragma unroll
    for (int i = 0; i < kWidth / 2; i += 2) {
      const float2 sum = pair_in(shared_.parcels[ring_][slot], i);
      gradient[i] += sum.x;
      gradient[i + 1] += sum.y;
    }
    sync_warpgroup(ring_);  // rounded rows overwrite other warps' sums
  }

  Shared& shared_;
  const BackwardArguments& arguments_;
  int ring_;
  ParcelCursor<Shared::kParcels> next_;
  uint32_t fetches_ = 0;  // the parity of their number, one bit for each slot
};

}  // namespace clearhead::detail::hopper
