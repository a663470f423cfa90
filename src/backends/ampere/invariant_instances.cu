// The row-invariant forward for each element type and head size.
#include "backends/ampere/invariant_forward.cuh"

namespace clearhead::detail::ampere {

/// Its variant is `plain` whatever its tiles are, since it has neither masks nor dropout.
template <DType kDType, int kDim>
struct InvariantConfig {
  static constexpr KernelKey kKey{kDType, kDim, Variant::plain};
  static constexpr ForwardShape kShape = forward_shape(invariant_key(kDType, kDim));
};

namespace {

template <DType kDType, int kDim = 64>
const void* by_dim(int dim) {
  if constexpr (kDim < kLargestDim) {
    if (dim > kDim) return by_dim<kDType, 2 * kDim>(dim);
  }
  return reinterpret_cast<const void*>(&invariant_kernel<InvariantConfig<kDType, kDim>>);
}

}  // namespace

const void* invariant_kernel_address(const KernelKey& key) {
  if (key.dtype == DType::float32) return by_dim<DType::float32>(key.dim);
  return key.dtype == DType::bfloat16 ? by_dim<DType::bfloat16>(key.dim) : by_dim<DType::float16>(key.dim);
}

}  // namespace clearhead::detail::ampere
