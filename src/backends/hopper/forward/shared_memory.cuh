// The forward kernel's sizes and shared memory: all that its loading and computing warps agree on.
#pragma once

#include "backends/hopper/forward/dropout.cuh"
#include "backends/hopper/key_notes.cuh"
#include "backends/hopper/schedule/masked_steps.cuh"

namespace clearhead::detail::hopper {

template <class Element, int kKeyColumns, int kValueColumns, Variant kTheVariant, int kTileQueries, int kTileKeys>
struct ForwardSizes {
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
};

// Items and steps are numbered in the order in which a block takes them.
template <class Sizes>
struct ForwardTiles : Sizes {
  SharedTile<Sizes::kQueries, Sizes::kKeyDim> q[Sizes::kQueryStages];
  SharedTile<Sizes::kKeys, Sizes::kKeyDim> k[Sizes::kStages];
  SharedTile<Sizes::kKeys, Sizes::kValueDim> v[Sizes::kStages];
  SharedTile<kWarpRows, Sizes::kStagedColumns> out[Sizes::kComputeWarps];

  __device__ __forceinline__ auto& k_of(uint32_t step) { return k[step % Sizes::kStages]; }
  __device__ __forceinline__ auto& v_of(uint32_t step) { return v[step % Sizes::kStages]; }
  __device__ __forceinline__ static int v_panel_stride(uint32_t /*step*/) { return Sizes::kKeys * kPanelRowBytes; }
};

template <class Tiles>
struct ForwardShared : Tiles {
  using Tiles::kComputeWarps;
  using Tiles::kGroups;
  using Tiles::kKeys;
  using Tiles::kStages;
  using Tiles::kVariant;
  static_assert(!takes_dropout(kVariant) || Tiles::kQueries == DropoutWords<kKeys>::kQueries);

  /// Notes arrive with a step's keys, but are read after those are released; so there are more of them than stages.
  static constexpr int kNotes = kStages > 2 ? 8 : 4;

  Optional<Tiles::kGeneral, SharedTile<kGroupRows, kKeys>> bias[kGroups];
  KeyNotes notes[kNotes];
  Optional<takes_dropout(kVariant), DropoutWords<kKeys>[kStages]> dropout_words;
  ItemQueue items;
  KeyStepQueue<kVariant> steps;
  Ring<Tiles::kQueryStages> q_ring;
  Ring<kStages> k_ring;
  Ring<kStages> v_ring;
  Ring<1> bias_ring[kGroups];
  Barrier first_queries_landed;
  Barrier probed[ItemQueue::kSlots];  // an item has its sums_rounded

  __device__ __forceinline__ void init(bool loads_bias, bool dropout) {
    items.init(kComputeWarps + 3);
    if constexpr (takes_masks(kVariant)) steps.init(loads_bias ? 3 : 2);
    q_ring.init(1, kComputeWarps);
    k_ring.init(1 + kWarpArrivals, kComputeWarps);
    v_ring.init(dropout ? 2 + kWarpArrivals : 1, kComputeWarps);
    first_queries_landed.init(kWarpArrivals);
    for (Barrier& barrier : probed) barrier.init(kWarpArrivals);
    for (int group = 0; group < kGroups; ++group) bias_ring[group].init(1, 4);
  }

  __device__ __forceinline__ auto& q_of(uint32_t item) { return this->q[q_ring.slot(item)]; }
  __device__ __forceinline__ auto& notes_of(uint32_t step) { return notes[step % kNotes]; }
  __device__ __forceinline__ auto& dropout_words_of(uint32_t step) { return dropout_words[step % kStages]; }
};

}  // namespace clearhead::detail::hopper
