#pragma once

#include "backends/hopper/shapes.hpp"

namespace clearhead::detail::hopper {

/// Waiting for other parts costs something on every step, and zeroing or rounding apart only once for each row. So
/// rows that see few keys are finished in the kernel, and those that see many start from zeros.
struct ReachLimits {
  int finished_up_to;
  int zeroed_from;
};

ReachLimits reach_limits(const Params& params, HeadClass heads);

}  // namespace clearhead::detail::hopper
