// The operands of the products: a block of query rows, a tile of key rows, and the patch where they meet.
//
// Scores are held with a key to a row and a query to a lane. So the softmax needs no sum across lanes, and keys and
// values are never transposed.
#pragma once

#include <array>

#include "backends/cpu/gatherer.hpp"
#include "backends/cpu/kernels/rows.hpp"
#include "backends/cpu/schedule.hpp"
#include "backends/launch.hpp"
#include "core/dropout.hpp"
#include "core/score.hpp"

CLEARHEAD_BEGIN_TARGET

template <class T>
using ByLane = std::array<T, kBlockLanes>;

/// What each lane of a block stands for. Lanes from `count` to `padded` see no key.
struct Lanes {
  Block block;
  int count;
  int padded;  // a multiple of kColumnStep
  Range keys_of_any;
  Range keys_of_all;
  ByLane<int> query;
  ByLane<int> head;
  ByLane<uint32_t> first_key;
  ByLane<uint32_t> key_count;
  ByLane<uint32_t> lined_up_key;  // signed
  ByLane<float> slope;
  ByLane<uint32_t> query_word;
  DropoutStream dropout;  // of any of the heads, which share the keys' words
};

inline void describe_lanes(const Params& params, const Unit& unit, const Block& block, Lanes& lanes) {
  lanes.block = block;
  lanes.count = block.queries.size() * block.heads.size();
  lanes.padded = round_up(lanes.count, kColumnStep);
  lanes.keys_of_any = unit.visibility.keys_of_any(block.queries);
  lanes.keys_of_all = unit.visibility.keys_of_all(block.queries);
  int lane = 0;
  for (int query = block.queries.begin; query < block.queries.end; ++query) {
    const Range keys = unit.visibility.keys_of(query);
    for (int head = block.heads.begin; head < block.heads.end; ++head, ++lane) {
      lanes.query[lane] = query;
      lanes.head[lane] = head;
      lanes.first_key[lane] = keys.begin;
      lanes.key_count[lane] = keys.empty() ? 0 : keys.size();
      lanes.lined_up_key[lane] = query + unit.sequence.shift();
      lanes.slope[lane] = alibi_slope(params, unit.index, head);
    }
  }
  for (; lane < lanes.padded; ++lane) {
    lanes.first_key[lane] = lanes.key_count[lane] = lanes.lined_up_key[lane] = lanes.query_word[lane] = 0;
    lanes.slope[lane] = 0;
  }
  if (params.dropout.rate > 0) {
    for (int head = block.heads.begin; head < block.heads.end; ++head) {
      lanes.dropout = DropoutStream(params.dropout, unit.index, head);
      for (lane = head - block.heads.begin; lane < lanes.count; lane += block.heads.size()) {
        lanes.query_word[lane] = lanes.dropout.query_word(unit.sequence.placement.query_position + lanes.query[lane]);
      }
    }
  }
}

inline int64_t row_index_of(const Params& params, const Unit& unit, const Lanes& lanes, int lane) {
  return params.row_index(unit.index, lanes.head[lane], unit.sequence.queries.start + lanes.query[lane]);
}

inline Row query_row(const Params& params, const Rows& tensor, int size, const Unit& unit, int head, int query) {
  return row_of(tensor, params.dtype, size, unit.index, head, unit.sequence.queries.start + query);
}

/// Not for a paged cache.
inline Row key_row(const Params& params, const Rows& tensor, int size, const Unit& unit, int key) {
  return row_of(tensor, params.dtype, size, unit.index, unit.key_head, unit.sequence.keys.start + key);
}

/// One bit for each lane.
using LaneSet = uint64_t;

/// Reads a block's rows of `tensor` into `across`, [lane][cell].
inline void read_block(const Params& params, const Rows& tensor, const Width& width, const Unit& unit,
                       const Lanes& lanes, LaneSet as_zeros, float* across) {
  for (int lane = 0; lane < lanes.padded; ++lane) {
    float* cells = across + lane * width.cells;
    if (lane < lanes.count && ((as_zeros >> lane) & 1U) == 0) {
      read_cells(query_row(params, tensor, width.size, unit, lanes.head[lane], lanes.query[lane]), cells, width.cells);
    } else {
      fill(cells, width.cells, 0);
    }
  }
}

/// From [lane][cell] to [cell][lane].
inline void transpose_block(const float* across, const Width& width, const Lanes& lanes, float* transposed) {
  transpose(across, width.cells, lanes.padded, width.cells, transposed, kBlockLanes);
}

/// Writes `transposed`, [column][lane], times each lane's factor. `staging` holds a block of rows.
inline void write_block(const Params& params, const Rows& tensor, const Width& width, const Unit& unit,
                        const Lanes& lanes, LaneSet as_zeros, const float* transposed, const ByLane<float>& factors,
                        float* staging) {
  transpose(transposed, kBlockLanes, width.floats, lanes.padded, staging, width.floats);
  for (int lane = 0; lane < lanes.count; ++lane) {
    const Row row = query_row(params, tensor, width.size, unit, lanes.head[lane], lanes.query[lane]);
    if (((as_zeros >> lane) & 1U) == 0) {
      write_floats(row, staging + lane * width.floats, factors[lane]);
    } else {
      write_zeros(row);
    }
  }
}

/// Whether the left operand of a product must have consecutive cells.
inline constexpr bool kLeftIsRowMajor = kDepthStep > 1;
inline constexpr int kKeyCells = kTileKeys / kCellDepth;
inline constexpr int kLaneCells = kBlockLanes / kCellDepth;

/// Some rows of k or v, as cells.
struct KeyTile {
  Width width;
  float* across;      // [key][cell]
  float* down;        // [cell of keys][column]
  float* transposed;  // [column][cell of keys], where kLeftIsRowMajor
};

inline KeyTile take_key_tile(WorkspaceCursor& cursor, const Width& width) {
  const int64_t cells = int64_t{kTileKeys} * width.cells;
  auto* across = cursor.take<float>(cells);
  return {width, across, kCellDepth == 1 ? across : cursor.take<float>(cells),
          kLeftIsRowMajor ? cursor.take<float>(cells) : nullptr};
}

/// The keys in a tile: consecutive ones, or for a gathered tile those that it lists.
struct TileKeys {
  Range range;
  const int* listed = nullptr;

  int size() const { return range.size(); }
  int operator[](int row) const { return listed == nullptr ? range.begin + row : listed[row]; }
};

inline TileKeys keys_in(const GatheredTile& tile) {
  return {{0, static_cast<int>(tile.keys.size())}, tile.keys.data()};
}

inline void read_key_tile(const Params& params, const Rows& tensor, const Unit& unit, TileKeys keys,
                          const KeyTile& tile) {
  const int cells = tile.width.cells;
  if (params.paged()) {  // it has no Mask, so its keys are consecutive
    unit.for_each_run(params, keys.range, [&](Range run, KeyPlace first) {
      float* const to = tile.across + (run.begin - keys.range.begin) * cells;
      for (int row = 0; row < run.size(); ++row) {
        read_cells(row_of(tensor, params.dtype, tile.width.size, first.block, unit.key_head, first.row + row),
                   to + row * cells, cells);
      }
    });
  } else {
    for (int row = 0; row < keys.size(); ++row) {
      read_cells(key_row(params, tensor, tile.width.size, unit, keys[row]), tile.across + row * cells, cells);
    }
  }
  fill(tile.across + keys.size() * cells, (round_up(keys.size(), kRowStep) - keys.size()) * cells, 0);
}

/// Readies a tile for sum_over_keys.
inline void regroup_key_tile(TileKeys keys, const KeyTile& tile) {
  const int rows = round_up(keys.size(), kRowStep);
  regroup_down(tile.across, rows, tile.width, tile.down);
  if constexpr (kLeftIsRowMajor) {
    transpose(tile.down, tile.width.floats, rows / kCellDepth, tile.width.floats, tile.transposed, kKeyCells);
  }
}

/// The part of a key tile that a block may see. Matrices of scores are [row of the patch][lane].
struct Patch {
  Range keys;                              // those that exist
  int tile_row;                            // of the first key
  int rows;                                // the keys, padded to a multiple of kRowStep; 0 when nothing is visible
  bool masked;                             // the mask hides some of it
  Prefetcher* prefetcher;                  // advanced by the patch's products
  const GatheredTile* gathered = nullptr;  // then `keys` counts its rows
};

/// result = tile * block, summed over the head size.
template <class Enter>
void multiply_keys_by_block(const KeyTile& tile, const float* block_transposed, const Patch& patch, const Lanes& lanes,
                            float* result, Enter enter) {
  multiply({.left = tile.across + patch.tile_row * tile.width.cells,
            .left_row_stride = tile.width.cells,
            .left_cell_stride = 1,
            .right = block_transposed,
            .right_stride = kBlockLanes,
            .result = result,
            .result_stride = kBlockLanes,
            .rows = patch.rows,
            .columns = lanes.padded,
            .depth = tile.width.depth,
            .prefetcher = patch.prefetcher},
           enter);
}

/// result[column][lane] takes tile * weights, summed over the keys. The weights come from store_down.
template <class Enter>
void sum_over_keys(const KeyTile& tile, const float* weights, const Patch& patch, const Lanes& lanes, float* result,
                   Enter enter) {
  const int cell_stride = kLeftIsRowMajor ? 1 : tile.width.floats;
  multiply({.left = (kLeftIsRowMajor ? tile.transposed : tile.down) + patch.tile_row / kCellDepth * cell_stride,
            .left_row_stride = kLeftIsRowMajor ? kKeyCells : 1,
            .left_cell_stride = cell_stride,
            .right = weights,
            .right_stride = kBlockLanes,
            .result = result,
            .result_stride = kBlockLanes,
            .rows = round_up(tile.width.size, kRowStep),
            .columns = lanes.padded,
            .depth = patch.rows / kCellDepth,
            .prefetcher = patch.prefetcher},
           enter);
}

/// sums[key][column] += factors * a block's rows, summed over the lanes. The block is [cell of lanes][column].
inline void add_over_lanes(const float* factors, const float* block, const Width& width, const Patch& patch,
                           const Lanes& lanes, float* sums) {
  multiply({.left = factors,
            .left_row_stride = kLaneCells,
            .left_cell_stride = 1,
            .right = block,
            .right_stride = width.floats,
            .result = sums + patch.tile_row * width.floats,
            .result_stride = width.floats,
            .rows = patch.rows,
            .columns = round_up(width.size, kColumnStep),
            .depth = depth_of(lanes.count),
            .prefetcher = patch.prefetcher},
           Add{});
}

CLEARHEAD_END_TARGET
