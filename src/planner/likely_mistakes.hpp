// Problems that are valid, but seldom what was meant.
#pragma once

#include <string>
#include <vector>

#include "core/params.hpp"

namespace clearhead::detail {

/// One note for each, with its fix.
std::vector<std::string> likely_mistakes(const Params& params);

}  // namespace clearhead::detail
