// The parts of Params that kernels want as floats, converted once on the host.
#pragma once

#include "core/dropout.hpp"

namespace clearhead::detail::gpu {

struct ScoreConstants {
  DropoutRule dropout;
  float keep_scale;
  float scale;
  float softcap;

  ScoreConstants() = default;
  explicit ScoreConstants(const Params& params)
      : dropout(params.dropout.rate),
        keep_scale(static_cast<float>(dropout.keep_scale)),
        scale(static_cast<float>(params.scale)),
        softcap(static_cast<float>(params.softcap)) {}
};

}  // namespace clearhead::detail::gpu
