// The checks of a paged call.
#pragma once

#include "core/arguments.hpp"
#include "core/params.hpp"

namespace clearhead::detail {

/// For k or v, before anything reads its dimensions.
void check_cache_shape(std::string_view name, Sizes shape);

/// Fills in params.pages and the keys' rows. The queries' side must have been read.
void read_pages(const Arguments& arguments, Params& params);

/// Throws std::invalid_argument, naming the first used entry outside the cache. The table and the keys' lengths must
/// point to host memory, and the lengths be valid.
void check_page_entries(const Params& params);

}  // namespace clearhead::detail
