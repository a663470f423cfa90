// dot(grad_out, out) for the rows of a QueryBlock. While the backward runs, few multiprocessors do this for it, and
// they are bound by the number of instructions.
#pragma once

#include "backends/gpu/remainders.cuh"
#include "backends/hopper/arguments.hpp"
#include "backends/hopper/ptx/sync.cuh"

namespace clearhead::detail::hopper {

/// Which queries a QueryBlock is for.
struct BlockPlace {
  int sequence;
  int start;  // in the tensors
  int rows;
  int position;  // in the whole sequence
};

/// A whole warp goes through consecutive heads. Eight lanes share four rows.
template <class T>
class RowProducts {
 public:
  __device__ __forceinline__ RowProducts(const Params& params, const QuerySources& sources, const BlockPlace& place,
                                         int head)
      : params_(params), sources_(sources), rows_(place.rows) {
    const int row = place.start + top_row();
    out_ = sources.out.at<T>(place.sequence, head, row) + column();
    grad_ = sources.grad_out.at<T>(place.sequence, head, row) + column();
    remainders_ = sources.remainders.row(params.row_index(place.sequence, head, row)) + column();
  }

  /// The row whose product this lane gets. Lanes four apart get the same.
  __device__ __forceinline__ static int own_row() { return top_row() + lane_index() % 4; }

  /// kQuick adds a copy of the loop for panels that need no checks.
  template <bool kQuick>
  __device__ __forceinline__ float next_head() {
    float sums[4] = {};
    int first = 0;
    if constexpr (kQuick) {
      const int whole = rows_ == kBlockColumns ? lesser(params_.value_dim, sources_.remainders.pitch) : 0;
#pragma unroll 1
      for (; first + kPanelColumns <= whole; first += kPanelColumns) add_panel(sums, 4, 4);
    }
#pragma unroll 1
    for (; first < params_.value_dim; first += kPanelColumns) {
      const int rows = rows_ - top_row();
      add_panel(sums, first + column() < params_.value_dim ? rows : 0,
                first + column() < sources_.remainders.pitch ? rows : 0);
    }
    out_ += sources_.out.head_stride - first;
    grad_ += sources_.grad_out.head_stride - first;
    remainders_ += int64_t{params_.queries.rows} * sources_.remainders.pitch - first;
    const float pair = trade(trade(sums[0], sums[1], 1), trade(sums[2], sums[3], 1), 2);
    return pair + __shfl_xor_sync(kWholeWarp, pair, 4);
  }

 private:
  __device__ __forceinline__ static int top_row() {
    return lane_index() / 8 * 4;
  }
  __device__ __forceinline__ static int column() {
    return lane_index() % 8 * 8;
  }

  /// Of two lanes this far apart, the lower gets the sum of their first values, and the other that of their second.
  __device__ __forceinline__ static float trade(float first, float second, int distance) {
    const bool upper = (lane_index() & distance) != 0;
    return (upper ? second : first) + __shfl_xor_sync(kWholeWarp, upper ? first : second, distance);
  }

  /// Reads a piece of each of four rows, or zeros after the first `count`, and moves `from` on by a panel.
  template <class Piece, class Element>
  __device__ __forceinline__ static void read_rows(Piece (&pieces)[4], const Element*& from, int64_t stride,
                                                   int count) {
    const Element* row = from;
#pragma unroll
    for (int i = 0; i < 4; ++i, row += stride) {
      asm volatile("" : "+l"(row));  // or all twelve addresses would be kept in registers
      // As streams, these push out each other, and not results that would first have to be written back.
      pieces[i] = i < count ? __ldcs(reinterpret_cast<const Piece*>(row)) : Piece{};
    }
    from += kPanelColumns;
  }

  __device__ __forceinline__ void add_panel(float (&sums)[4], int rows, int rows_with_remainders) {
    uint4 values[4];
    uint4 gradients[4];
    uint2 lost[4];
    read_rows(lost, remainders_, sources_.remainders.pitch, rows_with_remainders);
    read_rows(values, out_, sources_.out.row_stride, rows);
    read_rows(gradients, grad_, sources_.grad_out.row_stride, rows);
    // Without this barrier and a branch that is always taken, ptxas would issue the loads between their uses.
    __syncwarp();
    if (agreed(rows > 0)) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[i] = add_exact_dot<T>(sums[i], gradients[i], values[i], in_column_order(lost[i]));
      }
    }
  }

  const Params& params_;
  const QuerySources& sources_;
  const int rows_;
  const T* out_;
  const T* grad_;
  const std::uint8_t* remainders_;
};

}  // namespace clearhead::detail::hopper
