// A patch on dual numbers: a block of queries, a tile of keys, and the weights where they meet. For float cells only.
#pragma once

#include "backends/cpu/kernels/scores.hpp"
#include "core/tangent_math.hpp"

CLEARHEAD_BEGIN_TARGET

static_assert(kCellDepth == 1, "the weights are multiplied as floats");

template <class Part>
struct ValueAndTangent {
  Part value;
  Part tangent;
  bool has_value = true;
  bool has_tangent = true;
};

struct BlockRows {
  float* across;      // [lane][column]
  float* transposed;  // [column][lane]
};

using DualBlock = ValueAndTangent<BlockRows>;
using DualTile = ValueAndTangent<KeyTile>;
using DualMatrix = ValueAndTangent<float*>;  // [row of the patch][lane]

class DualPatch {
 public:
  DualPatch(const Params& params, const TangentTensors& tensors, WorkspaceCursor& cursor)
      : key_width(width_of(params.key_dim)),
        value_width(width_of(params.value_dim)),
        queries(take_block(cursor, key_width, true, tensors.along.q)),
        grad_out(take_block(cursor, value_width, tensors.grad_out.data != nullptr, tensors.grad_out_tangent)),
        keys(take_tile(cursor, key_width, tensors.along.k)),
        values(take_tile(cursor, value_width, tensors.along.v)),
        params_(&params),
        tensors_(&tensors),
        dropout_(params.dropout.rate),
        scores_(params, cursor, /*with_slopes=*/false),
        score_tangents_(cursor.take<float>(kPatchSize)),
        grad_weights_{cursor.take<float>(kPatchSize), cursor.take<float>(kPatchSize)},
        slopes_{cursor.take<float>(kPatchSize), cursor.take<float>(kPatchSize)} {}

  void read_queries(const Unit& unit, const Block& block) {
    describe_lanes(*params_, unit, block, lanes);
    const auto read = [&](const Rows& tensor, const Width& width, const BlockRows& rows) {
      if (tensor.data == nullptr) return;
      read_block(*params_, tensor, width, unit, lanes, 0, rows.across);
      transpose_block(rows.across, width, lanes, rows.transposed);
    };
    read(params_->q, key_width, queries.value);
    read(tensors_->along.q, key_width, queries.tangent);
    read(tensors_->grad_out, value_width, grad_out.value);
    read(tensors_->grad_out_tangent, value_width, grad_out.tangent);
  }

  void read_keys(const Unit& unit, int tile) const {
    const auto read = [&](const Rows& tensor, const KeyTile& rows) {
      if (tensor.data != nullptr) read_key_tile(*params_, tensor, unit, {unit.keys_of(tile)}, rows);
    };
    read(params_->k, keys.value);
    read(tensors_->along.k, keys.tangent);
    read(params_->v, values.value);
    read(tensors_->along.v, values.tangent);
  }

  /// The scores, their tangents and grad_weight, of the rows that were read last.
  void multiply_rows(const Unit& unit, const Patch& patch) {
    scores_.compute(unit, lanes, queries.value.transposed, keys.value, patch);
    multiply_tangents(keys, queries, patch, score_tangents_);
    finish_score_tangents(unit, patch);
    if (grad_out.has_value) {
      multiply_keys_by_block(values.value, grad_out.value.transposed, patch, lanes, grad_weights_.value, Set{});
    } else {
      fill(grad_weights_.value, patch.rows * kBlockLanes, 0);
    }
    multiply_tangents(values, grad_out, patch, grad_weights_.tangent);
    drop(unit, patch, grad_weights_);
  }

  /// After multiply_rows. The totals are doubles, since a long row is merged from many patches.
  void add_moments(const Patch& patch, ByLane<RowMoments<double>>& totals) const {
    for (int first = 0; first < lanes.count; first += kLanes) {
      Floats max = splat(kHidden);
      for (int row = 0; row < patch.rows; ++row) max = larger(max, load(scores_.values() + row * kBlockLanes + first));
      exponentiate(patch, first, select(max > splat(kHidden), max, zeros()));
      std::array<float, kLanes> maxima{};
      store(maxima.data(), max);
      std::array<RowMoments<float>, kLanes> moments{};
      for (int lane = 0; lane < kLanes; ++lane) moments[lane].max = maxima[lane];
      for (int round = 0; round < 2; ++round) recentre(patch, first, moments);
      for (int lane = first; lane < lesser(first + kLanes, lanes.count); ++lane) {
        const RowMoments<float>& own = moments[lane - first];
        const Dual<double> grad_weight{own.grad_weight.value, own.grad_weight.tangent};
        totals[lane] = merged(totals[lane], {own.max, own.sum, own.score_tangent, grad_weight, own.covariance});
      }
    }
  }

  /// After multiply_rows: makes weights() and grad_scores(). `rows` is by row_index.
  void weigh(const Unit& unit, const Patch& patch, const TangentRow<float>* rows) {
    RowsByLane own{};
    for (int lane = 0; lane < lanes.count; ++lane) own.set(lane, rows[row_index_of(*params_, unit, lanes, lane)]);
    for (int lane = 0; lane < lanes.padded; lane += kLanes) exponentiate(patch, lane, load(&own.max[lane]));
    const DualMatrix weight = weights();
    const DualMatrix grad = grad_weights_;
    for (int start = 0, count = lanes.padded; start < patch.rows * kBlockLanes; start += kBlockLanes) {
#pragma GCC ivdep
      for (int lane = 0; lane < count; ++lane) {
        const int at = start + lane;
        const TangentRow<float> row = own.at(lane);
        const Dual<float> probability = row.probability(weight.value[at], weight.tangent[at]);
        set(weight, at, probability);
        set(grad, at, row.grad_score(probability, {grad.value[at], grad.tangent[at]}));
      }
    }
    drop(unit, patch, weight);
  }

  DualMatrix weights() const {
    return {scores_.values(), score_tangents_};
  }
  DualMatrix grad_scores() const {
    return grad_weights_;
  }

  /// Turns grad_scores() into the gradients of the scaled dot products.
  DualMatrix apply_slopes(const Patch& patch) const {
    const DualMatrix grad = grad_weights_;
    const DualMatrix slopes = slopes_;
    for (int at = 0; params_->softcap > 0 && at < patch.rows * kBlockLanes; ++at) {
      set(grad, at, Dual<float>{grad.value[at], grad.tangent[at]} * Dual<float>{slopes.value[at], slopes.tangent[at]});
    }
    return grad;
  }

  const Width key_width;
  const Width value_width;
  const DualBlock queries;
  const DualBlock grad_out;
  const DualTile keys;
  const DualTile values;
  Lanes lanes{};

 private:
  struct RowsByLane {
    ByLane<float> max;
    ByLane<float> normaliser;
    ByLane<float> delta;
    ByLane<float> delta_tangent;
    ByLane<float> lse_tangent;

    void set(int lane, const TangentRow<float>& row) {
      max[lane] = row.max;
      normaliser[lane] = row.normaliser;
      delta[lane] = row.delta.value;
      delta_tangent[lane] = row.delta.tangent;
      lse_tangent[lane] = row.lse_tangent;
    }

    TangentRow<float> at(int lane) const {
      return {max[lane], normaliser[lane], {delta[lane], delta_tangent[lane]}, lse_tangent[lane]};
    }
  };

  static DualBlock take_block(WorkspaceCursor& cursor, const Width& width, bool has_value, const Rows& tangent) {
    const auto take = [&] { return cursor.take<float>(int64_t{kBlockLanes} * width.floats); };
    return {{take(), take()}, {take(), take()}, has_value, tangent.data != nullptr};
  }

  static DualTile take_tile(WorkspaceCursor& cursor, const Width& width, const Rows& tangent) {
    return {take_key_tile(cursor, width), take_key_tile(cursor, width), true, tangent.data != nullptr};
  }

  static void set(const DualMatrix& matrix, int at, Dual<float> element) {
    matrix.value[at] = element.value;
    matrix.tangent[at] = element.tangent;
  }

  void multiply_tangents(const DualTile& tile, const DualBlock& block, const Patch& patch, float* result) const {
    fill(result, patch.rows * kBlockLanes, 0);
    if (block.has_tangent) multiply_keys_by_block(tile.value, block.tangent.transposed, patch, lanes, result, Add{});
    if (block.has_value && tile.has_tangent) {
      multiply_keys_by_block(tile.tangent, block.value.transposed, patch, lanes, result, Add{});
    }
  }

  /// From the tangents of dot products to those of scores, and zero where the score is hidden.
  void finish_score_tangents(const Unit& unit, const Patch& patch) const {
    const Params& params = *params_;
    float* const tangents = score_tangents_;
    const int end = patch.rows * kBlockLanes;
    if (params.softcap > 0) {
      const float factor = scale_over_cap(params);
      const DualMatrix slopes = slopes_;
      multiply_keys_by_block(keys.value, queries.value.transposed, patch, lanes, slopes.value, SetScaled{factor});
      for (int at = 0; at < end; at += kLanes) store(slopes.value + at, hyperbolic_tangent(load(slopes.value + at)));
      for (int at = 0; at < end; ++at) {
        set(slopes, at, softcap_slope(slopes.value[at], tangents[at] * factor));
        tangents[at] *= slopes.value[at];
      }
    }
    const Floats scale = splat(static_cast<float>(params.scale));
    for (int at = 0; at < end; at += kLanes) store(tangents + at, load(tangents + at) * scale);

    const ScoreTensor& bias = tensors_->along.bias;
    for (int lane = 0; bias.data != nullptr && lane < lanes.count; ++lane) {
      std::array<float, kTileKeys> row{};
      read_floats(score_row(bias, bias.dtype, unit.index, lanes.head[lane], lanes.query[lane], patch.keys), row.data(),
                  kTileKeys);
      for (int key = 0; key < patch.keys.size(); ++key) tangents[key * kBlockLanes + lane] += row[key];
    }
    for (int at = 0; at < end; at += kLanes) {
      store(tangents + at, select(load(scores_.values() + at) > splat(kHidden), load(tangents + at), zeros()));
    }
  }

  void drop(const Unit& unit, const Patch& patch, const DualMatrix& matrix) {
    if (params_->dropout.rate == 0) return;
    const uint32_t* key_words = key_words_.of(unit, lanes, patch);
    const Floats keep_scale = splat(static_cast<float>(dropout_.keep_scale));
    for (float* const part : {matrix.value, matrix.tangent}) {
      for (int row = 0; row < patch.rows; ++row) {
        for (int lane = 0; lane < lanes.padded; lane += kLanes) {
          float* place = part + row * kBlockLanes + lane;
          store(place, kept(load(place) * keep_scale, load(&lanes.query_word[lane]), key_words[row],
                            splat_word(dropout_.threshold)));
        }
      }
    }
  }

  void exponentiate(const Patch& patch, int lane, Floats max) const {
    for (int row = 0; row < patch.rows; ++row) {
      float* score = scores_.values() + row * kBlockLanes + lane;
      store(score, exponential(load(score) - max));
    }
  }

  /// One round of moments_of, in a vector of lanes.
  void recentre(const Patch& patch, int first, std::array<RowMoments<float>, kLanes>& moments) const {
    std::array<std::array<float, kLanes>, 5> by_lane{};
    for (int lane = 0; lane < kLanes; ++lane) {
      by_lane[0][lane] = moments[lane].score_tangent;
      by_lane[1][lane] = moments[lane].grad_weight.value;
      by_lane[2][lane] = moments[lane].grad_weight.tangent;
    }
    const Floats centres[] = {load(by_lane[0].data()), load(by_lane[1].data()), load(by_lane[2].data())};
    Floats sums[] = {zeros(), zeros(), zeros(), zeros(), zeros()};
    for (int at = first; at < patch.rows * kBlockLanes; at += kBlockLanes) {
      const Floats weight = load(scores_.values() + at);
      const Floats weighted = weight * (load(score_tangents_ + at) - centres[0]);
      const Floats grad_distance = load(grad_weights_.value + at) - centres[1];
      sums[0] = sums[0] + weight;
      sums[1] = sums[1] + weighted;
      sums[2] = mul_add(weight, grad_distance, sums[2]);
      sums[3] = mul_add(weight, load(grad_weights_.tangent + at) - centres[2], sums[3]);
      sums[4] = mul_add(weighted, grad_distance, sums[4]);
    }
    for (size_t part = 0; part < by_lane.size(); ++part) store(by_lane[part].data(), sums[part]);
    for (int lane = 0; lane < kLanes; ++lane) {
      const MomentSums<float> own{
          by_lane[0][lane], by_lane[1][lane], {by_lane[2][lane], by_lane[3][lane]}, by_lane[4][lane]};
      moments[lane] = own.about(moments[lane]);
    }
  }

  const Params* params_;
  const TangentTensors* tensors_;
  DropoutRule dropout_;
  Scores scores_;
  float* score_tangents_;
  DualMatrix grad_weights_;
  DualMatrix slopes_;
  KeyWords key_words_;
};

CLEARHEAD_END_TARGET
