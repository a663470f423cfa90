// A backend's family for generation: the decoding kernels, behind its own tiled kernel for the prompts.
#pragma once

#include <memory>

#include "backends/backend.hpp"
#include "backends/mma/decoding/shapes.hpp"

namespace clearhead::detail::gpu {

/// The tiled kernel computes the sequences that list_long_sequences lists.
struct PromptKernel {
  decoding::Rounding (*rounding)(const Params& params);
  size_t (*workspace)(const Params& params, const Machine& machine);
  void (*run)(const Params& params, const ForwardTensors& tensors, const Launch& launch);
};

std::unique_ptr<Backend> cache_family(PromptKernel prompts);

}  // namespace clearhead::detail::gpu
