// The sizes of hopper's tangent kernels, and the problems that fit them. Pure, and in every build.
#pragma once

#include "backends/hopper/shapes.hpp"
#include "core/tangent_tensors.hpp"

namespace clearhead::detail::hopper {

/// The forward with its tangent is one kernel. A second derivative is the other three in turn: the rows' moments, the
/// results that have a row for each query, and those that have one for each key.
enum class TangentKernel : std::uint8_t { forward, moments, queries, keys };

/// The rows that a block keeps, of queries or of keys.
inline constexpr int kOwnRows = 2 * kGroupRows;

inline constexpr int kWidestTangentHead = 128;

/// The plain variant knows only positions and dropout, and finds a row's maximum before it scales.
inline bool needs_general_tangents(const Params& params) {
  return params.masked() || params.bias.data != nullptr || params.alibi_slopes.data != nullptr || params.softcap != 0 ||
         !scale_keeps_order(static_cast<float>(params.scale));
}

inline bool fits_tangent_kernels(const Params& params, const TangentTensors& tensors) {
  const ScoreTensor& bias = params.bias;
  const bool adds_terms = bias.data != nullptr || params.alibi_slopes.data != nullptr;
  return greater(params.key_dim, params.value_dim) <= kWidestTangentHead && !(adds_terms && params.softcap != 0) &&
         (bias.data == nullptr || bias.dtype == params.dtype || bias.dtype == DType::float32) &&
         tensors.gradients.bias.key_stride == 0;
}

inline int tangent_head_class(const Params& params) {
  return greater(params.key_dim, params.value_dim) <= kPanelColumns ? kPanelColumns : kWidestTangentHead;
}

/// The rows of the other side in a step: as many as leave a thread 192 registers of dot products and sums. The
/// general variant keeps to the steps of the widest head.
constexpr int streamed_rows(TangentKernel kernel, int dim, bool general) {
  if (kernel == TangentKernel::moments) return 64;
  return (192 - (general ? kWidestTangentHead : dim)) / (kernel == TangentKernel::forward ? 1 : 2);
}

}  // namespace clearhead::detail::hopper
