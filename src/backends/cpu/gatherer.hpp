// For masks that list single keys or small blocks: makes tiles of only the keys that a block's queries list.
#pragma once

#include <span>

#include "backends/cpu/mask_tiles.hpp"

namespace clearhead::detail::cpu {

struct GatheredTile {
  std::span<const int> keys;  // rising; at most kTileKeys
  KeyBits bits;               // with the band applied
};

class Gatherer {
 public:
  Gatherer(const Params& params, WorkspaceCursor& cursor) : params_(&params) {
    if (!gathers(params)) return;
    queries_of_ = cursor.take<uint64_t>(params.keys.rows);
    keys_ = cursor.take<int>(params.keys.rows);
  }

  /// The block's heads share their lists.
  void gather(const Unit& unit, const Block& block);

  int tiles() const { return ceil_div(count_, kTileKeys); }
  GatheredTile tile(int number) const;

  /// kMaxRows past the last tile.
  int first_key_of(int tile) const { return tile < tiles() ? keys_[tile * kTileKeys] : kMaxRows; }

 private:
  const Params* params_;
  uint64_t* queries_of_ = nullptr;  // by key of the sequence: a bit for each query of the block
  int* keys_ = nullptr;
  int count_ = 0;
  int cleared_ = 0;  // the scratch holds anything past so many keys
  Block block_;
};

}  // namespace clearhead::detail::cpu
