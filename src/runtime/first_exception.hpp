// Carries an exception out of a parallel region.
#pragma once

#include <atomic>
#include <exception>

namespace clearhead::detail::runtime {

class FirstException {
 public:
  /// Any thread may call this.
  template <class Task>
  void guard(const Task& task) noexcept {
    try {
      task();
    } catch (...) {
      if (!taken_.test_and_set()) exception_ = std::current_exception();
    }
  }

  /// For after the threads have finished.
  void rethrow() const {
    if (exception_) std::rethrow_exception(exception_);
  }

 private:
  std::atomic_flag taken_;
  std::exception_ptr exception_;
};

}  // namespace clearhead::detail::runtime
