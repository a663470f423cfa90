// From a user's arguments to the problem that backends read.
#pragma once

#include "core/arguments.hpp"
#include "core/params.hpp"

namespace clearhead::detail {

/// Throws std::invalid_argument. Reads no tensor's memory: core/lengths.hpp checks the lengths' values. Lengths and
/// the seed may still be on the CPU when q is not; the runtime moves them before a backend runs.
Params validate(const Arguments& arguments);

}  // namespace clearhead::detail
