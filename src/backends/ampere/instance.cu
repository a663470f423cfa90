// The kernels of one pass, element type and head size. CMakeLists.txt compiles this file once for each.
#if CLEARHEAD_BACKWARD
#include "backends/ampere/backward.cuh"
#else
#include "backends/ampere/forward.cuh"
#endif

namespace clearhead::detail::ampere {

template <DType kDType, int kDim, Variant kVariant, bool kRoomy>
struct Config {
  static constexpr KernelKey kKey{kDType, kDim, kVariant, kRoomy};
#if CLEARHEAD_BACKWARD
  static constexpr BackwardShape kShape = backward_shape(kKey);
#else
  static constexpr ForwardShape kShape = forward_shape(kKey);
#endif
};

namespace {

constexpr Pass kPass = CLEARHEAD_BACKWARD ? Pass::backward : Pass::forward;

template <Variant kVariant, bool kRoomy>
const void* address_of() {
  using Chosen = Config<DType::CLEARHEAD_DTYPE, CLEARHEAD_DIM, kVariant, kRoomy>;
  if constexpr (is_built(Chosen::kKey) && (kPass == Pass::backward || !kRoomy)) {
#if CLEARHEAD_BACKWARD
    return reinterpret_cast<const void*>(&backward_kernel<Chosen>);
#else
    return reinterpret_cast<const void*>(&forward_kernel<Chosen>);
#endif
  } else {
    return nullptr;
  }
}

template <bool kRoomy>
const void* address_of(Variant variant) {
  if (variant == Variant::plain) return address_of<Variant::plain, kRoomy>();
  return variant == Variant::dropout ? address_of<Variant::dropout, kRoomy>() : address_of<Variant::general, kRoomy>();
}

}  // namespace

template <>
const void* kernel_address<kPass, DType::CLEARHEAD_DTYPE, CLEARHEAD_DIM>(const KernelKey& key) {
  return key.roomy ? address_of<true>(key.variant) : address_of<false>(key.variant);
}

}  // namespace clearhead::detail::ampere
