// One attention kernel. The build compiles this file once for each pass, type, head class and variant.

#include "backends/hopper/backward.cuh"
#include "backends/hopper/forward.cuh"
#include "backends/hopper/kernels.hpp"

namespace clearhead::detail::hopper {

template <class Body, class Arguments>
__global__ void __launch_bounds__(Body::kThreads, 1) attention_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  Body{arguments, reinterpret_cast<typename Body::Shared&>(shared_bytes)}.run();
}

template <class Body, class Arguments>
Kernel describe() {
  return {reinterpret_cast<const void*>(attention_kernel<Body, Arguments>), Body::kThreads,
          sizeof(typename Body::Shared)};
}

template <DType kType>
using Element = std::conditional_t<kType == DType::bfloat16, __nv_bfloat16, __half>;

template <DType kType, int kKeyDim, int kValueDim, Variant kVariant>
Kernel forward_kernel(int tile_queries) {
  if constexpr (has_tall_forward({kKeyDim, kValueDim}, kVariant)) {
    if (tile_queries == kTallForwardQueries) {
      return describe<Forward<Element<kType>, kKeyDim, kValueDim, kVariant, kTallForwardQueries>, ForwardArguments>();
    }
  }
  return describe<Forward<Element<kType>, kKeyDim, kValueDim, kVariant, kForwardQueries>, ForwardArguments>();
}

template <DType kType, int kKeyDim, int kValueDim, Variant kVariant>
Kernel backward_kernel() {
  return describe<Backward<Element<kType>, kKeyDim, kValueDim, kVariant>, BackwardArguments>();
}

#define CLEARHEAD_INSTANCE DType::CLEARHEAD_TYPE, CLEARHEAD_KEY_DIM, CLEARHEAD_VALUE_DIM, Variant::CLEARHEAD_VARIANT

#ifdef CLEARHEAD_PASS_forward
template Kernel forward_kernel<CLEARHEAD_INSTANCE>(int);
#else
template Kernel backward_kernel<CLEARHEAD_INSTANCE>();
#endif

}  // namespace clearhead::detail::hopper
