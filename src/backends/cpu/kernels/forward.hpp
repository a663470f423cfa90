// The forward pass: an online softmax over key tiles (Milakov and Gimelshein, 2018; Dao, 2023).
#pragma once

#include "backends/cpu/kernels.hpp"
#include "backends/cpu/kernels/remainders.hpp"
#include "backends/cpu/kernels/scores.hpp"

CLEARHEAD_BEGIN_TARGET

class Forward {
 public:
  Forward(const Params& params, int panel_blocks, WorkspaceCursor& cursor)
      : params_(&params),
        dropout_(params.dropout.rate),
        keys_(take_key_tile(cursor, width_of(params.key_dim))),
        values_(take_key_tile(cursor, width_of(params.value_dim))),
        scores_(params, cursor, /*with_slopes=*/false),
        weights_(kCellDepth == 1 ? scores_.values() : cursor.take<float>(kPatchSize / kCellDepth)),
        staging_(cursor.take<float>(int64_t{kBlockLanes} * greater(keys_.width.cells, values_.width.floats))),
        seen_(params, cursor),
        gatherer_(params, cursor) {
    for (int number = 0; number < panel_blocks; ++number) {
      blocks_[number] = {cursor.take<Lanes>(1),
                         cursor.take<float>(int64_t{kBlockLanes} * keys_.width.cells),
                         cursor.take<float>(int64_t{kBlockLanes} * values_.width.floats),
                         cursor.take<float>(kBlockLanes),
                         cursor.take<float>(kBlockLanes),
                         cursor.take<float>(kBlockLanes)};
    }
  }

  void run(const ForwardJob& job, int worker) {
    while (const std::optional<Panel> panel = job.queue->next(worker)) {
      for (int number = 0; number < panel->block_count; ++number) {
        start_block(panel->unit, panel->block(number), blocks_[number]);
      }
      prefetch_for_panel(job, *panel);
      if (!gathers(*params_)) {
        walk_tiles(*panel);
      } else if (panel->block_count > 0) {
        walk_gathered_tiles(panel->unit, blocks_[0]);
      }
      for (int number = 0; number < panel->block_count; ++number) {
        finish_block(panel->unit, blocks_[number], job.tensors);
      }
      if (panel->leads) clear_unused_rows(panel->unit, job.tensors);
    }
  }

 private:
  struct RunningBlock {
    Lanes* lanes;
    float* queries;  // [cell][lane]
    float* out;      // [column][lane], not yet normalised
    float* max;
    float* sum;
    float* rounded_sum;  // normalises the output, or the weights' rounding would multiply what the values share
  };

  void prefetch_for_panel(const ForwardJob& job, const Panel& panel) {
    const Params& params = *params_;
    prefetcher_.start_panel();
    if (const std::optional<Panel> next = job.queue->likely_after(panel)) {
      prefetcher_.add_key_tile(params, next->unit, next->tiles.begin);
      prefetcher_.add_queries(params, params.q, params.key_dim, *next);
    }
    prefetcher_.add_queries(params, job.tensors.out, params.value_dim, panel);
    prefetcher_.keep_for_panel();
  }

  void start_block(const Unit& unit, const Block& block, const RunningBlock& running) {
    describe_lanes(*params_, unit, block, *running.lanes);
    read_block(*params_, params_->q, keys_.width, unit, *running.lanes, 0, staging_);
    transpose_block(staging_, keys_.width, *running.lanes, running.queries);
    fill(running.out, kBlockLanes * values_.width.floats, 0);
    fill(running.max, kBlockLanes, kHidden);
    fill(running.sum, kBlockLanes, 0);
    fill(running.rounded_sum, kBlockLanes, 0);
  }

  void walk_tiles(const Panel& panel) {
    const int end = panel.tiles.end;
    seen_.find(panel.unit, panel.queries());
    for (int tile = seen_.next(panel.tiles.begin, end), next = 0; tile < end; tile = next) {
      next = seen_.next(tile + 1, end);
      prefetcher_.start_tile();
      if (next < end) prefetcher_.add_key_tile(*params_, panel.unit, next);
      visit_tile(panel, panel.unit.keys_of(tile));
    }
  }

  void walk_gathered_tiles(const Unit& unit, const RunningBlock& running) {
    gatherer_.gather(unit, running.lanes->block);
    for (int number = 0; number < gatherer_.tiles(); ++number) {
      const GatheredTile tile = gatherer_.tile(number);
      read_tile(unit, keys_in(tile));
      visit_patch(unit, running, patch_of(tile, prefetcher_));
    }
  }

  void visit_tile(const Panel& panel, Range keys) {
    bool tile_read = false;
    for (int number = 0; number < panel.block_count; ++number) {
      const Patch patch = patch_of(*params_, panel.unit, *blocks_[number].lanes, keys, prefetcher_);
      if (patch.rows == 0) continue;
      if (!tile_read) read_tile(panel.unit, {keys});
      tile_read = true;
      visit_patch(panel.unit, blocks_[number], patch);
    }
  }

  void read_tile(const Unit& unit, TileKeys keys) {
    read_key_tile(*params_, params_->k, unit, keys, keys_);
    read_key_tile(*params_, params_->v, unit, keys, values_);
    regroup_key_tile(keys, values_);
  }

  void visit_patch(const Unit& unit, const RunningBlock& running, const Patch& patch) {
    const Lanes& lanes = *running.lanes;
    scores_.compute(unit, lanes, running.queries, keys_, patch);
    if (params_->dropout.rate > 0) {
      update_softmax<true>(running, patch.rows, key_words_.of(unit, lanes, patch));
    } else {
      update_softmax<false>(running, patch.rows, nullptr);
    }
    sum_over_keys(values_, weights_, patch, lanes, running.out, AddToRescaled{rescale_.data()});
  }

  /// Turns the scores into weights relative to the new maximum, and finds how much the old sums shrink.
  template <bool kDropout>
  void update_softmax(const RunningBlock& running, int rows, const uint32_t* key_words) {
    float* const weights = weights_;
    const Words threshold = splat_word(dropout_.threshold);
    for (int lane = 0; lane < running.lanes->padded; lane += kLanes) {
      const float* scores = scores_.values() + lane;
      const Floats old_max = load(running.max + lane);
      Floats max = old_max;
      for (const float* at = scores; at < scores + rows * kBlockLanes; at += 4 * kBlockLanes) {
        max = larger(max, larger(larger(load(at), load(at + kBlockLanes)),
                                 larger(load(at + 2 * kBlockLanes), load(at + 3 * kBlockLanes))));
      }
      const Floats shift = select(max == splat(kHidden), zeros(), max);

      const Words query_words = kDropout ? load(&running.lanes->query_word[lane]) : threshold;
      Floats sum = zeros();
      Floats rounded_sum = zeros();
      for (int row = 0; row < rows; row += 2) {
        Floats first = exponential(load(scores + row * kBlockLanes) - shift);
        Floats second = exponential(load(scores + (row + 1) * kBlockLanes) - shift);
        sum = sum + (first + second);
        rounded_sum = add_rounded(first, second, rounded_sum);
        if constexpr (kDropout) {
          first = kept(first, query_words, key_words[row], threshold);
          second = kept(second, query_words, key_words[row + 1], threshold);
        }
        store_down(weights, kBlockLanes, row, lane, first, second);
      }

      const Floats rescale = exponential(old_max - shift);
      store(&rescale_[lane], rescale);
      store(running.max + lane, max);
      store(running.sum + lane, mul_add(load(running.sum + lane), rescale, sum));
      store(running.rounded_sum + lane, mul_add(load(running.rounded_sum + lane), rescale, rounded_sum));
    }
  }

  void finish_block(const Unit& unit, const RunningBlock& running, const ForwardTensors& tensors) {
    const Lanes& lanes = *running.lanes;
    ByLane<float> factors{};
    LaneSet see_nothing = 0;
    for (int lane = 0; lane < lanes.count; ++lane) {
      const float sink = head_value(params_->sinks, unit.index, lanes.head[lane], kHidden);
      const FinishedRow<float> row = finish_row(running.max[lane], running.sum[lane], sink);
      write_statistics(tensors, row_index_of(*params_, unit, lanes, lane), row);
      factors[lane] = row.normaliser * static_cast<float>(dropout_.keep_scale);
      if (running.sum[lane] == 0) {
        see_nothing |= LaneSet{1} << lane;
      } else {
        factors[lane] *= running.sum[lane] / running.rounded_sum[lane];
      }
    }
    if (params_->deterministic) clear_signs_of_zeros(running);
    write_block(*params_, tensors.out, values_.width, unit, lanes, see_nothing, running.out, factors, staging_);
    if (tensors.remainders.data == nullptr) return;
    for (int lane = 0; lane < lanes.count; ++lane) {
      if (running.sum[lane] == 0) continue;
      write_remainders(query_row(*params_, tensors.out, params_->value_dim, unit, lanes.head[lane], lanes.query[lane]),
                       values_.width, staging_ + lane * values_.width.floats, factors[lane],
                       tensors.remainders.row(row_index_of(*params_, unit, lanes, lane)), running.out);
    }
  }

  /// A sum that underflowed to -0 turns into +0 with the next tile, even one that only other lanes see.
  void clear_signs_of_zeros(const RunningBlock& running) const {
    for (int column = 0; column < values_.width.size; ++column) {
      float* const sums = running.out + column * kBlockLanes;
      for (int lane = 0; lane < running.lanes->padded; lane += kLanes) store(sums + lane, load(sums + lane) + zeros());
    }
  }

  void clear_unused_rows(const Unit& unit, const ForwardTensors& tensors) const {
    const Extent& queries = unit.sequence.queries;
    for (int head = unit.heads.begin; head < unit.heads.end; ++head) {
      for (int query = queries.length; query < queries.slots; ++query) {
        write_zeros(query_row(*params_, tensors.out, params_->value_dim, unit, head, query));
        write_statistics(tensors, params_->row_index(unit.index, head, queries.start + query),
                         finish_row(kHidden, 0.0F, kHidden));
      }
    }
  }

  /// Also clears the row's remainders.
  static void write_statistics(const ForwardTensors& tensors, int64_t index, const FinishedRow<float>& row) {
    std::fill_n(tensors.remainders.row(index), tensors.remainders.pitch, 0);
    static_cast<float*>(tensors.lse)[index] = row.lse;
    static_cast<RowStatistics<float>*>(tensors.statistics)[index] = row.statistics;
  }

  const Params* params_;
  DropoutRule dropout_;
  KeyTile keys_;
  KeyTile values_;
  Scores scores_;
  float* weights_;
  float* staging_;
  SeenTiles seen_;
  Gatherer gatherer_;
  std::array<RunningBlock, kMaxPanelBlocks> blocks_{};
  ByLane<float> rescale_{};
  KeyWords key_words_;
  Prefetcher prefetcher_;
};

CLEARHEAD_END_TARGET
