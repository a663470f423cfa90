// Whether a block's deltas are worth the pass that settles them. `scratch` has room for three rows.
#pragma once

#include "backends/cpu/kernels/blocks.hpp"

CLEARHEAD_BEGIN_TARGET

inline int sample_step(Range keys) {
  constexpr int kSamples = 16;
  return ceil_div(keys.size(), kSamples);
}

/// Delta cancels dot(grad_out, value) only where averaging left the output about as long as a value: the values share
/// an offset, or a few keys take all the weight.
inline bool output_is_long(const Params& params, const Rows& out, const Unit& unit, const Lanes& lanes, Range keys,
                           float* scratch) {
  const Width width = width_of(params.value_dim);
  const auto squared_norm = [&](const Row& row) {
    read_floats(row, scratch, width.floats);
    return dot(scratch, scratch, width.floats, scratch);
  };
  float shortest_value = kInfinity<float>;
  for (int key = keys.begin; key < keys.end; key += sample_step(keys)) {
    shortest_value = std::fmin(shortest_value, squared_norm(key_row(params, params.v, width.size, unit, key)));
  }
  for (int lane = 0; lane < lanes.count; ++lane) {
    const Row row = query_row(params, out, width.size, unit, lanes.head[lane], lanes.query[lane]);
    if (4 * squared_norm(row) >= shortest_value) return true;
  }
  return false;
}

/// The queries' gradient multiplies any error of delta by what the keys share.
inline bool keys_share_an_offset(const Params& params, const Unit& unit, Range keys, float* scratch) {
  const Width width = width_of(params.key_dim);
  float* current = scratch + width.floats;
  float* previous = current + width.floats;
  fill(previous, width.floats, 0);
  float shared = 0;
  float whole = 0;
  for (int key = keys.begin; key < keys.end; key += sample_step(keys)) {
    read_floats(key_row(params, params.k, width.size, unit, key), current, width.floats);
    shared += dot(current, previous, width.floats, scratch);
    whole += dot(current, current, width.floats, scratch);
    std::swap(current, previous);
  }
  return !(2 * shared < whole);  // NaN, as in masked keys, leaves it open
}

CLEARHEAD_END_TARGET
