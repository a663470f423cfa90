// Each pass from the host's side: its arguments, its workspace and its launches.
#pragma once

#include "backends/ampere/arguments.hpp"

namespace clearhead::detail::ampere {

/// Both take what they need from `workspace`.
ForwardArguments arrange(const Params& params, const ForwardTensors& tensors, const Machine& machine,
                         WorkspaceCursor& workspace);
BackwardArguments arrange(const Params& params, const BackwardTensors& tensors, const Machine& machine,
                          WorkspaceCursor& workspace);

void run(ForwardArguments arguments, const Launch& launch);
void run(BackwardArguments arguments, const Launch& launch);

}  // namespace clearhead::detail::ampere
