// Brings a warp's slot of each tile into shared memory, from rows or from pages.
#pragma once

#include "backends/gpu/pages.cuh"
#include "backends/mma/decoding/arguments.hpp"
#include "backends/mma/scattered_rows.cuh"

namespace clearhead::detail::gpu::decoding {

using namespace mma;

/// stream_async for rows of one line, where its prefetch would fetch another head's.
__device__ __forceinline__ void stream_line_async(uint32_t destination, const void* source, bool present,
                                                  uint64_t policy) {
  asm volatile(
      "{ .reg .pred absent; setp.eq.u32 absent, %2, 0;"
      "  cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, absent, %3; }"
      :
      : "r"(destination), "l"(source), "r"(static_cast<uint32_t>(present)), "l"(policy)
      : "memory");
}

/// Goes through the tiles from the last. Each lane follows one key of the slot. Keys outside `wanted` read as zeros.
template <class T, int kDim, int kKeys>
class KeyRows {
  static constexpr int kSlotKeys = kKeys / kWarps;
  using Tile = SharedTile<T, kKeys, kDim>;

 public:
  __device__ __forceinline__ KeyRows(const Arguments& arguments, const RowBlock& rows, int key_start, Range wanted,
                                     int tile, int warp)
      : arguments_(arguments),
        params_(arguments.params),
        table_(params_.pages, rows.sequence),
        wanted_(wanted),
        key_head_(rows.key_head),
        key_start_(key_start),
        first_row_(warp * kSlotKeys),
        next_key_(tile * kKeys + first_row_ + lane_index() % kSlotKeys),
        next_block_(rows.sequence) {
    look_up();
  }

  /// Moves on to the next tile. It also asks for the page of the one after, since that load queues behind the copies.
  __device__ __forceinline__ void advance() {
    present_ = wanted_.contains(next_key_);
    place_ = {next_block_, key_start_ + next_key_};
    if (params_.paged()) {
      place_.row = arguments_.page_size.rest(next_key_);
      present_ &= is_in_cache(params_.pages, place_.block);
    }
    next_key_ -= kKeys;
    look_up();
  }

  __device__ __forceinline__ void fetch_keys(const Tile& tile) const { fetch(tile, params_.k, params_.key_dim); }
  __device__ __forceinline__ void fetch_values(const Tile& tile) const { fetch(tile, params_.v, params_.value_dim); }

 private:
  __device__ __forceinline__ void look_up() {
    if (params_.paged() && wanted_.contains(next_key_)) next_block_ = table_[arguments_.page_size.quotient(next_key_)];
  }

  __device__ __forceinline__ void fetch(const Tile& tile, const Rows& tensor, int columns) const {
    const uint64_t policy = cache_policy(arguments_.evict_first);
    const auto copy = [&](uint32_t shared, const T* global, bool present) {
      if constexpr (Tile::kRowBytes < 256) {
        stream_line_async(shared, global, present, policy);
      } else {
        stream_async(shared, global, present, policy);
      }
    };
    const T* row = tensor.at<T>(place_.block, key_head_, place_.row);
    load_scattered_rows<kSlotKeys>(tile, first_row_, row, present_, columns, copy);
  }

  const Arguments& arguments_;
  const Params& params_;
  const PageRow table_;
  const Range wanted_;
  const int key_head_;
  const int key_start_;
  const int first_row_;
  int next_key_;
  int next_block_;  // its page, or the sequence
  KeyPlace place_{};
  bool present_ = false;
};

}  // namespace clearhead::detail::gpu::decoding
