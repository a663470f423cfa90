#include "torch/ring/slices.hpp"

#include <algorithm>

#include "core/text.hpp"

namespace clearhead::detail::binding::ring {
namespace {

using Shape = std::array<int64_t, 4>;

Sizes shape_of(const TorchTensor& tensor) {
  const auto sizes = tensor.sizes();
  return {sizes.data(), sizes.size()};
}

void check_range(Sizes shape, int axis, int64_t first, int64_t count) {
  if (axis < 0 || axis >= std::ssize(shape) || first < 0 || count < 0 || first + count > shape[axis]) {
    refuse("a tensor of shape ", list_of(shape), " lacks ", count, " entries from ", first, " on along axis ", axis,
           ".");
  }
}

Shape with_size(Sizes shape, int axis, int64_t size) {
  Shape changed{};
  if (shape.size() > changed.size()) refuse("a tensor has shape ", list_of(shape), ". Use at most 4 dimensions.");
  std::ranges::copy(shape, changed.begin());
  changed.at(axis) = size;
  return changed;
}

TorchTensor alias(const TorchTensor& tensor, Sizes shape, const int64_t* strides, int64_t offset) {
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(
      aoti_torch__reinterpret_tensor(tensor.get(), std::ssize(shape), shape.data(), strides, offset, &handle));
  return TorchTensor(handle);
}

}  // namespace

TorchTensor narrowed(const TorchTensor& tensor, int axis, int64_t first, int64_t count) {
  const Sizes whole = shape_of(tensor);
  check_range(whole, axis, first, count);
  const Shape shape = with_size(whole, axis, count);
  const int64_t* strides = tensor.strides().data();
  return alias(tensor, Sizes(shape).first(whole.size()), strides, first * strides[axis]);
}

TorchTensor entry_of(const TorchTensor& tensor, int64_t index) {
  const Sizes whole = shape_of(tensor);
  check_range(whole, 0, index, 1);
  const int64_t* strides = tensor.strides().data();
  return alias(tensor, whole.subspan(1), strides + 1, index * strides[0]);
}

TorchTensor reshaped(const TorchTensor& contiguous, Sizes shape) {
  return alias(contiguous, shape, ResultSpec(DType::int32, shape).strides().data(), 0);
}

ResultSpec resized(const TensorView& tensor, int axis, int64_t size) {
  return {tensor.dtype, Sizes(with_size(tensor.shape, axis, size)).first(tensor.shape.size())};
}

TorchTensor contiguous(std::string_view name, const TorchTensor& tensor) {
  if (tensor.is_contiguous()) return tensor;
  const TensorView view = view_of(name, tensor);
  TorchTensor dense = allocate(name, resized(view, 0, view.shape[0]), view.device);
  copy(tensor, dense);
  return dense;
}

// The result is allocated here, since the dispatcher would not say that memory ran out.
TorchTensor selected(std::string_view name, const TorchTensor& tensor, int axis, const TorchTensor& indices) {
  using torch::stable::detail::from;
  const TensorView view = view_of(name, tensor);
  const TorchTensor result = allocate(name, resized(view, axis, indices.numel()), view.device);
  std::array stack{from(tensor), from(int64_t{axis}), from(indices), from(result)};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::index_select", "out", stack.data(), TORCH_ABI_VERSION));
  return torch::stable::detail::to<TorchTensor>(stack[0]);
}

void copy(const TorchTensor& from, const TorchTensor& to) {
  TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(to.get(), from.get(), /*non_blocking=*/0));
}

}  // namespace clearhead::detail::binding::ring
