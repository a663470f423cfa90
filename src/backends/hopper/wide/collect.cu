// The ends of a gathered backward: each key collects its shares, and the sums are rounded. See Scatter.
#include <cub/warp/warp_scan.cuh>

#include "backends/gpu/launch.hpp"
#include "backends/gpu/pairs.cuh"
#include "backends/gpu/warp.cuh"
#include "backends/hopper/wide/arguments.hpp"

namespace clearhead::detail::hopper::wide {
namespace {

using namespace gpu::basics;

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kLaneColumns = 8;
constexpr int kWarpColumns = kWarpSize * kLaneColumns;
constexpr int kLaneItems = 8;
constexpr int kWarpItems = kWarpSize * kLaneItems;

/// Lists, in order, the rows of the shares that some of the kWarpItems items from `first` on have for a key. Returns
/// how many there are.
__device__ int list_shares(int* rows, const std::uint16_t* slots, int first, Range items, int most_slots) {
  __shared__ typename cub::WarpScan<int>::TempStorage storage[kWarps];
  const int own = first + lane_index() * kLaneItems;
  const uint4 words = own < items.end ? __ldg(reinterpret_cast<const uint4*>(slots + own)) : uint4{};
  const uint32_t pairs[] = {words.x, words.y, words.z, words.w};
  const auto entry = [&](int i) {
    return items.contains(own + i) ? static_cast<int>(pairs[i / 2] >> i % 2 * 16 & 0xFFFFU) : 0;
  };
  int count = 0;
#pragma unroll
  for (int i = 0; i < kLaneItems; ++i) count += entry(i) != 0 ? 1 : 0;
  int place = 0;
  int total = 0;
  cub::WarpScan<int>(storage[threadIdx.x / kWarpSize]).ExclusiveSum(count, place, total);
#pragma unroll
  for (int i = 0; i < kLaneItems; ++i) {
    if (entry(i) != 0) rows[place++] = (own + i) * most_slots + entry(i) - 1;
  }
  return total;
}

/// A warp takes kWarpColumns of one key.
template <class T>
__global__ void __launch_bounds__(kThreads) collect_kernel(const __grid_constant__ BackwardArguments arguments) {
  constexpr int kInFlight = 8;
  __shared__ int listed[kWarps][kWarpItems];
  const Work& work = arguments.work;
  const Scatter& scatter = arguments.scatter;
  const Range piece = work.items_of(arguments.piece);
  const Range keys = work.key_tiles_of(arguments.piece);
  const int parts = ceil_div(scatter.share_columns(), kWarpColumns);
  int* rows = listed[threadIdx.x / kWarpSize];

  for (int64_t job = blockIdx.x * kWarps + threadIdx.x / kWarpSize; job < int64_t{keys.size()} * parts;
       job += gridDim.x * kWarps) {
    const int number = keys.begin + static_cast<int>(job / parts);
    const KeyTile key = work.key_tile(number);
    const Range queries =
        Visibility(arguments.params.band, sequence_of(arguments.params, key.index)).queries_of(key.tile);
    if (queries.empty()) continue;
    const Range items{greater(key.items.begin + queries.begin * work.tiling.parts, piece.begin) - piece.begin,
                      lesser(key.items.begin + queries.end * work.tiling.parts, piece.end) - piece.begin};
    if (items.empty()) continue;

    const int own = static_cast<int>(job % parts) * kWarpColumns + lane_index() * kLaneColumns;
    const bool used = own < scatter.share_columns();
    const T* shares = static_cast<const T*>(scatter.shares) + own;
    auto* sums =
        reinterpret_cast<float4*>(
            scatter.sums + (int64_t{number} * scatter.panels + scatter.atomic_panels) * kPanelColumns + own / 32 * 32) +
        lane_index() % kRowLanes;
    float4 left = used ? sums[0] : float4{};
    float4 right = used ? sums[kRowLanes] : float4{};
    const auto add = [](float& first, float& second, uint32_t word) {
      const float2 pair = unpack_pair<T>(word);
      first += pair.x;
      second += pair.y;
    };
    bool changed = false;
    for (int first = round_down(items.begin, kLaneItems); first < items.end; first += kWarpItems) {
      __syncwarp();
      const int count =
          list_shares(rows, scatter.slots + int64_t{key.tile} * scatter.slots_pitch, first, items, work.most_slots);
      __syncwarp();
      changed |= count > 0;
      for (int done = 0; done < count; done += kInFlight) {
        uint4 words[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          words[i] =
              used && done + i < count
                  ? __ldcs(reinterpret_cast<const uint4*>(shares + int64_t{rows[done + i]} * scatter.share_columns()))
                  : uint4{};
        }
#pragma unroll
        for (const uint4& share : words) {
          add(left.x, left.y, share.x);
          add(left.z, left.w, share.y);
          add(right.x, right.y, share.z);
          add(right.z, right.w, share.w);
        }
      }
    }
    if (!used || !changed) continue;
    sums[0] = left;
    sums[kRowLanes] = right;
  }
}

/// A warp takes one key. Merged sums all go to grad_k.
template <class T>
__global__ void __launch_bounds__(kThreads) round_kernel(const __grid_constant__ BackwardArguments arguments) {
  const Params& params = arguments.params;
  const Scatter& scatter = arguments.scatter;
  for (int number = blockIdx.x * kWarps + threadIdx.x / kWarpSize; number < arguments.work.key_tile_count();
       number += gridDim.x * kWarps) {
    const KeyTile key = arguments.work.key_tile(number);
    const int row = extent_of(params.keys, key.index).start + key.tile;
    const auto write = [&](const Rows& gradient, int dim, const float* sums) {
      for (int column = lane_index() * kLaneColumns; column < dim; column += kWarpColumns) {
        const auto word = [&](int lane) -> uint32_t {
          if (sums == nullptr) return 0;
          const int within = column % kPanelColumns / 16 * 16 + lane * 4 + column / 8 % 2 * 2;
          const float* first = sums + column / kPanelColumns * scatter.panel_pitch() + within;
          const float2 pair = *reinterpret_cast<const float2*>(first);
          if (scatter.copies.groups == 0) return pack_pair<T>(pair.x, pair.y);
          const float2 other = *reinterpret_cast<const float2*>(first + Copies::kPageFloats);
          return pack_pair<T>(pair.x + other.x, pair.y + other.y);
        };
        *reinterpret_cast<uint4*>(gradient.at<T>(key.index, key.head, row) + column) = {word(0), word(1), word(2),
                                                                                        word(3)};
      }
    };
    const float* sums = scatter.sums_of(number);
    write(arguments.tensors.grad_k, params.key_dim, sums);
    write(arguments.tensors.grad_v, params.value_dim,
          scatter.merged ? nullptr : sums + arguments.key_panels * scatter.panel_pitch());
  }
}

using Function = void (*)(BackwardArguments);

void run(Function bfloat16, Function float16, BackwardArguments arguments, const Launch& launch, const char* action) {
  constexpr int kBlocksPerMultiprocessor = 64;
  const auto* kernel = reinterpret_cast<const void*>(arguments.params.dtype == DType::bfloat16 ? bfloat16 : float16);
  gpu::launch_kernel(kernel, {launch.machine.multiprocessors * kBlocksPerMultiprocessor, kThreads, 0}, arguments,
                     launch, action);
}

}  // namespace

void collect_shares(const BackwardArguments& arguments, const Launch& launch) {
  run(collect_kernel<Bfloat16>, collect_kernel<Float16>, arguments, launch, "collecting the gathered keys' gradients");
}

void round_sums(const BackwardArguments& arguments, const Launch& launch) {
  run(round_kernel<Bfloat16>, round_kernel<Float16>, arguments, launch, "rounding the gathered keys' gradients");
}

}  // namespace clearhead::detail::hopper::wide
