// The backward kernel's sizes and shared memory: all that its loading, computing and writing warps agree on.
#pragma once

#include "backends/hopper/backward/terms.cuh"
#include "backends/hopper/ptx/tile.cuh"
#include "backends/hopper/schedule/masked_steps.cuh"

namespace clearhead::detail::hopper {

template <class Element, int kKeyColumns, int kValueColumns, Variant kKernelVariant>
struct BackwardShared {
  using T = Element;
  static constexpr int kKeyDim = kKeyColumns;
  static constexpr int kValueDim = kValueColumns;
  static constexpr Variant kVariant = kKernelVariant;
  static constexpr bool kGeneral = kVariant == Variant::general;
  static constexpr int kQueries = backward_tile({kKeyDim, kValueDim}, kVariant).queries;
  static constexpr int kKeys = backward_tile({kKeyDim, kValueDim}, kVariant).keys;
  static constexpr int kGroups = Tallies::kWriters;
  static constexpr int kComputeWarps = 4 * kGroups;
  static constexpr int kQueryWarps = kKeyDim <= 64 ? 4 : 0;  // that compute nothing but the query gradient

  static constexpr int kPanelWidth = sum_width({kKeyDim, kValueDim}, kVariant);
  static constexpr bool kSumsQueries = !has_query_pass({kKeyDim, kValueDim}, kVariant);
  static constexpr bool kMayBeFollowed = !kSumsQueries && !always_masked(kVariant);  // see SavedSquares

  /// Whether each warpgroup takes half of the keys. With wider heads, one takes grad_v and the other grad_k.
  static constexpr bool kSplitsKeys = kKeys == kGroups * kGroupRows;
  static constexpr bool kHalves = halves_query_gradient({kKeyDim, kValueDim});
  static constexpr bool kStagesBias = kGeneral && backward_maps_bias({kKeyDim, kValueDim});
  static constexpr bool kSubtractsInProducts = subtracts_in_products(kVariant);

  // What fits in shared memory.
  static constexpr int kKeyStages = kKeyDim <= 64 ? 2 : 1;
  static constexpr int kQueryStages = kKeyDim <= 64 ? (kGeneral ? 3 : 4) : !kSplitsKeys && kKeyDim < 256 ? 3 : 2;
  static constexpr int kGradStages = kSplitsKeys ? kQueryStages : kSumsQueries ? 1 : kValueDim <= 128 ? 3 : 2;
  static constexpr int kParcels = kKeyDim == 256 || (kKeyDim > 64 && kGeneral) ? 1 : 2;

  // Each computing warpgroup has a ring of parcels. But with kQueryWarps one ring is for the query gradient and one
  // for the other two, and each writer serves one slot of both.
  static constexpr int kQueryParcels = 0;
  static constexpr int kKeyParcels = 1;

  /// A result on its way from a computing warpgroup to its writer.
  union Parcel {
    SharedTile<kGroupRows, (kSumsQueries ? 2 : 1) * kPanelColumns> rounded;  // finished gradients
    float panel[kGroupRows * kPanelWidth];  // a part of a sum, laid out as in PanelSums
  };

  using Block = std::conditional_t<kSubtractsInProducts, QueryTerms, QueryBlock>;

  /// Arrives with the step's queries.
  struct StepNotes {
    Block blocks[QueryBlocks::kPerTile];
    struct alignas(16) {
      int tile;
      int head;
      uint32_t flags[2];  // copies: ptxas would wait at once for a value that all lanes read from one address
    } step;
  };

  /// Each half of the query gradient needs its keys' columns at the start of a panel.
  using Keys = SharedTile<kKeys, kKeyDim, kHalves ? kPanelWidth : kPanelColumns>;
  using Values = SharedTile<kKeys, kValueDim>;

  /// Without a mask, the queue is as long as the room that the notes leave.
  using UnmaskedSteps = std::conditional_t<(kKeyDim > 64 && kSubtractsInProducts), StepQueue<3, 4>, StepQueue<4, 8>>;
  using Steps =
      std::conditional_t<takes_masks(kVariant), StepQueue<kMaskedQueueSlots, kGeneral ? 4 : 1>, UnmaskedSteps>;

  Keys first_resident[kKeyStages];
  Values second_resident;
  SharedTile<kQueries, kKeyDim> q[kQueryStages];
  SharedTile<kQueries, kValueDim> grad_out[kGradStages];
  Optional<kSumsQueries, SharedTile<kKeys, kQueries>[2]> grad_scores;
  [[no_unique_address]] Optional<kStagesBias, SharedTile<kQueries, kKeys>> bias;
  [[no_unique_address]] Optional<!kSplitsKeys, float4[kQueries / 8][128]>
      weights;  // from the grad_v warpgroup to the other
  StepNotes notes[kQueryStages];
  [[no_unique_address]] Optional<kSubtractsInProducts, TermPicker> picker;
  Steps steps;
  ItemQueue items;
  Ring<kKeyStages> first_ring;
  Ring<1> second_ring;
  Ring<kQueryStages> q_ring;
  [[no_unique_address]] Optional<!kSplitsKeys, Ring<kGradStages>> grad_out_ring;  // otherwise it goes with the queries
  [[no_unique_address]] Optional<kSumsQueries, Ring<2>> grad_scores_ring;
  Ring<kParcels> parcel_rings[kGroups];
  Barrier fetched[kGroups][kParcels];  // the parcel holds the other items' sum
  [[no_unique_address]] Optional<kStagesBias, Ring<1>> bias_ring;
  [[no_unique_address]] Optional<!kSplitsKeys, Ring<1>> weights_ring;
  // Last, to keep the picker and the terms far from the end. compute-sanitizer is reported to check 2 KiB from the
  // start of a product's operand, whatever it reads (NVIDIA/compute-sanitizer-samples, issue 19).
  Parcel parcels[kGroups][kParcels];

  __device__ __forceinline__ void init() {
    items.init(kComputeWarps + kQueryWarps + 1 + kGroups);
    steps.init(kQueryWarps + 1 + kGroups);
    first_ring.init(1, kSumsQueries ? kComputeWarps + kQueryWarps : 4);
    second_ring.init(1, kSumsQueries ? kComputeWarps : 4);
    q_ring.init(1, kComputeWarps);
    if constexpr (kSumsQueries) {
      grad_scores_ring.init(kKeys / kWarpRows * kWarpArrivals, kQueryWarps != 0 ? kQueryWarps : kComputeWarps);
    }
    if constexpr (kStagesBias) bias_ring.init(1, kComputeWarps);
    if constexpr (kSubtractsInProducts) picker.init();
    if constexpr (!kSplitsKeys) {
      grad_out_ring.init(1, kComputeWarps);
      weights_ring.init(4 * kWarpArrivals, 4);
    }
    for (int index = 0; index < 2; ++index) {
      parcel_rings[index].init(4 * kWarpArrivals, 1);
      for (int slot = 0; slot < kParcels; ++slot) fetched[index][slot].init(1);
    }
  }

  // An item is done with its values before its keys, and needs its keys first. So, if alike and short of room, they
  // swap places with each item.
  __device__ __forceinline__ static uint32_t swapped(uint32_t n) {
    static_assert(!kHalves || (offsetof(BackwardShared, second_resident) == sizeof(first_resident[0]) &&
                               offsetof(BackwardShared, second_ring) ==
                                   offsetof(BackwardShared, first_ring) + sizeof(first_ring)),
                  "those that swap places are neighbours");
    return kHalves ? n % 2 : 0;
  }
  __device__ __forceinline__ auto& k(uint32_t n) { return *(&first_resident[n % kKeyStages] + swapped(n)); }
  __device__ __forceinline__ auto& v(uint32_t n) { return *(&second_resident - swapped(n)); }
  __device__ __forceinline__ auto& k_ring(uint32_t n) { return *(&first_ring + swapped(n)); }
  __device__ __forceinline__ auto& v_ring(uint32_t n) { return *(&second_ring - swapped(n)); }

  __device__ __forceinline__ auto& q_of(uint32_t step) { return q[q_ring.slot(step)]; }
  __device__ __forceinline__ auto& notes_of(uint32_t step) { return notes[q_ring.slot(step)]; }
  __device__ __forceinline__ auto& grad_out_of(uint32_t step) { return grad_out[step % kGradStages]; }
  __device__ __forceinline__ auto& grad_scores_of(uint32_t step) { return grad_scores[step % 2]; }

  __device__ __forceinline__ Step next_step(uint32_t& position, const BackwardArguments& arguments) {
    return steps.next(position, has_mask<kVariant>(arguments));
  }

  /// Whether an item gives only a part of its keys' and values' gradients.
  __device__ __forceinline__ static bool is_split(const WorkItem& item, const BackwardArguments& arguments) {
    return has_mask<kVariant>(arguments) ? agreed(item.slot >= 0) : arguments.head_splits > 1;
  }

  /// The panels of a step's query gradient that a warpgroup computes and its writer writes. With only one, the
  /// writers take turns.
  __device__ __forceinline__ static Range query_panels(int group, uint32_t step) {
    constexpr int kPanels = kKeyDim / kPanelWidth;
    if constexpr (!kSumsQueries) return {};
    if constexpr (kPanels == 1) return {0, step % 2 == group ? 1 : 0};
    if constexpr (kPanels == kGroups) return {group, group + 1};
    constexpr int kEach = ceil_div(kPanels, kGroups);
    return {group * kEach, lesser((group + 1) * kEach, kPanels)};
  }
};

}  // namespace clearhead::detail::hopper
