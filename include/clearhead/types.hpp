// The enumerations of Clearhead's public interface.
#pragma once

#include <cstdint>

namespace clearhead {

enum class DType : std::uint8_t { float16, bfloat16, float32, float64, int32, int64, boolean };

/// Dimension order of q, k, v and the output: batch, sequence, heads, head size; t is packed tokens.
enum class Layout : std::uint8_t { bshd, sbhd, bhsd, thd };

/// The corner that the diagonal passes through when query and key lengths differ.
enum class Align : std::uint8_t { bottom_right, top_left };

}  // namespace clearhead
