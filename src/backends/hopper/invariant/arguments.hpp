// What the host hands to the row-invariant forward.
#pragma once

#include "backends/gpu/divisor.hpp"
#include "backends/hopper/arguments.hpp"
#include "backends/hopper/invariant/shapes.hpp"
#include "backends/hopper/kernels.hpp"

namespace clearhead::detail::hopper {

/// With pages, k and v are mapped as a batch of pages.
struct InvariantArguments : ForwardArguments {
  float* totals;      // for each block, an item's result over the segments so far; see Segments
  int segment_tiles;  // a power of two; 0 if an item is one segment
  gpu::Divisor page_size;
  int box_keys;  // that one bulk copy takes from a page
};

/// For each computing thread: two stored rows.
CLEARHEAD_HOST_DEVICE constexpr int total_fours(int value_dim) {
  return 2 * (value_dim / 16 + 1);
}

inline constexpr int kInvariantComputeThreads = 256;

/// Defined in invariant/instances.cu.
Kernel invariant_forward_kernel(const Params& params);

}  // namespace clearhead::detail::hopper
