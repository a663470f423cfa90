// What a pass works out from its mask before the attention kernel starts.
#pragma once

#include "backends/gpu/masked_work.hpp"

namespace clearhead::detail::hopper {

/// How a tile's query gradient is summed under a mask. The last part finishes the sum, as in Summing::finished, where
/// the parts are few and due to arrive in order. Otherwise they add to zeros, as in Summing::zeroed.
struct MaskedSum {
  int parts;
  Range key_tiles;
  bool zeroed;
};

struct MaskPlan {
  /// More than the steps from the newest planned one back to the oldest that is being computed.
  static constexpr uint32_t kSteps = 16;
  static constexpr uint32_t kSquareWords = 128;

  gpu::MaskTiles tiles;
  gpu::MaskedWork work;
  uint32_t* bits = nullptr;  // see visible_bits.cuh; null without a mask
  int most_finished_parts = 0;

  /// The bits of as many cut tiles as there is room for, made once for all heads. The planning warps make the others.
  uint32_t* pool = nullptr;
  int pool_tiles = 0;
  unsigned long long* pooled = nullptr;  // counts the cut tiles, from zero
  int* first_pooled = nullptr;           // for each word of the lines that has a cut tile

  CLEARHEAD_HOST_DEVICE bool given() const { return bits != nullptr; }

  CLEARHEAD_HOST_DEVICE MaskedSum sum_of(int index, const Sequence& sequence, int tile, int head) const {
    const gpu::LineSummary line = *tiles.of_queries.at(index, sequence.queries, tile, head).summary;
    MaskedSum sum{line.count, line.span(), false};
    if (work.in_order || sum.parts <= 1) return sum;
    const gpu::TileNumbers<>& numbers = tiles.of_keys.numbers;
    const int first = head / work.unit_heads * numbers.count + numbers.first_of(index, sequence.keys.start);
    sum.zeroed = sum.parts > most_finished_parts || work.entries[first + line.end - 1].chain > sum.key_tiles.begin;
    return sum;
  }
};

}  // namespace clearhead::detail::hopper
