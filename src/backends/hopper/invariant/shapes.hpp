// Which calls take the row-invariant forward, and its tiles.
#pragma once

#include "backends/gpu/invariance.hpp"
#include "backends/hopper/shapes.hpp"

namespace clearhead::detail::hopper {

/// It is also the only one that reads pages.
inline bool takes_invariant_forward(const Params& params) {
  return params.paged() || gpu::promises_row_invariance(params);
}

/// Decoding has to hold a whole tile's scores beside the output.
constexpr TileShape invariant_tile(HeadClass heads) {
  return {2 * kGroupRows, heads.key_dim <= 128 ? 128 : 64};
}

}  // namespace clearhead::detail::hopper
