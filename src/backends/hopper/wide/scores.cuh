// What the scoring warpgroup does in both passes: a step's dot products, and the way from them to its scores.
#pragma once

#include "backends/hopper/wide/shared_memory.cuh"
#include "masks/view.hpp"

namespace clearhead::detail::hopper::wide {

/// products = the item's panels from `own` on · those of the stream's `entry`. If that `passes`, each half is awaited
/// and released by itself. Otherwise the caller has awaited both. Calls meanwhile() while the last products run.
template <class T, class Memory, class Meanwhile>
__device__ __forceinline__ void multiply_streamed(Square& products, Memory& shared, uint32_t entry, int own, int panels,
                                                  bool passes, Meanwhile meanwhile) {
  const int tile = Memory::tile_of(entry);
  const auto add_panels = [&](int begin, int end) {
#pragma unroll
    for (int panel = begin; panel < end; ++panel) {
      if (panel > 0 && panel >= panels) break;
      multiply<T>(products, shared.rows(own + panel), shared.rows(tile + panel), panel > 0);
    }
  };
  if (passes) shared.halves[0].wait(entry);
  add_panels(0, kHalfPanels);
  if (passes) {
    await_products<0>();
    shared.halves[0].release(entry);
    shared.halves[1].wait(entry);
  }
  add_panels(kHalfPanels, kNinth + 1);
  meanwhile();
  await_products<0>(products);
  if (passes) shared.halves[1].release(entry);
}

template <class Memory>
__device__ __forceinline__ void await_both_halves(Memory& shared, uint32_t entry) {
  while (agreed(!ptx::mbarrier_try_wait_parity(&shared.halves[lane_index() % 2].filled[entry % Memory::kTiles].state,
                                               entry / Memory::kTiles % 2))) {
  }
}

/// A thread's two rows of an item. Each score is rounded alike in both passes, whatever its neighbours are.
/// Unless kGeneral, only the scale and the band apply.
template <bool kGeneral>
class Scorer {
 public:
  __device__ __forceinline__ Scorer(const CommonArguments& arguments, const Item& item)
      : arguments_(arguments), item_(item) {
    const Visibility visibility(arguments.params.band, item.sequence);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const Range keys = visibility.keys_of(row(h).query);
      seen_[h] =
          arguments.work.tiling.gathers ? Range{0, item.slots} : Range{keys.begin - item.first, keys.end - item.first};
    }
  }

  __device__ __forceinline__ Row row(int h) const {
    return {arguments_, item_, first_row() + 8 * h};
  }

  /// Turns dot products into scores, with -inf for the hidden ones. Calls capped(i, slope) if there is a softcap.
  template <class Capped>
  __device__ __forceinline__ void finish(Square& scores, int step, Capped capped) const {
    if (kGeneral && arguments_.softcap != 0) {
#pragma unroll
      for (int i = 0; i < Square::kSize; ++i) {
        float tanh;
        asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(scores[i] * arguments_.scale_over_cap));
        capped(i, softcap_from_tanh(tanh, 1.0F).slope);
        scores[i] = __fmul_rn(tanh, arguments_.softcap);
      }
    } else {
#pragma unroll
      for (int i = 0; i < Square::kSize; ++i) scores[i] = __fmul_rn(scores[i], arguments_.scale);
    }
    if (kGeneral && arguments_.adds_terms) add_terms(scores, step);
    const Range slots{step * kTile, (step + 1) * kTile};
    if ((kGeneral && arguments_.reads_mask) || agreed(!seen_[0].covers(slots) || !seen_[1].covers(slots)))
        [[unlikely]] {
      hide(scores, step);
    }
  }

  __device__ __forceinline__ bool drops() const {
    return kGeneral && arguments_.params.dropout.seed != nullptr;
  }

  /// Bit i says whether dropout keeps element i.
  __device__ __forceinline__ uint32_t kept(int step) const {
    const Placement& placement = item_.sequence.placement;
    const Columns keys = keys_of(step);
    uint32_t bits = 0;
    Columns key_words;
    uint32_t query_words[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const DropoutStream stream(arguments_.params.dropout, item_.index, row(h).head);
      query_words[h] = stream.query_word(placement.query_position + row(h).query);
      key_words.values[h] = static_cast<int>(stream.key_word(placement.key_position + keys.values[h]));
    }
#pragma unroll
    for (int i = 0; i < Square::kSize; i += 4) {
#pragma unroll
      for (int j = i; j < i + 2; ++j) {
        const int word = key_words.at(column(j));
        bits |= (arguments_.dropout.keeps(query_words[0], word) ? 1U << j : 0) |
                (arguments_.dropout.keeps(query_words[1], word) ? 4U << j : 0);
      }
    }
    return bits;
  }

 private:
  /// A value for each column of a step, spread over a warp's lanes.
  struct Columns {
    int values[2];

    /// For the column that is this far from the thread's first.
    __device__ __forceinline__ int at(int column) const {
      return __shfl_sync(kWholeWarp, column < kWarpSize ? values[0] : values[1], first_column() + column % kWarpSize);
    }
  };

  __device__ __forceinline__ Columns keys_of(int step) const {
    const int slot = step * kTile + lane_index();
    const SlotKey left(arguments_, item_, slot);
    const SlotKey right(arguments_, item_, slot + kWarpSize);
    return {{left.get(item_), right.get(item_)}};
  }

  /// Takes 16 columns at a time, and rotates the scores past them, which keeps the code short and the registers few.
  __device__ __forceinline__ void add_terms(Square& scores, int step) const {
    constexpr int kPart = 8;
    const Params& params = arguments_.params;
    const Columns keys = keys_of(step);
#pragma unroll 1
    for (int first = 0; first < kTile; first += 2 * kPart) {
      float part[kPart];
      int part_keys[kPart];
#pragma unroll
      for (int i = 0; i < kPart; ++i) {
        part[i] = scores[i];
        part_keys[i] = half(i) == 0 ? greater(keys.at(first + column(i)), 0) : part_keys[i - 2];
      }
      if (params.bias.data != nullptr) add_bias(part, part_keys);
      if (params.alibi_slopes.data != nullptr) {
#pragma unroll
        for (int h = 0; h < 2; ++h) {
          const float slope = alibi_slope(params, item_.index, row(h).head);
          const int lined_up = row(h).query + item_.sequence.shift();
#pragma unroll
          for (const int i : {2 * h, 2 * h + 1, 2 * h + 4, 2 * h + 5}) {
            part[i] = fmaf(-slope, fabsf(static_cast<float>(lined_up - part_keys[i])), part[i]);
          }
        }
      }
#pragma unroll
      for (int i = 0; i < Square::kSize; ++i) {
        scores[i] = i + kPart < Square::kSize ? scores[(i + kPart) % Square::kSize] : part[i % kPart];
      }
    }
  }

  template <int kPart>
  __device__ __forceinline__ void add_bias(float (&scores)[kPart], const int (&keys)[kPart]) const {
    const ScoreTensor& bias = arguments_.params.bias;
    const int64_t rows[2] = {bias.offset(item_.index, row(0).head, row(0).query, 0),
                             bias.offset(item_.index, row(1).head, row(1).query, 0)};
    const auto add = [&](DType dtype) {
#pragma unroll
      for (int i = 0; i < kPart; ++i) {
        scores[i] =
            __fadd_rn(scores[i], load_float<float>(bias.data, dtype, rows[half(i)] + keys[i] * bias.key_stride));
      }
    };
    if (bias.dtype == DType::bfloat16) return add(DType::bfloat16);
    if (bias.dtype == DType::float16) return add(DType::float16);
    if (bias.dtype == DType::float32) return add(DType::float32);
    add(DType::float64);
  }

  __device__ __forceinline__ void hide(Square& scores, int step) const {
    uint64_t shown[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) shown[h] = bits_between(seen_[h].begin, seen_[h].end, step * kTile);
    if (kGeneral && arguments_.reads_mask) apply_mask(shown, item_.first + step * kTile);
#pragma unroll
    for (int h = 0; h < 2; ++h) shown[h] >>= first_column();
#pragma unroll
    for (int i = 0; i < Square::kSize; ++i) {
      if ((shown[half(i)] >> column(i) & 1U) == 0) scores[i] = -kInfinity<float>;
    }
  }

  /// A list of blocks gives a row's bits at once. The other masks are read along each row by the whole warp.
  __device__ __forceinline__ void apply_mask(uint64_t (&shown)[2], int first_key) const {
    const Params& params = arguments_.params;
    if (params.mask_lists.blocks != nullptr) {
      const Row own = row(lane_index() % 2);
      const uint64_t bits =
          MaskView(params.mask_lists, item_.index, item_.sequence, own.head).keys_of(own.query, first_key);
#pragma unroll
      for (int h = 0; h < 2; ++h) shown[h] &= __shfl_sync(kWholeWarp, bits, h, kRowLanes);
      return;
    }
#pragma unroll 1
    for (int r = 0; r < kWarpRows / 2; ++r) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const Row there(arguments_, item_, warp_first_row() + r + 8 * h);
        const auto sees = [&](int column) {
          const int key = lesser(first_key + column, item_.sequence.keys.length - 1);
          if (params.mask.data != nullptr) {
            return static_cast<const std::uint8_t*>(
                       params.mask.data)[params.mask.offset(item_.index, there.head, there.query, key)] != 0;
          }
          const MaskView view(params.mask_lists, item_.index, item_.sequence, there.head);
          return (view.queries_of(key, there.query) & 1U) != 0;
        };
        const bool left = sees(lane_index());
        const bool right = sees(lane_index() + kWarpSize);
        const uint64_t bits = __ballot_sync(kWholeWarp, left) | uint64_t{__ballot_sync(kWholeWarp, right)} << 32U;
        if (lane_index() / kRowLanes == r) shown[h] &= bits;
      }
    }
  }

  const CommonArguments& arguments_;
  const Item& item_;
  Range seen_[2];  // in slots
};

}  // namespace clearhead::detail::hopper::wide
