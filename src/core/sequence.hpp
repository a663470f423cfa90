// Where each sequence lies in its tensors, and which lengths are valid.
#pragma once

#include "core/params.hpp"

namespace clearhead::detail {

/// One sequence's rows on one side. Rows from start + length to start + slots are padding or a gap.
struct Extent {
  int start = 0;
  int length = 0;
  int slots = 0;
};

struct Sequence {
  Extent queries;
  Extent keys;
  Placement placement;

  /// Query i lines up with key i + shift(), both counted from the start of their extents.
  CLEARHEAD_HOST_DEVICE int shift() const {
    return placement.query_position + placement.diagonal - placement.key_position;
  }
};

enum class LengthFault : std::uint8_t { none, first_start_not_zero, starts_decrease, start_past_end, bad_length };

/// Checks entries `index` and `index + 1` of the starts and entry `index` of the lengths.
CLEARHEAD_HOST_DEVICE LengthFault length_fault(const Side& side, int index) {
  int64_t slots = side.rows;
  if (side.starts.data != nullptr) {
    const int64_t start = side.starts[index];
    const int64_t end = side.starts[index + 1];
    if (index == 0 && start != 0) return LengthFault::first_start_not_zero;
    if (start < 0 || end < start) return LengthFault::starts_decrease;
    if (end > side.rows) return LengthFault::start_past_end;
    slots = end - start;
  }
  if (side.lengths.data != nullptr && (side.lengths[index] < 0 || side.lengths[index] > slots)) {
    return LengthFault::bad_length;
  }
  return LengthFault::none;
}

CLEARHEAD_HOST_DEVICE bool lengths_valid(const Params& params, int index) {
  return length_fault(params.queries, index) == LengthFault::none &&
         length_fault(params.keys, index) == LengthFault::none;
}

/// Meaningful only where length_fault finds none.
CLEARHEAD_HOST_DEVICE Extent extent_of(const Side& side, int index) {
  Extent extent{0, side.rows, side.rows};
  if (side.starts.data != nullptr) {
    extent.start = static_cast<int>(side.starts[index]);
    extent.slots = static_cast<int>(side.starts[index + 1] - extent.start);
  }
  extent.length = side.lengths.data != nullptr ? static_cast<int>(side.lengths[index]) : extent.slots;
  return extent;
}

CLEARHEAD_HOST_DEVICE Sequence sequence_of(const Params& params, int index) {
  Sequence sequence{extent_of(params.queries, index), extent_of(params.keys, index), {}};
  if (params.placements != nullptr) {
    sequence.placement = params.placements[index];
  } else if (params.align == Align::bottom_right) {
    sequence.placement.diagonal = sequence.keys.length - sequence.queries.length;
  }
  return sequence;
}

/// The first row past the last packed sequence; side.rows when not packed.
CLEARHEAD_HOST_DEVICE int end_of_sequences(const Side& side, int batch) {
  if (side.starts.data == nullptr) return side.rows;
  return batch == 0 ? 0 : static_cast<int>(side.starts[batch]);
}

}  // namespace clearhead::detail
