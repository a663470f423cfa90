// What the host hands to the kernels.
#pragma once

#include "backends/ampere/shapes.hpp"
#include "backends/gpu/masked_work.hpp"
#include "backends/gpu/score_constants.hpp"
#include "backends/gpu/work_list.hpp"
#include "backends/launch.hpp"

namespace clearhead::detail::ampere {

struct ForwardArguments {
  Params params;
  ForwardTensors tensors;
  gpu::ScoreConstants constants;
  gpu::WorkList schedule{};  // with no table when blocks can simply go by their index
  gpu::MaskTiles mask{};
  gpu::MaskedWork masked_work{};  // replaces the schedule
};

/// Every key tile adds its share of the queries' gradient here, in blocks of 16 columns.
struct QueryGradientSums {
  static constexpr int kBlockColumns = 16;

  float* data = nullptr;
  int64_t rows = 0;  // Params::row_count()
};

/// When there are too few key tiles to fill the GPU, the query heads of a group are split among several blocks. Each
/// writes its part of the keys' and values' gradients here, as a head of its own.
struct GroupParts {
  int count = 1;  // of each group
  int heads = 1;  // in each part
  Rows grad_k;
  Rows grad_v;
};

/// The first pass of core/settled_delta.hpp: the backward's kernel, which only sums each row's score gradients.
struct RowSums {
  float* data = nullptr;  // null if there is no such pass
  int* turns = nullptr;
  bool running = false;
};

struct BackwardArguments {
  Params params;
  BackwardTensors tensors;
  gpu::ScoreConstants constants;
  gpu::WorkList schedule{};  // with no table when blocks can simply go by their index
  gpu::MaskTiles mask{};
  gpu::MaskedWork masked_work{};  // replaces the schedule
  float* delta = nullptr;
  QueryGradientSums sums{};
  GroupParts parts{};
  int* turns = nullptr;      // if deterministic, how many key tiles have added to each query tile of each head
  int64_t zeroed_bytes = 0;  // from sums.data on, covering parts, turns and row sums too
  RowSums row_sums{};
};

enum class Pass : std::uint8_t { forward, backward };

/// Null for a kernel that is not built. Defined in instance.cu.
template <Pass kPass, DType kDType, int kDim>
const void* kernel_address(const KernelKey& key);

// The small kernels around those two.

/// Checks the lengths, orders the work, and fills the rows that no sequence uses.
void list_work(const ForwardArguments& arguments, const Launch& launch);
void list_work(const BackwardArguments& arguments, const Launch& launch);

/// Computes delta and zeroes the sums.
void prepare_backward(const BackwardArguments& arguments, const Launch& launch);

/// Corrects delta by the row sums.
void settle_deltas(const BackwardArguments& arguments, const Launch& launch);

/// Rounds the sums into the gradients.
void finish_backward(const BackwardArguments& arguments, const Launch& launch);

}  // namespace clearhead::detail::ampere
