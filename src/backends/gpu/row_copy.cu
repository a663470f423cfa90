#include "backends/gpu/row_copy.hpp"

#include "backends/gpu/check.hpp"

namespace clearhead::detail::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocksPerMultiprocessor = 16;

template <class Element>
struct alignas(kVectorBytes) Vector {
  static constexpr int kSize = kVectorBytes / sizeof(Element);
  Element elements[kSize];
};

template <class Element>
__host__ __device__ int64_t vector_count(const RowCopy& copy) {
  return int64_t{copy.batch} * copy.rows * copy.heads * ceil_div(copy.dim, Vector<Element>::kSize);
}

template <class Element, bool kToStaging>
__global__ void __launch_bounds__(kThreads) copy_rows(const __grid_constant__ RowCopies copies) {
  constexpr int kSize = Vector<Element>::kSize;
  const RowCopy& copy = copies.items[blockIdx.y];
  const int vectors_per_row = ceil_div(copy.dim, kSize);
  const int64_t count = vector_count<Element>(copy);
  auto* staged = static_cast<Vector<Element>*>(copy.staged);

  for (int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x; index < count;
       index += int64_t{gridDim.x} * kThreads) {
    const int first_column = static_cast<int>(index % vectors_per_row) * kSize;
    const int64_t line = index / vectors_per_row;
    const int64_t token = line / copy.heads;
    Element* row = copy.caller.at<Element>(static_cast<int>(token / copy.rows), static_cast<int>(line % copy.heads),
                                           static_cast<int>(token % copy.rows));
    Vector<Element> vector = kToStaging ? Vector<Element>{} : staged[index];
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (first_column + i >= copy.dim) continue;
      Element& element = row[(first_column + i) * copy.caller.column_stride];
      if constexpr (kToStaging) {
        vector.elements[i] = element;
      } else {
        element = vector.elements[i];
      }
    }
    if constexpr (kToStaging) staged[index] = vector;
  }
}

template <class Element, bool kToStaging>
void launch_copies(const RowCopies& copies, const Launch& launch) {
  int64_t largest = 0;
  for (int i = 0; i < copies.count; ++i) largest = greater(largest, vector_count<Element>(copies.items[i]));
  if (largest == 0) return;
  const int64_t blocks =
      lesser<int64_t>(ceil_div<int64_t>(largest, kThreads), launch.machine.multiprocessors * kBlocksPerMultiprocessor);
  const dim3 grid(static_cast<unsigned>(blocks), copies.count);
  copy_rows<Element, kToStaging><<<grid, kThreads, 0, static_cast<cudaStream_t>(launch.stream)>>>(copies);
  check(cudaGetLastError(), "copying unaligned rows");
}

template <bool kToStaging>
void launch_copies(const RowCopies& copies, DType dtype, const Launch& launch) {
  if (dtype == DType::float32) {
    launch_copies<uint32_t, kToStaging>(copies, launch);
  } else {
    launch_copies<std::uint16_t, kToStaging>(copies, launch);
  }
}

}  // namespace

void copy_to_staging(const RowCopies& copies, DType dtype, const Launch& launch) {
  launch_copies<true>(copies, dtype, launch);
}

void copy_from_staging(const RowCopies& copies, DType dtype, const Launch& launch) {
  launch_copies<false>(copies, dtype, launch);
}

}  // namespace clearhead::detail::gpu
