// What the host hands to the wide kernels, and the kernels by name.
#pragma once

#include "backends/gpu/score_constants.hpp"
#include "backends/hopper/kernels.hpp"
#include "backends/hopper/tensor_map.hpp"
#include "backends/hopper/wide/work.hpp"

namespace clearhead::detail::hopper::wide {

inline constexpr int kPanelBytes = kTile * kPanelColumns * 2;

struct CommonArguments : gpu::ScoreConstants {
  RowsMap q;  // with heads for rows if work.tiling.by_heads
  RowsMap k;  // unless copies_rows
  RowsMap v;
  Params params;
  Work work;
  int piece;
  int key_panels;
  int value_panels;
  bool values_in_keys;  // they are the keys' first panels, and are not loaded again
  bool copies_rows;     // keys come one by one, from a list or from pages, and not as tiles
  bool adds_terms;      // ALiBi or a bias
  bool reads_mask;

  bool general() const { return adds_terms || reads_mask || softcap != 0 || params.dropout.seed != nullptr; }
};

struct ForwardArguments : CommonArguments {
  ForwardTensors tensors;
};

/// The L2 cache has two halves. Each page of 4 KB is at home in one, and the link between them limits atomic additions.
/// Of two pages that make an aligned pair, each half has one. So the sums can come in two copies, a pair of pages for
/// each panel of kKeys keys, and a multiprocessor adds to the page in its own half. The result is the copies' sum.
struct Copies {
  static constexpr int kPageFloats = 1024;
  static constexpr int kKeys = kPageFloats / kPanelColumns;
  static constexpr int kMultiprocessors = 256;

  int groups;        // of kKeys, or 0 if there is one copy
  int most_keys;     // an item that chooses from more adds to the first copy alone, or the cache would overflow
  uint32_t* homes;   // [group]: for each panel, a bit that names the copy in the cache's first half
  uint32_t* halves;  // [multiprocessor]: all ones in the second half

#ifdef __CUDACC__
  __device__ static uint32_t multiprocessor() {
    uint32_t number;
    asm("mov.u32 %0, %%smid;" : "=r"(number));
    return number % kMultiprocessors;
  }
#endif
};

/// Where a backward that gathers adds the gradients of keys and values. A key's row has the panels of dK and then
/// those of dV, or only the former if `merged`, which then hold dK + dV. In each 32 columns, the order is the
/// fragments'.
///
/// The first panels are added atomically, as many as the L2 cache holds. The others go through memory as 16-bit
/// *shares*, which each key then collects in the order of the items.
///
/// With `in_phase`, an item starts at the step where the other blocks are in theirs, and wraps around. Lists are
/// sorted, so all blocks then work on the same stretch of keys, and only that has to be in the cache.
struct Scatter {
  bool merged;
  bool in_phase;
  int panels;
  int atomic_panels;
  float* sums;  // [KeyTile, panel, 64], or with two copies [group, panel, copy, key of the group, 64]
  Copies copies;
  void* shares;          // [item of the piece, slot, share_columns()]
  std::uint16_t* slots;  // [key, slots_pitch]: for each item of the piece, 1 + the key's slot, or 0
  int slots_pitch;

  CLEARHEAD_HOST_DEVICE int panel_pitch() const { return copies.groups > 0 ? 2 * Copies::kPageFloats : kPanelColumns; }

  /// The first panel of a KeyTile, in the first copy.
  CLEARHEAD_HOST_DEVICE float* sums_of(int key_tile) const {
    const int within = copies.groups > 0 ? key_tile & (Copies::kKeys - 1) : 0;
    return sums + int64_t{key_tile - within} * (panels * (copies.groups > 0 ? 2 : 1) * kPanelColumns) +
           within * kPanelColumns;
  }

  CLEARHEAD_HOST_DEVICE int share_columns() const { return (panels - atomic_panels) * kPanelColumns; }
};

/// Where the other backward leaves each step's dS and then its P, a panel each, for key_gradients.cu.
struct Handover {
  static constexpr int kStepBytes = 2 * kPanelBytes;
  static constexpr int kKeys = 2 * kTile;  // of a job
  static constexpr int kColumns = 256;

  std::byte* steps[2];  // for even and odd pieces
  float* carried[2];    // [tile, job, kKeys * kColumns]: the sums of the one sequence and head that the next piece ends
  std::byte* zeros;     // a panel
  int key_jobs;         // for each KeyTile
  int jobs;             // with the values'
};

struct BackwardArguments : CommonArguments {
  RowsMap grad_out;  // like q
  BackwardTensors tensors;
  float* delta;  // by row_index, if the side results need it
  float kept_share;
  // The products take dS and P short of these factors, unless the type has the range for them: see kFoldsGains.
  float score_gain;
  float weight_gain;
  Scatter scatter;
  Handover handover;

  CLEARHEAD_HOST_DEVICE int row_panels() const { return greater(key_panels, value_panels); }
};

struct Kernels {
  Kernel forward;
  Kernel backward;
  Kernel gathered_backward;
  Kernel key_gradients;
};

Kernels kernels_for(const CommonArguments& arguments);

/// Fills scatter.copies. That and the sums must be zero, and the sums stay so.
void find_homes(Scatter scatter, const Launch& launch);

/// Adds a piece's shares to the sums.
void collect_shares(const BackwardArguments& arguments, const Launch& launch);

/// Writes grad_k and grad_v from the sums.
void round_sums(const BackwardArguments& arguments, const Launch& launch);

}  // namespace clearhead::detail::hopper::wide
