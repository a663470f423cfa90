#include "backends/cpu/instruction_sets.hpp"

namespace clearhead::detail::cpu {
namespace {

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets;
#ifdef __x86_64__
  // The compiler's run-time library also checks that the operating system saves the registers.
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
  const bool bfloat16 = avx512 && __builtin_cpu_supports("avx512bf16");
  sets.push_back({"avx512_bf16", &kAvx512Kernels, &kAvx512Bfloat16Kernels, bfloat16});
  sets.push_back({"avx512", &kAvx512Kernels, &kAvx512Kernels, avx512});
  sets.push_back({"avx2", &kAvx2Kernels, &kAvx2Kernels, avx2});
#endif
  sets.push_back({"portable", &kPortableKernels, &kPortableKernels, true});
  return sets;
}

}  // namespace

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> sets = detect();
  return sets;
}

}  // namespace clearhead::detail::cpu
