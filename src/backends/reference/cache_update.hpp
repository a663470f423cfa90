// What FlashAttention's cache functions do before they attend: append new keys and values, rotate those keys and the
// queries, and work out the lengths and the page table that attention reads. One step, for host and device.
#pragma once

#include "backends/launch.hpp"
#include "core/elements.hpp"
#include "core/pages.hpp"

namespace clearhead::detail::reference {

/// [positions, pairs]
struct RotaryTable {
  const void* data = nullptr;
  DType dtype = DType::float32;
  int64_t position_stride = 0;
  int64_t pair_stride = 0;

  template <class Real>
  CLEARHEAD_HOST_DEVICE Real at(int64_t position, int pair) const {
    return load_float<Real>(data, dtype, position * position_stride + pair * pair_stride);
  }
};

struct Rotary {
  RotaryTable cos;
  RotaryTable sin;
  int64_t positions = 0;
  int pairs = 0;  // 0 for no rotation
  bool interleaved = false;
  bool queries_advance = false;  // otherwise all have the position of the first new key
  Integers firsts;               // that position, for each sequence
};

/// The table that attention reads where the caller's does not serve. An entry is block * block_step + row * row_step.
struct DerivedTable {
  int* data = nullptr;  // [batch, entries]
  int entries = 0;
  int tokens = 0;  // of an entry
  int block_step = 0;
  int row_step = 0;
};

enum class CacheFault : std::uint8_t { none, owner, new_starts, length, left_padding, rotary_position };

struct CacheUpdate {
  DType dtype = DType::bfloat16;  // of the cache and of what it gets
  int batch = 0;
  int key_dim = 0;
  int value_dim = 0;

  Rows k_cache;
  Rows v_cache;
  Pages pages;         // without a table, each owner has the one page of its own number
  int owners = 0;      // rows of the table, or of the cache
  Integers owner_of;   // optional, for each sequence
  Integers used;       // slots before the append, the left padding included
  Integers left_pads;  // optional

  Side fresh;  // the new keys and values
  Rows k;
  Rows v;

  Rotary rotary;
  DType q_dtype = DType::bfloat16;
  Side queries;
  Rows q;
  Rows rotated_q;

  int* lengths = nullptr;  // for attention: -1 where a sequence has a fault
  DerivedTable table;

  CLEARHEAD_HOST_DEVICE int capacity() const { return pages.size * pages.most; }
  CLEARHEAD_HOST_DEVICE int64_t owner(int index) const { return owner_of.data != nullptr ? owner_of[index] : index; }
  CLEARHEAD_HOST_DEVICE int64_t left_pad(int index) const { return left_pads.data != nullptr ? left_pads[index] : 0; }

  /// How many positions a sequence takes from the rotary tables. Attention itself checks the queries' starts.
  CLEARHEAD_HOST_DEVICE int rotated_positions(int index) const {
    const int count = length_fault(queries, index) == LengthFault::none ? extent_of(queries, index).length : 0;
    return greater(rotary.queries_advance ? count : lesser(count, 1), extent_of(fresh, index).length);
  }

  /// A caller that subtracts the new tokens from a spare sequence's total of 0, as transformers does, means no keys.
  CLEARHEAD_HOST_DEVICE bool is_spare(int index) const {
    return used[index] < 0 && used[index] == -extent_of(fresh, index).length;
  }

  CLEARHEAD_HOST_DEVICE CacheFault fault(int index) const {
    if (owner(index) < 0 || owner(index) >= owners) return CacheFault::owner;
    if (length_fault(fresh, index) != LengthFault::none) return CacheFault::new_starts;
    if (is_spare(index)) return left_pad(index) == 0 ? CacheFault::none : CacheFault::left_padding;
    const int count = extent_of(fresh, index).length;
    if (used[index] < 0 || used[index] > capacity() - count) return CacheFault::length;
    if (left_pad(index) < 0 || left_pad(index) > used[index] + count) return CacheFault::left_padding;
    if (rotary.pairs == 0) return CacheFault::none;
    const int64_t first = rotary.firsts[index];
    const bool inside = first >= 0 && first <= rotary.positions - rotated_positions(index);
    return inside ? CacheFault::none : CacheFault::rotary_position;
  }

  // The rest is for a sequence without a fault.

  CLEARHEAD_HOST_DEVICE int end(int index) const {
    return static_cast<int>(used[index]) + extent_of(fresh, index).length;
  }

  /// The block is -1 if the table's entry is outside the cache.
  CLEARHEAD_HOST_DEVICE KeyPlace place(int index, int slot) const {
    const auto row = static_cast<int>(owner(index));
    if (pages.table.data == nullptr) return {row, slot};
    const int64_t page = page_at(pages, row, slot / pages.size);
    return {page >= 0 && page < pages.count ? static_cast<int>(page) : -1, slot % pages.size};
  }
};

template <class Real>
struct UpdateCache : CacheUpdate {
  int shares;  // of a row: jobs that take its columns in turn

  CLEARHEAD_HOST_DEVICE int64_t jobs_of(const Side& side) const {
    return int64_t{side.starts.data != nullptr ? 1 : batch} * side.rows * side.heads * shares;
  }

  CLEARHEAD_HOST_DEVICE int64_t query_jobs() const { return rotary.pairs > 0 ? jobs_of(queries) : 0; }

  int64_t count() const {
    return batch == 0 ? 0 : jobs_of(fresh) + query_jobs() + int64_t{batch} * (table.entries + 1);
  }

  CLEARHEAD_HOST_DEVICE void operator()(int64_t job) const {
    if (job < jobs_of(fresh)) return append(share_of(fresh, job));
    job -= jobs_of(fresh);
    if (job < query_jobs()) return rotate_query(share_of(queries, job));
    job -= query_jobs();
    describe(static_cast<int>(job / (table.entries + 1)), static_cast<int>(job % (table.entries + 1)));
  }

 private:
  struct Share {
    int index;  // of the sequence
    int head;
    int row;       // in the tensor
    int position;  // in the sequence; -1 if the row is unused, or its sequence is spare or has a fault
    int column;    // the first
  };

  CLEARHEAD_HOST_DEVICE Share share_of(const Side& side, int64_t job) const {
    const int64_t token = job / shares / side.heads;
    Share share{static_cast<int>(token / side.rows), static_cast<int>(job / shares % side.heads),
                static_cast<int>(token % side.rows), -1, static_cast<int>(job % shares)};
    if (side.starts.data != nullptr) {
      share.index = last_index_where(batch, [&](int index) { return side.starts[index] <= share.row; });
    }
    if (length_fault(side, share.index) != LengthFault::none || fault(share.index) != CacheFault::none) return share;
    if (is_spare(share.index)) return share;
    const Extent extent = extent_of(side, share.index);
    if (share.row >= extent.start && share.row < extent.start + extent.length)
      share.position = share.row - extent.start;
    return share;
  }

  /// Copies a share of a row, with its first `pairs` pairs of columns turned by the angles of `position`.
  CLEARHEAD_HOST_DEVICE void move(const Share& share, const Rows& from, const Rows& to, int64_t offset, DType type,
                                  int size, int pairs, int64_t position) const {
    const int64_t source = from.offset(share.index, share.head, share.row);
    const auto read = [&](int column) {
      return load_float<Real>(from.data, type, source + column * from.column_stride);
    };
    for (int column = share.column; column < size; column += shares) {
      Real value = read(column);
      if (column < 2 * pairs) {
        const bool first = rotary.interleaved ? column % 2 == 0 : column < pairs;
        const int apart = rotary.interleaved ? 1 : pairs;
        const int pair = rotary.interleaved ? column / 2 : column - (first ? 0 : pairs);
        const Real other = first ? -read(column + apart) : read(column - apart);
        value = value * rotary.cos.at<Real>(position, pair) + other * rotary.sin.at<Real>(position, pair);
      }
      store_float(to.data, type, offset + column * to.column_stride, value);
    }
  }

  CLEARHEAD_HOST_DEVICE void append(const Share& share) const {
    if (share.position < 0) return;
    const KeyPlace to = place(share.index, static_cast<int>(used[share.index]) + share.position);
    if (to.block < 0) return;
    const int64_t position = rotary.firsts[share.index] + share.position;
    move(share, k, k_cache, k_cache.offset(to.block, share.head, to.row), dtype, key_dim, rotary.pairs, position);
    move(share, v, v_cache, v_cache.offset(to.block, share.head, to.row), dtype, value_dim, 0, 0);
  }

  CLEARHEAD_HOST_DEVICE void rotate_query(const Share& share) const {
    const int pairs = share.position < 0 ? 0 : rotary.pairs;
    const int64_t position =
        pairs == 0 ? 0 : rotary.firsts[share.index] + (rotary.queries_advance ? share.position : 0);
    move(share, q, rotated_q, rotated_q.offset(share.index, share.head, share.row), q_dtype, key_dim, pairs, position);
  }

  /// Writes an entry of the derived table, or after the last one the sequence's length.
  CLEARHEAD_HOST_DEVICE void describe(int index, int entry) const {
    const int length = fault(index) == CacheFault::none ? end(index) - static_cast<int>(left_pad(index)) : -1;
    if (entry == table.entries) {
      lengths[index] = length;
      return;
    }
    const int token = entry * table.tokens;
    const KeyPlace at = token < length ? place(index, static_cast<int>(left_pad(index)) + token) : KeyPlace{-1, 0};
    table.data[int64_t{index} * table.entries + entry] =
        at.block < 0 ? -1 : at.block * table.block_step + at.row * table.row_step;
  }
};

template <class Run>
void cache_update_pass(const CacheUpdate& update, int shares, Run run) {
  if (update.dtype == DType::float64 || update.q_dtype == DType::float64) {
    run(UpdateCache<double>{update, shares});
  } else {
    run(UpdateCache<float>{update, shares});
  }
}

void update_cache(const CacheUpdate& update, const Launch& launch);

// Defined only in builds with CUDA.
void update_cache_on_gpu(const CacheUpdate& update, const Launch& launch);

}  // namespace clearhead::detail::reference
