// Cuts the bias's gradient into regions that different threads can own.
#pragma once

#include "core/visibility.hpp"

namespace clearhead::detail::cpu {

/// One dimension of the bias, cut into parts. A broadcast dimension has a single part, which sums all of it.
struct BiasDimension {
  int size;
  int part_size;
  bool broadcast;

  int parts() const { return broadcast ? 1 : ceil_div(size, part_size); }

  /// Takes this dimension off a region's number.
  Range take_part(int64_t& number) const {
    const int begin = static_cast<int>(number % parts()) * part_size;
    number /= parts();
    return {begin, broadcast ? size : lesser(begin + part_size, size)};
  }
};

}  // namespace clearhead::detail::cpu
