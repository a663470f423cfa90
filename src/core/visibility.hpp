// Which keys a query sees by position: lengths, causality, windows and chunks. Boolean masks come on top.
// Indices count from the start of the sequence's extents.
#pragma once

#include "core/sequence.hpp"

namespace clearhead::detail {

/// From begin up to but not including end. Empty whenever end <= begin.
struct Range {
  int begin = 0;
  int end = 0;

  CLEARHEAD_HOST_DEVICE bool empty() const { return end <= begin; }
  CLEARHEAD_HOST_DEVICE int size() const { return greater(end - begin, 0); }
  CLEARHEAD_HOST_DEVICE bool contains(int index) const { return begin <= index && index < end; }
  CLEARHEAD_HOST_DEVICE bool covers(Range other) const { return begin <= other.begin && other.end <= end; }

  /// The tiles of this size that the range touches.
  CLEARHEAD_HOST_DEVICE Range tiles(int size) const {
    return empty() ? Range{} : Range{begin / size, ceil_div(end, size)};
  }
};

/// Both ends of a query's range of keys rise with the query, and likewise the other way round. So a block's
/// first and last members decide what any or all of it sees.
class Visibility {
 public:
  Visibility() = default;

  CLEARHEAD_HOST_DEVICE Visibility(const Band& band, const Sequence& sequence)
      : Visibility(band, sequence.queries.length, sequence.keys.length, sequence.shift(),
                   sequence.placement.key_position) {}

  CLEARHEAD_HOST_DEVICE Visibility(const Band& band, int queries, int keys, int shift, int key_position)
      : band_(band), queries_(queries), keys_(keys), shift_(shift), key_position_(key_position) {}

  /// For a query inside the sequence.
  CLEARHEAD_HOST_DEVICE Range keys_of(int query) const {
    const Range keys = around(query + shift_, band_.left, band_.right);
    return {greater(keys.begin, 0), lesser(keys.end, keys_)};
  }

  /// For a key inside the sequence.
  CLEARHEAD_HOST_DEVICE Range queries_of(int key) const {
    const Range lined_up = around(key, band_.right, band_.left);
    return {greater(lined_up.begin, shift_) - shift_, lesser(lined_up.end, queries_ + shift_) - shift_};
  }

  CLEARHEAD_HOST_DEVICE bool sees(int query, int key) const { return query < queries_ && keys_of(query).contains(key); }

  // The blocks below start inside the sequence and may run past its end; those members do not count.

  CLEARHEAD_HOST_DEVICE Range keys_of_any(Range queries) const {
    return {keys_of(queries.begin).begin, keys_of(lesser(queries.end, queries_) - 1).end};
  }

  CLEARHEAD_HOST_DEVICE Range keys_of_all(Range queries) const {
    return {keys_of(lesser(queries.end, queries_) - 1).begin, keys_of(queries.begin).end};
  }

  CLEARHEAD_HOST_DEVICE Range queries_of_any(Range keys) const {
    return {queries_of(keys.begin).begin, queries_of(lesser(keys.end, keys_) - 1).end};
  }

  CLEARHEAD_HOST_DEVICE Range queries_of_all(Range keys) const {
    return {queries_of(lesser(keys.end, keys_) - 1).begin, queries_of(keys.begin).end};
  }

 private:
  /// The key indices within reach of `centre` that share its chunk.
  CLEARHEAD_HOST_DEVICE Range around(int centre, int before, int after) const {
    Range range{centre - before, centre + after + 1};
    if (band_.chunk != 0) {
      const int chunk_start = round_down(centre + key_position_, band_.chunk) - key_position_;
      range = {greater(range.begin, chunk_start), lesser(range.end, chunk_start + band_.chunk)};
    }
    return range;
  }

  Band band_;
  int queries_ = 0;
  int keys_ = 0;
  int shift_ = 0;
  int key_position_ = 0;
};

}  // namespace clearhead::detail
