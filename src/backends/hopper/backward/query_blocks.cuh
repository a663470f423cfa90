// Writes QueryBlocks, for the kernel before the backward and, in small problems, for the backward itself.
#pragma once

#include "backends/hopper/backward/row_products.cuh"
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

/// A whole warp calls this. Each lane finishes one row of one of two heads, unless that head is not `present`.
__device__ __forceinline__ void write_rows(const QueryBlocks& blocks, bool as_terms, int number, const Params& params,
                                           const QuerySources& sources, const BlockPlace& place, int head, int row,
                                           bool present, float product) {
  const bool used = present && row < place.rows;
  const auto at = static_cast<uint32_t>(params.row_index(place.sequence, head, place.start + row));
  RowStatistics<float> statistics{};
  float delta = product;
  if (used) statistics = sources.statistics[at];
  if (used && sources.grad_lse != nullptr) delta -= sources.grad_lse[at];
  if (used && sources.plain_delta != nullptr) sources.plain_delta[at] = delta;

  const bool empty = statistics.max == -kInfinity<float>;
  const bool huge = !empty && fabsf(statistics.max * kLog2E) > kHugeExponent;
  const int first_bit = head % 2 * kBlockColumns;
  const uint32_t huge_rows = __reduce_or_sync(kWholeWarp, huge ? 1U << (first_bit + row) : 0) >> first_bit & 0xFFFFU;
  if (!present) return;
  if (as_terms) {
    float shift = huge ? 0 : -(statistics.max + statistics.log_sum) * sources.units_in_one;
    constexpr float kLeastShift = -1e38F;  // finite, since the other product multiplies it by zero
    if (empty || shift < kLeastShift) shift = kLeastShift;
    const uint32_t flags = (huge ? QueryTerms::kHuge : 0) | (huge_rows != 0 ? QueryTerms::kAnyHuge : 0);
    blocks.at<QueryTerms>(number, head)->rows[row] = split_into_terms({shift, empty ? 0 : -delta}, flags);
    return;
  }
  QueryBlock& block = *blocks.at<QueryBlock>(number, head);
  if (row == 0) {
    block.huge_rows = huge_rows;
    block.alibi_slope = alibi_slope(params, place.sequence, head, sources.score_unit);
  }
  block.offset[row] = empty ? kInfinity<float> : ((huge ? 0 : statistics.max) + statistics.log_sum) * kLog2E;
  block.delta[row] = empty ? 0 : delta * sources.kept_share;
  block.dropout_words[row] = params.dropout.seed == nullptr
                                 ? 0
                                 : DropoutStream(params.dropout, place.sequence, head).query_word(place.position + row);
}

/// The blocks of these queries in a run of heads. A whole warp calls this.
template <class T, bool kQuick>
__device__ __forceinline__ void write_query_blocks(const QueryBlocks& blocks, bool as_terms, int number,
                                                   const Params& params, const QuerySources& sources,
                                                   const BlockPlace& place, Range heads) {
  // The statistics have no registers to wait in. Two lanes ask for the ends of a head's.
  if (lane_index() / 2 < heads.size()) {
    const int row = place.start + lane_index() % 2 * (place.rows - 1);
    const auto* wanted = sources.statistics + params.row_index(place.sequence, heads.begin + lane_index() / 2, row);
    asm volatile("prefetch.global.L1 [%0];" ::"l"(wanted));
  }
  RowProducts<T> products(params, sources, place, heads.begin);
  float own = 0;
#pragma unroll 1
  for (int count = 0; count < heads.size(); ++count) {
    const float product = products.template next_head<kQuick>();
    if (count % 2 == 0 || (lane_index() & 4) != 0) own = product;
    if (count % 2 == 0 && count + 1 < heads.size()) continue;
    const int head = heads.begin + count / 2 * 2 + lane_index() / 4 % 2;
    write_rows(blocks, as_terms, number, params, sources, place, head, products.own_row(), head < heads.end, own);
  }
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
    const BlockPlace rows{place.sequence, first, lesser(params.queries.rows - first, kBlockColumns), first};
    write_query_blocks<T, /*kQuick=*/false>(blocks, kAsTerms, place.sequence * per_head + count % per_head, params,
                                            arguments.sources, rows, {head, head + 1});
  }
  ptx::fence_proxy_async(ptx::space_global);  // bulk copies read the blocks
  __syncthreads();
}

}  // namespace clearhead::detail::hopper
