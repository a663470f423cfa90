// How the wide and the gathering kernels tile a problem, and which problems suit them. Pure, and in every build.
#pragma once

#include <numeric>

#include "backends/hopper/shapes.hpp"
#include "backends/launch.hpp"

namespace clearhead::detail::hopper::wide {

inline constexpr int kMaxKeySize = 576;
inline constexpr int kMaxValueSize = 512;

/// The rows of an item, and the keys of a step.
inline constexpr int kTile = kGroupRows;

/// A key's place in its query's list has to fit 16 bits.
inline constexpr int kMostChosenKeys = 0xFFFF;

CLEARHEAD_HOST_DEVICE constexpr int panels_of(int dim) {
  return ceil_div(dim, kPanelColumns);
}

/// An item's rows are queries of one head, or else heads of one query that see the same keys.
struct Tiling {
  bool by_heads;
  bool gathers;  // its keys are those of its query's list
  int share;     // heads that see the same keys
  int parts;     // items for each key head and tile of queries

  CLEARHEAD_HOST_DEVICE int queries() const { return by_heads ? 1 : kTile; }
};

inline Tiling gathered_tiling(const Params& params) {
  const MaskLists& lists = params.mask_lists;
  const int share = lists.head_stride == 0 ? params.group() : std::gcd(params.group(), lists.sharing_heads);
  return {true, true, share, params.group() / share * ceil_div(share, kTile)};
}

inline Tiling tiling_by_queries(const Params& params) {
  return {false, false, 1, params.group()};
}

/// Whichever makes fewer items. A row's bits are the same in both.
inline Tiling forward_tiling(const Params& params) {
  const Tiling by_heads{true, false, params.group(), ceil_div(params.group(), kTile)};
  const int64_t rows = params.packed ? ceil_div(params.queries.rows, greater(params.batch, 1)) : params.queries.rows;
  const bool fewer = !has_slot_for_every_token(params) &&
                     rows * by_heads.parts < ceil_div<int64_t>(rows, kTile) * params.group() * 3 / 4;
  return fewer ? by_heads : tiling_by_queries(params);
}

/// The most keys that a query's list names.
inline int64_t chosen_keys(const Params& params) {
  return int64_t{params.mask_lists.entries} * params.mask_lists.block_keys;
}

/// The most keys that the band lets a query see.
inline int64_t reach_of(const Band& band) {
  return lesser<int64_t>(int64_t{band.left} + band.right + 1, band.chunk != 0 ? band.chunk : kUnbounded);
}

inline bool has_wide_heads(const Params& params) {
  return greater(params.key_dim, params.value_dim) > hopper::kMaxHeadSize;
}

inline bool suits_wide(const Params& params, const Machine& /*machine*/) {
  return has_wide_heads(params);
}

/// A tiled kernel computes every score that the band allows, but a gathered key costs as much as many of those. The
/// lengths of packed sequences are unknown, so they count as one.
inline bool suits_gathered(const Params& params, const Machine& /*machine*/) {
  if (params.mask_lists.blocks == nullptr || chosen_keys(params) > kMostChosenKeys) return false;
  const int scores_for_a_key = has_wide_heads(params) ? 64 : 128;
  const Band& band = params.band;
  const int square = lesser(params.queries.rows, params.keys.rows);
  const int64_t seen = lesser<int64_t>(reach_of(band), params.keys.rows - (band.right == 0 ? square / 2 : 0));
  const double padding = static_cast<double>(round_up(params.queries.rows, kTile)) / greater(params.queries.rows, 1);
  const int64_t gathered = lesser(chosen_keys(params), seen) * scores_for_a_key * gathered_tiling(params).parts;
  return static_cast<double>(gathered) <= static_cast<double>(seen * params.group()) * padding;
}

}  // namespace clearhead::detail::hopper::wide
