// What the tangent kernels have in common. A block keeps 128 rows of one side with their tangents, and streams the
// other side past them. One thread loads, and two warpgroups compute 64 of the rows each.
#pragma once

#include "backends/gpu/tangent_work.cuh"
#include "backends/hopper/ptx/tma.cuh"
#include "backends/hopper/ptx/wgmma.cuh"
#include "backends/hopper/tangents/arguments.hpp"

namespace clearhead::detail::hopper {

template <int kRows, int kDim>
struct DualTile {
  SharedTile<kRows, kDim> value;
  SharedTile<kRows, kDim> tangent;
};

template <int kColumns>
struct DualFragment {
  Fragment<kColumns> value;
  Fragment<kColumns> tangent;

  __device__ __forceinline__ Dual<float> operator[](int i) const { return {value[i], tangent[i]}; }

  __device__ __forceinline__ void set(int i, Dual<float> element) {
    value[i] = element.value;
    tangent[i] = element.tangent;
  }
};

struct TangentStep {
  uint32_t n;  // counts the block's steps
  int head;    // of the queries
  int first;   // of the streamed rows
  bool cut;    // by a mask
};

template <class Element, int kHeadClass, bool kIsGeneral, TangentKernel kKernel>
class TangentBlock {
 public:
  using T = Element;
  static constexpr int kDim = kHeadClass;
  static constexpr bool kGeneral = kIsGeneral;
  static constexpr bool kOverKeys = kKernel == TangentKernel::keys;
  static constexpr int kStepRows = streamed_rows(kKernel, kDim, kGeneral);
  static constexpr int kComputeWarps = kOwnRows / kWarpRows;

  /// The forward has no grad_out.
  static constexpr int kOwnTiles = kKernel == TangentKernel::forward ? 1 : 2;
  using Own = DualTile<kOwnRows, kDim>;
  using Streamed = DualTile<kStepRows, kDim>;
  static constexpr uint32_t kSlots =
      lesser<size_t>((kSharedBytes - 1024 - kOwnTiles * sizeof(Own)) / sizeof(Streamed), 8);

  /// Step n has the ring's entry 2n for its keyed rows, and the next for its valued ones.
  struct Shared {
    Own kept[kOwnTiles];
    Streamed streamed[kSlots];
    Ring<kSlots> ring;
    Barrier own_landed;
    gpu::OwnTile own;
    Range seen_by_warp[kComputeWarps];  // the streamed rows that all of its own see
  };
  static_assert(sizeof(Shared) <= kSharedBytes && kSlots >= 3, "the tiles do not fit in shared memory");

  const TangentArguments& arguments;
  Shared& shared;
  const gpu::OwnTile& own;  // in shared memory, where it costs no registers

  __device__ __forceinline__ const Extent& own_extent() const { return extent(kOverKeys); }
  __device__ __forceinline__ const Extent& extent(bool of_keys) const {
    return of_keys ? own.sequence.keys : own.sequence.queries;
  }

  __device__ __forceinline__ Streamed& entry(uint32_t number) const {
    return shared.streamed[shared.ring.slot(number)];
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_step(Visit visit) const {
    const Visibility visibility(arguments.params.band, own.sequence);
    const Range rows{own.tile * kOwnRows, (own.tile + 1) * kOwnRows};
    const Range tiles = (kOverKeys ? visibility.queries_of_any(rows) : visibility.keys_of_any(rows)).tiles(kStepRows);
    const int begin = uniform(tiles.begin * kStepRows);
    const int end = uniform(tiles.end * kStepRows);
    const int heads = kOverKeys ? arguments.params.group() : 1;
    const int first_head = uniform(own.head * heads);
    uint32_t n = 0;
#pragma unroll 1
    for (int member = 0; member < heads; ++member) {
      const int head = first_head + member;
      if constexpr (kGeneral) {
#pragma unroll 1
        for (TangentStep step = step_before(head, end); step.first >= begin; step = step_before(head, step.first)) {
          step.n = n++;
          visit(step);
        }
      } else {
#pragma unroll 1
        for (int first = begin; first < end; first += kStepRows) visit(TangentStep{n++, head, first, false});
      }
    }
  }

  /// One warp calls this.
  __device__ __forceinline__ void load() const {
    if (elected()) {
      shared.own_landed.arrive_expecting(sizeof(shared.kept));
      for (int kind = 0; kind < kOwnTiles; ++kind) {
        copy_dual(shared.kept[kind], kOverKeys, kind, own.head, own.tile * kOwnRows, shared.own_landed);
      }
    }
    const int group = kOverKeys ? 1 : arguments.params.group();
    for_each_step([&](const TangentStep& step) {
#pragma unroll 1
      for (uint32_t kind = 0; kind < 2; ++kind) {
        Barrier& landed = shared.ring.acquire(2 * step.n + kind);
        if (elected()) {
          landed.arrive_expecting(sizeof(Streamed));
          copy_dual(entry(2 * step.n + kind), !kOverKeys, kind, step.head / group, step.first, landed);
        }
      }
    });
  }

  // The rest is for the computing warps.

  __device__ __forceinline__ static int group_row() {
    return uniform(thread_index() / 128 - 1) * kGroupRows;
  }

  /// Of the thread's upper or lower row, in its sequence.
  __device__ __forceinline__ int own_row(int h) const {
    return own.tile * kOwnRows + (thread_index() / 128 - 1) * kGroupRows + first_row() + 8 * h;
  }

  /// The streamed rows that one of its own sees. Rows past the end repeat the last one.
  __device__ __forceinline__ Range seen_by(int row) const {
    const Visibility visibility(arguments.params.band, own.sequence);
    row = lesser(row, own_extent().length - 1);
    return kOverKeys ? visibility.queries_of(row) : visibility.keys_of(row);
  }

  /// Comes before the first step.
  __device__ __forceinline__ void await_own_rows() const {
    const int first = own_row(0) / kWarpRows * kWarpRows;
    if (lane_index() == 0) seen_by_warp() = {seen_by(first + kWarpRows - 1).begin, seen_by(first).end};
    __syncwarp();
    shared.own_landed.wait(0);
  }

  __device__ __forceinline__ Streamed& await_entry(uint32_t number) const {
    shared.ring.wait(number);
    return entry(number);
  }

  /// Starts three groups of products, the values' first. The one with the queries' tangent is left out unless `whole`.
  __device__ __forceinline__ static void start_dots(DualFragment<kStepRows>& dots, const Own& kept, int row,
                                                    const Streamed& passing, bool whole = true) {
    const auto value = rows_of(kept.value, row);
    const auto tangent = rows_of(kept.tangent, row);
    multiply<T>(dots.value, value, rows_of(passing.value));
    multiply<T>(dots.tangent, kOverKeys ? tangent : value, rows_of(kOverKeys ? passing.value : passing.tangent));
    if (whole) {
      multiply<T>(dots.tangent, kOverKeys ? value : tangent, rows_of(kOverKeys ? passing.tangent : passing.value),
                  true);
    }
  }

  __device__ __forceinline__ void hide(Fragment<kStepRows>& dots, int first) const {
    if (agreed(seen_by_warp().covers({first, first + kStepRows}))) return;
    const Range seen[2] = {seen_by(own_row(0)), seen_by(own_row(1))};
    first += first_column();
    const Range own_columns[2] = {{seen[0].begin - first, seen[0].end - first},
                                  {seen[1].begin - first, seen[1].end - first}};
#pragma unroll
    for (int i = 0; i < dots.kSize; ++i) {
      if (!own_columns[half(i)].contains(column(i))) dots[i] = -kInfinity<float>;
    }
  }

  __device__ __forceinline__ bool drops() const {
    return arguments.params.dropout.seed != nullptr;
  }

  /// A bit for each of a thread's elements of a step that dropout keeps.
  __device__ __forceinline__ uint64_t draw_kept(int head, int first) const {
    const DropoutStream stream(arguments.params.dropout, own.index, head);
    const auto word = [&](bool of_keys, int row) { return of_keys ? stream.key_word(row) : stream.query_word(row); };
    const uint32_t own_words[2] = {word(kOverKeys, own_row(0)), word(kOverKeys, own_row(1))};
    uint64_t kept = 0;
#pragma unroll 1
    for (int part = 0; part < kStepRows / kWarpSize; ++part) {
      const uint32_t words = word(!kOverKeys, first + part * kWarpSize + lane_index());
      uint32_t bits = 0;
#pragma unroll
      for (int i = 0; i < kWarpSize / 2; ++i) {
        const uint32_t other = __shfl_sync(kWholeWarp, words, first_column() + column(i));
        bits |= arguments.constants.dropout.keeps(own_words[half(i)], other) ? 1U << i : 0;
      }
      kept |= uint64_t{bits} << part * (kWarpSize / 2);
    }
    return kept;
  }

  __device__ __forceinline__ static void drop(DualFragment<kStepRows>& dual, uint64_t kept, float factor = 1) {
#pragma unroll
    for (int i = 0; i < dual.value.kSize; ++i) {
      const bool keeps = (kept >> i & 1U) != 0;
      dual.value[i] = keeps ? dual.value[i] * factor : 0;
      dual.tangent[i] = keeps ? dual.tangent[i] * factor : 0;
    }
  }

  /// Writes the thread's part of a result, with each of its two rows times a factor.
  __device__ __forceinline__ void write(const Rows& result, int columns, const Fragment<kDim>& sums, float upper_factor,
                                        float lower_factor) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      if (result.data == nullptr || own_row(h) >= own_extent().length) continue;
      T* row = result.at<T>(own.index, own.head, own_extent().start + own_row(h)) + first_column();
      const float factor = h == 0 ? upper_factor : lower_factor;
#pragma unroll
      for (int i = 2 * h; i < sums.kSize; i += 4) {
        if (column(i) < columns) gpu::store_pair(row + column(i), sums[i] * factor, sums[i + 1] * factor);
      }
    }
  }

 private:
  __device__ __forceinline__ Range& seen_by_warp() const {
    return shared.seen_by_warp[threadIdx.x / kWarpSize - 4];
  }

  /// The nearest that a mask does not hide. Its tiles are squares of the block's own size.
  __device__ __forceinline__ TangentStep step_before(int head, int row) const {
    if (!arguments.params.masked() || row == 0) return {0, head, row - kStepRows, false};
    const gpu::TileLine line = arguments.mask.lines(kOverKeys).at(own.index, own_extent(), own.tile, head);
    const int tile = uniform(line.seen_before(ceil_div(row, kOwnRows)));
    return {0, head, lesser(row, (tile + 1) * kOwnRows) - kStepRows, agreed(tile >= 0 && line.is_cut(tile))};
  }

  /// An absent tangent is read from beyond the rows, where TMA gives zeros.
  template <class Tile>
  __device__ __forceinline__ void copy_dual(Tile& tile, bool of_keys, int kind, int head, int first,
                                            Barrier& landed) const {
    const DualMaps& maps = arguments.maps[of_keys][kind];
    copy_tile(tile.value, {maps.value, own.index, extent(of_keys), head, first}, landed);
    TilePlace place(maps.tangent, own.index, extent(of_keys), head, first);
    if (!maps.has_tangent) place.row = kClaimedRows;
    copy_tile(tile.tangent, place, landed);
  }
};

}  // namespace clearhead::detail::hopper
