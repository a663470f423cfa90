// The backward kernel. A persistent block takes one tile of keys after another, and streams past it the queries of
// all the heads that share those keys. Its first warpgroup schedules, loads and writes; the others compute.
#pragma once

#include "backends/hopper/backward/heads_192.cuh"
#include "backends/hopper/backward/heads_up_to_128.cuh"
#include "backends/hopper/backward/heads_up_to_256.cuh"
#include "backends/hopper/backward/heads_up_to_64.cuh"
#include "backends/hopper/backward/load.cuh"
#include "backends/hopper/backward/query_blocks.cuh"
#include "backends/hopper/backward/write.cuh"

namespace clearhead::detail::hopper {

template <class T, int kKeyDim, int kValueDim, Variant kVariant>
struct Backward {
  using Shared = BackwardShared<T, kKeyDim, kValueDim, kVariant>;
  static_assert(sizeof(Shared) <= kSharedBytes, "the tiles do not fit in shared memory");

  static constexpr int kBlocksPerMultiprocessor = 1;
  static constexpr int kThreads = 128 + 32 * (Shared::kComputeWarps + Shared::kQueryWarps);
  static constexpr int kComputeRegisters = kKeyDim < 64 ? 192 : kKeyDim == 64 ? 208 : Shared::kSplitsKeys ? 240 : 232;
  static constexpr int kQueryRegisters = kKeyDim <= 64 ? 64 : 0;
  static constexpr int kSupportRegisters = (kKeyDim <= 64 ? 512 : 504) - 2 * kComputeRegisters - kQueryRegisters;

  const BackwardArguments& arguments;
  Shared& shared;

  /// The last blocks do, in proportion to the saved heads. Their wait keeps the query product from starting before its
  /// list is made.
  __device__ __forceinline__ bool makes_room_for_follower() const {
    const SavedSquares& saved = arguments.saved;
    const auto from_end = static_cast<int>(gridDim.x - blockIdx.x);
    if (from_end > saved.followers) return false;
    cudaGridDependencySynchronize();
    return int64_t{from_end} * arguments.params.queries.heads <= int64_t{saved.followers} * saved.heads();
  }

  __device__ __forceinline__ void run() const {
    if constexpr (Shared::kMayBeFollowed) {
      if (makes_room_for_follower()) return;
    }
    const int warp = uniform(threadIdx.x / 32);
    if (threadIdx.x == 0) {
      shared.init();
      publish_shared_stores();
    } else if (threadIdx.x == 32) {
      prefetch_descriptor(arguments.q);
      prefetch_descriptor(arguments.k);
      prefetch_descriptor(arguments.v);
      prefetch_descriptor(arguments.grad_out);
    }
    __syncthreads();
    cudaTriggerProgrammaticLaunchCompletion();
    if constexpr (kKeyDim <= kWidestSelfPrepared && !always_masked(kVariant)) {
      if (arguments.work.table == nullptr) [[unlikely]] {
        prepare_own_item<T, Shared::kSubtractsInProducts>(arguments);
      }
    }

    if (warp < 4) {
      shrink_registers<kSupportRegisters>();
      if (warp == 0) {
        schedule_keys<kVariant, Shared::kQueries, Shared::kKeys, Shared::kSumsQueries>(shared.items, shared.steps,
                                                                                       arguments);
      } else if (warp == 1) {
        load_backward(shared, arguments);
      } else {
        Writer<Shared>(shared, arguments, warp - 2).run();
      }
    } else if (kKeyDim <= 64 && warp >= 4 + Shared::kComputeWarps) {
      if constexpr (kKeyDim <= 64) {
        shrink_registers<kQueryRegisters>();
        compute_query_side_up_to_64(shared, arguments);
      }
    } else {
      grow_registers<kComputeRegisters>();
      const int group = warp / 4 - 1;
      if constexpr (kKeyDim <= 64) {
        compute_key_side_up_to_64(shared, arguments, group);
      } else if constexpr (Shared::kHalves) {
        compute_heads_up_to_128(shared, arguments, group);
      } else if constexpr (Shared::kSplitsKeys) {
        compute_heads_192(shared, arguments, group);
      } else if (group == 0) {
        WideHeads<Shared>(shared, arguments, 0).sum_grad_v();
      } else {
        WideHeads<Shared>(shared, arguments, 1).sum_grad_k();
      }
    }
  }
};

}  // namespace clearhead::detail::hopper
