// The kernels' vector operations, in the vector types of GCC and Clang. These serve the portable target always, and
// the others where Highway is not installed. Arithmetic, bitwise and comparison operators come with the types.
#pragma once

#include <cstring>
#include <utility>

#include "backends/cpu/simd/target.hpp"
#include "core/elements.hpp"

#ifndef CLEARHEAD_TARGET_USES_HIGHWAY
CLEARHEAD_BEGIN_TARGET

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Signed = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Halves = std::uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = std::uint8_t __attribute__((vector_size(kLanes)));

template <class Vector>
CLEARHEAD_INLINE Vector load_vector(const void* from) {
  Vector x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

CLEARHEAD_INLINE Floats as_floats(Words x) {
  return reinterpret_cast<Floats>(x);
}
CLEARHEAD_INLINE Words as_words(Floats x) {
  return reinterpret_cast<Words>(x);
}
CLEARHEAD_INLINE Words splat_word(std::uint32_t value) {
  return Words{} + value;
}
CLEARHEAD_INLINE Floats splat(float value) {
  return as_floats(splat_word(std::bit_cast<std::uint32_t>(value)));
}
CLEARHEAD_INLINE Floats signed_to_floats(Words x) {
  return __builtin_convertvector(reinterpret_cast<Signed>(x), Floats);
}

// Narrow integers are widened to a word each, and stored from a word's low bits. Nothing needs vector alignment.
CLEARHEAD_INLINE Floats load(const float* from) {
  return load_vector<Floats>(from);
}
CLEARHEAD_INLINE Words load(const std::uint32_t* from) {
  return load_vector<Words>(from);
}
CLEARHEAD_INLINE Words load(const std::uint16_t* from) {
  return __builtin_convertvector(load_vector<Halves>(from), Words);
}
CLEARHEAD_INLINE Words load(const std::uint8_t* from) {
  return __builtin_convertvector(__builtin_convertvector(load_vector<Bytes>(from), Halves), Words);
}
CLEARHEAD_INLINE void store(float* to, Floats x) {
  std::memcpy(to, &x, sizeof x);
}
CLEARHEAD_INLINE void store(std::uint16_t* to, Words x) {
  const Halves halves = __builtin_convertvector(x, Halves);
  std::memcpy(to, &halves, sizeof halves);
}

/// from_float16, in every lane.
CLEARHEAD_INLINE Floats load_float16(const std::uint16_t* from) {
  const Words bits = load(from);
  const Words magnitude = (bits & 0x7FFFU) << 13U;
  const Words value =
      magnitude >= (0x7C00U << 13U) ? magnitude | 0x7F800000U : as_words(as_floats(magnitude) * 0x1p112F);
  return as_floats(value | ((bits & 0x8000U) << 16U));
}
CLEARHEAD_INLINE void store_float16(std::uint16_t* to, Floats x) {
  for (int lane = 0; lane < kLanes; ++lane) to[lane] = to_float16(x[lane]);
}

/// Fused where the processor can.
CLEARHEAD_INLINE Floats mul_add(Floats a, Floats b, Floats c) {
  return a * b + c;
}

/// The second operand if either is NaN, as in x86's instruction.
CLEARHEAD_INLINE Floats larger(Floats a, Floats b) {
  return a > b ? a : b;
}

template <int kBits>
CLEARHEAD_INLINE Words shift_left(Words x) {
  return x << kBits;
}
template <int kBits>
CLEARHEAD_INLINE Words shift_right(Words x) {
  return x >> kBits;
}

/// The mask comes from comparing floats or words.
CLEARHEAD_INLINE Floats select(Signed mask, Floats yes, Floats no) {
  return mask ? yes : no;
}

template <int kFirst, int... kLane>
CLEARHEAD_INLINE Floats alternate_lanes(Floats first, Floats second, std::integer_sequence<int, kLane...> /*lanes*/) {
#ifdef __clang__
  return __builtin_shufflevector(first, second, (kFirst + 2 * kLane)...);
#else
  return __builtin_shuffle(first, second, Signed{(kFirst + 2 * kLane)...});
#endif
}

// Every other lane of the two vectors laid end to end.
CLEARHEAD_INLINE Floats even_lanes(Floats first, Floats second) {
  return alternate_lanes<0>(first, second, std::make_integer_sequence<int, kLanes>());
}
CLEARHEAD_INLINE Floats odd_lanes(Floats first, Floats second) {
  return alternate_lanes<1>(first, second, std::make_integer_sequence<int, kLanes>());
}

#if CLEARHEAD_TARGET_LANES == 16
CLEARHEAD_INLINE __m512 to_native(Floats x) {
  return x;
}
CLEARHEAD_INLINE Floats from_native(__m512 x) {
  return x;
}
#endif

CLEARHEAD_END_TARGET
#endif
