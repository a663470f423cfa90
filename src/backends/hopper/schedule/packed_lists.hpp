// A thread takes long to walk a query's list of many small blocks. So planning first turns such lists into bits.
#pragma once

#include "backends/gpu/mask_tiles.hpp"

namespace clearhead::detail::hopper {

/// Has no words unless the bits take no more room than the lists. Only the first of each `sharing_heads` has a matrix.
gpu::PackedBooleans place_packed_lists(const Params& params, int sharing_heads, WorkspaceCursor& workspace);

void pack_lists(const Params& params, const gpu::MaskTiles& tiles, const Launch& launch);

}  // namespace clearhead::detail::hopper
