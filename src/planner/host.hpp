// Where a call is planned to run: a machine, real or only named, and the backends that it has.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "backends/backend.hpp"
#include "planner/backend_id.hpp"

namespace clearhead::detail {

struct Host {
  Machine machine;
  PerFamily<const Backend*> families;  // null where this build has none
  PerFamily<const Backend*> merging;   // if set, it runs the backward where values_are_keys
  PerFamily<std::string> failures;     // the cause, for each that cannot run here or has failed
  /// Loads cuDNN and gives its version, or throws RecoverableFailure. Null if there is nothing to load.
  int (*load_cudnn)() = nullptr;
  bool imagined = false;  // it is taken to have every backend, and nothing can run on it
  bool untested = false;  // a GPU on which Clearhead's tests have never run

  /// A backend has failed when its own family has.
  std::string& failure_of(BackendId id) { return failures[own_family(id)]; }
  const std::string& failure_of(BackendId id) const { return failures[own_family(id)]; }
};

/// Whether Clearhead's tests have run these kernels on such a machine, and with its version of cuDNN.
bool was_tested(const Host& host, FamilyId family);

/// Why a GPU cannot run kernels that were compiled to machine code for these architectures and to PTX for one, with
/// the fix. Empty if it can.
std::string missing_code(int compute_capability, std::span<const int> machine_code, int ptx);

/// This build on that machine.
Host host_of(const Machine& machine);

/// A full build on a GPU such as "sm_103", with that version of cuDNN, or without it for 0.
Host imagined_host(std::string_view gpu, int cudnn_version);

}  // namespace clearhead::detail
