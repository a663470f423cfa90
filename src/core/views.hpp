// Reads a user's tensor as what the backends take, and the checks that every tensor gets.
#pragma once

#include "core/arguments.hpp"
#include "core/params.hpp"

namespace clearhead::detail {

/// Where a layout keeps each dimension. The head size is always last.
struct Axes {
  int rank;
  int batch;  // -1 when packed
  int rows;
  int heads;
};

constexpr Axes axes_of(Layout layout) {
  switch (layout) {
    case Layout::bshd:
      return {.rank = 4, .batch = 0, .rows = 1, .heads = 2};
    case Layout::sbhd:
      return {.rank = 4, .batch = 1, .rows = 0, .heads = 2};
    case Layout::bhsd:
      return {.rank = 4, .batch = 0, .rows = 2, .heads = 1};
    default:
      return {.rank = 3, .batch = -1, .rows = 0, .heads = 1};
  }
}

void check_rank(std::string_view name, Sizes shape, Layout layout);

/// The tensor must be on q's device, and its pointer, sizes and strides must describe memory.
void check_memory(std::string_view name, const TensorView& tensor, Device device_of_q);

Rows rows_of(const TensorView& tensor, Layout layout);

/// For a tensor of at most four dimensions, lined up with [batch, heads, queries, keys] from the right.
ScoreTensor score_tensor_of(const TensorView& tensor);

/// For [heads] or [batch, heads].
HeadValues head_values_of(const TensorView& tensor);

Integers integers_of(const TensorView& tensor);

}  // namespace clearhead::detail
