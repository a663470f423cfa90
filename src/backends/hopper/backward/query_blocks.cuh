// Writes QueryBlocks, for the kernel before the backward and, in small problems, for the backward itself.
#pragma once

#include "backends/gpu/remainders.cuh"
#include "backends/hopper/backward/terms.cuh"
#include "backends/hopper/scores.cuh"

namespace clearhead::detail::hopper {

/// A whole block of threads calls this. Several may, since all write the same.
__device__ __forceinline__ void write_zero_blocks(const QueryBlocks& blocks) {
  constexpr int kWords = QueryBlocks::kPerTile * sizeof(QueryTerms) / sizeof(uint32_t);
  static_assert(kWords <= 256 && sizeof(QueryBlock) <= sizeof(QueryTerms), "each thread stores one word");
  const uint32_t bytes = QueryBlocks::kPerTile * (blocks.holds_terms ? sizeof(QueryTerms) : sizeof(QueryBlock));
  if (threadIdx.x < bytes / sizeof(uint32_t)) blocks.zeros<uint32_t>()[threadIdx.x] = 0;
}

/// Which queries a QueryBlock is for.
struct BlockPlace {
  int sequence;
  int start;  // in the tensors
  int rows;
  int position;  // in the whole sequence
};

/// Reads a piece of each of four rows, or zeros after the first `count`, and moves `from` on by a panel.
template <class Piece, class Element>
__device__ __forceinline__ void read_rows(Piece (&pieces)[4], const Element*& from, int64_t stride, int count) {
  const Element* row = from;
#pragma unroll
  for (int i = 0; i < 4; ++i, row += stride) {
    asm volatile("" : "+l"(row));  // or all twelve addresses would be kept in registers
    // As streams, these push out each other, and not results that would first have to be written back.
    pieces[i] = i < count ? __ldcs(reinterpret_cast<const Piece*>(row)) : Piece{};
  }
  from += kPanelColumns;
}

/// dot(grad_out, out) for a block's rows, of which the first has this row_index. Eight lanes share each row; lanes 8i
/// to 8i + 3 return rows 4i to 4i + 3.
template <class T>
__device__ __forceinline__ float row_products(const QuerySources& sources, int dim, const BlockPlace& place, int head,
                                              int64_t row_index) {
  const int lane = lane_index();
  const int top = lane / 8 * 4;
  const int pitch = sources.remainders.pitch;
  const T* out = sources.out.at<T>(place.sequence, head, place.start + top) + lane % 8 * 8;
  const T* grad = sources.grad_out.at<T>(place.sequence, head, place.start + top) + lane % 8 * 8;
  const std::uint8_t* remainders = sources.remainders.row(row_index + top) + lane % 8 * 8;
  float sums[4] = {};
#pragma unroll 1
  for (int first = 0; first < dim; first += kPanelColumns) {
    const int column = first + lane % 8 * 8;
    const int count = column < dim ? place.rows - top : 0;
    uint4 values[4];
    uint4 gradients[4];
    uint2 lost[4];
    read_rows(lost, remainders, pitch, column < pitch ? place.rows - top : 0);
    read_rows(values, out, sources.out.row_stride, count);
    read_rows(gradients, grad, sources.grad_out.row_stride, count);
    // Always true. Without a branch here, ptxas would issue the loads a few at a time, between their uses.
    if (__any_sync(kWholeWarp, count > 0)) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[i] = add_exact_dot<T>(sums[i], gradients[i], values[i], in_column_order(lost[i]));
      }
    }
  }
  float own = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    sums[i] = sum_over_row<8>(sums[i]);
    if (lane % 8 == i) own = sums[i];
  }
  return own;
}

/// A whole warp calls this.
template <class T>
__device__ __forceinline__ void write_query_block(const QueryBlocks& blocks, bool as_terms, int number,
                                                  const Params& params, const QuerySources& sources,
                                                  const BlockPlace& place, int head) {
  const int row = lane_index() / 8 * 4 + lane_index() % 4;
  const bool owns_row = lane_index() % 8 < 4;
  const bool used = owns_row && row < place.rows;
  const int64_t at = params.row_index(place.sequence, head, place.start + row);
  RowStatistics<float> statistics{};
  float grad_lse = 0;
  if (used) statistics = sources.statistics[at];
  if (used && sources.grad_lse != nullptr) grad_lse = sources.grad_lse[at];
  const float delta = row_products<T>(sources, params.value_dim, place, head, at - row) - grad_lse;
  if (used && sources.plain_delta != nullptr) sources.plain_delta[at] = delta;

  const bool empty = statistics.max == -kInfinity<float>;
  const bool huge = !empty && fabsf(statistics.max * kLog2E) > kHugeExponent;
  const uint32_t huge_rows = __reduce_or_sync(kWholeWarp, huge ? 1U << row : 0);
  if (as_terms) {
    float shift = huge ? 0 : -(statistics.max + statistics.log_sum) * sources.units_in_one;
    constexpr float kLeastShift = -1e38F;  // finite, since the other product multiplies it by zero
    if (empty || shift < kLeastShift) shift = kLeastShift;
    const uint32_t flags = (huge ? QueryTerms::kHuge : 0) | (huge_rows != 0 ? QueryTerms::kAnyHuge : 0);
    if (owns_row) blocks.at<QueryTerms>(number, head)->rows[row] = split_into_terms({shift, empty ? 0 : -delta}, flags);
    return;
  }
  QueryBlock& block = *blocks.at<QueryBlock>(number, head);
  if (lane_index() == 0) {
    block.huge_rows = huge_rows;
    block.alibi_slope = alibi_slope(params, place.sequence, head, sources.score_unit);
  }
  if (!owns_row) return;
  block.offset[row] = empty ? kInfinity<float> : ((huge ? 0 : statistics.max) + statistics.log_sum) * kLog2E;
  block.delta[row] = empty ? 0 : delta * sources.kept_share;
  block.dropout_words[row] = params.dropout.seed == nullptr
                                 ? 0
                                 : DropoutStream(params.dropout, place.sequence, head).query_word(place.position + row);
}

/// With no work table, a block of the backward has one item and prepares it itself. All its warps call this.
template <class T, bool kAsTerms>
__device__ __forceinline__ void prepare_own_item(const BackwardArguments& arguments) {
  const Params& params = arguments.params;
  const QueryBlocks& blocks = arguments.query_blocks;
  const auto heads = static_cast<uint32_t>(arguments.work.heads);
  const gpu::WorkPlace place{static_cast<int>(blockIdx.x / heads), static_cast<int>(blockIdx.x % heads), 0};
  const uint32_t per_head = blocks.numbers.per_sequence;

  cudaGridDependencySynchronize();
  if (threadIdx.x == 0) {
    const auto number = static_cast<int>(blockIdx.x);
    arguments.counters[number] = {.items = number + 1, .next_item = number};
    arguments.places[number] = place;
  }
  write_zero_blocks(blocks);
#pragma unroll 1
  for (uint32_t count = threadIdx.x / 32; count < per_head * arguments.heads_per_item; count += blockDim.x / 32) {
    const int head = place.head * arguments.heads_per_item + count / per_head;
    const int first = count % per_head * kBlockColumns;
    write_query_block<T>(blocks, kAsTerms, place.sequence * per_head + count % per_head, params, arguments.sources,
                         {place.sequence, first, lesser(params.queries.rows - first, kBlockColumns), first}, head);
  }
  ptx::fence_proxy_async(ptx::space_global);  // bulk copies read the blocks
  __syncthreads();
}

}  // namespace clearhead::detail::hopper
