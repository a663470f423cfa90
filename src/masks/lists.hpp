// Makes the lists that a Mask holds from the integers that a user gives. Nothing here waits for a GPU.
#pragma once

#include <vector>

#include "backends/launch.hpp"
#include "core/arguments.hpp"

namespace clearhead::detail::masks {

// These check the user's tensor, and give the shape of the int32 result. They throw std::invalid_argument.
std::vector<int64_t> shape_of_ranges(const TensorView& ranges);
std::vector<int64_t> shape_of_blocks(const TensorView& indices);

// The results are contiguous and on the input's device, which is current if it is a GPU.

/// Brings each end into [0, kMaxRows].
void write_ranges(const TensorView& ranges, int* result, const Launch& launch);

/// Sorts each list, drops its repeats and what is no block, and pads it with kNoBlock.
void write_blocks(const TensorView& indices, int* result, const Launch& launch);

}  // namespace clearhead::detail::masks
