#include "backends/hopper/schedule/order.hpp"

#include "backends/hopper/schedule/reach_limits.hpp"
#include "backends/hopper/schedule/steps.hpp"

namespace clearhead::detail::hopper {
namespace {

bool looks_ahead_freely(const Params& params) {
  return params.band.right == kUnbounded;
}

int64_t key_tiles(const Params& params, int tile_keys) {
  return int64_t{params.packed ? 1 : params.batch} * ceil_div(params.keys.rows, tile_keys);
}

/// Then all items take equally long, and run in waves.
bool sees_all_keys(const Params& params) {
  return !params.ragged() && looks_ahead_freely(params) && params.band.left == kUnbounded && params.band.chunk == 0;
}

/// To keep the GPU full: about two for each block.
int64_t enough_items(const Machine& machine) {
  return 15 * machine.multiprocessors / 8;
}

}  // namespace

ReachLimits reach_limits(const Params& params, HeadClass heads) {
  if (heads.key_dim <= 64) return {looks_ahead_freely(params) || heads.key_dim == 64 ? 640 : 384, 0};
  if (heads.key_dim < 128) return {1024, 4096};
  if (writers_take_turns(heads, variant_of(params))) return {4096, 4096};
  if (heads.value_dim > 128) return {256, 512};
  return {256, heads.key_dim == 128 ? 2048 : 4096};
}

void place_tables(gpu::WorkList& work, const Params& params, WorkspaceCursor& workspace) {
  work.table = workspace.take<gpu::WorkTable>(1);
  if (params.ragged()) work.sorted = workspace.take<gpu::ListedSequence>(params.batch);
}

Summing summing_for(const Params& params, int head_splits, const Machine& machine) {
  const HeadClass heads = head_class_of(params);
  if (has_query_pass(heads, variant_of(params))) return Summing::none;
  if (params.masked()) return Summing::finished;  // but see MaskedSum
  const ReachLimits limits = reach_limits(params, heads);
  const int reach = typical_reach(params);
  const int tile_keys = backward_tile(heads, variant_of(params)).keys;
  if (params.keys.rows <= tile_keys || params.deterministic) return Summing::finished;
  // Within a wave no item is ahead of the next, so the last would wait at every step.
  const int64_t items = key_tiles(params, tile_keys) * params.keys.heads * head_splits;
  const bool in_step = sees_all_keys(params) && reach >= 1024 && items <= 2 * int64_t{machine.multiprocessors};
  if (reach <= limits.finished_up_to && !in_step) return Summing::finished;
  return reach >= limits.zeroed_from ? Summing::zeroed : Summing::started;
}

int head_splits_for(const Params& params, TileShape shape, const Machine& machine) {
  if (params.masked()) return 1;  // its tiles are split one by one
  const int64_t items = key_tiles(params, shape.keys) * params.keys.heads;
  // Items start as others end, and stop sharing the cache if that leaves them about three steps apart.
  const int64_t steps_per_head = ceil_div(typical_reach(params), shape.queries);
  const auto share_cache = [&](int heads) {
    return 2 * steps_per_head * heads <= int64_t{5} * machine.multiprocessors;
  };
  for (int splits = 1; splits < params.group(); ++splits) {
    if (params.group() % splits != 0) continue;
    const int64_t spare = machine.multiprocessors - items * splits;
    if (sees_all_keys(params) && spare >= 0 && 16 * spare <= machine.multiprocessors) return splits;  // one full wave
    if (items * splits < enough_items(machine)) continue;
    // Sums take room, so stop where no split would do, or the next would outgrow the queries' sums.
    if (share_cache(params.group() / splits) || !share_cache(1) || 4 * splits > params.group()) return splits;
  }
  return params.group();
}

// A section is one item for each block. The last has two or three, so that its long and short tiles even out.
gpu::WorkList query_work(const Params& params, TileShape shape, int blocks) {
  // Query heads that share their keys take no more of the cache than one does.
  const int items = blocks * lesser(params.group(), 64);
  return {.tile_rows = shape.queries,
          .heads = params.queries.heads,
          .section_items = items,
          .last_section_items = greater(items, (typical_reach(params) >= 2048 ? 3 : 2) * blocks)};
}

gpu::WorkList place_query_work(const Params& params, TileShape shape, int blocks, WorkspaceCursor& workspace) {
  gpu::WorkList work = query_work(params, shape, blocks);
  if (params.ragged() || (!params.masked() && work.most_items(params) > blocks)) place_tables(work, params, workspace);
  return work;
}

// Key tiles of one unit pass the same queries and sums. If each starts about a step after the one before, it finds
// those in the cache and seldom waits. A section's width sets that lag.
gpu::WorkList key_work(const Params& params, TileShape shape, int head_splits, Summing summing,
                       const Machine& machine) {
  const HeadClass heads = head_class_of(params);
  const int heads_per_item = params.group() / head_splits;
  const int steps_per_tile = heads_per_item * (looks_ahead_freely(params) ? 2 : 1);  // roughly, on average
  const int steps = heads_per_item * ceil_div(typical_reach(params), shape.queries);
  // A part takes several of a small head's steps to arrive, and more than one where each waits for the one before.
  const bool finishes = summing == Summing::finished;
  const double small_heads_lag = heads.key_dim == 64 && !params.deterministic ? 3 : 4;
  const double lag = finishes && heads.key_dim <= 64                            ? small_heads_lag
                     : finishes && params.deterministic                         ? 2.5
                     : heads == HeadClass{192, 128} && summing != Summing::none ? 2
                                                                                : 1;
  return {.over_keys = true,
          .tile_rows = shape.keys,
          .heads = params.keys.heads * head_splits,
          .section_items = static_cast<int>(lag * machine.multiprocessors) / steps_per_tile,
          .last_section_items = (steps <= 16 ? 1 : 2) * machine.multiprocessors,
          .bands = steps <= 32 ? 1 : 4};
}

Overlap overlap_for(const Params& params, const gpu::WorkList& work, const Machine& machine) {
  // Lengths may leave the backward too little work to cover the rest, and so may starts that say nothing. Under a mask
  // the device has the last word.
  if (params.queries.lengths.data != nullptr || params.keys.lengths.data != nullptr) return {};
  if (params.masked() && has_query_pass(head_class_of(params), variant_of(params))) return {};
  const int reach = lesser(typical_reach(params), has_slot_for_every_token(params) ? 256 : kMaxRows);
  const int64_t items = key_tiles(params, work.tile_rows) * work.heads;
  // Over short rows the backward is bound by memory too, unless many heads share the keys.
  if (reach <= (params.group() >= 4 ? 64 : 128) || work.heads < 2 || items < enough_items(machine)) return {};

  // The leading items have to last until the others are prepared.
  const int long_reach = params.key_dim <= 64 ? 2048 : 1024;  // small heads' steps are short
  int parts = reach >= long_reach && !params.masked() ? 8 : 4;
  // Short items need only fill the GPU once. Long ones would then end unevenly.
  const int64_t least_leading = reach < long_reach ? 7 * machine.multiprocessors / 8 : enough_items(machine);
  while (parts > 2 && items / parts < least_leading) parts /= 2;
  return {ceil_div(work.heads, parts), ceil_div(machine.multiprocessors, reach < 512 && parts == 4 ? 3 : 4)};
}

int followers_for(const Params& params, const gpu::WorkList& work, const Machine& machine) {
  // A mask's plan does not go head by head, the product would settle on spare multiprocessors, and over short rows
  // announcing each item costs more than following saves.
  if (params.masked() || machine.spare_multiprocessors != 0 || typical_reach(params) < 256) return 0;
  const int64_t items = key_tiles(params, work.tile_rows) * work.heads;
  if (items <= machine.multiprocessors) return 0;

  // Followers idle until the first head is finished. In a few waves of items, the product only fills the last one.
  const int most = machine.multiprocessors / (head_class_of(params).key_dim < 256 ? 6 : 12);
  const int64_t waves = items / machine.multiprocessors;
  return static_cast<int>(lesser<int64_t>(greater<int64_t>(most * (waves - 3) / 8, 1), most));
}

bool items_stand_alone(const Params& params, const gpu::WorkList& work, int head_splits, const Machine& machine) {
  constexpr int kMostQueries = 384;  // two rounds of the block's warps
  if (params.ragged() || params.placements != nullptr || params.masked() || params.row_count() == 0 ||
      head_class_of(params).key_dim > kWidestSelfPrepared || params.keys.rows > work.tile_rows ||
      params.queries.rows > kMostQueries / (params.group() / head_splits) ||
      work.most_items(params) > machine.multiprocessors) {
    return false;
  }
  // Nothing would write the gradient of a query tile that sees no key.
  for (int tile = 0; tile * kGroupRows < params.queries.rows; ++tile) {
    if (contributors(params.band, sequence_of(params, 0), {kGroupRows, work.tile_rows}, tile).empty()) return false;
  }
  return true;
}

}  // namespace clearhead::detail::hopper
