// What a loading warp tells the computing ones about a tile of streamed keys.
#pragma once

#include <array>

#include "backends/hopper/scores.cuh"

namespace clearhead::detail::hopper {

template <int kKeys, Variant kVariant>
struct KeyNotes {
  static constexpr bool kMayDrop = kVariant != Variant::plain && kVariant != Variant::masked;

  std::array<ColumnValues<uint32_t>, kMayDrop ? kKeys / kBlockColumns : 0> dropout_words;
  Step step;
  Four<uint32_t> flags;  // copies: ptxas would wait at once for a value that all lanes read from one address

  /// A whole warp calls this.
  __device__ __forceinline__ void write(const Step& of, const WorkItem& item, bool dropout,
                                        const DropoutStream& stream) {
    if (lane_index() == 0) step = of;
    if (lane_index() < 4) flags.values[lane_index()] = of.flags;
    if (!dropout) return;
#pragma unroll 1
    for (int key = lane_index(); key < kKeys; key += 32) {
      dropout_words[key / kBlockColumns][key % kBlockColumns] =
          stream.key_word(item.sequence.placement.key_position + of.tile * kKeys + key);
    }
  }
};

}  // namespace clearhead::detail::hopper
