// Plans for machines that need not exist.
#include "planner/planner.hpp"

#include <gtest/gtest.h>

#include <map>

#include "planner/likely_mistakes.hpp"
#include "planning.hpp"
#include "refusal.hpp"

namespace clearhead::detail::planning {
namespace {

TEST(Planner, EachGpuGetsItsKernels) {
  const std::map<std::string, std::string> expected{{"sm_75", "reference"}, {"sm_80", "ampere"}, {"sm_89", "ampere"},
                                                    {"sm_90", "hopper"},    {"sm_100", "cudnn"}, {"sm_103", "cudnn"}};
  for (const auto& [name, backend] : expected) EXPECT_EQ(plan(problem(), on(name)).backend, backend) << name;
  EXPECT_TRUE(refuses([] { on("sm_91"); }, "sm_90, sm_100"));
}

TEST(Planner, EligibilityComesFirstAndPreferenceSecond) {
  EXPECT_EQ(plan(problem(2, 1024, 8, 512), on("sm_90"), "prefer=cudnn").backend, "hopper");
  EXPECT_EQ(plan(problem(2, 1024, 8, 520), on("sm_90"), "prefer=hopper").backend, "reference");
  Params params = problem();
  params.dtype = DType::float32;
  EXPECT_EQ(plan(params, on("sm_103")).backend, "ampere");
  params.dtype = DType::float64;
  EXPECT_EQ(plan(params, host_of({})).backend, "reference");
}

TEST(Planner, EveryOtherBackendGetsItsReason) {
  EXPECT_EQ(
      plan(problem(), on("sm_103")).rejected,
      (std::map<std::string, std::string>{{"hopper", "needs an sm_90 GPU, and this one is sm_103"},
                                          {"ampere", "could run, but cudnn has kernels written for this GPU"},
                                          {"cpu", "runs on the CPU, and q is on a GPU"},
                                          {"reference", "could run, but cudnn has kernels written for this GPU"}}));
}

TEST(Planner, AForcedBackendRunsOrGivesItsReason) {
  EXPECT_EQ(plan(problem(), on("sm_90"), "force=ampere").rejected["hopper"], "could run, but ampere was asked for");
  EXPECT_TRUE(refuses([] { plan(problem(2, 1024, 8, 600), on("sm_90"), "force=hopper"); }, "up to 576, not 600"));
  EXPECT_TRUE(refuses([] { plan(problem(), on("sm_90", 0), "force=cudnn"); }, "cuDNN is not installed"));
  EXPECT_TRUE(refuses([] { plan(problem(), on("sm_90"), "backend=cpu"); }, "Leave backend out"));
}

TEST(Planner, WithoutAnEligibleBackendAllReasonsAreGiven) {
  const auto impossible = [] { plan(problem(2, 1024, 8, 520), on("sm_90"), "disable=reference"); };
  EXPECT_TRUE(refuses(impossible,
                      "hopper: takes values of head sizes up to 512, not 520\n  ampere: takes head sizes up to 512"));
  EXPECT_TRUE(refuses(impossible, "reference: disabled"));
}

TEST(Planner, OnlyAnUnaskedLastResortIsASlowPath) {
  Params params = problem();
  params.dtype = DType::float64;
  const std::vector<std::string> slow = plan(params, host_of({})).concerns.slow_paths;
  ASSERT_EQ(slow.size(), 1);
  EXPECT_TRUE(mentions(slow[0], "not float64"));
  EXPECT_TRUE(mentions(slow[0], "multiply-adds"));
  EXPECT_TRUE(plan(params, host_of({}), "force=reference").concerns.slow_paths.empty());
  EXPECT_TRUE(plan(params, host_of({}), "prefer=reference").concerns.slow_paths.empty());
}

TEST(Planner, AMissingBackendIsASlowPathOnlyIfItWouldHaveRun) {
  const Outcome blackwell = plan(problem(), on("sm_100", 0));
  ASSERT_EQ(blackwell.concerns.slow_paths.size(), 1);
  EXPECT_TRUE(mentions(blackwell.notes, "ampere runs in place of cudnn: cuDNN is not installed"));
  EXPECT_EQ(plan(problem(), on("sm_90", 0)).notes, "");
  EXPECT_EQ(plan(with_dropout(problem()), on("sm_100", 0)).notes, "");
  EXPECT_EQ(plan(problem(), on("sm_100", 0), "disable=cudnn").notes, "");
}

TEST(Planner, AGpuForWhichTheBuildHoldsNoCodeGetsTheFix) {
  constexpr std::array kWheel{80, 90, 100, 120};
  for (const int gpu : {80, 89, 90, 103, 110, 121, 130}) EXPECT_EQ(missing_code(gpu, kWheel, 90), "") << gpu;
  EXPECT_EQ(missing_code(80, std::array{86}, 80), "");
  EXPECT_NE(missing_code(90, std::array{80}, 80), "");
  Host host = on("sm_86");
  host.failure_of(BackendId::ampere) = host.failure_of(BackendId::cudnn) = missing_code(86, std::array{90, 100}, 90);
  const Outcome outcome = plan(problem(), host);
  EXPECT_EQ(outcome.backend, "reference");
  EXPECT_TRUE(mentions(outcome.concerns.slow_paths.front(),
                       "no code for sm_86; reinstall Clearhead with "
                       "CLEARHEAD_CUDA_ARCHITECTURES=90,100,86"));
  host.machine.compute_capability = 70;
  EXPECT_TRUE(refuses([&] { plan(problem(), host); }, "reference: needs sm_75 or later"));
}

TEST(Policies, LaterLayersOverrideEarlierOnes) {
  const auto choice = [](std::string_view changes) { return plan(problem(), on("sm_90"), changes).backend; };
  EXPECT_EQ(choice("prefer= CPU , Ampere,reference"), "ampere");
  EXPECT_EQ(choice("prefer=ampere;prefer=reference"), "reference");
  EXPECT_EQ(choice("prefer=reference;prefer=cpu"), "reference");
  EXPECT_EQ(choice("force=ampere;prefer=hopper"), "ampere");
  EXPECT_EQ(choice("disable=hopper;prefer=hopper"), "ampere");
  EXPECT_EQ(choice("disable=hopper;force=hopper"), "hopper");
  EXPECT_EQ(choice("force=reference;disable=reference"), "hopper");
}

TEST(Policies, ABackendCanBeDisabledForJustSomeSettings) {
  constexpr std::string_view kChanges = "disable=hopper:thd+dropout,hopper:compiled";
  EXPECT_EQ(plan(packed(), on("sm_90"), kChanges).backend, "hopper");
  EXPECT_EQ(plan(with_dropout(problem()), on("sm_90"), kChanges).backend, "hopper");
  EXPECT_TRUE(mentions(plan(with_dropout(packed()), on("sm_90"), kChanges).rejected["hopper"], "for packed+dropout"));
  EXPECT_EQ(plan(problem(), on("sm_90"), kChanges, {.compiled = true}).backend, "ampere");
}

TEST(Policies, BadValuesAreNamed) {
  const auto applying = [](std::string_view changes) { return [=] { Policy().apply(changes); }; };
  EXPECT_TRUE(refuses(applying("prefer=cpu,flash"), "prefer has 'flash'. Use one of 'hopper'"));
  EXPECT_TRUE(refuses(applying("disable=cpu:pakced"), "setting 'pakced'. Join any of these with '+': float16"));
  EXPECT_TRUE(refuses(applying("disable=cpu:"), "Name settings"));
  EXPECT_TRUE(refuses(applying("disable=cpu;cudnn"), "commas"));
  EXPECT_TRUE(refuses(applying("strict=2"), "strict is '2'"));
  EXPECT_TRUE(refuses(applying("disable=cpu:bias,cpu:mask,cpu:alibi,cpu:sinks,cpu:chunk,cpu:window,cpu:causal,"
                               "cpu:packed,cpu:dropout"),
                      "at most 8"));
}

TEST(CudnnRules, DropoutNeedsForceOrAWaiverAndThePlanSaysSo) {
  const Params params = with_dropout(problem());
  EXPECT_TRUE(mentions(plan(params, on("sm_100"), "prefer=cudnn").rejected["cudnn"], "shared_dropout_mask=False"));
  for (const std::string_view changes : {"shared_dropout_mask=0", "force=cudnn"}) {
    const Outcome outcome = plan(params, on("sm_100"), changes);
    EXPECT_EQ(outcome.backend, "cudnn");
    EXPECT_TRUE(mentions(outcome.notes, "mask is cuDNN's own"));
    EXPECT_TRUE(outcome.concerns.slow_paths.empty());
  }
}

TEST(CudnnRules, PackedDropoutOnBlackwellIsAvoidedEvenWithTheWaiver) {
  for (const std::string_view name : {"sm_100", "sm_103"}) {
    Outcome outcome = plan(with_dropout(packed()), on(name), "shared_dropout_mask=0;prefer=cudnn");
    EXPECT_EQ(outcome.backend, "ampere");
    EXPECT_TRUE(mentions(outcome.rejected["cudnn"], "5 to 7 times slower (github.com"));
    EXPECT_EQ(outcome.notes, "");
    EXPECT_EQ(plan(with_dropout(packed()), on(name), "force=cudnn").concerns.slow_paths.size(), 1);
    EXPECT_EQ(plan(packed(), on(name)).backend, "cudnn");
  }
}

TEST(CudnnRules, FaultsDependOnVersionArchitectureAndSettings) {
  EXPECT_TRUE(mentions(plan(packed(), on("sm_90"), "prefer=cudnn").rejected["cudnn"], "cuDNN 9.19 can give NaN"));
  EXPECT_EQ(plan(problem(2, 704), on("sm_90"), "prefer=cudnn").backend, "hopper");
  EXPECT_EQ(plan(problem(2, 768), on("sm_90"), "prefer=cudnn").backend, "cudnn");
  EXPECT_EQ(plan(packed(), on("sm_90", 93100), "prefer=cudnn").backend, "cudnn");
  for (const std::string_view changes : {"force=cudnn", "disable=hopper,ampere"}) {
    const Outcome outcome = plan(packed(), on("sm_90"), changes);
    EXPECT_EQ(outcome.backend, "cudnn");
    EXPECT_EQ(outcome.concerns.others.size(), 1);
  }
  EXPECT_EQ(plan(with_dropout(packed()), on("sm_90"), "disable=hopper,ampere").backend, "reference");
  Params params = problem();
  params.key_dim = 256;
  EXPECT_TRUE(mentions(plan(params, on("sm_90", 93100), "prefer=cudnn").rejected["cudnn"], "unequal head sizes"));
  params.training = false;
  EXPECT_EQ(plan(params, on("sm_90"), "prefer=cudnn").backend, "cudnn");
}

TEST(CudnnRules, LongCausalKeysAvoidTheHangOnSm103) {
  Params params = problem(1, 65536);
  params.queries.rows = 4096;
  for (const int version : {91900, 92100, 92401}) {
    EXPECT_TRUE(mentions(plan(params, on("sm_103", version)).rejected["cudnn"], "may hang"));
  }
  EXPECT_TRUE(mentions(plan(params, on("sm_103", 92100), "force=cudnn").concerns.others.at(0), "issues/3285"));
  EXPECT_EQ(plan(params, on("sm_103", 92500)).backend, "cudnn");
  EXPECT_EQ(plan(params, on("sm_100", 92100)).backend, "cudnn");
  EXPECT_EQ(plan(problem(1, 8192), on("sm_103", 92100)).backend, "cudnn");
  params.band = {};
  EXPECT_EQ(plan(params, on("sm_103", 92100)).backend, "cudnn");
}

TEST(CudnnRules, AWindowTakesNeitherDropoutNorMoreQueriesThanKeys) {
  Params params = problem();
  params.band.left = 100;
  EXPECT_EQ(plan(params, on("sm_100")).backend, "cudnn");
  EXPECT_TRUE(mentions(plan(with_dropout(params), on("sm_100"), "shared_dropout_mask=0").rejected["cudnn"], "window"));
  params.keys.rows = 512;
  EXPECT_TRUE(mentions(plan(params, on("sm_100")).rejected["cudnn"], "more queries than keys"));
}

TEST(CudnnRules, HeadSize256OnBlackwellDependsOnTheVersion) {
  const auto why = [](const Params& params, int version, std::string_view gpu = "sm_100") {
    return plan(params, on(gpu, version), "shared_dropout_mask=0").rejected["cudnn"];
  };
  Params params = problem(2, 1024, 8, 256);
  EXPECT_TRUE(mentions(why(params, 92200), "only from cuDNN 9.23.0 on, not with 9.22.0"));
  EXPECT_EQ(why(params, 92300), "");
  EXPECT_TRUE(mentions(why(params, 92800, "sm_120"), "up to 128 on sm_120, not 256"));
  EXPECT_TRUE(mentions(why(with_dropout(params), 92800), "only without dropout"));
  EXPECT_TRUE(mentions(why(problem(2, 1000, 8, 256), 92400), "from cuDNN 9.25.0 on for packed, padded or odd"));
  EXPECT_EQ(why(problem(2, 1000, 8, 256), 92500, "sm_103"), "");
  EXPECT_TRUE(mentions(why(problem(2, 1024, 8, 160), 92800), "in training on sm_100, not 160"));
  params.band.left = 100;
  EXPECT_EQ(why(params, 92800), "");
  params.band.right = 100;
  EXPECT_TRUE(mentions(why(params, 92800), "only with a window that is causal"));
  params.training = false;
  EXPECT_EQ(why(params, 91900), "");
}

TEST(CudnnRules, DecodingAndTheLargestLogitStayWithOurKernels) {
  Params decoding = problem();
  decoding.queries.rows = 1;
  decoding.training = false;
  EXPECT_TRUE(mentions(plan(decoding, on("sm_100")).rejected["cudnn"], "decoding"));
  EXPECT_EQ(plan(problem(), on("sm_100"), "", {.max_logit = true}).backend, "ampere");
}

std::string mistakes(const Params& params) {
  std::string all;
  for (const std::string& note : likely_mistakes(params)) all += note;
  return all;
}

TEST(LikelyMistakes, SwappedDimensions) {
  EXPECT_TRUE(mentions(mistakes(problem(2048, 1)), "batch and sequence may be swapped"));
  EXPECT_TRUE(mentions(mistakes(problem(2, 16, 2048)), "heads and sequence may be swapped"));
}

TEST(LikelyMistakes, OrdinaryProblemsGetNoNote) {
  EXPECT_EQ(mistakes(problem()), "");
  Params decoding = problem(2048, 1);
  decoding.keys.rows = 4096;
  EXPECT_EQ(mistakes(decoding), "");
  Params image_windows = problem(4096, 16);
  image_windows.band = {};
  EXPECT_EQ(mistakes(image_windows), "");
}

TEST(LikelyMistakes, TheWrongCorner) {
  Params params = problem();
  params.keys.rows = 1000;
  EXPECT_TRUE(mentions(mistakes(params), "The first 24 of 1024 causal queries"));
  params.queries.rows = 1;
  params.align = Align::top_left;
  EXPECT_TRUE(mentions(mistakes(params), "use align='bottom_right'"));
}

TEST(LikelyMistakes, AKeepRateAndMissingKeyOffsets) {
  Params params = problem();
  params.dropout.rate = 0.9;
  EXPECT_TRUE(mentions(mistakes(params), "use dropout=0.1."));
  params.packed = true;
  params.keys.rows = 2048;
  EXPECT_TRUE(mentions(mistakes(params), "pass cu_seqlens_kv"));
}

}  // namespace
}  // namespace clearhead::detail::planning
