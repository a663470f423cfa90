// PyTorch's tensors, allocator, streams and threads, through its stable ABI alone.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>

#include "backends/launch.hpp"
#include "core/results.hpp"

namespace clearhead::detail::binding {

using TorchTensor = torch::stable::Tensor;
using OptionalTensor = std::optional<TorchTensor>;

/// Valid for as long as the tensor is.
TensorView view_of(std::string_view name, const TorchTensor& tensor);
OptionalView view_of(std::string_view name, const OptionalTensor& tensor);

/// For planning alone: as if the tensor were on `device`, at an address that is its own for each `index`.
TensorView pretended_view_of(std::string_view name, const TorchTensor& tensor, Device device, int index);

/// Uninitialised, from PyTorch's allocator and for the current stream.
TorchTensor allocate(std::string_view name, const ResultSpec& spec, Device device);
OptionalTensor try_allocate(const ResultSpec& spec, Device device);

std::runtime_error out_of_memory(std::string_view name, const ResultSpec& spec, Device device,
                                 std::string_view advice = "");

/// Stands for a result that was not asked for: compilers handle an empty tensor better than an absent one.
inline ResultSpec nothing() {
  return {DType::float32, std::array<int64_t, 1>{0}};
}

/// A new tensor, with the view that the core takes.
class Result {
 public:
  Result(std::string_view name, const ResultSpec& spec, Device device);

  TensorView view() const { return spec_.view(tensor_.mutable_data_ptr(), device_); }
  StableIValue boxed() const;

 private:
  ResultSpec spec_;
  Device device_;
  TorchTensor tensor_;
};

void* current_stream(Device device);

int torch_threads();
void parallel_for_on_torch_threads(int count, const std::function<void(int)>& task);

}  // namespace clearhead::detail::binding
