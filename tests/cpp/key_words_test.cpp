// Where the hopper forward finds dropout's words for a tile of keys.

#include "backends/hopper/forward/key_words.hpp"

#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "backends/hopper/schedule/steps.hpp"

namespace clearhead::detail::hopper {
namespace {

class HopperKeyWords : public testing::Test {
 protected:
  int draw(int low, int high) { return std::uniform_int_distribution(low, high)(random_); }

  /// Often with empty sequences, or ones that end with a tile. Valid until the next call.
  Params draw_problem(int tile_keys) {
    const auto any_length = [&] { return draw(0, 1) == 0 ? draw(0, 2) * tile_keys : draw(1, 300); };
    Params params;
    params.batch = draw(1, 6);
    params.packed = draw(0, 1) == 0;
    params.keys.rows = any_length();
    if (!params.packed) return params;
    starts_ = {0};
    for (int index = 0; index < params.batch; ++index) starts_.push_back(starts_.back() + any_length());
    params.keys.starts = {starts_.data()};
    params.keys.rows = starts_.back() + (draw(0, 2) == 0 ? any_length() : 0);
    return params;
  }

 private:
  std::mt19937 random_{1};
  std::vector<int> starts_;
};

TEST_F(HopperKeyWords, EachTileHasItsOwnAndNoStepReadsPastTheEnd) {
  for (int trial = 0; trial < 2000; ++trial) {
    const int tile_keys = 64 << draw(0, 1);
    const int tile_blocks = tile_keys / kBlockColumns;
    const Params params = draw_problem(tile_keys);
    KeyWords words{nullptr, gpu::TileNumbers<>::of(params, params.keys, tile_keys)};
    std::vector<ColumnValues<uint32_t>> room(words.size());
    words.data = room.data();

    int64_t taken = 0;
    for (int index = 0; index < params.batch; ++index) {
      const Extent keys = extent_of(params.keys, index);
      const int first = words.tiles.first_of(index, keys.start);
      const auto start_of = [&](int tile) { return words.of_tile(first + tile) - room.data(); };
      for (int tile = 0; tile * tile_keys < keys.length; ++tile) {
        ASSERT_LT(first + tile, words.tiles.count) << "so that its words are drawn";
        ASSERT_EQ(words.tiles.sequence_with(first + tile, params, params.keys), index);
        ASSERT_GE(start_of(tile), taken);
        taken = start_of(tile) + tile_blocks;
      }
      ASSERT_LE(taken, words.size());
      ASSERT_LE(start_of(empty_step(keys.length, tile_keys, 0).tile) + tile_blocks, words.size());
    }
  }
}

}  // namespace
}  // namespace clearhead::detail::hopper
