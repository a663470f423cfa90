// The work list's order and the hopper kernels' steps, against brute force.

#include "backends/gpu/work_list.hpp"

#include <gtest/gtest.h>

#include <map>
#include <random>
#include <set>
#include <utility>
#include <vector>

#include "backends/hopper/steps.hpp"

namespace clearhead::detail {
namespace {

using hopper::MaskSummary;
using hopper::Step;
using hopper::TileShape;
using hopper::TileState;
using hopper::WorkItem;

int draw(std::mt19937& random, int low, int high) {
  return std::uniform_int_distribution(low, high)(random);
}

TEST(WorkList, LongerSequencesRunEarlierAndWasteAtMostAQuarter) {
  int first_of_run = 1;
  for (int tiles = 2; tiles < 6000; ++tiles) {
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
    const gpu::WorkList list{.heads = draw(random, 1, 9), .section_items = draw(random, 1, 300)};
    const gpu::Run run{draw(random, 0, 99), draw(random, 0, 9), draw(random, 1, 12), draw(random, 1, 40)};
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
    hopper::for_each_key_tile<true>(drawn.item(tile, false), {}, drawn.shape.keys,
                                    [&](const Step& step) { steps.push_back(step); });
    ASSERT_EQ(steps.size(), expected.size());
    for (size_t index = 0; index < steps.size(); ++index) {
      EXPECT_EQ(steps[index].tile, expected[index]);
      EXPECT_EQ(steps[index].is(Step::kLast), index + 1 == steps.size());
      EXPECT_EQ(steps[index].is(Step::kCut), drawn.visible_scores(tile, expected[index]) != rows * drawn.shape.keys);
    }
  }
}

// A writer waits for as many additions as its step's rank says, so ranks have to count exactly the earlier visits.
TEST(HopperSteps, BackwardVisitsEachVisibleTileOnceAndRanksItsVisits) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 4000; ++trial) {
    const Drawn drawn(random);
    std::vector<TileState> states(static_cast<size_t>(2) * drawn.query_tiles() * drawn.key_tiles());
    for (TileState& state : states) state = static_cast<TileState>(draw(random, 0, 2));
    const bool masked = trial % 2 == 0;
    const MaskSummary mask{masked ? states.data() : nullptr, 0, int64_t{drawn.query_tiles()} * drawn.key_tiles(), 1,
                           drawn.query_tiles()};
    Params params;
    params.band = drawn.band;
    params.deterministic = true;
    params.mask.data = mask.states;

    std::map<std::pair<int, int>, int> visits;
    std::set<std::pair<int, int>> stored_directly;
    for (int key_tile = 0; key_tile < drawn.key_tiles(); ++key_tile) {
      const WorkItem item = drawn.item(key_tile, true);
      const hopper::QuerySteps candidates{item, mask, drawn.band, 2};
      std::set<std::pair<int, int>> visited;
      for (int number = 0; number < candidates.count(); ++number) {
        if (candidates.state(number) == TileState::hidden) continue;
        const Step step = candidates.at(number, params, drawn.shape);
        ASSERT_TRUE(visited.emplace(step.tile, step.head).second);
        ASSERT_EQ(step.rank, (visits[{step.tile, step.head}]++));
        EXPECT_EQ(step.is(Step::kCut),
                  drawn.visible_scores(step.tile, key_tile) != drawn.shape.queries * drawn.shape.keys);
        if (step.is(Step::kStoredDirectly)) stored_directly.emplace(step.tile, step.head);
      }
      for (int index = 0; index < 2 * drawn.query_tiles(); ++index) {
        const int tile = index / 2;
        const int head = index % 2;
        EXPECT_EQ(visited.contains({tile, head}),
                  drawn.visible_scores(tile, key_tile) > 0 && mask.at(0, head, tile, key_tile) != TileState::hidden);
      }
    }
    for (const auto& [place, count] : visits) EXPECT_EQ(stored_directly.contains(place), !masked && count == 1);
  }
}

}  // namespace
}  // namespace clearhead::detail
