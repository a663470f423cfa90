// The tables that divide a pass among blocks and among launches. list_work.cu fills them on the device.
#pragma once

#include <vector_types.h>

#include "backends/hopper/wide/shapes.hpp"
#include "core/visibility.hpp"

namespace clearhead::detail::hopper::wide {

/// Up to kTile rows, and the keys that they walk. Those are the *slots* from `first` on: the sequence's keys, or the
/// keys that a list names, in their order.
struct alignas(16) Item {
  static constexpr int kNone = -1;

  int number;  // kNone ends a block's work
  int index;   // of the sequence
  int key_head;
  int head;  // of the first row
  int query;
  int rows;
  int first;
  int slots;
  int place;  // the backward's: where its first step is in its piece, or if it gathers, its sequence's first KeyTile
  Sequence sequence;
  int first_step;  // see Scatter::in_phase
  int reach;       // how many keys its list chooses from
  const int* list;

  CLEARHEAD_HOST_DEVICE int steps() const { return ceil_div(slots, kTile); }

  /// The step that a backward which gathers takes after `taken` others.
  CLEARHEAD_HOST_DEVICE int step_after(int taken) const {
    const int step = first_step + taken;
    return step * kTile < slots ? step : step - steps();
  }
};

/// The items that one launch takes run up to the next piece's first. Their scratch memory has a fixed size.
struct Piece {
  int first;
  int claimed_items;
  int claimed_jobs;
  unsigned steps_taken;  // by all blocks; see Scatter::in_phase
  int moved;             // its last items, which go first: the longest of a head that the next piece ends

  CLEARHEAD_HOST_DEVICE int item_after(int claimed) const {
    const int end = this[1].first;
    if (claimed >= end - first) return Item::kNone;
    return (claimed < moved ? end : first) + claimed - moved;
  }
};

/// Some keys of one sequence and key head.
struct KeyTile {
  int index;  // of the sequence
  int head;
  int tile;
  Range items;  // all those of its sequence and head
};

/// Items and KeyTiles are both numbered by key head, then by sequence. With invalid lengths there are none.
struct Work {
  Tiling tiling;
  int tile_keys;  // of a KeyTile
  int sequences;
  int key_heads;
  int most_slots;  // of an item
  int piece_count;
  int piece_size;  // in steps if counts_steps, and otherwise in items
  bool counts_steps;
  bool* valid;
  int2* tiles_before;  // [sequences + 1], of queries and of keys
  Item* items;
  Piece* pieces;  // [piece_count + 1]

#ifdef __CUDACC__
  __device__ int item_count() const {
    return key_heads * tiles_before[sequences].x * tiling.parts;
  }
  __device__ int key_tile_count() const {
    return key_heads * tiles_before[sequences].y;
  }
  __device__ Range items_of(int piece) const {
    return {pieces[piece].first, pieces[piece + 1].first};
  }

  __device__ int first_item(int head, int index) const {
    return (head * tiles_before[sequences].x + tiles_before[index].x) * tiling.parts;
  }

  __device__ int first_key_tile(int head, int index) const {
    return head * tiles_before[sequences].y + tiles_before[index].y;
  }

  __device__ KeyTile key_tile(int number) const {
    const int head = number / tiles_before[sequences].y;
    const int rest = number - first_key_tile(head, 0);
    const int index = last_index_where(sequences, [&](int i) { return tiles_before[i].y <= rest; });
    return {index, head, rest - tiles_before[index].y, {first_item(head, index), first_item(head, index + 1)}};
  }

  /// Those that a piece's items may see. Each KeyTile is in some piece's, even if its sequence has no queries.
  __device__ Range key_tiles_of(int piece) const {
    const Range own = items_of(piece);
    if (piece > 0 && own.empty()) return {};
    const int begin = piece == 0 ? 0 : first_key_tile(items[own.begin].key_head, items[own.begin].index);
    if (own.end == item_count()) return {begin, key_tile_count()};
    const Item& next = items[own.end];
    const bool goes_on = first_item(next.key_head, next.index) < own.end;
    return {begin, first_key_tile(next.key_head, next.index + (goes_on ? 1 : 0))};
  }
#endif
};

/// Also check the lengths, and fill the results' unused rows.
void list_work(const Params& params, const Work& work, const ForwardTensors& tensors, const Launch& launch);
void list_work(const Params& params, const Work& work, const BackwardTensors& tensors, const Launch& launch);

}  // namespace clearhead::detail::hopper::wide
