// Brings rows into cache a few at a time, between the pieces of a matrix product.
//
// One head's rows usually lie a page or so apart, where the processor's own prefetchers do not follow.
#pragma once

#include <array>

#include "backends/cpu/schedule.hpp"

namespace clearhead::detail::cpu {

/// A stack of runs of rows: what was added last is fetched first. It only gives hints, so it may drop any.
class Prefetcher {
 public:
  void start_panel() { count_ = panel_count_ = 0; }

  /// Drops what is left of the runs that were added for the tile before.
  void start_tile() { count_ = lesser(count_, panel_count_); }

  /// Keeps the runs added so far until the next panel.
  void keep_for_panel() { panel_count_ = count_; }

  void add(const void* first, int64_t stride_bytes, int rows, int row_bytes) {
    if (rows > 0 && count_ < kCapacity)
      runs_[count_++] = {static_cast<const char*>(first), stride_bytes, rows, row_bytes};
  }

  void add_queries(const Params& params, const Rows& tensor, int size, const Panel& panel) {
    for (int number = panel.block_count - 1; number >= 0; --number) {
      const Block block = panel.block(number);
      const int first = panel.unit.sequence.queries.start + block.queries.begin;
      add(params, tensor, size, tensor.offset(panel.unit.index, block.heads.begin, first), block.queries.size());
    }
  }

  void add_keys(const Params& params, const Rows& tensor, int size, const Unit& unit, int tile) {
    unit.for_each_run(params, unit.keys_of(tile), [&](Range run, KeyPlace first) {
      add(params, tensor, size, tensor.offset(first.block, unit.key_head, first.row), run.size());
    });
  }

  void add_key_tile(const Params& params, const Unit& unit, int tile) {
    add_keys(params, params.v, params.value_dim, unit, tile);
    add_keys(params, params.k, params.key_dim, unit, tile);
  }

  /// Fetches whole rows, of about this many bytes in all.
  void advance(int bytes) {
    while (bytes > 0 && count_ > 0) {
      Run& run = runs_[count_ - 1];
      for (int at = 0; at < run.row_bytes; at += kLineBytes) __builtin_prefetch(run.row + at, 0, kSecondLevel);
      bytes -= greater(run.row_bytes, kLineBytes);
      if (--run.rows > 0) {
        run.row += run.stride_bytes;
      } else {
        --count_;
      }
    }
  }

 private:
  static constexpr int kCapacity = 5 * kMaxPanelBlocks;
  static constexpr int kLineBytes = 64;
  static constexpr int kSecondLevel = 2;

  struct Run {
    const char* row;
    int64_t stride_bytes;
    int rows;
    int row_bytes;
  };

  void add(const Params& params, const Rows& tensor, int size, int64_t offset, int rows) {
    if (tensor.column_stride != 1 || rows == 0) return;
    const int bytes = size_of(params.dtype);
    add(static_cast<const char*>(tensor.data) + offset * bytes, tensor.row_stride * bytes, rows, size * bytes);
  }

  std::array<Run, kCapacity> runs_{};
  int count_ = 0;
  int panel_count_ = 0;
};

}  // namespace clearhead::detail::cpu
