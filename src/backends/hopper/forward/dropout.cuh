// The forward's dropout. It acts on the rounded weights just before their product with the values, so its words travel
// with the values.
#pragma once

#include "backends/hopper/arguments.hpp"
#include "backends/hopper/ptx/tile.cuh"

namespace clearhead::detail::hopper {

/// Those of one step.
template <int kKeys>
struct DropoutWords {
  static constexpr int kQueries = 2 * kGroupRows;

  ColumnValues<uint32_t> keys[kKeys / kBlockColumns];
  Four<uint32_t> queries[kQueries / 4];  // rows r and r + 8 of each warp are neighbours
};

/// The loading warp's part.
template <int kKeys>
class DropoutLoader {
  using Words = DropoutWords<kKeys>;

 public:
  __device__ __forceinline__ void open_item(const ForwardArguments& arguments, const WorkItem& item) {
    const DropoutStream stream(arguments.params.dropout, item.index, item.head);
    const int first = item.sequence.placement.query_position + item.tile * Words::kQueries +
                      lane_index() / 4 * kWarpRows + lane_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < 4; ++i) queries_.values[i] = stream.query_word(first + i % 2 * 8 + i / 2);
    first_tile_ = arguments.key_words.tiles.first_of(item.index, item.sequence.keys.start);
    cudaGridDependencySynchronize();  // for the keys' words
  }

  /// Makes 1 + kWarpArrivals arrivals.
  __device__ __forceinline__ void load(Words& words, const KeyWords& source, int tile, Barrier& landed) const {
    if (elected()) {
      landed.arrive_expecting(sizeof(words.keys));
      ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, words.keys, source.of_tile(first_tile_ + tile),
                         sizeof(words.keys), &landed.state);
    }
    words.queries[lane_index()] = queries_;
    landed.warp_arrives();
  }

 private:
  Four<uint32_t> queries_;
  int first_tile_;
};

/// A computing thread's words for one step.
template <int kKeys>
class Dropper {
 public:
  /// `warp` counts the computing warps.
  __device__ __forceinline__ Dropper(const DropoutWords<kKeys>& words, int warp)
      : queries_(reinterpret_cast<const uint2*>(words.queries)[warp * kWarpRows / 2 + lane_index() / 4]) {
#pragma unroll
    for (int block = 0; block < kKeys / kBlockColumns; ++block) keys_[block] = words.keys[block].fours[threadIdx.x % 4];
  }

  __device__ __forceinline__ void drop(PackedFragment<kKeys>& weights, const DropoutRule& rule) const {
#pragma unroll
    for (int w = 0; w < weights.kSize; ++w) {
      const uint32_t query = half(2 * w) == 0 ? queries_.x : queries_.y;
      if (!rule.keeps(query, for_element(keys_[w / 4], 2 * w))) weights.words[w] &= 0xFFFF0000U;
      if (!rule.keeps(query, for_element(keys_[w / 4], 2 * w + 1))) weights.words[w] &= 0xFFFFU;
    }
  }

 private:
  uint2 queries_;
  Four<uint32_t> keys_[kKeys / kBlockColumns];
};

}  // namespace clearhead::detail::hopper
