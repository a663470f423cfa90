// Which kernel takes a problem, and the tiles that it uses.
#pragma once

#include "core/params.hpp"

namespace clearhead::detail::ampere {

inline constexpr int kLargestDim = 512;

/// What one block may use on a consumer card.
inline constexpr int kSharedBytesLimit = 99 * 1024;

/// `general` decides at run time on masks, dropout and every change to the scores.
enum class Variant : std::uint8_t { plain, dropout, general };

struct KernelKey {
  DType dtype;
  int dim;  // a power of two that holds both head sizes
  Variant variant;
  bool roomy = false;  // a backward whose larger tiles need more than kSharedBytesLimit
};

/// Rare kinds of problem have the general variant alone, to keep the build short.
constexpr bool is_built(const KernelKey& key) {
  if (key.roomy && (key.dtype == DType::float32 || key.dim < 128 || key.dim > 256)) return false;
  if (key.dtype == DType::float32) return key.variant == Variant::general && key.dim >= 64;
  if (key.variant == Variant::plain) return key.dim <= 256;
  if (key.variant == Variant::dropout) return key.dim == 64 || key.dim == 128;
  return key.dim >= 64;
}

inline KernelKey kernel_for(const Params& params) {
  const bool general = params.masked() || params.bias.data != nullptr || params.alibi_slopes.data != nullptr ||
                       params.softcap != 0 || !(static_cast<float>(params.scale) > 0);
  KernelKey key{params.dtype, 32, params.dropout.rate > 0 ? Variant::dropout : Variant::plain};
  while (key.dim < greater(params.key_dim, params.value_dim)) key.dim *= 2;
  if (general) key.variant = Variant::general;
  if (!is_built(key)) key.dim = greater(key.dim, 64);
  if (!is_built(key)) key.variant = Variant::general;
  return key;
}

/// Room in shared memory for what a block knows of its work.
inline constexpr int kWorkItemBytes = 80;

struct ForwardShape {
  int queries;
  int keys;
  int warp_queries;
  int value_parts;  // warps that compute the same scores, and each a part of the output's columns
  int resident;     // blocks on one multiprocessor, as far as registers go

  constexpr int threads() const { return 32 * queries / warp_queries * value_parts; }

  constexpr int shared_bytes(const KernelKey& key) const {
    return (queries + 2 * keys) * key.dim * size_of(key.dtype) + keys * 4 + threads() * 2 + kWorkItemBytes;
  }
};

constexpr ForwardShape forward_shape(const KernelKey& key) {
  if (key.dtype == DType::float32) {
    if (key.dim <= 128) return {.queries = 64, .keys = 32, .warp_queries = 16, .value_parts = 1, .resident = 2};
    if (key.dim == 256) return {.queries = 64, .keys = 16, .warp_queries = 16, .value_parts = 2, .resident = 1};
    return {.queries = 16, .keys = 16, .warp_queries = 16, .value_parts = 4, .resident = 2};
  }
  if (key.dim == 512) return {.queries = 32, .keys = 32, .warp_queries = 16, .value_parts = 2, .resident = 2};
  if (key.variant == Variant::general) {
    if (key.dim == 256) return {.queries = 64, .keys = 32, .warp_queries = 16, .value_parts = 1, .resident = 2};
    return {.queries = 64, .keys = 64, .warp_queries = 16, .value_parts = 1, .resident = 3};
  }
  if (key.dim == 256) return {.queries = 64, .keys = 64, .warp_queries = 16, .value_parts = 1, .resident = 2};
  return {.queries = 128, .keys = 64, .warp_queries = 32, .value_parts = 1, .resident = key.dim <= 64 ? 3 : 2};
}

struct BackwardShape {
  int queries;
  int keys;
  int warps;
  int stages;  // of queries and output gradients
  int resident;
  bool values_in_shared = true;

  constexpr int threads() const { return 32 * warps; }

  constexpr int shared_bytes(const KernelKey& key) const {
    const int rows = (values_in_shared ? 2 : 1) * keys + 2 * stages * queries;
    return (rows * key.dim + 2 * queries * keys) * size_of(key.dtype) + queries * 16 + keys * 4 + kWorkItemBytes;
  }
};

constexpr BackwardShape backward_shape(const KernelKey& key) {
  if (key.dtype == DType::float32) {
    if (key.dim == 64) return {.queries = 32, .keys = 64, .warps = 4, .stages = 2, .resident = 2};
    if (key.dim == 128) return {.queries = 32, .keys = 32, .warps = 4, .stages = 1, .resident = 2};
    if (key.dim == 256) return {.queries = 16, .keys = 16, .warps = 4, .stages = 1, .resident = 2};
    return {.queries = 16, .keys = 16, .warps = 8, .stages = 1, .resident = 1, .values_in_shared = false};
  }
  if (key.roomy && key.dim == 128) return {.queries = 64, .keys = 128, .warps = 8, .stages = 2, .resident = 1};
  if (key.roomy) return {.queries = 64, .keys = 64, .warps = 8, .stages = 1, .resident = 1};
  if (key.dim == 32) return {.queries = 64, .keys = 128, .warps = 4, .stages = 2, .resident = 3};
  if (key.dim == 64) return {.queries = 64, .keys = 128, .warps = 4, .stages = 1, .resident = 2};
  if (key.dim == 128) return {.queries = 64, .keys = 64, .warps = 4, .stages = 1, .resident = 2};
  if (key.dim == 256) return {.queries = 32, .keys = 32, .warps = 4, .stages = 1, .resident = 2};
  return {.queries = 16, .keys = 32, .warps = 8, .stages = 1, .resident = 1};
}

/// Twice the keys halve the traffic through L2, but leave no second block to hide each one's start and end. So the
/// roomy shape is for long sequences, on a GPU that has the room.
inline KernelKey backward_kernel_for(const Params& params, int shared_memory_bytes) {
  constexpr int kLongSequence = 768;
  const KernelKey key = kernel_for(params);
  const KernelKey roomy{key.dtype, key.dim, key.variant, true};
  const int mean_length =
      lesser(params.queries.rows, params.keys.rows) / (params.packed ? greater(params.batch, 1) : 1);
  const bool fits = is_built(roomy) && backward_shape(roomy).shared_bytes(roomy) <= shared_memory_bytes;
  return fits && mean_length >= kLongSequence ? roomy : key;
}

}  // namespace clearhead::detail::ampere
