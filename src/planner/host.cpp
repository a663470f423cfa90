#include "planner/host.hpp"

#include <algorithm>

#include "backends/cudnn/library.hpp"
#include "core/text.hpp"

namespace clearhead::detail {
namespace {

constexpr int kTestedGpu = 90;
constexpr int kTestedCudnn = 919;  // every 9.19.x

struct KnownGpu {
  int compute_capability;
  int multiprocessors;  // of a typical card
  int shared_kibibytes;
};

constexpr auto kKnownGpus = std::to_array<KnownGpu>({{75, 40, 64},
                                                     {80, 108, 163},
                                                     {86, 84, 99},
                                                     {87, 16, 163},
                                                     {89, 128, 99},
                                                     {90, 132, 227},
                                                     {100, 148, 227},
                                                     {103, 148, 227},
                                                     {110, 20, 227},
                                                     {120, 170, 99},
                                                     {121, 48, 99}});

Machine machine_named(std::string_view name) {
  std::string names;
  for (const KnownGpu& gpu : kKnownGpus) {
    const std::string known = concatenate("sm_", gpu.compute_capability);
    if (name == known) return {true, gpu.compute_capability, gpu.multiprocessors, gpu.shared_kibibytes * 1024};
    names += (names.empty() ? "" : ", ") + known;
  }
  refuse("gpu is '", name, "'. Use one of ", names, ".");
}

Host families_on(const Machine& machine) {
  Host host;
  host.machine = machine;
#ifdef CLEARHEAD_WITH_MMA
  host.families[FamilyId::short_sequences] = &short_sequence_kernels();
  host.families[FamilyId::split_keys] = &split_key_kernels();
#endif
#ifdef CLEARHEAD_WITH_HOPPER
  host.families[FamilyId::gathered] = &gathering_kernels();
  host.merging[FamilyId::gathered] = &merging_gathering_kernels();
  host.families[FamilyId::wide] = &wide_kernels();
  host.families[FamilyId::hopper_cache] = &hopper_cache_kernels();
  host.families[FamilyId::hopper] = &hopper_backend();
#endif
#ifdef CLEARHEAD_WITH_AMPERE
  host.families[FamilyId::ampere_cache] = &ampere_cache_kernels();
  host.families[FamilyId::ampere] = &ampere_backend();
#endif
  host.families[FamilyId::cudnn] = &cudnn_backend();
  host.load_cudnn = cudnn::installed_version;
#ifdef CLEARHEAD_WITH_CPU
  host.families[FamilyId::cpu] = &cpu_backend();
#endif
  host.families[FamilyId::reference] = &reference_backend();
  return host;
}

}  // namespace

bool was_tested(const Host& host, FamilyId family) {
  return !host.untested && (family != FamilyId::cudnn || host.machine.cudnn_version / 100 == kTestedCudnn);
}

std::string missing_code(int compute_capability, std::span<const int> machine_code, int ptx) {
  const auto runs = [&](int code) { return code / 10 == compute_capability / 10 && code <= compute_capability; };
  // PTX for a GPU before sm_90 lacks the instruction by which a kernel that starts early waits for the one before.
  const bool ptx_serves = ptx <= compute_capability && (ptx >= 90 || compute_capability < 90);
  if (ptx_serves || std::ranges::any_of(machine_code, runs)) return "";
  std::string list;
  for (const int code : machine_code) list += concatenate(code, ",");
  return concatenate("this build holds no code for sm_", compute_capability, "; reinstall Clearhead with ",
                     "CLEARHEAD_CUDA_ARCHITECTURES=", list, compute_capability);
}

Host host_of(const Machine& machine) {
  Host host = families_on(machine);
  host.untested = machine.gpu && machine.compute_capability != kTestedGpu;
#ifdef CLEARHEAD_CUDA_PTX
  // The reference has PTX for every GPU, and hopper is built only with its own machine code.
  constexpr std::array kMachineCode{CLEARHEAD_CUDA_ARCHITECTURES};
  if (machine.gpu) {
    host.failure_of(BackendId::ampere) = missing_code(machine.compute_capability, kMachineCode, CLEARHEAD_CUDA_PTX);
    host.failure_of(BackendId::cudnn) = host.failure_of(BackendId::ampere);
  }
#endif
  return host;
}

Host imagined_host(std::string_view gpu, int cudnn_version) {
  Host host = families_on(machine_named(gpu));
  host.imagined = true;
  host.load_cudnn = nullptr;
#ifndef CLEARHEAD_WITH_CUDA
  host.families[FamilyId::reference] = nullptr;
#endif
  host.machine.cudnn_version = cudnn_version;
  if (cudnn_version == 0) host.failure_of(BackendId::cudnn) = "cuDNN is not installed";
  return host;
}

}  // namespace clearhead::detail
