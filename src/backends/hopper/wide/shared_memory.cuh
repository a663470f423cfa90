// A block's shared memory: panels of 64 × 64 elements. Smaller heads leave the last ones of each kind unused.
#pragma once

#include "backends/hopper/ptx/tma.cuh"
#include "backends/hopper/ptx/wgmma.cuh"
#include "backends/hopper/wide/arguments.hpp"

namespace clearhead::detail::hopper::wide {

using Panel = SharedTile<kTile, kPanelColumns>;
using Square = Fragment<kTile>;
using PackedSquare = PackedFragment<kTile>;

inline constexpr int kGroupWarps = 4;
inline constexpr int kGroupThreads = kGroupWarps * kWarpSize;
inline constexpr int kSummingWarps = 2 * kGroupWarps;

/// Keys and values come and go in halves, and each of two warpgroups sums one half of the output or of dQ. The second
/// half of the widest keys has a panel more.
inline constexpr int kHalfPanels = 4;
inline constexpr int kNinth = 2 * kHalfPanels;

/// A step streams its keys, and its values unless they are among those, each as one entry of the rings `halves`.
/// A backward whose heads have no ninth panel can keep a second set of weights in its place.
template <bool kIsBackward, uint32_t kWeightSets = 1>
struct Shared {
  static constexpr bool kBackward = kIsBackward;
  static constexpr uint32_t kItems = 4;
  static constexpr uint32_t kTiles = kBackward ? 1 : 2;

  // Where each kind of panel starts.
  static constexpr int kWeights = 0;  // what the summing warpgroups multiply: P, or dS
  static constexpr int kQueries = kBackward ? 2 : 1;
  static constexpr int kGradOut = kQueries + panels_of(kMaxKeySize);
  static constexpr int kStream = kGradOut + (kBackward ? panels_of(kMaxValueSize) : 0);

  Panel panels[kStream + kTiles * panels_of(kMaxKeySize)];
  Item items[kItems];
  float by_row[kTile];  // the backward's deltas; the forward's factors, which shrink the sums and at last finish them
  Ring<kTiles> halves[2];
  Ring<kItems> item_ring;
  Ring<1> rows_ring;                           // the forward's queries
  Ring<1> row_panels[panels_of(kMaxKeySize)];  // the backward's: a panel of the queries, and the same one of grad_out
  Ring<kWeightSets> weights_ring;

  // For a backward that gathers.
  struct alignas(8) Targets {
    int keys[kTile];         // of the weights' columns, or -1
    uint32_t copies[kTile];  // a bit for each panel; see Copies
  };
  Targets targets[kWeightSets + 1];  // a step's are written before its weights have room
  uint32_t cache_half;
  Barrier ninth_summed;  // a phase for each step

  __device__ __forceinline__ static int tile_of(uint32_t entry) {
    return kStream + static_cast<int>(entry % kTiles) * panels_of(kMaxKeySize);
  }

  // What the backward has for an entry of weights_ring.

  __device__ __forceinline__ Targets& targets_of(uint32_t entry) { return targets[entry % (kWeightSets + 1)]; }
  __device__ __forceinline__ static int grad_scores_of(uint32_t entry) {
    return entry % kWeightSets == 0 ? kWeights : kQueries + kNinth;
  }
  __device__ __forceinline__ static int probabilities_of(uint32_t entry) {
    return entry % kWeightSets == 0 ? kWeights + 1 : kStream + kNinth;
  }

  __device__ __forceinline__ const Item& await_item(uint32_t n) {
    item_ring.wait(n);
    return items[n % kItems];
  }

  /// Waits for those from `begin` to `end`, or for the one before `end` if there are none.
  __device__ __forceinline__ void await_row_panels(uint32_t entry, int begin, int end) {
    Barrier& landed = row_panels[lesser(begin + lane_index(), end - 1)].filled[0];
    while (agreed(!ptx::mbarrier_try_wait_parity(&landed.state, entry % 2))) {
    }
  }

  // Panels as operands. One sum gives each descriptor, since instructions between short products leave gaps.

  __device__ __forceinline__ Operand<Panel, Major::K> rows(int panel) const {
    return {descriptor_start(panels) + panel * (kPanelBytes / 16)};
  }

  template <class Tile = Panel>
  __device__ __forceinline__ Operand<Tile, Major::MN> columns(int panel) const {
    return {rows(panel).start};
  }
};

static_assert(sizeof(Shared<false>) <= kSharedBytes && sizeof(Shared<true, 2>) <= kSharedBytes);
static_assert(sizeof(Panel) == kPanelBytes);

/// The key in one of an item's slots. Making it starts to read the list, and only `get` waits for that.
class SlotKey {
 public:
  SlotKey() = default;

  __device__ __forceinline__ SlotKey(const CommonArguments& arguments, const Item& item, int slot)
      : block_(slot < item.slots ? item.first + slot : -1) {
    if (!arguments.work.tiling.gathers) return;
    size_ = arguments.params.mask_lists.block_keys;
    const uint32_t position = greater(block_, 0);
    const uint32_t entry = size_ == 1 ? position : position / size_;
    within_ = position - entry * size_;
    asm volatile("{ .reg .pred p; setp.ge.s32 p, %0, 0; @p ld.global.nc.s32 %0, [%1]; }"
                 : "+r"(block_)
                 : "l"(item.list + entry));
  }

  /// -1 if the slot is empty.
  __device__ __forceinline__ int get(const Item& item) const {
    const uint32_t key = static_cast<uint32_t>(block_) * size_ + within_;
    return key < static_cast<uint32_t>(item.sequence.keys.length) ? static_cast<int>(key) : -1;
  }

 private:
  int block_ = -1;
  uint32_t size_ = 1;
  uint32_t within_ = 0;
};

/// A loading warp has kWarpRows of a step's slots, and one of those in each lane.
__device__ __forceinline__ int lane_slot(int step) {
  return step * kTile + warp_first_row() + lane_index() % kWarpRows;
}

/// One of an item's rows.
struct Row {
  bool used;
  int head;
  int query;

  __device__ __forceinline__ Row(const CommonArguments& arguments, const Item& item, int row)
      : used(row < item.rows), head(item.head), query(item.query) {
    const int moved = used ? row : 0;
    head += arguments.work.tiling.by_heads ? moved : 0;
    query += arguments.work.tiling.by_heads ? 0 : moved;
  }

  __device__ __forceinline__ int64_t index(const Params& params, const Item& item) const {
    return params.row_index(item.index, head, item.sequence.queries.start + query);
  }

  /// Null if the row is unused.
  template <class T>
  __device__ __forceinline__ T* in(const Rows& tensor, const Item& item) const {
    return used ? tensor.at<T>(item.index, head, item.sequence.queries.start + query) : nullptr;
  }
};

}  // namespace clearhead::detail::hopper::wide
