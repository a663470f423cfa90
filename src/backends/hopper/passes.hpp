// The host side of the two passes: their workspaces, their kernels' arguments and the order of launches.
#pragma once

#include "backends/launch.hpp"
#include "backends/mma/decoding/shapes.hpp"

namespace clearhead::detail::hopper {

size_t forward_workspace(const Params& params, const Machine& machine);
size_t backward_workspace(const Params& params, const BackwardTensors& tensors, const Machine& machine);

gpu::decoding::Rounding invariant_rounding(const Params& params);

/// Of a paged call, the forward computes only what gpu::list_long_sequences lists.
void run_forward(const Params& whole, const ForwardTensors& results, const Launch& launch);
void run_backward(const Params& whole, const BackwardTensors& given, const Launch& launch);

}  // namespace clearhead::detail::hopper
