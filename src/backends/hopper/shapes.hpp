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
  return scale > 1e-30F;
}

inline Variant variant_of(const Params& params) {
  if (params.mask.data != nullptr || params.bias.data != nullptr || params.alibi_slopes.data != nullptr ||
      params.softcap != 0 || !scale_keeps_order(static_cast<float>(params.scale))) {
    return Variant::general;
  }
  return params.dropout.rate > 0 ? Variant::dropout : Variant::plain;
}

using gpu::TileShape;

constexpr TileShape forward_tile(HeadClass heads, Variant variant) {
  if (heads.key_dim == 192 && variant == Variant::general) return {128, 64};
  return {128, heads.key_dim == 256 ? 64 : 128};
}

constexpr TileShape backward_tile(HeadClass heads) {
  return {64, heads.key_dim <= 128 ? 128 : 64};
}

/// Wider heads leave the backward no room for a tile of the bias.
constexpr bool backward_maps_bias(HeadClass heads) {
  return heads.key_dim <= 128;
}

}  // namespace clearhead::detail::hopper
