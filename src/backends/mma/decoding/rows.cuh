// Where a RowBlock's rows lie in q and in the results.
#pragma once

#include "backends/gpu/invariant_softmax.cuh"
#include "backends/mma/decoding/arguments.hpp"
#include "backends/mma/scores.cuh"

namespace clearhead::detail::gpu::decoding {

using namespace mma;

/// Rows past the block's end repeat its last.
__device__ __forceinline__ ScoreRow row_at(const Arguments& arguments, const RowBlock& block, int row) {
  const Divisor& group = arguments.group;
  const int number = block.first + lesser(row, block.count - 1);
  return {block.key_head * group.value() + group.rest(number), group.quotient(number)};
}

/// Finishes a row, and stores its LSE and statistics if `stores`.
class ResultRow {
 public:
  __device__ __forceinline__ ResultRow(const Arguments& arguments, const RowBlock& block, ScoreRow row,
                                       const invariant::RowSums& sums, bool stores)
      : columns_(arguments.params.value_dim) {
    const Params& params = arguments.params;
    const float sink = head_value(params.sinks, block.sequence, row.head, -kInfinity<float>);
    const FinishedRow<float> finished = sums.finish(sink, true);
    normaliser_ = finished.normaliser;
    out_ = arguments.tensors.out.at<std::uint16_t>(block.sequence, row.head, block.query_start + row.query);
    if (!stores) return;
    const int64_t index = params.row_index(block.sequence, row.head, block.query_start + row.query);
    static_cast<float*>(arguments.tensors.lse)[index] = finished.lse;
    static_cast<RowStatistics<float>*>(arguments.tensors.statistics)[index] = finished.statistics;
  }

  template <class T>
  __device__ __forceinline__ void store_pair(int column, float first, float second) const {
    if (column >= columns_) return;
    *reinterpret_cast<uint32_t*>(out_ + column) =
        pack_pair<T>(invariant::times_flushed(first, normaliser_), invariant::times_flushed(second, normaliser_));
  }

 private:
  int columns_;
  float normaliser_;
  std::uint16_t* out_;
};

}  // namespace clearhead::detail::gpu::decoding
