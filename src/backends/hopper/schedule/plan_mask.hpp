#pragma once

#include "backends/hopper/schedule/mask_plan.hpp"
#include "backends/launch.hpp"

namespace clearhead::detail::hopper {

/// Starts the kernels that fill the plan. Does nothing without a mask.
void plan_mask(const Params& params, const MaskPlan& plan, const Launch& launch);

}  // namespace clearhead::detail::hopper
