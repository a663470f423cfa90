// What a mask of any kind does to each tile of a kernel: it hides it, cuts it or leaves it whole. Each pass works
// that out anew, since tiles start with their sequences and differ among kernels. Positions count too, so a tile that
// they hide is never seen.
#pragma once

#include "backends/gpu/tile_numbers.hpp"
#include "backends/launch.hpp"
#include "masks/view.hpp"

namespace clearhead::detail::gpu {

inline constexpr int kTilesPerWord = 32;

/// A bit for each of 32 tiles of a line.
struct alignas(8) TileBits {
  uint32_t seen;
  uint32_t cut;  // seen, but not all of it
};

/// Of a line's seen tiles. All zeros stand for none.
struct LineSummary {
  int count;
  int end;
  int rest;  // counts down from kMaxRows to the first, so that a maximum finds it

  CLEARHEAD_HOST_DEVICE Range span() const { return count == 0 ? Range{} : Range{kMaxRows - rest, end}; }
};

/// The tiles that share their queries, or their keys.
struct TileLine {
  LineSummary* summary;
  TileBits* bits;

  CLEARHEAD_HOST_DEVICE bool is_cut(int tile) const {
    return (bits[tile / kTilesPerWord].cut >> tile % kTilesPerWord & 1U) != 0;
  }

#ifdef __CUDACC__
  /// The nearest seen tile before this one, or -1.
  __device__ __forceinline__ int seen_before(int tile) const {
    const Range span = summary->span();
    for (tile = lesser(tile, span.end) - 1; tile >= span.begin; tile -= tile % kTilesPerWord + 1) {
      const uint32_t seen = bits[tile / kTilesPerWord].seen << (kTilesPerWord - 1 - tile % kTilesPerWord);
      if (seen != 0) return tile - __clz(seen);
    }
    return -1;
  }

  __device__ __forceinline__ int count_before(int tile) const {
    int count = __popc(bits[tile / kTilesPerWord].seen & ((1U << tile % kTilesPerWord) - 1));
#pragma unroll 1
    for (int word = summary->span().begin / kTilesPerWord; word < tile / kTilesPerWord; ++word) {
      count += __popc(bits[word].seen);
    }
    return count;
  }
#endif
};

/// A line for each tile of one side, and each head of the mask.
struct TileLines {
  LineSummary* summaries = nullptr;  // null if not wanted
  TileBits* bits = nullptr;          // likewise
  TileNumbers<> numbers;
  int words = 0;  // in a line
  int sharing_heads = 1;

  CLEARHEAD_HOST_DEVICE TileLine at(int number, int head) const {
    const int64_t line = int64_t{head / sharing_heads} * numbers.count + number;
    return {summaries + line, bits + line * words};
  }

  CLEARHEAD_HOST_DEVICE TileLine at(int sequence, const Extent& extent, int tile, int head) const {
    return at(numbers.first_of(sequence, extent.start) + tile, head);
  }
};

/// A boolean mask with a bit for each key, in rows of whole kPatternSize keys. Strides count words, and are 0 where the
/// mask is broadcast.
struct PackedBooleans {
  uint64_t* words = nullptr;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int query_stride = 0;
  int key_stride = 0;

  /// The word of the first query that holds this key.
  CLEARHEAD_HOST_DEVICE uint64_t* at(int sequence, int head, int key) const {
    return words + sequence * batch_stride + head * head_stride + key / 64 * key_stride;
  }
};

struct MaskTiles {
  TileLines of_queries;
  TileLines of_keys;
  PackedBooleans booleans{};
  void* zeroed = nullptr;
  size_t zeroed_bytes = 0;

  CLEARHEAD_HOST_DEVICE const TileLines& lines(bool over_keys) const { return over_keys ? of_keys : of_queries; }
};

/// What a kernel needs of one side's lines.
enum class LineDetail : std::uint8_t { none, summaries, bits };

/// Both sizes of a tile are powers of two up to kPatternSize. Without a mask, this takes no room.
MaskTiles place_mask_tiles(const Params& params, TileShape shape, LineDetail of_queries, LineDetail of_keys,
                           WorkspaceCursor& workspace);

void classify_tiles(const Params& params, const MaskTiles& tiles, const Launch& launch);

}  // namespace clearhead::detail::gpu
