// One value for each of 16 columns of a fragment, ordered so that a thread reads its own four at once.
#pragma once

#include "core/portable.hpp"

namespace clearhead::detail::hopper {

inline constexpr int kBlockColumns = 16;

template <class Value>
struct alignas(16) Four {
  Value values[4];
};

template <class Value>
struct ColumnValues {
  Four<Value> fours[4];

  CLEARHEAD_HOST_DEVICE Value& operator[](int column) {
    return fours[column % 8 / 2].values[column / 8 * 2 + column % 2];
  }
};

}  // namespace clearhead::detail::hopper
