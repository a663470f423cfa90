// The register-blocked matrix product behind every step.
//
// Operands are made of 32-bit cells, stored as floats. A cell holds kCellDepth values that are adjacent along the
// summed dimension: one float, or two bfloat16 where the processor multiplies those. Results are always floats.
#pragma once

#include "backends/cpu/prefetcher.hpp"
#include "backends/cpu/simd/math.hpp"

CLEARHEAD_BEGIN_TARGET

#ifdef CLEARHEAD_TARGET_AVX512_BF16

inline constexpr int kCellDepth = 2;

CLEARHEAD_INLINE Floats add_products(Floats a, Floats b, Floats sum) {
  return from_native(_mm512_dpbf16_ps(to_native(sum), reinterpret_cast<__m512bh>(to_native(a)),
                                      reinterpret_cast<__m512bh>(to_native(b))));
}

/// The bfloat16 values of `first`, then those of `second`.
CLEARHEAD_INLINE __m512i round_both(Floats first, Floats second) {
  return reinterpret_cast<__m512i>(_mm512_cvtne2ps_pbh(to_native(second), to_native(first)));
}

/// Stores the same lanes of an even row and the next as cells, for a product that sums over rows.
CLEARHEAD_INLINE void store_down(float* matrix, int stride, int row, int lane, Floats first, Floats second) {
  const __m512i interleave = _mm512_set_epi16(31, 15, 30, 14, 29, 13, 28, 12, 27, 11, 26, 10, 25, 9, 24, 8,  //
                                              23, 7, 22, 6, 21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
  _mm512_storeu_si512(matrix + row * (stride / 2) + lane,
                      _mm512_permutexvar_epi16(interleave, round_both(first, second)));
}

/// Likewise, for a product that sums over lanes.
CLEARHEAD_INLINE void store_across(float* matrix, int stride, int row, int lane, Floats first, Floats second) {
  const __m512 both = _mm512_castsi512_ps(round_both(first, second));
  float* cells = matrix + row * stride + lane / 2;
  _mm256_storeu_ps(cells, _mm512_extractf32x8_ps(both, 0));
  _mm256_storeu_ps(cells + stride, _mm512_extractf32x8_ps(both, 1));
}

#else

inline constexpr int kCellDepth = 1;

CLEARHEAD_INLINE Floats add_products(Floats a, Floats b, Floats sum) {
  return mul_add(a, b, sum);
}

CLEARHEAD_INLINE void store_down(float* matrix, int stride, int row, int lane, Floats first, Floats second) {
  store(matrix + row * stride + lane, first);
  store(matrix + (row + 1) * stride + lane, second);
}

CLEARHEAD_INLINE void store_across(float* matrix, int stride, int row, int lane, Floats first, Floats second) {
  store_down(matrix, stride, row, lane, first, second);
}

#endif

/// Products have a multiple of this many rows.
inline constexpr int kRowStep = 4;

/// result[row][column] takes the sum over `depth` cells of left(row, cell) * right[cell][column].
struct Product {
  const float* left;
  int left_row_stride;
  int left_cell_stride;
  const float* right;
  int right_stride;
  float* result;
  int result_stride;
  int rows;     // a multiple of kRowStep
  int columns;  // a multiple of kLanes
  int depth;
  Prefetcher* prefetcher;
};

// How a sum enters the result. Each product is summed from zero first, which keeps the error of long sums small.

struct SetScaled {
  float factor;
  CLEARHEAD_INLINE Floats operator()(const float* /*old*/, int /*column*/, Floats sum) const {
    return sum * splat(factor);
  }
};

struct Set {
  CLEARHEAD_INLINE Floats operator()(const float* /*old*/, int /*column*/, Floats sum) const { return sum; }
};

struct Add {
  CLEARHEAD_INLINE Floats operator()(const float* old, int /*column*/, Floats sum) const { return load(old) + sum; }
};

struct AddToRescaled {
  const float* factors;  // by column
  CLEARHEAD_INLINE Floats operator()(const float* old, int column, Floats sum) const {
    return mul_add(load(old), load(factors + column), sum);
  }
};

/// One piece of the result, whose sums stay in registers.
template <int kRows, int kVectors, class Enter>
CLEARHEAD_INLINE void multiply_piece(const Product& product, int first_row, int first_column, Enter enter) {
  // As many bytes as the piece reads of its left operand: with AVX-512, two for each cycle that it takes.
  product.prefetcher->advance(product.depth * kRows * static_cast<int>(sizeof(float)));

  Floats sums[kRows][kVectors];
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int vector = 0; vector < kVectors; ++vector) sums[row][vector] = zeros();
  }

  const std::ptrdiff_t row_stride = product.left_row_stride;
  const float* left = product.left + first_row * row_stride;
  const float* right = product.right + first_column;
  int cells_left = product.depth;
  do {
    Floats columns[kVectors];
#pragma GCC unroll 4
    for (int vector = 0; vector < kVectors; ++vector) columns[vector] = load(right + vector * kLanes);
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      const Floats cell = splat(left[row * row_stride]);
#pragma GCC unroll 4
      for (int vector = 0; vector < kVectors; ++vector) {
        sums[row][vector] = add_products(cell, columns[vector], sums[row][vector]);
      }
    }
    left += product.left_cell_stride;
    right += product.right_stride;
  } while (--cells_left > 0);

  float* result = product.result + first_row * product.result_stride + first_column;
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int vector = 0; vector < kVectors; ++vector) {
      float* place = result + vector * kLanes;
      store(place, enter(place, first_column + vector * kLanes, sums[row][vector]));
    }
    result += product.result_stride;
  }
}

/// All rows of kVectors vectors of columns. That part of the right operand stays in the first-level cache.
template <int kVectors, class Enter>
void multiply_strip(const Product product, int first_column, Enter enter) {
  // A narrow strip needs more rows to hide the latency of its sums.
  constexpr int kTallRows = 2 * kRowStep;
  int row = 0;
  if constexpr (kVectors * (kTallRows + 1) < kRegisters && kVectors <= 2) {
    for (; row + kTallRows <= product.rows; row += kTallRows) {
      multiply_piece<kTallRows, kVectors>(product, row, first_column, enter);
    }
  }
  for (; row < product.rows; row += kRowStep) multiply_piece<kRowStep, kVectors>(product, row, first_column, enter);
}

template <class Enter>
void multiply(const Product& product, Enter enter) {
  // Without a fused multiply-add, each product takes a register of its own.
  constexpr int kWidest = kRegisters == 32 ? 4 : (kLanes == 8 ? 3 : 2);
  int column = 0;
  for (; column + kWidest * kLanes <= product.columns; column += kWidest * kLanes) {
    multiply_strip<kWidest>(product, column, enter);
  }
  const int vectors_left = (product.columns - column) / kLanes;
  if (vectors_left == 1) multiply_strip<1>(product, column, enter);
  if (kWidest > 2 && vectors_left == 2) multiply_strip<2>(product, column, enter);
  if (kWidest > 3 && vectors_left == 3) multiply_strip<3>(product, column, enter);
}

CLEARHEAD_END_TARGET
