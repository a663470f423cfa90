// The host side of hopper's tangent kernels.
#include "backends/gpu/aligned.hpp"
#include "backends/gpu/launch.hpp"
#include "backends/gpu/side_results.hpp"
#include "backends/hopper/tangents/arguments.hpp"

namespace clearhead::detail {
namespace hopper {
namespace {

DualMaps maps_of(const TangentArguments& arguments, bool of_keys, bool valued, int box_rows) {
  const Params& params = arguments.params;
  const gpu::DualRows& rows = valued ? arguments.sides[of_keys].valued : arguments.sides[of_keys].keyed;
  const auto map = [&](const Rows& tensor) {
    return make_rows_map("an input or its tangent", params, of_keys ? params.keys : params.queries, tensor,
                         valued ? params.value_dim : params.key_dim, box_rows, arguments.rows);
  };
  const RowsMap value = map(rows.value);
  const bool has_tangent = rows.tangent.data != nullptr;
  return {value, has_tangent ? map(rows.tangent) : value, has_tangent};
}

void run_kernel(TangentKernel kernel, TangentArguments& arguments, const Launch& launch) {
  const bool over_keys = kernel == TangentKernel::keys;
  const int64_t blocks = arguments.list_tiles(over_keys, kOwnRows, launch.machine);
  if (blocks == 0) return;
  const bool general = needs_general_tangents(arguments.params);
  const int head_class = tangent_head_class(arguments.params);
  for (const bool of_keys : {false, true}) {
    const int box_rows = of_keys == over_keys ? kOwnRows : streamed_rows(kernel, head_class, general);
    arguments.maps[of_keys][0] = maps_of(arguments, of_keys, false, box_rows);
    if (of_keys || kernel != TangentKernel::forward) {
      arguments.maps[of_keys][1] = maps_of(arguments, of_keys, true, box_rows);
    }
  }
  const TangentCode code =
      (general ? tangent_code<true> : tangent_code<false>)(kernel, arguments.params.dtype, head_class);
  gpu::launch_kernel(code.address, {blocks, code.threads, code.shared_bytes}, arguments, launch,
                     "running the hopper backend's kernels for tangents");
}

class HopperTangents final : public TangentKernels {
 public:
  size_t workspace(const Params& params, const TangentTensors& tensors, const Machine& /*machine*/) const override {
    WorkspaceCursor workspace;
    const gpu::TangentArguments arguments(params, tensors, kOwnRows, workspace);
    return workspace.used();
  }

  void run(const Params& params, const TangentTensors& tensors, const Launch& launch) const override {
    WorkspaceCursor workspace(launch.workspace);
    TangentArguments arguments(params, tensors, kOwnRows, workspace);
    gpu::prepare_tangents(arguments, launch);
    if (tensors.of == TangentOf::forward) {
      run_kernel(TangentKernel::forward, arguments, launch);
      gpu::write_max_logit(params, tensors.forward, launch);
      return;
    }
    run_kernel(TangentKernel::moments, arguments, launch);
    if (arguments.sides[0].has_results()) run_kernel(TangentKernel::queries, arguments, launch);
    if (arguments.sides[1].has_results()) run_kernel(TangentKernel::keys, arguments, launch);
    gpu::write_row_sums(arguments, launch);
  }
};

}  // namespace
}  // namespace hopper

const TangentKernels& hopper_tangents() {
  static const auto kernels = gpu::with_aligned_rows(std::make_unique<hopper::HopperTangents>());
  return *kernels;
}

}  // namespace clearhead::detail
