// One block's work on one unit: 16 rows, made of a key head's query heads and their queries, over its share of the
// keys. Each warp takes a slot of a tile's keys for the scores, and a quarter of the columns for the output. In between
// they trade maxima and weights, so that all hold the same softmax, and every sum has the order of a tiled kernel's.
#pragma once

#include "backends/mma/decoding/key_rows.cuh"
#include "backends/mma/decoding/rows.cuh"
#include "backends/mma/packed_operand.cuh"

namespace clearhead::detail::gpu::decoding {

/// A barrier for the block and, from sm_90 on, for its cluster. The two take neighbouring key heads, which lie side
/// by side in most caches, and memory is faster if they ask for them at the same time.
__device__ __forceinline__ void meet_neighbour() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
#else
  __syncthreads();
#endif
}

template <class T, int kDim, int kKeys>
class Worker {
  static_assert(kWarps == invariant::kTileParts, "each warp sums one part of a tile");
  static constexpr int kSlotKeys = kKeys / kWarps;
  static constexpr int kColumns = kDim / kWarps;
  using QueryTile = SharedTile<T, kWorkerRows, kDim>;
  using KeyTile = SharedTile<T, kKeys, kDim>;
  using Output = WarpTile<kWorkerRows, kColumns>;

 public:
  struct Shared {
    std::byte keys[KeyTile::kBytes];
    std::byte values[KeyTile::kBytes];
    std::byte queries[QueryTile::kBytes];
    uint4 weights[kKeys / 16][kWarpSize];
    float2 maxima[kWarps][kWarpSize];
    float2 sums[kWarps][kWarpSize];
  };

  __device__ __forceinline__ Worker(const Arguments& arguments, Shared& shared, const RowBlock& rows,
                                    const Sequence& sequence, int member, int warp)
      : arguments_(arguments),
        params_(arguments.params),
        shared_(shared),
        rows_(rows),
        sequence_(sequence),
        member_(member),
        warp_(warp) {}

  /// `visible` are the keys that any query of the sequence sees.
  __device__ __forceinline__ void run(const Share& share, Range visible) {
    const Range tiles = share.tiles().empty() ? Range{0, 1} : share.tiles();  // one hidden tile yields the zeros
    const Range keys{greater(tiles.begin * kKeys, visible.begin), lesser(tiles.end * kKeys, visible.end)};
    KeyRows<T, kDim, kKeys> source(arguments_, rows_, sequence_.keys.start, keys, tiles.end - 1, warp_);
    fetch_queries();
    source.advance();
    source.fetch_keys(key_tile());
    commit_copies();
    source.fetch_values(value_tile());
    commit_copies();
    find_own_rows(keys);
    await_copies<1>();

    Range piece = share.piece_before(share.tiles().end);
    for (int tile = tiles.end - 1; tile >= tiles.begin; --tile) {
      // 1. The scores of the keys that this warp has loaded itself. The next ones can follow at once.
      asm volatile("cp.async.wait_group 1;" ::: "memory");
      __syncwarp();
      Scores scores{};
      multiply<T, kDim>(scores, rows_of<Factor::left>(query_tile(), 0),
                        rows_of<Factor::right>(key_tile(), warp_ * kSlotKeys));
      __syncwarp();
      source.advance();
      if (arguments_.paired) meet_neighbour();
      if (tile > tiles.begin) source.fetch_keys(key_tile());
      commit_copies();
      finish_scores(scores, tile);

      // 2. The weights.
      weigh(scores);

      // 3. The output. The next values can follow once every warp has read these.
      await_copies<1>();
      add_values();
      if (arguments_.paired) {
        meet_neighbour();
      } else {
        __syncthreads();
      }
      if (tile > tiles.begin) source.fetch_values(value_tile());
      commit_copies();

      if (tile == piece.begin) {
        close(share, piece);
        piece = share.piece_before(piece.begin);
      }
    }
  }

 private:
  using Scores = WarpTile<kWorkerRows, kSlotKeys>;
  static constexpr int kCount = kSlotKeys / 2;  // a lane's scores

  template <class Tile>
  __device__ __forceinline__ static float* flat(Tile& tile) {
    return &tile.blocks[0][0][0];
  }

  __device__ __forceinline__ QueryTile query_tile() const { return {shared_address(shared_.queries)}; }
  __device__ __forceinline__ KeyTile key_tile() const { return {shared_address(shared_.keys)}; }
  __device__ __forceinline__ KeyTile value_tile() const { return {shared_address(shared_.values)}; }

  __device__ __forceinline__ void fetch_queries() const {
    constexpr int kOwnRows = kWorkerRows / kWarps;
    const int number = warp_ * kOwnRows + lane_index() % kOwnRows;
    const ScoreRow row = row_at(arguments_, rows_, number);
    const T* query = params_.q.at<T>(rows_.sequence, row.head, rows_.query_start + row.query);
    load_scattered_rows<kOwnRows>(query_tile(), warp_ * kOwnRows, query, number < rows_.count, params_.key_dim,
                                  copy_async<kChunkBytes>);
  }

  __device__ __forceinline__ void find_own_rows(Range keys) {
    const Visibility visibility(params_.band, sequence_);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      own_rows_[h] = row_at(arguments_, rows_, Output::row(h));
      const Range seen = visibility.keys_of(own_rows_[h].query);
      seen_[h] = {greater(seen.begin, keys.begin), lesser(seen.end, keys.end)};
    }
  }

  __device__ __forceinline__ void finish_scores(Scores& scores, int tile) const {
    const Range keys{tile * kKeys + warp_ * kSlotKeys, tile * kKeys + (warp_ + 1) * kSlotKeys};
    if (arguments_.rounding.changes) change(scores, tile);
    if (!__any_sync(kWholeWarp, !seen_[0].covers(keys) || !seen_[1].covers(keys))) return;
    scores.for_each([&](float& score, int h, int j) {
      if (!seen_[h].contains(keys.begin + Scores::column(j))) score = -kInfinity<float>;
    });
  }

  __device__ __forceinline__ void change(Scores& scores, int tile) const {
    const Rounding& rounding = arguments_.rounding;
    const bool has_alibi = params_.alibi_slopes.data != nullptr;
    if (!rounding.quick) {
      const auto own_row = [&](int h) { return own_rows_[h]; };
      const ScorePlace<decltype(own_row)> place{rows_.sequence, tile * kKeys + warp_ * kSlotKeys, sequence_.keys.length,
                                                sequence_.shift(), own_row};
      scale_and_cap(scores, arguments_.constants, IgnoreSlope{});
      if (has_alibi) add_alibi(scores, params_, place);
      return;
    }
    const invariant::QuickScores rule(arguments_.constants, rounding.scales_early, has_alibi);
    float slopes[2];
    float corners[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      slopes[h] = has_alibi ? rule.slope(params_, rows_.sequence, own_rows_[h].head, rounding.unit) : 0;
      corners[h] = static_cast<float>(own_rows_[h].query + sequence_.shift() - tile * kKeys - Scores::first_column());
    }
    rule.change<kCount>(flat(scores), slopes, corners, static_cast<float>(warp_ * kSlotKeys));
  }

  /// Leaves this warp's weights and their sums in shared memory.
  __device__ __forceinline__ void weigh(Scores& scores) {
    const int lane = lane_index();
    shared_.maxima[warp_][lane] = invariant::lane_maxima<kCount>(flat(scores));
    __syncthreads();
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) softmax_.note(shared_.maxima[warp][lane]);

    invariant::Exponents exponents;
    float shrink[2];
    if (softmax_.follow<kCount>(flat(scores), arguments_.rounding.unit, exponents, shrink)) {
      invariant::shrink_output<kColumns / 2>(flat(output_), shrink);
      invariant::shrink_output<4>(flat(rounded_sums_), shrink);
    }
    uint32_t words[kCount / 2];
    shared_.sums[warp_][lane] = invariant::weigh_part<T, kCount>(words, flat(scores), exponents);
#pragma unroll
    for (int step = 0; step < kSlotKeys / 16; ++step) {
      const uint32_t* w = words + 4 * step;
      shared_.weights[warp_ * (kSlotKeys / 16) + step][lane] = {w[0], w[1], w[2], w[3]};
    }
  }

  __device__ __forceinline__ void add_values() {
    const int lane = lane_index();
    PackedOperand<kKeys / 4> weights;
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      const uint4 four = shared_.weights[step][lane];
      memcpy(weights.words + 4 * step, &four, sizeof(four));
    }
    multiply<T, kKeys>(output_, weights, columns_of<Factor::right>(value_tile(), warp_ * kColumns));
    add_row_sums<T>(rounded_sums_, weights);
    softmax_.add_tile(invariant::sum_of_parts([&](int part) { return shared_.sums[part][lane]; }));
  }

  /// An owner folds its pieces as it goes, and finishes the rows unless others follow.
  __device__ __forceinline__ void close(const Share& share, Range piece) {
    const bool folds = share.owned() && piece.end != share.tiles().end;
    const bool finishes = share.owned() && piece.begin <= share.tiles().begin && share.pieces() == 1;
    float* place = arguments_.stored_row(share.owner(), member_, 0) + share.place_of(piece) * arguments_.piece_floats();
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      invariant::RowSums sums = softmax_.close(h, arguments_.rounding.unit);
      sums.rounded_sum = rounded_sums_(h, 0);
      if (Output::row(h) >= rows_.count) continue;
      auto* fours = reinterpret_cast<float4*>(place + Output::row(h) * piece_row_floats(kDim));
      const invariant::StoredRow<kColumns> stored{fours + warp_ * stored_row_floats(kColumns) / 4 +
                                                  lane_index() % kRowLanes};
      if (folds) stored.fold_into(flat(output_), h, sums);
      if (finishes) {
        finish(h, sums);
      } else {
        stored.store_values(flat(output_), h);
        stored.store_sums(sums);
      }
    }
    output_ = {};
    rounded_sums_ = {};
    softmax_.reset();
  }

  __device__ __forceinline__ void finish(int h, const invariant::RowSums& sums) const {
    const int first = warp_ * kColumns + Output::first_column();
    const ResultRow row(arguments_, rows_, own_rows_[h], sums, first == 0);
#pragma unroll
    for (int j = 0; j < Output::kLaneColumns; j += 2) {
      row.store_pair<T>(first + Output::column_step(j), output_(h, j), output_(h, j + 1));
    }
  }

  const Arguments& arguments_;
  const Params& params_;
  Shared& shared_;
  const RowBlock rows_;
  const Sequence sequence_;
  const int member_;
  const int warp_;
  ScoreRow own_rows_[2];
  Range seen_[2];
  invariant::Softmax softmax_;
  Output output_{};
  WarpTile<kWorkerRows, 8> rounded_sums_{};
};

}  // namespace clearhead::detail::gpu::decoding
