// The kernels' vector operations, in Highway. compiler.hpp has the same set, and describes it.
#pragma once

#include <cstdint>

#include "backends/cpu/simd/target.hpp"

#ifdef CLEARHEAD_TARGET_USES_HIGHWAY
CLEARHEAD_BEGIN_TARGET

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::FixedTag<float, kLanes>;
using WordTag = hn::Rebind<std::uint32_t, FloatTag>;
using HalfTag = hn::Rebind<std::uint16_t, FloatTag>;
using Floats = hn::Vec<FloatTag>;
using Words = hn::Vec<WordTag>;

CLEARHEAD_INLINE Floats splat(float value) {
  return hn::Set(FloatTag(), value);
}
CLEARHEAD_INLINE Words splat_word(std::uint32_t value) {
  return hn::Set(WordTag(), value);
}
CLEARHEAD_INLINE Floats as_floats(Words x) {
  return hn::BitCast(FloatTag(), x);
}
CLEARHEAD_INLINE Words as_words(Floats x) {
  return hn::BitCast(WordTag(), x);
}
CLEARHEAD_INLINE Floats signed_to_floats(Words x) {
  return hn::ConvertTo(FloatTag(), hn::BitCast(hn::RebindToSigned<WordTag>(), x));
}

CLEARHEAD_INLINE Floats load(const float* from) {
  return hn::LoadU(FloatTag(), from);
}
CLEARHEAD_INLINE Words load(const std::uint32_t* from) {
  return hn::LoadU(WordTag(), from);
}
CLEARHEAD_INLINE Words load(const std::uint16_t* from) {
  return hn::PromoteTo(WordTag(), hn::LoadU(HalfTag(), from));
}
CLEARHEAD_INLINE Words load(const std::uint8_t* from) {
  return hn::PromoteTo(WordTag(), hn::LoadU(hn::Rebind<std::uint8_t, FloatTag>(), from));
}
CLEARHEAD_INLINE void store(float* to, Floats x) {
  hn::StoreU(x, FloatTag(), to);
}
CLEARHEAD_INLINE void store(std::uint16_t* to, Words x) {
  hn::StoreU(hn::TruncateTo(HalfTag(), x), HalfTag(), to);
}

CLEARHEAD_INLINE Floats load_float16(const std::uint16_t* from) {
  return hn::PromoteTo(FloatTag(), hn::BitCast(hn::Rebind<hwy::float16_t, FloatTag>(), hn::LoadU(HalfTag(), from)));
}
CLEARHEAD_INLINE void store_float16(std::uint16_t* to, Floats x) {
  hn::StoreU(hn::BitCast(HalfTag(), hn::DemoteTo(hn::Rebind<hwy::float16_t, FloatTag>(), x)), HalfTag(), to);
}

CLEARHEAD_INLINE Floats mul_add(Floats a, Floats b, Floats c) {
  return hn::MulAdd(a, b, c);
}
CLEARHEAD_INLINE Floats larger(Floats a, Floats b) {
  return hn::Max(a, b);
}

template <int kBits>
CLEARHEAD_INLINE Words shift_left(Words x) {
  return hn::ShiftLeft<kBits>(x);
}
template <int kBits>
CLEARHEAD_INLINE Words shift_right(Words x) {
  return hn::ShiftRight<kBits>(x);
}

template <class Mask>
CLEARHEAD_INLINE Floats select(Mask mask, Floats yes, Floats no) {
  return hn::IfThenElse(hn::RebindMask(FloatTag(), mask), yes, no);
}

CLEARHEAD_INLINE Floats even_lanes(Floats first, Floats second) {
  return hn::ConcatEven(FloatTag(), second, first);
}
CLEARHEAD_INLINE Floats odd_lanes(Floats first, Floats second) {
  return hn::ConcatOdd(FloatTag(), second, first);
}

#if CLEARHEAD_TARGET_LANES == 16
CLEARHEAD_INLINE __m512 to_native(Floats x) {
  return x.raw;
}
CLEARHEAD_INLINE Floats from_native(__m512 x) {
  return Floats{x};
}
#endif

CLEARHEAD_END_TARGET
#endif
