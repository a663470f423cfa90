// Elementary functions and bfloat16 conversions on vectors. A NaN stays a NaN in all of them.
#pragma once

#include "backends/cpu/simd/compiler.hpp"
#include "backends/cpu/simd/highway.hpp"

CLEARHEAD_BEGIN_TARGET

CLEARHEAD_INLINE Floats zeros() {
  return splat(0);
}
CLEARHEAD_INLINE Floats magnitude(Floats x) {
  return as_floats(as_words(x) & splat_word(0x7FFFFFFFU));
}

/// x = (whole + fraction) ln 2, with the fraction between -1/2 and 1/2.
struct ReducedExponent {
  Floats power;  // 2^whole
  Floats fraction;
};

/// For x <= 0. The power is 0 where it would not be a normal float.
CLEARHEAD_INLINE ReducedExponent reduce_exponent(Floats x) {
  x = larger(splat(-88), x);
  // Adding this rounds to a whole number, and leaves the biased exponent in the low bits.
  const Floats rounder = splat(0x1.8p23F + 127);
  const Floats log2_e = splat(1.44269504F);
  const Floats rounded = mul_add(x, log2_e, rounder);
  return {as_floats(shift_left<23>(as_words(rounded))), mul_add(x, log2_e, rounder - rounded)};
}

/// For x <= 0. Exactly 1 at 0, and exactly 0 from -88 down.
CLEARHEAD_INLINE Floats exponential(Floats x) {
  const ReducedExponent reduced = reduce_exponent(x);
  // A minimax fit of 2^fraction, with a relative error of 9.2e-8.
  Floats series = mul_add(splat(0.00132647269F), reduced.fraction, splat(0.00967151266F));
  series = mul_add(series, reduced.fraction, splat(0.0555073374F));
  series = mul_add(series, reduced.fraction, splat(0.240222421F));
  series = mul_add(series, reduced.fraction, splat(0.693146978F));
  series = mul_add(series, reduced.fraction, splat(1));
  return series * reduced.power;
}

/// Goes through e^x - 1, to keep its relative accuracy near 0, where a large cap magnifies any error.
CLEARHEAD_INLINE Floats hyperbolic_tangent(Floats x) {
  const ReducedExponent reduced = reduce_exponent(magnitude(x) * splat(-2));
  // A minimax fit of (2^fraction - 1) / fraction, with a relative error of 1.1e-8.
  Floats series = mul_add(splat(0.000154035123F), reduced.fraction, splat(0.00133907355F));
  series = mul_add(series, reduced.fraction, splat(0.0096182375F));
  series = mul_add(series, reduced.fraction, splat(0.0555035743F));
  series = mul_add(series, reduced.fraction, splat(0.240226498F));
  series = mul_add(series, reduced.fraction, splat(0.693147188F));
  const Floats less_one = mul_add(series * reduced.fraction, reduced.power, reduced.power - splat(1));
  const Floats size = magnitude(less_one) / (less_one + splat(2));
  return as_floats(as_words(size) | (as_words(x) & splat_word(0x80000000U)));
}

CLEARHEAD_INLINE Floats load_bfloat16(const std::uint16_t* from) {
  return as_floats(shift_left<16>(load(from)));
}

/// to_bfloat16, in every lane.
CLEARHEAD_INLINE void store_bfloat16(std::uint16_t* to, Floats x) {
  const Words bits = as_words(x);
  const Floats rounded = as_floats(bits + splat_word(0x7FFFU) + (shift_right<16>(bits) & splat_word(1)));
  const Floats kept =
      select(as_words(magnitude(x)) > splat_word(0x7F800000U), as_floats(splat_word(0x7FC00000U)), rounded);
  store(to, shift_right<16>(as_words(kept)));
}

CLEARHEAD_END_TARGET
