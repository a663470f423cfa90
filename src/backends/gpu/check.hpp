// Turns CUDA's error codes into exceptions.
#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

namespace clearhead::detail::gpu {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or an unrelated later call would report it again
  throw std::runtime_error(std::string("clearhead: ") + action + " failed with " + cudaGetErrorName(status) + ": " +
                           cudaGetErrorString(status));
}

}  // namespace clearhead::detail::gpu
