// The backends and their kernel families by name, whether or not this build has them.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <string_view>

namespace clearhead::detail {

/// One value for each member of an enumeration.
template <class Id, size_t kCount, class T>
struct ById {
  std::array<T, kCount> values{};

  constexpr T& operator[](Id id) { return values[static_cast<size_t>(id)]; }
  constexpr const T& operator[](Id id) const { return values[static_cast<size_t>(id)]; }
};

enum class BackendId : std::uint8_t { hopper, ampere, cudnn, cpu, reference };

inline constexpr std::array kBackendIds{BackendId::hopper, BackendId::ampere, BackendId::cudnn, BackendId::cpu,
                                        BackendId::reference};

template <class T>
using PerBackend = ById<BackendId, kBackendIds.size(), T>;

constexpr std::string_view name_of(BackendId id) {
  return PerBackend<std::string_view>{{"hopper", "ampere", "cudnn", "cpu", "reference"}}[id];
}

constexpr PerBackend<bool> of(std::initializer_list<BackendId> ids) {
  PerBackend<bool> set;
  for (const BackendId id : ids) set[id] = true;
  return set;
}

/// In the order in which a backend tries them: the special ones first, and then each backend's own.
enum class FamilyId : std::uint8_t {
  short_sequences,
  split_keys,
  gathered,
  wide,
  hopper_cache,
  ampere_cache,
  hopper,
  ampere,
  cudnn,
  cpu,
  reference
};

inline constexpr size_t kFamilyCount = static_cast<size_t>(FamilyId::reference) + 1;

template <class T>
using PerFamily = ById<FamilyId, kFamilyCount, T>;

/// The family that bears the backend's name, and takes the problems that suit no special one.
constexpr FamilyId own_family(BackendId id) {
  using enum FamilyId;
  return PerBackend<FamilyId>{{hopper, ampere, cudnn, cpu, reference}}[id];
}

}  // namespace clearhead::detail
