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

}  // namespace

Unit::Unit(const Params& params, int sequence_index, int key_head_index)
    : index(sequence_index),
      key_head(key_head_index),
      sequence(index < params.batch
                   ? sequence_of(params, index)
                   : Sequence{rows_past_the_last(params.queries, index), rows_past_the_last(params.keys, index), {}}),
      visibility(params.band, sequence),
      heads{key_head * params.group(), (key_head + 1) * params.group()} {
  // Under dropout each head has its own key words, which a block cannot share.
  if (params.dropout.rate == 0 && sequence.queries.length > 0) {
    block_heads = std::clamp(kBlockLanes / sequence.queries.length, 1, heads.size());
  }
}

int64_t Unit::block_count() const {
  return int64_t{ceil_div(sequence.queries.length, kBlockLanes)} * ceil_div(heads.size(), block_heads);
}

Block Unit::block(int64_t number) const {
  const int head_parts = ceil_div(heads.size(), block_heads);
  const int query = static_cast<int>(number / head_parts) * kBlockLanes;
  const int head = heads.begin + static_cast<int>(number % head_parts) * block_heads;
  return {{query, lesser(query + kBlockLanes, sequence.queries.length)}, {head, lesser(head + block_heads, heads.end)}};
}

Schedule::Schedule(const Params& params, int threads, size_t block_bytes) {
  const int64_t sequences = params.packed ? 1 : params.batch;
  const int64_t unit_blocks = int64_t{ceil_div(params.queries.rows, kBlockLanes)} * params.group();  // at most
  const int64_t blocks = greater(unit_blocks * params.keys.heads * sequences, unit_count(params));
  const double work =
      static_cast<double>(blocks) * kBlockLanes * params.keys.rows * (params.key_dim + params.value_dim);
  workers = static_cast<int>(
      greater(std::min({1.0 * threads, 1.0 * static_cast<double>(blocks), work / kWorkPerThread}), 1.0));

  const int64_t shared_evenly = workers == 1 ? blocks : blocks / (int64_t{workers} * kPanelsPerThread);
  const auto cached = static_cast<int64_t>(kPanelBytes / block_bytes);
  panel_blocks =
      static_cast<int>(std::clamp<int64_t>(std::min({shared_evenly, cached, unit_blocks}), 1, kMaxPanelBlocks));

  sums_by_worker = workers < sequences * params.keys.heads;
  if (unit_blocks > panel_blocks) {
    sums_rows = (sums_by_worker ? workers : sequences * params.keys.heads) * params.keys.rows;
  }
}

PanelQueue::PanelQueue(const Params& params, const Schedule& schedule)
    : params_(&params), schedule_(schedule), progress_(schedule.workers), open_(schedule.workers) {}

PanelQueue::OpenUnit PanelQueue::open(int64_t number, int worker) const {
  const int key_heads = params_->keys.heads;
  const Unit unit(*params_, static_cast<int>(number / key_heads), static_cast<int>(number % key_heads));
  const int64_t panels = greater<int64_t>(ceil_div<int64_t>(unit.block_count(), schedule_.panel_blocks), 1);
  // Nobody joins a unit while fresh ones remain, so the sums of this worker's previous unit are free by now.
  const int64_t own_row = (params_->packed ? unit.key_head : number) * params_->keys.rows + unit.sequence.keys.start;
  return {unit, panels, panels, schedule_.sums_by_worker ? int64_t{worker} * params_->keys.rows : own_row};
}

/// The tiles that a panel sees, widened to take in those that no panel sees. Both ends rise with the panel.
Range PanelQueue::tiles_of(const OpenUnit& open_unit, int64_t panel) const {
  const Unit& unit = open_unit.unit;
  const auto keys_seen_by = [&](int64_t block) { return unit.visibility.keys_of_any(unit.block(block).queries); };
  const auto end_of = [&](int64_t number) {
    const bool last = number == open_unit.panels - 1;
    const int end = last ? unit.sequence.keys.length : keys_seen_by((number + 1) * schedule_.panel_blocks - 1).end;
    return ceil_div(greater(end, 0), kTileKeys);
  };
  if (panel == 0) return {0, end_of(0)};
  return {lesser(keys_seen_by(panel * schedule_.panel_blocks).begin / kTileKeys, end_of(panel - 1)), end_of(panel)};
}

std::optional<Panel> PanelQueue::next(int worker) {
  std::unique_lock lock(mutex_);
  OpenUnit* source = &open_[worker];
  if (source->panels_left == 0 && next_unit_ < unit_count(*params_)) {
    *source = open(next_unit_++, worker);
  } else if (source->panels_left == 0) {
    source = &*std::max_element(open_.begin(), open_.end(),
                                [](const OpenUnit& a, const OpenUnit& b) { return a.panels_left < b.panels_left; });
    if (source->panels_left == 0) return std::nullopt;
  }
  const int64_t number = --source->panels_left;
  const int64_t ticket = next_ticket_++;
  const OpenUnit taken = *source;
  source->last_worker = worker;
  source->last_ticket = ticket;
  lock.unlock();

  Panel panel;
  panel.unit = taken.unit;
  panel.first_block = number * schedule_.panel_blocks;
  panel.block_count =
      static_cast<int>(lesser<int64_t>(taken.unit.block_count() - panel.first_block, schedule_.panel_blocks));
  panel.leads = number == taken.panels - 1;
  panel.tiles = tiles_of(taken, number);
  if (!panel.leads) panel.inherited = tiles_of(taken, number + 1);
  if (number > 0) panel.passed_on = tiles_of(taken, number - 1);
  panel.sums_row = taken.sums_row;
  panel.worker = worker;
  panel.ticket = ticket;
  panel.earlier_worker = taken.last_worker;
  panel.earlier_ticket = taken.last_ticket;
  return panel;
}

void PanelQueue::wait_for_turn(const Panel& panel, int tile) const {
  const int64_t mark = progress_mark(panel.earlier_ticket, tile);
  while (progress_[panel.earlier_worker].value.load(std::memory_order_acquire) < mark) std::this_thread::yield();
}

void PanelQueue::finish_tile(const Panel& panel, int tile) {
  progress_[panel.worker].value.store(progress_mark(panel.ticket, tile), std::memory_order_release);
}

}  // namespace clearhead::detail::cpu
