#include "backends/hopper/kernels.hpp"

namespace clearhead::detail::hopper {
namespace {

template <DType kType, int kKeyDim, int kValueDim>
Kernel by_variant(Pass pass, const Params& params) {
  const Variant variant = variant_of(params);
  const auto of = [&]<Variant kVariant>() {
    if constexpr (has_query_pass({kKeyDim, kValueDim}, kVariant)) {
      if (pass == Pass::query_gradient) return query_gradient_kernel<kType, kKeyDim, kValueDim, kVariant>();
      if (pass == Pass::query_product) return query_product_kernel<kType, kKeyDim>();
    }
    return pass == Pass::forward ? forward_kernel<kType, kKeyDim, kValueDim, kVariant>(forward_tile(params))
                                 : backward_kernel<kType, kKeyDim, kValueDim, kVariant>();
  };
  if (variant == Variant::plain) return of.template operator()<Variant::plain>();
  if constexpr (is_panel_class({kKeyDim, kValueDim})) {
    if (variant == Variant::masked) return of.template operator()<Variant::masked>();
    if (variant == Variant::masked_dropout) return of.template operator()<Variant::masked_dropout>();
    if (variant == Variant::general) return of.template operator()<Variant::general>();
  }
  return of.template operator()<Variant::dropout>();
}

template <DType kType, size_t kIndex = 0>
Kernel by_heads(Pass pass, const Params& params) {
  constexpr HeadClass kHeads = kHeadClasses[kIndex];
  if constexpr (kIndex + 1 < kHeadClasses.size()) {
    if (head_class_of(params) != kHeads) return by_heads<kType, kIndex + 1>(pass, params);
  }
  return by_variant<kType, kHeads.key_dim, kHeads.value_dim>(pass, params);
}

}  // namespace

Kernel kernel_for(Pass pass, const Params& params) {
  return params.dtype == DType::bfloat16 ? by_heads<DType::bfloat16>(pass, params)
                                         : by_heads<DType::float16>(pass, params);
}

}  // namespace clearhead::detail::hopper
