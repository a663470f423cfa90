// What the tangent kernels of one instruction set offer.
#pragma once

#include <atomic>

#include "backends/launch.hpp"
#include "core/tangent_math.hpp"

namespace clearhead::detail::cpu {

/// Each piece of a sweep owns what it writes. The later sweeps read the rows that the first leaves.
enum class Sweep : std::uint8_t { queries, keys, bias };

struct TangentJob {
  const Params& params;
  const TangentTensors& tensors;
  TangentRow<float>* rows;  // by row_index
  std::atomic<int64_t> next_piece = 0;
};

/// Each worker calls `run` once for a sweep, with scratch of its own, and takes pieces until none is left.
struct TangentSweeps {
  size_t (*scratch_bytes)(const Params& params);
  void (*run)(Sweep sweep, TangentJob& job, void* scratch);
};

// Each is defined in targets/. All but the portable ones exist on x86-64 only.
extern const TangentSweeps kPortableTangents;
extern const TangentSweeps kAvx2Tangents;
extern const TangentSweeps kAvx512Tangents;

}  // namespace clearhead::detail::cpu
