#include "torch/pass.hpp"

#include "core/dropout.hpp"
#include "core/text.hpp"
#include "torch/hooks.hpp"

namespace clearhead::detail::binding {

Pass::Pass(std::string_view name, const Arguments& arguments, const Policy& policy, Usage usage)
    : name_(name),
      device_(arguments.q.device),
      current_(device_),
      call_(arguments, policy, usage, runtime::host_on(device_, device_.is_gpu() ? 1 : torch_threads())) {
  // vmap asks _may_draw_own_mask first, but a traced program can outlive the environment that gave the answer.
  if (arguments.sequence_offset == kListedSequences && arguments.dropout > 0 && call_.backend() == BackendId::cudnn) {
    refuse("dropout is ", arguments.dropout, " on the cudnn backend, which cannot give each instance of a vmap its ",
           "mask. Keep shared_dropout_mask=True, or trace the program again.");
  }
  if (device_.is_gpu()) {
    stream = current_stream(device_);
  } else {
    parallel_for = parallel_for_on_torch_threads;
  }
}

void* Pass::workspace(const runtime::Call& call, size_t bytes) {
  const std::array<int64_t, 1> floats{static_cast<int64_t>(ceil_div(bytes, sizeof(float)))};
  const ResultSpec spec(DType::float32, floats);
  workspace_.reset();
  workspace_ = try_allocate(spec, device_);
  if (!workspace_) {
    throw out_of_memory(concatenate("the workspace of the ", name_of(call.backend()), " backend's ", name_), spec,
                        device_, " clearhead.explain gives the size beforehand, and names any copies in it.");
  }
  return workspace_->mutable_data_ptr();
}

void Pass::report(const runtime::Call& call) {
  report_once(call);
}

}  // namespace clearhead::detail::binding
