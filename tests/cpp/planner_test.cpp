// Plans for machines that need not exist.
#include "planner/planner.hpp"

#include <gtest/gtest.h>

#include <array>
#include <map>

#include "planner/likely_mistakes.hpp"
#include "refusal.hpp"

namespace clearhead::detail {
namespace {

constexpr Machine kCpu{.cpu_threads = 8};

constexpr Machine gpu(int compute_capability, int shared_kibibytes) {
  return {true, compute_capability, 100, shared_kibibytes * 1024};
}

Params problem(int batch = 2, int rows = 1024, int heads = 8, int head_size = 128) {
  Params params;
  params.batch = batch;
  params.queries.rows = params.keys.rows = rows;
  params.queries.heads = params.keys.heads = heads;
  params.key_dim = params.value_dim = head_size;
  params.q = params.k = params.v = {nullptr, int64_t{rows} * heads * head_size, head_size, int64_t{heads} * head_size};
  params.band.right = 0;
  return params;
}

class UpToHeadSize final : public Backend {
 public:
  explicit UpToHeadSize(int limit) : limit_(limit) {}

  std::string_view name() const override { return "made up"; }
  std::optional<std::string> refusal(const Params& params, const Machine& /*machine*/) const override {
    if (params.key_dim <= limit_) return std::nullopt;
    return "stops at " + std::to_string(limit_);
  }
  std::vector<std::string> notes(const Params& /*params*/, const Machine& /*machine*/) const override {
    return {"note of " + std::to_string(limit_)};
  }
  size_t forward_workspace(const Params&, const ForwardTensors&, const Machine&) const override { return 0; }
  size_t backward_workspace(const Params&, const BackwardTensors&, const Machine&) const override { return 0; }
  void forward(const Params&, const ForwardTensors&, const Launch&) const override { FAIL(); }
  void backward(const Params&, const BackwardTensors&, const Launch&) const override { FAIL(); }

 private:
  int limit_;
};

using Reasons = std::map<std::string, std::string>;

class Planner : public testing::Test {
 protected:
  Explanation plan(int head_size, const Machine& machine = gpu(90, 227), const Policy& policy = {}) const {
    return explain_choice(problem(2, 1024, 8, head_size), machine, policy, table);
  }

  static Reasons reasons(const Explanation& plan) { return {plan.rejected.begin(), plan.rejected.end()}; }

  const UpToHeadSize narrow{128};
  const UpToHeadSize wide{256};
  const UpToHeadSize widest{512};
  const std::array<Candidate, 5> table{{{"missing", RunsOn::gpu, nullptr, "not built"},
                                        {"narrow", RunsOn::gpu, &narrow, ""},
                                        {"wide", RunsOn::gpu, &wide, ""},
                                        {"host", RunsOn::cpu, &wide, ""},
                                        {"slow", RunsOn::either, &widest, "", true}}};
};

TEST_F(Planner, EligibilityComesFirstAndPreferenceSecond) {
  EXPECT_EQ(plan(128).backend, "narrow");
  EXPECT_EQ(plan(256).backend, "wide");
  EXPECT_EQ(plan(512).backend, "slow");
  EXPECT_EQ(plan(128, kCpu).backend, "host");
}

TEST_F(Planner, EveryOtherBackendGetsItsReason) {
  EXPECT_EQ(reasons(plan(256)), (Reasons{{"missing", "not built"},
                                         {"narrow", "stops at 128"},
                                         {"host", "runs on the CPU, and q is on a GPU"},
                                         {"slow", "could run, but wide is preferred"}}));
}

TEST_F(Planner, NotesDescribeOnlyTheChoice) {
  EXPECT_EQ(plan(256).notes, std::vector<std::string>{"note of 256"});
}

TEST_F(Planner, AForcedBackendRunsOrGivesItsReason) {
  EXPECT_EQ(reasons(plan(128, gpu(90, 227), {"wide"})).at("narrow"), "could run, but wide was asked for");
  EXPECT_TRUE(refuses([&] { plan(256, gpu(90, 227), {"narrow"}); }, "stops at 128"));
  EXPECT_TRUE(refuses([&] { plan(64, gpu(90, 227), {"missing"}); }, "not built"));
  EXPECT_TRUE(refuses([&] { plan(64, kCpu, {"wide"}); }, "q is on the CPU"));
  EXPECT_TRUE(refuses([&] { plan(64, kCpu, {"Wide"}); }, "'narrow', 'wide'"));
}

TEST_F(Planner, WithoutAnEligibleBackendAllReasonsAreGiven) {
  EXPECT_TRUE(refuses([&] { plan(1024); }, "narrow: stops at 128\n  wide: stops at 256\n  slow: stops at 512"));
}

TEST_F(Planner, TheLastResortsWarningHasTheObstaclesAndItsCost) {
  const std::string warning = last_resort_warning(problem(2, 1024, 8, 512), kCpu, table);
  EXPECT_TRUE(mentions(warning, "host: stops at 256"));
  EXPECT_TRUE(mentions(warning, "note of 512"));
}

std::string_view choice(const Params& params, const Machine& machine) {
  return choose_backend(params, machine, {}).name;
}

TEST(BuiltBackends, TheReferenceTakesWhatNoFusedKernelDoes) {
  Params params = problem();
  EXPECT_EQ(choice(params, kCpu), backend_table()[3].backend != nullptr ? "cpu" : "reference");
  params.dtype = DType::float64;
  EXPECT_EQ(choice(params, kCpu), "reference");
}

TEST(BuiltBackends, EachGpuGetsItsKernels) {
  if (backend_table()[0].backend == nullptr || backend_table()[1].backend == nullptr) {
    GTEST_SKIP() << "this build lacks a GPU backend";
  }
  EXPECT_EQ(choice(problem(), gpu(90, 227)), "hopper");
  EXPECT_EQ(choice(problem(2, 1024, 8, 512), gpu(90, 227)), "ampere");
  for (const Machine& machine : {gpu(80, 163), gpu(86, 99), gpu(89, 99), gpu(103, 227), gpu(120, 99)}) {
    EXPECT_EQ(choice(problem(), machine), "ampere") << machine.compute_capability;
  }
  EXPECT_EQ(choice(problem(), gpu(75, 64)), "reference");
  Params params = problem();
  params.dtype = DType::float32;
  EXPECT_EQ(choice(params, gpu(90, 227)), "ampere");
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
}  // namespace clearhead::detail
