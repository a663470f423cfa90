#include "backends/gpu/launch.hpp"
#include "backends/gpu/warp.cuh"
#include "backends/hopper/schedule/packed_lists.hpp"

namespace clearhead::detail::hopper {
namespace {

using namespace gpu::basics;

constexpr int kWarps = 8;
constexpr int kWordKeys = 32;
constexpr int kWindowWords = 512;

struct Job {
  MaskLists lists;
  gpu::PackedBooleans booleans;
  int sharing_heads;
  int heads;  // of the mask
  int queries;
  int64_t rows;
};

/// A warp sets the bits of the list's keys in `window`. The lanes read neighbouring entries.
__device__ void mark_keys(uint32_t* words, const MaskLists& lists, const int* list, Range window) {
  constexpr int kInFlight = 8;
  const Range wanted = window.tiles(lists.block_keys);
  for (int first = lane_index(); first < lists.entries; first += kInFlight * kWarpSize) {
    int blocks[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      blocks[i] = first + i * kWarpSize < lists.entries ? __ldg(list + first + i * kWarpSize) : MaskLists::kNoBlock;
    }
#pragma unroll
    for (const int block : blocks) {
      if (!wanted.contains(block)) continue;
      const int start = block * lists.block_keys - window.begin;
      const int end = lesser(start + lists.block_keys, window.size());
#pragma unroll 1
      for (uint32_t key = greater(start, 0); key < end; key += kWordKeys - key % kWordKeys) {
        atomicOr(words + key / kWordKeys, __funnelshift_lc(~0U, 0, end - key) << key % kWordKeys);
      }
    }
  }
}

/// A warp takes one query's list.
__global__ void __launch_bounds__(kWarps* kWarpSize) pack_lists_kernel(const __grid_constant__ Job job) {
  __shared__ uint32_t windows[kWarps][kWindowWords];
  uint32_t* words = windows[threadIdx.x / kWarpSize];
  const int64_t row = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize;
  if (row >= job.rows) return;
  const auto matrix = static_cast<int>(row / job.queries);
  const auto query = static_cast<int>(row % job.queries);
  const int index = matrix / job.heads;
  const int head = matrix % job.heads;
  const MaskLists& lists = job.lists;
  const int* list = lists.blocks + (index * lists.batch_stride + head * lists.head_stride + query) * lists.entries;
  auto* target = reinterpret_cast<uint32_t*>(job.booleans.at(index, head * job.sharing_heads, 0) +
                                             int64_t{query} * job.booleans.query_stride);
  const int row_words = 2 * job.booleans.query_stride;
  for (int first = 0; first < row_words; first += kWindowWords) {
    const int count = lesser(row_words - first, kWindowWords);
    for (int word = lane_index(); word < count; word += kWarpSize) words[word] = 0;
    __syncwarp();
    mark_keys(words, lists, list, {first * kWordKeys, (first + count) * kWordKeys});
    __syncwarp();
    for (int word = lane_index(); word < count; word += kWarpSize) target[first + word] = words[word];
  }
}

int batch_of_mask(const Params& params) {
  return params.mask_lists.batch_stride != 0 ? params.batch : 1;
}

}  // namespace

gpu::PackedBooleans place_packed_lists(const Params& params, int sharing_heads, WorkspaceCursor& workspace) {
  const MaskLists& lists = params.mask_lists;
  const int words = round_up(params.keys.rows, MaskLists::kPatternSize) / 64;
  const bool for_each_query = lists.blocks != nullptr && lists.block_queries == 1 && lists.cuts == nullptr;
  if (!for_each_query || params.packed || params.row_count() == 0 || words == 0 || 2 * words > lists.entries) return {};
  const auto head_stride = ceil_div<int64_t>(int64_t{params.queries.rows} * words, sharing_heads);
  const int64_t batch_stride = head_stride * params.queries.heads;
  const int batch = batch_of_mask(params);
  return {workspace.take<uint64_t>(batch * batch_stride), batch > 1 ? batch_stride : 0, head_stride, words, 1};
}

void pack_lists(const Params& params, const gpu::MaskTiles& tiles, const Launch& launch) {
  const int sharing_heads = tiles.of_keys.sharing_heads;
  const int heads = params.queries.heads / sharing_heads;
  const int64_t rows = int64_t{batch_of_mask(params)} * heads * params.queries.rows;
  Job job{params.mask_lists, tiles.booleans, sharing_heads, heads, params.queries.rows, rows};
  gpu::launch_kernel(reinterpret_cast<const void*>(pack_lists_kernel),
                     {ceil_div<int64_t>(rows, kWarps), kWarps * kWarpSize, 0}, job, launch, "packing the mask's lists");
}

}  // namespace clearhead::detail::hopper
