// The attention kernels of one pass. CMakeLists.txt writes the files that include this one and instantiate them.

#include "backends/hopper/kernels.hpp"

#if defined(CLEARHEAD_PASS_forward)
#include "backends/hopper/forward/kernel.cuh"
#elif defined(CLEARHEAD_PASS_backward)
#include "backends/hopper/backward/kernel.cuh"
#elif defined(CLEARHEAD_PASS_query_gradient)
#include "backends/hopper/backward/query_gradient.cuh"
#else
#include "backends/hopper/backward/query_product.cuh"
#endif

namespace clearhead::detail::hopper {

template <class Body, class Arguments>
__global__ void __launch_bounds__(Body::kThreads, Body::kBlocksPerMultiprocessor)
    attention_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  Body{arguments, reinterpret_cast<typename Body::Shared&>(shared_bytes)}.run();
}

template <class Body, class Arguments>
Kernel describe() {
  return {reinterpret_cast<const void*>(attention_kernel<Body, Arguments>), Body::kThreads,
          sizeof(typename Body::Shared)};
}

#if defined(CLEARHEAD_PASS_forward)
template <DType kType, int kKeyDim, int kValueDim, Variant kVariant>
Kernel forward_kernel(TileShape tile) {
  using T = Element<kType>;
  if constexpr (has_tall_forward({kKeyDim, kValueDim}, kVariant)) {
    constexpr TileShape kTall = tall_forward_tile({kKeyDim, kValueDim});
    if (tile.queries == kTall.queries) {
      return describe<Forward<T, kKeyDim, kValueDim, kVariant, kTall.queries, kTall.keys>, ForwardArguments>();
    }
  }
  constexpr TileShape kUsual = usual_forward_tile({kKeyDim, kValueDim}, kVariant);
  return describe<Forward<T, kKeyDim, kValueDim, kVariant, kUsual.queries, kUsual.keys>, ForwardArguments>();
}
#define CLEARHEAD_INSTANTIATE(...) template Kernel forward_kernel<__VA_ARGS__>(TileShape);

#elif defined(CLEARHEAD_PASS_backward)
template <DType kType, int kKeyDim, int kValueDim, Variant kVariant>
Kernel backward_kernel() {
  return describe<Backward<Element<kType>, kKeyDim, kValueDim, kVariant>, BackwardArguments>();
}
#define CLEARHEAD_INSTANTIATE(...) template Kernel backward_kernel<__VA_ARGS__>();

#elif defined(CLEARHEAD_PASS_query_gradient)
template <DType kType, int kKeyDim, int kValueDim, Variant kVariant>
Kernel query_gradient_kernel() {
  return describe<QueryGradient<Element<kType>, kKeyDim, kValueDim, kVariant>, BackwardArguments>();
}
#define CLEARHEAD_INSTANTIATE(...) template Kernel query_gradient_kernel<__VA_ARGS__>();

#else
template <DType kType, int kDim>
Kernel query_product_kernel() {
  return describe<QueryProduct<Element<kType>, kDim>, BackwardArguments>();
}
#define CLEARHEAD_INSTANTIATE(kType, kDim, ...) template Kernel query_product_kernel<kType, kDim>();
#endif

}  // namespace clearhead::detail::hopper
