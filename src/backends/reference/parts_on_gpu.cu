// The kernels that join the ring's partial results.
#include "backends/reference/merge.hpp"
#include "backends/reference/part_sum.hpp"
#include "backends/reference/step_kernel.cuh"

namespace clearhead::detail::reference {

void merge_on_gpu(const Merge& merge, const Launch& launch) {
  run_in_dtype<MergeRows>(merge, RunOnStream{static_cast<cudaStream_t>(launch.stream)});
}

void sum_parts_on_gpu(const PartSum& sum, const Launch& launch) {
  run_in_dtype<SumRows>(sum, RunOnStream{static_cast<cudaStream_t>(launch.stream)});
}

}  // namespace clearhead::detail::reference
