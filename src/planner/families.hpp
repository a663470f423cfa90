// The kernel families: what each takes, and which of a backend's runs each pass.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "planner/host.hpp"
#include "planner/settings.hpp"

namespace clearhead::detail {

/// The longest sequence of the small problem on which a family is checked before its first use.
struct TrialSize {
  int queries;
  int keys;
  int spare_rows = 0;  // padding for each sequence, where only long ones get the kernel that is to be checked

  // NOLINTNEXTLINE(modernize-use-nullptr): it misreads the generated comparison with 0
  auto operator<=>(const TrialSize&) const = default;
};

struct Family {
  FamilyId id;
  std::string_view name;
  PerBackend<bool> backends;
  bool has_backward;
  int largest_head_size;
  int largest_value_size = largest_head_size;
  double largest_scale;
  Settings takes;  // any other feature is refused
  /// Whether it is the faster one for these sizes. Null for a backend's own family.
  bool (*suits)(const Params& params, const Machine& machine) = nullptr;
  /// The head sizes that its kernel for this problem was compiled for. Null if there are no such classes.
  std::string (*head_class)(const Params& params) = nullptr;
  /// Sizes that reach the same kernel as this problem's. Null only for the reference, which is the judge.
  TrialSize (*trial_size)(const Params& params, const Machine& machine);
};

const PerFamily<Family>& families();

struct KernelChoice {
  FamilyId forward;
  std::optional<FamilyId> backward;  // absent exactly in inference

  bool operator==(const KernelChoice&) const = default;
};

/// For each pass, the backend's first family that takes the problem and suits it. A special family that has
/// failed is passed over.
std::optional<KernelChoice> choose_kernels(BackendId backend, const Params& params, Settings settings,
                                           const Host& host);

/// The family of this backend that comes closest to taking a problem that none takes.
const Family& closest_family(BackendId backend, const Params& params, Settings settings, const Machine& machine);

/// The dtype, the head size or the features that the family does not take, if there are any.
std::optional<std::string> refusal_by(const Family& family, const Params& params, Settings settings,
                                      std::span<const Setting> known = kKnownSettings);

/// Such as "hopper/d128".
std::string kernel_name(FamilyId id, const Params& params);

}  // namespace clearhead::detail
