// The kernels in 128-bit vectors of whatever the compiler targets: NEON on Arm, SSE2 on x86-64.

#include "backends/cpu/kernels/all.hpp"

namespace clearhead::detail::cpu {

const Kernels kPortableKernels = CLEARHEAD_TARGET::kKernels;

}  // namespace clearhead::detail::cpu
