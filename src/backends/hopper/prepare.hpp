// The kernels that run before the attention kernels. Both check the lengths, build the work list and fill unused rows.
#pragma once

#include "backends/hopper/arguments.hpp"
#include "backends/launch.hpp"

namespace clearhead::detail::hopper {

/// Does that only if it `lists`, and draws the KeyWords if there are any.
void prepare_forward(const ForwardArguments& arguments, const ForwardTensors& tensors, bool lists,
                     const Launch& launch);

/// Also writes the QueryBlocks and clears the tallies.
void prepare_backward(const BackwardArguments& arguments, const BackwardTensors& tensors, const Launch& launch);

}  // namespace clearhead::detail::hopper
