// Exact scaled-dot-product attention, forward and backward: describe a Problem, make a Plan, run it.
//
// Arguments mean what they do in Python's clearhead.attention. A bad one throws std::invalid_argument before anything
// is launched; a failure of CUDA throws std::runtime_error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "clearhead/mask.hpp"
#include "clearhead/tensor.hpp"
#include "clearhead/types.hpp"

namespace clearhead {

/// The inputs and options of one attention. Nothing is checked until it is planned.
class CLEARHEAD_API Problem {
 public:
  Problem(Layout layout, Tensor q, Tensor k, Tensor v);
  Problem(const Problem& other);
  Problem& operator=(const Problem& other);
  ~Problem();

  Problem& set_causal(bool causal);
  /// Inclusive bounds; -1 is unbounded.
  Problem& set_window(std::int64_t left, std::int64_t right);
  Problem& set_chunk(std::int64_t chunk);
  Problem& set_align(Align align);

  Problem& set_cu_seqlens_q(Tensor starts);
  Problem& set_cu_seqlens_kv(Tensor starts);
  Problem& set_lengths_q(Tensor lengths);
  Problem& set_lengths_kv(Tensor lengths);
  /// Makes k and v a cache of [pages, page size, heads, head size]. It needs set_lengths_kv, and has no backward.
  Problem& set_page_table(Tensor table);

  Problem& set_scale(double scale);
  Problem& set_softcap(double softcap);
  /// Booleans or a Mask. Either replaces the other.
  Problem& set_mask(Tensor mask);
  Problem& set_mask(const Mask& mask);
  Problem& set_bias(Tensor bias);
  Problem& set_alibi_slopes(Tensor slopes);
  Problem& set_sinks(Tensor sinks);

  /// The seed is one int64, read at each run. A backward must find the value that its forward did.
  Problem& set_dropout(double rate, Tensor seed);
  Problem& set_head_offset(std::int64_t offset);
  Problem& set_sequence_offset(std::int64_t offset);

  Problem& set_deterministic(bool deterministic);
  /// False says that no backward follows, which saves memory and admits faster forwards. A backward then throws.
  Problem& set_training(bool training);
  /// Forces a backend. Planning throws with its reason if it cannot take the problem.
  Problem& set_backend(std::string name);
  /// These override the environment's policy, and each other, in the order of the calls. Lists take commas.
  Problem& prefer_backends(std::string names);
  /// Such as "cudnn", or "cudnn:packed+dropout" for those settings alone.
  Problem& disable_backends(std::string entries);
  /// Planning throws where it would take a slow path.
  Problem& set_strict(bool strict);
  /// False lets cuDNN take dropout, with a mask of its own.
  Problem& set_shared_dropout_mask(bool shared);
  /// About the longest sequence's length, or 0 for unknown. It affects only speed.
  Problem& set_max_seqlen_hint(std::int64_t length);
  /// By default, one for each hardware thread.
  Problem& set_cpu_threads(int threads);

 private:
  friend class Plan;
  struct State;
  std::unique_ptr<State> state_;
};

/// Where a forward puts its results. The backward reads them.
class CLEARHEAD_API Outputs {
 public:
  /// `statistics` is Plan::statistics_bytes() of opaque memory on q's device, aligned to 16 bytes. Only the backward
  /// of the same problem, in the same release, can read it.
  Outputs(Tensor out, Tensor lse, void* statistics);
  Outputs(const Outputs& other);
  Outputs& operator=(const Outputs& other);
  ~Outputs();

  /// Also writes each head's largest visible score.
  Outputs& set_max_logit(Tensor max_logit);

 private:
  friend class Plan;
  struct State;
  std::unique_ptr<State> state_;
};

/// The gradients that a backward reads (of out and the LSE) and overwrites (all others).
class CLEARHEAD_API Gradients {
 public:
  Gradients(Tensor grad_out, Tensor grad_q, Tensor grad_k, Tensor grad_v);
  Gradients(const Gradients& other);
  Gradients& operator=(const Gradients& other);
  ~Gradients();

  Gradients& set_grad_lse(Tensor grad_lse);
  Gradients& set_grad_bias(Tensor grad_bias);
  Gradients& set_grad_sinks(Tensor grad_sinks);

 private:
  friend class Plan;
  struct State;
  std::unique_ptr<State> state_;
};

/// Scratch memory on q's device, of any alignment and content. Runs that may overlap in time need one each.
struct Workspace {
  void* data = nullptr;
  std::size_t bytes = 0;
};

/// A checked problem with its backend. It never changes, and may be shared by threads. It takes microseconds to make,
/// unless cuDNN has to build its plans.
class CLEARHEAD_API Plan {
 public:
  explicit Plan(const Problem& problem);

  std::string backend() const;
  /// The kernel family that runs each pass, under "forward" and "backward". Without training, the latter has none.
  std::map<std::string, std::optional<std::string>> kernels() const;
  /// The reason for every other backend.
  std::map<std::string, std::string> rejected() const;
  /// Copies, padding, slow paths and likely mistakes, each with its fix.
  std::vector<std::string> notes() const;

  /// Dtype, shape, device and the best strides of a result. Set `data` and pass it to Outputs.
  Tensor describe_out() const;
  Tensor describe_lse() const;
  std::size_t statistics_bytes() const;

  std::size_t forward_workspace_bytes(const Outputs& outputs) const;
  std::size_t backward_workspace_bytes(const Outputs& outputs, const Gradients& gradients) const;

  /// On a GPU, which must be the current device, these queue work on `stream` (a cudaStream_t) and never wait.
  void forward(const Outputs& outputs, Workspace workspace, void* stream = nullptr) const;
  void backward(const Outputs& outputs, const Gradients& gradients, Workspace workspace, void* stream = nullptr) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace clearhead
