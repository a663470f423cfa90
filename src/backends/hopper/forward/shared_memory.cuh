// The forward kernel's sizes and shared memory: all that its loading and computing warps agree on.
#pragma once

#include "backends/hopper/key_notes.cuh"
#include "backends/hopper/schedule/masked_steps.cuh"

namespace clearhead::detail::hopper {

template <class Element, int kKeyColumns, int kValueColumns, Variant kTheVariant, int kTileQueries, int kTileKeys>
struct ForwardShared {
  using T = Element;
  static constexpr int kKeyDim = kKeyColumns;
  static constexpr int kValueDim = kValueColumns;
  static constexpr Variant kVariant = kTheVariant;
  static constexpr int kQueries = kTileQueries;
  static constexpr int kKeys = kTileKeys;

  static constexpr bool kGeneral = kVariant == Variant::general;
  static constexpr int kGroups = kQueries / kGroupRows;
  static constexpr int kComputeWarps = 4 * kGroups;
  static constexpr bool kTall = kGroups == 3;
  /// Two blocks share each multiprocessor.
  static constexpr bool kPaired = forward_blocks_per_multiprocessor({kKeyDim, kValueDim}, {kQueries, kKeys}) == 2;

  // What fits in shared memory. The general variant also holds a tile of the bias.
  static constexpr int kStages = kPaired ? 3 : kKeyDim <= 64 ? 4 : kTall ? 3 : 2;
  static constexpr int kQueryStages = kKeyDim <= 64 || (kKeyDim <= 128 && !kGeneral && !kTall) ? 2 : 1;
  static constexpr int kStagedColumns = kKeyDim <= 128 && !kTall ? kValueDim : lesser(kValueDim, kPanelColumns);

  /// Notes arrive with a step's keys, but are read after those are released; so there are more of them than stages.
  static constexpr int kNotes = kStages > 2 ? 8 : 4;

  SharedTile<kQueries, kKeyDim> q[kQueryStages];
  SharedTile<kKeys, kKeyDim> k[kStages];
  SharedTile<kKeys, kValueDim> v[kStages];
  SharedTile<kWarpRows, kStagedColumns> out[kComputeWarps];
  Optional<kGeneral, SharedTile<kGroupRows, kKeys>> bias[kGroups];
  KeyNotes<kKeys, kVariant> notes[kNotes];
  ItemQueue items;
  KeyStepQueue<kVariant> steps;
  Ring<kQueryStages> q_ring;
  Ring<kStages> k_ring;
  Ring<kStages> v_ring;
  Ring<1> bias_ring[kGroups];
  Barrier first_queries_landed;
  Barrier probed[ItemQueue::kSlots];  // an item has its sums_rounded

  __device__ __forceinline__ void init(bool loads_bias) {
    items.init(kComputeWarps + 3);
    if constexpr (takes_masks(kVariant)) steps.init(loads_bias ? 3 : 2);
    q_ring.init(1, kComputeWarps);
    k_ring.init(1 + kWarpArrivals, kComputeWarps);
    v_ring.init(1, kComputeWarps);
    first_queries_landed.init(kWarpArrivals);
    for (Barrier& barrier : probed) barrier.init(kWarpArrivals);
    for (int group = 0; group < kGroups; ++group) bias_ring[group].init(1, 4);
  }

  // Items and steps are numbered in the order in which this block takes them.
  __device__ __forceinline__ auto& q_of(uint32_t item) { return q[q_ring.slot(item)]; }
  __device__ __forceinline__ auto& k_of(uint32_t step) { return k[k_ring.slot(step)]; }
  __device__ __forceinline__ auto& v_of(uint32_t step) { return v[v_ring.slot(step)]; }
  __device__ __forceinline__ auto& notes_of(uint32_t step) { return notes[step % kNotes]; }
};

}  // namespace clearhead::detail::hopper
