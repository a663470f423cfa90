// The dropout mask: a pure function of (seed, sequence, head, query position, key position).
//
// Each query and each key draws one odd 32-bit word from SplitMix64 (Steele, Lea and Flood, 2014). A score is kept
// when the product of its two words, modulo 2^32, exceeds a threshold. Multiplying by an odd word permutes the odd
// words, so the decisions along any row or column are as independent as the generator's outputs. A score costs one
// multiply and one compare, in any tiling and either orientation.
#pragma once

#include "core/params.hpp"

namespace clearhead::detail {

/// The sequence_offset of a batch that joins several calls. `seed` is then [batch, 2]: each sequence's seed, and the
/// index that the sequence has in its own call.
inline constexpr int kListedSequences = -1;

/// The words of one head of one sequence. All heads share the keys' words, as if their queries were further rows of
/// one mask, so a kernel that holds keys draws them once.
class DropoutStream {
 public:
  DropoutStream() = default;

  /// Reads the seed, so it runs on q's device.
  CLEARHEAD_HOST_DEVICE DropoutStream(const DropoutParams& params, int sequence, int head) {
    const int64_t* seed = params.seed;
    uint32_t index = static_cast<uint32_t>(sequence) + static_cast<uint32_t>(params.sequence_offset);
    if (params.sequence_offset == kListedSequences) {
      seed += 2 * int64_t{sequence};
      index = static_cast<uint32_t>(seed[1]);
    }
    *this = {static_cast<uint64_t>(*seed), index,
             static_cast<uint32_t>(head) + static_cast<uint32_t>(params.head_offset)};
  }

  CLEARHEAD_HOST_DEVICE DropoutStream(uint64_t seed, uint32_t sequence, uint32_t head)
      : queries_(state_of(seed, sequence, head)), keys_(state_of(seed, sequence, 0)) {}

  CLEARHEAD_HOST_DEVICE uint32_t query_word(int position) const {
    return word(queries_, 2U * static_cast<uint32_t>(position));
  }
  CLEARHEAD_HOST_DEVICE uint32_t key_word(int position) const {
    return word(keys_, 2U * static_cast<uint32_t>(position) + 1U);
  }

 private:
  static constexpr uint64_t kIncrement = 0x9E3779B97F4A7C15ULL;

  CLEARHEAD_HOST_DEVICE static uint64_t mix(uint64_t x) {
    x = (x ^ (x >> 30U)) * 0xBF58476D1CE4E5B9ULL;
    x = (x ^ (x >> 27U)) * 0x94D049BB133111EBULL;
    return x ^ (x >> 31U);
  }

  CLEARHEAD_HOST_DEVICE static uint64_t state_of(uint64_t seed, uint32_t sequence, uint32_t head) {
    return mix(mix(seed + kIncrement) + kIncrement * ((uint64_t{sequence} << 32U) | head));
  }

  CLEARHEAD_HOST_DEVICE static uint32_t word(uint64_t state, uint32_t index) {
    return static_cast<uint32_t>(mix(state + kIncrement * index) >> 32U) | 1U;
  }

  uint64_t queries_ = 0;
  uint64_t keys_ = 0;
};

struct DropoutRule {
  uint32_t threshold = 0;
  double keep_scale = 1;  // multiplies what is kept; 1 at rate 1, where nothing is

  DropoutRule() = default;

  CLEARHEAD_HOST_DEVICE explicit DropoutRule(double rate)
      : threshold(static_cast<uint32_t>(lesser(rate * 4294967296.0, 4294967295.0))),
        keep_scale(rate < 1 ? 1 / (1 - rate) : 1) {}

  CLEARHEAD_HOST_DEVICE bool keeps(uint32_t query_word, uint32_t key_word) const {
    return query_word * key_word > threshold;
  }
};

}  // namespace clearhead::detail
