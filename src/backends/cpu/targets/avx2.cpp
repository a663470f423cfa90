// The kernels for AVX2 with FMA.
#ifdef __x86_64__

#define CLEARHEAD_TARGET_AVX2
#include "backends/cpu/kernels/all.hpp"

namespace clearhead::detail::cpu {

const Kernels kAvx2Kernels = CLEARHEAD_TARGET::kKernels;

}  // namespace clearhead::detail::cpu

#endif
