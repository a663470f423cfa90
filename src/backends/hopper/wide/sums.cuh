// A summing warpgroup's half of the output or of dQ.
#pragma once

#include "backends/hopper/wide/store.cuh"

namespace clearhead::detail::hopper::wide {

/// In two quarters, since ptxas takes no wider product in a kernel that starts with 128 registers. Columns past the
/// head size sum whatever shared memory holds, and are never stored.
template <class T>
class HalfSums {
 public:
  static constexpr int kQuarterColumns = kHalfPanels / 2 * kPanelColumns;
  using Quarter = Fragment<kQuarterColumns>;

  __device__ __forceinline__ HalfSums(int half_index, int dim)
      : first_(half_index * kHalfPanels), columns_(dim - first_ * kPanelColumns) {}

  __device__ __forceinline__ void shrink(const float (&factors)[2]) {
#pragma unroll
    for (Quarter& sums : quarters_) {
#pragma unroll
      for (int i = 0; i < Quarter::kSize; ++i) sums[i] *= factors[half(i)];
    }
  }

  /// Adds weights · its half of the stream's entry, and releases that.
  template <class Weights, class Memory>
  __device__ __forceinline__ void add(Weights&& weights, Memory& shared, uint32_t entry) {
    const auto start = [&](int quarter) {
      const int panel = Memory::tile_of(entry) + first_ + quarter * kHalfPanels / 2;
      multiply<T>(quarters_[quarter], weights, shared.template columns<SharedTile<kTile, kQuarterColumns>>(panel),
                  true);
    };
    if (columns_ > 0) {
      start(0);
      start(1);
      await_products<0>(quarters_[0], quarters_[1]);
    }
    shared.halves[first_ / kHalfPanels].release(entry);
  }

  /// Calls visit(quarter, its first column).
  template <class Visit>
  __device__ __forceinline__ void for_each_quarter(Visit visit) const {
#pragma unroll
    for (int quarter = 0; quarter < 2; ++quarter) {
      if (quarter * kQuarterColumns < columns_)
        visit(quarters_[quarter], first_ * kPanelColumns + quarter * kQuarterColumns);
    }
  }

 private:
  const int first_;  // panel
  const int columns_;
  Quarter quarters_[2] = {};
};

}  // namespace clearhead::detail::hopper::wide
