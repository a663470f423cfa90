// The wgmma instruction, which adds 16 terms to a sum of 64 rows, for each number of columns that the kernels use.
#pragma once

#include "backends/hopper/ptx/tile.cuh"

namespace clearhead::detail::hopper {

/// How an operand lies in shared memory: the sum runs along a tile's columns (K), or down its rows (MN).
enum class Major : std::uint8_t { K, MN };

/// issue<T, kLeft, kRight>(sum, left, right, add) takes descriptors; issue<T, kRight> takes `left` from four registers.
template <int kColumns>
struct Instruction;

// Inline assembly has to name each register of a sum. These list those after the first.
// clang-format off
#define CLEARHEAD_SUMS_16(X) X(1) X(2) X(3) X(4) X(5) X(6) X(7)
#define CLEARHEAD_SUMS_32(X) CLEARHEAD_SUMS_16(X) X(8) X(9) X(10) X(11) X(12) X(13) X(14) X(15)
#define CLEARHEAD_SUMS_40(X) CLEARHEAD_SUMS_32(X) X(16) X(17) X(18) X(19)
#define CLEARHEAD_SUMS_48(X) CLEARHEAD_SUMS_40(X) X(20) X(21) X(22) X(23)
#define CLEARHEAD_SUMS_64(X) CLEARHEAD_SUMS_48(X) X(24) X(25) X(26) X(27) X(28) X(29) X(30) X(31)
#define CLEARHEAD_SUMS_72(X) CLEARHEAD_SUMS_64(X) X(32) X(33) X(34) X(35)
#define CLEARHEAD_SUMS_80(X) CLEARHEAD_SUMS_72(X) X(36) X(37) X(38) X(39)
#define CLEARHEAD_SUMS_96(X) CLEARHEAD_SUMS_80(X) X(40) X(41) X(42) X(43) X(44) X(45) X(46) X(47)
#define CLEARHEAD_SUMS_128(X) CLEARHEAD_SUMS_96(X) X(48) X(49) X(50) X(51) X(52) X(53) X(54) X(55) X(56) X(57) X(58) \
  X(59) X(60) X(61) X(62) X(63)
#define CLEARHEAD_SUMS_136(X) CLEARHEAD_SUMS_128(X) X(64) X(65) X(66) X(67)
#define CLEARHEAD_SUMS_160(X) CLEARHEAD_SUMS_136(X) X(68) X(69) X(70) X(71) X(72) X(73) \
  X(74) X(75) X(76) X(77) X(78) X(79)
#define CLEARHEAD_SUMS_192(X) CLEARHEAD_SUMS_160(X) X(80) X(81) X(82) X(83) X(84) X(85) X(86) X(87) X(88) X(89) \
  X(90) X(91) X(92) X(93) X(94) X(95)
#define CLEARHEAD_SUMS_256(X) CLEARHEAD_SUMS_192(X) X(96) X(97) X(98) X(99) X(100) X(101) X(102) X(103) X(104) \
  X(105) X(106) X(107) X(108) X(109) X(110) X(111) X(112) X(113) X(114) X(115) X(116) X(117) X(118) X(119) X(120) \
  X(121) X(122) X(123) X(124) X(125) X(126) X(127)

#define CLEARHEAD_NAME(i) ", %" #i
#define CLEARHEAD_BIND(i) , "+f"(sum[i])
#define CLEARHEAD_ISSUE_AS(TYPE, N, ADD, OPERANDS, ...)                                                      \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #ADD ", 0;"                                            \
               "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE                               \
               " {%0" CLEARHEAD_SUMS_##N(CLEARHEAD_NAME) "}, " OPERANDS "; }"                                \
               : "+f"(sum[0]) CLEARHEAD_SUMS_##N(CLEARHEAD_BIND) : "r"(add ? 1 : 0), __VA_ARGS__)
#define CLEARHEAD_ISSUE(...)                                                                                 \
  if constexpr (kIsBfloat16<T>) CLEARHEAD_ISSUE_AS("bf16", __VA_ARGS__); else CLEARHEAD_ISSUE_AS("f16", __VA_ARGS__)

// After the number of columns come the numbers of the operands that follow the sum.
#define CLEARHEAD_WGMMA(N, ADD, A, B, C, D, E, F)                                                            \
  template <>                                                                                                \
  struct Instruction<N> {                                                                                    \
    template <class T, Major kLeft, Major kRight, class Sum>                                                 \
    __device__ __forceinline__ static void issue(Sum& sum, uint64_t left, uint64_t right, bool add) {        \
      CLEARHEAD_ISSUE(N, ADD, "%" #A ", %" #B ", add, 1, 1, %" #C ", %" #D, "l"(left), "l"(right),           \
                      "n"(static_cast<int>(kLeft)), "n"(static_cast<int>(kRight)));                          \
    }                                                                                                        \
    template <class T, Major kRight, class Sum>                                                              \
    __device__ __forceinline__ static void issue(Sum& sum, const uint32_t* left, uint64_t right, bool add) { \
      CLEARHEAD_ISSUE(N, ADD, "{%" #A ", %" #B ", %" #C ", %" #D "}, %" #E ", add, 1, 1, %" #F, "r"(left[0]), \
                      "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), "n"(static_cast<int>(kRight)));  \
    }                                                                                                        \
  };
// clang-format on

CLEARHEAD_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
CLEARHEAD_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
CLEARHEAD_WGMMA(40, 20, 21, 22, 23, 24, 25, 26)
CLEARHEAD_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
CLEARHEAD_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
CLEARHEAD_WGMMA(72, 36, 37, 38, 39, 40, 41, 42)
CLEARHEAD_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
CLEARHEAD_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
CLEARHEAD_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
CLEARHEAD_WGMMA(136, 68, 69, 70, 71, 72, 73, 74)
CLEARHEAD_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
CLEARHEAD_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
CLEARHEAD_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)

}  // namespace clearhead::detail::hopper
