// A gathered step's share of its keys' gradients: dSᵀ · Q and Pᵀ · dO, sent to where Scatter says.
#pragma once

#include "backends/hopper/wide/store.cuh"

namespace clearhead::detail::hopper::wide {

/// The fragments' rows are keys here.
template <class T, class Memory>
struct StepScatter {
  Memory& shared;
  const BackwardArguments& arguments;
  const Item& item;
  uint32_t entry;  // of weights_ring
  bool ends_item;

  /// Releases the weights, and at the item's end each panel of its rows as soon as that is done with.
  __device__ __forceinline__ void send(int taken_steps) const {
    if (arguments.scatter.atomic_panels > 0) add_panels();
    if (arguments.scatter.atomic_panels < arguments.scatter.panels) store_panels(item.step_after(taken_steps));
  }

 private:
  static constexpr uint32_t kPageBytes = Copies::kPageFloats * sizeof(float);

  /// Returns the factor that the products still lack.
  __device__ __forceinline__ float multiply_panel(Square& products, int panel) const {
    const bool of_keys = panel < arguments.key_panels;
    multiply<T>(products, shared.columns(of_keys ? Memory::grad_scores_of(entry) : Memory::probabilities_of(entry)),
                shared.columns(panel + (of_keys ? Memory::kQueries : Memory::kGradOut - arguments.key_panels)));
    if (arguments.scatter.merged && panel < arguments.value_panels) {
      multiply<T>(products, shared.columns(Memory::probabilities_of(entry)), shared.columns(Memory::kGradOut + panel),
                  true);
    }
    await_products<0>(products);
    if (ends_item && (!of_keys || arguments.scatter.merged || panel >= arguments.value_panels)) {
      shared.row_panels[of_keys ? panel : panel - arguments.key_panels].release(0);
    }
    if (panel + 1 == arguments.scatter.panels) shared.weights_ring.release(entry);
    return kFoldsGains<T> ? 1 : of_keys ? arguments.score_gain : arguments.weight_gain;
  }

  __device__ __forceinline__ static void add_four(float* sums, float2 left, float2 right) {
    asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(sums), "f"(left.x), "f"(left.y),
                 "f"(right.x), "f"(right.y));
  }

  /// The L2 cache adds whole lines faster than halves. So two neighbouring rows' lanes trade, and then both add to the
  /// upper one's line, and both to the lower one's.
  __device__ __forceinline__ void add_panels() const {
    const Scatter& scatter = arguments.scatter;
    const int top = warp_first_row() + lane_index() / 8 * 2;
    float* rows[4];
    uint32_t copies[4];  // each panel's bit in turn is that of a page in an address
    bool missing = false;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int key = shared.targets_of(entry).keys[top + i / 2 * 8 + i % 2];
      missing |= key < 0;
      copies[i] = shared.targets_of(entry).copies[top + i / 2 * 8 + i % 2] * kPageBytes;
      rows[i] = scatter.sums_of(item.place + key) + lane_index() % 8 * 4;
      asm volatile("" : "+l"(rows[i]));  // or ptxas would work it out for each panel
    }
    if (agreed(missing)) {
      add_to_rows(rows, copies, [&](int i) { return shared.targets_of(entry).keys[top + i / 2 * 8 + i % 2] >= 0; });
    } else {
      add_to_rows(rows, copies, [](int) { return true; });
    }
  }

  template <class Present>
  __device__ __forceinline__ void add_to_rows(float* (&rows)[4], uint32_t (&copies)[4], Present is_present) const {
    const bool present[4] = {is_present(0), is_present(1), is_present(2), is_present(3)};
    // The shuffle keeps ptxas from reading the lane's number for each panel.
    const bool lower = (__shfl_sync(kWholeWarp, lane_index(), lane_index()) & kRowLanes) != 0;
#pragma unroll 1
    for (int panel = 0; panel < arguments.scatter.atomic_panels; ++panel) {
      Square products;
      const float factor = multiply_panel(products, panel);
#pragma unroll
      for (int i = 0; i < Square::kSize / 2; ++i) {
        const int left = i / 8 * 16 + i % 8;
        const float other = __shfl_xor_sync(kWholeWarp, lower ? products[left] : products[left + 8], kRowLanes);
        products[left] = lower ? other : products[left];
        products[left + 8] = lower ? products[left + 8] : other;
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        auto* sums = reinterpret_cast<float*>(reinterpret_cast<uintptr_t>(rows[i]) | (copies[i] & kPageBytes));
#pragma unroll
        for (int group = 0; group < 2; ++group) {
          if (!present[i]) continue;
          add_four(sums + group * kGroupColumns, pair_of(products, group, i / 2, i % 2 * 2, factor),
                   pair_of(products, group, i / 2, i % 2 * 2 + 1, factor));
        }
        rows[i] += arguments.scatter.panel_pitch();
        copies[i] /= 2;
      }
    }
  }

  __device__ __forceinline__ void store_panels(int step) const {
    const Scatter& scatter = arguments.scatter;
    const int key = shared.targets_of(entry).keys[lane_slot(0)];
    const int rank = item.number - arguments.piece * arguments.work.piece_size;
    if (key >= 0 && lane_index() < kWarpRows) {
      scatter.slots[int64_t{key} * scatter.slots_pitch + rank] = static_cast<std::uint16_t>(lane_slot(step) + 1);
    }
    const uint32_t present = __ballot_sync(kWholeWarp, key >= 0) >> lane_index() / kRowLanes;
    const int64_t row = int64_t{rank} * arguments.work.most_slots + step * kTile + first_row();
    T* shares = static_cast<T*>(scatter.shares) + row * scatter.share_columns() + lane_index() % kRowLanes * 8;
#pragma unroll 1
    for (int panel = scatter.atomic_panels; panel < scatter.panels; ++panel, shares += kPanelColumns) {
      Square products;
      const float factor = multiply_panel(products, panel);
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
};

}  // namespace clearhead::detail::hopper::wide
