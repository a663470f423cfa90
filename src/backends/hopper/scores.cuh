// Turns a fragment of dot products into scores: softcap, bias, ALiBi and visibility. The forward's fragments have
// queries as rows; the backward's are transposed.
#pragma once

#include "backends/hopper/arguments.hpp"
#include "backends/hopper/ptx/tile.cuh"
#include "core/score.hpp"

namespace clearhead::detail::hopper {

/// Up to this size, in powers of two, a row's maximum can be folded into one fused multiply-add. Beyond it the
/// rounding of that product would show in the probabilities, so the maximum is subtracted first.
inline constexpr float kHugeExponent = 1024;

/// tanh(score / cap), from a dot product.
__device__ __forceinline__ float capped(const CommonArguments& arguments, float product) {
  float tanh;
  asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(product * arguments.scale_over_cap));
  return tanh;
}

template <Variant kVariant>
__device__ __forceinline__ bool drops(const CommonArguments& arguments) {
  return always_drops(kVariant) || (kVariant == Variant::general && arguments.params.dropout.seed != nullptr);
}

/// `top` is this warpgroup's first row in the tile. A warp skips each edge that misses its rows.
template <bool kTransposed, int kColumns>
__device__ __forceinline__ void hide_edges(Fragment<kColumns>& scores, Edges edges, TileShape tile, int top) {
  const auto hide_where = [&](auto hidden) {
    // Every edge hides one end of a row and one end of a column, so a thread's corners tell.
    constexpr int kLast = Fragment<kColumns>::kSize - 1;
    if (!agreed(hidden(2) || hidden(kLast - 2) || hidden(kLast))) return;
#pragma unroll
    for (int i = 0; i <= kLast; ++i) scores[i] = hidden(i) ? -kInfinity<float> : scores[i];
  };
  const auto key = [](int i) { return kTransposed ? 8 * half(i) : column(i); };
  const auto query = [](int i) { return kTransposed ? column(i) : 8 * half(i); };
  const int own_key = kTransposed ? top + first_row() : first_column();
  const int own_query = kTransposed ? first_column() : top + first_row();

  const int keys = tile.keys - edges.keys - own_key;
  const int most = edges.most(tile) - (own_key - own_query);
  const int least = edges.least(tile) - (own_key - own_query);
  hide_where([&](int i) { return key(i) - query(i) > most; });
  hide_where([&](int i) { return key(i) - query(i) < least; });
  hide_where([&](int i) { return key(i) >= keys; });
}

/// One warpgroup's view of a step's scores.
template <bool kTransposed, int kColumns>
struct ScoreBlock {
  using Scores = Fragment<kColumns>;

  const CommonArguments& arguments;
  const WorkItem& item;
  int head;
  int top;   // the block's first row, counted in its sequence
  int left;  // and its first column

  __device__ __forceinline__ void cap(Scores& scores) const {
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) scores[i] = capped(arguments, scores[i]);
  }

  /// Adds ALiBi and the bias, which is entry `step` of the ring if TMA loads it.
  template <class T, class Tile, class BiasRing>
  __device__ __forceinline__ void add_terms(Scores& scores, float slope, Tile& bias, int offset, BiasRing& ring,
                                            uint32_t step) const {
    if (arguments.scales_early) {
      const float unit = arguments.softcap != 0 ? arguments.softcap : arguments.scale;
#pragma unroll
      for (int i = 0; i < Scores::kSize; ++i) scores[i] = __fmul_rn(scores[i], unit);
    }
    if (arguments.params.alibi_slopes.data != nullptr) add_alibi(scores, slope);
    if constexpr (!std::is_same_v<Tile, Absent>) {
      if (arguments.bias_mapped) {
        ring.wait(step);
        add_staged_bias<T>(scores, bias, offset);
        ring.release(step);
        return;
      }
    }
    if (arguments.params.bias.data != nullptr) add_bias_from_memory(scores);
  }

  __device__ __forceinline__ void add_alibi(Scores& scores, float slope) const {
    const int shift = kTransposed ? -item.sequence.shift() : item.sequence.shift();
    const auto corner = static_cast<float>(row(0) + shift - left - first_column());
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) {
      scores[i] += alibi(slope, corner + static_cast<float>(8 * half(i) - column(i)));
    }
  }

  /// The tile has queries as rows, and `offset` is this warpgroup's first row in it, or first column if transposed.
  template <class T, class Tile>
  __device__ __forceinline__ void add_staged_bias(Scores& scores, Tile& tile, int offset) const {
#pragma unroll
    for (int block = 0; block < kColumns / 16; ++block) {
      uint32_t w[4];
      if constexpr (kTransposed) {
        load_block<true>(w, block_unit(tile, lane_offset<true>(16 * block), (offset + warp_first_row()) / 16));
      } else {
        load_block(w, block_unit(tile, lane_offset(offset + warp_first_row()), block));
      }
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const float2 bias = unpack_pair<T>(w[pair]);
        scores[8 * block + 2 * pair] += bias.x;
        scores[8 * block + 2 * pair + 1] += bias.y;
      }
    }
  }

  /// For a bias that TMA cannot load.
  __device__ __forceinline__ void add_bias_from_memory(Scores& scores) const {
    const DType dtype = arguments.params.bias.dtype;
    if (dtype == DType::float32) {
      add_bias_of<float>(scores, [](float value) { return value; });
    } else if (dtype == DType::float64) {
      add_bias_of<double>(scores, [](double value) { return narrow<float>(value); });
    } else {
      add_bias_of<std::uint16_t>(scores, [dtype](std::uint16_t bits) {
        return dtype == DType::bfloat16 ? from_bfloat16(bits) : from_float16(bits);
      });
    }
  }

  /// Bit own_column(i) of word half(i) says whether element i is visible.
  struct PositionBits {
    uint32_t words[2];

    __device__ __forceinline__ bool operator[](int i) const { return (words[half(i)] & 1U << own_column(i)) != 0; }
  };

  __device__ __forceinline__ PositionBits visible() const {
    const Visibility visibility(arguments.params.band, item.sequence);
    PositionBits bits;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      // The forward lets a row past the end act as the last, which keeps it off the slow path of empty rows.
      const int inside = lesser(row(h), row_count() - 1);
      const Range seen = kTransposed ? visibility.queries_of(inside) : visibility.keys_of(inside);
      bits.words[h] = own_columns_before(seen.end - left) & ~own_columns_before(seen.begin - left);
      if (kTransposed && inside != row(h)) bits.words[h] = 0;
    }
    return bits;
  }

  __device__ __forceinline__ void hide(Scores& scores) const {
    const PositionBits bits = visible();
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) scores[i] = bits[i] ? scores[i] : -kInfinity<float>;
  }

  __device__ __forceinline__ int row(int h) const {
    return top + first_row() + 8 * h;
  }

 private:
  __device__ __forceinline__ int row_count() const {
    return kTransposed ? item.sequence.keys.length : item.sequence.queries.length;
  }

  __device__ __forceinline__ static uint32_t own_columns_before(int end) {
    end = lesser(greater(end, 0), kColumns);
    const int count = end / 8 * 2 + lesser(greater(end % 8 - first_column(), 0), 2);
    return __funnelshift_lc(~0U, 0, count);
  }

  /// The address of this thread's first element in a row, and the stride along the row.
  template <class Element>
  __device__ __forceinline__ const Element* row_start(const ScoreTensor& tensor, int row_index) const {
    const int first = left + first_column();
    return static_cast<const Element*>(tensor.data) +
           tensor.offset(item.index, head, kTransposed ? first : row_index, kTransposed ? row_index : first);
  }

  __device__ __forceinline__ static int64_t column_stride(const ScoreTensor& tensor) {
    return kTransposed ? tensor.query_stride : tensor.key_stride;
  }

  template <class Element, class Convert>
  __device__ __forceinline__ void add_bias_of(Scores& scores, Convert convert) const {
    const int columns =
        (kTransposed ? item.sequence.queries.length : item.sequence.keys.length) - left - first_column();
    const int64_t stride = column_stride(arguments.params.bias);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const Element* entry = row_start<Element>(arguments.params.bias, lesser(row(h), row_count() - 1));
#pragma unroll
      for (int i = 2 * h; i < Scores::kSize; i += 4, entry += 8 * stride) {
        scores[i] += convert(column(i) < columns ? __ldg(entry) : Element{});
        scores[i + 1] += convert(column(i + 1) < columns ? __ldg(entry + stride) : Element{});
        if (i / 4 % 4 == 3) __syncwarp();  // limits the loads in flight to what the registers hold
      }
    }
  }
};

}  // namespace clearhead::detail::hopper
