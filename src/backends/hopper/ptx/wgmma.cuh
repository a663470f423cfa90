// Warpgroup matrix products on tiles and fragments. Each runs in the background as one group, in order of issue.
#pragma once

#include "backends/hopper/ptx/wgmma_instruction.cuh"

namespace clearhead::detail::hopper {

/// A tile as an operand.
template <class Tile, Major kMajorMode>
struct Operand {
  static constexpr Major kMajor = kMajorMode;
  static constexpr int kDepth = kMajor == Major::K ? Tile::kColumns : Tile::kRows;

  uint32_t start;  // in units of 16 bytes

  /// For terms 16 * step to 16 * step + 15 of the sum.
  __device__ __forceinline__ uint64_t descriptor(int step) const {
    constexpr uint32_t kSwizzle128 = 1U << 30U;
    constexpr uint32_t kEightRows = 8 * Tile::kRowBytes / 16;
    constexpr uint32_t kNextPanel = kMajor == Major::K ? 1 : Tile::kPanelBytes / 16;
    const int bytes = kMajor == Major::K ? step / 4 * Tile::kPanelBytes + step % 4 * 32 : step * 16 * Tile::kRowBytes;
    return uint64_t{kSwizzle128 | kEightRows} << 32U | (start + (bytes / 16 + (kNextPanel << 16U)));
  }

  /// Likewise, but the panels start this many bytes apart.
  __device__ __forceinline__ uint64_t descriptor_spread(int step, uint32_t panel_stride) const {
    static_assert(kMajor == Major::MN);
    return (descriptor(0) & ~uint64_t{~0U}) | (start + (panel_stride / 16 << 16U) + step * Tile::kRowBytes);
  }

  /// Likewise, but the next panel's 16 rows start at `next`, which lies after this tile.
  __device__ __forceinline__ uint64_t descriptor_followed_by(int step, uint32_t next) const {
    static_assert(kMajor == Major::MN);
    constexpr uint32_t kStepUnits = Tile::kRowBytes;  // 16 rows
    return (descriptor(0) & ~uint64_t{~0U}) |
           (start + ((next - start) << 16U) + step * (kStepUnits - (kStepUnits << 16U)));
  }
};

__device__ __forceinline__ uint32_t descriptor_start(const void* shared) {
  return (static_cast<uint32_t>(__cvta_generic_to_shared(shared)) & 0x3FFFFU) / 16;
}

/// The tile's rows from `row` on, summed along the columns.
template <class Tile>
__device__ __forceinline__ Operand<Tile, Major::K> rows_of(const Tile& tile, int row = 0) {
  return {descriptor_start(tile.bytes + row * Tile::kRowBytes)};
}

/// The tile's columns from panel `panel` on, summed down the rows.
template <class Tile>
__device__ __forceinline__ Operand<Tile, Major::MN> columns_of(const Tile& tile, int panel = 0) {
  return {descriptor_start(tile.bytes + panel * Tile::kPanelBytes)};
}

/// Orders earlier accesses to registers before the products that follow.
__device__ __forceinline__ void open_group() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void close_group() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Stops the compiler from moving work on these registers across this point.
template <int kColumns>
__device__ __forceinline__ void pin(Fragment<kColumns>& fragment) {
#pragma unroll
  for (int i = 0; i < fragment.kSize; ++i) asm volatile("" : "+f"(fragment[i])::"memory");
}

/// Only the words from kBegin to kEnd, if those are given.
template <int kBegin = 0, int kEnd = 0, int kColumns>
__device__ __forceinline__ void pin(PackedFragment<kColumns>& packed) {
#pragma unroll
  for (int w = kBegin; w < (kEnd == 0 ? packed.kSize : kEnd); ++w) asm volatile("" : "+r"(packed.words[w])::"memory");
}

/// Loads the first columns of a warpgroup's rows, from `row` on, for its products.
template <class Tile, int kColumns>
__device__ __forceinline__ void hold(PackedFragment<kColumns>& held, Tile& tile, int row) {
  load_packed(held, tile, row + warp_first_row());
  pin(held);
}

/// ptxas would drop a plain copy, and then see the source being written while a product still reads it.
template <int kColumns>
__device__ __forceinline__ void copy_packed(PackedFragment<kColumns>& target, const PackedFragment<kColumns>& source) {
#pragma unroll
  for (int w = 0; w < target.kSize; ++w) {
    asm volatile("mad.lo.u32 %0, %1, %2, 0;" : "=r"(target.words[w]) : "r"(source.words[w]), "r"(gridDim.y));
  }
}

/// ptxas 12.8 serialises products whose sums start undefined.
template <int kColumns>
__device__ __forceinline__ void define_for_old_ptxas(Fragment<kColumns>& sum, bool add) {
  if constexpr (__CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 9) {
    if (add) return;
    sum = {};
    pin(sum);
  }
}

/// The descriptors of one more step of a product, in bfloat16. The left operand is transposed.
struct ExtraStep {
  uint64_t left;
  uint64_t right;
};

/// Starts sum = left · right, to which `addend` adds the sum so far if it is true, or an ExtraStep. `held` has the
/// first columns of `left` in registers, which spares shared memory's bandwidth.
template <class T, int kColumns, int kHeld, class LeftTile, Major kLeft, class Right, class Addend = bool>
__device__ __forceinline__ void multiply(Fragment<kColumns>& sum, PackedFragment<kHeld>& held,
                                         Operand<LeftTile, kLeft> left, Right right, Addend addend = false) {
  static_assert(left.kDepth == Right::kDepth, "the operands' inner sizes differ");
  using Mma = Instruction<kColumns>;
  bool add = false;
  if constexpr (std::is_same_v<Addend, bool>) add = addend;
  define_for_old_ptxas(sum, add);
  open_group();
#pragma unroll
  for (int step = 0; step < Right::kDepth / 16; ++step) {
    if (step < kHeld / 16) {
      Mma::template issue<T, Right::kMajor>(sum, held.words + 4 * step, right.descriptor(step), add || step > 0);
    } else {
      Mma::template issue<T, kLeft, Right::kMajor>(sum, left.descriptor(step), right.descriptor(step), add || step > 0);
    }
  }
  if constexpr (std::is_same_v<Addend, ExtraStep>) {
    Mma::template issue<__nv_bfloat16, Major::MN, Major::K>(sum, addend.left, addend.right, true);
  }
  close_group();
}

template <class T, int kColumns, class LeftTile, Major kLeft, class Right>
__device__ __forceinline__ void multiply(Fragment<kColumns>& sum, Operand<LeftTile, kLeft> left, Right right,
                                         bool add = false) {
  PackedFragment<0> none;
  multiply<T>(sum, none, left, right, add);
}

/// Adds only the terms from kBegin to kEnd of the sum, if those are given.
template <class T, int kBegin = 0, int kEnd = 0, int kColumns, int kDepth, class RightTile, Major kRight>
__device__ __forceinline__ void multiply(Fragment<kColumns>& sum, PackedFragment<kDepth>& left,
                                         Operand<RightTile, kRight> right, bool add = false) {
  static_assert(kDepth == right.kDepth, "the operands' inner sizes differ");
  define_for_old_ptxas(sum, add);
  open_group();
#pragma unroll
  for (int step = kBegin / 16; step < (kEnd == 0 ? kDepth : kEnd) / 16; ++step) {
    Instruction<kColumns>::template issue<T, kRight>(sum, left.words + 4 * step, right.descriptor(step),
                                                     add || step > kBegin / 16);
  }
  close_group();
}

/// Waits until at most kPending products are still running. `results` are those of the products that this ends.
template <int kPending, class... Results>
__device__ __forceinline__ void await_products(Results&... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (pin(results), ...);
}

}  // namespace clearhead::detail::hopper
