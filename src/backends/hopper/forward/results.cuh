// How an item's output and statistics leave the forward's computing warps.
#pragma once

#include "backends/gpu/remainders.cuh"
#include "backends/hopper/forward/softmax.cuh"
#include "backends/hopper/ptx/tma.cuh"

namespace clearhead::detail::hopper {

template <class Shared>
class ForwardResults {
  using T = typename Shared::T;
  using Output = Fragment<Shared::kValueDim>;

 public:
  /// `warp` counts the computing warps.
  __device__ __forceinline__ ForwardResults(Shared& shared, const ForwardArguments& arguments, int group, int warp)
      : shared_(shared), arguments_(arguments), group_(group), warp_(warp) {}

  /// Keeps what the stores need. The four lanes that share two rows work out the statistics of one each:
  /// even lanes the upper one's.
  __device__ __forceinline__ FinishedRow<float> finish(const RunningSoftmax& softmax, const WorkItem& item) {
    const bool lower = threadIdx.x % 2 == 1;
    const int upper = item.tile * Shared::kQueries + group_ * kGroupRows + first_row();
    index_ = static_cast<int>(arguments_.params.row_index(item.index, item.head, item.sequence.queries.start + upper));
    rows_left_ = item.sequence.queries.length - upper;
    float sums[2];
    softmax.total(sums);
    FinishedRow<float> row =
        softmax.finish(lower, lower ? sums[1] : sums[0], arguments_.score_unit, arguments_.needs_maxima);
#pragma unroll
    for (int h = 0; h < 2; ++h) normaliser_[h] = sums[h] == 0 ? 0 : arguments_.keep_scale / sums[h];
    if (arguments_.params.sinks.data != nullptr) [[unlikely]] {
      row = with_sink(row, head_value(arguments_.params.sinks, item.index, item.head, 0.0F));
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        normaliser_[h] = __shfl_sync(kWholeWarp, row.normaliser, h, 4) * arguments_.keep_scale;
      }
    }
    if (softmax.sums_rounded()) [[unlikely]] {
#pragma unroll
      for (int h = 0; h < 2; ++h) normaliser_[h] *= softmax.exact_over_rounded(h, sums[h]);
    }
    return row;
  }

  __device__ __forceinline__ void store_statistics(const FinishedRow<float>& row) const {
    const int below = threadIdx.x % 2 * 8;
    if (threadIdx.x % 4 >= 2 || below >= rows_left_) return;
    const int index = index_ + below;
    arguments_.lse[index] = row.lse;
    arguments_.statistics[index] = row.statistics;
  }

  /// Each warp stages and stores its own rows, so it waits for no other.
  __device__ __forceinline__ void store_output(const Output& output, const WorkItem& item) const {
    auto& staged = shared_.out[warp_];
    uint2 remainders[2][kGroupsInRow];
#pragma unroll
    for (int first = 0; first < Shared::kValueDim; first += Shared::kStagedColumns) {
      if (elected()) await_stores_read();
      __syncwarp();
      store_scaled<T>(staged, 0, output, first, normaliser_[0], normaliser_[1]);
      publish_shared_stores();
      __syncwarp();
      if (elected()) {
        const int row = item.tile * Shared::kQueries + warp_ * kWarpRows;
        store_tile(staged, {arguments_.out, item.index, item.sequence.queries, item.head, row}, first);
        ptx::cp_async_bulk_commit_group();
      }
      if constexpr (kStagesInParts) take_remainders(remainders, output, first);
    }
    if (arguments_.remainders.pitch == 0) return;
    if constexpr (!kStagesInParts) take_remainders(remainders, output, 0);
    store_remainders(remainders);  // last, or the output's fences would wait for these stores
  }

 protected:
  static constexpr int kGroupsInRow = ceil_div(Shared::kValueDim, kRemainderGroup);

  /// Then each part shrinks to its remainders at once, wanted or not, since there are no registers for it to wait in.
  static constexpr bool kStagesInParts = Shared::kStagedColumns < Shared::kValueDim;

  /// Those of the staged columns from `first` on.
  __device__ __forceinline__ void take_remainders(uint2 (&remainders)[2][kGroupsInRow], const Output& output,
                                                  int first) const {
#pragma unroll
    for (int left = first; left < lesser(first + Shared::kStagedColumns, Shared::kValueDim); left += kRemainderGroup) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        uint2& words = remainders[h][left / kRemainderGroup];
        words = group_remainders<T>([&](int j) {
          const int i = left / 2 + 4 * j + 2 * h;
          if (i >= Output::kSize) return float2{};
          return float2{output[i] * normaliser_[h], output[i + 1] * normaliser_[h]};
        });
        if constexpr (kStagesInParts) asm volatile("" : "+r"(words.x), "+r"(words.y));  // here, and not later
      }
    }
  }

  __device__ __forceinline__ void store_remainders(const uint2 (&remainders)[2][kGroupsInRow]) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      uint2* parts = lane_remainders(arguments_.remainders, index_ + 8 * h);
      const int columns = 8 * h < rows_left_ ? arguments_.remainders.pitch : 0;
#pragma unroll
      for (int g = 0; g < kGroupsInRow; ++g) {
        if (g * kRemainderGroup < columns) parts[g * kRowLanes] = remainders[h][g];
      }
    }
  }

  Shared& shared_;
  const ForwardArguments& arguments_;
  const int group_;
  const int warp_;
  float normaliser_[2];
  int index_;      // the row_index of this lane's upper row, which the backend's limits keep inside 32 bits
  int rows_left_;  // of its sequence, from that row on
};

}  // namespace clearhead::detail::hopper
