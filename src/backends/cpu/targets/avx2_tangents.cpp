// The tangent kernels for AVX2.
#ifdef __x86_64__

#define CLEARHEAD_TARGET_AVX2
#include "backends/cpu/kernels/tangents.hpp"

namespace clearhead::detail::cpu {

const TangentSweeps kAvx2Tangents = CLEARHEAD_TARGET::kTangents;

}  // namespace clearhead::detail::cpu

#endif
