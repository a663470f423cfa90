// Parts and copies of tensors. They go round the dispatcher where they can, since the ring is bound by its host time.
#pragma once

#include "torch/tensors.hpp"

namespace clearhead::detail::binding::ring {

// These three share the tensor's memory.
TorchTensor narrowed(const TorchTensor& tensor, int axis, int64_t first, int64_t count);
TorchTensor entry_of(const TorchTensor& tensor, int64_t index);
TorchTensor reshaped(const TorchTensor& contiguous, Sizes shape);

/// Of the tensor's dtype and shape, but for the size of one axis. It is contiguous.
ResultSpec resized(const TensorView& tensor, int axis, int64_t size);

/// The tensor itself if it is so already.
TorchTensor contiguous(std::string_view name, const TorchTensor& tensor);

TorchTensor selected(std::string_view name, const TorchTensor& tensor, int axis, const TorchTensor& indices);

void copy(const TorchTensor& from, const TorchTensor& to);

}  // namespace clearhead::detail::binding::ring
