// How decoding's keys are divided on the device, where alone the lengths are known.
//
// A *unit* is one sequence's visible tiles from the last to the first, for as many of its rows as a team holds. All
// units lie end to end on one line, and each team takes an equal run of it. The team in whose run a unit starts owns
// it. If the unit reaches further, the later teams store their pieces of it behind the owner's, and the merging kernel
// folds them in that order.
#pragma once

#include "backends/gpu/invariance.hpp"
#include "core/visibility.hpp"

namespace clearhead::detail::gpu::decoding {

/// What starting and ending a unit costs, in tiles. It also gives a unit with no keys a place on the line.
inline constexpr int kUnitCost = 2;

/// The host's part of the division.
struct Division {
  int segment_tiles;  // a power of two, or 0 if a unit may be cut anywhere
  int group;
  int team_rows;     // a sequence's rows are its queries times the group
  int most_queries;  // a sequence with more is left to another kernel
  int teams;
  int team_pieces;  // room for pieces, for each team

  CLEARHEAD_HOST_DEVICE int run_length(int line_length) const {
    return greater(static_cast<int>(ceil_div<unsigned>(line_length, teams)), 1);
  }
};

/// A sequence's units, which all have the same keys.
struct Units {
  Range keys;
  Range tiles;
  int count = 0;

  Units() = default;

  CLEARHEAD_HOST_DEVICE Units(const Params& params, const Sequence& sequence, const Division& division, int tile_keys) {
    const int queries = sequence.queries.length;
    if (queries == 0 || queries > division.most_queries) return;
    keys = Visibility(params.band, sequence).keys_of_any({0, queries});
    tiles = keys.tiles(tile_keys);
    const int rows = queries * division.group;
    count = rows <= division.team_rows ? 1 : ceil_div(rows, division.team_rows);
  }

  CLEARHEAD_HOST_DEVICE int length() const { return tiles.size() + kUnitCost; }
  CLEARHEAD_HOST_DEVICE int total_length() const { return count * length(); }
};

/// What one team does of one unit.
class Share {
 public:
  /// The unit starts at `start` on the line, and reaches into the team's run.
  CLEARHEAD_HOST_DEVICE Share(const Division& division, int run, int team, Range unit_tiles, int start)
      : unit_(unit_tiles), segment_(division.segment_tiles), run_(run), team_(team) {
    // Only sequences that share their pages many times over can have more segments than there is room for.
    whole_ = segment_ != 0 && run > (division.team_pieces - 1) * segment_ &&
             unit_.tiles(segment_).size() > division.team_pieces;
    owner_ = start >= team * run ? team : start / run;
    owners_first_ = cut((owner_ + 1) * run - start);
    tiles_ = {cut((team + 1) * run - start), cut(team * run - start)};
  }

  CLEARHEAD_HOST_DEVICE Range tiles() const { return tiles_; }
  CLEARHEAD_HOST_DEVICE int owner() const { return owner_; }
  CLEARHEAD_HOST_DEVICE bool owned() const { return owner_ == team_; }

  /// The tiles before `end` that are taken in one go.
  CLEARHEAD_HOST_DEVICE Range piece_before(int end) const {
    return {segment_ == 0 ? tiles_.begin : greater((end - 1) & -segment_, tiles_.begin), end};
  }

  /// Where a piece goes among the unit's. The owner folds all of its own into the first.
  CLEARHEAD_HOST_DEVICE int place_of(Range piece) const {
    if (owned()) return 0;
    return segment_ == 0 ? team_ - owner_ : 1 + (owners_first_ - piece.end) / segment_;
  }

  /// How many the unit has. With one, the owner finishes the rows itself.
  CLEARHEAD_HOST_DEVICE int pieces() const {
    const Range rest{unit_.begin, owners_first_};
    if (rest.empty()) return 1;
    return 1 + (segment_ == 0 ? ceil_div(rest.size(), run_) : rest.tiles(segment_).size());
  }

 private:
  /// The first of the tiles that are done by this far into the unit. A segment goes with its start.
  CLEARHEAD_HOST_DEVICE int cut(int distance) const {
    if (distance <= 0) return unit_.end;
    if (whole_ || distance >= unit_.size()) return unit_.begin;
    const int tile = unit_.end - distance;
    return segment_ == 0 ? tile : greater(tile & -segment_, unit_.begin);
  }

  Range unit_;
  int segment_;
  int run_;
  int team_;
  bool whole_;
  int owner_;
  int owners_first_;
  Range tiles_;
};

}  // namespace clearhead::detail::gpu::decoding
