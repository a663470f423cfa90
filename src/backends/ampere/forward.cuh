// The forward. A block keeps one tile of queries and streams the keys and values past it, last tile first, as in
// FlashAttention-2 (Dao, 2023). Each warp owns whole rows of the scores, so probabilities never leave its registers.
#pragma once

#include "backends/ampere/arguments.hpp"
#include "backends/ampere/schedule.cuh"
#include "backends/gpu/mma_scores.cuh"
#include "backends/gpu/mma_softmax.cuh"

namespace clearhead::detail::ampere {

using namespace gpu::mma;

/// Config has kKey and kShape.
template <class Config>
class ForwardBlock {
  using T = Element<Config::kKey.dtype>;
  static constexpr int kDim = Config::kKey.dim;
  static constexpr bool kGeneral = Config::kKey.variant == Variant::general;
  static constexpr bool kDropout = Config::kKey.variant == Variant::dropout;
  static constexpr int kQueries = Config::kShape.queries;
  static constexpr int kKeys = Config::kShape.keys;
  static constexpr int kStages = Config::kShape.stages;
  static constexpr int kThreads = Config::kShape.threads();
  static constexpr int kWarpQueries = Config::kShape.warp_queries;
  static constexpr int kValueParts = Config::kShape.value_parts;

  using QueryTile = SharedTile<T, kQueries, kDim>;
  using KeyTile = SharedTile<T, kKeys, kDim>;
  using Scores = WarpTile<kWarpQueries, kKeys>;
  using Output = WarpTile<kWarpQueries, kDim / kValueParts>;

 public:
  struct Shared {
    std::byte queries[QueryTile::kBytes];
    std::byte keys[kStages][KeyTile::kBytes];
    std::byte values[kStages][KeyTile::kBytes];
    uint32_t key_words[kStages][kKeys];
    WorkItem work;
  };
  static_assert(sizeof(Shared) <= Config::kShape.shared_bytes(Config::kKey));

  __device__ ForwardBlock(const ForwardArguments& arguments, Shared& shared)
      : arguments_(arguments),
        params_(arguments.params),
        shared_(shared),
        work_(shared.work),
        query_tile_(ceil_div(work_.sequence.queries.length, kQueries) - 1 - work_.rank),
        warp_row_(warp_index() / kValueParts * kWarpQueries),
        warp_column_(kValueParts == 1 ? 0 : warp_index() % kValueParts * (kDim / kValueParts)),
        softmax_(arguments.constants.scale) {}

  __device__ __forceinline__ void run() {
    const Sequence& sequence = work_.sequence;
    const int key_head = work_.head / params_.group();
    const GlobalRows<T> keys(params_.k, work_.index, key_head, sequence.keys.start, sequence.keys.length,
                             params_.key_dim);
    const GlobalRows<T> values(params_.v, work_.index, key_head, sequence.keys.start, sequence.keys.length,
                               params_.value_dim);
    const QueryTile queries{shared_address(shared_.queries)};
    queries.template load_async<kThreads>(query_rows(params_.q, params_.key_dim));

    const Visibility visibility(params_.band, sequence);
    const Range tiles = visibility.keys_of_any({first_query(), first_query() + kQueries}).tiles(kKeys);
    const Range warp_queries{first_query() + warp_row_, first_query() + warp_row_ + kWarpQueries};
    const bool warp_inside = warp_queries.begin < sequence.queries.length;
    const Range warp_tiles = warp_inside ? visibility.keys_of_any(warp_queries).tiles(kKeys) : Range{};
    const Range seen_by_all = warp_inside ? visibility.keys_of_all(warp_queries) : Range{};

    const auto key_tile = [&](int stage) { return KeyTile{shared_address(shared_.keys[stage])}; };
    const auto value_tile = [&](int stage) { return KeyTile{shared_address(shared_.values[stage])}; };
    const auto fetch_keys = [&](int tile, int stage) {
      key_tile(stage).template load_async<kThreads>(keys.from(tile * kKeys));
      commit_copies();
    };
    const auto fetch_values = [&](int tile, int stage) {
      value_tile(stage).template load_async<kThreads>(values.from(tile * kKeys));
      commit_copies();
      if (dropping() && thread_index() < kKeys) {
        shared_.key_words[stage][thread_index()] =
            stream_.key_word(sequence.placement.key_position + tile * kKeys + thread_index());
      }
    };

    int tile = unhidden_tile_before(tiles.end, tiles);
    if (tile >= tiles.begin) fetch_keys(tile, 0);
    commit_copies();
    if (dropping()) draw_query_words();
    if (kStages == 2 && tile >= tiles.begin) fetch_values(tile, 0);

    int stage = 0;
    while (tile >= tiles.begin) {
      const bool active = warp_tiles.contains(tile);
      const int next = unhidden_tile_before(tile, tiles);
      await_copies();
      if constexpr (kStages == 1) {
        fetch_values(tile, 0);
      } else if (next >= tiles.begin) {
        fetch_keys(next, stage ^ 1);
        fetch_values(next, stage ^ 1);
      }

      Scores scores;
      if (active) {
        scores = {};
        multiply<T, kDim>(scores, rows_of<Factor::left>(queries, warp_row_),
                          rows_of<Factor::right>(key_tile(stage), 0));
      }

      if constexpr (kStages == 1) {
        await_copies();
        if (next >= tiles.begin) fetch_keys(next, 0);
      }

      if (active) {
        finish_scores(scores, tile, seen_by_all.covers({tile * kKeys, (tile + 1) * kKeys}));
        softmax_.update(scores, out_);
        if (dropping()) drop(scores, stage);
        multiply<T, kKeys>(out_, RegisterOperand<T, Scores>{scores},
                           columns_of<Factor::right>(value_tile(stage), warp_column_));
      }
      tile = next;
      stage ^= kStages - 1;
    }
    write_results();
  }

 private:
  __device__ __forceinline__ int first_query() const { return query_tile_ * kQueries; }
  __device__ __forceinline__ bool dropping() const { return kDropout || (kGeneral && params_.dropout.seed != nullptr); }

  __device__ __forceinline__ GlobalRows<T> query_rows(const Rows& tensor, int dim) const {
    const Extent& extent = work_.sequence.queries;
    return {tensor, work_.index, work_.head, extent.start + first_query(), extent.length - first_query(), dim};
  }

  __device__ __forceinline__ TileState mask_state(int tile) const {
    return kGeneral ? arguments_.mask.at(work_.index, work_.head, query_tile_, tile) : TileState::visible;
  }

  /// Below tiles.begin if there is none.
  __device__ __forceinline__ int unhidden_tile_before(int tile, Range tiles) const {
    do {
      --tile;
    } while (kGeneral && tile >= tiles.begin && mask_state(tile) == TileState::hidden);
    return tile;
  }

  __device__ __forceinline__ void finish_scores(Scores& scores, int tile, bool whole) const {
    const auto place = [&] {
      return place_in_head(work_.index, work_.sequence, work_.head, first_query() + warp_row_, tile * kKeys);
    };
    if constexpr (kGeneral) {
      const bool masked = mask_state(tile) == TileState::partial;
      change_scores(scores, params_, arguments_.constants, place(), masked, IgnoreSlope{});
    }
    if (!whole) hide_by_position(scores, Visibility(params_.band, work_.sequence), place());
  }

  __device__ __forceinline__ void draw_query_words() {
    stream_ = DropoutStream(params_.dropout, work_.index, work_.head);
    const int position = work_.sequence.placement.query_position + first_query() + warp_row_;
#pragma unroll
    for (int i = 0; i < Scores::kLaneRows; ++i) query_words_[i] = stream_.query_word(position + Scores::row(i));
  }

  __device__ __forceinline__ void drop(Scores& weights, int stage) const {
    for_each_dropout_decision(
        weights, arguments_.constants.dropout, [&](int i) { return query_words_[i]; }, shared_.key_words[stage],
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
    const int query = first_query() + warp_row_ + Output::row(own);
    if (own < Output::kLaneRows && warp_column_ == 0 && query < extent.length) {
      const int64_t index = params_.row_index(work_.index, work_.head, extent.start + query);
      static_cast<float*>(arguments_.tensors.lse)[index] = finished.lse;
      static_cast<RowStatistics<float>*>(arguments_.tensors.statistics)[index] = finished.statistics;
    }

    const float own_factor = finished.normaliser * row.weight * arguments_.constants.keep_scale;
    float factors[Output::kLaneRows];
#pragma unroll
    for (int i = 0; i < Output::kLaneRows; ++i) factors[i] = __shfl_sync(kWholeWarp, own_factor, i, 4);
    out_.for_each([&](float& value, int i, int) { value *= factors[i]; });

    // Passing through the queries' tile makes the stores 16 bytes wide.
    const QueryTile staged{shared_address(shared_.queries)};
    await_copies();
    staged.store(out_, warp_row_, warp_column_);
    __syncthreads();
    staged.template write_to<kThreads>(query_rows(arguments_.tensors.out, params_.value_dim));
  }

  const ForwardArguments& arguments_;
  const Params& params_;
  Shared& shared_;
  const WorkItem& work_;
  const int query_tile_;
  const int warp_row_;
  const int warp_column_;
  OnlineSoftmax<kWarpQueries, kGeneral> softmax_;
  Output out_{};
  DropoutStream stream_;
  uint32_t query_words_[Scores::kLaneRows] = {};
};

template <class Config>
__global__ void __launch_bounds__(Config::kShape.threads(), Config::kShape.resident)
    forward_kernel(const __grid_constant__ ForwardArguments arguments) {
  auto& shared = dynamic_shared<typename ForwardBlock<Config>::Shared>();
  if (take_work(arguments.params, arguments.schedule, shared.work).index < 0) return;
  ForwardBlock<Config>(arguments, shared).run();
}

}  // namespace clearhead::detail::ampere
