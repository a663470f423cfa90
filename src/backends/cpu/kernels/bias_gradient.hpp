// The bias's gradient, in a pass of its own. A worker owns a region of it, and recomputes in a fixed order every score
// that is broadcast from there. So it needs no atomics and no temporary of the scores' size.
#pragma once

#include "backends/cpu/bias_dimension.hpp"
#include "backends/cpu/kernels.hpp"
#include "backends/cpu/kernels/score_gradients.hpp"

CLEARHEAD_BEGIN_TARGET

class BiasGradient {
 public:
  BiasGradient(const Params& params, int /*panel_blocks*/, WorkspaceCursor& cursor)
      : params_(&params),
        dropout_(params.dropout.rate),
        reader_(params, cursor),
        saved_(reader_.take_block(cursor)),
        keys_(take_key_tile(cursor, width_of(params.key_dim))),
        values_(take_key_tile(cursor, width_of(params.value_dim))),
        scores_(params, cursor, /*with_slopes=*/false),
        grad_weights_(cursor.take<float>(kPatchSize)),
        sums_(cursor.take<float>(int64_t{kRegionKeys} * kBlockLanes)) {}

  void run(const BiasGradientJob& job, int /*worker*/) {
    const ScoreTensor& grad = job.tensors.grad_bias;
    const BiasDimension keys{params_->keys.rows, kRegionKeys, /*broadcast=*/false};
    const BiasDimension queries{params_->queries.rows, kBlockLanes, grad.query_stride == 0};
    const BiasDimension heads{params_->queries.heads, 1, grad.head_stride == 0};
    const BiasDimension sequences{params_->batch, 1, grad.batch_stride == 0};
    const int64_t regions = int64_t{keys.parts()} * queries.parts() * heads.parts() * sequences.parts();
    for (int64_t number = (*job.next_region)++; number < regions; number = (*job.next_region)++) {
      // Regions that follow one another read the same keys.
      const Region region{queries.take_part(number), keys.take_part(number), heads.take_part(number),
                          sequences.take_part(number)};
      fill(sums_, round_up(region.keys.size(), kTileKeys) * kBlockLanes, 0);
      for (int sequence = region.sequences.begin; sequence < region.sequences.end; ++sequence) {
        for (int head = region.heads.begin; head < region.heads.end; ++head)
          add_head(job.tensors, region, sequence, head);
      }
      write_region(grad, region);
    }
  }

 private:
  static constexpr int kRegionKeys = 16 * kTileKeys;

  struct Region {
    Range queries;
    Range keys;
    Range heads;
    Range sequences;
  };

  void add_head(const BackwardTensors& tensors, const Region& region, int sequence, int head) {
    const Unit unit(*params_, sequence, head / params_->group());
    const int query_end = lesser(region.queries.end, unit.sequence.queries.length);
    for (int query = region.queries.begin; query < query_end; query += kBlockLanes) {
      const Range queries{query, lesser(query + kBlockLanes, query_end)};
      const Range seen = unit.visibility.keys_of_any(queries);
      const Range tiles =
          Range{greater(seen.begin, region.keys.begin), lesser(seen.end, region.keys.end)}.tiles(kTileKeys);
      if (tiles.empty()) continue;
      reader_.read(tensors, unit, {queries, {head, head + 1}}, saved_, prefetcher_);
      for (int tile = tiles.begin; tile < tiles.end; ++tile) {
        const Range keys = unit.keys_of(tile);

        prefetcher_.start_tile();
        prefetcher_.add_key_tile(*params_, unit, tile + 1);
        add_tile(unit, keys, sums_ + (keys.begin - region.keys.begin) * kBlockLanes);
      }
    }
  }

  void add_tile(const Unit& unit, Range keys, float* sums) {
    const Lanes& lanes = *saved_.lanes;
    const Patch patch = patch_of(*params_, unit, lanes, keys, prefetcher_);
    if (patch.rows == 0) return;
    read_key_tile(*params_, params_->k, unit, {keys}, keys_);
    read_key_tile(*params_, params_->v, unit, {keys}, values_);
    scores_.compute(unit, lanes, saved_.queries.transposed, keys_, patch);
    multiply_keys_by_block(values_, saved_.grad_out.transposed, patch, lanes, grad_weights_, Set{});
    if (params_->dropout.rate > 0) {
      add_gradients<true>(patch, key_words_.of(unit, lanes, patch), sums + patch.tile_row * kBlockLanes);
    } else {
      add_gradients<false>(patch, nullptr, sums + patch.tile_row * kBlockLanes);
    }
  }

  template <bool kDropout>
  void add_gradients(const Patch& patch, const uint32_t* key_words, float* sums) const {
    const float* const scores = scores_.values();
    const float* const grad_weights = grad_weights_;
    for (int lane = 0, rows = patch.keys.size(); lane < saved_.lanes->padded; lane += kLanes) {
      const LaneGradients<kDropout> gradients(saved_, lane, dropout_);
      for (int row = 0, at = lane; row < rows; ++row, at += kBlockLanes) {
        store(sums + at,
              load(sums + at) + gradients(load(scores + at), load(grad_weights + at), key_words, row).gradient);
      }
    }
  }

  void write_region(const ScoreTensor& grad, const Region& region) {
    const Range keys = region.keys;
    const Range queries = grad.query_stride == 0 ? Range{0, 1} : region.queries;
    float* const by_query = grad_weights_;  // [lane][key of the tile]
    for (int key = keys.begin; key < keys.end; key += kTileKeys) {
      transpose(sums_ + (key - keys.begin) * kBlockLanes, kBlockLanes, kTileKeys, kBlockLanes, by_query, kTileKeys);
      if (grad.query_stride == 0) sum_into_first_row(by_query);
      for (int query = queries.begin; query < queries.end; ++query) {
        write_floats(score_row(grad, grad.dtype, region.sequences.begin, region.heads.begin, query,
                               {key, lesser(key + kTileKeys, keys.end)}),
                     by_query + (query - queries.begin) * kTileKeys, 1);
      }
    }
  }

  static void sum_into_first_row(float* by_query) {
    for (int key = 0; key < kTileKeys; key += kLanes) {
      Floats sum = zeros();
      for (int lane = 0; lane < kBlockLanes; ++lane) sum = sum + load(by_query + lane * kTileKeys + key);
      store(by_query + key, sum);
    }
  }

  const Params* params_;
  DropoutRule dropout_;
  BlockReader reader_;
  SavedBlock saved_;
  KeyTile keys_;
  KeyTile values_;
  Scores scores_;
  float* grad_weights_;
  float* sums_;  // [key of the region][lane]
  KeyWords key_words_;
  Prefetcher prefetcher_;
};

CLEARHEAD_END_TARGET
