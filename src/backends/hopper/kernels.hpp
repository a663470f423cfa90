// The table of attention kernels.
#pragma once

#include "backends/hopper/shapes.hpp"

namespace clearhead::detail::hopper {

struct Kernel {
  const void* function;
  int threads;
  int shared_bytes;
};

// Defined in instance.cu.
template <DType kType, int kKeyDim, int kValueDim, Variant kVariant>
Kernel forward_kernel(TileShape tile);
template <DType kType, int kKeyDim, int kValueDim, Variant kVariant>
Kernel backward_kernel();
template <DType kType, int kKeyDim, int kValueDim, Variant kVariant>
Kernel query_gradient_kernel();
template <DType kType, int kDim>
Kernel query_product_kernel();

enum class Pass : std::uint8_t { forward, backward, query_gradient, query_product };

Kernel kernel_for(Pass pass, const Params& params);

}  // namespace clearhead::detail::hopper
