// PyTorch's tensors, allocator, streams and threads, through its stable ABI alone.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>

#include "backends/backend.hpp"
#include "core/results.hpp"

namespace clearhead::detail::binding {

using TorchTensor = torch::stable::Tensor;
using OptionalTensor = std::optional<TorchTensor>;

/// Valid for as long as the tensor is.
TensorView view_of(std::string_view name, const TorchTensor& tensor);
OptionalView view_of(std::string_view name, const OptionalTensor& tensor);

/// Uninitialised, from PyTorch's allocator and for the current stream.
TorchTensor allocate(std::string_view name, const ResultSpec& spec, Device device);

void* current_stream(Device device);

int torch_threads();
void parallel_for_on_torch_threads(int count, const std::function<void(int)>& task);

}  // namespace clearhead::detail::binding
