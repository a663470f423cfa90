// What the GPU's tangent kernels share: their arguments, and the small kernels before and after them.
#pragma once

#include "backends/gpu/mask_tiles.hpp"
#include "backends/gpu/score_constants.hpp"
#include "backends/gpu/work_list.hpp"
#include "backends/launch.hpp"
#include "core/tangent_math.hpp"

namespace clearhead::detail::gpu {

struct DualRows {
  Rows value;
  Rows tangent;  // optional
};

/// The two sides mirror each other. The keyed tensors, q and k, give the scores, and the valued ones, grad_out and v,
/// give grad_weight. Each side's results sum the other side's rows.
struct SideTensors {
  DualRows keyed;
  DualRows valued;
  Rows keyed_result;   // the tangent of q's or k's gradient; optional
  Rows valued_result;  // that of the output, or of v's gradient; optional

  CLEARHEAD_HOST_DEVICE bool has_results() const {
    return keyed_result.data != nullptr || valued_result.data != nullptr;
  }
};

struct TangentArguments {
  Params params;
  TangentTensors tensors;
  ScoreConstants constants;
  SideTensors sides[2];     // the queries', and the keys'
  TangentRow<float>* rows;  // by row_index
  int* lengths_valid;       // null unless ragged
  MaskTiles mask;
  TileNumbers<> numbers;  // of the tiles in `list`
  WorkList list;          // of the kernel that runs; it has no table

  /// Takes its scratch from the workspace. Rows must be aligned. A mask's tiles are squares of `mask_rows`.
  TangentArguments(const Params& problem, const TangentTensors& given, int mask_rows, WorkspaceCursor& workspace);

  /// Sets `list` for a kernel with a block for each tile of one side, and returns the number of blocks.
  int64_t list_tiles(bool over_keys, int tile_rows, const Machine& machine);
};

/// Comes first. Checks the lengths, classifies the tiles of a mask, and fills the rows of the results that no sequence
/// uses.
void prepare_tangents(const TangentArguments& arguments, const Launch& launch);

/// Comes after the rows' moments: the results of the sinks, and of a bias that is the same for all keys.
void write_row_sums(const TangentArguments& arguments, const Launch& launch);

}  // namespace clearhead::detail::gpu
