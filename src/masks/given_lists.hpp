// A user's ranges or indices, with any strides, as the host and the device read them.
#pragma once

#include "backends/launch.hpp"

namespace clearhead::detail::masks {

/// Each list is the tensor's last dimension.
struct GivenLists {
  static constexpr int kOuterRank = 4;

  Integers first;  // list
  int64_t count = 1;
  int entries = 0;
  int64_t shape[kOuterRank] = {1, 1, 1, 1};  // NOLINT(*-avoid-c-arrays): std::array is not device code
  int64_t strides[kOuterRank] = {};          // NOLINT(*-avoid-c-arrays)

  CLEARHEAD_HOST_DEVICE Integers operator[](int64_t index) const {
    int64_t offset = 0;
    for (int dimension = kOuterRank - 1; dimension >= 0; --dimension) {
      if (shape[dimension] == 1) continue;
      offset += index % shape[dimension] * strides[dimension];
      index /= shape[dimension];
    }
    return {static_cast<const char*>(first.data) + offset * (first.wide ? 8 : 4), first.stride, first.wide};
  }

  /// A list of blocks has at least one entry, so that its pointer is never null.
  CLEARHEAD_HOST_DEVICE int room_for_blocks() const { return greater(entries, 1); }
};

CLEARHEAD_HOST_DEVICE void write_range(const GivenLists& ranges, int64_t index, int* result) {
  const Integers ends = ranges[index];
  for (int end = 0; end < 2; ++end) {
    result[2 * index + end] = static_cast<int>(lesser<int64_t>(greater<int64_t>(ends[end], 0), kMaxRows));
  }
}

CLEARHEAD_HOST_DEVICE int block_of(int64_t index) {
  return index < 0 || index >= kMaxRows ? MaskLists::kNoBlock : static_cast<int>(index);
}

// Defined only in builds with CUDA.
void write_ranges_on_gpu(const GivenLists& ranges, int* result, const Launch& launch);
void write_blocks_on_gpu(const GivenLists& indices, int* result, const Launch& launch);

}  // namespace clearhead::detail::masks
