// The instruction set that this translation unit compiles the kernels for.
//
// Code between CLEARHEAD_BEGIN_TARGET and CLEARHEAD_END_TARGET may use it, and lives in a namespace of its own.
// Compiler flags would not be safe: they would also reach the inline functions that other files share, and the linker
// may keep any one copy of those.
#pragma once

#if defined(CLEARHEAD_TARGET_AMX)
#define CLEARHEAD_TARGET amx
#define CLEARHEAD_TARGET_LANES 16
#define CLEARHEAD_TARGET_FEATURES "avx2,fma,f16c,bmi2,avx512f,avx512vl,avx512dq,avx512bw,avx512bf16,amx-tile,amx-bf16"
#elif defined(CLEARHEAD_TARGET_AVX512_BF16)
#define CLEARHEAD_TARGET avx512_bf16
#define CLEARHEAD_TARGET_LANES 16
#define CLEARHEAD_TARGET_FEATURES "avx2,fma,f16c,bmi2,avx512f,avx512vl,avx512dq,avx512bw,avx512bf16"
#elif defined(CLEARHEAD_TARGET_AVX512)
#define CLEARHEAD_TARGET avx512
#define CLEARHEAD_TARGET_LANES 16
#define CLEARHEAD_TARGET_FEATURES "avx2,fma,f16c,bmi2,avx512f,avx512vl,avx512dq,avx512bw"
#elif defined(CLEARHEAD_TARGET_AVX2)
#define CLEARHEAD_TARGET avx2
#define CLEARHEAD_TARGET_LANES 8
#define CLEARHEAD_TARGET_FEATURES "avx2,fma,f16c,bmi2"
#else
#define CLEARHEAD_TARGET portable
#define CLEARHEAD_TARGET_LANES 4
#endif

#if defined(CLEARHEAD_WITH_HIGHWAY) && defined(CLEARHEAD_TARGET_FEATURES)
#define CLEARHEAD_TARGET_USES_HIGHWAY
#define HWY_COMPILE_ONLY_STATIC
#define HWY_DISABLE_PCLMUL_AES
#define HWY_BASELINE_TARGETS (CLEARHEAD_TARGET_LANES == 16 ? HWY_AVX3 : HWY_AVX2)
#include <hwy/highway.h>
#define CLEARHEAD_PUSH_TARGET HWY_PUSH_ATTRIBUTES(HWY_TARGET_STR "," CLEARHEAD_TARGET_FEATURES)
#define CLEARHEAD_POP_TARGET HWY_POP_ATTRIBUTES
#elif defined(CLEARHEAD_TARGET_FEATURES)
#include <immintrin.h>
#define CLEARHEAD_PRAGMA_TEXT(text) _Pragma(#text)
#define CLEARHEAD_PRAGMA(text) CLEARHEAD_PRAGMA_TEXT(text)
#ifdef __clang__
#define CLEARHEAD_PUSH_TARGET \
  CLEARHEAD_PRAGMA(clang attribute push(__attribute__((target(CLEARHEAD_TARGET_FEATURES))), apply_to = function))
#define CLEARHEAD_POP_TARGET CLEARHEAD_PRAGMA(clang attribute pop)
#else
#define CLEARHEAD_PUSH_TARGET CLEARHEAD_PRAGMA(GCC push_options) CLEARHEAD_PRAGMA(GCC target(CLEARHEAD_TARGET_FEATURES))
#define CLEARHEAD_POP_TARGET CLEARHEAD_PRAGMA(GCC pop_options)
#endif
#else
#define CLEARHEAD_PUSH_TARGET
#define CLEARHEAD_POP_TARGET
#endif

#define CLEARHEAD_BEGIN_TARGET \
  CLEARHEAD_PUSH_TARGET        \
  namespace clearhead::detail::cpu::CLEARHEAD_TARGET {
#define CLEARHEAD_END_TARGET \
  }                          \
  CLEARHEAD_POP_TARGET

#define CLEARHEAD_INLINE inline __attribute__((always_inline))

namespace clearhead::detail::cpu::CLEARHEAD_TARGET {

inline constexpr int kLanes = CLEARHEAD_TARGET_LANES;

#if CLEARHEAD_TARGET_LANES == 16 || defined(__aarch64__)
inline constexpr int kRegisters = 32;
#else
inline constexpr int kRegisters = 16;
#endif

}  // namespace clearhead::detail::cpu::CLEARHEAD_TARGET
