// Fills a MaskPlan's pool with the bits of its cut tiles.
#pragma once

#include "backends/hopper/schedule/mask_plan.hpp"

namespace clearhead::detail::hopper {

/// Right after order_masked_work, beside which it runs.
void pool_bits(const Params& params, const MaskPlan& plan, const Launch& launch);

}  // namespace clearhead::detail::hopper
