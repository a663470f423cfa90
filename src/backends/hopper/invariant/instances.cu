// The row-invariant forward for each element type and class of head sizes.
#include "backends/hopper/invariant/kernel.cuh"

namespace clearhead::detail::hopper {
namespace {

template <class Body>
__global__ void __launch_bounds__(Body::kThreads, 1)
    invariant_kernel(const __grid_constant__ InvariantArguments arguments) {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  Body{arguments, reinterpret_cast<typename Body::Shared&>(shared_bytes)}.run();
}

template <class T, int kKeyDim, int kValueDim, bool kInvariant>
Kernel describe() {
  using Body = InvariantForward<T, kKeyDim, kValueDim, kInvariant>;
  return {reinterpret_cast<const void*>(invariant_kernel<Body>), Body::kThreads, sizeof(typename Body::Shared)};
}

template <class T, bool kInvariant>
Kernel by_heads(HeadClass heads) {
  if (heads.key_dim == 64) return describe<T, 64, 64, kInvariant>();
  if (heads.key_dim == 128) return describe<T, 128, 128, kInvariant>();
  return heads.key_dim == 192 ? describe<T, 192, 128, kInvariant>() : describe<T, 256, 256, kInvariant>();
}

}  // namespace

Kernel invariant_forward_kernel(const Params& params) {
  const HeadClass heads = panel_class_of(params);
  const auto of = [&]<class T>() {
    return params.deterministic || variant_of(params) != Variant::plain ? by_heads<T, true>(heads)
                                                                        : by_heads<T, false>(heads);
  };
  return params.dtype == DType::bfloat16 ? of.template operator()<Bfloat16>() : of.template operator()<Float16>();
}

}  // namespace clearhead::detail::hopper
