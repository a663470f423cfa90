// How a warpgroup's rows leave each segment: into the item's total, and after the last one into the results.
#pragma once

#include "backends/gpu/invariant_softmax.cuh"
#include "backends/hopper/forward/results.cuh"
#include "backends/hopper/invariant/arguments.hpp"

namespace clearhead::detail::hopper {

namespace invariant = gpu::invariant;

/// Neither registers nor shared memory have room for the total, so each thread keeps its own part in the L2 cache.
template <class Shared>
class Segments : ForwardResults<Shared> {
  using Output = Fragment<Shared::kValueDim>;
  using Stored = invariant::StoredRow<Shared::kValueDim, kInvariantComputeThreads>;

 public:
  __device__ __forceinline__ Segments(Shared& shared, const InvariantArguments& arguments, int group, int warp)
      : ForwardResults<Shared>(shared, arguments, group, warp), totals_(arguments.totals) {}

  /// Frees the softmax for the next segment, whose first scores come before this one's last output.
  __device__ __forceinline__ void close_softmax(const invariant::Softmax& softmax) {
#pragma unroll
    for (int h = 0; h < 2; ++h) sums_[h] = softmax.close(h, this->arguments_.score_unit);
  }

  __device__ __forceinline__ void close_output(Output& output, const Fragment<8>& rounded_sums, const WorkItem& item,
                                               bool ends_item) {
    invariant::RowSums sums[] = {sums_[0], sums_[1]};
#pragma unroll
    for (int h = 0; h < 2; ++h) sums[h].rounded_sum = rounded_sums[2 * h];
    if (has_total_) {
      stored(0).fold_into(output.values, 0, sums[0]);
      stored(1).fold_into(output.values, 1, sums[1]);
    }
    has_total_ = !ends_item;
    if (ends_item) return finish(output, sums, item);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      stored(h).store_values(output.values, h);
      stored(h).store_sums(sums[h]);
    }
  }

 private:
  __device__ __forceinline__ Stored stored(int h) const {
    uint32_t block;  // read anew, or ptxas would keep the address in registers
    asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(block));
    const uint32_t first = block * total_fours(Shared::kValueDim) * kInvariantComputeThreads;
    return {reinterpret_cast<float4*>(totals_) + (first + threadIdx.x % kInvariantComputeThreads) +
            h * (Stored::kBlocks + 1) * kInvariantComputeThreads};
  }

  /// The four lanes that share two rows finish one each: even lanes the upper one.
  __device__ __forceinline__ void finish(const Output& output, const invariant::RowSums (&sums)[2],
                                         const WorkItem& item) {
    const ForwardArguments& arguments = this->arguments_;
    const int upper = item.tile * Shared::kQueries + this->group_ * kGroupRows + first_row();
    this->index_ =
        static_cast<int>(arguments.params.row_index(item.index, item.head, item.sequence.queries.start + upper));
    this->rows_left_ = item.sequence.queries.length - upper;
    const bool lower = threadIdx.x % 2 == 1;
    const invariant::RowSums own{lower ? sums[1].reference : sums[0].reference, lower ? sums[1].sum : sums[0].sum,
                                 lower ? sums[1].rounded_sum : sums[0].rounded_sum, lower ? sums[1].max : sums[0].max};
    const float sink = head_value(arguments.params.sinks, item.index, item.head, -kInfinity<float>);
    const FinishedRow<float> row = own.finish(sink, arguments.needs_maxima);
#pragma unroll
    for (int h = 0; h < 2; ++h) this->normaliser_[h] = __shfl_sync(kWholeWarp, row.normaliser, h, kRowLanes);
    this->store_output(output, item);
    this->store_statistics(row);  // last, or the output's fence would wait for these stores
  }

  float* const totals_;
  invariant::RowSums sums_[2];
  bool has_total_ = false;  // the item has earlier segments
};

}  // namespace clearhead::detail::hopper
