#include "core/views.hpp"

#include <algorithm>
#include <cstdint>

#include "core/text.hpp"

namespace clearhead::detail {
namespace {

std::string_view dimensions_of(Layout layout) {
  switch (layout) {
    case Layout::bshd:
      return "[batch, sequence, heads, head size]";
    case Layout::sbhd:
      return "[sequence, batch, heads, head size]";
    case Layout::bhsd:
      return "[batch, heads, sequence, head size]";
    default:
      return "[tokens, heads, head size]";
  }
}

int64_t stride_from_end(const TensorView& tensor, int distance) {
  return distance < tensor.rank() ? tensor.stride(tensor.rank() - 1 - distance) : 0;
}

bool any_negative(Sizes values) {
  return std::ranges::any_of(values, [](int64_t value) { return value < 0; });
}

}  // namespace

void check_rank(std::string_view name, Sizes shape, Layout layout) {
  const size_t rank = axes_of(layout).rank;
  if (shape.size() == rank) return;
  refuse(name, " has shape ", list_of(shape), ", but layout '", name_of(layout), "' needs ", rank, " dimensions. ",
         "Reshape it to ", dimensions_of(layout), ", or name the layout that it has.");
}

void check_memory(std::string_view name, const TensorView& tensor, Device device_of_q) {
  if (tensor.device != device_of_q) {
    refuse(name, " is on ", name_of(tensor.device), ", but q is on ", name_of(device_of_q), ". Move ", name, " to ",
           name_of(device_of_q), ".");
  }
  if (tensor.strides.size() != tensor.shape.size() || any_negative(tensor.shape) || any_negative(tensor.strides)) {
    refuse(name, " has shape ", list_of(tensor.shape), " and strides ", list_of(tensor.strides),
           ". Give one stride for each dimension, and no negative sizes or strides.");
  }
  if (tensor.data == nullptr && std::ranges::find(tensor.shape, 0) == tensor.shape.end()) {
    refuse(name, " has shape ", list_of(tensor.shape), " but a null data pointer. Allocate it first.");
  }
  if (reinterpret_cast<std::uintptr_t>(tensor.data) % size_of(tensor.dtype) != 0) {
    refuse(name, " starts at ", tensor.data, ", inside an element. Align it to ", size_of(tensor.dtype), " bytes.");
  }
}

Rows rows_of(const TensorView& tensor, Layout layout) {
  const Axes axes = axes_of(layout);
  return {.data = tensor.data,
          .batch_stride = axes.batch < 0 ? 0 : tensor.stride(axes.batch),
          .head_stride = tensor.stride(axes.heads),
          .row_stride = tensor.stride(axes.rows),
          .column_stride = tensor.shape.back() == 1 ? 1 : tensor.strides.back()};
}

ScoreTensor score_tensor_of(const TensorView& tensor) {
  return {.data = tensor.data,
          .dtype = tensor.dtype,
          .batch_stride = stride_from_end(tensor, 3),
          .head_stride = stride_from_end(tensor, 2),
          .query_stride = stride_from_end(tensor, 1),
          .key_stride = stride_from_end(tensor, 0)};
}

HeadValues head_values_of(const TensorView& tensor) {
  return {.data = tensor.data,
          .dtype = tensor.dtype,
          .batch_stride = stride_from_end(tensor, 1),
          .head_stride = stride_from_end(tensor, 0)};
}

Integers integers_of(const TensorView& tensor) {
  return {.data = tensor.data, .stride = tensor.strides[0], .wide = tensor.dtype == DType::int64};
}

}  // namespace clearhead::detail
