// The kernels for AVX-512.
#ifdef __x86_64__

#define CLEARHEAD_TARGET_AVX512
#include "backends/cpu/kernels/all.hpp"

namespace clearhead::detail::cpu {

const Kernels kAvx512Kernels = CLEARHEAD_TARGET::kKernels;

}  // namespace clearhead::detail::cpu

#endif
