// The largest problem that is accepted, with kMaxRows. docs/api.md states the same figures.
#pragma once

#include "core/params.hpp"

namespace clearhead::detail {

inline constexpr int64_t kMaxSequences = 1 << 24;
inline constexpr int64_t kMaxHeads = 1 << 20;
inline constexpr int64_t kMaxHeadSize = 1 << 16;

/// Sequences times heads, so that a pair of them has a 32-bit index.
inline constexpr int64_t kMaxSequenceHeads = 1 << 30;

/// Tokens times heads, so that no count of bytes overflows 64 bits.
inline constexpr int64_t kMaxTokenHeads = int64_t{1} << 36;

/// head_offset and sequence_offset.
inline constexpr int64_t kMaxOffset = 1 << 30;

}  // namespace clearhead::detail
