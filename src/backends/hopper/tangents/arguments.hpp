// What hopper's tangent kernels are given, and how the host finds them.
#pragma once

#include "backends/gpu/tangent_work.hpp"
#include "backends/hopper/tangents/shapes.hpp"
#include "backends/hopper/tensor_map.hpp"

namespace clearhead::detail::hopper {

struct DualMaps {
  RowsMap value;
  RowsMap tangent;  // the value's again if there is none
  bool has_tangent;
};

struct TangentArguments : gpu::TangentArguments {
  using gpu::TangentArguments::TangentArguments;

  DualMaps maps[2][2]{};  // as `sides`, and then keyed and valued
};

struct TangentCode {
  const void* address;
  int threads;
  int shared_bytes;
};

template <bool kGeneral>
TangentCode tangent_code(TangentKernel kernel, DType dtype, int head_class);

}  // namespace clearhead::detail::hopper
