#include "backends/gpu/launch.hpp"
#include "backends/gpu/line_place.cuh"
#include "backends/gpu/mask_tiles.hpp"
#include "backends/gpu/tile_cover.hpp"
#include "backends/gpu/warp.cuh"
#include "backends/mma/instructions.cuh"

namespace clearhead::detail::gpu {
namespace {

constexpr int kPackingThreads = 256;
constexpr int kMembers = MaskLists::kPatternSize;

/// A word of ranges takes far less time than a block's start, so a block takes several.
constexpr int kRangeWordsInSlice = 8;

/// The sizes of PackedBooleans: 1 along each dimension that the mask broadcasts.
struct PackedShape {
  int batch;
  int heads;
  int queries;
  int words;

  explicit PackedShape(const Params& params)
      : batch(params.mask.batch_stride != 0 ? params.batch : 1),
        heads(params.mask.head_stride != 0 ? params.queries.heads : 1),
        queries(params.mask.query_stride != 0 ? params.queries.rows : 1),
        words(params.mask.key_stride != 0 ? round_up(params.keys.rows, kMembers) / 64 : 1) {}

  CLEARHEAD_HOST_DEVICE int64_t size() const { return int64_t{batch} * heads * queries * words; }
};

struct PackingJob {
  ScoreTensor mask;
  PackedShape shape;
  int keys;
  std::uint16_t* pieces;
};

__device__ uint32_t nonzero_bytes(uint32_t four) {
  return (__vsetne4(four, 0) * 0x10204080U) >> 28U;
}

/// A thread takes 16 keys.
__global__ void __launch_bounds__(kPackingThreads) pack_booleans(const __grid_constant__ PackingJob job) {
  const auto& [mask, shape, keys, pieces] = job;
  const auto per_row = static_cast<uint32_t>(4 * shape.words);
  const int64_t count = 4 * shape.size();
  for (int64_t piece = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; piece < count; piece += gridDim.x * blockDim.x) {
    const auto row = static_cast<uint32_t>(piece / per_row);
    const auto first = static_cast<int>(piece - int64_t{row} * per_row) * 16;
    const uint32_t matrix = row / shape.queries;
    const auto* bytes = static_cast<const unsigned char*>(mask.data) +
                        mask.offset(matrix / shape.heads, matrix % shape.heads, row % shape.queries, first);
    uint32_t bits = 0;
    if (mask.key_stride == 1 && first + 16 <= keys && reinterpret_cast<uintptr_t>(bytes) % 16 == 0) {
      const uint4 v = *reinterpret_cast<const uint4*>(bytes);
      bits = nonzero_bytes(v.x) | nonzero_bytes(v.y) << 4U | nonzero_bytes(v.z) << 8U | nonzero_bytes(v.w) << 12U;
    } else {
#pragma unroll
      for (int key = 0; key < 16; ++key) {
        if (first + key < keys && bytes[key * mask.key_stride] != 0) bits |= 1U << key;
      }
    }
    pieces[piece] = bits;
  }
}

struct ClassifyingJob {
  Params params;
  MaskTiles tiles;
  int heads;            // of the mask
  uint32_t lines = 0;   // of all heads
  int slices = 1;       // blocks that share a line
  int member_step = 1;  // queries that have the same list need only one thread

  /// Whether a block takes a tile of keys. Ranges are listed by key, and all else by query.
  CLEARHEAD_HOST_DEVICE bool by_key() const { return params.mask_lists.ranges != nullptr; }
};

__device__ void record(const TileLines& lines, int number, int head, int tile, bool cut) {
  if (lines.summaries == nullptr) return;
  const TileLine line = lines.at(number, head);
  atomicAdd(&line.summary->count, 1);
  atomicMax(&line.summary->end, tile + 1);
  atomicMax(&line.summary->rest, kMaxRows - tile);
  if (lines.bits == nullptr) return;
  const uint32_t bit = 1U << tile % kTilesPerWord;
  atomicOr(&line.bits[tile / kTilesPerWord].seen, bit);
  if (cut) atomicOr(&line.bits[tile / kTilesPerWord].cut, bit);
}

/// The whole block calls this. It gives the greatest of `high` and the least of `low` if
/// kNumbers, and otherwise the bits that any `high` has and those that every `low` has.
template <bool kNumbers>
__device__ uint2 gather(uint32_t high, uint32_t low) {
  __shared__ uint2 of_warps[kMembers / kWarpSize];
  uint2 all = kNumbers ? uint2{__reduce_max_sync(kWholeWarp, high), __reduce_min_sync(kWholeWarp, low)}
                       : uint2{__reduce_or_sync(kWholeWarp, high), __reduce_and_sync(kWholeWarp, low)};
  if (blockDim.x == kWarpSize) return all;
  __syncthreads();
  of_warps[threadIdx.x / kWarpSize] = all;
  __syncthreads();
  for (int warp = 0; warp < blockDim.x / kWarpSize; ++warp) {
    const uint2 one = of_warps[warp];
    all = kNumbers ? uint2{max(all.x, one.x), min(all.y, one.y)} : uint2{all.x | one.x, all.y & one.y};
  }
  return all;
}

/// A block takes a slice of a line, a word at a time, and a thread one member of the line's tile.
__global__ void __launch_bounds__(kMembers) classify(const __grid_constant__ ClassifyingJob job) {
  const Params& params = job.params;
  const bool by_key = job.by_key();
  const TileLines& own = job.tiles.lines(by_key);
  const TileLines& other = job.tiles.lines(!by_key);
  mma::await_previous_kernel();
  const int slice = blockIdx.x / job.lines;
  const int number = blockIdx.x % job.lines / job.heads;
  const int head = blockIdx.x % job.heads * own.sharing_heads;
  const auto [index, sequence, tile, used] = place_of_line(params, own.numbers, by_key, number);
  if (!used) return;
  const Extent extent = by_key ? Extent{sequence.keys} : Extent{sequence.queries};
  const Extent across = by_key ? Extent{sequence.queries} : Extent{sequence.keys};

  const Range members = rows_of_tile(tile, own.numbers.rows());
  const int member = lesser(members.begin + thread_index() * job.member_step, lesser(members.end, extent.length) - 1);
  const Visibility visibility(params.band, sequence);
  const MaskView view(params.mask_lists, index, sequence, head);
  Range reach = by_key ? visibility.queries_of_any(members) : visibility.keys_of_any(members);
  if (params.mask_lists.given()) {
    const Range listed = view.bounds_of(member);
    const uint2 ends = gather<true>(listed.empty() ? 0 : listed.end, listed.empty() ? kMaxRows : listed.begin);
    reach = {greater<int>(reach.begin, ends.y), lesser<int>(reach.end, ends.x)};
  }

  const Range tiles = reach.tiles(other.numbers.rows());
  const Range words = tiles.tiles(kTilesPerWord);
  for (int word = words.begin + slice; word < words.end; word += job.slices) {
    TileCover cover{word * kTilesPerWord, __ffs(other.numbers.rows()) - 1};
    if (by_key) {
      cover_by_ranges(cover, params.mask_lists, view, member, across.length);
    } else if (params.mask_lists.given()) {
      cover_by_blocks(cover, view, member);
    } else {
      const PackedBooleans& booleans = job.tiles.booleans;
      cover_by_booleans(cover, booleans.at(index, head, 0) + int64_t{member} * booleans.query_stride,
                        booleans.key_stride, across.length);
    }
    const uint2 all = gather<false>(cover.touched & cover.bits_of(tiles), cover.covered);
    if (threadIdx.x >= kTilesPerWord || (all.x >> threadIdx.x & 1U) == 0) continue;
    const int met = cover.first_tile + thread_index();
    const bool cut = (all.y >> threadIdx.x & 1U) == 0;
    record(own, number, head, met, cut);
    record(other, other.numbers.first_of(index, across.start) + met, head, tile, cut);
  }
}

int sharing_heads(const Params& params) {
  const MaskLists& lists = params.mask_lists;
  if ((lists.given() ? lists.head_stride : params.mask.head_stride) == 0) return params.queries.heads;
  return lists.given() ? lists.sharing_heads : 1;
}

}  // namespace

MaskTiles place_mask_tiles(const Params& params, TileShape shape, LineDetail of_queries, LineDetail of_keys,
                           WorkspaceCursor& workspace) {
  if (!params.masked()) return {};
  const int sharing = sharing_heads(params);
  MaskTiles tiles{{.numbers = TileNumbers<>::of(params, params.queries, shape.queries), .sharing_heads = sharing},
                  {.numbers = TileNumbers<>::of(params, params.keys, shape.keys), .sharing_heads = sharing}};
  if (params.mask.data != nullptr) {
    const PackedShape packed(params);
    const int64_t matrix = int64_t{packed.queries} * packed.words;
    tiles.booleans = {workspace.take<uint64_t>(packed.size()), packed.batch > 1 ? matrix * packed.heads : 0,
                      packed.heads > 1 ? matrix : 0, packed.queries > 1 ? packed.words : 0, packed.words > 1 ? 1 : 0};
  }

  const size_t before = workspace.used();
  tiles.zeroed = workspace.take<std::byte>(0);
  const auto place = [&](TileLines& lines, const TileLines& across, LineDetail detail) {
    const int64_t count = int64_t{lines.numbers.count} * (params.queries.heads / sharing);
    if (detail != LineDetail::none) lines.summaries = workspace.take<LineSummary>(count);
    if (detail != LineDetail::bits) return;
    lines.words = ceil_div(across.numbers.tiles, kTilesPerWord);
    lines.bits = workspace.take<TileBits>(count * lines.words);
  };
  place(tiles.of_queries, tiles.of_keys, of_queries);
  place(tiles.of_keys, tiles.of_queries, of_keys);
  tiles.zeroed_bytes = workspace.used() - before;
  return tiles;
}

void classify_tiles(const Params& params, const MaskTiles& tiles, const Launch& launch) {
  if (tiles.zeroed_bytes != 0) {
    check(cudaMemsetAsync(tiles.zeroed, 0, tiles.zeroed_bytes, static_cast<cudaStream_t>(launch.stream)),
          "clearing the mask's tiles");
  }
  if (tiles.of_queries.numbers.count == 0 || tiles.of_keys.numbers.count == 0) return;

  const int64_t enough_blocks = int64_t{16} * launch.machine.multiprocessors;
  if (params.mask.data != nullptr) {
    // One word stands for all the keys of a mask that is the same for each.
    PackingJob job{params.mask, PackedShape(params), params.mask.key_stride != 0 ? params.keys.rows : 64,
                   reinterpret_cast<std::uint16_t*>(tiles.booleans.words)};
    const int64_t blocks = lesser(ceil_div<int64_t>(4 * job.shape.size(), kPackingThreads), 8 * enough_blocks);
    launch_kernel(reinterpret_cast<const void*>(pack_booleans), {blocks, kPackingThreads, 0}, job, launch,
                  "packing the mask");
  }

  ClassifyingJob job{params, tiles, params.queries.heads / tiles.of_queries.sharing_heads};
  const int64_t lines = int64_t{tiles.lines(job.by_key()).numbers.count} * job.heads;
  const int words = ceil_div(tiles.lines(!job.by_key()).numbers.tiles, kTilesPerWord);
  const int members = tiles.lines(job.by_key()).numbers.rows();
  const MaskLists& lists = params.mask_lists;
  if (lists.blocks != nullptr && lists.cuts == nullptr) job.member_step = lesser(lists.block_queries, members);
  const int threads = round_up(ceil_div(members - 1, job.member_step) + 1, kWarpSize);
  const int most_slices = job.by_key() ? ceil_div(words, kRangeWordsInSlice) : words;
  job.slices =
      static_cast<int>(lesser<int64_t>(greater<int64_t>(enough_blocks * kMembers / threads / lines, 1), most_slices));
  job.lines = static_cast<uint32_t>(lines);
  launch_kernel(reinterpret_cast<const void*>(classify), {lines * job.slices, threads, 0, /*early=*/true}, job, launch,
                "classifying the mask's tiles");
}

}  // namespace clearhead::detail::gpu
