// The forward whose rows' bits depend on nothing but those rows (gpu/invariance.hpp), and which also reads pages.
#pragma once

#include "backends/ampere/forward.cuh"
#include "backends/ampere/invariant.hpp"
#include "backends/gpu/invariant_softmax.cuh"
#include "backends/gpu/pages.cuh"
#include "backends/mma/packed_operand.cuh"
#include "backends/mma/scattered_rows.cuh"

namespace clearhead::detail::ampere {

namespace invariant = gpu::invariant;

template <class Config>
class InvariantBlock : ForwardBlock<Config> {
  using Base = ForwardBlock<Config>;
  using Base::first_query, Base::warp_row, Base::warp_column, Base::plan, Base::key_tile, Base::value_tile;
  using Base::kDim, Base::kQueries, Base::kKeys, Base::kThreads;
  using Base::params_, Base::work_, Base::out_;
  using typename Base::KeyTile, typename Base::QueryTile, typename Base::Scores, typename Base::Output;
  using T = typename Base::T;
  using Softmax = std::conditional_t<kIsFloat<T>, invariant::ExactSoftmax, invariant::Softmax>;

  static constexpr int kBlocks = Base::kWarpQueries / 16;  // of 16 rows, each with a softmax
  static constexpr int kCount = kKeys / 2;                 // a lane's scores in each
  static constexpr bool kSegmented = has_segments(Config::kKey.dtype, kDim);

 public:
  using typename Base::Shared;

  __device__ InvariantBlock(const InvariantArguments& arguments, Shared& shared)
      : Base(arguments, shared), arguments_(arguments) {}

  __device__ __forceinline__ void run() {
    const QueryTile queries{shared_address(this->shared_.queries)};
    queries.template load_async<kThreads>(this->query_rows(params_.q, params_.key_dim));
    this->make_plan();
    const Range tiles =
        Visibility(params_.band, work_.sequence).keys_of_any({first_query(), first_query() + kQueries}).tiles(kKeys);
    if (!tiles.empty()) fetch_keys(tiles.end - 1);
    commit_copies();

    // Values arrive during the first product, and the next keys during the second.
    bool has_total = false;
    for (int tile = tiles.end - 1; tile >= tiles.begin; --tile) {
      const bool active = plan().tiles.contains(tile);
      await_copies();
      fetch_values(tile);
      Scores scores;
      if (active) {
        scores = {};
        multiply<T, kDim>(scores, rows_of<Factor::left>(queries, warp_row()), rows_of<Factor::right>(key_tile(), 0));
      }

      await_copies();
      if (tile > tiles.begin) fetch_keys(tile - 1);
      if (active) {
        finish_scores(scores, tile);
        add_values(scores);
      }
      if (kSegmented && arguments_.totals != nullptr && tile > tiles.begin && tile % (gpu::kSegmentKeys / kKeys) == 0) {
        pass_on_segment(has_total);
        has_total = true;
      }
    }
    finish_rows(has_total);
    this->store_output();
  }

 private:
  __device__ __forceinline__ float unit() const { return arguments_.changes_scores ? 1 : arguments_.constants.scale; }
  __device__ __forceinline__ float* output_of(int block) { return &out_.blocks[block][0][0]; }

  __device__ __forceinline__ void fetch_keys(int tile) const {
    if (!params_.paged()) return Base::fetch_keys(tile);
    fetch_pages(key_tile(), params_.k, params_.key_dim, tile);
  }

  __device__ __forceinline__ void fetch_values(int tile) const {
    if (!params_.paged()) return Base::fetch_values(tile);
    fetch_pages(value_tile(), params_.v, params_.value_dim, tile);
  }

  __device__ __forceinline__ void fetch_pages(const KeyTile& target, const Rows& tensor, int columns, int tile) const {
    constexpr int kWarpKeys = greater(kKeys * kWarpSize / kThreads, 4);
    const Pages& pages = params_.pages;
    const int first = this->warp_ * kWarpKeys;
    if (first < kKeys) {
      const unsigned key = tile * kKeys + first + lane_index() % kWarpKeys;
      const int page = key < work_.sequence.keys.length ? gpu::PageRow(pages, work_.index)[key / pages.size] : -1;
      const T* row = tensor.at<T>(page, work_.head / params_.group(), static_cast<int>(key % pages.size));
      load_scattered_rows<kWarpKeys>(target, first, row, gpu::is_in_cache(pages, page), columns,
                                     copy_async<kChunkBytes>);
    }
    commit_copies();
  }

  __device__ __forceinline__ void finish_scores(Scores& scores, int tile) const {
    const auto place = [&] {
      return place_in_head(work_.index, work_.sequence, work_.head, first_query() + warp_row(), tile * kKeys);
    };
    if (arguments_.changes_scores) {
      scale_and_cap(scores, arguments_.constants, IgnoreSlope{});
      if (params_.alibi_slopes.data != nullptr) add_alibi(scores, params_, place());
    }
    if (!plan().whole_tiles.contains(tile)) hide_by_position(scores, Visibility(params_.band, work_.sequence), place());
  }

  __device__ __forceinline__ void add_values(Scores& scores) {
    constexpr int kWords = kCount * sizeof(T) / sizeof(uint32_t);
    PackedOperand<kWords, kBlocks> weights;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      float* own = &scores.blocks[block][0][0];
      softmax_[block].note(invariant::lane_maxima<kCount>(own));
      invariant::Exponents exponents;
      float shrink[2];
      if (softmax_[block].template follow<kCount>(own, unit(), exponents, shrink)) {
        invariant::shrink_output<2 * Output::kLaneColumns>(output_of(block), shrink);
        invariant::shrink_output<4>(rounded_sums_.blocks[block][0], shrink);
      }
      softmax_[block].add_tile(invariant::weigh_tile<T, kCount>(weights.words + block * kWords, own, exponents));
    }
    multiply<T, kKeys>(out_, weights, columns_of<Factor::right>(value_tile(), warp_column()));
    if constexpr (!kIsFloat<T>) add_row_sums<T>(rounded_sums_, weights);
  }

  /// Of the lane's i-th row; negative past the sequence's end.
  __device__ __forceinline__ int64_t index_of(int i) const {
    const Extent& extent = work_.sequence.queries;
    const int query = first_query() + warp_row() + Output::row(i);
    return query < extent.length ? params_.row_index(work_.index, work_.head, extent.start + query) : -1;
  }

  __device__ __forceinline__ invariant::StoredRow<kDim> stored(int64_t index) const {
    return {reinterpret_cast<float4*>(arguments_.totals + index * gpu::stored_row_floats(kDim)) +
            lane_index() % kRowLanes};
  }

  /// The i-th row's sums, with those of earlier segments. Its output follows.
  __device__ __forceinline__ invariant::RowSums close(int i, bool has_total) {
    invariant::RowSums sums = softmax_[i / 2].close(i % 2, unit());
    if constexpr (!kIsFloat<T>) sums.rounded_sum = rounded_sums_(i, 0);
    if constexpr (kSegmented) {
      if (has_total && index_of(i) >= 0) stored(index_of(i)).fold_into(output_of(i / 2), i % 2, sums);
    }
    return sums;
  }

  __device__ __forceinline__ void pass_on_segment(bool has_total) {
    if constexpr (kSegmented) {
#pragma unroll
      for (int i = 0; i < Output::kLaneRows; ++i) {
        const invariant::RowSums sums = close(i, has_total);
        if (index_of(i) < 0) continue;
        stored(index_of(i)).store_values(output_of(i / 2), i % 2);
        stored(index_of(i)).store_sums(sums);
      }
      out_ = {};
      rounded_sums_ = {};
#pragma unroll
      for (Softmax& softmax : softmax_) softmax.reset();
    }
  }

  __device__ __forceinline__ void finish_rows(bool has_total) {
    const float sink = head_value(params_.sinks, work_.index, work_.head, -kInfinity<float>);
    float normalisers[Output::kLaneRows];
#pragma unroll
    for (int i = 0; i < Output::kLaneRows; ++i) {
      const FinishedRow<float> row = close(i, has_total).finish(sink, true);
      normalisers[i] = row.normaliser;
      if (Output::first_column() != 0 || warp_column() != 0 || index_of(i) < 0) continue;
      static_cast<float*>(arguments_.tensors.lse)[index_of(i)] = row.lse;
      static_cast<RowStatistics<float>*>(arguments_.tensors.statistics)[index_of(i)] = row.statistics;
    }
    out_.for_each([&](float& value, int i, int) { value = invariant::times_flushed(value, normalisers[i]); });
  }

  const InvariantArguments& arguments_;
  Softmax softmax_[kBlocks];
  WarpTile<16 * kBlocks, 8> rounded_sums_{};
};

template <class Config>
__global__ void __launch_bounds__(Config::kShape.threads(), Config::kShape.resident)
    invariant_kernel(const __grid_constant__ InvariantArguments arguments) {
  auto& shared = dynamic_shared<typename InvariantBlock<Config>::Shared>();
  if (take_work<false>(arguments, shared.work).index < 0) return;
  InvariantBlock<Config>(arguments, shared).run();
}

}  // namespace clearhead::detail::ampere
