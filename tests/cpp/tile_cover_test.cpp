// Which tiles a query or a key reaches under a mask, against the mask's elements one by one.

#include "backends/gpu/tile_cover.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

namespace clearhead::detail {
namespace {

constexpr int kLength = 9000;
constexpr Sequence kSequence{{0, kLength, kLength}, {0, kLength, kLength}, {}};

class Covers : public testing::Test {
 protected:
  int draw(int low, int high) { return std::uniform_int_distribution(low, high)(random_); }
  gpu::TileCover any_word() { return {draw(0, 1) * gpu::kTilesPerWord, draw(4, 7)}; }

  /// Mostly of whole pieces, so that small tiles are whole and hidden too.
  uint64_t any_bits() {
    uint64_t bits = 0;
    const int kind = draw(0, 4);
    for (int piece = 0; piece < 4; ++piece) bits = bits << 16U | (kind < 2 ? kind : draw(0, 1)) * uint64_t{0xFFFF};
    return kind == 4 ? bits ^ uint64_t { 1 } << draw(0, 63) : bits;
  }

  /// Unless `exact`, a whole tile may count as cut.
  template <class Sees>
  void expect_cover(const gpu::TileCover& cover, Range bounds, bool exact, Sees sees) {
    for (int bit = 0; bit < gpu::kTilesPerWord; ++bit) {
      const Range tile = gpu::rows_of_tile(cover.first_tile + bit, cover.size());
      int seen = 0;
      for (int index = tile.begin; index < tile.end; ++index) {
        seen += sees(index) ? 1 : 0;
        ASSERT_TRUE(!sees(index) || bounds.contains(index));
      }
      const bool covered = (cover.covered >> bit & 1U) != 0;
      ASSERT_EQ((cover.touched >> bit & 1U) != 0, seen > 0);
      ASSERT_TRUE(exact ? covered == (seen == cover.size()) : !covered || seen == cover.size());
      whole_tiles_ += covered ? 1 : 0;
    }
  }

  void TearDown() override { EXPECT_GT(whole_tiles_, 0); }

 private:
  std::mt19937 random_{1};
  int whole_tiles_ = 0;
};

TEST_F(Covers, FollowRanges) {
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<int> ends(static_cast<size_t>(2) * draw(1, 4));
    for (int& end : ends) end = draw(-500, 5000);
    const MaskLists lists{.ranges = ends.data(), .entries = static_cast<int>(ends.size() / 2)};
    const MaskView view(lists, 0, kSequence, 0);
    gpu::TileCover cover = any_word();
    gpu::cover_by_ranges(cover, lists, view, 0, kLength);
    expect_cover(cover, view.bounds_of(0), lists.entries == 1, [&](int query) {
      bool seen = false;
      for (size_t at = 0; at < ends.size(); at += 2) seen |= ends[at] <= query && query < ends[at + 1];
      return seen;
    });
  }
}

TEST_F(Covers, LeaveTheLastTileWholeIfAllItsQueriesSee) {
  constexpr int kQueries = 300;
  for (const int end : {kQueries - 1, kQueries, kQueries + 1}) {
    const std::vector<int> ends{100, end};
    const MaskLists lists{.ranges = ends.data(), .entries = 1};
    gpu::TileCover cover{0, 7};
    gpu::cover_by_ranges(cover, lists, MaskView(lists, 0, kSequence, 0), 0, kQueries);
    expect_cover(cover, {100, kMaxRows}, true,
                 [&](int query) { return query >= 100 && std::min(query, kQueries - 1) < end; });
  }
}

TEST_F(Covers, FollowBlocksAndPatterns) {
  for (int trial = 0; trial < 300; ++trial) {
    const bool patterned = trial % 2 == 0;
    const int size = patterned ? MaskLists::kPatternSize : draw(1, 200);
    std::vector<int> entry_of(kLength / size + 1, -1);
    std::vector<int> blocks;
    std::vector<int> cuts;
    for (int block = draw(0, 3); block < kLength / size; block += draw(0, 3) == 0 ? draw(2, 9) : 1) {
      entry_of[block] = static_cast<int>(blocks.size());
      blocks.push_back(block);
      cuts.push_back(patterned ? draw(MaskLists::kWhole, 4) : MaskLists::kWhole);
    }
    blocks.resize(blocks.size() + draw(0, 2), MaskLists::kNoBlock);
    std::vector<uint64_t> patterns(size_t{5} * MaskLists::kPatternSize * 2);
    for (uint64_t& bits : patterns) bits = any_bits();
    const MaskLists lists{.blocks = blocks.data(),
                          .cuts = patterned ? cuts.data() : nullptr,
                          .patterns = patterns.data(),
                          .entries = static_cast<int>(blocks.size()),
                          .block_queries = MaskLists::kPatternSize,
                          .block_keys = size,
                          .pattern_count = 5};
    const MaskView view(lists, 0, kSequence, 0);
    const int query = draw(0, MaskLists::kPatternSize - 1);
    gpu::TileCover cover = any_word();
    gpu::cover_by_blocks(cover, view, query);
    expect_cover(cover, view.bounds_of(query), true, [&](int key) {
      const int entry = entry_of[key / size];
      if (entry < 0 || cuts[entry] == MaskLists::kWhole) return entry >= 0;
      return (patterns[(cuts[entry] * size + query) * 2 + key / 64 % 2] >> key % 64 & 1U) != 0;
    });
  }
}

TEST_F(Covers, FollowBooleans) {
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<uint64_t> row(static_cast<size_t>(2) * draw(1, 70));
    for (uint64_t& bits : row) bits = any_bits();
    const int keys = static_cast<int>(64 * row.size());
    gpu::TileCover cover = any_word();
    gpu::cover_by_booleans(cover, row.data(), 1, keys);
    expect_cover(cover, {0, keys}, true, [&](int key) { return key < keys && (row[key / 64] >> key % 64 & 1U) != 0; });
  }
}

}  // namespace
}  // namespace clearhead::detail
