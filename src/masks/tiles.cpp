#include "masks/tiles.hpp"

#include <array>
#include <map>

#include "core/limits.hpp"
#include "core/text.hpp"

namespace clearhead::detail::masks {
namespace {

constexpr int kSize = MaskLists::kPatternSize;

struct Tile {
  std::array<uint64_t, 2 * kSize> bits{};
  bool keeps_some = false;
  bool hides_some = false;
};

struct Entry {
  int block;
  int cut;
};

template <class Sees>
Tile evaluate(int64_t rows, int64_t columns, Sees sees) {
  Tile tile;
  for (int row = 0; row < lesser<int64_t>(rows, kSize); ++row) {
    for (int column = 0; column < lesser<int64_t>(columns, kSize); ++column) {
      const bool seen = sees(row, column);
      tile.bits[2 * row + column / 64] |= uint64_t{seen} << column % 64;
      (seen ? tile.keeps_some : tile.hides_some) = true;
    }
  }
  return tile;
}

void check_size(std::string_view name, int64_t size, int64_t limit) {
  if (size < 0 || size > limit) refuse(name, " is ", size, ". Use 0 to ", limit, ".");
}

}  // namespace

TileLists lower(const Predicate& sees, int64_t batch, int64_t heads, int64_t queries, int64_t keys) {
  if (!sees) refuse("sees is empty. Pass a function of the sequence, the head, the query and the key.");
  check_size("batch", batch, kMaxSequences);
  check_size("heads", heads, kMaxHeads);
  check_size("queries", queries, kMaxRows);
  check_size("keys", keys, kMaxRows);

  TileLists result;
  result.lists = ceil_div<int64_t>(queries, kSize);
  std::map<decltype(Tile::bits), int> numbers;
  const auto cut_of = [&](const Tile& tile) {
    if (!tile.hides_some) return MaskLists::kWhole;
    const auto [found, is_new] = numbers.try_emplace(tile.bits, static_cast<int>(numbers.size()));
    if (is_new) result.patterns.insert(result.patterns.end(), tile.bits.begin(), tile.bits.end());
    return found->second;
  };

  std::vector<std::vector<Entry>> lists;
  for (int64_t index = 0; index < batch * heads; ++index) {
    for (int64_t query = 0; query < queries; query += kSize) {
      std::vector<Entry>& list = lists.emplace_back();
      for (int64_t key = 0; key < keys; key += kSize) {
        const Tile tile = evaluate(queries - query, keys - key, [&](int row, int column) {
          return sees(index / heads, index % heads, query + row, key + column);
        });
        if (tile.keeps_some) list.push_back({static_cast<int>(key / kSize), cut_of(tile)});
      }
      result.entries = greater<int64_t>(result.entries, std::ssize(list));
    }
  }

  for (std::vector<Entry>& list : lists) {
    list.resize(result.entries, {MaskLists::kNoBlock, MaskLists::kWhole});
    for (const Entry& entry : list) {
      result.blocks.push_back(entry.block);
      result.cuts.push_back(entry.cut);
    }
  }
  return result;
}

}  // namespace clearhead::detail::masks
