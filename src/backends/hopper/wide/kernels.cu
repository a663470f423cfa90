// The wide kernels. Head sizes are read at run time, so there are few of them.

#include "backends/hopper/wide/backward.cuh"
#include "backends/hopper/wide/forward.cuh"
#include "backends/hopper/wide/key_gradients.cuh"

namespace clearhead::detail::hopper::wide {

constexpr int kThreads = 4 * kGroupThreads;

/// A persistent block has one warpgroup that moves data, one that scores, and two that sum.
template <class Pass>
__global__ void __launch_bounds__(kThreads, 1) rows_kernel(const __grid_constant__ typename Pass::Arguments arguments) {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  auto& shared = reinterpret_cast<typename Pass::Memory&>(shared_bytes);
  const int warp = uniform(threadIdx.x / kWarpSize);
  if (threadIdx.x == 0) {
    for (auto& half : shared.halves) half.init(arguments.copies_rows ? kGroupThreads : kGroupWarps, kGroupWarps);
    shared.item_ring.init(kWarpArrivals, kThreads / kWarpSize);
    shared.rows_ring.init(kGroupWarps, kGroupWarps);
    for (auto& panel : shared.row_panels) panel.init(1, kGroupWarps);
    shared.weights_ring.init(kGroupWarps * kWarpArrivals, Pass::kWeightReaders);
    shared.ninth_summed.init(kGroupWarps * kWarpArrivals);
    if constexpr (Pass::Memory::kBackward) {
      const Copies& copies = arguments.scatter.copies;
      shared.cache_half = copies.groups > 0 ? copies.halves[Copies::multiprocessor()] : 0;
    }
  }
  publish_shared_stores();
  __syncthreads();
  cudaTriggerProgrammaticLaunchCompletion();

  const Pass pass{shared, arguments};
  if (warp < kGroupWarps) {
    shrink_registers<512 - Pass::kScoringRegisters - 2 * Pass::kSummingRegisters>();
    pass.load(warp);
  } else if (warp < 2 * kGroupWarps) {
    shrink_registers<Pass::kScoringRegisters>();
    pass.score(warp - kGroupWarps);
  } else {
    grow_registers<Pass::kSummingRegisters>();
    pass.sum(warp / kGroupWarps - 2);
  }
}

template <class T>
__global__ void __launch_bounds__(KeyGradients<T>::kThreads, 1)
    keys_kernel(const __grid_constant__ BackwardArguments arguments) {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  KeyGradients<T>{reinterpret_cast<typename KeyGradients<T>::Memory&>(shared_bytes), arguments}.run();
}

template <class Pass>
Kernel over_rows() {
  return {reinterpret_cast<const void*>(rows_kernel<Pass>), kThreads, sizeof(typename Pass::Memory)};
}

template <class T, bool kGeneral>
Kernels kernels_of(bool ninth) {
  return {over_rows<Forward<T, kGeneral>>(),
          ninth ? over_rows<Backward<T, kGeneral, false, true>>() : over_rows<Backward<T, kGeneral, false, false>>(),
          ninth ? over_rows<Backward<T, kGeneral, true, true>>() : over_rows<Backward<T, kGeneral, true, false>>(),
          {reinterpret_cast<const void*>(keys_kernel<T>), KeyGradients<T>::kThreads,
           sizeof(typename KeyGradients<T>::Memory)}};
}

Kernels kernels_for(const CommonArguments& arguments) {
  const bool ninth = arguments.key_panels > kNinth;
  if (arguments.params.dtype == DType::bfloat16) {
    return arguments.general() ? kernels_of<Bfloat16, true>(ninth) : kernels_of<Bfloat16, false>(ninth);
  }
  return arguments.general() ? kernels_of<Float16, true>(ninth) : kernels_of<Float16, false>(ninth);
}

}  // namespace clearhead::detail::hopper::wide
