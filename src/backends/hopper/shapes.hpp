// Tile sizes for each class of head sizes. The kernels and the host code both take them from here.
#pragma once

#include <array>

#include "backends/gpu/tile_numbers.hpp"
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

/// `general` decides at run time on masks, dropout and every change to the scores.
enum class Variant : std::uint8_t { plain, dropout, masked, masked_dropout, general };

CLEARHEAD_HOST_DEVICE constexpr bool always_masked(Variant variant) {
  return variant == Variant::masked || variant == Variant::masked_dropout;
}

CLEARHEAD_HOST_DEVICE constexpr bool takes_masks(Variant variant) {
  return always_masked(variant) || variant == Variant::general;
}

CLEARHEAD_HOST_DEVICE constexpr bool always_drops(Variant variant) {
  return variant == Variant::dropout || variant == Variant::masked_dropout;
}

CLEARHEAD_HOST_DEVICE constexpr bool takes_dropout(Variant variant) {
  return always_drops(variant) || variant == Variant::general;
}

/// The other variants take the row maximum before scaling, which needs a scale safely above zero.
CLEARHEAD_HOST_DEVICE constexpr bool scale_keeps_order(float scale) {
  return scale > 1e-15F;
}

inline Variant variant_of(const Params& params) {
  if (params.bias.data != nullptr || params.alibi_slopes.data != nullptr || params.softcap != 0 ||
      !scale_keeps_order(static_cast<float>(params.scale))) {
    return Variant::general;
  }
  if (params.masked()) return params.dropout.rate > 0 ? Variant::masked_dropout : Variant::masked;
  return params.dropout.rate > 0 ? Variant::dropout : Variant::plain;
}

/// Cheapest first.
inline constexpr auto kHeadClasses = std::to_array<HeadClass>(
    {{16, 16}, {32, 32}, {64, 64}, {80, 80}, {96, 96}, {128, 128}, {192, 128}, {160, 160}, {192, 192}, {256, 256}});

/// Every kernel has these classes. Only the variants that take no mask have those between.
constexpr bool is_panel_class(HeadClass heads) {
  return heads.key_dim == 64 || heads.value_dim == 128 || heads.key_dim == 256;
}

inline HeadClass first_class_for(const Params& params, bool of_panels) {
  for (const HeadClass heads : kHeadClasses) {
    const bool fits = params.key_dim <= heads.key_dim && params.value_dim <= heads.value_dim;
    if (fits && (!of_panels || is_panel_class(heads))) return heads;
  }
  return kHeadClasses.back();
}

inline HeadClass panel_class_of(const Params& params) {
  return first_class_for(params, true);
}

inline HeadClass head_class_of(const Params& params) {
  return first_class_for(params, takes_masks(variant_of(params)));
}

using gpu::TileNumbers;
using gpu::TileShape;

constexpr TileShape usual_forward_tile(HeadClass heads, Variant variant) {
  const bool narrow =
      heads.value_dim > 128 || (variant == Variant::general ? heads.key_dim == 192 : heads.key_dim <= 64);
  return {2 * kGroupRows, narrow ? 64 : 128};
}

/// Small heads are bound by their exponentials, which more warpgroups keep busier: those of a second block, which fits
/// if the tiles are narrow, or a third one in a tall tile.
constexpr int forward_blocks_per_multiprocessor(HeadClass heads, TileShape tile) {
  return heads.key_dim <= 64 && tile.keys == 64 ? 2 : 1;
}

constexpr TileShape tall_forward_tile(HeadClass heads) {
  return {3 * kGroupRows, heads.key_dim <= 64 ? 128 : 96};
}

constexpr bool has_tall_forward(HeadClass heads, Variant variant) {
  return heads.key_dim <= 96 && variant == Variant::plain;
}

/// Such starts say nothing of the lengths.
inline bool has_slot_for_every_token(const Params& params) {
  return params.packed && params.batch >= lesser(params.queries.rows, params.keys.rows);
}

/// About how many keys a query sees, as far as the host can tell without the lengths.
inline int typical_reach(const Params& params) {
  const int rows = lesser(params.queries.rows, params.keys.rows);
  const int length = has_slot_for_every_token(params) ? lesser(rows, 2048)
                     : params.packed                  ? rows / greater(params.batch, 1)
                                                      : rows;
  const int span = params.band.chunk != 0 ? lesser(params.band.chunk, length) : length;
  return lesser(params.band.left, span / 2) + lesser(params.band.right, span / 2);
}

/// Tall tiles waste more at edges, so they serve rows that see many keys, or at head size 80 whole sequences that they
/// pad no more than the usual ones do. Determinism rules them out, since the choice depends on the batch.
inline TileShape forward_tile(const Params& params) {
  const HeadClass heads = head_class_of(params);
  const Variant variant = variant_of(params);
  const TileShape usual = usual_forward_tile(heads, variant);
  if (!has_tall_forward(heads, variant) || params.deterministic) return usual;
  const TileShape tall = tall_forward_tile(heads);
  const auto padded = [&](TileShape tile) {
    return int64_t{round_up(params.queries.rows, tile.queries)} * round_up(params.keys.rows, tile.keys);
  };
  const int reach = typical_reach(params);
  const bool whole = !params.ragged() && reach >= greater(params.keys.rows - 1, 512);
  const int long_reach = heads.key_dim < 64 ? 4096 : 2048;
  return reach >= long_reach || (heads.key_dim == 80 && whole && padded(tall) <= padded(usual)) ? tall : usual;
}

/// Whether later kernels compute the query gradient, and the backward kernel only the other two.
constexpr bool has_query_pass(HeadClass heads, Variant variant) {
  return heads.key_dim > 128 && variant != Variant::general;
}

constexpr TileShape backward_tile(HeadClass heads, Variant variant) {
  return {64, heads.value_dim > 128 || has_query_pass(heads, variant) ? 64 : 128};
}

inline constexpr TileShape kQueryGradientTile{2 * kGroupRows, 64};

/// Whether each of the backward's two computing warpgroups takes half of the columns of a step's query gradient.
constexpr bool halves_query_gradient(HeadClass heads) {
  return heads.key_dim > 64 && heads.key_dim <= 128;
}

/// The columns of a gradient that the backward kernel sums together.
constexpr int sum_width(HeadClass heads, Variant variant) {
  if (has_query_pass(heads, variant)) return 32;
  return halves_query_gradient(heads) ? heads.key_dim / 2 : lesser(heads.key_dim, kPanelColumns);
}

/// Waiting for a part of a sum to land, and announcing it, takes longer than a step. So where both warpgroups send
/// alike and have two slots, each writer serves one slot of both, and has two steps' time. Otherwise it serves one
/// warpgroup.
constexpr bool writers_take_turns(HeadClass heads, Variant variant) {
  return halves_query_gradient(heads) && variant != Variant::general;
}

/// Whether the backward's products subtract the queries' offsets and deltas; see QueryTerms. Dropout needs the deltas
/// themselves.
constexpr bool subtracts_in_products(Variant variant) {
  return !takes_dropout(variant);
}

/// Up to this head size, the backward of a small problem needs no kernel before it.
inline constexpr int kWidestSelfPrepared = 128;

/// Wider heads leave the backward no room for a tile of the bias.
constexpr bool backward_maps_bias(HeadClass heads) {
  return heads.key_dim <= 128;
}

}  // namespace clearhead::detail::hopper
