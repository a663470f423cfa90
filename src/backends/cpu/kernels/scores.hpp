// The scores of a patch, and its dropout mask. Both passes run this very code, so they agree to the bit.
#pragma once

#include "backends/cpu/kernels/blocks.hpp"

CLEARHEAD_BEGIN_TARGET

inline constexpr int kPatchSize = kTileKeys * kBlockLanes;
inline constexpr float kHidden = -kInfinity<float>;

inline Row score_row(const ScoreTensor& tensor, DType dtype, int sequence, int head, int query, Range keys) {
  return {static_cast<std::byte*>(tensor.data) + tensor.offset(sequence, head, query, keys.begin) * size_of(dtype),
          dtype, tensor.key_stride, keys.size()};
}

/// Whether every lane reads the same row of a mask or bias.
inline bool shared_by_lanes(const ScoreTensor& tensor, const Lanes& lanes) {
  return (tensor.query_stride == 0 || lanes.block.queries.size() == 1) &&
         (tensor.head_stride == 0 || lanes.block.heads.size() == 1);
}

inline MaskSummary summarise_mask(const ScoreTensor& mask, const Unit& unit, const Lanes& lanes, Range keys) {
  constexpr uint64_t kAllTrue = 0x0101010101010101ULL;
  constexpr int kStep = sizeof kAllTrue;
  uint64_t any = 0;
  uint64_t all = kAllTrue;
  const int distinct_lanes = shared_by_lanes(mask, lanes) ? 1 : lanes.count;
  for (int lane = 0; lane < distinct_lanes && (any == 0 || all == kAllTrue); ++lane) {
    const Row row = score_row(mask, DType::boolean, unit.index, lanes.head[lane], lanes.query[lane], keys);
    const auto* bytes = static_cast<const std::uint8_t*>(row.data);
    int at = 0;
    for (; row.stride == 1 && at + kStep <= row.size; at += kStep) {
      uint64_t several = 0;
      std::memcpy(&several, bytes + at, kStep);
      any |= several;
      all &= several;
    }
    for (; at < row.size; ++at) {
      any |= bytes[at * row.stride];
      all &= bytes[at * row.stride] * kAllTrue;
    }
  }
  return {any != 0, all != kAllTrue};
}

inline Patch patch_of(const Params& params, const Unit& unit, const Lanes& lanes, Range tile_keys,
                      Prefetcher& prefetcher) {
  const Range seen{greater(tile_keys.begin, lanes.keys_of_any.begin), lesser(tile_keys.end, lanes.keys_of_any.end)};
  if (seen.empty()) return {};
  const Range keys{round_down(seen.begin, kRowStep), seen.end};
  MaskSummary mask{true, false};
  if (params.mask.data != nullptr) mask = summarise_mask(params.mask, unit, lanes, keys);
  if (params.mask_lists.given()) mask = summarise_lists(params.mask_lists, unit, lanes.block, keys);
  if (!mask.keeps_some) return {};
  return {keys, keys.begin - tile_keys.begin, round_up(keys.size(), kRowStep), mask.hides_some, &prefetcher};
}

inline Patch patch_of(const GatheredTile& tile, Prefetcher& prefetcher) {
  const Range rows = keys_in(tile).range;
  return {rows, 0, round_up(rows.size(), kRowStep), true, &prefetcher, &tile};
}

class Scores {
 public:
  /// `with_slopes` also keeps the softcap's derivative.
  Scores(const Params& params, WorkspaceCursor& cursor, bool with_slopes)
      : params_(&params),
        scores_(cursor.take<float>(kPatchSize)),
        slopes_(with_slopes && params.softcap > 0 ? cursor.take<float>(kPatchSize) : nullptr) {
    if (params.mask.data != nullptr || params.bias.data != nullptr) {
      staging_ = cursor.take<float>(kPatchSize);
      given_ = cursor.take<float>(kPatchSize);
    }
  }

  /// kHidden where a lane does not see the key. Padding lanes hold anything.
  float* values() const { return scores_; }
  const float* slopes() const { return slopes_; }

  /// Not inlined, so that the compiler cannot round it differently for different callers.
  __attribute__((noinline)) void compute(const Unit& unit, const Lanes& lanes, const float* queries_transposed,
                                         const KeyTile& keys, const Patch& patch) const {
    const Params& params = *params_;
    const float factor = params.softcap > 0 ? scale_over_cap(params) : static_cast<float>(params.scale);
    multiply_keys_by_block(keys, queries_transposed, patch, lanes, scores_, SetScaled{factor});
    if (params.softcap > 0) apply_softcap(lanes, patch);
    if (params.bias.data != nullptr) add_bias(unit, lanes, patch);
    if (params.alibi_slopes.data != nullptr) add_alibi(lanes, patch);
    if (patch.gathered != nullptr) return apply_bits(patch.gathered->bits, lanes, patch);
    if (patch.masked && params.mask_lists.given()) {
      apply_bits(key_bits_of(params.mask_lists, unit, lanes.block, patch.keys.begin / kTileKeys), lanes, patch);
    } else if (patch.masked) {
      apply_mask(unit, lanes, patch);
    }
    if (!lanes.keys_of_all.covers({patch.keys.begin, patch.keys.begin + patch.rows})) apply_band(lanes, patch);
  }

 private:
  /// softcap_from_tanh, in every lane.
  void apply_softcap(const Lanes& lanes, const Patch& patch) const {
    const Floats cap = splat(static_cast<float>(params_->softcap));
    float* const scores = scores_;
    float* const slopes = slopes_;
    for (int lane = 0, end = patch.rows * kBlockLanes; lane < lanes.padded; lane += kLanes) {
      for (int at = lane; at < end; at += kBlockLanes) {
        const Floats tanh = hyperbolic_tangent(load(scores + at));
        store(scores + at, cap * tanh);
        if (slopes != nullptr) store(slopes + at, splat(1) - tanh * tanh);
      }
    }
  }

  /// Lays a patch of a mask or bias out like the scores.
  const float* read_given(const ScoreTensor& tensor, DType dtype, const Unit& unit, const Lanes& lanes,
                          const Patch& patch) const {
    const int keys = round_up(patch.rows, kLanes);
    const bool shared = shared_by_lanes(tensor, lanes);
    for (int lane = 0; lane < (shared ? 1 : lanes.count); ++lane) {
      const Row row = score_row(tensor, dtype, unit.index, lanes.head[lane], lanes.query[lane], patch.keys);
      float* staged = staging_ + lane * kTileKeys;
      if (patch.gathered == nullptr) {
        read_floats(row, staged, keys);
      } else {
        fill(staged, keys, 0);
        for (const int key : patch.gathered->keys) *staged++ = load_float<float>(row.data, dtype, key * row.stride);
      }
    }
    if (shared) {
      for (int row = 0; row < patch.rows; ++row) fill(given_ + row * kBlockLanes, lanes.padded, staging_[row]);
    } else {
      fill(staging_ + lanes.count * kTileKeys, (lanes.padded - lanes.count) * kTileKeys, 0);
      transpose(staging_, kTileKeys, lanes.padded, keys, given_, kBlockLanes);
    }
    return given_;
  }

  void add_bias(const Unit& unit, const Lanes& lanes, const Patch& patch) const {
    const float* bias = read_given(params_->bias, params_->bias.dtype, unit, lanes, patch);
    float* const scores = scores_;
    for (int lane = 0, end = patch.rows * kBlockLanes; lane < lanes.padded; lane += kLanes) {
      for (int at = lane; at < end; at += kBlockLanes) store(scores + at, load(scores + at) + load(bias + at));
    }
  }

  /// alibi, in every lane.
  void add_alibi(const Lanes& lanes, const Patch& patch) const {
    float* const scores = scores_;
    const TileKeys keys = patch.gathered == nullptr ? TileKeys{patch.keys} : keys_in(*patch.gathered);
    for (int lane = 0; lane < lanes.padded; lane += kLanes) {
      const Floats falls = zeros() - load(&lanes.slope[lane]);
      const Words lined_up = load(&lanes.lined_up_key[lane]);
      for (int row = 0, at = lane; row < keys.size(); ++row, at += kBlockLanes) {
        const Words distance = lined_up - splat_word(keys[row]);
        store(scores + at, mul_add(falls, magnitude(signed_to_floats(distance)), load(scores + at)));
      }
    }
  }

  void apply_mask(const Unit& unit, const Lanes& lanes, const Patch& patch) const {
    const float* keeps = read_given(params_->mask, DType::boolean, unit, lanes, patch);
    float* const scores = scores_;
    for (int lane = 0, end = patch.rows * kBlockLanes; lane < lanes.padded; lane += kLanes) {
      for (int at = lane; at < end; at += kBlockLanes) {
        store(scores + at, select(load(keeps + at) > zeros(), load(scores + at), splat(kHidden)));
      }
    }
  }

  void apply_bits(const KeyBits& bits, const Lanes& lanes, const Patch& patch) const {
    float* const scores = scores_;
    for (int lane = 0; lane < lanes.padded; lane += kLanes) {
      for (int row = patch.tile_row, at = lane; row < patch.tile_row + patch.rows; ++row, at += kBlockLanes) {
        const Words seen = load(&bits.halves[row / 32][lane]) & splat_word(1U << row % 32);
        store(scores + at, select(seen == splat_word(0), splat(kHidden), load(scores + at)));
      }
    }
  }

  void apply_band(const Lanes& lanes, const Patch& patch) const {
    float* const scores = scores_;
    for (int lane = 0, end = patch.rows * kBlockLanes; lane < lanes.padded; lane += kLanes) {
      // A key before the lane's first wraps round to a huge offset.
      const Words count = load(&lanes.key_count[lane]);
      Words offset = splat_word(patch.keys.begin) - load(&lanes.first_key[lane]);
      for (int at = lane; at < end; at += kBlockLanes, offset = offset + splat_word(1)) {
        store(scores + at, select(offset < count, load(scores + at), splat(kHidden)));
      }
    }
  }

  const Params* params_;
  float* scores_;
  float* slopes_;
  float* staging_ = nullptr;  // [lane][key]
  float* given_ = nullptr;
};

/// The dropout words of a key tile. The blocks of a panel share them.
class KeyWords {
 public:
  /// By row of the patch.
  const uint32_t* of(const Unit& unit, const Lanes& lanes, const Patch& patch) {
    const int first_key = patch.keys.begin - patch.tile_row;
    const std::array<int, 2> wanted{unit.index, first_key};
    if (patch.gathered != nullptr) {  // a pass gathers all its tiles or none, so nothing is held
      const int position = unit.sequence.placement.key_position;
      std::ranges::transform(patch.gathered->keys, words_.begin(),
                             [&](int key) { return lanes.dropout.key_word(position + key); });
    } else if (wanted != held_) {
      held_ = wanted;
      const DropoutStream stream = lanes.dropout;
      const int position = unit.sequence.placement.key_position + first_key;
      for (int row = 0; row < kTileKeys; ++row) words_[row] = stream.key_word(position + row);
    }
    return &words_[patch.tile_row];
  }

 private:
  std::array<int, 2> held_{-1, -1};
  std::array<uint32_t, kTileKeys> words_{};
};

/// DropoutRule::keeps, in every lane: x where it holds, and zero elsewhere.
CLEARHEAD_INLINE Floats kept(Floats x, Words query_words, uint32_t key_word, Words threshold) {
  return select(query_words * splat_word(key_word) > threshold, x, zeros());
}

CLEARHEAD_END_TARGET
