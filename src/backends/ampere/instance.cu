// The kernels of one pass, element type and head size. CMakeLists.txt compiles this file once for each.
#if CLEARHEAD_BACKWARD
#include "backends/ampere/backward.cuh"
#else
#include "backends/ampere/forward.cuh"
#endif

namespace clearhead::detail::ampere {

template <DType kDType, int kDim, Variant kVariant>
struct Config {
  static constexpr KernelKey kKey{kDType, kDim, kVariant};
#if CLEARHEAD_BACKWARD
  static constexpr BackwardShape kShape = backward_shape(kKey);
#else
  static constexpr ForwardShape kShape = forward_shape(kKey);
#endif
  static_assert(kShape.shared_bytes(kKey) <= kSharedBytesLimit);
};

namespace {

template <Variant kVariant>
const void* address_of() {
  if constexpr (is_built({DType::CLEARHEAD_DTYPE, CLEARHEAD_DIM, kVariant})) {
#if CLEARHEAD_BACKWARD
    return reinterpret_cast<const void*>(&backward_kernel<Config<DType::CLEARHEAD_DTYPE, CLEARHEAD_DIM, kVariant>>);
#else
    return reinterpret_cast<const void*>(&forward_kernel<Config<DType::CLEARHEAD_DTYPE, CLEARHEAD_DIM, kVariant>>);
#endif
  } else {
    return nullptr;
  }
}

}  // namespace

template <>
const void* kernel_address<CLEARHEAD_BACKWARD ? Pass::backward : Pass::forward, DType::CLEARHEAD_DTYPE, CLEARHEAD_DIM>(
    Variant variant) {
  if (variant == Variant::plain) return address_of<Variant::plain>();
  return variant == Variant::dropout ? address_of<Variant::dropout>() : address_of<Variant::general>();
}

}  // namespace clearhead::detail::ampere
