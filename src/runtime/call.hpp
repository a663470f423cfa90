// One attention from arguments to launch: what the C++ interface and the PyTorch binding share.
#pragma once

#include "core/arguments.hpp"
#include "core/tangent_tensors.hpp"
#include "planner/planner.hpp"

namespace clearhead::detail::runtime {

class Call;

/// What the caller lends for one pass.
class Resources {
 public:
  /// Of any alignment. It is asked for again if a backend fails and another takes over.
  virtual void* workspace(const Call& call, size_t bytes) = 0;

  /// Told of the plan that ran, which is not the first if that one failed.
  virtual void report(const Call& call) = 0;

  void* stream = nullptr;
  ParallelFor parallel_for;

 protected:
  ~Resources() = default;
};

/// This build on a real device.
Host host_on(Device device, int cpu_threads);

class Call {
 public:
  /// Validates, plans and prepares the backend. `arguments` and `policy` must outlive the call.
  Call(const Arguments& arguments, const Policy& policy, Usage usage, Host host);

  const Params& params() const { return params_; }
  BackendId backend() const { return choice_.backend; }
  bool replaces_a_backend() const { return choice_.missed.has_value(); }
  const Concerns& concerns() const { return concerns_; }

  /// Throws if the lengths on the CPU are invalid, and adds the likely mistakes in them to the explanation. Planning
  /// reads no memory, and a pass does this by itself.
  void read_cpu_lengths();

  /// Loading cuDNN takes time, and only sharpens the reason why it was passed over.
  Explanation explain(bool loads_cudnn = true) const;
  std::string describe() const { return describe_situation(situation()); }

  /// Equal for calls that differ only in their lengths, batch and addresses, and get the same plan and kernels.
  size_t digest() const;

  /// Enough for the backend that would take over after a failure, too.
  size_t workspace_bytes(const ForwardTensors& tensors) const;
  size_t workspace_bytes(const BackwardTensors& tensors) const;

  /// The larger of its passes' workspaces, with every result asked for and laid out as core/results.hpp says.
  size_t typical_workspace_bytes() const;

  void run(const ForwardTensors& tensors, Resources& resources) const;
  void run(const BackwardTensors& tensors, Resources& resources) const;
  void run(TangentTensors tensors, Resources& resources) const;

 private:
  Situation situation() const { return {params_, usage_, host_, *policy_, settings_}; }
  const Backend& family_for(const ForwardTensors& tensors) const;
  const Backend& family_for(const BackwardTensors& tensors) const;
  std::optional<FamilyId> backward_family() const;
  bool draws_own_mask() const { return choice_.backend == BackendId::cudnn && params_.dropout.rate > 0; }
  bool knows_workspace() const;
  Device device_to_prepare_on() const;

  void plan();
  void prepare() const;
  bool passes_first_use();
  void note_mistakes(std::vector<std::string> mistakes);
  void load_cudnn();
  void give_up_on_backend(const std::string& cause);
  Call without_backend(const std::string& cause) const;

  template <class Tensors>
  size_t own_workspace_bytes(const Tensors& tensors) const;
  template <class Tensors>
  size_t most_workspace_bytes(const Tensors& tensors) const;
  /// Returns the likely mistakes in the lengths.
  template <class Tensors>
  std::vector<std::string> launch(const Tensors& tensors, Resources& resources) const;
  template <class Tensors>
  void run_or_fall_back(const Tensors& tensors, Resources& resources) const;

  const Arguments* arguments_;
  const Policy* policy_;
  Usage usage_;
  Host host_;
  Params params_;
  Settings settings_;
  size_t upload_bytes_;
  Choice choice_{};
  Concerns concerns_;
  std::vector<std::string> mistakes_in_lengths_;  // also among the concerns
};

}  // namespace clearhead::detail::runtime
