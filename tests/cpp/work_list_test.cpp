// The work list's order and the hopper kernels' steps, against brute force.

#include "backends/gpu/work_list.hpp"

#include <gtest/gtest.h>

#include <map>
#include <random>
#include <set>
#include <utility>
#include <vector>

#include "backends/hopper/schedule/steps.hpp"

namespace clearhead::detail {
namespace {

using hopper::Step;
using hopper::TileShape;
using hopper::WorkItem;

int draw(std::mt19937& random, int low, int high) {
  return std::uniform_int_distribution(low, high)(random);
}

TEST(WorkList, LongerSequencesRunEarlierAndWasteAtMostAQuarter) {
  int first_of_run = 1;
  for (int tiles = 2; tiles < gpu::kFirstRunTiles; ++tiles) {
    ASSERT_LE(gpu::run_of(tiles), gpu::run_of(tiles - 1));
    if (gpu::run_of(tiles) != gpu::run_of(tiles - 1)) first_of_run = tiles;
    ASSERT_LE(4 * tiles, 5 * first_of_run);
  }
  EXPECT_EQ(gpu::run_of(1), gpu::kRuns - 1);
  EXPECT_EQ(gpu::run_of(kMaxRows), 0);
}

// The backward waits for lower ranks, so any other order could deadlock.
TEST(WorkList, GivesEachUnitItsRanksInOrder) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 500; ++trial) {
    const gpu::WorkList list{.heads = draw(random, 1, 9),
                             .section_items = draw(random, 0, 300),
                             .last_section_items = draw(random, 0, 300),
                             .bands = draw(random, 1, 9)};
    gpu::Run run{draw(random, 0, 99), draw(random, 0, 9), draw(random, 1, 12), draw(random, 1, 40), 0};
    run.last_width = list.last_width(run, trial % 2 * draw(random, 0, 5000));
    std::map<std::pair<int, int>, int> next_rank;
    for (int item = 0; item < run.sequences * run.tiles * list.heads; ++item) {
      const gpu::WorkPlace place = list.locate(run, run.first_item + item);
      ASSERT_TRUE((Range{run.first_sequence, run.first_sequence + run.sequences}.contains(place.sequence)));
      ASSERT_TRUE((Range{0, list.heads}.contains(place.head)));
      ASSERT_LT(place.rank, run.tiles);
      ASSERT_EQ(place.rank, (next_rank[{place.sequence, place.head}]++));
    }
  }
}

TEST(WorkList, InTwoPartsGivesEachUnitItsRanksInOrderAndTheLeadingHeadsFirst) {
  std::mt19937 random(5);
  for (int trial = 0; trial < 500; ++trial) {
    const gpu::TwoPartList list{{.heads = draw(random, 1, 9),
                                 .section_items = draw(random, 0, 300),
                                 .last_section_items = draw(random, 0, 300),
                                 .bands = draw(random, 1, 9)},
                                draw(random, 0, 5)};
    std::vector<gpu::Run> run_of_item;
    std::map<std::pair<int, int>, int> expected;
    for (int sequence = 0, runs = draw(random, 1, 4); runs > 0; --runs) {
      gpu::Run run{static_cast<int>(run_of_item.size()), sequence, draw(random, 1, 4), draw(random, 1, 20), 0};
      run.last_width = list.rest.last_width(run, draw(random, 0, 2000));
      run_of_item.resize(run.first_item + run.sequences * run.tiles * list.rest.heads, run);
      for (; sequence < run.first_sequence + run.sequences; ++sequence) {
        for (int head = 0; head < list.leading_heads + list.rest.heads; ++head) expected[{sequence, head}] = run.tiles;
      }
    }

    const auto run_with = [&](int item) { return run_of_item.at(item); };
    const auto count = static_cast<int>(run_of_item.size());
    const int leading = list.leading_items(count);
    std::map<std::pair<int, int>, int> next_rank;
    for (int item = 0; item < leading + count; ++item) {
      const gpu::WorkPlace place =
          item < leading ? list.locate_leading(item, run_with) : list.locate_rest(item - leading, run_with);
      ASSERT_EQ(place.head < list.leading_heads, item < leading);
      ASSERT_EQ(place.rank, (next_rank[{place.sequence, place.head}]++));
    }
    EXPECT_EQ(next_rank, expected);
  }
}

TEST(WorkList, OnlyTheFirstRunWastesMore) {
  for (int tiles = 1; tiles < gpu::kFirstRunTiles; ++tiles) ASSERT_GT(gpu::run_of(tiles), 0);
  EXPECT_EQ(gpu::run_of(gpu::kFirstRunTiles), 0);
}

TEST(WorkList, WidensTheLastSectionOnlyWhenLittleWorkFollows) {
  gpu::WorkList list{.heads = 8, .section_items = 10, .last_section_items = 40};
  gpu::Run run{.first_item = 0, .first_sequence = 0, .sequences = 1, .tiles = 10, .last_width = 0};
  run.last_width = list.last_width(run, 400);
  EXPECT_EQ(list.locate(run, 43).rank, 3);

  run.last_width = list.last_width(run, 0);
  EXPECT_EQ(list.locate(run, 1).rank, 1);
  EXPECT_EQ(list.locate(run, 43).rank, 0);
  EXPECT_EQ(list.locate(run, 43).head, 7);

  list.bands = 2;
  EXPECT_EQ(list.locate(run, 43).rank, 3);
  EXPECT_EQ(list.locate(run, 45).rank, 0);
  EXPECT_EQ(list.locate(run, 45).head, 5);
  EXPECT_EQ(list.locate(run, 60).rank, 5);
}

struct Drawn {
  Band band;
  Sequence sequence;
  TileShape shape{};

  explicit Drawn(std::mt19937& random) {
    const auto side = [&] { return draw(random, 0, 1) == 0 ? kUnbounded : draw(random, 0, 12); };
    band = {side(), side(), draw(random, 0, 2) == 0 ? draw(random, 1, 20) : 0};
    sequence.queries.length = draw(random, 1, 40);
    sequence.keys.length = draw(random, 1, 40);
    sequence.placement = {draw(random, 0, 9), draw(random, 0, 9), draw(random, -30, 30)};
    shape = {4 * draw(random, 1, 3), 4 * draw(random, 1, 2)};
  }

  int query_tiles() const { return ceil_div(sequence.queries.length, shape.queries); }
  int key_tiles() const { return ceil_div(sequence.keys.length, shape.keys); }

  int visible_scores(int query_tile, int key_tile) const {
    const Visibility visibility(band, sequence);
    int count = 0;
    for (int query = 0; query < shape.queries; ++query) {
      for (int key = 0; key < shape.keys; ++key) {
        count += visibility.sees(query_tile * shape.queries + query, key_tile * shape.keys + key) ? 1 : 0;
      }
    }
    return count;
  }

  WorkItem item(int tile, bool over_keys) const {
    WorkItem result{sequence, 0, 0, tile, {}, {}};
    hopper::find_steps(result, band, shape, over_keys);
    return result;
  }
};

TEST(HopperSteps, ForwardVisitsExactlyTheVisibleTiles) {
  std::mt19937 random(2);
  for (int trial = 0; trial < 2000; ++trial) {
    const Drawn drawn(random);
    const int tile = draw(random, 0, drawn.query_tiles() - 1);
    const int rows = lesser(drawn.sequence.queries.length - tile * drawn.shape.queries, drawn.shape.queries);
    std::vector<int> expected;
    for (int key_tile = drawn.key_tiles() - 1; key_tile >= 0; --key_tile) {
      if (drawn.visible_scores(tile, key_tile) > 0) expected.push_back(key_tile);
    }
    if (expected.empty()) expected.push_back(drawn.key_tiles());

    std::vector<Step> steps;
    const WorkItem item = drawn.item(tile, false);
    for (int key_tile = item.streamed.end - 1; steps.empty() || !steps.back().is(Step::kLast); --key_tile) {
      steps.push_back(key_step(item, key_tile, drawn.shape.keys));
    }
    ASSERT_EQ(steps.size(), expected.size());
    for (size_t index = 0; index < steps.size(); ++index) {
      EXPECT_EQ(steps[index].tile, expected[index]);
      EXPECT_EQ(steps[index].is(Step::kLast), index + 1 == steps.size());
      EXPECT_EQ(nears_end(item, steps[index]), index + 3 == greater<size_t>(steps.size(), 3));
      EXPECT_EQ(steps[index].is(Step::kCut), drawn.visible_scores(tile, expected[index]) != rows * drawn.shape.keys);
    }
  }
}

TEST(HopperSteps, EdgesHideWhatPositionsDo) {
  std::mt19937 random(4);
  int hidden_squares = 0;
  for (int trial = 0; trial < 4000; ++trial) {
    const Drawn drawn(random);
    const TileShape shape = drawn.shape;
    const int query_tile = draw(random, 0, drawn.query_tiles() - 1);
    const int key_tile = draw(random, 0, drawn.key_tiles());
    const Step step =
        with_edges(Step{0, 0, 0, Step::kCut | Step::kLast}, drawn.band, drawn.sequence, shape, query_tile, key_tile);
    ASSERT_TRUE(step.is(Step::kLast));
    ASSERT_EQ(step.is(Step::kCut), drawn.band.chunk != 0);
    if (step.is(Step::kCut)) continue;

    const auto edges = hopper::Edges::of(step.flags);
    const Visibility visibility(drawn.band, drawn.sequence);
    const int queries = lesser(drawn.sequence.queries.length - query_tile * shape.queries, shape.queries);
    for (int query = 0; query < queries; ++query) {
      for (int key = 0; key < shape.keys; ++key) {
        const bool visible = visibility.sees(query_tile * shape.queries + query, key_tile * shape.keys + key);
        ASSERT_EQ(edges.hide_square(shape, query, key, 1), !visible);
        const bool square_hidden = edges.hide_square(shape, query / 4 * 4, key / 4 * 4, 4);
        ASSERT_FALSE(visible && square_hidden);
        hidden_squares += square_hidden ? 1 : 0;
      }
    }
  }
  EXPECT_GT(hidden_squares, 0);
}

// A writer waits for as many additions as its step's rank says, so ranks have to count exactly the earlier visits.
TEST(HopperSteps, BackwardVisitsEachVisibleTileOnceAndRanksItsVisits) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 4000; ++trial) {
    const Drawn drawn(random);
    std::map<std::pair<int, int>, int> visits;
    std::set<std::pair<int, int>> stored_directly;
    std::set<std::pair<int, int>> finished;
    for (int key_tile = 0; key_tile < drawn.key_tiles(); ++key_tile) {
      const WorkItem item = drawn.item(key_tile, true);
      const hopper::QuerySteps candidates{item, drawn.band, 2, true};
      std::set<std::pair<int, int>> visited;
      for (int number = 0; number < candidates.count(); ++number) {
        const Step step = candidates.at(number, drawn.shape);
        EXPECT_EQ(step.is(Step::kLast), number + 1 == candidates.count());
        ASSERT_TRUE(visited.emplace(step.tile, step.head).second);
        ASSERT_EQ(step.rank, (visits[{step.tile, step.head}]++));
        EXPECT_EQ(step.is(Step::kCut),
                  drawn.visible_scores(step.tile, key_tile) != drawn.shape.queries * drawn.shape.keys);
        if (step.is(Step::kStoredDirectly)) stored_directly.emplace(step.tile, step.head);
        ASSERT_FALSE(finished.contains({step.tile, step.head}));
        if (step.is(Step::kFinishes)) finished.emplace(step.tile, step.head);
      }
      for (int index = 0; index < 2 * drawn.query_tiles(); ++index) {
        const int tile = index / 2;
        const int head = index % 2;
        EXPECT_EQ(visited.contains({tile, head}), drawn.visible_scores(tile, key_tile) > 0);
      }
    }
    for (const auto& [place, count] : visits) {
      EXPECT_EQ(stored_directly.contains(place), count == 1);
      EXPECT_EQ(finished.contains(place), count > 1);
    }
    // The gradient of a tile that no item visits is zeroed beforehand.
    for (int tile = 0; tile < drawn.query_tiles(); ++tile) {
      EXPECT_EQ(hopper::contributors(drawn.band, drawn.sequence, drawn.shape, tile).empty(),
                !visits.contains({tile, 0}));
    }
  }
}

}  // namespace
}  // namespace clearhead::detail
