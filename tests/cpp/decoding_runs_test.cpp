// The division of decoding's keys among teams, against what the merging kernel relies on.
#include <gtest/gtest.h>

#include <random>
#include <set>
#include <vector>

#include "backends/mma/decoding/runs.hpp"

namespace clearhead::detail::gpu::decoding {
namespace {

int draw(std::mt19937& random, int low, int high) {
  return std::uniform_int_distribution(low, high)(random);
}

struct Line {
  Division division{};
  std::vector<Range> units;
  int length = 0;

  explicit Line(std::mt19937& random) {
    division.segment_tiles = draw(random, 0, 1) * 8;
    division.teams = draw(random, 1, 70);
    division.team_pieces = division.segment_tiles == 0 ? 2 : draw(random, 2, 12);
    for (int count = draw(random, 1, 9); count > 0; --count) {
      const int begin = draw(random, 0, 1) * draw(random, 0, 50);
      const int size = draw(random, 0, 1 << draw(random, 0, 10));
      units.push_back(size == 0 ? Range{} : Range{begin, begin + size});
      length += size + kUnitCost;
    }
  }
};

TEST(DecodingRuns, PiecesTileEachUnitInOrderAndHaveRoomOfTheirOwn) {
  int shared_units = 0;
  for (unsigned seed = 0; seed < 3000; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const Line line(random);
    const Division& division = line.division;
    const int run = division.run_length(line.length);
    std::set<int> taken;  // of the room for pieces
    int start = 0;
    for (const Range unit : line.units) {
      const int owner = start / run;
      const int pieces = Share(division, run, owner, unit, start).pieces();
      int next_end = unit.end;
      int next_place = 1;
      for (int team = owner; team * run < start + unit.size() + kUnitCost; ++team) {
        ASSERT_LT(team, division.teams);
        const Share share(division, run, team, unit, start);
        ASSERT_EQ(share.owner(), owner);
        ASSERT_TRUE(team != owner || share.tiles().empty() == unit.empty());
        for (int end = share.tiles().end; end > share.tiles().begin; end = next_end) {
          const Range piece = share.piece_before(end);
          ASSERT_EQ(piece.end, next_end);
          ASSERT_EQ(share.place_of(piece), team == owner ? 0 : next_place++);
          if (division.segment_tiles != 0) {
            ASSERT_EQ(piece.tiles(division.segment_tiles).size(), 1);
            ASSERT_TRUE(piece.begin == unit.begin || piece.begin % division.segment_tiles == 0);
          }
          next_end = piece.begin;
        }
      }
      ASSERT_EQ(next_end, unit.begin);
      ASSERT_EQ(next_place, pieces);

      // A unit that its owner finishes borrows the first place, which a later one may then keep.
      ASSERT_FALSE(taken.contains(owner * division.team_pieces));
      for (int place = 0; pieces > 1 && place < pieces; ++place) {
        ASSERT_LT(owner * division.team_pieces + place, division.teams * division.team_pieces);
        ASSERT_TRUE(taken.insert(owner * division.team_pieces + place).second);
      }
      shared_units += pieces > 1 ? 1 : 0;
      start += unit.size() + kUnitCost;
    }
  }
  EXPECT_GT(shared_units, 3000);
}

TEST(DecodingRuns, OneLongSequenceIsSpreadEvenly) {
  for (const int segment : {0, 32}) {
    const Division division{
        .segment_tiles = segment, .group = 4, .team_rows = 16, .most_queries = 1, .teams = 66, .team_pieces = 8};
    const Range unit{0, 4096};
    const int run = division.run_length(unit.size() + kUnitCost);
    for (int team = 0; team < division.teams; ++team) {
      EXPECT_LE(Share(division, run, team, unit, 0).tiles().size(), 64);
    }
  }
}

}  // namespace
}  // namespace clearhead::detail::gpu::decoding
