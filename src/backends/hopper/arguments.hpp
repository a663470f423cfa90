// What the host hands to the attention kernels.
#pragma once

#include "backends/gpu/score_constants.hpp"
#include "backends/gpu/work_list.hpp"
#include "backends/hopper/backward/saved_squares.hpp"
#include "backends/hopper/column_values.hpp"
#include "backends/hopper/forward/key_words.hpp"
#include "backends/hopper/schedule/mask_plan.hpp"
#include "backends/hopper/schedule/order.hpp"
#include "backends/hopper/schedule/steps.hpp"
#include "backends/hopper/tensor_map.hpp"

namespace clearhead::detail::hopper {

struct CommonArguments : gpu::ScoreConstants {
  RowsMap q;
  RowsMap k;
  RowsMap v;
  CUtensorMap bias;  // if bias_mapped
  Params params;
  gpu::WorkList work;
  MaskPlan mask;
  /// A fragment's values times this are the scores. Leaving the factor out lets it merge into the exponential's.
  float score_unit;
  bool scales_early;  // a bias or an odd scale needs the scores themselves, so score_unit is 1
  bool changes_scores;
  bool only_alibi;
  bool only_caps;  // then whole tiles take their tanh and their exponentials in one pass
  bool bias_mapped;
};

struct ForwardArguments : CommonArguments {
  RowsMap out;
  float* lse;
  RowStatistics<float>* statistics;
  Remainders remainders;
  bool needs_maxima;   // otherwise the statistics hold a bound in place of the maximum
  KeyWords key_words;  // with dropout
};

/// What the backward needs of 16 queries of one head. Queries past the sequence's end hold zeros.
struct QueryBlock {
  // A probability is exp2(score * log2(e) - offset). If the row's maximum is huge, that is subtracted first.
  ColumnValues<float> offset;
  ColumnValues<float> delta;  // dot(grad_out, out) - grad_lse, divided by dropout's keep_scale
  ColumnValues<uint32_t> dropout_words;
  float alibi_slope;   // in score units
  uint32_t huge_rows;  // one bit each
};

/// The same where subtracts_in_products holds. A row is one query's part of the right operand of one more step of a
/// product, which takes less time than reading the values and subtracting them. Its even elements add up to minus the
/// offset in the fragments' units, or to zero if the maximum is huge, and its odd ones to minus delta. All are
/// bfloat16.
struct QueryTerms {
  // Flags in a row's last word, where they are signs of zeros.
  static constexpr uint32_t kHuge = 1U << 15U;
  static constexpr uint32_t kAnyHuge = 1U << 31U;  // of the 16 rows

  Four<uint32_t> rows[kBlockColumns];
};

/// Float sums of a gradient, as [sequence][head][panel][row] rows of a panel's width; packed rows have no sequence
/// level. A tile's rows are contiguous, so a bulk copy moves just those inside the sequence.
struct PanelSums {
  float* data;
  int sequences;
  int heads;
  int panels;
  int rows;
  int width;

  CLEARHEAD_HOST_DEVICE int64_t size() const { return int64_t{sequences} * heads * panels * rows * width; }

  /// Counts panels' rows. The backend's limit on tokens times heads keeps that inside 32 bits.
  CLEARHEAD_HOST_DEVICE uint32_t index(int sequence, int head, int panel, int row) const {
    return (static_cast<uint32_t>(sequences == 1 ? head : sequence * heads + head) * panels + panel) * rows + row;
  }

  CLEARHEAD_HOST_DEVICE float* at(uint32_t row_index) const { return data + int64_t{row_index} * width; }
  CLEARHEAD_HOST_DEVICE float* at(int sequence, int head, int panel, int row) const {
    return at(index(sequence, head, panel, row));
  }

  /// Where a row keeps a group of eight columns. The order changes with the row, which spreads a warp's stores over
  /// the banks of shared memory.
  template <int kWidth>
  CLEARHEAD_HOST_DEVICE static int octet_at(int row_in_tile, int octet) {
    return octet ^ (kWidth % 32 == 0 ? row_in_tile % 4 : kWidth % 16 == 0 ? row_in_tile % 4 / 2 : 0);
  }
};

/// All QueryBlocks or QueryTerms, by head and then by number. A tile's worth of zeros comes first, to fill tiles that
/// end early.
struct QueryBlocks {
  static constexpr int kPerTile = kGroupRows / kBlockColumns;

  void* data;
  TileNumbers<kBlockColumns> numbers;
  bool holds_terms;

  CLEARHEAD_HOST_DEVICE int64_t size(int heads) const { return kPerTile + int64_t{heads} * numbers.count; }

  template <class Block>
  CLEARHEAD_HOST_DEVICE Block* zeros() const {
    return static_cast<Block*>(data);
  }

  template <class Block>
  CLEARHEAD_HOST_DEVICE Block* at(int number, int head) const {
    return zeros<Block>() + size(head) + number;
  }
};

/// What QueryBlocks are made from.
struct QuerySources {
  Rows out;
  Remainders remainders;
  Rows grad_out;
  const RowStatistics<float>* statistics;
  const float* grad_lse;  // optional
  float* plain_delta;     // if not null, gets delta without dropout's scale
  float kept_share;
  float score_unit;
  float units_in_one;  // 1 / score_unit
};

/// For each query tile, head and writer, how many key tiles have added to the query gradient. Where SavedSquares has
/// followers, a sequence's first tile counts the items that have saved their squares instead.
struct Tallies {
  static constexpr int kWriters = 2;

  int* data;
  TileNumbers<kGroupRows> tiles;
  int heads;

  CLEARHEAD_HOST_DEVICE int64_t size() const { return int64_t{tiles.count} * heads * kWriters; }

  CLEARHEAD_HOST_DEVICE int& at(int tile_number, int head, int writer) const {
    return data[(static_cast<uint32_t>(tile_number) * heads + head) * kWriters + writer];
  }

  /// Of the sequence of this item. `head` is as the backward's work list counts heads.
  CLEARHEAD_HOST_DEVICE int& saved_items(const WorkItem& item, int head) const {
    return at(tiles.first_of(item.index, item.sequence.queries.start), head, 0);
  }
};

struct BackwardArguments : CommonArguments {
  RowsMap grad_out;
  RowsMap grad_q;
  RowsMap grad_k;
  RowsMap grad_v;
  gpu::WorkPlace* places;  // of all items, by number
  QueryBlocks query_blocks;
  Tallies tallies;
  PanelSums grad_q_sums;
  Summing summing;
  gpu::WorkList query_work;  // with Summing::none
  MaskPlan query_mask;       // likewise
  // With too few key tiles to fill the GPU, a key head's query heads are split among several items. Each then
  // writes to its own head of these sums. Under a mask the heads are the slots of split tiles, and one tile long.
  PanelSums grad_k_sums;
  PanelSums grad_v_sums;
  int head_splits;
  int heads_per_item;
  gpu::WorkCounter* counters;  // the table's, or with no table one for each block
  QuerySources sources;
  Overlap overlap;
  RowsMap left_grad_q;  // where warpgroups take halves narrower than a panel: ends with the first half
  SavedSquares saved;   // with Summing::none
};

}  // namespace clearhead::detail::hopper
