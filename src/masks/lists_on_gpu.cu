#include "backends/gpu/check.hpp"
#include "masks/given_lists.hpp"

namespace clearhead::detail::masks {
namespace {

constexpr int kLanes = 32;
constexpr unsigned kAllLanes = 0xFFFFFFFF;
constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kLanes;
constexpr int64_t kMostBlocks = 1 << 20;

/// The blocks of keys that a warp sorts at once.
constexpr int kWindowWords = 1024;
constexpr int kWindow = 32 * kWindowWords;

__global__ void __launch_bounds__(kThreads)
    write_ranges_kernel(const __grid_constant__ GivenLists ranges, int* result) {
  const int64_t threads = int64_t{gridDim.x} * kThreads;
  for (int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x; index < ranges.count; index += threads) {
    write_range(ranges, index, result);
  }
}

/// Appends `first` plus the place of each bit in the lanes' words. Returns the list's new end.
__device__ int* append_bits(int* end, unsigned word, int first, int lane) {
  int through_own = __popc(word);
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, through_own, distance);
    if (lane >= distance) through_own += earlier;
  }
  for (int* next = end + through_own - __popc(word); word != 0; word &= word - 1) {
    *next++ = first + 32 * lane + __ffs(static_cast<int>(word)) - 1;
  }
  return end + __shfl_sync(kAllLanes, through_own, kLanes - 1);
}

/// A warp sets a bit for each block of a list, and reads the bits out in order. That sorts and drops repeats at once.
__global__ void __launch_bounds__(kThreads)
    write_blocks_kernel(const __grid_constant__ GivenLists indices, int* result) {
  __shared__ unsigned windows[kWarps][kWindowWords];
  const int lane = static_cast<int>(threadIdx.x) % kLanes;
  const int warp = static_cast<int>(threadIdx.x) / kLanes;
  unsigned* window = windows[warp];
  for (int word = lane; word < kWindowWords; word += kLanes) window[word] = 0;

  const int64_t warps = int64_t{gridDim.x} * kWarps;
  for (int64_t index = int64_t{blockIdx.x} * kWarps + warp; index < indices.count; index += warps) {
    const Integers given = indices[index];
    int* const list = result + index * indices.room_for_blocks();
    int* end = list;
    for (int first = 0; first != MaskLists::kNoBlock;) {
      int next_first = MaskLists::kNoBlock;
      int last_word = -1;
      __syncwarp();
#pragma unroll 4
      for (int entry = lane; entry < indices.entries; entry += kLanes) {
        const int block = block_of(given[entry]);
        const int place = block - first;
        if (place >= kWindow) {
          next_first = lesser(next_first, block);
        } else if (place >= 0) {
          atomicOr(&window[place / 32], 1U << place % 32);
          last_word = greater(last_word, place / 32);
        }
      }
      for (int distance = 1; distance < kLanes; distance *= 2) {
        next_first = lesser(next_first, __shfl_xor_sync(kAllLanes, next_first, distance));
        last_word = greater(last_word, __shfl_xor_sync(kAllLanes, last_word, distance));
      }
      __syncwarp();
      for (int word = 0; word <= last_word; word += kLanes) {
        end = append_bits(end, window[word + lane], first + 32 * word, lane);
        window[word + lane] = 0;
      }
      first = next_first;
    }
    for (end += lane; end < list + indices.room_for_blocks(); end += kLanes) *end = MaskLists::kNoBlock;
  }
}

unsigned blocks_for(int64_t count, int for_each_block) {
  return static_cast<unsigned>(lesser(ceil_div<int64_t>(count, for_each_block), kMostBlocks));
}

}  // namespace

void write_ranges_on_gpu(const GivenLists& ranges, int* result, const Launch& launch) {
  const auto stream = static_cast<cudaStream_t>(launch.stream);
  write_ranges_kernel<<<blocks_for(ranges.count, kThreads), kThreads, 0, stream>>>(ranges, result);
  gpu::check(cudaGetLastError(), "copying a mask's ranges");
}

void write_blocks_on_gpu(const GivenLists& indices, int* result, const Launch& launch) {
  const auto stream = static_cast<cudaStream_t>(launch.stream);
  write_blocks_kernel<<<blocks_for(indices.count, kWarps), kThreads, 0, stream>>>(indices, result);
  gpu::check(cudaGetLastError(), "sorting a mask's indices");
}

}  // namespace clearhead::detail::masks
