// The entry of the tangent kernels. plain.cu and general.cu instantiate them.
#pragma once

#include "backends/hopper/tangents/backward.cuh"
#include "backends/hopper/tangents/forward.cuh"

namespace clearhead::detail::hopper {

inline constexpr int kTangentThreads = 3 * 128;

template <class T, int kDim, bool kGeneral, TangentKernel kKernel>
__global__ void __launch_bounds__(kTangentThreads, 1)
    tangent_kernel(const __grid_constant__ TangentArguments arguments) {
  using Block = TangentBlock<T, kDim, kGeneral, kKernel>;
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  auto& shared = reinterpret_cast<typename Block::Shared&>(shared_bytes);
  if (threadIdx.x == 0) {
    shared.own = gpu::tile_of_block(arguments, static_cast<int>(blockIdx.x));
    shared.ring.init(1, Block::kComputeWarps);
    shared.own_landed.init(1);
    publish_shared_stores();
  }
  __syncthreads();
  if (agreed(shared.own.index < 0)) return;

  const Block block{arguments, shared, shared.own};
  const int warp = uniform(thread_index() / kWarpSize);
  if (warp >= 4) {
    grow_registers<240>();
    if constexpr (kKernel == TangentKernel::forward) {
      compute_forward(block);
    } else if constexpr (kKernel == TangentKernel::moments) {
      compute_moments(block);
    } else {
      compute_sums(block);
    }
  } else {
    shrink_registers<24>();
    if (warp == 0) block.load();
  }
}

template <class T, int kDim, bool kGeneral, TangentKernel kKernel = TangentKernel::forward>
TangentCode code_of(TangentKernel kernel) {
  if constexpr (kKernel != TangentKernel::keys) {
    constexpr auto kNext = static_cast<TangentKernel>(static_cast<int>(kKernel) + 1);
    if (kernel != kKernel) return code_of<T, kDim, kGeneral, kNext>(kernel);
  }
  return {reinterpret_cast<const void*>(tangent_kernel<T, kDim, kGeneral, kKernel>), kTangentThreads,
          sizeof(typename TangentBlock<T, kDim, kGeneral, kKernel>::Shared)};
}

template <class T, bool kGeneral>
TangentCode code_of(TangentKernel kernel, int head_class) {
  return head_class == kPanelColumns ? code_of<T, kPanelColumns, kGeneral>(kernel)
                                     : code_of<T, kWidestTangentHead, kGeneral>(kernel);
}

template <bool kGeneral>
TangentCode tangent_code(TangentKernel kernel, DType dtype, int head_class) {
  return dtype == DType::bfloat16 ? code_of<Bfloat16, kGeneral>(kernel, head_class)
                                  : code_of<Float16, kGeneral>(kernel, head_class);
}

}  // namespace clearhead::detail::hopper
