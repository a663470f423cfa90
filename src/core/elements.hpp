// Reads and writes floats whose type is known only at run time: biases, sinks, slopes and their gradients.
#pragma once

#include <bit>
#include <cmath>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#include "core/portable.hpp"

namespace clearhead::detail {

CLEARHEAD_HOST_DEVICE float from_bfloat16(std::uint16_t bits) {
#ifdef __CUDA_ARCH__
  return __uint_as_float(uint32_t{bits} << 16U);
#else
  return std::bit_cast<float>(uint32_t{bits} << 16U);
#endif
}

CLEARHEAD_HOST_DEVICE std::uint16_t to_bfloat16(float value) {
#ifdef __CUDA_ARCH__
  return __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
  if (std::isnan(value)) return 0x7FC0;
  const auto bits = std::bit_cast<uint32_t>(value);
  return static_cast<std::uint16_t>((bits + 0x7FFFU + ((bits >> 16U) & 1U)) >> 16U);
#endif
}

CLEARHEAD_HOST_DEVICE float from_float16(std::uint16_t bits) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(bits));
#else
  const uint32_t magnitude = bits & 0x7FFFU;
  // Scaling by 2^112 moves the exponent's bias, for subnormals too.
  const float value = magnitude >= 0x7C00U ? std::bit_cast<float>(0x7F800000U | (magnitude << 13U))
                                           : std::bit_cast<float>(magnitude << 13U) * 0x1p112F;
  return (bits & 0x8000U) != 0 ? -value : value;
#endif
}

CLEARHEAD_HOST_DEVICE std::uint16_t to_float16(float value) {
#ifdef __CUDA_ARCH__
  return __half_as_ushort(__float2half_rn(value));
#else
  const uint32_t sign = (std::bit_cast<uint32_t>(value) >> 16U) & 0x8000U;
  const float magnitude = std::fabs(value);
  if (std::isnan(value)) return 0x7E00;
  if (magnitude >= 65520.0F) return static_cast<std::uint16_t>(sign | 0x7C00U);
  if (magnitude < 0x1p-14F)
    return static_cast<std::uint16_t>(sign | static_cast<uint32_t>(std::lrint(magnitude * 0x1p24F)));
  const uint32_t bits = std::bit_cast<uint32_t>(magnitude) - (112U << 23U);
  return static_cast<std::uint16_t>(sign | ((bits + 0xFFFU + ((bits >> 13U) & 1U)) >> 13U));
#endif
}

/// A finite double stays finite as a float, so that a float64 bias of its type's minimum does not hide a key.
template <class Real>
CLEARHEAD_HOST_DEVICE Real narrow(double value) {
  if constexpr (sizeof(Real) == sizeof(float)) {
    constexpr double kLargest = 0x1.fffffep127;
    if (value - value == 0) value = greater(lesser(value, kLargest), -kLargest);
  }
  return static_cast<Real>(value);
}

template <class Real>
CLEARHEAD_HOST_DEVICE Real load_float(const void* data, DType dtype, int64_t index) {
  switch (dtype) {
    case DType::float16:
      return from_float16(static_cast<const std::uint16_t*>(data)[index]);
    case DType::bfloat16:
      return from_bfloat16(static_cast<const std::uint16_t*>(data)[index]);
    case DType::float32:
      return static_cast<const float*>(data)[index];
    default:
      return narrow<Real>(static_cast<const double*>(data)[index]);
  }
}

template <class Real>
CLEARHEAD_HOST_DEVICE void store_float(void* data, DType dtype, int64_t index, Real value) {
  switch (dtype) {
    case DType::float16:
      static_cast<std::uint16_t*>(data)[index] = to_float16(static_cast<float>(value));
      break;
    case DType::bfloat16:
      static_cast<std::uint16_t*>(data)[index] = to_bfloat16(static_cast<float>(value));
      break;
    case DType::float32:
      static_cast<float*>(data)[index] = static_cast<float>(value);
      break;
    default:
      static_cast<double*>(data)[index] = value;
  }
}

}  // namespace clearhead::detail
