// What a loading warp tells the computing ones about a tile of streamed keys.
#pragma once

#include "backends/hopper/ptx/tile.cuh"
#include "backends/hopper/schedule/steps.hpp"

namespace clearhead::detail::hopper {

struct KeyNotes {
  Step step;
  Four<uint32_t> flags;  // copies: ptxas would wait at once for a value that all lanes read from one address

  /// A whole warp calls this.
  __device__ __forceinline__ void write(const Step& of) {
    if (lane_index() == 0) step = of;
    if (lane_index() < 4) flags.values[lane_index()] = of.flags;
  }
};

}  // namespace clearhead::detail::hopper
