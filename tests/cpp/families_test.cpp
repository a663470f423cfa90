// What each kernel family takes, and which one runs each pass.
#include "planner/families.hpp"

#include <gtest/gtest.h>

#include <vector>

#include "planning.hpp"
#include "refusal.hpp"

namespace clearhead::detail::planning {
namespace {

Params decoding(int batch = 2, int queries = 1, int keys = 4096) {
  Params params = problem(batch, keys);
  params.queries.rows = queries;
  params.training = false;
  return params;
}

std::string kernels(const Params& params, std::string_view gpu = "sm_90") {
  const KernelNames names = plan(params, on(gpu)).kernels;
  return names.backward.empty() ? names.forward : names.forward + " " + names.backward;
}

TEST(Families, EachRefusesAFeatureThatItDoesNotList) {
  std::vector<Setting> known(kKnownSettings.begin(), kKnownSettings.end());
  const Settings levitation = Settings{1} << known.size();
  known.push_back({"levitation", true});

  for (const Params& params : {problem(), problem(512, 16), decoding()}) {
    const Settings settings = settings_of(params, {}) | levitation;
    for (const Family& family : families().values) {
      if (params.training && (family.takes & named({"training"})) == 0) {
        EXPECT_EQ(refusal_by(family, params, settings_of(params, {})), "takes no call that a backward may follow");
        continue;
      }
      EXPECT_EQ(refusal_by(family, params, settings_of(params, {})), std::nullopt) << family.name;
      EXPECT_EQ(refusal_by(family, params, settings, known), "takes no levitation") << family.name;
    }
    for (const BackendId id : kBackendIds) {
      const Host host = id == BackendId::cpu ? host_of({}) : on("sm_90");
      const Policy policy = Policy().set("force", name_of(id));
      const Situation situation{params, {}, host, policy, settings, known};
      EXPECT_TRUE(refuses([&] { choose_backend(situation); }, "takes no levitation.")) << name_of(id);
    }
    const auto unforced = [&] { choose_backend({params, {}, on("sm_90"), Policy(), settings, known}); };
    EXPECT_TRUE(refuses(unforced, "reference: takes no levitation"));
  }
}

TEST(Families, ALaterRowOfTheArgumentTableIsAFeature) {
  constexpr size_t kPlacements = 26;  // released rows from here on stand in for later ones
  const auto known = settings_with_rows_from<kPlacements>();
  const auto refusal = [&](const Arguments& arguments) {
    const Settings settings = settings_of(problem(), {}) | later_settings_of<kPlacements>(arguments);
    Family family = families()[FamilyId::reference];
    family.takes &= (Settings{1} << kDerivedSettings.size()) - 1;  // the real later rows have the same bits
    return refusal_by(family, problem(), settings, known);
  };
  Arguments arguments;
  arguments.softcap = 30;
  EXPECT_EQ(refusal(arguments), std::nullopt);
  arguments.spare_multiprocessors = 8;
  EXPECT_EQ(refusal(arguments), "takes no spare_multiprocessors");
  arguments.training = false;
  EXPECT_EQ(refusal(arguments), "takes no spare_multiprocessors or training");
  arguments = {};
  arguments.placements.emplace();
  EXPECT_EQ(later_settings_of<kPlacements>(arguments), Settings{1} << kDerivedSettings.size());
  EXPECT_EQ(known[kDerivedSettings.size()].name, "placements");
}

TEST(Families, ARefusalNamesTheDtypeOrEveryFeature) {
  const auto why = [](auto change, const char* backend = "cudnn") {
    Params params = problem();
    change(params);
    return plan(params, on("sm_90"), "force=reference").rejected[backend];
  };
  static int memory = 0;
  static const Placement placement;
  EXPECT_EQ(why([](Params& p) { p.dtype = DType::float32; }, "hopper"), "takes float16 and bfloat16, not float32");
  EXPECT_EQ(why([](Params& p) { p.dtype = DType::float64; }, "ampere"),
            "takes float16, bfloat16 and float32, not float64");
  EXPECT_EQ(why([](Params& p) { p.mask.data = &memory; }), "takes no mask");
  EXPECT_EQ(why([](Params& p) { p.alibi_slopes.data = &memory; }), "takes no alibi_slopes");
  EXPECT_EQ(why([](Params& p) { p.deterministic = true; }), "takes no deterministic call");
  EXPECT_TRUE(mentions(why([](Params& p) { p.placements = &placement; }), "takes no pieces of sequences"));
  EXPECT_EQ(why([](Params& p) { p.bias.data = &memory, p.softcap = 30, p.band.chunk = 64; }),
            "takes no chunk, bias or softcap");
}

TEST(Families, LimitsOnSizeHoldWithoutTheKernels) {
  EXPECT_EQ(plan(problem(64, 1 << 17, 128), on("sm_90")).backend, "hopper");
  EXPECT_TRUE(mentions(plan(problem(65, 1 << 17, 128), on("sm_90")).rejected["hopper"], "2^30 tokens times heads"));
  EXPECT_TRUE(mentions(plan(problem(1, 1 << 29, 128, 512), on("sm_80")).rejected["ampere"], "2^30 tiles"));
}

TEST(Families, ThePlanNamesEachPassWithItsHeadClass) {
  EXPECT_EQ(kernels(problem(2, 1024, 8, 72)), "hopper/d80 hopper/d80");
  EXPECT_EQ(kernels(problem(2, 1024, 8, 104)), "hopper/d128 hopper/d128");
  EXPECT_EQ(kernels(problem(2, 1024, 8, 24)), "hopper/d32 hopper/d32");
  EXPECT_EQ(kernels(problem(2, 1024, 8, 192)), "hopper/d192 hopper/d192");
  Params capped = problem(2, 1024, 8, 72);
  capped.softcap = 30;
  EXPECT_EQ(kernels(capped), "hopper/d128 hopper/d128");
  EXPECT_EQ(kernels(problem(2, 1024, 8, 300)), "wide/d320 wide/d320");
  EXPECT_EQ(kernels(problem(2, 1024, 8, 300), "sm_80"), "ampere/d512 ampere/d512");
  EXPECT_EQ(kernels(problem(), "sm_100"), "ampere/d128 cudnn");
  EXPECT_EQ(kernels(problem(), "sm_75"), "reference reference");
  Params latent = problem(2, 1024, 8, 192);
  latent.value_dim = 128;
  EXPECT_EQ(kernels(latent), "hopper/d192-v128 hopper/d192-v128");
}

TEST(Families, ShortSequences) {
  constexpr std::string_view kTiled = "hopper/d128 hopper/d128";
  EXPECT_EQ(kernels(problem(512, 32, 8, 40)), "short_sequences/d64 short_sequences/d64");
  EXPECT_EQ(kernels(with_dropout(problem(512, 1, 8, 256))), "short_sequences/d256 short_sequences/d256");
  EXPECT_EQ(kernels(problem(512, 33)), kTiled);
  EXPECT_EQ(kernels(problem(0, 16)), kTiled);
  EXPECT_EQ(kernels(problem(512, 16), "sm_80"), "ampere/d128 ampere/d128");
  Params params = problem(512, 16);
  params.deterministic = true;
  EXPECT_EQ(kernels(params), kTiled);
  params = packed();
  params.queries.rows = params.keys.rows = 16;
  EXPECT_EQ(kernels(params), kTiled);
  params = problem(16, 32, 8);
  params.keys.heads = 1;  // eight steps, of which four are allowed and one more for each head of a multiprocessor
  EXPECT_EQ(kernels(params), kTiled);
  params.batch = 66;
  EXPECT_EQ(kernels(params), "short_sequences/d128 short_sequences/d128");
}

TEST(Families, SplitKeys) {
  constexpr std::string_view kSplit = "split_keys/d128";
  constexpr std::string_view kTiled = "hopper/d128";
  constexpr std::string_view kTiledTraining = "hopper/d128 hopper/d128";
  EXPECT_EQ(kernels(decoding()), kSplit);
  EXPECT_EQ(kernels(decoding(), "sm_100"), kSplit);
  EXPECT_EQ(kernels(decoding(1000, 16, 256)), kSplit);
  EXPECT_EQ(kernels(decoding(2, 1, 255)), kTiled);
  EXPECT_EQ(kernels(decoding(4, 64)), kSplit);  // 128 blocks for 132 multiprocessors
  EXPECT_EQ(kernels(decoding(5, 64)), kTiled);
  EXPECT_EQ(kernels(decoding(1, 65)), kTiled);
  EXPECT_EQ(kernels(with_dropout(decoding())), kTiled);
  Params params = decoding();
  params.training = true;
  EXPECT_EQ(kernels(params), "split_keys/d128 hopper/d128");
  params.alibi_slopes.data = &params;
  EXPECT_EQ(kernels(params), kTiledTraining);
  params.alibi_slopes = {};
  params.deterministic = true;
  EXPECT_EQ(kernels(params), kTiledTraining);
  params = decoding();
  params.dtype = DType::float32;
  EXPECT_EQ(kernels(params), "ampere/d128");
}

TEST(Families, Caches) {
  static const int table = 0;
  Params params = decoding();
  params.deterministic = true;
  EXPECT_EQ(kernels(params), "hopper_cache/d128");
  EXPECT_EQ(kernels(params, "sm_100"), "ampere_cache/d128");
  params.queries.rows = 17;
  EXPECT_EQ(kernels(params), "hopper/d128");

  params = decoding(4096, 1, 1 << 20);  // a table whose room is far beyond the limit on tokens
  params.pages = {.table = {&table}, .batch_stride = 0, .most = 1 << 16, .size = 16, .count = 1};
  const auto paged = [&](std::string_view gpu) {
    const Host host = on(gpu);
    const Policy policy;
    const Situation situation{params, {}, host, policy, settings_of(params, {}) | named({"page_table"})};
    return kernel_name(choose_backend(situation).kernels.forward, params);
  };
  EXPECT_EQ(paged("sm_90"), "hopper_cache/d128");
  params.queries.rows = 300;
  params.batch = 8;
  EXPECT_EQ(paged("sm_90"), "hopper_cache/d128");
  EXPECT_EQ(paged("sm_86"), "ampere_cache/d128");
  params.dtype = DType::float32;
  EXPECT_EQ(paged("sm_90"), "ampere/d128");
}

}  // namespace
}  // namespace clearhead::detail::planning
