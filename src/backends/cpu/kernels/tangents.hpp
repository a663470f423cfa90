// The sweeps that give tangents. core/tangent_math.hpp has the formulas.
#pragma once

#include <numeric>

#include "backends/cpu/kernels/dual_patch.hpp"
#include "backends/cpu/tangents.hpp"

CLEARHEAD_BEGIN_TARGET

class Tangents {
 public:
  Tangents(TangentJob& job, WorkspaceCursor& cursor)
      : job_(&job),
        params_(&job.params),
        tensors_(&job.tensors),
        patch_(job.params, job.tensors, cursor),
        key_sums_(cursor.take<float>(int64_t{kBlockLanes} * greater(patch_.key_width.floats, kTileKeys))),
        value_sums_(cursor.take<float>(int64_t{kBlockLanes} * patch_.value_width.floats)),
        staging_(
            cursor.take<float>(int64_t{kBlockLanes} * greater(patch_.key_width.floats, patch_.value_width.floats))) {}

  /// A unit has a piece for each block or tile, and one more for its unused rows.
  void sweep_rows(bool over_keys) {
    const Params& params = *params_;
    int64_t piece = job_->next_piece++;
    int64_t first = 0;
    for (int index = 0; index < params.batch + (params.packed ? 1 : 0); ++index) {
      for (int key_head = 0; key_head < params.keys.heads; ++key_head) {
        const Unit unit(params, index, key_head);
        const int64_t count = over_keys ? ceil_div(unit.sequence.keys.length, kTileKeys) : unit.block_count();
        for (; piece <= first + count; piece = job_->next_piece++) {
          if (piece == first + count) {
            over_keys ? clear_unused_keys(unit) : clear_unused_queries(unit);
          } else if (over_keys) {
            write_tile(unit, static_cast<int>(piece - first));
          } else {
            write_block(unit, unit.block(first + count - 1 - piece));
          }
        }
        first += count + 1;
      }
    }
  }

  /// A piece is a patch of the result.
  void sweep_bias() {
    const Params& params = *params_;
    const ScoreTensor& result = tensors_->gradients.bias;
    const int tiles = ceil_div(params.keys.rows, kTileKeys);
    const int blocks = ceil_div(params.queries.rows, kBlockLanes);
    const int64_t count = tiles * entries_along(blocks, result.query_stride) *
                          entries_along(params.queries.heads, result.head_stride) *
                          entries_along(params.batch, result.batch_stride);
    for (int64_t piece = job_->next_piece++; piece < count; piece = job_->next_piece++) {
      const int tile = take_dimension(piece, tiles, 1).begin;
      const Range own_blocks = take_dimension(piece, blocks, result.query_stride);
      const Range heads = take_dimension(piece, params.queries.heads, result.head_stride);
      const Range sequences = take_dimension(piece, params.batch, result.batch_stride);
      fill(key_sums_, kPatchSize, 0);
      for (int index = sequences.begin; index < sequences.end; ++index) {
        for (int head = heads.begin; head < heads.end; ++head) {
          add_grad_scores({params, index, head / params.group()}, head, own_blocks, tile);
        }
      }
      write_bias(sequences.begin, heads.begin, own_blocks.begin * kBlockLanes, tile * kTileKeys);
    }
  }

 private:
  Patch patch_at(const Unit& unit, int tile) {
    return patch_of(*params_, unit, patch_.lanes, unit.keys_of(tile), prefetcher_);
  }

  template <class Visit>
  void for_patches_of_block(const Unit& unit, Visit visit) {
    const Range tiles = patch_.lanes.keys_of_any.tiles(kTileKeys);
    for (int tile = tiles.begin; tile < tiles.end; ++tile) {
      const Patch patch = patch_at(unit, tile);
      if (patch.rows == 0) continue;
      patch_.read_keys(unit, tile);
      patch_.multiply_rows(unit, patch);
      visit(patch);
    }
  }

  /// Weighs a block against the keys that were read last. The patch has no rows if the block sees none of them.
  Patch weigh_block(const Unit& unit, const Block& block, int tile) {
    const Range seen = unit.visibility.keys_of_any(block.queries);
    if (!seen.tiles(kTileKeys).contains(tile)) return {};
    describe_lanes(*params_, unit, block, patch_.lanes);
    const Patch patch = patch_at(unit, tile);
    if (patch.rows == 0) return patch;
    patch_.read_queries(unit, block);
    patch_.multiply_rows(unit, patch);
    patch_.weigh(unit, patch, job_->rows);
    return patch;
  }

  void write_rows(const Unit& unit) {
    const Lanes& lanes = patch_.lanes;
    ByLane<RowMoments<double>> moments{};
    for_patches_of_block(unit, [&](const Patch& patch) { patch_.add_moments(patch, moments); });
    for (int lane = 0; lane < lanes.count; ++lane) {
      const int64_t index = row_index_of(*params_, unit, lanes, lane);
      const RowMoments<float> sink = sink_moments<float>(*params_, tensors_->along, unit.index, lanes.head[lane]);
      const TangentRow<double> row = tangent_row<double>(moments[lane], {sink.max, sink.sum, sink.score_tangent},
                                                         grad_lse_at<float, double>(*tensors_, index));
      const auto round = [](double value) { return static_cast<float>(value); };
      job_->rows[index] = {
          round(row.max),         round(row.normaliser), {round(row.delta.value), round(row.delta.tangent)},
          round(row.lse_tangent), round(row.of_sink),    round(row.of_keys)};
      if (tensors_->lse_tangent != nullptr) static_cast<float*>(tensors_->lse_tangent)[index] = round(row.lse_tangent);
    }
  }

  void write_block(const Unit& unit, const Block& block) {
    patch_.read_queries(unit, block);
    write_rows(unit);
    const Rows& of_q = tensors_->gradients.q;
    const Rows& of_out = tensors_->out_tangent;
    if (of_q.data == nullptr && of_out.data == nullptr) return;

    clear_sums();
    for_patches_of_block(unit, [&](const Patch& patch) {
      const auto add = [&](const DualMatrix& factors, const DualTile& tile, float* sums) {
        sum_over_keys(tile.value, factors.tangent, patch, patch_.lanes, sums, Add{});
        if (tile.has_tangent) sum_over_keys(tile.tangent, factors.value, patch, patch_.lanes, sums, Add{});
      };
      patch_.weigh(unit, patch, job_->rows);
      if (of_q.data != nullptr) add(patch_.apply_slopes(patch), patch_.keys, key_sums_);
      if (of_out.data != nullptr) add(patch_.weights(), patch_.values, value_sums_);
    });
    const auto write = [&](const Rows& result, const Width& width, const float* sums, float factor) {
      ByLane<float> factors{};
      factors.fill(factor);
      if (result.data == nullptr) return;
      CLEARHEAD_TARGET::write_block(*params_, result, width, unit, patch_.lanes, 0, sums, factors, staging_);
    };
    write(of_q, patch_.key_width, key_sums_, static_cast<float>(params_->scale));
    write(of_out, patch_.value_width, value_sums_, 1);
  }

  void write_tile(const Unit& unit, int tile) {
    const Params& params = *params_;
    patch_.read_keys(unit, tile);
    clear_sums();
    for (int64_t number = 0; number < unit.block_count(); ++number) {
      const Patch patch = weigh_block(unit, unit.block(number), tile);
      if (patch.rows == 0) continue;
      const auto add = [&](const DualMatrix& factors, const DualBlock& block, const Width& width, float* sums) {
        add_over_lanes(factors.tangent, block.value.across, width, patch, patch_.lanes, sums);
        if (block.has_tangent) add_over_lanes(factors.value, block.tangent.across, width, patch, patch_.lanes, sums);
      };
      add(patch_.apply_slopes(patch), patch_.queries, patch_.key_width, key_sums_);
      add(patch_.weights(), patch_.grad_out, patch_.value_width, value_sums_);
    }
    const Range keys = unit.keys_of(tile);
    for (int row = 0; row < keys.size(); ++row) {
      write_floats(key_row(params, tensors_->gradients.k, params.key_dim, unit, keys.begin + row),
                   key_sums_ + row * patch_.key_width.floats, static_cast<float>(params.scale));
      write_floats(key_row(params, tensors_->gradients.v, params.value_dim, unit, keys.begin + row),
                   value_sums_ + row * patch_.value_width.floats, 1);
    }
  }

  void add_grad_scores(const Unit& unit, int head, Range blocks, int tile) {
    if (unit.keys_of(tile).empty()) return;
    patch_.read_keys(unit, tile);
    const int length = unit.sequence.queries.length;
    for (int first = blocks.begin * kBlockLanes; first < lesser(blocks.end * kBlockLanes, length);
         first += kBlockLanes) {
      const Patch patch = weigh_block(unit, {{first, lesser(first + kBlockLanes, length)}, {head, head + 1}}, tile);
      for (int row = 0; row < patch.rows; ++row) {
        const float* terms = patch_.grad_scores().tangent + row * kBlockLanes;
        float* sums = key_sums_ + (patch.tile_row + row) * kBlockLanes;
        for (int lane = 0; lane < patch_.lanes.count; ++lane) sums[lane] += terms[lane];
      }
    }
  }

  void write_bias(int sequence, int head, int first_query, int first_key) const {
    const ScoreTensor& result = tensors_->gradients.bias;
    const int queries = result.query_stride == 0 ? 1 : lesser(params_->queries.rows - first_query, kBlockLanes);
    for (int row = 0; row < lesser(params_->keys.rows - first_key, kTileKeys); ++row) {
      float* sums = key_sums_ + row * kBlockLanes;
      if (result.query_stride == 0) sums[0] = static_cast<float>(std::accumulate(sums, sums + kBlockLanes, 0.0));
      for (int lane = 0; lane < queries; ++lane) {
        store_float(result.data, result.dtype, result.offset(sequence, head, first_query + lane, first_key + row),
                    sums[lane]);
      }
    }
  }

  void clear_sums() const {
    fill(key_sums_, kBlockLanes * patch_.key_width.floats, 0);
    fill(value_sums_, kBlockLanes * patch_.value_width.floats, 0);
  }

  void clear_unused_queries(const Unit& unit) const {
    const Params& params = *params_;
    const TangentTensors& tensors = *tensors_;
    const Extent& extent = unit.sequence.queries;
    for (int head = unit.heads.begin; head < unit.heads.end; ++head) {
      for (int query = extent.length; query < extent.slots; ++query) {
        const auto clear = [&](const Rows& result, int size) {
          if (result.data != nullptr) write_zeros(query_row(params, result, size, unit, head, query));
        };
        clear(tensors.gradients.q, params.key_dim);
        clear(tensors.out_tangent, params.value_dim);
        if (tensors.lse_tangent == nullptr) continue;
        static_cast<float*>(tensors.lse_tangent)[params.row_index(unit.index, head, extent.start + query)] = 0;
      }
    }
  }

  void clear_unused_keys(const Unit& unit) const {
    for (int key = unit.sequence.keys.length; key < unit.sequence.keys.slots; ++key) {
      write_zeros(key_row(*params_, tensors_->gradients.k, params_->key_dim, unit, key));
      write_zeros(key_row(*params_, tensors_->gradients.v, params_->value_dim, unit, key));
    }
  }

  static_assert(kBlockLanes == kTileKeys, "the sums serve a block or a tile");

  TangentJob* job_;
  const Params* params_;
  const TangentTensors* tensors_;
  DualPatch patch_;
  float* key_sums_;  // of rows of the keys' size, or a patch of the bias
  float* value_sums_;
  float* staging_;
  Prefetcher prefetcher_;
};

inline size_t tangent_scratch_bytes(const Params& params) {
  const TangentTensors tensors;
  TangentJob job{params, tensors, nullptr};
  WorkspaceCursor cursor;
  const Tangents pass(job, cursor);
  return cursor.used();
}

inline void run_tangents(Sweep sweep, TangentJob& job, void* scratch) {
  WorkspaceCursor cursor(scratch);
  Tangents pass(job, cursor);
  sweep == Sweep::bias ? pass.sweep_bias() : pass.sweep_rows(sweep == Sweep::keys);
}

inline constexpr TangentSweeps kTangents{tangent_scratch_bytes, run_tangents};

CLEARHEAD_END_TARGET
