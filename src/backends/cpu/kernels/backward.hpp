// The backward pass: five products for each patch, with the probabilities rebuilt from the saved statistics.
//
// A panel owns its queries' gradients. A key tile's gradients pass from panel to panel and take in one block after
// another, from the unit's last to its first. So they have the same bits for any panel size and number of threads.
#pragma once

#include "backends/cpu/kernels.hpp"
#include "backends/cpu/kernels/cancellation.hpp"
#include "backends/cpu/kernels/score_gradients.hpp"
#include "core/settled_delta.hpp"

CLEARHEAD_BEGIN_TARGET

class Backward {
 public:
  Backward(const Params& params, int panel_blocks, WorkspaceCursor& cursor)
      : params_(&params),
        dropout_(params.dropout.rate),
        reader_(params, cursor),
        keys_(take_key_tile(cursor, width_of(params.key_dim))),
        values_(take_key_tile(cursor, width_of(params.value_dim))),
        scores_(params, cursor, /*with_slopes=*/true),
        grad_weights_(cursor.take<float>(kPatchSize)),
        weights_across_(cells_or(scores_.values(), cursor)),
        grad_dots_across_(cells_or(grad_weights_, cursor)),
        grad_dots_down_(cells_or(grad_weights_, cursor)),
        grad_keys_(cursor.take<float>(int64_t{kTileKeys} * keys_.width.floats)),
        grad_values_(cursor.take<float>(int64_t{kTileKeys} * values_.width.floats)),
        seen_(params, cursor),
        gatherer_(params, cursor) {
    for (int number = 0; number < panel_blocks; ++number) {
      blocks_[number] = reader_.take_block(cursor);
      grad_queries_[number] = cursor.take<float>(int64_t{kBlockLanes} * keys_.width.floats);
    }
  }

  void run(const BackwardJob& job, int worker) {
    while (const std::optional<Panel> panel = job.queue->next(worker)) {
      for (int number = 0; number < panel->block_count; ++number) start_block(job, *panel, number);
      prefetch_for_panel(job, *panel);
      if (gathers(*params_)) {
        walk_gathered_tiles(job, *panel);
      } else {
        walk_tiles(job, *panel);
      }
      job.queue->finish_all_tiles(*panel);
      ByLane<float> factors{};
      factors.fill(static_cast<float>(params_->scale));
      for (int number = 0; number < panel->block_count; ++number) {
        const SavedBlock& saved = blocks_[number];
        write_block(*params_, job.tensors.grad_q, keys_.width, panel->unit, *saved.lanes, saved.see_nothing,
                    grad_queries_[number], factors, reader_.staging());
      }
      if (panel->leads) clear_unused_rows(panel->unit, job.tensors);
    }
  }

 private:
  /// Floats become cells in place; pairs need room of their own.
  static float* cells_or(float* in_place, WorkspaceCursor& cursor) {
    return kCellDepth == 1 ? in_place : cursor.take<float>(kPatchSize / kCellDepth);
  }

  void start_block(const BackwardJob& job, const Panel& panel, int number) {
    SavedBlock& saved = blocks_[number];
    reader_.read(job.tensors, panel.unit, panel.block(number), saved, prefetcher_);
    fill(grad_queries_[number], kBlockLanes * keys_.width.floats, 0);
    if (gathers(*params_)) gatherer_.gather(panel.unit, saved.lanes->block);
    if (settles_deltas(*params_) && may_cancel(job.tensors, panel.unit, *saved.lanes)) {
      settle_deltas(job.tensors, panel.unit, saved);
    }
    if (job.deltas == nullptr) return;
    // A row that sees nothing still hands its LSE's gradient to the sink.
    const auto* grad_lse = static_cast<const float*>(job.tensors.grad_lse);
    for (int lane = 0; lane < saved.lanes->count; ++lane) {
      const int64_t index = row_index_of(*params_, panel.unit, *saved.lanes, lane);
      const bool sink_only = ((saved.see_nothing >> lane) & 1U) != 0 && grad_lse != nullptr;
      job.deltas[index] = sink_only ? -grad_lse[index] : saved.delta[lane];
    }
  }

  /// Leaves the block's tiles in `seen_`.
  bool may_cancel(const BackwardTensors& tensors, const Unit& unit, const Lanes& lanes) {
    if (gathers(*params_)) return true;  // a sample of all keys says nothing of a chosen few
    seen_.find(unit, lanes.block.queries);
    const Range keys = seen_.narrow(lanes.keys_of_any);
    return output_is_long(*params_, tensors.out, unit, lanes, keys, grad_values_) ||
           keys_share_an_offset(*params_, unit, keys, grad_keys_);
  }

  void settle_deltas(const BackwardTensors& tensors, const Unit& unit, const SavedBlock& saved) {
    const Params& params = *params_;
    const Lanes& lanes = *saved.lanes;
    ByLane<float> sums{};
    const auto add = [&](TileKeys keys, const Patch& patch) {
      if (patch.rows == 0) return;
      read_key_tile(params, params.k, unit, keys, keys_);
      read_key_tile(params, params.v, unit, keys, values_);
      scores_.compute(unit, lanes, saved.queries.transposed, keys_, patch);
      multiply_keys_by_block(values_, saved.grad_out.transposed, patch, lanes, grad_weights_, Set{});
      if (params.dropout.rate > 0) {
        sum_gradients<true>(saved, patch.rows, key_words_.of(unit, lanes, patch), sums);
      } else {
        sum_gradients<false>(saved, patch.rows, nullptr, sums);
      }
    };
    for (int number = 0; number < gatherer_.tiles(); ++number) {
      const GatheredTile tile = gatherer_.tile(number);
      add(keys_in(tile), patch_of(tile, prefetcher_));
    }
    const Range tiles = gathers(params) ? Range{} : lanes.keys_of_any.tiles(kTileKeys);
    for (int tile = seen_.next(tiles.begin, tiles.end); tile < tiles.end; tile = seen_.next(tile + 1, tiles.end)) {
      add({unit.keys_of(tile)}, patch_of(params, unit, lanes, unit.keys_of(tile), prefetcher_));
    }
    const auto* grad_lse = static_cast<const float*>(tensors.grad_lse);
    for (int lane = 0; lane < lanes.count; ++lane) {
      if (((saved.see_nothing >> lane) & 1U) != 0) continue;
      saved.delta[lane] = settled_delta(
          saved.delta[lane], sums[lane], grad_lse == nullptr ? 0 : grad_lse[row_index_of(params, unit, lanes, lane)],
          head_value(params.sinks, unit.index, lanes.head[lane], kHidden), {saved.max[lane], saved.log_sum[lane]});
    }
  }

  template <bool kDropout>
  void sum_gradients(const SavedBlock& saved, int rows, const uint32_t* key_words, ByLane<float>& sums) const {
    for (int lane = 0; lane < saved.lanes->padded; lane += kLanes) {
      const LaneGradients<kDropout> gradients(saved, lane, dropout_);
      Floats sum = zeros();
      for (int row = 0; row < rows; ++row) {
        const int at = row * kBlockLanes + lane;
        sum = sum + gradients(load(scores_.values() + at), load(grad_weights_ + at), key_words, row).gradient;
      }
      store(&sums[lane], load(&sums[lane]) + sum);
    }
  }

  float* shared_sums(const BackwardJob& job, const Panel& panel, int key) const {
    return job.key_sums + (panel.sums_row + key) * (params_->key_dim + params_->value_dim);
  }

  void prefetch_for_panel(const BackwardJob& job, const Panel& panel) {
    const Params& params = *params_;
    prefetcher_.start_panel();
    if (const std::optional<Panel> next = job.queue->likely_after(panel)) {
      prefetcher_.add_key_tile(params, next->unit, next->tiles.begin);
      prefetcher_.add_queries(params, job.tensors.out, params.value_dim, *next);
      prefetcher_.add_queries(params, job.tensors.grad_out, params.value_dim, *next);
      prefetcher_.add_queries(params, params.q, params.key_dim, *next);
    }
    prefetcher_.add_queries(params, job.tensors.grad_q, params.key_dim, panel);
    prefetcher_.keep_for_panel();
  }

  void prefetch_for_tile(const BackwardJob& job, const Panel& panel, int tile, int next) {
    const Params& params = *params_;
    prefetcher_.start_tile();
    if (next < panel.tiles.end) {
      prefetcher_.add_key_tile(params, panel.unit, next);
      if (panel.inherited.contains(next)) {
        const Range keys = panel.unit.keys_of(next);
        const int row_bytes = (params.key_dim + params.value_dim) * static_cast<int>(sizeof(float));
        prefetcher_.add(shared_sums(job, panel, keys.begin), row_bytes, keys.size(), row_bytes);
      }
    }
    if (!panel.passed_on.contains(tile)) {
      prefetcher_.add_keys(params, job.tensors.grad_v, params.value_dim, panel.unit, tile);
      prefetcher_.add_keys(params, job.tensors.grad_k, params.key_dim, panel.unit, tile);
    }
  }

  /// A tile that the Mask hides is skipped, unless the panel has to start its sums or to write them out.
  int next_tile(const Panel& panel, int tile) const {
    if (!panel.inherited.contains(tile) || !panel.passed_on.contains(tile)) return tile;
    return seen_.next(tile, lesser(panel.inherited.end, panel.passed_on.end));
  }

  void walk_tiles(const BackwardJob& job, const Panel& panel) {
    seen_.find(panel.unit, panel.queries());
    for (int tile = next_tile(panel, panel.tiles.begin), next = 0; tile < panel.tiles.end; tile = next) {
      next = next_tile(panel, tile + 1);
      if (params_->mask_lists.given()) job.queue->finish_tile(panel, tile - 1);
      start_tile(job, panel, tile);
      prefetch_for_tile(job, panel, tile, next);
      visit_tile(panel, panel.unit.keys_of(tile));
      finish_tile(job, panel, tile);
    }
  }

  /// The unit's sums stay in shared memory from its first panel to its last, and only the adding takes turns.
  void walk_gathered_tiles(const BackwardJob& job, const Panel& panel) {
    const Params& params = *params_;
    const int keys = panel.unit.sequence.keys.length;
    if (panel.leads) std::fill(shared_sums(job, panel, 0), shared_sums(job, panel, keys), 0.0F);
    for (int number = 0; panel.block_count > 0 && number < gatherer_.tiles(); ++number) {
      job.queue->finish_tile(panel, gatherer_.first_key_of(number) / kTileKeys - 1);
      const GatheredTile tile = gatherer_.tile(number);
      const Patch patch = patch_of(tile, prefetcher_);
      fill(grad_keys_, patch.rows * keys_.width.floats, 0);
      fill(grad_values_, patch.rows * values_.width.floats, 0);
      read_tile(panel.unit, keys_in(tile));
      visit_patch(panel.unit, 0, patch);
      job.queue->wait_for_turn(panel, tile.keys.back() / kTileKeys);
      for (int row = 0; row < patch.keys.size(); ++row) {
        float* sums = shared_sums(job, panel, tile.keys[row]);
        add_to(sums, grad_keys_ + row * keys_.width.floats, params.key_dim);
        add_to(sums + params.key_dim, grad_values_ + row * values_.width.floats, params.value_dim);
      }
    }
    if (panel.first_block > 0 || keys == 0) return;
    job.queue->wait_for_turn(panel, (keys - 1) / kTileKeys);
    for (int key = 0; key < keys; ++key) {
      const float* sums = shared_sums(job, panel, key);
      write_key_gradients(job.tensors, panel.unit, key, sums, sums + params.key_dim);
    }
  }

  static void add_to(float* sums, const float* terms, int count) {
    for (int at = 0; at < count; ++at) sums[at] += terms[at];
  }

  void write_key_gradients(const BackwardTensors& tensors, const Unit& unit, int key, const float* grad_key,
                           const float* grad_value) const {
    const Params& params = *params_;
    write_floats(key_row(params, tensors.grad_k, params.key_dim, unit, key), grad_key,
                 static_cast<float>(params.scale));
    write_floats(key_row(params, tensors.grad_v, params.value_dim, unit, key), grad_value,
                 static_cast<float>(dropout_.keep_scale));
  }

  void start_tile(const BackwardJob& job, const Panel& panel, int tile) {
    const Range keys = panel.unit.keys_of(tile);
    const Width& key_width = keys_.width;
    const Width& value_width = values_.width;
    int row = 0;
    if (panel.inherited.contains(tile)) {
      job.queue->wait_for_turn(panel, tile);
      for (; row < keys.size(); ++row) {
        float* sums = shared_sums(job, panel, keys.begin + row);
        read_floats({sums, DType::float32, 1, key_width.size}, grad_keys_ + row * key_width.floats, key_width.floats);
        read_floats({sums + key_width.size, DType::float32, 1, value_width.size},
                    grad_values_ + row * value_width.floats, value_width.floats);
      }
    }
    const int fresh_rows = round_up(keys.size(), kRowStep) - row;
    fill(grad_keys_ + row * key_width.floats, fresh_rows * key_width.floats, 0);
    fill(grad_values_ + row * value_width.floats, fresh_rows * value_width.floats, 0);
  }

  void finish_tile(const BackwardJob& job, const Panel& panel, int tile) {
    const Params& params = *params_;
    const Range keys = panel.unit.keys_of(tile);
    for (int key = keys.begin; key < keys.end; ++key) {
      const float* grad_key = grad_keys_ + (key - keys.begin) * keys_.width.floats;
      const float* grad_value = grad_values_ + (key - keys.begin) * values_.width.floats;
      if (panel.passed_on.contains(tile)) {
        float* sums = shared_sums(job, panel, key);
        write_floats({sums, DType::float32, 1, params.key_dim}, grad_key, 1);
        write_floats({sums + params.key_dim, DType::float32, 1, params.value_dim}, grad_value, 1);
      } else {
        write_key_gradients(job.tensors, panel.unit, key, grad_key, grad_value);
      }
    }
    job.queue->finish_tile(panel, tile);
  }

  void visit_tile(const Panel& panel, Range keys) {
    bool tile_read = false;
    for (int number = panel.block_count - 1; number >= 0; --number) {
      const Patch patch = patch_of(*params_, panel.unit, *blocks_[number].lanes, keys, prefetcher_);
      if (patch.rows == 0) continue;
      if (!tile_read) read_tile(panel.unit, {keys});
      tile_read = true;
      visit_patch(panel.unit, number, patch);
    }
  }

  void read_tile(const Unit& unit, TileKeys keys) {
    read_key_tile(*params_, params_->k, unit, keys, keys_);
    read_key_tile(*params_, params_->v, unit, keys, values_);
    regroup_key_tile(keys, keys_);
  }

  void visit_patch(const Unit& unit, int number, const Patch& patch) {
    const SavedBlock& saved = blocks_[number];
    const Lanes& lanes = *saved.lanes;
    scores_.compute(unit, lanes, saved.queries.transposed, keys_, patch);
    multiply_keys_by_block(values_, saved.grad_out.transposed, patch, lanes, grad_weights_, Set{});
    if (params_->dropout.rate > 0) {
      differentiate<true>(saved, patch.rows, key_words_.of(unit, lanes, patch));
    } else {
      differentiate<false>(saved, patch.rows, nullptr);
    }
    add_over_lanes(weights_across_, saved.grad_out.down, values_.width, patch, lanes, grad_values_);
    add_over_lanes(grad_dots_across_, saved.queries.down, keys_.width, patch, lanes, grad_keys_);
    sum_over_keys(keys_, grad_dots_down_, patch, lanes, grad_queries_[number], Add{});
  }

  /// From scores and the weights' gradients to weights and the dot products' gradients, less their constant factors.
  template <bool kDropout>
  void differentiate(const SavedBlock& saved, int rows, const uint32_t* key_words) {
    const float* const scores = scores_.values();
    const float* const slopes = scores_.slopes();
    const float* const grad_weights = grad_weights_;
    float* const weights_across = weights_across_;
    float* const grad_dots_across = grad_dots_across_;
    float* const grad_dots_down = grad_dots_down_;
    for (int lane = 0; lane < saved.lanes->padded; lane += kLanes) {
      const LaneGradients<kDropout> gradients(saved, lane, dropout_);
      for (int row = 0; row < rows; row += 2) {
        const int at = row * kBlockLanes + lane;
        const int below = at + kBlockLanes;
        ScoreGradient first = gradients(load(scores + at), load(grad_weights + at), key_words, row);
        ScoreGradient second = gradients(load(scores + below), load(grad_weights + below), key_words, row + 1);
        if (slopes != nullptr) {
          first.gradient = first.gradient * load(slopes + at);
          second.gradient = second.gradient * load(slopes + below);
        }
        store_across(weights_across, kLaneCells, row, lane, first.weight, second.weight);
        store_across(grad_dots_across, kLaneCells, row, lane, first.gradient, second.gradient);
        if constexpr (kCellDepth > 1)
          store_down(grad_dots_down, kBlockLanes, row, lane, first.gradient, second.gradient);
      }
    }
  }

  void clear_unused_rows(const Unit& unit, const BackwardTensors& tensors) const {
    const Params& params = *params_;
    for (int head = unit.heads.begin; head < unit.heads.end; ++head) {
      for (int query = unit.sequence.queries.length; query < unit.sequence.queries.slots; ++query) {
        write_zeros(query_row(params, tensors.grad_q, params.key_dim, unit, head, query));
      }
    }
    for (int key = unit.sequence.keys.length; key < unit.sequence.keys.slots; ++key) {
      write_zeros(key_row(params, tensors.grad_k, params.key_dim, unit, key));
      write_zeros(key_row(params, tensors.grad_v, params.value_dim, unit, key));
    }
  }

  const Params* params_;
  DropoutRule dropout_;
  BlockReader reader_;
  KeyTile keys_;
  KeyTile values_;
  Scores scores_;
  float* grad_weights_;
  float* weights_across_;
  float* grad_dots_across_;
  float* grad_dots_down_;
  float* grad_keys_;    // [key of the tile][column]
  float* grad_values_;  // likewise
  SeenTiles seen_;
  Gatherer gatherer_;
  std::array<SavedBlock, kMaxPanelBlocks> blocks_{};
  std::array<float*, kMaxPanelBlocks> grad_queries_{};  // [column][lane]
  KeyWords key_words_;
  Prefetcher prefetcher_;
};

CLEARHEAD_END_TARGET
