#include "backends/hopper/kernels.hpp"

#include <set>
#include <utility>

namespace clearhead::detail::hopper {
namespace {

template <DType kType, int kKeyDim, int kValueDim>
Kernel by_variant(Pass pass, Variant variant) {
  const auto of = [pass]<Variant kVariant>() {
    return pass == Pass::forward ? forward_kernel<kType, kKeyDim, kValueDim, kVariant>()
                                 : backward_kernel<kType, kKeyDim, kValueDim, kVariant>();
  };
  if (variant == Variant::plain) return of.template operator()<Variant::plain>();
  if (variant == Variant::dropout) return of.template operator()<Variant::dropout>();
  return of.template operator()<Variant::general>();
}

template <DType kType>
Kernel by_heads(Pass pass, HeadClass heads, Variant variant) {
  switch (heads.key_dim) {
    case 64:
      return by_variant<kType, 64, 64>(pass, variant);
    case 128:
      return by_variant<kType, 128, 128>(pass, variant);
    case 192:
      return by_variant<kType, 192, 128>(pass, variant);
    default:
      return by_variant<kType, 256, 256>(pass, variant);
  }
}

}  // namespace

Kernel kernel_for(Pass pass, const Params& params) {
  const HeadClass heads = head_class_of(params.key_dim, params.value_dim);
  const Kernel kernel = params.dtype == DType::bfloat16 ? by_heads<DType::bfloat16>(pass, heads, variant_of(params))
                                                        : by_heads<DType::float16>(pass, heads, variant_of(params));
  thread_local std::set<std::pair<const void*, int>> ready;
  int device = 0;
  gpu::check(cudaGetDevice(&device), "reading the current device");
  if (!ready.contains({kernel.function, device})) {
    gpu::check(cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize, kernel.shared_bytes),
               "reserving shared memory for the hopper kernel");
    ready.emplace(kernel.function, device);
  }
  return kernel;
}

}  // namespace clearhead::detail::hopper
