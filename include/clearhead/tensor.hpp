// How Clearhead's public interface refers to the caller's memory.
#pragma once

#include <cstdint>
#include <vector>

#include "clearhead/types.hpp"

namespace clearhead {

/// The CPU, or a GPU by its CUDA index.
class Device {
 public:
  constexpr Device() = default;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index) { return Device(index); }

  constexpr bool is_gpu() const { return gpu_; }
  constexpr int index() const { return index_; }

  friend constexpr bool operator==(Device a, Device b) { return a.gpu_ == b.gpu_ && a.index_ == b.index_; }
  friend constexpr bool operator!=(Device a, Device b) { return !(a == b); }

 private:
  constexpr explicit Device(int index) : gpu_(true), index_(index) {}

  bool gpu_ = false;
  int index_ = 0;
};

/// Describes memory that the caller owns. Clearhead writes only to results.
struct Tensor {
  const void* data = nullptr;
  DType dtype = DType::float32;
  std::vector<std::int64_t> shape{};
  Device device{};
  std::vector<std::int64_t> strides{};  // in elements; empty means contiguous
};

}  // namespace clearhead
