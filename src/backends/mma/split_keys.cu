// A block takes 16 rows, made of a key head's query heads and their queries, over one share of the visible keys. Its
// warps divide each tile of keys among them. A second kernel merges the shares.
#include "backends/mma/split_keys.hpp"

#include "backends/gpu/launch.hpp"
#include "backends/gpu/unused_rows.cuh"
#include "backends/mma/scores.cuh"
#include "backends/mma/shapes.hpp"
#include "backends/mma/softmax.cuh"

namespace clearhead::detail::gpu {
namespace {

using namespace mma;

constexpr int kRows = kSplitRows;
constexpr int kWarpKeys = 16;
constexpr int kRingBytes = 64 * 1024;
constexpr int kResidentBlocks = 3;
constexpr int64_t kFarPastL2Bytes = 192 << 20;

struct alignas(8) Share {
  float max;
  float sum;  // of exp(score - max)
};

struct Arguments {
  Params params;
  ForwardTensors tensors;
  ScoreConstants constants;
  int row_blocks;
  int splits;
  bool evict_first;
  Share* shares;  // [row_index][split]
  float* sums;    // [row_index][split][value_dim], of exp(score - max) * value
};

__device__ __forceinline__ float relative_weight(float max, float largest) {
  return fast_exp2((max - largest) * kLog2E);
}

__device__ __forceinline__ void add_weighted(float4& sums, float weight, const float4& part) {
  sums = {sums.x + weight * part.x, sums.y + weight * part.y, sums.z + weight * part.z, sums.w + weight * part.w};
}

template <class T, int kDim>
class ShareBlock {
 public:
  static constexpr int kWarps = kDim == kLargestHeadClass ? 2 : 4;
  static constexpr int kThreads = kWarps * kWarpSize;

 private:
  static constexpr int kKeys = kWarps * kWarpKeys;
  using QueryTile = SharedTile<T, kRows, kDim>;
  using KeyTile = SharedTile<T, kKeys, kDim>;
  using Scores = WarpTile<kRows, kWarpKeys>;
  using Output = WarpTile<kRows, kDim>;
  static constexpr int kStages = kRingBytes / (2 * KeyTile::kBytes);

 public:
  struct alignas(16) Shared {
    union {
      std::byte ring[kStages][2][KeyTile::kBytes];
      float sums[kWarps][kRows][kDim + 8];  // padded against bank conflicts
    };
    std::byte queries[QueryTile::kBytes];
    Share shares[kWarps][kRows];
  };

  __device__ ShareBlock(const Arguments& arguments, Shared& shared)
      : arguments_(arguments), params_(arguments.params), shared_(shared), warp_(warp_index()) {
    // Neighbouring blocks read the same keys, or those of neighbouring heads.
    auto rest = static_cast<int>(blockIdx.x);
    first_row_ = rest % arguments.row_blocks * kRows;
    rest /= arguments.row_blocks;
    key_head_ = rest % params_.keys.heads;
    rest /= params_.keys.heads;
    split_ = rest % arguments.splits;
    index_ = rest / arguments.splits;
  }

  __device__ __forceinline__ void run() {
    await_previous_kernel();
    if (!lengths_valid(params_, index_)) return;
    const Sequence sequence = sequence_of(params_, index_);
    rows_ = lesser(sequence.queries.length * params_.group() - first_row_, kRows);
    if (rows_ <= 0) return;

    const Visibility visibility(params_.band, sequence);
    const Range queries{row_at(0).query, row_at(rows_ - 1).query + 1};
    const Range seen_by_all = visibility.keys_of_all(queries);
    const Range visible = visibility.keys_of_any(queries).tiles(kKeys);
    const int even_share = visible.size() / arguments_.splits;
    const int left_over = visible.size() - even_share * arguments_.splits;
    const auto boundary = [&](int split) { return visible.begin + split * even_share + lesser(split, left_over); };
    const Range tiles{boundary(split_), boundary(split_ + 1)};

    const GlobalRows<T> keys(params_.k, index_, key_head_, 0, sequence.keys.length, params_.key_dim);
    const GlobalRows<T> values(params_.v, index_, key_head_, 0, sequence.keys.length, params_.value_dim);
    const auto ring = [&](unsigned tile, int part) {
      return KeyTile{shared_address(shared_.ring[tile % kStages][part])};
    };
    const uint64_t policy = cache_policy(arguments_.evict_first);
    const auto fetch = [&](int tile) {
      if (tile >= tiles.end) return;
      ring(tile, 0).template stream_in<kThreads>(keys.from(tile * kKeys), policy);
      ring(tile, 1).template stream_in<kThreads>(values.from(tile * kKeys), policy);
    };
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) {
      fetch(tiles.begin + stage);
      if (stage == 0) fetch_queries();
      commit_copies();
    }

    const ScoreRow lane_rows[] = {row_at(lesser(Scores::row(0), rows_ - 1)), row_at(lesser(Scores::row(1), rows_ - 1))};
    const auto lane_row = [&](int i) { return lane_rows[i]; };
    OnlineSoftmax<T, kRows, true> softmax(1);
    Output out{};
    for (int tile = tiles.begin; tile < tiles.end; ++tile) {
      await_copies<kStages - 1>();
      const int first_key = tile * kKeys + warp_ * kWarpKeys;
      const ScorePlace<decltype(lane_row)> place{index_, first_key, sequence.keys.length, sequence.shift(), lane_row};
      Scores scores{};
      multiply<T, kDim>(scores, rows_of<Factor::left>(query_tile(), 0),
                        rows_of<Factor::right>(ring(tile, 0), warp_ * kWarpKeys));
      change_scores(scores, params_, arguments_.constants, place, params_.mask.data != nullptr, IgnoreSlope{});
      if (!seen_by_all.covers({first_key, first_key + kWarpKeys})) hide_by_position(scores, visibility, place);
      softmax.update(scores, out);
      multiply<T, kWarpKeys>(out, RegisterOperand<T, Scores>{scores},
                             columns_of<Factor::right>(ring(tile, 1), 0, warp_ * kWarpKeys));
      __syncthreads();
      fetch(tile + kStages);
      commit_copies();
    }
    await_copies();
    write_share(softmax, out);
  }

 private:
  __device__ __forceinline__ QueryTile query_tile() const {
    return {shared_address(shared_.queries)};
  }

  __device__ __forceinline__ ScoreRow row_at(int row) const {
    const int group = params_.group();
    return {key_head_ * group + (first_row_ + row) % group, (first_row_ + row) / group};
  }

  __device__ __forceinline__ void fetch_queries() const {
    constexpr int kLanesPerRow = kThreads / kRows;
    const int row = thread_index() / kLanesPerRow;
    const ScoreRow place = row_at(row);
    const T* source = params_.q.at<T>(index_, place.head, place.query);
    for (int column = thread_index() % kLanesPerRow * kPerChunk<T>; column < kDim;
         column += kLanesPerRow * kPerChunk<T>) {
      copy_async<kChunkBytes>(query_tile().at(row, column), source + column, row < rows_ && column < params_.key_dim);
    }
  }

  /// Merges the warps' results into the block's.
  __device__ __forceinline__ void write_share(const OnlineSoftmax<T, kRows, true>& softmax, Output& out) const {
    const PartialRow partial[] = {softmax.finish(0), softmax.finish(1)};
    out.for_each([&](float value, int i, int j) {
      shared_.sums[warp_][Output::row(i)][Output::column(j)] = value * partial[i].weight;
      if (j == 0 && Output::first_column() == 0)
        shared_.shares[warp_][Output::row(i)] = {partial[i].max, partial[i].sum};
    });
    __syncthreads();

    for (int row = warp_; row < rows_; row += kWarps) {
      Share merged{-FLT_MAX, 0};
      float weights[kWarps];
      for (int warp = 0; warp < kWarps; ++warp) merged.max = fmaxf(merged.max, shared_.shares[warp][row].max);
      for (int warp = 0; warp < kWarps; ++warp) {
        weights[warp] = relative_weight(shared_.shares[warp][row].max, merged.max);
        merged.sum += weights[warp] * shared_.shares[warp][row].sum;
      }
      const ScoreRow place = row_at(row);
      const int64_t slot = params_.row_index(index_, place.head, place.query) * arguments_.splits + split_;
      if (lane_index() == 0) arguments_.shares[slot] = merged;
      for (int column = 4 * lane_index(); column < params_.value_dim; column += 4 * kWarpSize) {
        float4 sums{};
        for (int warp = 0; warp < kWarps; ++warp) {
          add_weighted(sums, weights[warp], reinterpret_cast<const float4&>(shared_.sums[warp][row][column]));
        }
        *reinterpret_cast<float4*>(arguments_.sums + slot * params_.value_dim + column) = sums;
      }
    }
  }

  const Arguments& arguments_;
  const Params& params_;
  Shared& shared_;
  const int warp_;
  int first_row_;
  int key_head_;
  int split_;
  int index_;     // of the sequence
  int rows_ = 0;  // in use
};

template <class T, int kDim>
__global__ void __launch_bounds__(ShareBlock<T, kDim>::kThreads, kResidentBlocks)
    share_kernel(const __grid_constant__ Arguments arguments) {
  ShareBlock<T, kDim>(arguments, dynamic_shared<typename ShareBlock<T, kDim>::Shared>()).run();
}

constexpr int kMergeWarps = 4;
constexpr int kMergeColumns = 16;  // of one row, for each warp: 4 lanes side by side, over 8 shares at once

/// Four columns of a row, over some of its shares.
struct Merged {
  Share share{-FLT_MAX, 0};
  float4 sums{};

  __device__ __forceinline__ void add(const Merged& other) {
    const float max = fmaxf(share.max, other.share.max);
    const float own_weight = relative_weight(share.max, max);
    const float other_weight = relative_weight(other.share.max, max);
    share = {max, own_weight * share.sum + other_weight * other.share.sum};
    sums = {own_weight * sums.x, own_weight * sums.y, own_weight * sums.z, own_weight * sums.w};
    add_weighted(sums, other_weight, other.sums);
  }
};

struct OutputPlace {
  int sequence;
  int head;
  int query;
  int column;
};

template <class T>
__device__ __forceinline__ void write_columns(const ForwardTensors& tensors, const float2 (&pairs)[2],
                                              const OutputPlace& place, int64_t row_index) {
  *reinterpret_cast<uint2*>(tensors.out.at<T>(place.sequence, place.head, place.query) + place.column) = {
      pack_pair<T>(pairs[0].x, pairs[0].y), pack_pair<T>(pairs[1].x, pairs[1].y)};
  if (tensors.remainders.pitch == 0) return;
  const uint32_t word = remainders_of<T>(pairs[0], pairs[1]);
  auto* halves = reinterpret_cast<std::uint16_t*>(tensors.remainders.row(row_index));
  halves[Remainders::place(place.column) / 2] = word & 0xFFFFU;
  halves[Remainders::place(place.column + 2) / 2] = word >> 16U;
}

/// One warp merges some columns of one used row.
__device__ __forceinline__ void merge_shares(const Arguments& arguments, int sequence, int head, int query,
                                             int first_column) {
  constexpr int kLanes = kMergeColumns / 4;
  constexpr int kTeams = kWarpSize / kLanes;
  constexpr int kInFlight = 8;
  const Params& params = arguments.params;
  const int64_t row = params.row_index(sequence, head, query);
  const int column = first_column + lane_index() % kLanes * 4;
  const Share* shares = arguments.shares + row * arguments.splits;
  const float* sums = arguments.sums + row * arguments.splits * params.value_dim + lesser(column, params.value_dim - 4);
  const float sink = head_value(params.sinks, sequence, head, -kInfinity<float>);
  await_previous_kernel();

  Merged merged;
  for (int first = 0; first < arguments.splits; first += kTeams * kInFlight) {
    Merged parts[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int split = first + i * kTeams + lane_index() / kLanes;
      if (split < arguments.splits)
        parts[i] = {shares[split], *reinterpret_cast<const float4*>(sums + split * params.value_dim)};
    }
#pragma unroll
    for (const Merged& part : parts) merged.add(part);
  }
  merged = reduce_lanes<kLanes, kWarpSize>(merged, [](Merged own, const Merged& other) {
    own.add(other);
    return own;
  });
  if (lane_index() >= kLanes || column >= params.value_dim) return;

  const FinishedRow<float> finished = finish_row(merged.share.max, merged.share.sum, sink);
  const float2 pairs[] = {{merged.sums.x * finished.normaliser, merged.sums.y * finished.normaliser},
                          {merged.sums.z * finished.normaliser, merged.sums.w * finished.normaliser}};
  if (params.dtype == DType::bfloat16) {
    write_columns<Bfloat16>(arguments.tensors, pairs, {sequence, head, query, column}, row);
  } else {
    write_columns<Float16>(arguments.tensors, pairs, {sequence, head, query, column}, row);
  }
  if (column != 0) return;
  const Remainders& remainders = arguments.tensors.remainders;
  for (int past = params.value_dim; past < remainders.pitch; ++past) remainders.row(row)[Remainders::place(past)] = 0;
  static_cast<float*>(arguments.tensors.lse)[row] = finished.lse;
  static_cast<RowStatistics<float>*>(arguments.tensors.statistics)[row] = finished.statistics;
}

__host__ __device__ int64_t merge_items(const Params& params) {
  return params.row_count() * ceil_div(params.value_dim, kMergeColumns);
}

/// It starts while the shares are being computed, when every earlier kernel has ended. So only they need a wait.
/// Without the second bound, ptxas saves registers by loading the shares one after another.
__global__ void __launch_bounds__(kMergeWarps* kWarpSize, 4) merge_kernel(const __grid_constant__ Arguments arguments) {
  const Params& params = arguments.params;
  const WarpShare share{static_cast<int>(blockIdx.x) * kMergeWarps + warp_index(),
                        static_cast<int>(gridDim.x) * kMergeWarps};
  if (params.ragged()) {
    const bool valid = block_checks_lengths(params);
    fill_unused_results(params, arguments.tensors, valid, share);
    if (!valid) return await_previous_kernel();
  }
  const int pieces = ceil_div(params.value_dim, kMergeColumns);
  for (int64_t item = share.index; item < merge_items(params); item += share.count) {
    const int64_t row = item / pieces;
    const auto unit = static_cast<int>(row / params.queries.rows);
    const auto query = static_cast<int>(row % params.queries.rows);
    const int sequence = unit / params.queries.heads;
    if (query >= extent_of(params.queries, sequence).length) continue;
    merge_shares(arguments, sequence, unit % params.queries.heads, query,
                 static_cast<int>(item % pieces) * kMergeColumns);
  }
  await_previous_kernel();  // or this kernel could end before that one
}

int row_blocks(const Params& params) {
  return ceil_div(params.queries.rows * params.group(), kRows);
}

int64_t unsplit_blocks(const Params& params) {
  return int64_t{params.batch} * params.keys.heads * row_blocks(params);
}

/// Either one wave of blocks, or enough waves that an uneven last one matters little. Short shares cost more to start
/// and merge than they gain, unless multiprocessors would stay idle.
int split_count(const Params& params, const Machine& machine) {
  constexpr int kWaves = 5;
  constexpr int kUsualShare = 512;
  constexpr int kShortShare = 128;
  const int64_t wave = int64_t{machine.multiprocessors} * kResidentBlocks;
  const int64_t blocks = unsplit_blocks(params);
  const int64_t wanted = blocks * kWaves <= wave ? wave / blocks : ceil_div(kWaves * wave, blocks);
  return static_cast<int>(
      greater(lesser<int64_t>(wanted, ceil_div(params.keys.rows, kUsualShare)),
              lesser<int64_t>(machine.multiprocessors / blocks, ceil_div(params.keys.rows, kShortShare))));
}

Arguments lay_out(const Params& params, const ForwardTensors& tensors, const Machine& machine,
                  WorkspaceCursor& workspace) {
  const int splits = split_count(params, machine);
  auto* shares = workspace.take<Share>(params.row_count() * splits);
  auto* sums = workspace.take<float>(params.row_count() * splits * params.value_dim);
  // Keys that no other block reads, and that far outgrow the L2 cache, would only push out what else is there.
  const int64_t cache_rows = int64_t{params.batch} * params.keys.heads * params.keys.rows;
  const bool evict_first =
      row_blocks(params) == 1 && cache_rows * (params.key_dim + params.value_dim) * 2 > kFarPastL2Bytes;
  return {params, tensors, ScoreConstants(params), row_blocks(params), splits, evict_first, shares, sums};
}

template <class T, int kDim = kSmallestHeadClass>
void launch_shares(Arguments& arguments, const Launch& launch) {
  const Params& params = arguments.params;
  if constexpr (kDim < kLargestHeadClass) {
    if (greater(params.key_dim, params.value_dim) > kDim) return launch_shares<T, 2 * kDim>(arguments, launch);
  }
  using Block = ShareBlock<T, kDim>;
  launch_kernel(reinterpret_cast<const void*>(&share_kernel<T, kDim>),
                {unsplit_blocks(params) * arguments.splits, Block::kThreads, sizeof(typename Block::Shared), true},
                arguments, launch, "attending to split keys");
}

}  // namespace

size_t split_keys_workspace(const Params& params, const Machine& machine) {
  WorkspaceCursor workspace;
  lay_out(params, {}, machine, workspace);
  return workspace.used();
}

void split_keys_forward(const Params& params, const ForwardTensors& tensors, const Launch& launch) {
  WorkspaceCursor workspace(launch.workspace);
  Arguments arguments = lay_out(params, tensors, launch.machine, workspace);
  if (params.dtype == DType::bfloat16) {
    launch_shares<Bfloat16>(arguments, launch);
  } else {
    launch_shares<Float16>(arguments, launch);
  }
  const int64_t blocks =
      lesser<int64_t>(ceil_div<int64_t>(merge_items(params), kMergeWarps), 8 * launch.machine.multiprocessors);
  launch_kernel(reinterpret_cast<const void*>(&merge_kernel), {blocks, kMergeWarps * kWarpSize, 0, true}, arguments,
                launch, "merging split keys");
}

}  // namespace clearhead::detail::gpu
