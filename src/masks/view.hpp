// What a Mask means for one sequence and query head. Indices count from the start of the sequence's extents.
// Whatever the lists hold, nothing here reads outside them.
#pragma once

#include "core/visibility.hpp"

namespace clearhead::detail {

/// A bit for each of the 64 indices from `first` on that lie in [begin, end).
CLEARHEAD_HOST_DEVICE uint64_t bits_between(int begin, int end, int first) {
  const auto before = [&](int index) {
    const int count = lesser(greater(index, first), first + 64) - first;
    return count == 64 ? ~uint64_t{0} : (uint64_t{1} << count) - 1;
  };
  return before(end) & ~before(begin);
}

class MaskView {
 public:
  CLEARHEAD_HOST_DEVICE MaskView(const MaskLists& lists, int index, const Sequence& sequence, int head)
      : lists_(lists),
        first_list_(index * lists.batch_stride + head / lists.sharing_heads * lists.head_stride +
                    (lists.ranges != nullptr ? sequence.keys.start : sequence.queries.start)),
        first_query_(sequence.queries.start) {}

  /// Whether the lists are ranges. Each kind of list has its own functions below, and `sees` serves both.
  CLEARHEAD_HOST_DEVICE bool by_key() const { return lists_.ranges != nullptr; }

  /// For a query and a key inside the sequence.
  CLEARHEAD_HOST_DEVICE bool sees(int query, int key) const {
    return ((by_key() ? queries_of(key, query) : keys_of(query, key - key % 64) >> key % 64) & 1) != 0;
  }

  /// Holds all that a key is seen by, or all that a query sees.
  CLEARHEAD_HOST_DEVICE Range bounds_of(int member) const {
    Range bounds{kMaxRows, 0};
    if (by_key()) {
      for (int entry = 0; entry < lists_.entries; ++entry) {
        const Range queries = range_of(member, entry);
        if (!queries.empty()) bounds = {lesser(bounds.begin, queries.begin), greater(bounds.end, queries.end)};
      }
      return bounds;
    }
    const int* blocks = lists_.blocks + start_of(member);
    const int count = count_below(blocks, ceil_div(kMaxRows, lists_.block_keys));
    if (count == 0 || blocks[0] < 0 || blocks[0] > blocks[count - 1]) return bounds;
    return {blocks[0] * lists_.block_keys, (blocks[count - 1] + 1) * lists_.block_keys};
  }

  // Ranges.

  /// It may run past the sequence's end.
  CLEARHEAD_HOST_DEVICE Range range_of(int key, int entry) const {
    const int* ends = lists_.ranges + 2 * ((first_list_ + key) * lists_.entries + entry);
    const auto local = [&](int row) { return greater(lesser(row, kMaxRows), first_query_) - first_query_; };
    return {local(ends[0]), local(ends[1])};
  }

  /// A bit for each of the 64 queries from `first` on. Those past the sequence's end mean nothing.
  CLEARHEAD_HOST_DEVICE uint64_t queries_of(int key, int first) const {
    uint64_t bits = 0;
    for (int entry = 0; entry < lists_.entries; ++entry) {
      const Range queries = range_of(key, entry);
      bits |= bits_between(queries.begin, queries.end, first);
    }
    return bits;
  }

  // Blocks.

  /// Calls visit(keys, cut) for each listed block that touches `window`, in rising order, with its keys inside that.
  template <class Visit>
  CLEARHEAD_HOST_DEVICE void for_each_block(int query, Range window, Visit visit) const {
    const int64_t start = start_of(query);
    const int* blocks = lists_.blocks + start;
    const int size = lists_.block_keys;
    const Range wanted = window.tiles(size);
    int entry = count_below(blocks, wanted.begin);
    for (; entry < lists_.entries && wanted.contains(blocks[entry]); ++entry) {
      const int first = blocks[entry] * size;
      visit(Range{greater(first, window.begin), lesser(first + size, window.end)},
            lists_.cuts == nullptr ? MaskLists::kWhole : lists_.cuts[start + entry]);
    }
  }

  CLEARHEAD_HOST_DEVICE bool is_pattern(int cut) const { return cut >= 0 && cut < lists_.pattern_count; }

  /// The query's two words.
  CLEARHEAD_HOST_DEVICE const uint64_t* pattern_row(int cut, int query) const {
    return lists_.patterns + (int64_t{cut} * MaskLists::kPatternSize + query % MaskLists::kPatternSize) * 2;
  }

  /// A bit for each of the 64 keys from `first` on, a multiple of 64. Those past the sequence's end mean nothing.
  CLEARHEAD_HOST_DEVICE uint64_t keys_of(int query, int first) const {
    uint64_t bits = 0;
    for_each_block(query, {first, first + 64}, [&](Range keys, int cut) {
      bits |= is_pattern(cut) ? pattern_row(cut, query)[first / 64 % 2] : bits_between(keys.begin, keys.end, first);
    });
    return bits;
  }

 private:
  CLEARHEAD_HOST_DEVICE int64_t start_of(int query) const {
    return (first_list_ + query / lists_.block_queries) * lists_.entries;
  }

  CLEARHEAD_HOST_DEVICE int count_below(const int* blocks, int block) const {
    return last_index_where(lists_.entries + 1, [&](int count) { return blocks[count - 1] < block; });
  }

  const MaskLists& lists_;
  int64_t first_list_;
  int first_query_;
};

}  // namespace clearhead::detail
