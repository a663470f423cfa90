// A gathered step's share of its keys' gradients: dSᵀ · Q and Pᵀ · dO, sent to where Scatter says.
#pragma once

#include "backends/hopper/wide/store.cuh"

namespace clearhead::detail::hopper::wide {

/// The fragments' rows are keys here.
template <class T>
class StepScatter {
  using Memory = Shared<true>;

 public:
  /// `key` is that of the step's lane_slot.
  __device__ __forceinline__ StepScatter(const BackwardArguments& arguments, const Item& item, int step, int key)
      : arguments_(arguments), item_(item), step_(step), key_(key) {}

  /// Sends the panels before `end` that are still to go.
  __device__ __forceinline__ void send_until(Memory& shared, int end) {
    const Scatter& scatter = arguments_.scatter;
    const int atomic_end = lesser(end, scatter.atomic_panels);
    if (panel_ < atomic_end) add_panels(shared, atomic_end);
    if (panel_ < lesser(end, scatter.panels)) store_panels(shared, lesser(end, scatter.panels));
  }

 private:
  /// Returns the factor that the products still lack.
  __device__ __forceinline__ float multiply_panel(Square& products, Memory& shared) const {
    const bool of_keys = panel_ < arguments_.key_panels;
    multiply<T>(products, shared.columns(of_keys ? Memory::kWeights : Memory::kProbabilities),
                shared.columns(panel_ + (of_keys ? Memory::kQueries : Memory::kGradOut - arguments_.key_panels)));
    if (arguments_.scatter.merged && panel_ < arguments_.value_panels) {
      multiply<T>(products, shared.columns(Memory::kProbabilities), shared.columns(Memory::kGradOut + panel_), true);
    }
    await_products<0>(products);
    return kFoldsGains<T> ? 1 : of_keys ? arguments_.score_gain : arguments_.weight_gain;
  }

  __device__ __forceinline__ static void add_four(float* sums, float2 left, float2 right) {
    asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(sums), "f"(left.x), "f"(left.y),
                 "f"(right.x), "f"(right.y));
  }

  /// The L2 cache adds whole lines faster than halves. So two neighbouring rows' lanes trade, and then both add to the
  /// upper one's line, and both to the lower one's.
  __device__ __forceinline__ void add_panels(Memory& shared, int end) {
    const Scatter& scatter = arguments_.scatter;
    const bool lower = (lane_index() & kRowLanes) != 0;
    const int row_floats = scatter.panels * kPanelColumns;
    int keys[2][2];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      keys[i / 2][i % 2] = __shfl_sync(kWholeWarp, key_, i / 2 * 8 + lane_index() / 8 * 2 + i % 2);
    float* first = scatter.sums + int64_t{item_.place} * row_floats + panel_ * kPanelColumns + lane_index() % 8 * 4;
#pragma unroll 1
    for (; panel_ < end; ++panel_, first += kPanelColumns) {
      Square products;
      const float factor = multiply_panel(products, shared);
#pragma unroll
      for (int h = 0; h < 2; ++h) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const int left = i / 4 * 16 + i % 4 / 2 * 4 + i % 2 + 2 * h;
          const float other = __shfl_xor_sync(kWholeWarp, lower ? products[left] : products[left + 8], kRowLanes);
          products[left] = lower ? other : products[left];
          products[left + 8] = lower ? products[left + 8] : other;
        }
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          if (keys[h][row] < 0) continue;
#pragma unroll
          for (int group = 0; group < 2; ++group) {
            add_four(first + int64_t{keys[h][row]} * row_floats + group * kGroupColumns,
                     pair_of(products, group, h, 2 * row, factor), pair_of(products, group, h, 2 * row + 1, factor));
          }
        }
      }
    }
  }

  __device__ __forceinline__ void store_panels(Memory& shared, int end) {
    const Scatter& scatter = arguments_.scatter;
    const int rank = item_.number - arguments_.piece * arguments_.work.piece_size;
    if (panel_ == scatter.atomic_panels && key_ >= 0 && lane_index() < kWarpRows) {
      scatter.slots[int64_t{key_} * scatter.slots_pitch + rank] = static_cast<std::uint16_t>(lane_slot(step_) + 1);
    }
    const uint32_t present = __ballot_sync(kWholeWarp, key_ >= 0) >> lane_index() / kRowLanes;
    const int64_t row = int64_t{rank} * arguments_.work.most_slots + step_ * kTile + first_row();
    T* shares = static_cast<T*>(scatter.shares) + row * scatter.share_columns() +
                (panel_ - scatter.atomic_panels) * kPanelColumns + lane_index() % kRowLanes * 8;
#pragma unroll 1
    for (; panel_ < end; ++panel_, shares += kPanelColumns) {
      Square products;
      const float factor = multiply_panel(products, shared);
#pragma unroll
      for (int h = 0; h < 2; ++h) {
#pragma unroll
        for (int group = 0; group < 2; ++group) {
          auto* target = reinterpret_cast<uint4*>(shares + 8 * h * scatter.share_columns() + group * kGroupColumns);
          if ((present >> 8 * h & 1U) != 0) __stcs(target, pack_group<T>(products, group, h, factor));
        }
      }
    }
  }

  const BackwardArguments& arguments_;
  const Item& item_;
  const int step_;
  const int key_;
  int panel_ = 0;
};

}  // namespace clearhead::detail::hopper::wide
