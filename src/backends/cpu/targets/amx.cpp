// The bfloat16 kernels for AMX, with AVX-512 between the products.
#ifdef __x86_64__

#define CLEARHEAD_TARGET_AMX
#include "backends/cpu/kernels/all.hpp"

namespace clearhead::detail::cpu {

const Kernels kAmxKernels = CLEARHEAD_TARGET::kKernels;

}  // namespace clearhead::detail::cpu

#endif
