#include "backends/hopper/backward/saved_squares.hpp"

#include <algorithm>

#include "backends/hopper/schedule/order.hpp"

namespace clearhead::detail::hopper {
namespace {

// The room is linear in tokens: enough for rows that see this many keys on average, up to a limit.
constexpr int kAverageKeys = 2048;
constexpr int64_t kMostBytes = int64_t{2} << 30;

/// The most squares that a tile of queries can see, if each sees no more than this many keys.
int64_t squares_across(int64_t keys) {
  return ceil_div<int64_t>(keys, kGroupRows) + 1;
}

}  // namespace

SavedSquares place_saved_squares(const Params& params, const gpu::WorkList& key_work, const Machine& machine,
                                 WorkspaceCursor& workspace) {
  const auto tiles = TileNumbers<kGroupRows>::of(params, params.queries);
  const int64_t across = lesser<int64_t>(ceil_div(params.keys.rows, kGroupRows),
                                         squares_across(int64_t{params.band.left} + params.band.right + kGroupRows));
  const int64_t enough = across * tiles.count * params.queries.heads;
  const int64_t room = std::min({enough, params.row_count() * squares_across(kAverageKeys) / kGroupRows,
                                 kMostBytes / static_cast<int64_t>(sizeof(SavedSquares::Square))});
  if (room <= 0) return {};

  SavedSquares saved{.data = workspace.take<SavedSquares::Square>(1 + room),
                     .room = static_cast<int>(room),
                     .holds_all = room == enough,
                     .division = workspace.take<SavedSquares::Division>(1),
                     .tiles = tiles,
                     .origins = workspace.take<int>(tiles.count),
                     .work = query_work(params, kQueryGradientTile, machine.multiprocessors),
                     .followers = followers_for(params, key_work, machine)};
  if (saved.followers != 0) {
    saved.work.section_items = 1;  // head by head, as they are finished
    saved.work.last_section_items = machine.multiprocessors;
  }
  place_tables(saved.work, params, workspace);
  return saved;
}

}  // namespace clearhead::detail::hopper
