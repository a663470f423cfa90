// Which keys each query sees, in a form that the fused kernels read. It means what Python's clearhead.Mask does.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include "clearhead/tensor.hpp"

#define CLEARHEAD_API __attribute__((visibility("default")))

namespace clearhead {

/// Built once, for any number of problems. Its lists lie in memory that the caller lends, and copies share them.
///
/// On a GPU, which must be the current device, a constructor queues its work on `stream` and never waits.
class CLEARHEAD_API Mask {
 public:
  /// Gives so many bytes on the mask's device, of any alignment. Each constructor calls it once. The memory must
  /// outlast every run that reads the mask.
  using Allocate = std::function<void*(std::size_t bytes)>;

  using Predicate = std::function<bool(std::int64_t sequence, std::int64_t head, std::int64_t query, std::int64_t key)>;

  /// Integers [b, h, keys, n, 2], or [h, keys, n, 2] for Layout::thd: the half-open ranges of queries that see a key.
  static Mask from_ranges(const Tensor& ranges, const Allocate& allocate, void* stream = nullptr);

  /// Integers [b, h, blocks of queries, n], or [h, queries, n] for Layout::thd: the blocks of keys that each sees.
  static Mask from_indices(const Tensor& indices, std::int64_t block_queries, std::int64_t block_keys,
                           const Allocate& allocate, void* stream = nullptr);

  /// Calls `sees` on this thread, once for every pair of a query and a key. Not for Layout::thd.
  static Mask from_function(const Predicate& sees, std::int64_t batch, std::int64_t heads, std::int64_t queries,
                            std::int64_t keys, Device device, const Allocate& allocate, void* stream = nullptr);

  // There is no move, so no Mask is ever empty.
  Mask(const Mask& other) = default;
  Mask& operator=(const Mask& other) = default;

 private:
  friend class Problem;
  friend class Plan;
  struct State;
  explicit Mask(std::shared_ptr<const State> state);
  std::shared_ptr<const State> state_;
};

}  // namespace clearhead
