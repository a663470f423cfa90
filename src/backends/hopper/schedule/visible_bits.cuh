// How a mask's bits for a cut tile reach the computing warps. Shared memory is full, so the planning warp writes them
// to a ring in global memory, a word for each thread and square of 64 × 64 scores, in the order of a Fragment.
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

/// A computing thread's words. Reading them at every step spares a wait for the step's flags.
template <int kColumns>
struct VisibleBits {
  static constexpr int kSquares = kColumns / kGroupRows;

  uint32_t words[kSquares];

  template <int kGroups>
  __device__ __forceinline__ void read(const MaskPlan& mask, uint32_t step) {
    constexpr uint32_t kWords = MaskPlan::kSquareWords;
    uint32_t thread;  // read anew, or the address would take two registers for good
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    thread -= kWords;  // the first warpgroup does not compute
    const uint32_t* own =
        bits_of_step<kGroups * kSquares>(mask, step, thread + thread / kWords * (kSquares - 1) * kWords);
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      asm volatile("ld.global.u32 %0, [%1];" : "=r"(words[square]) : "l"(own + square * kWords));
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

/// A whole warp writes one square. bits_of(lines, first, distance) gives two rows of it, or columns unless `by_rows`.
template <class BitsOf>
__device__ __forceinline__ void write_square(uint32_t* square, bool by_rows, BitsOf bits_of) {
  // A lane serves the four threads that share rows `upper` and `upper + 8`.
  const int lane = lane_index();
  const int upper = lane / 8 * 16 + lane % 8;
  uint64_t lines[2];
  bits_of(lines, by_rows ? upper : lane, by_rows ? 8 : 32);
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

/// A tile's first query and key.
struct Corner {
  int query;
  int key;
};

/// The pattern that holds a tile, if any. No tile lies in two.
__device__ __forceinline__ int pattern_at(const MaskLists& lists, const WorkItem& item, int head, Corner corner) {
  int pattern = MaskLists::kWhole;
  if (lists.cuts == nullptr) return pattern;
  MaskView(lists, item.index, item.sequence, head)
      .for_each_block(corner.query, {corner.key, corner.key + 1}, [&](Range /*keys*/, int cut) { pattern = cut; });
  return pattern;
}

/// A whole warp writes the bits of the step's tile at this corner. With kTransposed, a fragment's rows are keys.
template <bool kTransposed, int kQueries, int kKeys>
__device__ __forceinline__ void write_visible_bits(uint32_t* words, const CommonArguments& arguments,
                                                   const WorkItem& item, int head, Corner corner, int pattern) {
  const int first_query = corner.query;
  const int first_key = corner.key;
  constexpr int kAcross = (kTransposed ? kQueries : kKeys) / kGroupRows;
  const auto for_each_square = [&](bool by_key, auto bits_at) {
#pragma unroll 1
    for (int square = 0; square < kQueries * kKeys / (kGroupRows * kGroupRows); ++square) {
      const int query = first_query + kGroupRows * (kTransposed ? square % kAcross : square / kAcross);
      const int key = first_key + kGroupRows * (kTransposed ? square / kAcross : square % kAcross);
      const int last = (by_key ? item.sequence.keys : item.sequence.queries).length - 1;
      write_square(words + square * MaskPlan::kSquareWords, by_key == kTransposed,
                   [&](uint64_t(&lines)[2], int member, int distance) {
                     member += by_key ? key : query;
                     bits_at(lines, lesser(member, last), lesser(member + distance, last), by_key ? query : key);
                   });
    }
  };

  const MaskLists& lists = arguments.params.mask_lists;
  const auto view_of_item = [&] { return MaskView(lists, item.index, item.sequence, head); };
  if (lists.ranges != nullptr) {
    const MaskView view = view_of_item();
    for_each_square(true, [&](uint64_t(&lines)[2], int key, int other_key, int query) {
      lines[0] = lines[1] = 0;
#pragma unroll 1
      for (int entry = 0; entry < lists.entries; ++entry) {
        const Range ranges[2] = {view.range_of(key, entry), view.range_of(other_key, entry)};
        lines[0] |= bits_between(ranges[0].begin, ranges[0].end, query);
        lines[1] |= bits_between(ranges[1].begin, ranges[1].end, query);
      }
    });
    return;
  }

  // Booleans and patterns are rows of bits.
  if (!lists.given() || agreed(view_of_item().is_pattern(pattern))) {
    const gpu::PackedBooleans& booleans = arguments.mask.tiles.booleans;
    const uint64_t* start =
        lists.given() ? view_of_item().pattern_row(pattern, first_query) + first_key / 64 % 2
                      : booleans.at(item.index, head, first_key) + int64_t{first_query} * booleans.query_stride;
    for_each_square(false, [&](uint64_t(&lines)[2], int query, int other_query, int key) {
      const uint64_t* column = start + (key - first_key) / 64 * (lists.given() ? 1 : booleans.key_stride);
      const int stride = lists.given() ? 2 : booleans.query_stride;
      lines[0] = column[(query - first_query) * stride];
      lines[1] = column[(other_query - first_query) * stride];
    });
    return;
  }
  for_each_square(false, [&](uint64_t(&lines)[2], int query, int other_query, int key) {
#pragma unroll 1
    for (int turn = 0; turn < 2; ++turn) {
      lines[0] = lines[1];
      lines[1] = view_of_item().keys_of(turn == 0 ? query : other_query, key);
    }
  });
}

}  // namespace clearhead::detail::hopper
