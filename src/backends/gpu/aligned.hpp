// Lets a backend whose kernels need aligned rows take any strides and head sizes, by copying through the workspace.
#pragma once

#include <memory>

#include "backends/backend.hpp"
#include "backends/tangent_kernels.hpp"

namespace clearhead::detail::gpu {

/// The inner backend sees only Rows with column_stride 1, whose pointer, other strides and head size are multiples of
/// 16 bytes and whose strides are not negative. Tensors that are already so pass through untouched. Padded columns
/// of inputs hold zeros, and notes() names each copy.
std::unique_ptr<Backend> with_aligned_rows(std::unique_ptr<Backend> inner);
std::unique_ptr<TangentKernels> with_aligned_rows(std::unique_ptr<TangentKernels> inner);

}  // namespace clearhead::detail::gpu
