// A mask of ranges often falls into pieces that do not see each other, as documents do. Tiles that start with each
// piece waste less at its edges. So the device finds the pieces, and the kernels take them as packed sequences.
#pragma once

#include "backends/gpu/mask_tiles.hpp"
#include "backends/hopper/kernels.hpp"

namespace clearhead::detail::hopper {

/// Some consecutive keys. A cut before a key parts both the keys and the queries there, and nothing sees across it.
struct Stretch {
  Range span;    // holds the keys, and all queries that see them
  int last_cut;  // that these keys alone allow; 0 for none
};

struct MaskPieces {
  int count = 0;  // of the pack's sequences, whose last ones stay empty; 0 if the problem is left as it is
  Stretch* stretches = nullptr;
  int* starts = nullptr;
  Placement* placements = nullptr;  // only where positions matter
  int64_t* seeds = nullptr;         // only with dropout; see kListedSequences

  bool given() const { return count != 0; }

  /// The same problem as a pack, whose lengths are always valid.
  Params packed(Params params) const;
  ForwardTensors packed(ForwardTensors tensors) const;
  BackwardTensors packed(BackwardTensors tensors) const;
};

MaskPieces place_mask_pieces(const Params& params, Pass pass, WorkspaceCursor& workspace);

/// `params` is the problem as it was given. This clears the tiles on its way, and leaves classify_tiles none to clear.
void find_mask_pieces(const Params& params, const MaskPieces& pieces, gpu::MaskTiles& tiles, const Launch& launch);

}  // namespace clearhead::detail::hopper
