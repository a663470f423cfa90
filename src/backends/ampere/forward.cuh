// The forward. A block keeps one tile of queries and streams the keys and values past it, last tile first, as in
// FlashAttention-2 (Dao, 2023). Each warp owns whole rows of the scores, so probabilities never leave its registers.
#pragma once

#include "backends/ampere/arguments.hpp"
#include "backends/ampere/schedule.cuh"
#include "backends/mma/scores.cuh"
#include "backends/mma/softmax.cuh"

namespace clearhead::detail::ampere {

using namespace gpu::basics;
using namespace gpu::mma;

/// Config has kKey and kShape.
template <class Config>
class ForwardBlock {
 protected:
  using T = Element<Config::kKey.dtype>;
  static constexpr int kDim = Config::kKey.dim;
  static constexpr bool kGeneral = Config::kKey.variant == Variant::general;
  static constexpr bool kDropout = Config::kKey.variant == Variant::dropout;
  static constexpr int kQueries = Config::kShape.queries;
  static constexpr int kKeys = Config::kShape.keys;
  static constexpr int kThreads = Config::kShape.threads();
  static constexpr int kWarpQueries = Config::kShape.warp_queries;
  static constexpr int kValueParts = Config::kShape.value_parts;

  using QueryTile = SharedTile<T, kQueries, kDim>;
  using KeyTile = SharedTile<T, kKeys, kDim>;
  using Scores = WarpTile<kWarpQueries, kKeys>;
  using Output = WarpTile<kWarpQueries, kDim / kValueParts>;

  /// What a warp needs once for each tile. It waits in shared memory, as the tiles leave no registers.
  struct alignas(16) Plan {
    Range tiles;        // that any of the warp's queries sees
    Range whole_tiles;  // that all of them see in full
    T* keys;
    T* values;
    DropoutStream stream;
  };

 public:
  struct Shared {
    std::byte queries[QueryTile::kBytes];
    std::byte keys[KeyTile::kBytes];
    std::byte values[KeyTile::kBytes];
    uint32_t key_words[kKeys];
    Plan plans[kThreads / kWarpSize];
    WorkItem work;
  };
  static_assert(sizeof(Shared) <= Config::kShape.shared_bytes(Config::kKey));

  __device__ ForwardBlock(const ForwardArguments& arguments, Shared& shared)
      : arguments_(arguments),
        params_(arguments.params),
        shared_(shared),
        work_(shared.work),
        warp_(warp_index()),
        softmax_(arguments.constants.scale) {}

  __device__ __forceinline__ void run() {
    const QueryTile queries{shared_address(shared_.queries)};
    queries.template load_async<kThreads>(query_rows(params_.q, params_.key_dim));
    make_plan();
    const Range tiles =
        Visibility(params_.band, work_.sequence).keys_of_any({first_query(), first_query() + kQueries}).tiles(kKeys);

    int tile = unhidden_tile_before(tiles.end);
    if (tile >= tiles.begin) fetch_keys(tile);
    commit_copies();
    if (dropping()) draw_query_words();

    // Values arrive during the first product, and the next keys during the second.
    while (tile >= tiles.begin) {
      const bool active = plan().tiles.contains(tile);
      const int next = unhidden_tile_before(tile);
      await_copies();
      fetch_values(tile);
      Scores scores;
      if (active) {
        scores = {};
        multiply<T, kDim>(scores, rows_of<Factor::left>(queries, warp_row()), rows_of<Factor::right>(key_tile(), 0));
      }

      await_copies();
      if (next >= tiles.begin) fetch_keys(next);
      if (active) {
        finish_scores(scores, tile, plan().whole_tiles.contains(tile));
        softmax_.update(scores, out_);
        if (dropping()) drop(scores);
        multiply<T, kKeys>(out_, RegisterOperand<T, Scores>{scores},
                           columns_of<Factor::right>(value_tile(), warp_column()));
      }
      tile = next;
    }
    write_results();
  }

 protected:
  __device__ __forceinline__ int query_tile() const {
    return (work_.sequence.queries.length - 1) / kQueries - work_.rank;
  }
  __device__ __forceinline__ int first_query() const { return query_tile() * kQueries; }
  __device__ __forceinline__ int warp_row() const { return warp_ / kValueParts * kWarpQueries; }
  __device__ __forceinline__ int warp_column() const { return warp_ % kValueParts * (kDim / kValueParts); }
  __device__ __forceinline__ const Plan& plan() const { return shared_.plans[warp_]; }
  __device__ __forceinline__ KeyTile key_tile() const { return {shared_address(shared_.keys)}; }
  __device__ __forceinline__ KeyTile value_tile() const { return {shared_address(shared_.values)}; }
  __device__ __forceinline__ bool dropping() const { return kDropout || (kGeneral && params_.dropout.seed != nullptr); }

  __device__ __forceinline__ GlobalRows<T> query_rows(const Rows& tensor, int dim) const {
    const Extent& extent = work_.sequence.queries;
    return {tensor, work_.index, work_.head, extent.start + first_query(), extent.length - first_query(), dim};
  }

  __device__ __forceinline__ void make_plan() const {
    const Sequence& sequence = work_.sequence;
    const int key_head = work_.head / params_.group();
    Plan plan{.keys = params_.k.at<T>(work_.index, key_head, sequence.keys.start),
              .values = params_.v.at<T>(work_.index, key_head, sequence.keys.start)};
    const Range queries{first_query() + warp_row(), first_query() + warp_row() + kWarpQueries};
    if (queries.begin < sequence.queries.length) {
      const Visibility visibility(params_.band, sequence);
      plan.tiles = visibility.keys_of_any(queries).tiles(kKeys);
      plan.whole_tiles = tiles_inside(visibility.keys_of_all(queries), kKeys);
    }
    if (dropping()) plan.stream = DropoutStream(params_.dropout, work_.index, work_.head);
    if (lane_index() == 0) shared_.plans[warp_] = plan;
    __syncwarp();
  }

  __device__ __forceinline__ void fetch_keys(int tile) const {
    const GlobalRows<T> keys(plan().keys, params_.k.row_stride, work_.sequence.keys.length, params_.key_dim);
    key_tile().template load_async<kThreads>(keys.from(tile * kKeys));
    commit_copies();
  }

  __device__ __forceinline__ void fetch_values(int tile) const {
    const GlobalRows<T> values(plan().values, params_.v.row_stride, work_.sequence.keys.length, params_.value_dim);
    value_tile().template load_async<kThreads>(values.from(tile * kKeys));
    commit_copies();
    if (dropping() && thread_index() < kKeys) {
      shared_.key_words[thread_index()] =
          plan().stream.key_word(work_.sequence.placement.key_position + tile * kKeys + thread_index());
    }
  }

  __device__ __forceinline__ bool masked() const { return kGeneral && params_.masked(); }

  __device__ __forceinline__ gpu::TileLine mask_line() const {
    return arguments_.mask.of_queries.at(work_.index, work_.sequence.queries, query_tile(), work_.head);
  }

  /// Below those that positions leave visible if there is none.
  __device__ __forceinline__ int unhidden_tile_before(int tile) const {
    return masked() ? mask_line().seen_before(tile) : tile - 1;
  }

  __device__ __forceinline__ void finish_scores(Scores& scores, int tile, bool whole) const {
    const auto place = [&] {
      return place_in_head(work_.index, work_.sequence, work_.head, first_query() + warp_row(), tile * kKeys);
    };
    if constexpr (kGeneral) {
      change_scores(scores, params_, arguments_.constants, place(), false, IgnoreSlope{});
      if (masked() && mask_line().is_cut(tile)) {
        hide_masked(scores, params_, work_.index, work_.sequence, work_.head, first_query() + warp_row(), tile * kKeys);
      }
    }
    if (!whole) hide_by_position(scores, Visibility(params_.band, work_.sequence), place());
  }

  __device__ __forceinline__ void draw_query_words() {
    const int position = work_.sequence.placement.query_position + first_query() + warp_row();
#pragma unroll
    for (int i = 0; i < Scores::kLaneRows; ++i) query_words_[i] = plan().stream.query_word(position + Scores::row(i));
  }

  __device__ __forceinline__ void drop(Scores& weights) const {
    for_each_dropout_decision(
        weights, arguments_.constants.dropout, [&](int i) { return query_words_[i]; }, shared_.key_words,
        [](float& weight, bool kept) { weight = kept ? weight : 0.0F; });
  }

  __device__ __forceinline__ void write_results() {
    const Extent& extent = work_.sequence.queries;
    const float sink = head_value(params_.sinks, work_.index, work_.head, -kInfinity<float>);

    // Each lane of a quad finishes one of the quad's rows.
    const int own = lane_index() % 4;
    PartialRow row{};
#pragma unroll
    for (int i = 0; i < Output::kLaneRows; ++i) {
      const PartialRow candidate = softmax_.finish(i);
      if (i == own) row = candidate;
    }
    const FinishedRow<float> finished = finish_row(row.max, row.sum, sink);
    const int query = first_query() + warp_row() + Output::row(own);
    if (own < Output::kLaneRows && warp_column() == 0 && query < extent.length) {
      const int64_t index = params_.row_index(work_.index, work_.head, extent.start + query);
      static_cast<float*>(arguments_.tensors.lse)[index] = finished.lse;
      static_cast<RowStatistics<float>*>(arguments_.tensors.statistics)[index] = finished.statistics;
    }

    const float own_factor = finished.normaliser * row.weight * arguments_.constants.keep_scale;
    float factors[Output::kLaneRows];
#pragma unroll
    for (int i = 0; i < Output::kLaneRows; ++i) factors[i] = __shfl_sync(kWholeWarp, own_factor, i, 4);
    out_.for_each([&](float& value, int i, int) { value *= factors[i]; });
    store_output();
  }

  __device__ __forceinline__ void store_output() {
    const Extent& extent = work_.sequence.queries;
    // Passing through the queries' tile makes the stores 16 bytes wide.
    const QueryTile staged{shared_address(shared_.queries)};
    await_copies();
    staged.store(out_, warp_row(), warp_column());
    if constexpr (!kIsFloat<T>) {
      write_remainders<T>(out_, arguments_.tensors.remainders, warp_column(), [&](int i) {
        const int of_row = first_query() + warp_row() + Output::row(i);
        return of_row < extent.length ? params_.row_index(work_.index, work_.head, extent.start + of_row) : -1;
      });
    }
    __syncthreads();
    staged.template write_to<kThreads>(query_rows(arguments_.tensors.out, params_.value_dim));
  }

  const ForwardArguments& arguments_;
  const Params& params_;
  Shared& shared_;
  const WorkItem& work_;
  const unsigned warp_;
  OnlineSoftmax<T, kWarpQueries, kGeneral> softmax_;
  Output out_{};
  uint32_t query_words_[Scores::kLaneRows] = {};
};

template <class Config>
__global__ void __launch_bounds__(Config::kShape.threads(), Config::kShape.resident)
    forward_kernel(const __grid_constant__ ForwardArguments arguments) {
  auto& shared = dynamic_shared<typename ForwardBlock<Config>::Shared>();
  if (take_work<Config::kKey.variant == Variant::general>(arguments, shared.work).index < 0) return;
  ForwardBlock<Config>(arguments, shared).run();
}

}  // namespace clearhead::detail::ampere
