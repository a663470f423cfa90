// What the host hands to the decoding kernels.
#pragma once

#include "backends/gpu/divisor.hpp"
#include "backends/gpu/score_constants.hpp"
#include "backends/mma/decoding/runs.hpp"
#include "backends/mma/decoding/shapes.hpp"

namespace clearhead::detail::gpu::decoding {

/// The rows that one worker computes for one unit.
struct RowBlock {
  int sequence;
  int query_start;  // of the sequence in q
  int key_head;
  int first;  // a sequence's rows go query by query, and within each by the heads of the group
  int count;
};

/// Of the one unit that a worker may own and leave unfinished.
struct Unfinished {
  RowBlock rows;
  int pieces;
};

struct Arguments {
  Params params;
  ForwardTensors tensors;
  ScoreConstants constants;
  Rounding rounding;
  Division division;
  Divisor group;
  Divisor page_size;
  Divisor key_heads;
  Divisor team_size;  // a worker for each key head, and each block of its rows
  int piece_rows;     // that a stored piece has room for
  int columns;        // of the head-size class
  bool paired;        // see meet_neighbour
  bool evict_first;
  bool usual_lengths;      // see read_sequence
  float* pieces;           // [team][piece][member][row] stored rows
  Unfinished* unfinished;  // by worker
  int* verdicts;           // by checker: whether the lengths and its share of the table are valid

  CLEARHEAD_HOST_DEVICE int workers() const { return division.teams * team_size.value(); }

  CLEARHEAD_HOST_DEVICE int64_t piece_floats() const {
    return int64_t{team_size.value()} * piece_rows * piece_row_floats(columns);
  }

  /// Of the first piece that a team has room for.
  CLEARHEAD_HOST_DEVICE float* stored_row(int team, int member, int row) const {
    return pieces + int64_t{team} * division.team_pieces * piece_floats() +
           (int64_t{member} * piece_rows + row) * piece_row_floats(columns);
  }
};

}  // namespace clearhead::detail::gpu::decoding
