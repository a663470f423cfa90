#include "backends/gpu/aligned.hpp"

#include <cstdint>
#include <optional>
#include <utility>

#include "backends/gpu/row_copy.hpp"

namespace clearhead::detail::gpu {
namespace {

int vector_size(DType dtype) {
  return kVectorBytes / size_of(dtype);
}

RowCopy describe(const Params& params, const Rows& rows, const Side& side, int dim) {
  if (params.paged() && &side == &params.keys) {
    return {rows, nullptr, params.pages.count, params.pages.size, side.heads, dim};
  }
  return {rows, nullptr, params.packed ? 1 : params.batch, side.rows, side.heads, dim};
}

/// The tensor as the kernels can use it in place, if they can. A dimension of one element may have any stride.
std::optional<Rows> in_place(const RowCopy& tensor, DType dtype) {
  const int vector = vector_size(dtype);
  const auto accept = [vector](int64_t& stride, int extent) {
    if (stride >= 0 && stride % vector == 0) return true;
    stride = 0;
    return extent <= 1;
  };
  Rows rows = tensor.caller;
  const bool aligned = tensor.dim % vector == 0 && rows.column_stride == 1 &&
                       reinterpret_cast<std::uintptr_t>(rows.data) % kVectorBytes == 0 &&
                       accept(rows.batch_stride, tensor.batch) && accept(rows.row_stride, tensor.rows) &&
                       accept(rows.head_stride, tensor.heads);
  return aligned ? std::optional(rows) : std::nullopt;
}

/// One call as the inner backend sees it, with the copies that must come before and after it.
class Staging {
 public:
  Staging(const Params& caller, void* workspace) : caller_(caller), params_(caller), cursor_(workspace) {
    params_.key_dim = round_up(caller.key_dim, vector_size(caller.dtype));
    params_.value_dim = round_up(caller.value_dim, vector_size(caller.dtype));
    stage(params_.q, caller.queries, caller.key_dim, inputs_);
    stage(params_.k, caller.keys, caller.key_dim, inputs_);
    stage(params_.v, caller.keys, caller.value_dim, inputs_);
  }

  ForwardTensors stage(ForwardTensors tensors) {
    stage(tensors.out, caller_.queries, caller_.value_dim, outputs_);
    return tensors;
  }

  BackwardTensors stage(BackwardTensors tensors) {
    stage(tensors.out, caller_.queries, caller_.value_dim, inputs_);
    stage(tensors.grad_out, caller_.queries, caller_.value_dim, inputs_);
    stage(tensors.grad_q, caller_.queries, caller_.key_dim, outputs_);
    stage(tensors.grad_k, caller_.keys, caller_.key_dim, outputs_);
    stage(tensors.grad_v, caller_.keys, caller_.value_dim, outputs_);
    return tensors;
  }

  /// `more` takes the copies of the direction, for which one launch has no room.
  TangentTensors stage(TangentTensors tensors, RowCopies& more) {
    const auto stage_given = [&](Rows& rows, const Side& side, int dim, RowCopies& copies) {
      if (rows.data != nullptr) stage(rows, side, dim, copies);
    };
    stage_given(tensors.along.q, caller_.queries, caller_.key_dim, more);
    stage_given(tensors.along.k, caller_.keys, caller_.key_dim, more);
    stage_given(tensors.along.v, caller_.keys, caller_.value_dim, more);
    stage_given(tensors.grad_out, caller_.queries, caller_.value_dim, inputs_);
    stage_given(tensors.grad_out_tangent, caller_.queries, caller_.value_dim, inputs_);
    stage_given(tensors.forward.out, caller_.queries, caller_.value_dim, outputs_);
    stage_given(tensors.out_tangent, caller_.queries, caller_.value_dim, outputs_);
    stage_given(tensors.gradients.q, caller_.queries, caller_.key_dim, outputs_);
    stage_given(tensors.gradients.k, caller_.keys, caller_.key_dim, outputs_);
    stage_given(tensors.gradients.v, caller_.keys, caller_.value_dim, outputs_);
    return tensors;
  }

  const Params& params() const { return params_; }
  size_t bytes() const { return cursor_.used(); }

  /// Calls pass(launch) with the rest of the workspace, between the copies.
  template <class Pass>
  void run(const Launch& launch, Pass pass) const {
    if (bytes() == 0) return pass(launch);
    Launch rest = launch;
    rest.workspace = static_cast<std::byte*>(launch.workspace) + bytes();
    copy_to_staging(inputs_, params_.dtype, launch);
    pass(rest);
    copy_from_staging(outputs_, params_.dtype, launch);
  }

 private:
  void stage(Rows& rows, const Side& side, int dim, RowCopies& copies) {
    RowCopy copy = describe(caller_, rows, side, dim);
    if (const auto usable = in_place(copy, caller_.dtype)) {
      rows = *usable;
      return;
    }
    const int64_t head_stride = round_up(dim, vector_size(caller_.dtype));
    const int64_t row_stride = head_stride * copy.heads;
    const int64_t batch_stride = row_stride * copy.rows;
    copy.staged = cursor_.take<std::byte>(batch_stride * copy.batch * size_of(caller_.dtype));
    rows = {copy.staged, caller_.packed && copy.batch == 1 ? 0 : batch_stride, head_stride, row_stride, 1};
    copies.items[copies.count++] = copy;
  }

  const Params& caller_;
  Params params_;
  WorkspaceCursor cursor_;
  RowCopies inputs_;
  RowCopies outputs_;
};

void note_copies(const Params& params, std::vector<std::string>& notes) {
  const int vector = vector_size(params.dtype);
  const auto note_padding = [&](const char* names, int dim) {
    if (dim % vector == 0) return;
    notes.push_back(std::string(names) + " are copied to pad their head size from " + std::to_string(dim) + " to " +
                    std::to_string(round_up(dim, vector)) + "; a multiple of " + std::to_string(vector) +
                    " needs no copy");
  };
  const auto note_alignment = [&](const std::string& name, const Rows& rows, const Side& side, int dim) {
    if (dim % vector != 0 || in_place(describe(params, rows, side, dim), params.dtype)) return;
    notes.push_back(name + " is copied because " +
                    (rows.column_stride != 1 ? "its last stride is " + std::to_string(rows.column_stride)
                                             : std::string("its rows are not aligned to 16 bytes")) +
                    "; pass a contiguous tensor that starts on a 16-byte boundary");
  };
  note_padding("q and k", params.key_dim);
  note_padding("v and the output", params.value_dim);
  note_alignment("q", params.q, params.queries, params.key_dim);
  note_alignment("k", params.k, params.keys, params.key_dim);
  note_alignment("v", params.v, params.keys, params.value_dim);
}

class AlignedBackend final : public Backend {
 public:
  explicit AlignedBackend(std::unique_ptr<Backend> inner) : inner_(std::move(inner)) {}

  std::vector<std::string> notes(const Params& params, const Machine& machine) const override {
    std::vector<std::string> notes = inner_->notes(Staging(params, nullptr).params(), machine);
    note_copies(params, notes);
    return notes;
  }

  std::vector<std::string> slow_paths(const Params& params, const Machine& machine) const override {
    return inner_->slow_paths(Staging(params, nullptr).params(), machine);
  }

  void prepare(const Params& params, const Machine& machine) const override {
    inner_->prepare(Staging(params, nullptr).params(), machine);
  }

  size_t forward_workspace(const Params& params, const ForwardTensors& tensors, const Machine& machine) const override {
    Staging staging(params, nullptr);
    const ForwardTensors staged = staging.stage(tensors);
    return staging.bytes() + inner_->forward_workspace(staging.params(), staged, machine);
  }

  size_t backward_workspace(const Params& params, const BackwardTensors& tensors,
                            const Machine& machine) const override {
    Staging staging(params, nullptr);
    const BackwardTensors staged = staging.stage(tensors);
    return staging.bytes() + inner_->backward_workspace(staging.params(), staged, machine);
  }

  void forward(const Params& params, const ForwardTensors& tensors, const Launch& launch) const override {
    Staging staging(params, launch.workspace);
    const ForwardTensors staged = staging.stage(tensors);
    staging.run(launch, [&](const Launch& rest) { inner_->forward(staging.params(), staged, rest); });
  }

  void backward(const Params& params, const BackwardTensors& tensors, const Launch& launch) const override {
    Staging staging(params, launch.workspace);
    const BackwardTensors staged = staging.stage(tensors);
    staging.run(launch, [&](const Launch& rest) { inner_->backward(staging.params(), staged, rest); });
  }

 private:
  std::unique_ptr<Backend> inner_;
};

class AlignedTangents final : public TangentKernels {
 public:
  explicit AlignedTangents(std::unique_ptr<TangentKernels> inner) : inner_(std::move(inner)) {}

  size_t workspace(const Params& params, const TangentTensors& tensors, const Machine& machine) const override {
    Staging staging(params, nullptr);
    RowCopies direction;
    const TangentTensors staged = staging.stage(tensors, direction);
    return staging.bytes() + inner_->workspace(staging.params(), staged, machine);
  }

  void run(const Params& params, const TangentTensors& tensors, const Launch& launch) const override {
    Staging staging(params, launch.workspace);
    RowCopies direction;
    const TangentTensors staged = staging.stage(tensors, direction);
    copy_to_staging(direction, params.dtype, launch);
    staging.run(launch, [&](const Launch& rest) { inner_->run(staging.params(), staged, rest); });
  }

 private:
  std::unique_ptr<TangentKernels> inner_;
};

}  // namespace

std::unique_ptr<Backend> with_aligned_rows(std::unique_ptr<Backend> inner) {
  return std::make_unique<AlignedBackend>(std::move(inner));
}

std::unique_ptr<TangentKernels> with_aligned_rows(std::unique_ptr<TangentKernels> inner) {
  return std::make_unique<AlignedTangents>(std::move(inner));
}

}  // namespace clearhead::detail::gpu
