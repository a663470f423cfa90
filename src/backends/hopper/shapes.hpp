// Tile sizes for each class of head sizes. The kernels and the host code both take them from here.
#pragma once

#include "backends/gpu/mask_summary.hpp"
#include "core/params.hpp"

namespace clearhead::detail::hopper {

inline constexpr int kPanelColumns = 64;
inline constexpr int kGroupRows = 64;  // of a warpgroup's fragments
inline constexpr int kWarpRows = 16;
inline constexpr int kMaxHeadSize = 256;
inline constexpr int kSharedBytes = 227 * 1024;

/// Smaller heads run in the next class up: TMA reads zeros for the missing columns and does not store them.
struct HeadClass {
  int key_dim;
  int value_dim;

  constexpr bool operator==(const HeadClass&) const = default;
};

constexpr HeadClass head_class_of(int key_dim, int value_dim) {
  if (key_dim <= 64 && value_dim <= 64) return {64, 64};
  if (key_dim <= 128 && value_dim <= 128) return {128, 128};
  if (key_dim <= 192 && value_dim <= 128) return {192, 128};
  return {256, 256};
}

/// `general` decides at run time on masks, dropout and every change to the scores.
enum class Variant : std::uint8_t { plain, dropout, general };

/// The other variants take the row maximum before scaling, which needs a scale safely above zero.
CLEARHEAD_HOST_DEVICE constexpr bool scale_keeps_order(float scale) {
  return scale > 1e-15F;
}

inline Variant variant_of(const Params& params) {
  if (params.mask.data != nullptr || params.bias.data != nullptr || params.alibi_slopes.data != nullptr ||
      params.softcap != 0 || !scale_keeps_order(static_cast<float>(params.scale))) {
    return Variant::general;
  }
  return params.dropout.rate > 0 ? Variant::dropout : Variant::plain;
}

using gpu::TileShape;

constexpr int forward_tile_keys(HeadClass heads, Variant variant) {
  return heads.key_dim == 256 || (heads.key_dim == 192 && variant == Variant::general) ? 64 : 128;
}

inline constexpr int kForwardQueries = 2 * kGroupRows;
inline constexpr int kTallForwardQueries = 3 * kGroupRows;

/// Small heads are bound by their exponentials, which a third warpgroup keeps busier.
constexpr bool has_tall_forward(HeadClass heads, Variant variant) {
  return heads.key_dim == 64 && variant == Variant::plain;
}

/// About how many keys a query sees, as far as the host can tell without the lengths.
inline int typical_reach(const Params& params) {
  const int length = lesser(params.queries.rows, params.keys.rows) / (params.packed ? greater(params.batch, 1) : 1);
  const int span = params.band.chunk != 0 ? lesser(params.band.chunk, length) : length;
  return lesser(params.band.left, span / 2) + lesser(params.band.right, span / 2);
}

/// Tall tiles waste more at edges, so they serve rows that see many keys. Determinism rules them out, since the choice
/// depends on the batch.
inline TileShape forward_tile(const Params& params) {
  const HeadClass heads = head_class_of(params.key_dim, params.value_dim);
  const Variant variant = variant_of(params);
  const bool tall = has_tall_forward(heads, variant) && !params.deterministic && typical_reach(params) >= 2048;
  return {tall ? kTallForwardQueries : kForwardQueries, forward_tile_keys(heads, variant)};
}

constexpr TileShape backward_tile(HeadClass heads) {
  return {64, heads.key_dim <= 192 ? 128 : 64};
}

/// Wider heads leave the backward no room for a tile of the bias.
constexpr bool backward_maps_bias(HeadClass heads) {
  return heads.key_dim <= 128;
}

}  // namespace clearhead::detail::hopper
