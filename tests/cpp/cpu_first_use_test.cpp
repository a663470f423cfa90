// The check on first use, with the cpu backend standing in for the kernels of an untested GPU.
#include "runtime/first_use.hpp"

#include <gtest/gtest.h>

#include <atomic>
#include <cstdlib>
#include <thread>

#include "backends/ampere/shapes.hpp"
#include "backends/cudnn/plan_key.hpp"
#include "core/elements.hpp"
#include "planning.hpp"
#include "refusal.hpp"
#include "runtime/call.hpp"
#include "runtime/failures.hpp"
#include "runtime/trial.hpp"

namespace clearhead::detail::runtime {
namespace {

using Change = std::function<void(Params&)>;

/// Right, but for the faults that it is given.
class StandIn final : public Backend {
 public:
  size_t forward_workspace(const Params& params, const ForwardTensors& tensors, const Machine&) const override {
    return cpu_backend().forward_workspace(params, tensors, {});
  }

  size_t backward_workspace(const Params& params, const BackwardTensors& tensors, const Machine&) const override {
    return cpu_backend().backward_workspace(changed(params, misreads_backward), tensors, {});
  }

  void forward(const Params& params, const ForwardTensors& tensors, const Launch& launch) const override {
    ++forwards;
    cpu_backend().forward(changed(params, misreads_forward), tensors, on_cpu(launch));
    if (after_forward) after_forward(params, tensors);
  }

  void backward(const Params& params, const BackwardTensors& tensors, const Launch& launch) const override {
    ++backwards;
    cpu_backend().backward(changed(params, misreads_backward), tensors, on_cpu(launch));
    if (after_backward) after_backward(params, tensors);
  }

  Change misreads_forward;
  Change misreads_backward;
  std::function<void(const Params&, const ForwardTensors&)> after_forward;
  std::function<void(const Params&, const BackwardTensors&)> after_backward;
  mutable std::atomic<int> forwards = 0;
  mutable std::atomic<int> backwards = 0;

 private:
  static Params changed(Params params, const Change& change) {
    if (change) change(params);
    return params;
  }

  static Launch on_cpu(Launch launch) {
    launch.machine = {};
    return launch;
  }
};

const Placement kAnyPlacement;
int any_memory = 0;

/// `params` with those of these features that go together.
Params with(Settings settings, Params params = planning::problem(2, 1000, 8, 8)) {
  const auto has = [&](std::string_view name) { return (settings & setting_named(name).value_or(0)) != 0; };
  params.band = {};
  if (has("float16")) params.dtype = DType::float16;
  if (has("float32")) params.dtype = DType::float32;
  if (has("packed")) params.packed = true, params.queries.starts = params.keys.starts = {.data = &any_memory};
  if (has("lengths")) params.queries.lengths = params.keys.lengths = {.data = &any_memory};
  if (has("placements")) params.placements = &kAnyPlacement;
  if (has("grouped")) params.keys.heads = 1;
  if (has("window")) params.band = {.left = 100, .right = 50};
  if (has("causal")) params.band.right = 0;
  if (has("chunk")) params.band.chunk = 64;
  if (has("mask") && !params.packed) params.mask.data = &any_memory;
  if (has("bias") && !params.packed) params.bias = {.data = &any_memory, .dtype = params.dtype};
  if (has("alibi")) params.alibi_slopes.data = &any_memory;
  if (has("softcap")) params.softcap = 50;
  if (has("sinks")) params.sinks.data = &any_memory;
  if (has("dropout")) params.dropout.rate = 0.1;
  params.deterministic = has("deterministic");
  params.training = !has("inference") || has("dropout");
  return params;
}

class FirstUse : public testing::Test {
 protected:
  FirstUse() {
    forget_failures();
    host.machine = planning::on("sm_100").machine;
    host.untested = true;
    for (const Family& family : families().values) host.families[family.id] = &kernels[family.id];
    arguments.q = arguments.k = arguments.v = {&any_memory, DType::bfloat16, Device::cpu(), kShape, kStrides};
  }

  ~FirstUse() override {
    unsetenv("CLEARHEAD_KERNEL_FAULT");
    unsetenv("CLEARHEAD_CHECK_KERNELS");
    forget_failures();
  }

  Recipe recipe(const Params& params, FamilyId family, Usage usage = {}) const {
    return recipe_for({params, usage, host, policy}, family,
                      family == FamilyId::split_keys ? FamilyId::ampere : family);
  }

  std::string verdict(const Params& params, FamilyId family = FamilyId::hopper, Usage usage = {}) const {
    return hold_trial(recipe(params, family, usage), host, arguments);
  }

  Params trial_of(const Params& params, FamilyId family) const {
    TrialProblem problem(recipe(params, family), params.dtype, arguments);
    return problem.at(problem.memory().data(), Device::cpu()).params;
  }

  Call call() const { return {arguments, policy, {}, host}; }

  static void set(const char* variable, const char* value) {
    setenv(variable, value, 1);
    forget_failures();
  }

  static constexpr std::array<int64_t, 4> kShape{1, 300, 1, 16};
  static constexpr std::array<int64_t, 4> kOneQuery{1, 1, 1, 16};
  static constexpr std::array<int64_t, 4> kStrides{4800, 16, 16, 1};
  const Change kWrongScale = [](Params& params) { params.scale *= 1.05; };

  PerFamily<StandIn> kernels;
  StandIn& hopper = kernels[FamilyId::hopper];
  StandIn& ampere = kernels[FamilyId::ampere];
  StandIn& cudnn = kernels[FamilyId::cudnn];
  Host host;
  Policy policy;
  Arguments arguments;
};

TEST_F(FirstUse, AMaskedCallIsCheckedWithAMaskOfItsKind) {
  const int* some = &any_memory;
  const std::array<std::pair<Settings, MaskLists>, 4> kinds{{
      {named({"mask_ranges"}), {.ranges = some, .head_stride = 1, .entries = 3}},
      {named({"mask_blocks"}), {.blocks = some, .entries = 9}},
      {named({"mask_blocks", "mask_block_keys"}), {.blocks = some, .entries = 9, .block_keys = 5000}},
      {kEveryMask & ~named({"mask_ranges"}), {.blocks = some, .cuts = some, .block_queries = 128, .block_keys = 128}},
  }};
  for (const auto& [features, lists] : kinds) {
    Params params = with(lists.cuts == nullptr ? named({"packed"}) : 0, planning::problem(2, 1000, 8, 8));
    params.key_dim = params.value_dim = 16;
    params.mask_lists = lists;
    const Situation situation{params, {}, host, policy, settings_of(params, {}) | features};
    const auto failure = [&] {
      return hold_trial(recipe_for(situation, FamilyId::hopper, FamilyId::hopper), host, arguments);
    };
    SCOPED_TRACE(list_settings(features, " "));
    hopper.misreads_backward = nullptr;
    EXPECT_EQ(failure(), "");
    hopper.misreads_backward = [](Params& read) {
      if (read.mask_lists.cuts == nullptr) read.mask_lists = {};
      read.mask_lists.cuts = nullptr;
    };
    EXPECT_NE(failure(), "");
  }
}

TEST_F(FirstUse, ATrialHasEveryFeatureOfItsCall) {
  for (size_t bit = 0; bit < kDerivedSettings.size(); ++bit) {
    const Settings feature = Settings{1} << bit;
    if ((feature & (kCircumstances | named({"float64"}))) != 0) continue;
    const Params params = with(feature);
    TrialProblem problem(recipe(params, FamilyId::hopper, {.max_logit = true}), params.dtype, arguments);
    const TrialProblem::Placed trial = problem.at(problem.memory().data(), Device::cpu());
    const Settings settings = settings_of(trial.params, {.max_logit = trial.forward.max_logit != nullptr});
    EXPECT_NE(settings & feature, 0) << "add " << kKnownSettings[bit].name << " to `with` here and to TrialProblem";
    EXPECT_EQ(settings, settings_of(params, {.max_logit = true}));
  }
}

/// A value other than the default.
template <class T>
void change(T& value) {
  if constexpr (requires { value.emplace(); }) {
    change(value.emplace());
  } else if constexpr (std::is_same_v<T, bool>) {
    value = !value;
  } else if constexpr (!kIsTensor<T>) {
    value = static_cast<T>(static_cast<int64_t>(value) + 1);
  }
}

TEST_F(FirstUse, ATrialHasEveryLaterArgumentOfItsCall) {
  for_each_row_from(kFirstReleaseArguments, [&](std::string_view /*name*/, auto member) { change(arguments.*member); });
  // No call has these at once.
  constexpr Settings kRanges = named({"mask_ranges"});
  Settings made_up = 0;
  for (const Settings part : {kRanges, kEveryMask & ~kRanges, ~kEveryMask}) {
    Recipe with_part = recipe(with(0), FamilyId::hopper);
    with_part.settings |= later_settings_of(arguments) & part;
    with_part.mask = {.block_queries = 128, .block_keys = 128};
    if ((with_part.settings & named({"page_table"})) != 0) with_part.page_size = 16, with_part.backward.reset();
    TrialProblem problem(with_part, DType::bfloat16, arguments);
    made_up |= later_settings_of(problem.arguments_at(problem.memory().data(), Device::cpu()));
  }
  EXPECT_EQ(list_settings(later_settings_of(arguments) & ~made_up, ", "), "") << "make these up in TrialProblem";

  // Released rows, from `seed` on, stand in for later ones.
  arguments.seed = arguments.q;
  arguments.softcap = 7;
  arguments.head_offset = 3;
  const Arguments carried = later_options_of(arguments, 11);
  EXPECT_EQ(carried.softcap, 7);
  EXPECT_EQ(carried.head_offset, 3);
  EXPECT_FALSE(carried.seed);
  EXPECT_FALSE(later_options_of(arguments).softcap);
}

TEST_F(FirstUse, ATrialReachesTheKernelOfItsCall) {
  for (const Settings settings : {Settings{}, named({"causal"}), named({"window", "grouped"}), named({"packed"}),
                                  named({"lengths", "causal", "window"})}) {
    for (const auto& [queries, keys] : {std::pair{2048, 2048}, {2000, 2000}, {1024, 1152}, {100, 700}}) {
      Params params = with(settings, planning::problem(2, keys, 8, 128));
      params.queries.rows = queries;
      params.band.left = params.band.left == kUnbounded ? kUnbounded : 500;
      const Params for_cudnn = trial_of(params, FamilyId::cudnn);
      EXPECT_EQ(cudnn::needs_ragged_plan(for_cudnn), cudnn::needs_ragged_plan(params));
      EXPECT_EQ(cudnn::needs_bottom_right(for_cudnn), cudnn::needs_bottom_right(params));
      EXPECT_EQ(recipe_for({params, {}, host, policy}, FamilyId::ampere, FamilyId::cudnn).size,
                recipe(params, FamilyId::cudnn).size);
      const int shared = host.machine.shared_memory_bytes;
      EXPECT_EQ(ampere::backward_kernel_for(trial_of(params, FamilyId::ampere), shared).roomy,
                ampere::backward_kernel_for(params, shared).roomy);
    }
  }
  for (const FamilyId family : {FamilyId::short_sequences, FamilyId::split_keys}) {
    EXPECT_TRUE(families()[family].suits(trial_of(with(named({"grouped"})), family), host.machine));
  }
}

TEST_F(FirstUse, SoundKernelsPass) {
  std::mt19937_64 random(0);
  for (int draw = 0; draw < 60; ++draw) {
    const Family& family = families().values[draw % 7];
    const Settings half = random();
    const Settings settings = half & random() & (family.takes | kCircumstances);
    Params params = with(settings);
    params.key_dim = 1 + static_cast<int>(random() % 24);
    params.value_dim = 1 + static_cast<int>(random() % 24);
    params.keys.rows += draw % 2;
    params.align = draw % 5 == 0 ? Align::top_left : Align::bottom_right;
    params.scale = draw % 11 == 0 ? -1 : 1;
    EXPECT_EQ(verdict(params, family.id, {.max_logit = draw % 3 == 0}), "")
        << family.name << " with " << list_settings(settings_of(params, {}), ", ");
  }
}

TEST_F(FirstUse, AnIgnoredOrMisreadFeatureIsCaughtInEitherPass) {
  const std::vector<std::pair<Settings, Change>> faults{
      {0, kWrongScale},
      {0, [](Params& p) { p.band.right = p.keys.rows * 9 / 10; }},
      {named({"causal"}), [](Params& p) { p.band.right = 1; }},
      {named({"window"}), [](Params& p) { --p.band.left; }},
      {named({"chunk"}), [](Params& p) { p.band.chunk = 0; }},
      {named({"mask"}), [](Params& p) { p.mask.batch_stride = 0; }},
      {named({"bias"}), [](Params& p) { p.bias.head_stride = 0; }},
      {named({"alibi"}), [](Params& p) { p.alibi_slopes = {}; }},
      {named({"softcap"}), [](Params& p) { p.softcap = 0; }},
      {named({"dropout"}), [](Params& p) { ++p.dropout.head_offset; }},
      {named({"lengths"}), [](Params& p) { p.keys.lengths = {}; }},
      {named({"grouped"}), [](Params& p) { p.v.head_stride = 0; }},
      {named({"placements", "causal"}), [](Params& p) { p.placements = nullptr; }}};
  for (const auto& [settings, fault] : faults) {
    hopper.misreads_forward = fault;
    hopper.misreads_backward = nullptr;
    EXPECT_TRUE(verdict(with(settings | named({"inference"}))).starts_with("out ")) << list_settings(settings, "+");
    std::swap(hopper.misreads_forward, hopper.misreads_backward);
    EXPECT_TRUE(verdict(with(settings)).starts_with("grad_")) << list_settings(settings, "+");
  }
}

TEST_F(FirstUse, OneWrongValueIsCaught) {
  for (const float wrong : {NAN, INFINITY, 3.0F}) {
    hopper.after_forward = [=](const Params& p, const ForwardTensors& t) {
      store_float(t.out.data, p.dtype, t.out.offset(1, 1, p.queries.rows - 1), wrong);
    };
    EXPECT_TRUE(mentions(verdict(with(named({"inference"}))), "out has "));
  }
  hopper.after_forward = nullptr;
  hopper.after_backward = [](const Params&, const BackwardTensors& t) {
    std::fill_n(static_cast<float*>(t.grad_sinks.data), 2, 0.0F);
  };
  EXPECT_TRUE(verdict(with(named({"sinks"}))).starts_with("grad_sinks"));
}

TEST_F(FirstUse, EachKindOfCallIsCheckedOnceEvenFromManyThreads) {
  {
    std::array<std::jthread, 3> threads;
    for (std::jthread& thread : threads) thread = std::jthread([&] { EXPECT_EQ(call().backend(), BackendId::cudnn); });
  }
  constexpr std::array<int64_t, 4> kShorter{1, 200, 1, 16};
  arguments.q.shape = arguments.k.shape = arguments.v.shape = kShorter;
  EXPECT_TRUE(call().concerns().slow_paths.empty());
  // The forward that training uses on its own, and then with cuDNN's backward behind it.
  EXPECT_EQ(cudnn.forwards, 0);
  EXPECT_EQ(ampere.forwards, 2);
  EXPECT_EQ(cudnn.backwards, 1);
  arguments.training = false;
  call();
  EXPECT_EQ(cudnn.forwards, 1);
  EXPECT_EQ(ampere.forwards, 2);
  EXPECT_EQ(cudnn.backwards, 1);
}

TEST_F(FirstUse, OnlyWhatIsUntestedIsCheckedUnlessAsked) {
  arguments.training = false;
  host.untested = false;
  call();
  EXPECT_EQ(cudnn.forwards, 0);
  host.machine.cudnn_version = 93100;
  call();
  EXPECT_EQ(cudnn.forwards, 1);
  set("CLEARHEAD_CHECK_KERNELS", "off");
  call();
  EXPECT_EQ(cudnn.forwards, 1);
  host.machine.cudnn_version = 91901;
  set("CLEARHEAD_CHECK_KERNELS", "1");
  call();
  EXPECT_EQ(cudnn.forwards, 2);
  EXPECT_FALSE(host_of({.gpu = true, .compute_capability = 90}).untested);
  EXPECT_TRUE(host_of({.gpu = true, .compute_capability = 80}).untested);
}

TEST_F(FirstUse, AWrongBackwardKeepsBothPassesOfTrainingAwayForGood) {
  cudnn.misreads_backward = kWrongScale;
  const Explanation explanation = call().explain();
  EXPECT_EQ(explanation.backend, "ampere");
  EXPECT_TRUE(
      mentions(explanation.notes.front(), "the cudnn kernels failed their check on first use on sm_100: grad_"));
  cudnn.misreads_backward = nullptr;
  EXPECT_EQ(call().backend(), BackendId::ampere);
  arguments.training = false;
  EXPECT_EQ(call().backend(), BackendId::cudnn);
}

TEST_F(FirstUse, TheReplacementIsCheckedToo) {
  cudnn.after_backward = [](const Params&, const BackwardTensors&) { throw std::runtime_error("no kernel image"); };
  ampere.misreads_backward = kWrongScale;
  const Call last_resort = call();
  EXPECT_EQ(last_resort.backend(), BackendId::reference);
  EXPECT_TRUE(mentions(last_resort.concerns().slow_paths.front(), "on sm_100: no kernel image"));
  EXPECT_TRUE(mentions(last_resort.concerns().slow_paths.front(), "ampere: the ampere/d32 kernels failed"));
  EXPECT_EQ(kernels[FamilyId::reference].forwards, 0);
}

TEST_F(FirstUse, CudnnCannotTrainBehindAWrongAmpereForward) {
  ampere.misreads_forward = kWrongScale;
  const Explanation explanation = call().explain();
  EXPECT_EQ(explanation.backend, "reference");
  policy.apply("backend=cudnn");
  EXPECT_TRUE(refuses([&] { call(); }, "trains behind ampere's forward, and the ampere/d32 kernels failed"));
  arguments.training = false;
  EXPECT_EQ(call().backend(), BackendId::cudnn);
}

TEST_F(FirstUse, AForcedBackendAndStrictModeRaise) {
  cudnn.misreads_backward = kWrongScale;
  for (const char* changes : {"backend=cudnn", "strict=1"}) {
    policy = Policy().apply(changes);
    EXPECT_TRUE(refuses([&] { call(); }, "failed their check on first use"));
  }
}

TEST_F(FirstUse, ASpecialFamilyGivesWayToItsBackendsOwn) {
  arguments.q.shape = kOneQuery;
  policy.apply("force=ampere");
  EXPECT_EQ(call().explain().kernels.forward, "split_keys/d64");
  EXPECT_EQ(ampere.backwards, 2);  // after its own forward, and after the other's

  set("CLEARHEAD_KERNEL_FAULT", " Split_Keys:backward");
  const Explanation explanation = call().explain();
  EXPECT_EQ(explanation.kernels.forward, "ampere/d32");
  EXPECT_TRUE(
      mentions(explanation.notes.front(), "ampere/d32 runs in place of split_keys: the split_keys/d64 kernels"));
  set("CLEARHEAD_KERNEL_FAULT", "reference");
  EXPECT_TRUE(refuses([&] { call(); }, "CLEARHEAD_KERNEL_FAULT is 'reference'. Use one of short_sequences, "));
}

}  // namespace
}  // namespace clearhead::detail::runtime
