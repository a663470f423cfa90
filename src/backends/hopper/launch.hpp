// Starts kernels.
#pragma once

#include <cuda_runtime_api.h>

#include "backends/backend.hpp"
#include "backends/gpu/check.hpp"

namespace clearhead::detail::hopper {

struct Kernel {
  const void* function;
  int threads;
  int shared_bytes = 0;
};

/// With `early`, the kernel may start before the one ahead of it ends, and waits for it on the device.
enum class Start : std::uint8_t { in_order, early };

/// For a kernel with one argument.
template <class Arguments>
void start(const Kernel& kernel, int64_t blocks, const Arguments& arguments, const Launch& launch, Start when,
           const char* action) {
  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attribute.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(static_cast<unsigned>(kernel.threads));
  config.dynamicSmemBytes = static_cast<size_t>(kernel.shared_bytes);
  config.stream = static_cast<cudaStream_t>(launch.stream);
  config.attrs = &attribute;
  config.numAttrs = when == Start::early ? 1 : 0;
  void* pointer = const_cast<Arguments*>(&arguments);
  gpu::check(cudaLaunchKernelExC(&config, kernel.function, &pointer), action);
}

}  // namespace clearhead::detail::hopper
