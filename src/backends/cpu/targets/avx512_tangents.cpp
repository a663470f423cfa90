// The tangent kernels for AVX-512.
#ifdef __x86_64__

#define CLEARHEAD_TARGET_AVX512
#include "backends/cpu/kernels/tangents.hpp"

namespace clearhead::detail::cpu {

const TangentSweeps kAvx512Tangents = CLEARHEAD_TARGET::kTangents;

}  // namespace clearhead::detail::cpu

#endif
