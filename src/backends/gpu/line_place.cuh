// Finds the tile that a line's number stands for. The kernels that plan a mask are short, and start with this.
#pragma once

#include "backends/gpu/tile_numbers.hpp"
#include "backends/gpu/usual_lengths.cuh"
#include "backends/gpu/warp_search.cuh"

namespace clearhead::detail::gpu {

struct LinePlace {
  int index;  // of the sequence
  Sequence sequence;
  int tile;
  bool used;  // if so, the sequence's own lengths are valid
};

/// `search` is last_index_where or its like. The tiles' size is a power of two.
template <class Search>
__device__ __forceinline__ LinePlace place_of_line(const Params& given, const TileNumbers<>& numbers, bool over_keys,
                                                   int number, Search search) {
  const int shift = __ffs(numbers.rows()) - 1;
  return read_lengths(given, [&](const Params& params) {
    const Integers starts = over_keys ? params.keys.starts : params.queries.starts;
    const auto first_of = [&](int index) { return static_cast<int>(starts[index] >> shift) + index; };
    const bool packed = numbers.per_sequence == 0;
    const int index = packed ? search(params.batch, [&](int tried) { return first_of(tried) <= number; })
                             : number / numbers.per_sequence;
    const Sequence sequence = sequence_of(params, index);
    const int tile = number - (packed ? first_of(index) : index * numbers.per_sequence);
    const int length = over_keys ? sequence.keys.length : sequence.queries.length;
    return LinePlace{index, sequence, tile, lengths_valid(params, index) && tile >= 0 && tile <= (length - 1) >> shift};
  });
}

/// For a whole warp with one number. Its lanes search together.
__device__ __forceinline__ LinePlace place_of_line(const Params& params, const TileNumbers<>& numbers, bool over_keys,
                                                   int number) {
  return place_of_line(params, numbers, over_keys, number,
                       [](int count, auto holds) { return search_together(count, holds); });
}

}  // namespace clearhead::detail::gpu
