// What every kernel family provides. Only prepare and the passes touch a device, and only the passes read through a
// pointer. No kernel includes this.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "backends/launch.hpp"

namespace clearhead::detail {

/// A backend could not do its work, but the device is sound and another backend may try. The message is the cause.
class RecoverableFailure : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// One kernel family of a backend. It sees only problems that the planner found it to take.
/// Any size in Params may be 0, except the numbers of heads and the head sizes. An optional tensor is present when
/// its pointer is not null; while planning, pointers may be placeholders that carry only their alignment.
class Backend {
 public:
  virtual ~Backend() = default;

  /// Copies, padding and exceptions to the library's promises, each with its fix.
  virtual std::vector<std::string> notes(const Params& /*params*/, const Machine& /*machine*/) const { return {}; }

  /// What is slow enough to warn about, each with its cost and its fix. Every call asks.
  virtual std::vector<std::string> slow_paths(const Params& /*params*/, const Machine& /*machine*/) const { return {}; }

  /// Comes before every pass, with q's GPU current. Builds what the forward needs, and the backward too if
  /// params.training, or throws RecoverableFailure. The same problem must always get the same answer.
  virtual void prepare(const Params& /*params*/, const Machine& /*machine*/) const {}

  virtual size_t forward_workspace(const Params& params, const ForwardTensors& tensors,
                                   const Machine& machine) const = 0;
  virtual size_t backward_workspace(const Params& params, const BackwardTensors& tensors,
                                    const Machine& machine) const = 0;

  virtual void forward(const Params& params, const ForwardTensors& tensors, const Launch& launch) const = 0;
  virtual void backward(const Params& params, const BackwardTensors& tensors, const Launch& launch) const = 0;
};

/// A family whose row in the planner says that it has no backward.
class ForwardOnly : public Backend {
 public:
  size_t backward_workspace(const Params& /*params*/, const BackwardTensors& /*tensors*/,
                            const Machine& /*machine*/) const final {
    return 0;
  }

  void backward(const Params& /*params*/, const BackwardTensors& /*tensors*/, const Launch& /*launch*/) const final {
    throw std::logic_error("clearhead: a backward was planned for kernels that have none");
  }
};

// Each is linked when CLEARHEAD_WITH_<its folder> is defined. The first two are in mma.
const Backend& short_sequence_kernels();
const Backend& split_key_kernels();
const Backend& hopper_cache_kernels();
const Backend& hopper_backend();
const Backend& wide_kernels();  // these three with hopper
const Backend& gathering_kernels();
const Backend& merging_gathering_kernels();
const Backend& ampere_cache_kernels();
const Backend& ampere_backend();
const Backend& cudnn_backend();
const Backend& cpu_backend();
const Backend& reference_backend();

}  // namespace clearhead::detail
