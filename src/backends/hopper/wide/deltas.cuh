// Each row's dot(grad_out, out) - grad_lse. The summing warps find them between items, when their registers are free.
#pragma once

#include "backends/gpu/remainders.cuh"
#include "backends/hopper/wide/shared_memory.cuh"

namespace clearhead::detail::hopper::wide {

__device__ __forceinline__ float grad_lse_of(const BackwardArguments& arguments, int64_t index) {
  const auto* grad_lse = static_cast<const float*>(arguments.tensors.grad_lse);
  return grad_lse == nullptr ? 0 : grad_lse[index];
}

/// A warp writes those of eight rows from `first` on to shared.by_row. Half a warp reads a row, in whole lines, and
/// grad_out comes from entry `entry` of row_panels, as it lands.
template <class T, class Memory>
__device__ __forceinline__ void find_deltas(Memory& shared, const BackwardArguments& arguments, const Item& item,
                                            int first, uint32_t entry) {
  constexpr int kLanes = kWarpSize / 2;
  constexpr int kRows = 4;
  constexpr int kPartColumns = 8 * kLanes;
  constexpr int kPartPanels = kPartColumns / kPanelColumns;
  constexpr int kParts = kMaxValueSize / kPartColumns;
  const BackwardTensors& tensors = arguments.tensors;
  int thread;  // read anew, or what follows from it would take registers from the sums
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(thread));
  const int lane = thread & (kLanes - 1);
  const int top = first + ((thread & kLanes) != 0 ? kRows : 0);
  const int columns = arguments.params.value_dim - 8 * lane;

  uint4 values[kRows][kParts];
  uint2 lost[kRows][kParts];
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const Row row(arguments, item, top + r);
    const T* out = tensors.out.at<T>(item.index, row.head, item.sequence.queries.start + row.query) + 8 * lane;
    const std::uint8_t* remainders = tensors.remainders.row(row.index(arguments.params, item)) + 8 * lane;
    const int own_columns = row.used ? columns : 0;
    const int kept = row.used ? tensors.remainders.pitch - 8 * lane : 0;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const int column = part * kPartColumns;
      values[r][part] = column < own_columns ? __ldcs(reinterpret_cast<const uint4*>(out + column)) : uint4{};
      lost[r][part] = column < kept ? __ldcs(reinterpret_cast<const uint2*>(remainders + column)) : uint2{};
    }
  }
  const Row own(arguments, item, top + (lane & (kRows - 1)));
  const int64_t index = own.index(arguments.params, item);
  float delta = -grad_lse_of(arguments, index);
#pragma unroll
  for (auto& row : lost) {
#pragma unroll
    for (uint2& words : row) words = in_column_order(words);
  }

  float sums[kRows] = {};
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    shared.await_row_panels(entry, part * kPartPanels, lesser((part + 1) * kPartPanels, arguments.value_panels));
    const unsigned char* panel = shared.panels[Memory::kGradOut + part * kPartPanels + lane / 8].bytes;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const auto* unit = reinterpret_cast<const uint4*>(panel + (top + r) * kPanelRowBytes) + ((lane ^ (top + r)) & 7);
      const uint4 grad_out = part * kPartColumns < columns ? *unit : uint4{};
      sums[r] = add_exact_dot<T>(sums[r], grad_out, values[r][part], lost[r][part]);
      asm volatile("" : "+f"(sums[r]));  // before the wait for the next part
    }
  }
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    float sum = sums[r];
#pragma unroll
    for (int distance = kLanes / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(kWholeWarp, sum, distance);
    if (lane == r) delta += sum;
  }
  if (lane >= kRows) return;
  shared.by_row[top + lane] = delta;
  if (arguments.delta != nullptr && own.used) arguments.delta[index] = delta;
}

/// The same for an item without keys, whose rows are not loaded. Only the side results need these.
template <class T>
__device__ __forceinline__ void find_deltas_without_keys(const BackwardArguments& arguments, const Item& item,
                                                         int first) {
  if (arguments.delta == nullptr) return;
  const BackwardTensors& tensors = arguments.tensors;
  const Row row(arguments, item, first + lane_index() / kRowLanes);
  const int query = item.sequence.queries.start + row.query;
  const int64_t index = row.index(arguments.params, item);
  const float share = exact_dot_share(
      tensors.grad_out.at<T>(item.index, row.head, query), tensors.out.at<T>(item.index, row.head, query),
      lane_remainders(tensors.remainders, index), arguments.params.value_dim, [](int, uint4, uint4) {});
  const float delta = sum_over_row(share) - grad_lse_of(arguments, index);
  if (row.used && lane_index() % kRowLanes == 0) arguments.delta[index] = delta;
}

}  // namespace clearhead::detail::hopper::wide
