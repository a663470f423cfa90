// Where a sequence's keys lie in a paged cache, and which entries of its table are valid.
#pragma once

#include "core/sequence.hpp"

namespace clearhead::detail {

/// It may be any number, unless first_bad_entry has vouched for it.
CLEARHEAD_HOST_DEVICE int64_t page_at(const Pages& pages, int sequence, int entry) {
  Integers row = pages.table;
  row.stride = 1;
  return row[sequence * pages.batch_stride + entry * pages.table.stride];
}

/// The first of a sequence's used entries that is outside the cache, or -1. For a valid length.
CLEARHEAD_HOST_DEVICE int first_bad_entry(const Pages& pages, int sequence, int length) {
  for (int entry = 0, used = ceil_div(length, pages.size); entry < used; ++entry) {
    const int64_t page = page_at(pages, sequence, entry);
    if (page < 0 || page >= pages.count) return entry;
  }
  return -1;
}

/// The first and the last argument of Rows::offset for k and v.
struct KeyPlace {
  int block;  // the sequence, or the page
  int row;
};

/// For a key inside the sequence, paged or not.
CLEARHEAD_HOST_DEVICE KeyPlace place_of_key(const Params& params, int index, const Sequence& sequence, int key) {
  if (!params.paged()) return {index, sequence.keys.start + key};
  return {static_cast<int>(page_at(params.pages, index, key / params.pages.size)), key % params.pages.size};
}

}  // namespace clearhead::detail
