// Chooses a backend: a pure function of the problem, the machine and the policy.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "backends/backend.hpp"

namespace clearhead::detail {

struct Policy {
  std::optional<std::string> forced_backend;
};

enum class RunsOn : std::uint8_t { gpu, cpu, either };

struct Candidate {
  std::string_view name;
  RunsOn runs_on;
  const Backend* backend;    // null when this build lacks it
  std::string_view absence;  // the reason to give then
  bool last_resort = false;  // slow enough to warn about
};

/// Every backend, the most preferred first.
std::span<const Candidate> backend_table();

/// The first eligible candidate, or the forced one. Throws std::invalid_argument with the reasons if there is none.
const Candidate& choose_backend(const Params& params, const Machine& machine, const Policy& policy,
                                std::span<const Candidate> table = backend_table());

struct Explanation {
  std::string backend;
  std::vector<std::pair<std::string, std::string>> rejected;  // name and reason, in the table's order
  std::vector<std::string> notes;
};

/// The same choice with its reasons, which a call has no time to spell out.
Explanation explain_choice(const Params& params, const Machine& machine, const Policy& policy,
                           std::span<const Candidate> table = backend_table());

/// Why no fused backend takes the problem, and what the last resort costs.
std::string last_resort_warning(const Params& params, const Machine& machine,
                                std::span<const Candidate> table = backend_table());

}  // namespace clearhead::detail
