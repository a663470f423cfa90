// The instruction sets that this processor runs.
#pragma once

#include <memory>
#include <string_view>

#include "backends/backend.hpp"
#include "backends/cpu/kernels.hpp"
#include "backends/cpu/tangents.hpp"
#include "backends/tangent_kernels.hpp"

namespace clearhead::detail::cpu {

struct InstructionSet {
  std::string_view name;
  const Kernels* float_kernels;  // for float32 and float16
  const Kernels* bfloat16_kernels;
  const TangentSweeps* tangents;
  bool available;
};

/// All that are built in, the fastest first. The last is always available.
const std::vector<InstructionSet>& instruction_sets();

/// The cpu backend on one available instruction set. cpu_backend() takes the fastest.
std::unique_ptr<Backend> make_backend(const InstructionSet& instruction_set);
std::unique_ptr<TangentKernels> make_tangents(const InstructionSet& instruction_set);

}  // namespace clearhead::detail::cpu
