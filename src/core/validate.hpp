// From a user's arguments to the problem that backends read.
#pragma once

#include "core/arguments.hpp"
#include "core/params.hpp"

namespace clearhead::detail {

/// The seed's foreign_dtype in a batch that joins several calls, as vmap does. No caller's tensor has it. Such a seed
/// is as kListedSequences describes it, and the sinks may be [batch, heads].
inline constexpr std::string_view kSeedList = "list of seeds";

/// Throws std::invalid_argument. Reads no tensor's memory: core/lengths.hpp checks the lengths' values. Lengths and
/// the seed may still be on the CPU when q is not; the runtime moves them before a backend runs.
Params validate(const Arguments& arguments);

}  // namespace clearhead::detail
