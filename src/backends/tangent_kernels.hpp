// What a family of kernels for tangents provides. planner/tangent_families.cpp says which takes what.
#pragma once

#include "backends/launch.hpp"
#include "core/tangent_tensors.hpp"

namespace clearhead::detail {

/// As a Backend, it sees only problems that it takes, and writes every element of every result that is asked for.
/// It reads nothing that a forward has saved, and its bits are the same on every run.
class TangentKernels {
 public:
  virtual ~TangentKernels() = default;

  virtual size_t workspace(const Params& params, const TangentTensors& tensors, const Machine& machine) const = 0;
  virtual void run(const Params& params, const TangentTensors& tensors, const Launch& launch) const = 0;
};

// Each is linked with its folder.
const TangentKernels& hopper_tangents();
const TangentKernels& mma_tangents();
const TangentKernels& cpu_tangents();
const TangentKernels& reference_tangents();

}  // namespace clearhead::detail
