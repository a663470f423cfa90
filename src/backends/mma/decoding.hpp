// The kernels for sequences of few queries over a cache, paged or not.
#pragma once

#include "backends/gpu/work_list.hpp"
#include "backends/mma/decoding/shapes.hpp"

namespace clearhead::detail::gpu {

size_t decoding_workspace(const Params& params, const decoding::Rounding& rounding, const Machine& machine);

/// Computes the sequences of up to kFewQueries queries, or all if decodes_alone. It also fills the unused rows, and
/// turns every result into NaN if a length or a used entry of the table is invalid, so it has to come last.
void decode(const Params& params, const ForwardTensors& tensors, const decoding::Rounding& rounding,
            const Launch& launch);

/// Lists the sequences that `decode` leaves, for a tiled kernel that may start early.
void list_long_sequences(const Params& params, const WorkList& list, const Launch& launch);

/// For a paged call without `decode`: turns every result into NaN if a used entry of the table is invalid.
void check_page_table(const Params& params, const ForwardTensors& tensors, const Launch& launch);

}  // namespace clearhead::detail::gpu
