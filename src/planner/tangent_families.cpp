#include "planner/tangent_families.hpp"

#include "backends/hopper/tangents/shapes.hpp"
#include "core/text.hpp"

namespace clearhead::detail {
namespace {

struct TangentFamily {
  const TangentKernels& (*kernels)();
  PerBackend<bool> backends;  // whose calls it serves
  Settings takes;             // any other feature is refused
  bool (*fits)(const Params& params, const TangentTensors& tensors) = nullptr;
  bool differentiates_tangents = false;
  /// Whether it rounds scores as the planned forward does, so that its statistics serve the backward.
  bool (*stands_in)(const Params& params, FamilyId forward) = nullptr;
};

constexpr Settings kInHalves =
    named({"float16", "bfloat16", "dense", "packed", "lengths", "grouped", "causal", "window", "chunk", "mask", "bias",
           "alibi", "softcap", "sinks", "dropout", "deterministic", "max_logit", "training"}) |
    kEveryMask;
constexpr Settings kInFloats = kInHalves | named({"float32"});

constexpr std::array kTangentFamilies{
#ifdef CLEARHEAD_WITH_HOPPER
    TangentFamily{.kernels = hopper_tangents,
                  .backends = of({BackendId::hopper}),
                  .takes = kInHalves,
                  .fits = hopper::fits_tangent_kernels,
                  .stands_in =
                      [](const Params& params, FamilyId forward) {
                        return forward == FamilyId::hopper && !hopper::needs_general_tangents(params);
                      }},
#endif
#ifdef CLEARHEAD_WITH_MMA
    TangentFamily{mma_tangents, of({BackendId::hopper, BackendId::ampere, BackendId::cudnn}), kInFloats},
#endif
#ifdef CLEARHEAD_WITH_CPU
    TangentFamily{cpu_tangents, of({BackendId::cpu}), kInFloats},
#endif
    TangentFamily{
        .kernels = reference_tangents,
        .backends = of({BackendId::hopper, BackendId::ampere, BackendId::cudnn, BackendId::cpu, BackendId::reference}),
        .takes = kInFloats | named({"float64"}),
        .differentiates_tangents = true}};

}  // namespace

TangentChoice choose_tangent_kernels(const Situation& situation, const Choice& choice, const TangentTensors& tensors) {
  const Params& params = situation.params;
  if (choice.backend == BackendId::cudnn && params.dropout.rate > 0) {
    refuse("dropout is ", params.dropout.rate, " on the cudnn backend, whose mask the kernels for tangents and second ",
           "derivatives cannot repeat. Keep shared_dropout_mask=True, and leave backend='cudnn' out.");
  }
  Settings unlisted = 0;
  for (const TangentFamily& family : kTangentFamilies) {
    unlisted = situation.settings & ~(family.takes | kCircumstances);
    if (!family.backends[choice.backend] || unlisted != 0 ||
        (family.fits != nullptr && !family.fits(params, tensors)) ||
        (tensors.of == TangentOf::tangent && !family.differentiates_tangents)) {
      continue;
    }
    // A deterministic output must not depend on whether its tangent is wanted.
    return {&family.kernels(), tensors.of == TangentOf::forward && !params.deterministic &&
                                   family.stands_in != nullptr && family.stands_in(params, choice.kernels.forward)};
  }
  refuse("a call with ", list_settings(unlisted, " and "),
         " has no tangents and no second derivatives. Leave that out.");
}

}  // namespace clearhead::detail
