// Division by a number that the host knows, in three instructions (Granlund and Montgomery, 1994).
#pragma once

#include <bit>

#include "core/portable.hpp"

namespace clearhead::detail::gpu {

/// Exact for every number from 0 to 2^31 - 1.
class Divisor {
 public:
  Divisor() = default;

  explicit Divisor(int value)
      : value_(value),
        shift_(static_cast<int>(std::bit_width(static_cast<uint32_t>(value - 1)))),
        multiplier_(static_cast<uint32_t>(ceil_div<uint64_t>(uint64_t{1} << (31 + shift_), value))) {}

  CLEARHEAD_HOST_DEVICE int value() const { return value_; }

  CLEARHEAD_HOST_DEVICE int quotient(int number) const {
    return static_cast<int>(static_cast<uint32_t>(uint64_t{2U * number} * multiplier_ >> 32U) >> shift_);
  }

  CLEARHEAD_HOST_DEVICE int rest(int number) const { return number - quotient(number) * value_; }

 private:
  int value_;
  int shift_;
  uint32_t multiplier_;
};

}  // namespace clearhead::detail::gpu
