#include "planner/tangent_families.hpp"

#include "backends/hopper/tangents/shapes.hpp"
#include "core/text.hpp"

namespace clearhead::detail {
namespace {

struct TangentFamily {
  const TangentKernels& (*kernels)();
  PerBackend<bool> backends;  // whose calls it serves
  Settings takes;             // any other feature is refused
  bool (*fits)(const Params& params) = nullptr;
  bool differentiates_tangents = false;
  std::optional<FamilyId> stands_in_for{};  // it rounds scores as this family does, so its statistics serve that one
};

constexpr Settings kByPosition =
    named({"float16", "bfloat16", "dense", "packed", "lengths", "grouped", "causal", "window", "chunk", "sinks",
           "dropout", "deterministic", "max_logit", "training"});
constexpr Settings kEveryScore = kByPosition | named({"float32", "mask", "bias", "alibi", "softcap"}) | kEveryMask;

constexpr std::array kTangentFamilies{
#ifdef CLEARHEAD_WITH_HOPPER
    TangentFamily{.kernels = hopper_tangents,
                  .backends = of({BackendId::hopper}),
                  .takes = kByPosition,
                  .fits = hopper::fits_tangent_kernels,
                  .stands_in_for = FamilyId::hopper},
#endif
#ifdef CLEARHEAD_WITH_MMA
    TangentFamily{mma_tangents, of({BackendId::hopper, BackendId::ampere, BackendId::cudnn}),
                  kEveryScore & ~kEveryMask},
#endif
#ifdef CLEARHEAD_WITH_CPU
    TangentFamily{cpu_tangents, of({BackendId::cpu}), kEveryScore},
#endif
    TangentFamily{
        .kernels = reference_tangents,
        .backends = of({BackendId::hopper, BackendId::ampere, BackendId::cudnn, BackendId::cpu, BackendId::reference}),
        .takes = kEveryScore | named({"float64"}),
        .differentiates_tangents = true}};

}  // namespace

TangentChoice choose_tangent_kernels(const Situation& situation, const Choice& choice, TangentOf of) {
  const Params& params = situation.params;
  if (choice.backend == BackendId::cudnn && params.dropout.rate > 0) {
    refuse("dropout is ", params.dropout.rate, " on the cudnn backend, whose mask the kernels for tangents and second ",
           "derivatives cannot repeat. Keep shared_dropout_mask=True, and leave backend='cudnn' out.");
  }
  Settings unlisted = 0;
  for (const TangentFamily& family : kTangentFamilies) {
    unlisted = situation.settings & ~(family.takes | kCircumstances);
    if (!family.backends[choice.backend] || unlisted != 0 || (family.fits != nullptr && !family.fits(params)) ||
        (of == TangentOf::tangent && !family.differentiates_tangents)) {
      continue;
    }
    // A deterministic output must not depend on whether its tangent is wanted.
    return {&family.kernels(),
            of == TangentOf::forward && family.stands_in_for == choice.kernels.forward && !params.deterministic};
  }
  refuse("a call with ", list_settings(unlisted, " and "),
         " has no tangents and no second derivatives. Leave that out.");
}

}  // namespace clearhead::detail
