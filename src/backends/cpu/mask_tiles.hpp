// Which tiles a Mask lets some queries see, and what it hides inside them.
#pragma once

#include <array>

#include "backends/cpu/schedule.hpp"
#include "backends/launch.hpp"

namespace clearhead::detail::cpu {

static_assert(kBlockLanes == 64 && kTileKeys == 64, "a word has a bit for each lane, or for each key of a tile");

using BitSquare = std::array<uint64_t, 64>;

/// Bit j of word i becomes bit i of word j.
void transpose_bits(BitSquare& words);

/// For each lane of a block, a bit for each key of a tile that it sees. The words are as wide as a vector's lanes.
struct KeyBits {
  std::array<std::array<uint32_t, kBlockLanes>, 2> halves{};

  void set(int lane, uint64_t keys) {
    halves[0][lane] = static_cast<uint32_t>(keys);
    halves[1][lane] = static_cast<uint32_t>(keys >> 32U);
  }
};

/// Either may be true without need, but is never false by mistake.
struct MaskSummary {
  bool keeps_some = false;
  bool hides_some = false;
};

/// `keys` lie in one tile.
MaskSummary summarise_lists(const MaskLists& lists, const Unit& unit, const Block& block, Range keys);

KeyBits key_bits_of(const MaskLists& lists, const Unit& unit, const Block& block, int tile);

/// The tiles that some of a unit's queries may see, in any of its heads. Without a Mask that is every tile.
class SeenTiles {
 public:
  SeenTiles(const Params& params, WorkspaceCursor& cursor) : lists_(&params.mask_lists) {
    if (!lists_->given() || gathers(params)) return;
    const int tiles = ceil_div(params.keys.rows, kTileKeys);
    seen_ = cursor.take<uint64_t>(tiles / 64 + 1);
    if (lists_->ranges != nullptr) reaches_ = cursor.take<Range>(int64_t{tiles} * lists_->entries);
  }

  void find(const Unit& unit, Range queries);

  /// The first from `tile` on, or `end` if there is none before that.
  int next(int tile, int end) const { return seen_ == nullptr ? lesser(tile, end) : next_listed(tile, end); }

  /// Narrows `keys` to those from the first seen tile to the last.
  Range narrow(Range keys) const { return {greater(keys.begin, keys_.begin), lesser(keys.end, keys_.end)}; }

 private:
  int next_listed(int tile, int end) const;
  void add(Range keys);
  void measure_reaches(const Unit& unit);

  const MaskLists* lists_;
  uint64_t* seen_ = nullptr;  // a bit for each tile
  Range keys_{0, kMaxRows};
  Range* reaches_ = nullptr;             // [tile][entry]: the queries that the tile's ranges span
  std::array<int, 2> measured_{-1, -1};  // the unit that `reaches_` is of
};

}  // namespace clearhead::detail::cpu
