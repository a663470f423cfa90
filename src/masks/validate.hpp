// Checks a Mask against the call that it is given to.
#pragma once

#include "core/arguments.hpp"
#include "core/params.hpp"

namespace clearhead::detail {

inline constexpr int kMostRanges = 4;

inline bool has_mask_lists(const Arguments& arguments) {
  return arguments.mask_ranges || arguments.mask_blocks || arguments.mask_cuts || arguments.mask_patterns;
}

/// For a call that has them, once `params` has its sizes. Throws std::invalid_argument, and reads no memory.
MaskLists read_mask_lists(const Arguments& arguments, const Params& params);

}  // namespace clearhead::detail
