#include "backends/cpu/instruction_sets.hpp"

#if defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace clearhead::detail::cpu {
namespace {

/// Linux lets a process use the tile registers only once it has asked.
[[maybe_unused]] bool obtain_amx() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr unsigned kTilesAndBfloat16 = (1U << 24U) | (1U << 22U);
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;               // XFEATURE_XTILEDATA
  unsigned unused = 0;
  unsigned features = 0;
  return __get_cpuid_count(7, 0, &unused, &unused, &unused, &features) != 0 &&
         (features & kTilesAndBfloat16) == kTilesAndBfloat16 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets;
#ifdef __x86_64__
  // The compiler's run-time library also checks that the operating system saves the registers.
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
  const bool bfloat16 = avx512 && __builtin_cpu_supports("avx512bf16");
  sets = {{"amx", &kAvx512Kernels, &kAmxKernels, &kAvx512Tangents, bfloat16 && obtain_amx()},
          {"avx512_bf16", &kAvx512Kernels, &kAvx512Bfloat16Kernels, &kAvx512Tangents, bfloat16},
          {"avx512", &kAvx512Kernels, &kAvx512Kernels, &kAvx512Tangents, avx512},
          {"avx2", &kAvx2Kernels, &kAvx2Kernels, &kAvx2Tangents, avx2}};
  // On a Xeon, the kernels took 1.6 times as long with bfloat16 dot products as with floats.
  if (__builtin_cpu_is("intel")) std::swap(sets[1], sets[2]);
#endif
  sets.push_back({"portable", &kPortableKernels, &kPortableKernels, &kPortableTangents, true});
  return sets;
}

}  // namespace

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> sets = detect();
  return sets;
}

}  // namespace clearhead::detail::cpu
