// Small helpers for code that compiles for both host and device.
#pragma once

#include <cstddef>
#include <cstdint>

#include "clearhead/types.hpp"

#ifdef __CUDACC__
#define CLEARHEAD_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define CLEARHEAD_HOST_DEVICE inline
#endif

namespace clearhead::detail {

using std::int64_t;
using std::size_t;
using std::uint32_t;
using std::uint64_t;

template <class T>
CLEARHEAD_HOST_DEVICE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
CLEARHEAD_HOST_DEVICE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

/// For a >= 0 and b > 0.
template <class T>
CLEARHEAD_HOST_DEVICE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
CLEARHEAD_HOST_DEVICE constexpr T round_up(T a, T multiple) {
  return ceil_div(a, multiple) * multiple;
}

/// Rounds towards -inf, for multiple > 0.
CLEARHEAD_HOST_DEVICE constexpr int round_down(int a, int multiple) {
  const int rest = a % multiple;
  return a - (rest < 0 ? rest + multiple : rest);
}

/// Bisects [0, count) for a condition that holds from index 0 up to some point.
template <class Condition>
CLEARHEAD_HOST_DEVICE int last_index_where(int count, Condition holds) {
  int low = 0;
  for (; count > 1; count -= count / 2) {
    if (holds(low + count / 2)) low += count / 2;
  }
  return low;
}

CLEARHEAD_HOST_DEVICE constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::boolean:
      return 1;
    case DType::float16:
    case DType::bfloat16:
      return 2;
    case DType::float32:
    case DType::int32:
      return 4;
    default:
      return 8;
  }
}

}  // namespace clearhead::detail
