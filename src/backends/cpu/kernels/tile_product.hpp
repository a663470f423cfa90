// The matrix product in AMX's tile registers, 32 x 32 results at a time.
#pragma once

#include <array>
#include <type_traits>

#include "backends/cpu/kernels/product.hpp"

#ifdef CLEARHEAD_TARGET_AMX
CLEARHEAD_BEGIN_TARGET

inline constexpr int kTileSide = 16;  // in rows and in cells

struct alignas(64) TileShapes {
  std::uint8_t palette = 1;
  std::array<std::uint8_t, 15> reserved{};
  std::array<std::uint16_t, 16> row_bytes{64, 64, 64, 64, 64, 64, 64, 64};
  std::array<std::uint8_t, 16> rows{16, 16, 16, 16, 16, 16, 16, 16};
};
inline constexpr TileShapes kTileShapes;

// A thread multiplies only between these two calls.
inline void begin_products() {
  _tile_loadconfig(&kTileShapes);
}
inline void end_products() {
  _tile_release();
}

/// GCC's tile intrinsics do not tell the optimiser that they touch memory.
CLEARHEAD_INLINE void order_memory() {
  asm volatile("" ::: "memory");
}

/// Tiles 0 to 3 hold the sums, 4 and 5 the left operand, and 6 and 7 the right.
template <bool kAdd>
CLEARHEAD_INLINE void multiply_piece(const Product& product, int first_row, int first_column) {
  constexpr std::ptrdiff_t kCellBytes = sizeof(float);
  product.prefetcher->advance(product.depth * 8 * kCellBytes);

  float* upper = product.result + first_row * product.result_stride + first_column;
  float* lower = upper + kTileSide * product.result_stride;
  const std::ptrdiff_t result_stride = product.result_stride * kCellBytes;
  if constexpr (kAdd) {
    _tile_loadd(0, upper, result_stride);
    _tile_loadd(1, upper + kTileSide, result_stride);
    _tile_loadd(2, lower, result_stride);
    _tile_loadd(3, lower + kTileSide, result_stride);
  } else {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }
  for (int cell = 0; cell < product.depth; cell += kTileSide) {
    const float* left = product.left + first_row * product.left_row_stride + cell;
    const float* right = product.right + cell * product.right_stride + first_column;
    _tile_loadd(4, left, product.left_row_stride * kCellBytes);
    _tile_loadd(6, right, product.right_stride * kCellBytes);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, right + kTileSide, product.right_stride * kCellBytes);
    _tile_dpbf16ps(1, 4, 7);
    _tile_loadd(5, left + kTileSide * product.left_row_stride, product.left_row_stride * kCellBytes);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
  }
  _tile_stored(0, upper, result_stride);
  _tile_stored(1, upper + kTileSide, result_stride);
  _tile_stored(2, lower, result_stride);
  _tile_stored(3, lower + kTileSide, result_stride);
}

CLEARHEAD_INLINE void scale_columns(const Product& product, int column, Floats factors) {
  float* place = product.result + column;
  for (int row = 0; row < product.rows; ++row, place += product.result_stride) store(place, load(place) * factors);
}

/// The left operand's cells are consecutive.
template <class Enter>
void multiply(const Product product, Enter enter) {
  constexpr bool kRescales = std::is_same_v<Enter, AddToRescaled>;
  if constexpr (kRescales) {
    for (int column = 0; column < product.columns; column += kLanes)
      scale_columns(product, column, load(enter.factors + column));
  }
  order_memory();
  for (int row = 0; row < product.rows; row += kRowStep) {
    for (int column = 0; column < product.columns; column += kColumnStep) {
      multiply_piece<kRescales || std::is_same_v<Enter, Add>>(product, row, column);
    }
  }
  order_memory();
  if constexpr (std::is_same_v<Enter, SetScaled>) {
    for (int column = 0; column < product.columns; column += kLanes)
      scale_columns(product, column, splat(enter.factor));
  }
}

CLEARHEAD_END_TARGET
#endif
