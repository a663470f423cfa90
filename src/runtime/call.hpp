// One attention from arguments to launch: what the C++ interface and the PyTorch binding share.
#pragma once

#include "core/arguments.hpp"
#include "planner/planner.hpp"

namespace clearhead::detail::runtime {

/// What the caller lends for one pass.
struct Resources {
  void* workspace = nullptr;  // of any alignment
  size_t workspace_bytes = 0;
  void* stream = nullptr;
  ParallelFor parallel_for;
};

class Call {
 public:
  /// Validates and plans. `arguments` must outlive the call.
  Call(const Arguments& arguments, Policy policy, int cpu_threads);

  const Params& params() const { return params_; }
  const Machine& machine() const { return machine_; }
  bool fell_to_last_resort() const { return candidate_->last_resort && !policy_.forced_backend; }

  Explanation explain() const;

  size_t workspace_bytes(const ForwardTensors& tensors) const;
  size_t workspace_bytes(const BackwardTensors& tensors) const;

  /// The larger of both passes' workspaces, with every result asked for and laid out as core/results.hpp says.
  size_t typical_workspace_bytes() const;

  void run(const ForwardTensors& tensors, const Resources& resources) const;
  void run(const BackwardTensors& tensors, const Resources& resources) const;

 private:
  struct Ready {
    Params params;
    Launch launch;
  };

  size_t with_own_part(size_t backend_bytes) const;
  Ready prepare(const Resources& resources) const;

  const Arguments* arguments_;
  Policy policy_;
  Params params_;
  Machine machine_;
  const Candidate* candidate_;
  size_t upload_bytes_;
};

}  // namespace clearhead::detail::runtime
