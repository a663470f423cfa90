// The sizes of the decoding kernels, and which sequences they take. Pure, and in every build.
#pragma once

#include "backends/gpu/invariance.hpp"
#include "backends/mma/shapes.hpp"

namespace clearhead::detail::gpu::decoding {

/// A worker is a block of this many warps, and takes this many rows.
inline constexpr int kWarps = 4;
inline constexpr int kWorkerRows = 16;

/// Of shared memory: keys, values and queries, a tile's weights, and each lane's maxima and sums.
CLEARHEAD_HOST_DEVICE constexpr int worker_bytes(int columns, int tile_keys) {
  return 2 * (2 * tile_keys + kWorkerRows) * columns + 2 * kWorkerRows * tile_keys + 16 * 32 * kWarps;
}

/// Each warp stores its own columns of a row, with sums of its own.
CLEARHEAD_HOST_DEVICE constexpr int piece_row_floats(int columns) {
  return kWarps * stored_row_floats(columns / kWarps);
}

/// Up to here, reading the keys once for every kWorkerRows rows beats a tile for each query head.
inline constexpr int kFewQueries = 16;

/// Whether all sequences are left to the decoding kernels, which are right for any. The host cannot see packed
/// sequences' lengths. It goes by the longest that the others leave room for, and takes the chance of a short prompt
/// among speculative steps rather than start two more kernels for each such step.
inline bool decodes_alone(const Params& params) {
  constexpr int kSpeculativeStep = 8;
  constexpr int kShortPrompt = 128;
  const int rows = params.queries.rows;
  if (!params.packed) return rows <= kFewQueries;
  const int longest = rows - params.batch + 1;
  return longest <= kFewQueries || (longest <= kShortPrompt && rows / kSpeculativeStep <= params.batch);
}

/// Whether the rows, and the line of runs.hpp, can be counted in 32 bits whatever the lengths are.
inline bool is_countable(const Params& params) {
  const int64_t rows = int64_t{params.packed ? 1 : params.batch} * params.queries.rows;
  const int64_t queries = decodes_alone(params) ? rows : lesser(rows, int64_t{kFewQueries} * params.batch);
  const double units = params.batch + static_cast<double>(queries) * params.group() / kWorkerRows;
  return queries * params.queries.heads <= kMaxRows && units * (params.keys.rows / 64.0 + 4) <= 2.0 * kMaxRows;
}

/// Without pages, only where the split-key kernels would break row invariance and a tiled one would be slow.
inline bool suits(const Params& params, const Machine& /*machine*/) {
  return is_countable(params) && (params.paged() || (params.deterministic && decodes_alone(params)));
}

/// How a backend's tiled kernel arrives at its weights, which decoding has to repeat.
struct Rounding {
  int tile_keys;
  float unit;         // of the scores
  bool changes;       // the scores are more than dot products
  bool quick;         // they change by QuickScores, and not by mma/scores.cuh
  bool scales_early;  // if quick
};

}  // namespace clearhead::detail::gpu::decoding
