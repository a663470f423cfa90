#include "backends/cpu/mask_tiles.hpp"

#include <algorithm>
#include <bit>

#include "masks/view.hpp"

namespace clearhead::detail::cpu {
namespace {

/// Calls visit(view) once for each distinct set of lists among these heads.
template <class Visit>
void for_each_view(const MaskLists& lists, const Unit& unit, Range heads, Visit visit) {
  for (int head = heads.begin; head < heads.end; head = round_up(head + 1, lists.sharing_heads)) {
    visit(MaskView(lists, unit.index, unit.sequence, head));
  }
}

/// Calls visit(query) for one query of each list of blocks.
template <class Visit>
void for_each_list(const MaskLists& lists, Range queries, Visit visit) {
  for (int query = queries.begin; query < queries.end; query = round_up(query + 1, lists.block_queries)) visit(query);
}

bool overlap(Range a, Range b) {
  return greater(a.begin, b.begin) < lesser(a.end, b.end);
}

Range hull(Range a, Range b) {
  if (a.empty() || b.empty()) return a.empty() ? b : a;
  return {lesser(a.begin, b.begin), greater(a.end, b.end)};
}

}  // namespace

void transpose_bits(BitSquare& words) {
  // Each round swaps the two off-diagonal quarters of every square whose side is twice `half`.
  uint64_t low_halves = 0xFFFFFFFF;
  for (int half = 32; half > 0; half /= 2, low_halves ^= low_halves << half) {
    for (int first = 0; first < 64; first += 2 * half) {
      for (int row = first; row < first + half; ++row) {
        const uint64_t difference = ((words[row] >> half) ^ words[row + half]) & low_halves;
        words[row] ^= difference << half;
        words[row + half] ^= difference;
      }
    }
  }
}

MaskSummary summarise_lists(const MaskLists& lists, const Unit& unit, const Block& block, Range keys) {
  MaskSummary summary;
  for_each_view(lists, unit, block.heads, [&](const MaskView& view) {
    if (view.by_key()) {
      for (int key = keys.begin; key < keys.end; ++key) {
        bool whole = false;
        for (int entry = 0; entry < lists.entries; ++entry) {
          const Range queries = view.range_of(key, entry);
          summary.keeps_some |= overlap(queries, block.queries);
          whole |= queries.covers(block.queries);
        }
        summary.hides_some |= !whole;
      }
      return;
    }
    for_each_list(lists, block.queries, [&](int query) {
      int whole_keys = 0;
      view.for_each_block(query, keys, [&](Range listed, int cut) {
        summary.keeps_some = true;
        if (!view.is_pattern(cut)) whole_keys += listed.size();
      });
      summary.hides_some |= whole_keys != keys.size();
    });
  });
  return summary;
}

KeyBits key_bits_of(const MaskLists& lists, const Unit& unit, const Block& block, int tile) {
  const Range keys = unit.keys_of(tile);
  KeyBits bits;
  BitSquare words{};  // by query
  for (int head = block.heads.begin; head < block.heads.end; ++head) {
    if (head == block.heads.begin || head % lists.sharing_heads == 0) {
      const MaskView view(lists, unit.index, unit.sequence, head);
      if (view.by_key()) {
        for (int row = 0; row < keys.size(); ++row) words[row] = view.queries_of(keys.begin + row, block.queries.begin);
        transpose_bits(words);
      } else {
        for (int row = 0; row < block.queries.size(); ++row) {
          words[row] = view.keys_of(block.queries.begin + row, keys.begin);
        }
      }
    }
    for (int row = 0; row < block.queries.size(); ++row) {
      bits.set(row * block.heads.size() + head - block.heads.begin, words[row]);
    }
  }
  return bits;
}

void SeenTiles::add(Range keys) {
  const Range tiles = keys.tiles(kTileKeys);
  for (int tile = tiles.begin; tile < tiles.end; ++tile) seen_[tile / 64] |= uint64_t{1} << tile % 64;
  keys_ = hull(keys_, keys);
}

void SeenTiles::measure_reaches(const Unit& unit) {
  measured_ = {unit.index, unit.key_head};
  const int keys = unit.sequence.keys.length;
  const int entries = lists_->entries;
  std::fill_n(reaches_, ceil_div(keys, kTileKeys) * entries, Range{});
  for_each_view(*lists_, unit, unit.heads, [&](const MaskView& view) {
    for (int key = 0; key < keys; ++key) {
      Range* reaches = &reaches_[key / kTileKeys * entries];
      for (int entry = 0; entry < entries; ++entry) reaches[entry] = hull(reaches[entry], view.range_of(key, entry));
    }
  });
}

void SeenTiles::find(const Unit& unit, Range queries) {
  if (seen_ == nullptr) return;
  std::fill_n(seen_, ceil_div(unit.sequence.keys.length, kTileKeys) / 64 + 1, 0);
  keys_ = {};
  const Range keys = queries.empty() ? Range{} : unit.visibility.keys_of_any(queries);
  if (keys.empty()) return;
  if (lists_->ranges == nullptr) {
    for_each_view(*lists_, unit, unit.heads, [&](const MaskView& view) {
      for_each_list(*lists_, queries, [&](int query) {
        view.for_each_block(query, keys, [&](Range listed, int /*cut*/) { add(listed); });
      });
    });
    return;
  }
  if (measured_ != std::array{unit.index, unit.key_head}) measure_reaches(unit);
  const Range tiles = keys.tiles(kTileKeys);
  for (int tile = tiles.begin; tile < tiles.end; ++tile) {
    const Range* reaches = &reaches_[tile * lists_->entries];
    if (std::any_of(reaches, reaches + lists_->entries, [&](Range reach) { return overlap(reach, queries); })) {
      add(unit.keys_of(tile));
    }
  }
}

int SeenTiles::next_listed(int tile, int end) const {
  for (; tile < end; tile = round_up(tile + 1, 64)) {
    const uint64_t later = seen_[tile / 64] >> tile % 64;
    if (later != 0) return lesser(tile + std::countr_zero(later), end);
  }
  return end;
}

}  // namespace clearhead::detail::cpu
