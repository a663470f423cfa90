// The tangent kernels for any processor.
#include "backends/cpu/kernels/tangents.hpp"

namespace clearhead::detail::cpu {

const TangentSweeps kPortableTangents = CLEARHEAD_TARGET::kTangents;

}  // namespace clearhead::detail::cpu
