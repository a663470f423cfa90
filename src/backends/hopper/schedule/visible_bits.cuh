// How a mask's bits for a cut tile reach the computing warps. They are a word for each thread and square of 64 × 64
// scores, in the order of a Fragment. Shared memory is full, so the planning warp puts them in a ring in global memory.
#pragma once

#include "backends/hopper/arguments.hpp"
#include "backends/hopper/ptx/tile.cuh"
#include "core/score.hpp"

namespace clearhead::detail::hopper {

/// This block's words for a step, by warpgroup and then by square.
template <int kSquares>
__device__ __forceinline__ uint32_t* bits_of_step(const MaskPlan& mask, uint32_t step, uint32_t word = 0) {
  return mask.bits +
         ((blockIdx.x * MaskPlan::kSteps + step % MaskPlan::kSteps) * kSquares * MaskPlan::kSquareWords + word);
}

/// A computing thread's words.
template <int kColumns>
struct VisibleBits {
  static constexpr int kSquares = kColumns / kGroupRows;

  uint32_t words[kSquares];

  /// Best right after the step's first product has started.
  template <int kGroups>
  __device__ __forceinline__ void read(const MaskPlan& mask, uint32_t step, uint32_t flags) {
    constexpr uint32_t kWords = MaskPlan::kSquareWords;
    uint32_t thread;  // read anew, or the address would take two registers for good
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    thread -= kWords;  // the first warpgroup does not compute
    const uint32_t* own =
        bits_of_step<kGroups * kSquares>(mask, step, thread + thread / kWords * (kSquares - 1) * kWords);
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; mov.u32 %0, 0; @p ld.global.u32 %0, [%1]; }"
                   : "=r"(words[square])
                   : "l"(own + square * kWords), "r"(flags & Step::kMasked));
    }
  }

  __device__ __forceinline__ void hide(Fragment<kColumns>& scores) const {
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      const int bit = i / 4 % 4 * 8 + i / 16 % 2 * 4 + i % 4;
      scores[i] = (words[i / 32] & 1U << bit) != 0 ? scores[i] : -kInfinity<float>;
    }
  }
};

/// Lane i gives row i of a square of bits, and gets column i.
__device__ __forceinline__ uint32_t transposed(uint32_t word) {
  const int lane = lane_index();
  word = __byte_perm(word, __shfl_xor_sync(kWholeWarp, word, 16), lane & 16 ? 0x3276 : 0x5410);
  word = __byte_perm(word, __shfl_xor_sync(kWholeWarp, word, 8), lane & 8 ? 0x3715 : 0x6240);
#pragma unroll
  for (int distance = 4; distance > 0; distance /= 2) {
    const uint32_t low = distance == 4 ? 0x0F0F0F0FU : distance == 2 ? 0x33333333U : 0x55555555U;
    const uint32_t kept = lane & distance ? ~low : low;
    const uint32_t other = __shfl_xor_sync(kWholeWarp, word, distance);
    word = (word & kept) | (__funnelshift_l(other, other, lane & distance ? -distance : distance) & ~kept);
  }
  return word;
}

/// A whole warp writes one square. bits_of(member) gives a row of it, or a column unless `by_rows`.
template <class BitsOf>
__device__ __forceinline__ void write_square(uint32_t* square, bool by_rows, BitsOf bits_of) {
  // A lane serves the four threads that share rows `upper` and `upper + 8`.
  const int lane = lane_index();
  const int upper = lane / 8 * 16 + lane % 8;
  uint64_t lines[2] = {};
#pragma unroll 1
  for (int turn = 0; turn < 2; ++turn) {
    lines[0] = lines[1];
    lines[1] = bits_of(by_rows ? upper + 8 * turn : lane + 32 * turn);
  }
  uint32_t parts[4];  // the upper and the lower row of the left half, and then of the right
#pragma unroll
  for (int part = 0; part < 4; ++part) parts[part] = static_cast<uint32_t>(lines[part % 2] >> part / 2 * 32);
  if (!by_rows) {
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const uint64_t column = lines[part / 2];
      parts[part] = transposed(__byte_perm(column, column >> 32U, part % 2 == 0 ? 0x6420 : 0x7531));
    }
  }

  const auto exchange = [&](int first, int second, int distance, uint32_t low) {
    const uint32_t a = parts[first];
    parts[first] = (a & low) | (parts[second] << distance & ~low);
    parts[second] = (a >> distance & low) | (parts[second] & ~low);
  };
  exchange(0, 1, 2, 0x33333333U);
  exchange(2, 3, 2, 0x33333333U);
  exchange(0, 2, 4, 0x0F0F0F0FU);
  exchange(1, 3, 4, 0x0F0F0F0FU);
  reinterpret_cast<uint4*>(square)[lane] = {parts[0], parts[1], parts[2], parts[3]};
}

/// A tile of one sequence and head. With over_keys, a fragment's rows are keys.
struct CutTile {
  const Params& params;
  const gpu::PackedBooleans& booleans;
  int index;
  const Sequence& sequence;
  int head;
  TileShape shape;
  bool over_keys;
  int own_tile;  // of the side that an item keeps
  int streamed_tile;

  __device__ __forceinline__ int squares() const { return shape.queries * shape.keys / (kGroupRows * kGroupRows); }

  /// A whole warp calls this. `words` are the whole tile's.
  __device__ __forceinline__ void write(uint32_t* words, int square) const {
    const int columns = over_keys ? shape.queries : shape.keys;
    const int top = own_tile * (over_keys ? shape.keys : shape.queries) + square / (columns / kGroupRows) * kGroupRows;
    const int left = streamed_tile * columns + square % (columns / kGroupRows) * kGroupRows;
    const bool by_key = params.mask_lists.ranges != nullptr;
    const bool by_rows = by_key == over_keys;
    const int last = (by_key ? sequence.keys : sequence.queries).length - 1;
    write_square(words + square * MaskPlan::kSquareWords, by_rows, [&](int member) {
      member = lesser(member + (by_rows ? top : left), last);
      const int first = by_rows ? left : top;
      if (!params.mask_lists.given()) return booleans.at(index, head, first)[int64_t{member} * booleans.query_stride];
      const MaskView view(params.mask_lists, index, sequence, head);
      return by_key ? view.queries_of(member, first) : view.keys_of(member, first);
    });
  }
};

}  // namespace clearhead::detail::hopper
