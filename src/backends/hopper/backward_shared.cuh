// The backward kernel's sizes and shared memory: all that its loading, computing and writing warps agree on.
#pragma once

#include "backends/hopper/scheduler.cuh"
#include "backends/hopper/step_queue.cuh"
#include "backends/hopper/tile.cuh"

namespace clearhead::detail::hopper {

/// A result on its way from a computing warpgroup to its writer.
union Parcel {
  SharedTile<kGroupRows, 2 * kPanelColumns> rounded;  // finished gradients
  float panel[kGroupRows][kPanelColumns];             // a part of a sum, laid out as in PanelSums
};

template <class Element, int kKeyColumns, int kValueColumns, Variant kKernelVariant>
struct BackwardShared {
  using T = Element;
  static constexpr int kKeyDim = kKeyColumns;
  static constexpr int kValueDim = kValueColumns;
  static constexpr Variant kVariant = kKernelVariant;
  static constexpr bool kGeneral = kVariant == Variant::general;
  static constexpr int kQueries = backward_tile({kKeyDim, kValueDim}).queries;
  static constexpr int kKeys = backward_tile({kKeyDim, kValueDim}).keys;
  static constexpr int kGroups = Tallies::kWriters;
  static constexpr int kComputeWarps = 4 * kGroups;

  /// Whether each warpgroup takes half of the keys. With wider heads, one takes grad_v and the other grad_k.
  static constexpr bool kSplitsKeys = kKeys == kGroups * kGroupRows;
  static constexpr bool kStagesBias = kGeneral && backward_maps_bias({kKeyDim, kValueDim});

  // What fits in shared memory.
  static constexpr int kQueryStages = kKeyDim == 64 ? 4 : 2;
  static constexpr int kGradStages = kKeyDim == 256 ? 1 : kQueryStages;
  static constexpr int kParcels = kKeyDim > 128 || (kKeyDim == 128 && kGeneral) ? 1 : 2;

  /// Arrives with the step's queries.
  struct StepNotes {
    QueryBlock blocks[QueryBlocks::kPerTile];
    Step step;
    Four<uint32_t> flags;  // copies: ptxas would wait at once for a value that all lanes read from one address
  };

  SharedTile<kKeys, kKeyDim> first_resident;
  SharedTile<kKeys, kValueDim> second_resident;
  SharedTile<kQueries, kKeyDim> q[kQueryStages];
  SharedTile<kQueries, kValueDim> grad_out[kGradStages];
  SharedTile<kKeys, kQueries> grad_scores[2];
  Parcel parcels[kGroups][kParcels];
  Optional<kStagesBias, SharedTile<kQueries, kKeys>> bias;
  Optional<!kSplitsKeys, float4[kQueries / 8][128]> weights;  // from the grad_v warpgroup to the other
  StepNotes notes[kQueryStages];
  ItemQueue items;
  StepQueue steps;
  Ring<1> resident_rings[2];
  Ring<kQueryStages> q_ring;
  Ring<kGradStages> grad_out_ring;  // unused if kSplitsKeys, where grad_out comes and goes with the queries
  Ring<2> grad_scores_ring;
  Ring<kParcels> parcel_rings[kGroups];
  Ring<1> bias_ring;
  Ring<1> weights_ring;

  __device__ __forceinline__ void init() {
    items.init(kComputeWarps + 1 + kGroups);
    steps.init(1 + kGroups);
    q_ring.init(1, kComputeWarps);
    grad_out_ring.init(1, kComputeWarps);
    grad_scores_ring.init(kKeys / kWarpRows * kWarpArrivals, kComputeWarps);
    bias_ring.init(1, kComputeWarps);
    weights_ring.init(4 * kWarpArrivals, 4);
    for (int index = 0; index < 2; ++index) {
      resident_rings[index].init(1, kComputeWarps);
      parcel_rings[index].init(4 * kWarpArrivals, 1);
    }
  }

  // An item is done with its values before its keys, and needs its keys first. So, if alike, they swap each item.
  __device__ __forceinline__ static uint32_t key_slot(uint32_t n) {
    return kSplitsKeys && kKeyDim == kValueDim ? n % 2 : 0;
  }
  __device__ __forceinline__ auto& k(uint32_t n) { return (&first_resident)[key_slot(n)]; }
  __device__ __forceinline__ auto& v(uint32_t n) { return *(&second_resident - key_slot(n)); }
  __device__ __forceinline__ Ring<1>& k_ring(uint32_t n) { return resident_rings[key_slot(n)]; }
  __device__ __forceinline__ Ring<1>& v_ring(uint32_t n) { return resident_rings[1 - key_slot(n)]; }

  __device__ __forceinline__ auto& q_of(uint32_t step) { return q[q_ring.slot(step)]; }
  __device__ __forceinline__ auto& notes_of(uint32_t step) { return notes[q_ring.slot(step)]; }
  __device__ __forceinline__ auto& grad_out_of(uint32_t step) { return grad_out[grad_out_ring.slot(step)]; }
  __device__ __forceinline__ auto& grad_scores_of(uint32_t step) { return grad_scores[step % 2]; }

  /// The panels of a step's query gradient that a warpgroup computes. With only one, the two take turns.
  __device__ __forceinline__ static Range query_panels(int group, uint32_t step) {
    constexpr int kPanels = kKeyDim / kPanelColumns;
    if constexpr (kPanels == 1) return {0, step % 2 == group ? 1 : 0};
    if constexpr (kPanels == kGroups) return {group, group + 1};
    constexpr int kEach = ceil_div(kPanels, kGroups);
    return {group * kEach, lesser((group + 1) * kEach, kPanels)};
  }
};

}  // namespace clearhead::detail::hopper
