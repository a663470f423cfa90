// Each pass from the host's side: its arguments, its workspace and its launches.
#pragma once

#include "backends/ampere/invariant.hpp"
#include "backends/mma/decoding/shapes.hpp"

namespace clearhead::detail::ampere {

/// Both take what they need from `workspace`.
ForwardArguments arrange(const Params& params, const ForwardTensors& tensors, const Machine& machine,
                         WorkspaceCursor& workspace);
BackwardArguments arrange(const Params& params, const BackwardTensors& tensors, const Machine& machine,
                          WorkspaceCursor& workspace);

InvariantArguments arrange_invariant(const Params& params, const ForwardTensors& tensors, const Machine& machine,
                                     WorkspaceCursor& workspace);

gpu::decoding::Rounding invariant_rounding(const Params& params);

/// Its schedule has to be listed first.
void run_listed(InvariantArguments arguments, const Launch& launch);

void run(ForwardArguments arguments, const Launch& launch);
void run(BackwardArguments arguments, const Launch& launch);

}  // namespace clearhead::detail::ampere
