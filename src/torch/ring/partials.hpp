// Collects the ring's partial results, so that one kernel joins many and reads each once.
#pragma once

#include <vector>

#include "backends/reference/merge.hpp"
#include "torch/tensors.hpp"

namespace clearhead::detail::binding::ring {

using reference::Span;

/// Where a rank's tokens lie in its tensors.
struct TokenOrder {
  Layout layout;
  OptionalTensor places;  // as Halves has them
};

/// What a forward in training returns.
struct Attended {
  TorchTensor out;
  TorchTensor lse;
  TorchTensor statistics;
};

/// Parts wait until they are too many or too large, and are then replaced by their joint result.
class Room {
 public:
  explicit Room(int64_t most_bytes) : most_bytes_(most_bytes) {}

  /// Says whether the parts must be joined now that there are `count`, and then counts their bytes anew.
  bool overflows(size_t count, int64_t new_bytes);

 private:
  int64_t most_bytes_;
  int64_t bytes_ = 0;
};

/// The attention of the same queries over several sets of keys.
class Outputs {
 public:
  Outputs(TokenOrder order, int64_t columns, int64_t most_waiting_bytes)
      : order_(std::move(order)), columns_(columns), room_(most_waiting_bytes) {}

  // `q` holds both halves. The second takes a part that lies in one allocation, and trusts its sizes.
  void add(const TorchTensor& q, Span span, const Attended& part);
  void add(const TorchTensor& q, const reference::Merge::Part& part, TorchTensor memory);

  /// What one forward of `q`, which holds `span`, would have returned over all the parts' keys.
  Attended merged(const TorchTensor& q, Span span) const;

 private:
  void keep(const TorchTensor& q, Span span, const Attended& part);
  void join_if_full(const TorchTensor& q, int64_t new_bytes);

  TokenOrder order_;
  int64_t columns_;
  Room room_;
  std::vector<reference::Merge::Part> parts_;
  std::vector<TorchTensor> memory_;
};

/// They are summed in float32 or float64, and rounded once.
class Gradients {
 public:
  Gradients(TokenOrder order, int64_t most_waiting_bytes) : order_(std::move(order)), room_(most_waiting_bytes) {}

  void add(Span span, TorchTensor part);

  /// The total is that of the parts' columns from `first_column` on.
  void sum_into(const TensorView& total, int64_t first_column) const;

 private:
  TokenOrder order_;
  Room room_;
  std::vector<std::pair<Span, TorchTensor>> parts_;
  OptionalTensor running_;
};

/// The parts have the total's shape, and all columns are contiguous. With one part it is a copy.
void write_sum(std::span<const TorchTensor> parts, const TensorView& total, Layout layout);

/// For a contiguous tensor of 32-bit elements.
void write_zeros(const TensorView& tensor);

}  // namespace clearhead::detail::binding::ring
