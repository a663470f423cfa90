// Lengths come in many forms, and reading one sequence's takes hundreds of instructions unless the form is known.
#pragma once

#include "core/params.hpp"

namespace clearhead::detail::gpu {

/// The usual form is contiguous int32 starts, or none, and nothing else.
__device__ __forceinline__ bool has_usual_lengths(const Params& params) {
  const auto is_usual = [](const Side& side) {
    return side.lengths.data == nullptr && side.starts.stride == 1 && !side.starts.wide;
  };
  return is_usual(params.queries) && is_usual(params.keys) && params.placements == nullptr;
}

/// Says where the sequences lie, in a way that tells the compiler that the form is the usual one.
__device__ __forceinline__ Params as_usual(const Params& params) {
  Params usual;
  usual.batch = params.batch;
  usual.align = params.align;
  usual.queries = {params.queries.rows, 0, {params.queries.starts.data}};
  usual.keys = {params.keys.rows, 0, {params.keys.starts.data}};
  return usual;
}

/// Returns read(params), where `read` looks only at where the sequences lie. It is compiled once for every form, and
/// once for the usual one.
template <class Read>
__device__ __forceinline__ auto read_lengths(const Params& params, Read read) {
  return has_usual_lengths(params) ? read(as_usual(params)) : read(params);
}

}  // namespace clearhead::detail::gpu
