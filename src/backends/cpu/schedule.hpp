// How a problem is cut up and shared among threads.
//
// A unit is one key head of one sequence, with the query heads that read it. Its query rows form blocks, one row to a
// vector lane. A panel is a few consecutive blocks: one thread keeps them in cache while it walks the key tiles.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <vector>

#include "core/pages.hpp"
#include "core/visibility.hpp"

namespace clearhead::detail::cpu {

inline constexpr int kBlockLanes = 64;
inline constexpr int kTileKeys = 64;
inline constexpr int kMaxPanelBlocks = 8;

/// Whether a Mask's blocks are finer than a patch. Then a panel is one small block, and walks only the keys it lists.
inline bool gathers(const Params& params) {
  const MaskLists& lists = params.mask_lists;
  return lists.blocks != nullptr && (lists.block_queries < kBlockLanes || lists.block_keys < kTileKeys);
}

/// The same queries in one or more heads. The head varies fastest along the lanes.
struct Block {
  Range queries;
  Range heads;
};

struct Unit {
  int index = 0;  // of the sequence
  int key_head = 0;
  Sequence sequence;
  Visibility visibility;
  Range heads;  // the query heads
  int block_queries = kBlockLanes;
  int block_heads = 1;  // above 1 where a few queries would leave lanes empty

  Unit() = default;

  /// When packed, index `batch` is an empty sequence whose slots are the rows past the last one.
  Unit(const Params& params, int sequence_index, int key_head_index);

  /// Blocks are ordered by their queries, so both ends of their keys rise.
  int64_t block_count() const;
  Block block(int64_t number) const;

  Range keys_of(int tile) const { return {tile * kTileKeys, lesser((tile + 1) * kTileKeys, sequence.keys.length)}; }

  /// Calls visit(keys, place of the first) for each part of `keys` whose rows are consecutive: one, unless paged.
  template <class Visit>
  void for_each_run(const Params& params, Range keys, Visit visit) const {
    for (int key = keys.begin; key < keys.end;) {
      const KeyPlace place = place_of_key(params, index, sequence, key);
      const int end = params.paged() ? lesser(key + params.pages.size - place.row, keys.end) : keys.end;
      visit(Range{key, end}, place);
      key = end;
    }
  }
};

struct Panel {
  Unit unit;
  int64_t first_block = 0;
  int block_count = 0;  // 0 in the only panel of a unit without queries

  // A unit's panels are handed out from its last queries to its first, and add to a key's gradients in that order.
  bool leads = false;    // the first handed out, which also clears the unit's unused rows
  Range tiles;           // together, the panels visit every key tile of the unit
  Range inherited;       // the tiles that an earlier panel visits
  Range passed_on;       // the tiles that a later panel visits
  int64_t sums_row = 0;  // where the unit's running sums start, of Schedule::sums_rows

  int worker = 0;
  int64_t ticket = 0;

  Block block(int number) const { return unit.block(first_block + number); }

  Range queries() const {
    return block_count == 0 ? Range{} : Range{block(0).queries.begin, block(block_count - 1).queries.end};
  }
};

/// Follows from the shapes and the number of threads. No result depends on it.
struct Schedule {
  int workers = 1;
  int panel_blocks = 1;
  bool sums_by_worker = false;  // a worker reuses one set of running sums; otherwise each unit has its own
  int64_t sums_rows = 0;        // key rows of running sums that the backward needs

  /// `block_bytes` is the scratch that each block of a panel takes.
  Schedule(const Params& params, int threads, size_t block_bytes);
};

/// Gives a worker the panels of one unit after another, which keeps that unit's keys in its cache. Each worker starts
/// with a run of units. Once through, it takes units from the end of the longest run, and last of all joins the open
/// unit that has the most panels left.
class PanelQueue {
 public:
  PanelQueue(const Params& params, const Schedule& schedule);

  std::optional<Panel> next(int worker);

  /// What the same worker gets next, unless another takes it first. Only its unit, blocks and tiles are set.
  std::optional<Panel> likely_after(const Panel& panel) const;

  /// Returns once the earlier panels are done with this inherited tile. They are already running, so this ends.
  void wait_for_turn(const Panel& panel, int tile) const;

  /// Says that the panel is done with this tile and all before it.
  void finish_tile(const Panel& panel, int tile);
  void finish_all_tiles(const Panel& panel) { finish_tile(panel, kMaxRows / kTileKeys - 1); }

 private:
  struct Turn {
    int worker = 0;
    int64_t ticket = 0;
  };

  struct Share {
    int64_t next_unit = 0;
    int64_t end_unit = 0;
    Unit open_unit;
    int64_t panels_left = 0;
    int64_t sums_row = 0;
    std::vector<Turn> turns;  // the open unit's panels that its next one has to follow
  };

  struct alignas(128) Progress {
    std::atomic<int64_t> value{0};
    std::vector<Turn> follows;  // only this worker reads it
  };

  Unit unit_of(int64_t number) const;
  int64_t panel_count(const Unit& unit) const;
  Range tiles_of(const Unit& unit, int64_t number) const;
  Panel panel_of(const Unit& unit, int64_t number) const;
  void open(int64_t unit_number, int worker);
  Share& share_to_take_from(int worker);

  const Params* params_;
  Schedule schedule_;
  std::vector<Progress> progress_;  // by worker
  std::mutex mutex_;                // guards what follows
  std::vector<Share> shares_;       // by worker
  int64_t next_ticket_ = 0;
};

}  // namespace clearhead::detail::cpu
