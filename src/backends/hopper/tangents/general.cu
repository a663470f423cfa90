// The general variant's tangent kernels.
#include "backends/hopper/tangents/kernels.cuh"

namespace clearhead::detail::hopper {

template TangentCode tangent_code<true>(TangentKernel kernel, DType dtype, int head_class);

}  // namespace clearhead::detail::hopper
