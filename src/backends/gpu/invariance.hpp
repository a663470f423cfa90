// What all kernels that give a row the same bits agree on, besides the arithmetic of invariant_softmax.cuh.
//
// A sequence's keys are cut into segments, and those into tiles, both counted from its first key. A row takes each
// segment afresh, tile by tile from the last, and folds the segments' results together from the last. So segments can
// be computed anywhere, and a tile or segment that a row does not see leaves its bits alone.
#pragma once

#include "core/params.hpp"

namespace clearhead::detail::gpu {

/// Longer segments cost training fewer folds, and leave decoding fewer pieces to spread over the GPU.
inline constexpr int kSegmentKeys = 4096;

inline bool promises_row_invariance(const Params& params) {
  return params.deterministic && params.dropout.rate == 0 && !params.masked() && params.bias.data == nullptr;
}

/// A row's result over some of its segments takes this many floats in memory; see StoredRow.
CLEARHEAD_HOST_DEVICE constexpr int stored_row_floats(int columns) {
  return columns + 16;
}

}  // namespace clearhead::detail::gpu
