#include "backends/cpu/schedule.hpp"

#include <algorithm>
#include <thread>

namespace clearhead::detail::cpu {
namespace {

/// A panel's share of a core's second-level cache.
constexpr size_t kPanelBytes = size_t{512} << 10U;

/// Below this many multiply-adds, waking a thread costs more than it saves.
constexpr double kWorkPerThread = 1 << 19;

/// Enough for the threads to finish together.
constexpr int kPanelsPerThread = 4;

int64_t unit_count(const Params& params) {
  return (int64_t{params.batch} + (params.packed ? 1 : 0)) * params.keys.heads;
}

Extent rows_past_the_last(const Side& side, int batch) {
  const int end = end_of_sequences(side, batch);
  return {end, 0, side.rows - end};
}

/// Rises through all the panels that a worker runs.
int64_t progress_mark(int64_t ticket, int tile) {
  return ticket * (kMaxRows / kTileKeys) + tile + 1;
}

struct BlockShape {
  int queries;
  int heads;
};

/// Every lane works through all the keys that any lane lists. So the lanes hold heads that share their lists, and only
/// as many different lists as it takes to fill a vector.
BlockShape gathering_block(const Params& params) {
  constexpr int kWidestVector = 16;
  const int heads = std::min({params.group(), params.mask_lists.sharing_heads, kBlockLanes});
  return {std::clamp(greater(kWidestVector / heads, params.mask_lists.block_queries), 1, kBlockLanes / heads), heads};
}

/// At most.
int64_t blocks_in_a_unit(const Params& params) {
  const BlockShape shape = gathers(params) ? gathering_block(params) : BlockShape{kBlockLanes, 1};
  return int64_t{ceil_div(params.queries.rows, shape.queries)} * ceil_div(params.group(), shape.heads);
}

}  // namespace

Unit::Unit(const Params& params, int sequence_index, int key_head_index)
    : index(sequence_index),
      key_head(key_head_index),
      sequence(index < params.batch
                   ? sequence_of(params, index)
                   : Sequence{rows_past_the_last(params.queries, index), rows_past_the_last(params.keys, index), {}}),
      visibility(params.band, sequence),
      heads{key_head * params.group(), (key_head + 1) * params.group()} {
  if (gathers(params)) {
    const BlockShape shape = gathering_block(params);
    block_queries = shape.queries;
    block_heads = shape.heads;
  } else if (sequence.queries.length > 0) {
    block_heads = std::clamp(kBlockLanes / sequence.queries.length, 1, heads.size());
  }
}

int64_t Unit::block_count() const {
  return int64_t{ceil_div(sequence.queries.length, block_queries)} * ceil_div(heads.size(), block_heads);
}

Block Unit::block(int64_t number) const {
  const int head_parts = ceil_div(heads.size(), block_heads);
  const int query = static_cast<int>(number / head_parts) * block_queries;
  const int head = heads.begin + static_cast<int>(number % head_parts) * block_heads;
  return {{query, lesser(query + block_queries, sequence.queries.length)},
          {head, lesser(head + block_heads, heads.end)}};
}

Schedule::Schedule(const Params& params, int threads, size_t block_bytes) {
  const int64_t sequences = params.packed ? 1 : params.batch;
  const int64_t unit_blocks = blocks_in_a_unit(params);
  const int64_t blocks = greater(unit_blocks * params.keys.heads * sequences, unit_count(params));
  const double work =
      static_cast<double>(blocks) * kBlockLanes * params.keys.rows * (params.key_dim + params.value_dim);
  const auto worth_waking = static_cast<int64_t>(lesser<double>(work / kWorkPerThread, threads));
  workers = static_cast<int>(greater<int64_t>(lesser(worth_waking, blocks), 1));

  const int64_t shared_evenly = workers == 1 ? blocks : blocks / (int64_t{workers} * kPanelsPerThread);
  const auto cached = gathers(params) ? 1 : static_cast<int64_t>(kPanelBytes / block_bytes);
  panel_blocks =
      static_cast<int>(std::clamp<int64_t>(std::min({shared_evenly, cached, unit_blocks}), 1, kMaxPanelBlocks));

  sums_by_worker = workers < sequences * params.keys.heads;
  if (unit_blocks > panel_blocks || gathers(params)) {
    sums_rows = (sums_by_worker ? workers : sequences * params.keys.heads) * params.keys.rows;
  }
}

PanelQueue::PanelQueue(const Params& params, const Schedule& schedule)
    : params_(&params), schedule_(schedule), progress_(schedule.workers), shares_(schedule.workers) {
  for (int worker = 0; worker < schedule.workers; ++worker) {
    shares_[worker].next_unit = unit_count(params) * worker / schedule.workers;
    shares_[worker].end_unit = unit_count(params) * (worker + 1) / schedule.workers;
  }
}

Unit PanelQueue::unit_of(int64_t number) const {
  const int key_heads = params_->keys.heads;
  return {*params_, static_cast<int>(number / key_heads), static_cast<int>(number % key_heads)};
}

int64_t PanelQueue::panel_count(const Unit& unit) const {
  return greater<int64_t>(ceil_div<int64_t>(unit.block_count(), schedule_.panel_blocks), 1);
}

/// The tiles that a panel sees, widened to take in those that no panel sees. Both ends rise with the panel.
Range PanelQueue::tiles_of(const Unit& unit, int64_t number) const {
  const auto keys_seen_by = [&](int64_t block) { return unit.visibility.keys_of_any(unit.block(block).queries); };
  const auto end_of = [&](int64_t panel) {
    const bool last = panel == panel_count(unit) - 1;
    const int end = last ? unit.sequence.keys.length : keys_seen_by((panel + 1) * schedule_.panel_blocks - 1).end;
    return ceil_div(greater(end, 0), kTileKeys);
  };
  if (number == 0) return {0, end_of(0)};
  return {lesser(keys_seen_by(number * schedule_.panel_blocks).begin / kTileKeys, end_of(number - 1)), end_of(number)};
}

Panel PanelQueue::panel_of(const Unit& unit, int64_t number) const {
  Panel panel;
  panel.unit = unit;
  panel.first_block = number * schedule_.panel_blocks;
  panel.block_count = static_cast<int>(lesser<int64_t>(unit.block_count() - panel.first_block, schedule_.panel_blocks));
  panel.tiles = tiles_of(unit, number);
  return panel;
}

void PanelQueue::open(int64_t unit_number, int worker) {
  Share& share = shares_[worker];
  share.open_unit = unit_of(unit_number);
  share.panels_left = panel_count(share.open_unit);
  share.turns.clear();
  // Nobody joins a unit while fresh ones remain, so the sums of this worker's previous unit are free by now.
  const int64_t rows = params_->keys.rows;
  const int64_t own_row =
      (params_->packed ? share.open_unit.key_head : unit_number) * rows + share.open_unit.sequence.keys.start;
  share.sums_row = schedule_.sums_by_worker ? worker * rows : own_row;
}

PanelQueue::Share& PanelQueue::share_to_take_from(int worker) {
  const auto units_left = [](const Share& share) { return share.end_unit - share.next_unit; };
  const auto share_with_most = [&](auto measure) -> Share& {
    return *std::max_element(shares_.begin(), shares_.end(),
                             [&](const Share& a, const Share& b) { return measure(a) < measure(b); });
  };
  Share& own = shares_[worker];
  if (own.panels_left > 0) return own;
  if (units_left(own) > 0) {
    open(own.next_unit++, worker);
    return own;
  }
  if (Share& longest = share_with_most(units_left); units_left(longest) > 0) {
    open(--longest.end_unit, worker);
    return own;
  }
  return share_with_most([](const Share& share) { return share.panels_left; });
}

std::optional<Panel> PanelQueue::next(int worker) {
  std::unique_lock lock(mutex_);
  Share& share = share_to_take_from(worker);
  if (share.panels_left == 0) return std::nullopt;
  const int64_t number = --share.panels_left;
  const int64_t ticket = next_ticket_++;
  const Unit unit = share.open_unit;
  const int64_t sums_row = share.sums_row;
  // A panel that visits all its tiles answers for those before it. Under a Mask it skips some, and answers for itself.
  std::erase_if(share.turns, [&](const Turn& turn) { return turn.worker == worker; });
  progress_[worker].follows = share.turns;
  if (!params_->mask_lists.given()) share.turns.clear();
  if (number > 0) share.turns.push_back({worker, ticket});
  lock.unlock();

  Panel panel = panel_of(unit, number);
  panel.leads = number == panel_count(panel.unit) - 1;
  if (!panel.leads) panel.inherited = tiles_of(panel.unit, number + 1);
  if (number > 0) panel.passed_on = tiles_of(panel.unit, number - 1);
  panel.sums_row = sums_row;
  panel.worker = worker;
  panel.ticket = ticket;
  return panel;
}

std::optional<Panel> PanelQueue::likely_after(const Panel& panel) const {
  if (panel.first_block > 0) return panel_of(panel.unit, panel.first_block / schedule_.panel_blocks - 1);
  const int64_t next_unit = int64_t{panel.unit.index} * params_->keys.heads + panel.unit.key_head + 1;
  if (next_unit == unit_count(*params_)) return std::nullopt;
  const Unit unit = unit_of(next_unit);
  return panel_of(unit, panel_count(unit) - 1);
}

void PanelQueue::wait_for_turn(const Panel& panel, int tile) const {
  for (const Turn& turn : progress_[panel.worker].follows) {
    const int64_t mark = progress_mark(turn.ticket, tile);
    while (progress_[turn.worker].value.load(std::memory_order_acquire) < mark) std::this_thread::yield();
  }
}

void PanelQueue::finish_tile(const Panel& panel, int tile) {
  progress_[panel.worker].value.store(progress_mark(panel.ticket, tile), std::memory_order_release);
}

}  // namespace clearhead::detail::cpu
