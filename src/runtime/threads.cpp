#include "runtime/threads.hpp"

#include <algorithm>
#include <atomic>
#include <thread>

#include "runtime/first_exception.hpp"

namespace clearhead::detail::runtime {

ParallelFor parallel_for_on_new_threads(int threads) {
  return [threads](int count, const std::function<void(int)>& task) {
    std::atomic<int64_t> next = 0;
    FirstException failure;
    const auto work = [&] {
      for (int64_t index = next++; index < count; index = next++) {
        failure.guard([&] { task(static_cast<int>(index)); });
      }
    };
    {
      std::vector<std::jthread> others;
      for (int thread = 1; thread < std::min(threads, count); ++thread) others.emplace_back(work);
      work();
    }
    failure.rethrow();
  };
}

}  // namespace clearhead::detail::runtime
