// The passes of a call that differentiate along a direction.
#include <memory>
#include <utility>

#include "planner/tangent_families.hpp"
#include "runtime/call.hpp"
#include "runtime/gpu.hpp"
#include "runtime/transfers.hpp"

namespace clearhead::detail::runtime {

void Call::run(TangentTensors tensors, Resources& resources) const {
  const TangentChoice chosen = choose_tangent_kernels(situation(), choice_, tensors);
  const bool forward_apart = tensors.of == TangentOf::forward && !chosen.writes_forward;
  if (forward_apart) run(std::exchange(tensors.forward, {}), resources);

  const Device device = arguments_->q.device;
  if (device.is_gpu()) make_gpu_current(device.index());
  std::vector<std::string> mistakes = inspect_lengths(*arguments_, params_, resources.stream);
  size_t room = upload_bytes_ + chosen.kernels->workspace(params_, tensors, host_.machine) + kWorkspaceAlignment;
  void* workspace = resources.workspace(*this, room);
  std::align(kWorkspaceAlignment, 0, workspace, room);
  Params params = params_;
  if (upload_bytes_ != 0) upload_cpu_values(*arguments_, params, workspace, resources.stream);
  chosen.kernels->run(
      params, tensors,
      {host_.machine, resources.stream, static_cast<std::byte*>(workspace) + upload_bytes_, resources.parallel_for});

  if (!chosen.writes_forward) return;
  Call noted = *this;
  noted.note_mistakes(std::move(mistakes));
  resources.report(noted);
}

}  // namespace clearhead::detail::runtime
