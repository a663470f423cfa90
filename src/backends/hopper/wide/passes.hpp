// The host side of the wide kernels: their workspaces, their arguments and the order of launches.
#pragma once

#include <cstdint>

#include "backends/launch.hpp"

namespace clearhead::detail::hopper::wide {

/// Which keys a pass walks, and for a backward that gathers, whether it may put dK + dV in grad_k.
enum class Walk : std::uint8_t { all_keys, chosen_keys, chosen_keys_merged };

size_t forward_workspace(const Params& params, Walk walk);
size_t backward_workspace(const Params& params, const BackwardTensors& tensors, const Machine& machine, Walk walk);

void run_forward(const Params& params, const ForwardTensors& tensors, const Launch& launch, Walk walk);
void run_backward(const Params& params, const BackwardTensors& tensors, const Launch& launch, Walk walk);

}  // namespace clearhead::detail::hopper::wide
