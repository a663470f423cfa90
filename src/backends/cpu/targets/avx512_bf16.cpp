// The bfloat16 kernels for AVX-512 with its bfloat16 dot products.
#ifdef __x86_64__

#define CLEARHEAD_TARGET_AVX512_BF16
#include "backends/cpu/kernels/all.hpp"

namespace clearhead::detail::cpu {

const Kernels kAvx512Bfloat16Kernels = CLEARHEAD_TARGET::kKernels;

}  // namespace clearhead::detail::cpu

#endif
