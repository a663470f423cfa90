// Which kernels differentiate a planned call along a direction.
#pragma once

#include "backends/tangent_kernels.hpp"
#include "planner/planner.hpp"

namespace clearhead::detail {

struct TangentChoice {
  const TangentKernels* kernels;
  bool writes_forward;  // whether they also give the results of the planned forward, which then need not run
};

/// The first family of the chosen backend that takes the problem. Throws std::invalid_argument if there is none.
TangentChoice choose_tangent_kernels(const Situation& situation, const Choice& choice, const TangentTensors& tensors);

}  // namespace clearhead::detail
