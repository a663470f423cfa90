#include "backends/cpu/gatherer.hpp"

#include <algorithm>

#include "masks/view.hpp"

namespace clearhead::detail::cpu {

void Gatherer::gather(const Unit& unit, const Block& block) {
  for (const int key : std::span(keys_, count_)) queries_of_[key] = 0;
  for (; cleared_ < unit.sequence.keys.length; ++cleared_) queries_of_[cleared_] = 0;
  count_ = 0;
  block_ = block;
  const MaskView view(params_->mask_lists, unit.index, unit.sequence, block.heads.begin);
  for (int query = block.queries.begin; query < block.queries.end; ++query) {
    const Range visible = unit.visibility.keys_of(query);
    if (visible.empty()) continue;
    view.for_each_block(query, visible, [&](Range keys, int /*cut*/) {
      for (int key = keys.begin; key < keys.end; ++key) {
        if (queries_of_[key] == 0) keys_[count_++] = key;
        queries_of_[key] |= uint64_t{1} << (query - block.queries.begin);
      }
    });
  }
  if (!std::is_sorted(keys_, keys_ + count_)) std::sort(keys_, keys_ + count_);
}

GatheredTile Gatherer::tile(int number) const {
  const int first = number * kTileKeys;
  GatheredTile tile{std::span(keys_ + first, lesser(count_ - first, kTileKeys)), {}};
  BitSquare words{};
  std::ranges::transform(tile.keys, words.begin(), [&](int key) { return queries_of_[key]; });
  transpose_bits(words);
  for (int row = 0, lane = 0; row < block_.queries.size(); ++row) {
    for (int head = 0; head < block_.heads.size(); ++head) tile.bits.set(lane++, words[row]);
  }
  return tile;
}

}  // namespace clearhead::detail::cpu
