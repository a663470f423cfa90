// What a pass is given besides its tensors. Every kernel includes this, so a change here rebuilds them all.
#pragma once

#include <cstddef>
#include <functional>

#include "core/params.hpp"

namespace clearhead::detail {

/// The device that holds the tensors.
struct Machine {
  bool gpu = false;
  int compute_capability = 0;     // 90 for sm_90
  int multiprocessors = 0;        // without the spare ones
  int spare_multiprocessors = 0;  // that the caller keeps free
  int shared_memory_bytes = 0;    // the most that one block may use
  int cpu_threads = 1;
  int cudnn_version = 0;  // 91900 for 9.19.0; set only for the cudnn backend, since asking loads the library
};

/// Calls task(0) to task(count - 1) on the caller's threads, and returns when all are done. The tasks may run one
/// after another, so none may wait for a later one.
using ParallelFor = std::function<void(int count, const std::function<void(int)>& task)>;

inline constexpr size_t kWorkspaceAlignment = 256;

/// A GPU is already the current device.
struct Launch {
  Machine machine;
  void* stream = nullptr;     // a cudaStream_t
  void* workspace = nullptr;  // holds anything on entry
  ParallelFor parallel_for;   // always set for the CPU
};

/// Hands out consecutive parts of a workspace. With a null base it only measures.
class WorkspaceCursor {
 public:
  explicit WorkspaceCursor(void* base = nullptr) : base_(static_cast<std::byte*>(base)) {}

  template <class T>
  T* take(int64_t count) {
    std::byte* part = base_ == nullptr ? nullptr : base_ + used_;
    used_ += round_up(static_cast<size_t>(count) * sizeof(T), kWorkspaceAlignment);
    return reinterpret_cast<T*>(part);
  }

  size_t used() const { return used_; }

 private:
  std::byte* base_;
  size_t used_ = 0;
};

}  // namespace clearhead::detail
