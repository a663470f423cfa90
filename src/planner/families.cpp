#include "planner/families.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <utility>

#include "backends/ampere/shapes.hpp"
#include "backends/cudnn/plan_key.hpp"
#include "backends/cudnn/support.hpp"
#include "backends/hopper/shapes.hpp"
#include "backends/hopper/wide/shapes.hpp"
#include "backends/mma/decoding/shapes.hpp"
#include "backends/mma/shapes.hpp"
#include "core/limits.hpp"
#include "core/text.hpp"

namespace clearhead::detail {
namespace {

int head_size(const Params& params) {
  return greater(params.key_dim, params.value_dim);
}

std::string shared_class(const Params& params) {
  return concatenate("d", gpu::shared_head_class(params));
}

std::string hopper_class(const Params& params) {
  const hopper::HeadClass heads = hopper::head_class_of(params);
  return concatenate("d", heads.key_dim, heads.value_dim == heads.key_dim ? "" : concatenate("-v", heads.value_dim));
}

std::string wide_class(const Params& params) {
  const int keys = round_up(params.key_dim, hopper::kPanelColumns);
  const int values = round_up(params.value_dim, hopper::kPanelColumns);
  return concatenate("d", keys, values == keys ? "" : concatenate("-v", values));
}

std::string ampere_class(const Params& params) {
  return concatenate("d", ampere::kernel_for(params).dim);
}

/// The keys outnumber the queries where the call's diagonal may not start in the corner.
TrialSize trial_like(const Params& params, int queries, int keys) {
  return {cudnn::needs_bottom_right(params) ? queries : keys, keys};
}

TrialSize short_trial(const Params& params, const Machine& /*machine*/) {
  return trial_like(params, 5, 13);
}

TrialSize split_trial(const Params& /*params*/, const Machine& /*machine*/) {
  return {3, 600};
}

/// With pages, the shorter of the two sequences decodes, and the longer is a prompt.
TrialSize cache_trial(const Params& params, const Machine& /*machine*/) {
  return {params.paged() ? gpu::decoding::kFewQueries + 4 : 3, params.deterministic ? gpu::kSegmentKeys + 600 : 600};
}

/// More than one tile on each side, and no whole number of them. The widest heads have tiles of at most 32 rows.
TrialSize tiled_trial(const Params& params, const Machine& /*machine*/) {
  return head_size(params) > 256 ? trial_like(params, 40, 56) : trial_like(params, 136, 152);
}

TrialSize wide_trial(const Params& params, const Machine& /*machine*/) {
  return trial_like(params, 66, 72);
}

TrialSize ampere_trial(const Params& params, const Machine& machine) {
  constexpr int kLongSequence = 768;
  TrialSize size = tiled_trial(params, machine);
  if (params.training && ampere::backward_kernel_for(params, machine.shared_memory_bytes).roomy) {
    size.spare_rows = kLongSequence;
  }
  return size;
}

TrialSize cudnn_trial(const Params& params, const Machine& machine) {
  return cudnn::needs_ragged_plan(params) ? tiled_trial(params, machine) : trial_like(params, 128, 256);
}

/// The gradients multiply the rounding of float32 by the scale, even where one key has all the weight and they should
/// be zero. The cpu kernels give that zero exactly, and only have to keep their scores finite.
constexpr double kLargestGpuScale = 1024;
constexpr double kLargestCpuScale = 1 << 24;
constexpr double kAnyScale = std::numeric_limits<double>::infinity();

// Each list is written out, so that no family gains a feature because another did.
// clang-format off
constexpr PerFamily<Family> kFamilies{{{
    // Neither of the first two is deterministic, since whether it runs depends on the batch.
    {.id = FamilyId::short_sequences, .name = "short_sequences", .backends = of({BackendId::hopper}),
     .has_backward = true, .largest_head_size = gpu::kLargestHeadClass, .largest_scale = kLargestGpuScale,
     .takes = named({"float16", "bfloat16", "dense", "lengths", "grouped", "causal", "window", "chunk", "mask", "bias",
                     "alibi", "softcap", "sinks", "dropout", "max_logit", "training"}),
     .suits = gpu::suits_short_sequences, .head_class = shared_class, .trial_size = short_trial},

    {.id = FamilyId::split_keys, .name = "split_keys", .backends = of({BackendId::hopper, BackendId::ampere}),
     .has_backward = false, .largest_head_size = gpu::kLargestHeadClass, .largest_scale = kLargestGpuScale,
     .takes = named({"float16", "bfloat16", "dense", "lengths", "placements", "grouped", "causal", "window", "chunk",
                     "mask", "bias", "alibi", "softcap", "sinks", "max_logit", "training"}),
     .suits = gpu::suits_split_keys, .head_class = shared_class, .trial_size = split_trial},

    {.id = FamilyId::gathered, .name = "gathered", .backends = of({BackendId::hopper}),
     .has_backward = true, .largest_head_size = hopper::wide::kMaxKeySize,
     .largest_value_size = hopper::wide::kMaxValueSize, .largest_scale = kLargestGpuScale,
     .takes = named({"float16", "bfloat16", "dense", "packed", "lengths", "placements", "grouped", "causal", "window",
                     "chunk", "bias", "alibi", "softcap", "sinks", "dropout", "deterministic", "max_logit", "training",
                     "mask_blocks", "mask_block_keys"}),
     .suits = hopper::wide::suits_gathered, .head_class = wide_class, .trial_size = wide_trial},

    {.id = FamilyId::wide, .name = "wide", .backends = of({BackendId::hopper}),
     .has_backward = true, .largest_head_size = hopper::wide::kMaxKeySize,
     .largest_value_size = hopper::wide::kMaxValueSize, .largest_scale = kLargestGpuScale,
     .takes = named({"float16", "bfloat16", "dense", "packed", "lengths", "placements", "grouped", "causal", "window",
                     "chunk", "mask", "bias", "alibi", "softcap", "sinks", "dropout", "deterministic", "max_logit",
                     "training", "page_table"}) | kEveryMask,
     .suits = hopper::wide::suits_wide, .head_class = wide_class, .trial_size = wide_trial},

    {.id = FamilyId::hopper_cache, .name = "hopper_cache", .backends = of({BackendId::hopper}),
     .has_backward = false, .largest_head_size = gpu::kLargestHeadClass, .largest_scale = kLargestGpuScale,
     .takes = named({"float16", "bfloat16", "dense", "packed", "lengths", "grouped", "causal", "window", "chunk",
                     "alibi", "softcap", "sinks", "deterministic", "max_logit", "page_table"}),
     .suits = gpu::decoding::suits, .head_class = shared_class, .trial_size = cache_trial},

    {.id = FamilyId::ampere_cache, .name = "ampere_cache", .backends = of({BackendId::ampere}),
     .has_backward = false, .largest_head_size = gpu::kLargestHeadClass, .largest_scale = kLargestGpuScale,
     .takes = named({"float16", "bfloat16", "dense", "packed", "lengths", "grouped", "causal", "window", "chunk",
                     "alibi", "softcap", "sinks", "deterministic", "max_logit", "page_table"}),
     .suits = gpu::decoding::suits, .head_class = shared_class, .trial_size = cache_trial},

    {.id = FamilyId::hopper, .name = "hopper", .backends = of({BackendId::hopper}),
     .has_backward = true, .largest_head_size = hopper::kMaxHeadSize, .largest_scale = kLargestGpuScale,
     .takes = named({"float16", "bfloat16", "dense", "packed", "lengths", "placements", "grouped", "causal", "window",
                     "chunk", "mask", "bias", "alibi", "softcap", "sinks", "dropout", "deterministic", "max_logit",
                     "training"}) | kEveryMask,
     .head_class = hopper_class, .trial_size = tiled_trial},

    {.id = FamilyId::ampere, .name = "ampere", .backends = of({BackendId::ampere}),
     .has_backward = true, .largest_head_size = ampere::kLargestDim, .largest_scale = kLargestGpuScale,
     .takes = named({"float16", "bfloat16", "float32", "dense", "packed", "lengths", "placements", "grouped", "causal",
                     "window", "chunk", "mask", "bias", "alibi", "softcap", "sinks", "dropout", "deterministic",
                     "max_logit", "training", "page_table"}) | kEveryMask,
     .head_class = ampere_class, .trial_size = ampere_trial},

    // Its head sizes depend on the GPU and on its version, and are in backends/cudnn/support.cpp.
    {.id = FamilyId::cudnn, .name = "cudnn", .backends = of({BackendId::cudnn}),
     .has_backward = true, .largest_head_size = kMaxHeadSize, .largest_scale = kLargestGpuScale,
     .takes = named({"float16", "bfloat16", "dense", "packed", "lengths", "grouped", "causal", "window", "sinks",
                     "dropout", "training"}),
     .trial_size = cudnn_trial},

    {.id = FamilyId::cpu, .name = "cpu", .backends = of({BackendId::cpu}),
     .has_backward = true, .largest_head_size = kMaxHeadSize, .largest_scale = kLargestCpuScale,
     .takes = named({"float16", "bfloat16", "float32", "dense", "packed", "lengths", "placements", "grouped", "causal",
                     "window", "chunk", "mask", "bias", "alibi", "softcap", "sinks", "dropout", "deterministic",
                     "max_logit", "training", "page_table"}) | kEveryMask,
     .trial_size = tiled_trial},

    {.id = FamilyId::reference, .name = "reference", .backends = of({BackendId::reference}),
     .has_backward = true, .largest_head_size = kMaxHeadSize, .largest_scale = kAnyScale,
     .takes = named({"float16", "bfloat16", "float32", "float64", "dense", "packed", "lengths", "placements", "grouped",
                     "causal", "window", "chunk", "mask", "bias", "alibi", "softcap", "sinks", "dropout",
                     "deterministic", "max_logit", "training", "page_table"}) | kEveryMask,
     .trial_size = nullptr},
}}};
// clang-format on

static_assert(std::ranges::all_of(kFamilies.values, [](const Family& row) { return &kFamilies[row.id] == &row; }),
              "each FamilyId needs its row, in the same order");

Settings unlisted(const Family& family, Settings settings) {
  return settings & ~(family.takes | kCircumstances);
}

bool within_limits(const Family& family, const Params& params) {
  return head_size(params) <= family.largest_head_size && params.value_dim <= family.largest_value_size &&
         std::abs(params.scale) <= family.largest_scale;
}

bool suits(const Family& family, const Params& params, const Machine& machine) {
  return family.suits == nullptr || family.suits(params, machine);
}

/// A refused Mask is named once, by its broadest feature.
Settings without_details(Settings refused, std::span<const Setting> known) {
  bool named_already = false;
  for (size_t bit = 0; bit < known.size(); ++bit) {
    if ((refused >> bit & 1) == 0 || !known[bit].name.starts_with("mask_")) continue;
    if (std::exchange(named_already, true)) refused ^= Settings{1} << bit;
  }
  return refused;
}

/// "a, b and c"
std::string list_for_refusal(Settings settings, std::span<const Setting> known, std::string_view conjunction) {
  std::string list;
  for (size_t bit = 0; bit < known.size(); ++bit) {
    if ((settings >> bit & 1) == 0) continue;
    if (!list.empty()) list += settings >> bit == 1 ? conjunction : ", ";
    list += known[bit].in_refusals;
  }
  return list;
}

}  // namespace

const PerFamily<Family>& families() {
  return kFamilies;
}

std::optional<KernelChoice> choose_kernels(BackendId backend, const Params& params, Settings settings,
                                           const Host& host) {
  std::optional<FamilyId> forward;
  for (const Family& family : kFamilies.values) {
    if (!family.backends[backend] || unlisted(family, settings) != 0 || !within_limits(family, params) ||
        !suits(family, params, host.machine)) {
      continue;
    }
    if (family.id != own_family(backend) && !host.failures[family.id].empty()) continue;
    if (family.id == FamilyId::cudnn && !cudnn::gives_own_forward(params)) forward = FamilyId::ampere;
    if (!forward) forward = family.id;
    if (!params.training) return KernelChoice{*forward, std::nullopt};
    if (family.has_backward) return KernelChoice{*forward, family.id};
  }
  return std::nullopt;
}

const Family& closest_family(BackendId backend, const Params& params, Settings settings, const Machine& machine) {
  const auto obstacles = [&](const Family& family) {
    const int too_wide_by = greater(head_size(params) - family.largest_head_size, 0);
    return std::pair(std::popcount(unlisted(family, settings)) + (within_limits(family, params) ? 0 : 1), too_wide_by);
  };
  const Family* closest = &kFamilies[own_family(backend)];
  for (const Family& family : kFamilies.values) {
    if (family.backends[backend] && (family.has_backward || !params.training) &&
        obstacles(family) < obstacles(*closest) && suits(family, params, machine)) {
      closest = &family;
    }
  }
  return *closest;
}

std::optional<std::string> refusal_by(const Family& family, const Params& params, Settings settings,
                                      std::span<const Setting> known) {
  const Settings refused = unlisted(family, settings);
  if ((refused & kDtypes) != 0) {
    return concatenate("takes ", list_for_refusal(family.takes & kDtypes, known, " and "), ", not ",
                       name_of(params.dtype));
  }
  if (head_size(params) > family.largest_head_size) {
    return concatenate("takes head sizes up to ", family.largest_head_size, ", not ", head_size(params));
  }
  if (params.value_dim > family.largest_value_size) {
    return concatenate("takes values of head sizes up to ", family.largest_value_size, ", not ", params.value_dim);
  }
  if (std::abs(params.scale) > family.largest_scale) {
    return concatenate("takes scales up to ", family.largest_scale, " in size, not ", params.scale);
  }
  if (refused != 0) return "takes no " + list_for_refusal(without_details(refused, known), known, " or ");
  return std::nullopt;
}

std::string kernel_name(FamilyId id, const Params& params) {
  const Family& family = kFamilies[id];
  if (family.head_class == nullptr) return std::string(family.name);
  return concatenate(family.name, "/", family.head_class(params));
}

}  // namespace clearhead::detail
