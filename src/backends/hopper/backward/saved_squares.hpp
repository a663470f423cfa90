// Where the backward has no room to sum the query gradient, it saves the scores' gradients of as many heads as fit in
// a bounded workspace. query_product.cuh then needs one product for those heads, and query_gradient.cuh three for the
// others. The device divides the heads, since only it knows the lengths.
//
// That product is bound by memory, and the backward by its products. So the backward leaves it some multiprocessors, on
// which it follows head by head.
#pragma once

#include "backends/gpu/work_list.hpp"
#include "backends/hopper/shapes.hpp"
#include "backends/launch.hpp"

namespace clearhead::detail::hopper {

struct SavedSquares {
  /// The gradients of 64 keys by 64 queries, as they lie in shared memory.
  struct alignas(128) Square {
    uint16_t elements[kGroupRows * kGroupRows];
  };

  struct Division {
    int heads;  // the first so many are saved
    int squares_per_head;
  };

  Square* data = nullptr;  // the first is all zeros; null if none are saved
  int room = 0;
  bool holds_all = false;  // whatever the lengths
  Division* division = nullptr;
  TileNumbers<kGroupRows> tiles;
  int* origins = nullptr;  // for each tile of queries, where in a head's squares that of key tile 0 would be
  gpu::WorkList work;      // over the saved heads
  int followers = 0;       // multiprocessors left to the product if all heads are saved; with 0 it starts afterwards

  CLEARHEAD_HOST_DEVICE int heads() const { return data == nullptr ? 0 : division->heads; }

  /// Adding a key tile that positions leave visible gives the index of its square.
  CLEARHEAD_HOST_DEVICE int origin(int tile_number, int head) const {
    return 1 + head * division->squares_per_head + origins[tile_number];
  }
};

SavedSquares place_saved_squares(const Params& params, const gpu::WorkList& key_work, const Machine& machine,
                                 WorkspaceCursor& workspace);

}  // namespace clearhead::detail::hopper
