// The entries of a result that is summed over the dimensions along which its input was broadcast.
#pragma once

#include "core/visibility.hpp"

namespace clearhead::detail {

/// What one entry of a broadcast tensor stands for along a dimension: everything if the stride is 0. It takes that
/// dimension off a flat index.
CLEARHEAD_HOST_DEVICE Range take_dimension(int64_t& index, int size, int64_t stride) {
  if (stride == 0) return {0, size};
  const int entry = static_cast<int>(index % size);
  index /= size;
  return {entry, entry + 1};
}

CLEARHEAD_HOST_DEVICE int64_t entries_along(int size, int64_t stride) {
  return stride == 0 ? 1 : size;
}

}  // namespace clearhead::detail
