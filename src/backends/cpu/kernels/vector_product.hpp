// The matrix product in vector registers. Each is summed from zero first, which keeps the error of long sums small.
#pragma once

#include "backends/cpu/kernels/product.hpp"

#ifndef CLEARHEAD_TARGET_AMX
CLEARHEAD_BEGIN_TARGET

// Vector registers need no setting up.
inline void begin_products() {}
inline void end_products() {}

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
#endif
