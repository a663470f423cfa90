// The small kernels before a pass, which fill the tables of work.hpp.
#include <cub/block/block_scan.cuh>

#include "backends/gpu/check.hpp"
#include "backends/gpu/unused_rows.cuh"
#include "backends/gpu/warp.cuh"
#include "backends/hopper/wide/work.hpp"
#include "core/pages.hpp"

namespace clearhead::detail::hopper::wide {
namespace {

using namespace gpu::basics;

constexpr int kScanThreads = 1024;
constexpr int kItemThreads = 256;

/// One block calls visit(i, sum of the values before i) for each i up to and including `count`.
template <class ValueAt, class Visit>
__device__ void scan(int count, ValueAt value_at, Visit visit) {
  using Scan = cub::BlockScan<int64_t, kScanThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage storage;
  int64_t carried = 0;
  for (int first = 0; first <= count; first += kScanThreads) {
    const int i = first + thread_index();
    int64_t before = 0;
    int64_t total = 0;
    Scan(storage).ExclusiveSum(i < count ? value_at(i) : 0, before, total);
    if (i <= count) visit(i, carried + before);
    carried += total;
    __syncthreads();
  }
}

/// For valid lengths.
__device__ bool block_checks_pages(const Params& params) {
  bool valid = true;
  for (int index = thread_index() / kWarpSize; index < params.batch; index += kScanThreads / kWarpSize) {
    const int used = ceil_div(extent_of(params.keys, index).length, params.pages.size);
#pragma unroll 4
    for (int entry = lane_index(); entry < used; entry += kWarpSize) {
      const int64_t page = page_at(params.pages, index, entry);
      valid &= page >= 0 && page < params.pages.count;
    }
  }
  return __syncthreads_and(valid) != 0;
}

__global__ void __launch_bounds__(kScanThreads)
    count_tiles(const __grid_constant__ Params params, const __grid_constant__ Work work) {
  const bool valid = gpu::block_checks_lengths(params) && (!params.paged() || block_checks_pages(params));
  if (threadIdx.x == 0) *work.valid = valid;
  // Both counts go through one scan, as the halves of a word.
  const auto tiles_of = [&](int index) -> int64_t {
    if (!valid) return 0;
    return ceil_div(extent_of(params.queries, index).length, work.tiling.queries()) |
           int64_t{ceil_div(extent_of(params.keys, index).length, work.tile_keys)} << 32;
  };
  scan(params.batch, tiles_of, [&](int index, int64_t before) {
    work.tiles_before[index] = {static_cast<int>(before), static_cast<int>(before >> 32)};
  });
  const int64_t size = work.counts_steps ? work.item_count() : work.piece_size;  // cut_pieces moves the former
  for (int piece = thread_index(); piece <= work.piece_count; piece += kScanThreads) {
    work.pieces[piece] = {static_cast<int>(lesser<int64_t>(piece * size, work.item_count())), 0, 0, 0, 0};
  }
}

/// How many of the listed keys come before `key`.
__device__ int slot_of(const MaskLists& lists, const int* list, int key) {
  if (key == 0) return 0;
  const int block = key / lists.block_keys;
  if (lists.entries == 0 || list[lists.entries - 1] < block) return lists.entries * lists.block_keys;
  const int entry = last_index_where(lists.entries + 1, [&](int count) { return list[count - 1] < block; });
  return entry * lists.block_keys + (entry < lists.entries && list[entry] == block ? key % lists.block_keys : 0);
}

__device__ Item make_item(const Params& params, const Work& work, int number) {
  const Tiling& tiling = work.tiling;
  Item item{.number = number, .key_head = number / work.first_item(1, 0)};
  item.index = last_index_where(params.batch, [&](int i) { return work.first_item(item.key_head, i) <= number; });
  item.sequence = sequence_of(params, item.index);
  const int rank = number - work.first_item(item.key_head, item.index);
  item.head = item.key_head * params.group();
  if (tiling.by_heads) {
    const int part = rank % tiling.parts;
    const int tiles = ceil_div(tiling.share, kTile);
    item.query = rank / tiling.parts;
    item.head += part / tiles * tiling.share + part % tiles * kTile;
    item.rows = lesser(tiling.share - part % tiles * kTile, kTile);
  } else {  // a head's last queries see the most, so they go first
    const int tiles = ceil_div(item.sequence.queries.length, kTile);
    item.query = (tiles - 1 - rank % tiles) * kTile;
    item.head += rank / tiles;
    item.rows = lesser(item.sequence.queries.length - item.query, kTile);
  }

  const Range keys = Visibility(params.band, item.sequence).keys_of_any({item.query, item.query + tiling.queries()});
  if (keys.empty()) return item;
  if (tiling.gathers) {
    const MaskLists& lists = params.mask_lists;
    const int64_t list = item.index * lists.batch_stride + item.head / lists.sharing_heads * lists.head_stride +
                         item.sequence.queries.start + item.query;
    item.list = lists.blocks + list * lists.entries;
    item.first = slot_of(lists, item.list, keys.begin);
    item.slots = lesser(Range{item.first, slot_of(lists, item.list, keys.end)}.size(), work.most_slots);
    item.reach = keys.size();
    item.place = work.first_key_tile(item.key_head, item.index);
  } else {  // steps start at multiples of kTile, so that a row's sums do not depend on the other rows
    item.first = round_down(keys.begin, kTile);
    item.slots = keys.end - item.first;
  }
  return item;
}

template <class Tensors>
__global__ void __launch_bounds__(kItemThreads)
    list_items(const __grid_constant__ Params params, const __grid_constant__ Work work,
               const __grid_constant__ Tensors tensors) {
  const int threads = static_cast<int>(gridDim.x) * kItemThreads;
  const int thread = static_cast<int>(blockIdx.x) * kItemThreads + thread_index();
  for (int number = thread; number < work.item_count(); number += threads) {
    work.items[number] = make_item(params, work, number);
  }
  gpu::fill_unused_results(params, tensors, *work.valid, {thread / kWarpSize, threads / kWarpSize});
}

/// An item belongs to the piece in which its first step falls. No item is longer than a piece.
__global__ void __launch_bounds__(kScanThreads) cut_pieces(const __grid_constant__ Work work) {
  const int count = work.item_count();
  const auto steps_of = [&](int number) -> int64_t { return work.items[number].steps(); };
  scan(count, steps_of, [&](int number, int64_t before) {
    if (number == count) return;
    const auto place = static_cast<int>(before % work.piece_size);
    work.items[number].place = place;
    if (number > 0 && place < steps_of(number - 1)) work.pieces[before / work.piece_size].first = number;
  });
  for (int piece = thread_index(); piece < work.piece_count; piece += kScanThreads) {
    const Range items = work.items_of(piece);
    if (items.empty()) continue;
    const Item& last = work.items[items.end - 1];
    work.pieces[piece].moved = lesser(ceil_div(last.sequence.queries.length - last.query, kTile), items.size());
  }
}

template <class Tensors>
void launch_all(const Params& params, const Work& work, const Tensors& tensors, const Launch& launch) {
  const auto stream = static_cast<cudaStream_t>(launch.stream);
  count_tiles<<<1, kScanThreads, 0, stream>>>(params, work);
  list_items<<<2 * launch.machine.multiprocessors, kItemThreads, 0, stream>>>(params, work, tensors);
  if (work.counts_steps) cut_pieces<<<1, kScanThreads, 0, stream>>>(work);
  gpu::check(cudaGetLastError(), "listing the work of the wide kernels");
}

}  // namespace

void list_work(const Params& params, const Work& work, const ForwardTensors& tensors, const Launch& launch) {
  launch_all(params, work, tensors, launch);
}

void list_work(const Params& params, const Work& work, const BackwardTensors& tensors, const Launch& launch) {
  launch_all(params, work, tensors, launch);
}

}  // namespace clearhead::detail::hopper::wide
