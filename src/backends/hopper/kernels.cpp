#include "backends/hopper/kernels.hpp"

namespace clearhead::detail::hopper {
namespace {

template <DType kType, int kKeyDim, int kValueDim>
Kernel by_variant(Pass pass, const Params& params) {
  const Variant variant = variant_of(params);
  const auto of = [&]<Variant kVariant>() {
    if constexpr (has_query_pass({kKeyDim, kValueDim}, kVariant)) {
      if (pass == Pass::query_gradient) return query_gradient_kernel<kType, kKeyDim, kValueDim, kVariant>();
    }
    return pass == Pass::forward ? forward_kernel<kType, kKeyDim, kValueDim, kVariant>(forward_tile(params))
                                 : backward_kernel<kType, kKeyDim, kValueDim, kVariant>();
  };
  if (variant == Variant::plain) return of.template operator()<Variant::plain>();
  if constexpr (kKeyDim >= kPanelColumns) {
    if (variant == Variant::masked) return of.template operator()<Variant::masked>();
    if (variant == Variant::masked_dropout) return of.template operator()<Variant::masked_dropout>();
    if (variant == Variant::general) return of.template operator()<Variant::general>();
  }
  return of.template operator()<Variant::dropout>();
}

template <DType kType>
Kernel by_heads(Pass pass, const Params& params) {
  switch (head_class_of(params).key_dim) {
    case 32:
      return by_variant<kType, 32, 32>(pass, params);
    case 64:
      return by_variant<kType, 64, 64>(pass, params);
    case 128:
      return by_variant<kType, 128, 128>(pass, params);
    case 192:
      return by_variant<kType, 192, 128>(pass, params);
    default:
      return by_variant<kType, 256, 256>(pass, params);
  }
}

}  // namespace

Kernel kernel_for(Pass pass, const Params& params) {
  return params.dtype == DType::bfloat16 ? by_heads<DType::bfloat16>(pass, params)
                                         : by_heads<DType::float16>(pass, params);
}

}  // namespace clearhead::detail::hopper
