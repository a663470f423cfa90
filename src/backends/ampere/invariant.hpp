// Which calls take the row-invariant forward, its tiles, and what the host hands to it.
#pragma once

#include "backends/ampere/arguments.hpp"
#include "backends/gpu/invariance.hpp"

namespace clearhead::detail::ampere {

/// It is also the only one that reads pages.
inline bool takes_invariant_forward(const Params& params) {
  return params.paged() || gpu::promises_row_invariance(params);
}

/// Only those that decoding shares need segments.
constexpr bool has_segments(DType dtype, int dim) {
  return dtype != DType::float32 && dim <= 256;
}

/// The kernel whose tiles it takes.
constexpr KernelKey invariant_key(DType dtype, int dim) {
  return {dtype, greater(dim, 64), has_segments(dtype, dim) ? Variant::plain : Variant::general};
}

struct InvariantArguments : ForwardArguments {
  float* totals = nullptr;  // stored rows by row_index; null if every row is one segment
  bool changes_scores = false;
};

/// Defined in invariant_instances.cu.
const void* invariant_kernel_address(const KernelKey& key);

}  // namespace clearhead::detail::ampere
