// The query gradient in a kernel of its own, for heads of over 128 columns. Summing it over key tiles would be bound
// by the L2 cache's rate of additions, so it is faster to compute the scores a second time for the heads that are not
// in SavedSquares. A persistent block takes one tile of queries after another, and each of its two computing
// warpgroups keeps the gradient of 64 in registers.
//
// It starts in the tail of query_product.cuh's kernel, and reads nothing that that one or the backward writes.
#pragma once

#include <array>

#include "backends/hopper/backward/store_rows.cuh"
#include "backends/hopper/backward/terms.cuh"
#include "backends/hopper/key_notes.cuh"
#include "backends/hopper/ptx/wgmma.cuh"
#include "backends/hopper/schedule/masked_steps.cuh"
#include "backends/hopper/scores.cuh"

namespace clearhead::detail::hopper {

template <class T, int kDim, int kValueDim, Variant kVariant>
struct QueryGradient {
  static_assert(kVariant != Variant::general, "this kernel knows no changes to the scores");
  static constexpr int kQueries = kQueryGradientTile.queries;
  static constexpr int kKeys = kQueryGradientTile.keys;
  static constexpr int kComputeWarps = kQueries / kWarpRows;
  static constexpr int kThreads = 128 + 32 * kComputeWarps;
  static constexpr int kBlocksPerMultiprocessor = 1;
  static constexpr int kStreamed = kDim < 256 ? 4 : 3;                            // what fits in shared memory
  static constexpr int kHeldColumns = kDim == 160 ? 160 : kDim == 192 ? 128 : 0;  // of grad_out: what fits in registers

  /// Then the exponentials run beside a product. With fewer tiles in flight, the values have to make room sooner.
  static constexpr bool kScoresFirst = kStreamed > 3;

  /// With room for that, the next queries need not wait until the gradient has left.
  static constexpr bool kStagesApart = kDim < 256;
  using Staged = SharedTile<kWarpRows, 2 * kPanelColumns>;

  struct Notes : KeyNotes {
    std::array<ColumnValues<uint32_t>, takes_dropout(kVariant) ? kKeys / kBlockColumns : 0> dropout_words;
  };

  struct Shared {
    SharedTile<kQueries, kDim> q;  // and at last their gradient, unless kStagesApart
    SharedTile<kQueries, kValueDim> grad_out;
    SharedTile<kKeys, kDim> streamed[kStreamed];  // each step's values, then its keys
    Optional<kStagesApart, Staged> staged[kComputeWarps];
    Notes notes[4];
    ItemQueue items;
    KeyStepQueue<kVariant> steps;
    Ring<1> q_ring;
    Ring<1> grad_out_ring;
    Ring<kStreamed> streamed_ring;

    __device__ __forceinline__ auto& streamed_at(uint32_t entry) { return streamed[streamed_ring.slot(entry)]; }
    __device__ __forceinline__ auto& k_of(uint32_t step) { return streamed_at(2 * step + 1); }
    __device__ __forceinline__ auto& v_of(uint32_t step) {
      return reinterpret_cast<SharedTile<kKeys, kValueDim>&>(streamed_at(2 * step));
    }
  };
  static_assert(sizeof(Shared) <= kSharedBytes, "the tiles do not fit in shared memory");

  const BackwardArguments& arguments;
  Shared& shared;

  __device__ __forceinline__ void run() const {
    const int warp = uniform(threadIdx.x / 32);
    acquire_early_inputs();
    const int saved_heads = arguments.saved.heads();
    if (saved_heads == arguments.params.queries.heads) {
      if (blockIdx.x == 0) cudaGridDependencySynchronize();  // the next kernel waits for this one alone
      return;
    }
    if (threadIdx.x == 0) {
      shared.items.init(kComputeWarps + 2);
      if constexpr (takes_masks(kVariant)) shared.steps.init(1);
      shared.q_ring.init(1, kComputeWarps);
      shared.grad_out_ring.init(1, kComputeWarps);
      shared.streamed_ring.init(1 + kWarpArrivals, kComputeWarps);
      publish_shared_stores();
    }
    __syncthreads();
    cudaTriggerProgrammaticLaunchCompletion();

    if (warp < 4) {
      shrink_registers<40>();
      if (warp == 0) {
        gpu::WorkList list = arguments.work;
        list.heads -= saved_heads;
        schedule_queries<kVariant, kQueries, kKeys>(shared.items, shared.steps, arguments, list, saved_heads);
      }
      if (warp == 1) load_queries();
      if (warp == 2) load_values_and_keys();
    } else {
      grow_registers<232>();
      compute(warp / 4 - 1, warp - 4);
    }
  }

  __device__ __forceinline__ static TilePlace query_place(const RowsMap& map, const WorkItem& item) {
    return {map, item.index, item.sequence.queries, item.head, item.tile * kQueries};
  }

  __device__ __forceinline__ void load_queries() const {
    for (uint32_t n = 0; shared.items.wait(n); ++n) {
      const WorkItem& item = shared.items[n];
      if (elected()) {
        prefetch_tile<decltype(shared.grad_out)>(query_place(arguments.grad_out, item));
        prefetch_tile<decltype(shared.q)>(query_place(arguments.q, item));
      }
      Barrier& grad_landed = shared.grad_out_ring.acquire(n);
      if (elected()) load_tile(shared.grad_out, query_place(arguments.grad_out, item), grad_landed);
      Barrier& q_landed = shared.q_ring.acquire(n);
      if (elected()) load_tile(shared.q, query_place(arguments.q, item), q_landed);
      shared.items.release(n);
    }
  }

  __device__ __forceinline__ void load_values_and_keys() const {
    uint32_t steps = 0;
    for (uint32_t n = 0; shared.items.wait(n); ++n) {
      const WorkItem& item = shared.items[n];
      const int key_head = item.head / arguments.params.group();
      DropoutStream stream;
      if (drops<kVariant>(arguments)) stream = DropoutStream(arguments.params.dropout, item.index, item.head);

      for_each_key_step<kVariant>(item, arguments, kKeys, shared.steps, steps, [&](const Step& step) {
        const auto load = [&](auto& tile, const RowsMap& map, uint32_t entry) {
          Barrier& landed = shared.streamed_ring.acquire(entry);
          if (elected()) {
            load_tile(tile, {map, item.index, item.sequence.keys, key_head, step.tile * kKeys}, landed);
          }
          landed.warp_arrives();  // for the notes
        };
        if (step.is(Step::kLast)) shared.items.wanted.warp_arrives();
        Notes& notes = shared.notes[steps % 4];
        notes.write(with_edges(step, arguments.params.band, item.sequence, {kQueries, kKeys}, item.tile, step.tile));
#pragma unroll 1
        for (int key = lane_index(); drops<kVariant>(arguments) && key < kKeys; key += 32) {
          notes.dropout_words[key / kBlockColumns][key % kBlockColumns] =
              stream.key_word(item.sequence.placement.key_position + step.tile * kKeys + key);
        }
        load(shared.v_of(steps), arguments.v, 2 * steps);
        load(shared.k_of(steps), arguments.k, 2 * steps + 1);
      });
      shared.items.release(n);
    }
  }

  /// What a thread needs of its two rows; see QueryBlock.
  struct RowValues {
    float offset[2];
    float delta[2];
    uint32_t dropout_word[2];
    uint32_t huge_rows;
  };

  __device__ __forceinline__ RowValues read_row_values(const WorkItem& item, int warp) const {
    const Extent& queries = item.sequence.queries;
    const int first = item.tile * kQueries + warp * kWarpRows;
    const QueryBlocks& blocks = arguments.query_blocks;
    using Block = std::conditional_t<subtracts_in_products(kVariant), QueryTerms, QueryBlock>;
    const int number = blocks.numbers.first_of(item.index, queries.start) + first / kBlockColumns;
    return values_in(first < queries.length ? *blocks.at<Block>(number, item.head) : *blocks.zeros<Block>());
  }

  __device__ __forceinline__ static RowValues values_in(QueryBlock& block) {
    RowValues rows;
    rows.huge_rows = block.huge_rows;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int row = lane_index() / 4 + 8 * h;
      rows.offset[h] = block.offset[row];
      rows.delta[h] = block.delta[row];
      rows.dropout_word[h] = block.dropout_words[row];
    }
    return rows;
  }

  __device__ __forceinline__ RowValues values_in(const QueryTerms& terms) const {
    RowValues rows{};
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int row = lane_index() / 4 + 8 * h;
      const float2 sums = sum_of_terms(terms.rows[row]);
      rows.offset[h] = -sums.x * (arguments.score_unit * kLog2E);
      rows.delta[h] = -sums.y;
      if ((terms.rows[row].values[3] & QueryTerms::kHuge) != 0) rows.huge_rows |= 1U << row;
    }
    return rows;
  }

  __device__ __forceinline__ void compute(int group, int warp) const {
    uint32_t step = 0;
    for (uint32_t n = 0; shared.items.wait(n); ++n) {
      const WorkItem& item = shared.items[n];
      const RowValues rows = read_row_values(item, warp);
      Fragment<kDim> grad_q;
      PackedFragment<kHeldColumns> held;
      shared.grad_out_ring.wait(n);
      hold(held, shared.grad_out, group * kGroupRows);
      if constexpr (kHeldColumns == kValueDim) shared.grad_out_ring.release(n);

      for (bool add = false, last = false; !last; add = true, ++step) {
        const Notes& notes = shared.notes[step % 4];
        Fragment<kKeys> grad_weights;
        Fragment<kKeys> scores;
        PackedFragment<kKeys> grad_scores;
        shared.streamed_ring.wait(2 * step);
        const uint32_t flags = notes.step.flags;
        VisibleBits<kKeys> visible;
        if (takes_masks(kVariant)) visible.template read<kQueries / kGroupRows>(arguments.mask, step, flags);
        last = agreed(flags & Step::kLast);
        const auto start_grad_weights = [&] {
          multiply<T>(grad_weights, held, rows_of(shared.grad_out, group * kGroupRows), rows_of(shared.v_of(step)));
        };
        const auto release_values = [&] {
          shared.streamed_ring.release(2 * step);
          if (kHeldColumns < kValueDim && last) shared.grad_out_ring.release(n);
        };
        if constexpr (!kScoresFirst) start_grad_weights();
        if (!add) shared.q_ring.wait(n);
        shared.streamed_ring.wait(2 * step + 1);
        multiply<T>(scores, rows_of(shared.q, group * kGroupRows), rows_of(shared.k_of(step)));
        if constexpr (kScoresFirst) {
          start_grad_weights();
          await_products<1>(scores);
        } else {
          await_products<1>(grad_weights);
          release_values();
          await_products<0>(scores);
        }
        if (kStagesApart && last) shared.q_ring.release(n);

        float factor = arguments.score_unit * kLog2E;
        if (agreed((flags & Step::kCut) != 0 || rows.huge_rows != 0)) {
          const ScoreBlock<false, kKeys> block{arguments, item, item.head, item.tile * kQueries + group * kGroupRows,
                                               notes.step.tile * kKeys};
          if (agreed(rows.huge_rows != 0)) {
            subtract_maxima(scores, block, rows.huge_rows);
            factor = kLog2E;
          }
          block.hide(scores);
        } else {
          hide_edges<false>(scores, Edges::of(flags), {kQueries, kKeys}, group * kGroupRows);
        }
        if (takes_masks(kVariant) && agreed(flags & Step::kMasked)) visible.hide(scores);
#pragma unroll
        for (int i = 0; i < scores.kSize; ++i) scores[i] = exp2f(fmaf(scores[i], factor, -rows.offset[half(i)]));
        if constexpr (kScoresFirst) {
          pin(scores);
          await_products<0>(grad_weights);
          release_values();
        }
        differentiate(grad_scores, scores, grad_weights, rows, notes);
        multiply<T>(grad_q, grad_scores, columns_of(shared.k_of(step)), add);
        await_products<0>(grad_q, grad_scores);
        shared.streamed_ring.release(2 * step + 1);
      }

      if constexpr (kStagesApart) {
        store_query_rows<T>(grad_q, shared.staged[warp], arguments, item, warp);
      } else {
        sync_warpgroup(group);
        store_over_queries(grad_q, item, warp);
        shared.q_ring.release(n);
      }
      shared.items.release(n);
    }
    if (elected()) await_stores_read();
  }

  /// The clamp keeps a probability at most 1 even if this product was rounded unlike the forward's.
  __device__ __forceinline__ void subtract_maxima(Fragment<kKeys>& scores, const ScoreBlock<false, kKeys>& block,
                                                  uint32_t huge_rows) const {
    const WorkItem& item = block.item;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const bool huge = (huge_rows >> (lane_index() / 4 + 8 * h) & 1U) != 0;
      const int64_t at = arguments.params.row_index(item.index, item.head, item.sequence.queries.start + block.row(h));
      const RowStatistics<float> statistics = huge ? arguments.sources.statistics[at] : RowStatistics<float>{};
      const float log_sum = subtracts_in_products(kVariant) ? statistics.log_sum : 0;  // or the offset has it
#pragma unroll
      for (int i = 0; i < scores.kSize; ++i) {
        if (half(i) != h) continue;
        scores[i] = __fmul_rn(scores[i], arguments.score_unit);
        if (huge) scores[i] = fminf(scores[i] - statistics.max, 0) - log_sum;
      }
    }
  }

  /// The gradient of the dot products, short of the factor scale * keep_scale.
  __device__ __forceinline__ void differentiate(PackedFragment<kKeys>& grad_scores, Fragment<kKeys>& weights,
                                                const Fragment<kKeys>& grad_weights, const RowValues& rows,
                                                const Notes& notes) const {
#pragma unroll
    for (int block = 0; block < kKeys / kBlockColumns; ++block) {
      Four<uint32_t> key_words{};
      if (drops<kVariant>(arguments)) key_words = notes.dropout_words[block].fours[threadIdx.x % 4];
#pragma unroll
      for (int i = 8 * block; i < 8 * block + 8; ++i) {
        const bool kept = !drops<kVariant>(arguments) ||
                          arguments.dropout.keeps(rows.dropout_word[half(i)], for_element(key_words, i));
        weights[i] *= (kept ? grad_weights[i] : 0) - rows.delta[half(i)];
      }
    }
    pack<T>(grad_scores, weights);
    pin(grad_scores);
  }

  /// Each warp stages its own rows where their queries were.
  __device__ __forceinline__ void store_over_queries(const Fragment<kDim>& grad_q, const WorkItem& item,
                                                     int warp) const {
    const float factor = arguments.scale * arguments.keep_scale;
    store_scaled<T>(shared.q, warp * kWarpRows, grad_q, 0, factor, factor);
    publish_shared_stores();
    __syncwarp();
    if (elected()) {
      store_tile(shared.q, query_place(arguments.grad_q, item).moved(warp * kWarpRows, 0), 0, warp * kWarpRows);
      ptx::cp_async_bulk_commit_group();
      await_stores_read();
    }
  }
};

}  // namespace clearhead::detail::hopper
