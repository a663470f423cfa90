// The host's choices on how work is cut up, ordered and summed. The limits in order.cpp were measured on an H100.
#pragma once

#include "backends/gpu/work_list.hpp"
#include "backends/hopper/schedule/mask_plan.hpp"
#include "backends/hopper/shapes.hpp"
#include "backends/launch.hpp"

namespace clearhead::detail::hopper {

/// How the key tiles' parts of a query gradient come together.
enum class Summing : std::uint8_t {
  zeroed,    // all add to zeros and none waits; a later kernel rounds
  started,   // the first stores and the others wait for that; a later kernel rounds
  finished,  // likewise, but the last waits for all, adds their sum to its own part, and rounds
  none,      // see saved_squares.hpp
};

Summing summing_for(const Params& params, int head_splits, const Machine& machine);

/// The fewest items into which to split each key head's query heads, so that they fill the GPU and share its cache.
int head_splits_for(const Params& params, TileShape shape, const Machine& machine);

/// Without its tables.
gpu::WorkList query_work(const Params& params, TileShape shape, int blocks);

/// A dense problem with at most one item for each of the `blocks` gets no table, and so needs no workspace.
gpu::WorkList place_query_work(const Params& params, TileShape shape, int blocks, WorkspaceCursor& workspace);

gpu::WorkList key_work(const Params& params, TileShape shape, int head_splits, Summing summing, const Machine& machine);

/// Takes no room without a mask. With one, the plan orders the work, and a work list only checks the lengths.
MaskPlan place_mask_plan(const Params& params, TileShape shape, bool over_keys, int blocks, WorkspaceCursor& workspace);

/// Whether each item has few queries, is the only one that sees them, and can have a block of its own. That block then
/// writes the QueryBlocks itself and needs no table, which saves launching a kernel.
bool items_stand_alone(const Params& params, const gpu::WorkList& work, int head_splits, const Machine& machine);

/// The kernel before the backward is bound by memory, and the backward by its products. So in a large problem the
/// former prepares only the leading heads with the whole GPU, and the others on a part of it while the backward begins.
struct Overlap {
  int leading_heads = 0;    // as the work list counts heads; 0 if the kernels do not overlap
  int multiprocessors = 0;  // that prepare the others
};

/// The backward takes about this many steps while that part of the GPU prepares a tile of queries.
inline constexpr double kStepsWhilePreparing = 2.5;

Overlap overlap_for(const Params& params, const gpu::WorkList& work, const Machine& machine);

/// See SavedSquares. Always fewer than the backward has blocks.
int followers_for(const Params& params, const gpu::WorkList& work, const Machine& machine);

void place_tables(gpu::WorkList& work, const Params& params, WorkspaceCursor& workspace);

}  // namespace clearhead::detail::hopper
