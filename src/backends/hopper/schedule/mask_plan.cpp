// Lays out a MaskPlan in the workspace, and fills it.
#include <algorithm>

#include "backends/hopper/schedule/order.hpp"
#include "backends/hopper/schedule/packed_lists.hpp"
#include "backends/hopper/schedule/plan_mask.hpp"
#include "backends/hopper/schedule/pool_bits.hpp"
#include "backends/hopper/schedule/reach_limits.hpp"

namespace clearhead::detail::hopper {
namespace {

/// Room for the bits of a mask's cut tiles: 32 MiB, or if that is more, enough for the edges of documents.
constexpr int64_t kLeastPooledSquares = 1 << 16;
constexpr int64_t kPooledTilesInLine = 4;

}  // namespace

MaskPlan place_mask_plan(const Params& params, TileShape shape, bool over_keys, int blocks,
                         WorkspaceCursor& workspace) {
  using gpu::LineDetail;
  if (!params.masked()) return {};
  const bool sums = over_keys && !has_query_pass(head_class_of(params), variant_of(params));
  const bool in_order = sums && params.deterministic;
  const LineDetail of_queries = sums && !in_order ? LineDetail::summaries : LineDetail::bits;
  MaskPlan plan;
  plan.tiles =
      gpu::place_mask_tiles(params, shape, of_queries, over_keys ? LineDetail::bits : LineDetail::none, workspace);
  const size_t end_of_zeroed = workspace.used();
  plan.pooled = workspace.take<unsigned long long>(1);
  plan.tiles.zeroed_bytes += workspace.used() - end_of_zeroed;
  plan.work = gpu::place_masked_work(
      params, plan.tiles,
      {.over_keys = over_keys, .unit_heads = params.group(), .blocks = blocks, .in_order = in_order},
      /*splits=*/over_keys, workspace);
  const int squares = shape.queries * shape.keys / (kGroupRows * kGroupRows);
  plan.bits = workspace.take<uint32_t>(int64_t{blocks} * MaskPlan::kSteps * squares * MaskPlan::kSquareWords);

  const gpu::TileLines& lines = plan.tiles.lines(over_keys);
  const int64_t count = int64_t{lines.numbers.count} * (params.queries.heads / lines.sharing_heads);
  const int64_t room = greater(kLeastPooledSquares / squares, kPooledTilesInLine * count);
  plan.pool_tiles =
      static_cast<int>(std::min({room, count * plan.tiles.lines(!over_keys).numbers.tiles, int64_t{kMaxRows}}));
  plan.pool = workspace.take<uint32_t>(int64_t{plan.pool_tiles} * squares * MaskPlan::kSquareWords);
  plan.first_pooled = workspace.take<int>(count * lines.words);
  if (params.mask_lists.given()) plan.tiles.booleans = place_packed_lists(params, lines.sharing_heads, workspace);

  // Those limits are for a problem's typical row, whose longest rows have twice as many parts.
  plan.most_finished_parts = 2 * reach_limits(params, head_class_of(params)).finished_up_to / shape.keys;
  return plan;
}

void plan_mask(const Params& params, const MaskPlan& plan, const Launch& launch) {
  Params planned = params;
  const bool packs = params.mask_lists.given() && plan.tiles.booleans.words != nullptr;
  if (packs) {
    pack_lists(params, plan.tiles, launch);
    planned.mask_lists = {};  // without lists, both readers take the booleans
  }
  gpu::classify_tiles(planned, plan.tiles, launch);
  gpu::order_masked_work(params, plan.tiles, plan.work, launch);
  if (packs) planned.mask.data = plan.tiles.booleans.words;  // pool_bits skips a problem without a mask
  pool_bits(planned, plan, launch);
}

}  // namespace clearhead::detail::hopper
