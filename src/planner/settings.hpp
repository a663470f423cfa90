// The features of a call, by the names that kernel families, policies and the log use.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include "core/arguments.hpp"
#include "core/params.hpp"

namespace clearhead::detail {

/// What the planner knows of a call besides its problem. A backward is given its forward's.
struct Usage {
  bool compiled = false;
  bool max_logit = false;
};

struct Setting {
  std::string_view name;
  bool holds = false;
  std::string_view in_refusals = name;  // follows "takes no"
};

/// What the first release's arguments amount to. A later row of the argument table needs no line here.
constexpr auto derived_settings(const Params& params, Usage usage) {
  const Band& band = params.band;
  return std::to_array<Setting>({
      {"float16", params.dtype == DType::float16},
      {"bfloat16", params.dtype == DType::bfloat16},
      {"float32", params.dtype == DType::float32},
      {"float64", params.dtype == DType::float64},
      {"dense", !params.packed, "dense layout"},
      {"packed", params.packed, "packed layout"},
      {"lengths", params.queries.lengths.data != nullptr || params.keys.lengths.data != nullptr},
      {"placements", params.placements != nullptr, "pieces of sequences with positions of their own"},
      {"grouped", params.queries.heads != params.keys.heads, "grouped heads"},
      {"causal", band.right == 0, "causal call"},
      {"window", band.left != kUnbounded || (band.right != 0 && band.right != kUnbounded)},
      {"chunk", band.chunk != 0},
      {"mask", params.mask.data != nullptr},
      {"bias", params.bias.data != nullptr},
      {"alibi", params.alibi_slopes.data != nullptr, "alibi_slopes"},
      {"softcap", params.softcap != 0},
      {"sinks", params.sinks.data != nullptr},
      {"dropout", params.dropout.rate > 0},
      {"deterministic", params.deterministic, "deterministic call"},
      {"max_logit", usage.max_logit, "call for the largest logit"},
      {"training", params.training, "call that a backward may follow"},
      {"inference", !params.training},
      {"eager", !usage.compiled},
      {"compiled", usage.compiled},
  });
}

inline constexpr auto kDerivedSettings = derived_settings({}, {});

/// A later row's name, unless no user ever writes that.
constexpr std::string_view in_refusals(std::string_view row) {
  if (row == "mask_ranges") return "Mask of ranges";
  if (row == "mask_blocks") return "Mask of blocks";
  if (row == "mask_cuts") return "Mask from a function";
  if (row == "mask_block_queries") return "Mask with blocks of several queries";
  return row;
}

/// Those, and then a feature for each PROBLEM row from the argument table's place kFirst on.
template <size_t kFirst>
constexpr auto settings_with_rows_from() {
  constexpr size_t kCount = [] {
    size_t count = kDerivedSettings.size();
    for_each_row_from(kFirst, [&](std::string_view /*name*/, auto /*member*/) { ++count; });
    return count;
  }();
  std::array<Setting, kCount> settings{};
  auto next = std::ranges::copy(kDerivedSettings, settings.begin()).out;
  for_each_row_from(kFirst, [&](std::string_view name, auto /*member*/) {
    *next++ = {name, false, in_refusals(name)};
  });
  return settings;
}

inline constexpr auto kKnownSettings = settings_with_rows_from<kFirstReleaseArguments>();

/// One bit for each setting that holds, by its place in kKnownSettings.
using Settings = std::uint64_t;

static_assert(kKnownSettings.size() < 8 * sizeof(Settings));
static_assert(std::ranges::all_of(kKnownSettings,
                                  [](const Setting& one) {
                                    return std::ranges::count(kKnownSettings, one.name, &Setting::name) == 1;
                                  }),
              "a new argument has the name of a setting");

/// A name that is no setting's does not compile.
consteval Settings named(std::initializer_list<std::string_view> names) {
  Settings settings = 0;
  for (const std::string_view name : names) {
    size_t bit = 0;
    while (kKnownSettings.at(bit).name != name) ++bit;
    settings |= Settings{1} << bit;
  }
  return settings;
}

inline constexpr Settings kDtypes = named({"float16", "bfloat16", "float32", "float64"});

/// Every kind of Mask. Top-k lists need only "mask_blocks" and "mask_block_keys".
inline constexpr Settings kEveryMask =
    named({"mask_ranges", "mask_blocks", "mask_cuts", "mask_patterns", "mask_block_queries", "mask_block_keys"});

/// These ask nothing of a kernel, so no family lists them.
inline constexpr Settings kCircumstances = named({"inference", "eager", "compiled", "values_are_keys"});

/// The derived settings that hold.
Settings settings_of(const Params& params, Usage usage);

/// The features of the later rows that differ from their defaults.
template <size_t kFirst = kFirstReleaseArguments>
Settings later_settings_of(const Arguments& arguments) {
  Settings settings = 0;
  size_t bit = kDerivedSettings.size();
  for_each_row_from(kFirst, [&](std::string_view /*name*/, auto member) {
    settings |= Settings{differs_from_default(arguments, member)} << bit++;
  });
  return settings;
}

std::optional<Settings> setting_named(std::string_view name);

std::string list_settings(Settings settings, std::string_view separator);

}  // namespace clearhead::detail
