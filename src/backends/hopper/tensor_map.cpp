#include "backends/hopper/tensor_map.hpp"

#include <cudaTypedefs.h>

#include <array>
#include <limits>
#include <numeric>
#include <string>

#include "backends/gpu/check.hpp"
#include "backends/hopper/shapes.hpp"

namespace clearhead::detail::hopper {
namespace {

constexpr int64_t kElementBytes = 2;
constexpr int64_t kAlignment = 16;
constexpr int64_t kWrapStride = int64_t{1} << 34;  // times kClaimedRows, this is 2^64
constexpr int64_t kStrideLimit = int64_t{1} << 40;

/// Found at run time, so that the library loads on a machine with no driver.
PFN_cuTensorMapEncodeTiled_v12000 encoder() {
  static const auto function = [] {
    void* address = nullptr;
    gpu::check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &address, 12000, cudaEnableDefault, nullptr),
               "finding cuTensorMapEncodeTiled in the driver");
    if (address == nullptr) throw std::runtime_error("clearhead: the driver has no TMA support; upgrade it");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(address);
  }();
  return function;
}

template <size_t kRank>
CUtensorMap encode(const char* name, void* address, const std::array<int64_t, kRank>& sizes,
                   const std::array<int64_t, kRank - 1>& stride_bytes, int box_rows) {
  std::array<cuuint32_t, kRank> ones;
  ones.fill(1);
  std::array<cuuint32_t, kRank> box = ones;
  box[0] = kPanelColumns;
  box[1] = box_rows;
  CUtensorMap map;
  const auto attempt = [&] {
    return encoder()(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, kRank, address,
                     reinterpret_cast<const cuuint64_t*>(sizes.data()),
                     reinterpret_cast<const cuuint64_t*>(stride_bytes.data()), box.data(), ones.data(),
                     CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                     CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult status = attempt();
  if (status == CUDA_ERROR_INVALID_CONTEXT) {
    // A thread that has made no runtime call yet has no context. Setting its device again binds one.
    int device = 0;
    gpu::check(cudaGetDevice(&device), "reading the current device");
    gpu::check(cudaSetDevice(device), "binding the device to this thread");
    status = attempt();
  }
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error(std::string("clearhead: the driver refused a TMA descriptor for ") + name +
                             " with error " + std::to_string(status));
  }
  return map;
}

/// The stride of a dimension with one entry means nothing, and may be anything.
int64_t stride_bytes(int64_t stride, int size) {
  return size > 1 ? stride * kElementBytes : 0;
}

}  // namespace

RowsMap make_rows_map(const char* name, const Params& params, const Side& side, const Rows& tensor, int dim,
                      int box_rows, void* any_address) {
  const bool empty = side.rows == 0 || params.batch == 0;
  const int64_t sequence = empty ? 0 : stride_bytes(tensor.batch_stride, params.batch);
  const int64_t head = empty ? 0 : stride_bytes(tensor.head_stride, side.heads);
  const int64_t row = stride_bytes(tensor.row_stride, side.rows);
  const int64_t unit = greater(std::gcd(sequence, row), kAlignment);
  const int64_t last_end = (sequence * greater(params.batch - 1, 0) + row * side.rows) / unit;
  if (row >= kWrapStride || last_end >= std::numeric_limits<int>::max()) {
    throw std::invalid_argument(std::string(name) + " has batch stride " + std::to_string(tensor.batch_stride) +
                                " and row stride " + std::to_string(tensor.row_stride) +
                                ", which spread it further than TMA can address; make it contiguous");
  }
  return {encode<5>(name, empty ? any_address : tensor.data,
                    {dim, kClaimedRows, side.heads, kClaimedRows + 1, last_end + 1},
                    {row, head, kWrapStride - row, unit}, box_rows),
          static_cast<int>(sequence / unit), static_cast<int>(row / unit)};
}

bool bias_has_map(const Params& params) {
  const ScoreTensor& bias = params.bias;
  const auto fits = [](int64_t stride) {
    return stride >= 0 && stride * kElementBytes % kAlignment == 0 && stride * kElementBytes < kStrideLimit;
  };
  return bias.data != nullptr && bias.dtype == params.dtype && bias.key_stride == 1 && params.keys.rows > 0 &&
         params.queries.rows > 0 && params.batch > 0 && reinterpret_cast<uintptr_t>(bias.data) % kAlignment == 0 &&
         fits(bias.query_stride) && fits(bias.head_stride) && fits(bias.batch_stride);
}

CUtensorMap make_bias_map(const Params& params, int box_queries) {
  const ScoreTensor& bias = params.bias;
  return encode<4>(
      "bias", bias.data, {params.keys.rows, params.queries.rows, params.queries.heads, params.batch},
      {bias.query_stride * kElementBytes, bias.head_stride * kElementBytes, bias.batch_stride * kElementBytes},
      box_queries);
}

}  // namespace clearhead::detail::hopper
