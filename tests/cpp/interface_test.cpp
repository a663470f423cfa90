// The public C++ interface, used as a program without PyTorch would.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <clearhead/clearhead.hpp>
#include <cmath>
#include <functional>
#include <numeric>
#include <random>

#include "refusal.hpp"

namespace clearhead {
namespace {

using Shape = std::vector<std::int64_t>;

struct Floats {
  explicit Floats(Shape given, float value = NAN)
      : shape(std::move(given)),
        values(std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies()), value) {}

  Tensor tensor() const { return {values.data(), DType::float32, shape}; }

  double dot(const Floats& other) const {
    return std::inner_product(values.begin(), values.end(), other.values.begin(), 0.0);
  }

  Shape shape;
  std::vector<float> values;
};

Floats random_floats(Shape shape, unsigned seed) {
  Floats floats(std::move(shape));
  std::mt19937 generator(seed);
  std::ranges::generate(floats.values, [&] { return std::normal_distribution<float>()(generator); });
  return floats;
}

/// A plan with the memory of its results.
struct Step {
  explicit Step(const Problem& problem) : plan(problem) {}

  Outputs outputs() { return {out.tensor(), lse.tensor(), statistics.data()}; }

  /// Misaligned and full of NaN, which must both be harmless.
  Workspace workspace(size_t bytes) {
    scratch.assign(bytes + 1, std::byte{0xFF});
    return {scratch.data() + 1, bytes};
  }

  Step& forward(const Outputs& given) {
    plan.forward(given, workspace(plan.forward_workspace_bytes(given)));
    return *this;
  }
  Step& forward() { return forward(outputs()); }

  void backward(const Gradients& gradients) {
    plan.backward(outputs(), gradients, workspace(plan.backward_workspace_bytes(outputs(), gradients)));
  }

  Plan plan;
  Floats out{plan.describe_out().shape};
  Floats lse{plan.describe_lse().shape};
  std::vector<std::byte> statistics{plan.statistics_bytes()};
  std::vector<std::byte> scratch{};
};

void expect_near(const Floats& actual, const std::vector<float>& expected) {
  ASSERT_EQ(actual.values.size(), expected.size());
  for (size_t index = 0; index < expected.size(); ++index) EXPECT_NEAR(actual.values[index], expected[index], 1e-5);
}

/// With equal scores, each output is the mean of the values that its query sees.
class Means : public testing::Test {
 protected:
  Means() { v.values = {1, 2, 4, 8}; }

  Problem problem(Layout layout = Layout::bshd) const {
    std::array tensors{zeros.tensor(), zeros.tensor(), v.tensor()};
    if (layout == Layout::thd) {
      for (Tensor& tensor : tensors) tensor.shape = {4, 1, 1};
    }
    return {layout, tensors[0], tensors[1], tensors[2]};
  }

  static Tensor integers(const std::vector<int>& values) { return {values.data(), DType::int32, {std::ssize(values)}}; }

  static Floats means(const Problem& problem) { return Step(problem).forward().out; }

  const Floats zeros{{1, 4, 1, 1}, 0};
  Floats v{{1, 4, 1, 1}};
};

TEST_F(Means, SettersOfVisibility) {
  expect_near(means(problem()), {3.75, 3.75, 3.75, 3.75});
  expect_near(means(problem().set_causal(true)), {1, 1.5, 7 / 3.0F, 3.75});
  expect_near(means(problem().set_window(0, 1)), {1.5, 3, 6, 8});
  expect_near(means(problem().set_chunk(2)), {1.5, 1.5, 6, 6});
  const std::array keep{true, false, true, false};
  expect_near(means(problem().set_mask({keep.data(), DType::boolean, {4}})), {2.5, 2.5, 2.5, 2.5});
}

TEST_F(Means, SettersOfLengths) {
  const std::vector two{2};
  const std::vector three{3};
  Problem padded = problem().set_causal(true).set_lengths_q(integers(two)).set_lengths_kv(integers(three));
  expect_near(means(padded), {1.5, 7 / 3.0F, 0, 0});
  expect_near(means(padded.set_align(Align::top_left)), {1, 1.5, 0, 0});

  const std::vector query_starts{0, 1, 4};
  const std::vector key_starts{0, 2, 3};
  Problem packed = problem(Layout::thd).set_cu_seqlens_q(integers(query_starts));
  expect_near(means(packed), {1, 14 / 3.0F, 14 / 3.0F, 14 / 3.0F});
  expect_near(means(packed.set_cu_seqlens_kv(integers(key_starts))), {1.5, 4, 4, 4});
}

TEST_F(Means, SettersOfScores) {
  const Floats log_two({1}, std::log(2.0F));
  expect_near(means(problem().set_sinks(log_two.tensor())), {2.5, 2.5, 2.5, 2.5});
  expect_near(means(problem().set_window(1, 0).set_alibi_slopes(log_two.tensor())),
              {1, 5 / 3.0F, 10 / 3.0F, 20 / 3.0F});

  Step step(Problem(Layout::bshd, v.tensor(), v.tensor(), v.tensor()).set_scale(0.5).set_softcap(30));
  const Floats max_logit({1});
  step.forward(step.outputs().set_max_logit(max_logit.tensor()));
  expect_near(max_logit, {30 * std::tanh(32.0F / 30)});
}

TEST_F(Means, APlanOutlivesItsProblemAndReadsLengthsAtEachRun) {
  std::vector lengths{2};
  Step step(problem().set_lengths_kv(integers(lengths)));
  expect_near(step.forward().out, {1.5, 1.5, 1.5, 1.5});
  lengths[0] = 1;
  expect_near(step.forward().out, {1, 1, 1, 1});
  lengths[0] = 5;
  EXPECT_TRUE(refuses([&] { step.forward(); }, "lengths_kv[0] is 5"));
}

TEST_F(Means, APagedPlanReadsItsTableAtEachRunAndHasNoBackward) {
  std::array tensors{zeros.tensor(), zeros.tensor(), v.tensor()};
  tensors[0].shape = {3, 1, 1};
  tensors[1].shape = tensors[2].shape = {2, 2, 1, 1};
  const std::vector starts{0, 2, 3};
  std::vector lengths{3, 1};
  std::vector table{1, 0, 1, -5};
  for (const char* backend : {"cpu", "reference"}) {
    Problem paged(Layout::thd, tensors[0], tensors[1], tensors[2]);
    paged.set_backend(backend).set_causal(true).set_cu_seqlens_q(integers(starts));
    paged.set_page_table({table.data(), DType::int32, {2, 2}});
    EXPECT_TRUE(refuses([&] { Plan(paged).backend(); }, "without lengths_kv"));
    Step step(paged.set_lengths_kv(integers(lengths)));
    expect_near(step.forward().out, {6, 13 / 3.0F, 4});
    lengths[1] = 4;
    EXPECT_TRUE(refuses([&] { step.forward(); }, "page_table[1, 1] is -5"));
    table[3] = 0;
    expect_near(step.forward().out, {6, 13 / 3.0F, 3.75});
    lengths[1] = 1;
    table[3] = -5;

    EXPECT_EQ(step.plan.kernels().at("backward"), std::nullopt);
    const Gradients gradients(tensors[0], tensors[0], tensors[1], tensors[2]);
    EXPECT_TRUE(refuses([&] { step.backward(gradients); }, "a paged call has no backward"));
  }
}

TEST_F(Means, CopiesOfAProblemAreIndependent) {
  const Problem original = problem();
  Problem copy = problem().set_chunk(1);
  copy = original;
  expect_near(means(copy.set_causal(true)), {1, 1.5, 7 / 3.0F, 3.75});
  expect_near(means(original), {3.75, 3.75, 3.75, 3.75});
}

TEST_F(Means, APlanExplainsItself) {
  const Plan plan(problem().set_backend("reference"));
  EXPECT_EQ(plan.backend(), "reference");
  EXPECT_EQ(plan.kernels().at("forward"), "reference");
  EXPECT_EQ(plan.kernels().at("backward"), "reference");
  EXPECT_EQ(plan.rejected().size(), 4);
  EXPECT_TRUE(mentions(plan.rejected().at("cudnn"), "runs on a GPU"));
  EXPECT_TRUE(mentions(plan.notes().at(0), "multiply-adds"));
}

TEST_F(Means, APlanWithoutTrainingHasNoBackward) {
  const std::int64_t seed = 1;
  for (const double rate : {0.0, 1e-9}) {
    Step step(problem().set_causal(true).set_dropout(rate, {&seed, DType::int64, {1}}).set_training(false));
    expect_near(step.forward().out, {1, 1.5, 7 / 3.0F, 3.75});
    EXPECT_EQ(step.plan.kernels().at("forward"), step.plan.backend());
    EXPECT_EQ(step.plan.kernels().at("backward"), std::nullopt);
    const std::array results{Floats(v.shape), Floats(v.shape), Floats(v.shape)};
    const Gradients gradients(v.tensor(), results[0].tensor(), results[1].tensor(), results[2].tensor());
    EXPECT_TRUE(refuses([&] { step.backward(gradients); }, "set_training(false)"));
    EXPECT_TRUE(refuses([&] { step.plan.backward(step.outputs(), gradients, {}); }, "set_training(false)"));
  }
  const Tensor halves{v.values.data(), DType::bfloat16, v.shape};
  Problem rounded(Layout::bshd, halves, halves, halves);
  EXPECT_EQ(Plan(rounded).statistics_bytes(), 4 * (8 + 32));
  EXPECT_EQ(Plan(rounded.set_training(false)).statistics_bytes(), 4 * 8);
}

TEST_F(Means, APolicySteersThePlan) {
  EXPECT_EQ(Plan(problem().prefer_backends("cudnn,reference").set_strict(true)).backend(), "reference");
  EXPECT_EQ(Plan(problem().set_causal(true).disable_backends("cpu:causal")).backend(), "reference");
  EXPECT_TRUE(refuses([&] { Plan(problem().disable_backends("cpu").set_strict(true)).backend(); }, "strict mode"));
  EXPECT_TRUE(refuses([&] { Plan(problem().prefer_backends("flash")).backend(); }, "prefer has 'flash'"));
  EXPECT_TRUE(refuses([&] { Plan(problem().set_max_seqlen_hint(-2)).backend(); }, "max_seqlen_hint is -2"));
  expect_near(means(problem().set_max_seqlen_hint(1).set_shared_dropout_mask(false)), {3.75, 3.75, 3.75, 3.75});
}

TEST_F(Means, BadMemoryIsRefused) {
  const auto plan_with_v = [&](const Tensor& bad) {
    return [=, this] { Plan(Problem(Layout::bshd, zeros.tensor(), zeros.tensor(), bad)).backend(); };
  };
  const auto* bytes = reinterpret_cast<const std::byte*>(v.values.data());
  EXPECT_TRUE(refuses(plan_with_v({nullptr, DType::float32, v.shape}), "null data pointer"));
  EXPECT_TRUE(refuses(plan_with_v({bytes + 1, DType::float32, v.shape}), "Align it to 4 bytes"));
  EXPECT_TRUE(refuses(plan_with_v({bytes, DType::float32, v.shape, {}, {1}}), "one stride for each dimension"));
  EXPECT_TRUE(refuses(plan_with_v({bytes, DType::float32, {1, -4, 1, 1}}), "no negative sizes"));
  EXPECT_TRUE(refuses([&] { Plan(problem().set_cpu_threads(0)).backend(); }, "cpu_threads is 0"));
}

TEST_F(Means, BadResultsAreRefusedBeforeAnythingIsWritten) {
  Step step(problem());
  const Tensor out = step.out.tensor();
  const Tensor lse = step.lse.tensor();
  Tensor overlapping = out;
  overlapping.strides = {0, 0, 0, 1};
  Tensor strided = lse;
  strided.strides = {8, 8, 2};
  void* statistics = step.statistics.data();
  EXPECT_TRUE(refuses([&] { step.forward({lse, lse, statistics}); }, "Make it float32 [1, 4, 1, 1]"));
  EXPECT_TRUE(refuses([&] { step.forward({overlapping, lse, statistics}); }, "may overlap"));
  EXPECT_TRUE(refuses([&] { step.forward({out, strided, statistics}); }, "lse has strides [8, 8, 2]"));
  EXPECT_TRUE(refuses([&] { step.forward({out, lse, nullptr}); }, "Allocate 32 bytes"));
  EXPECT_TRUE(refuses([&] { step.plan.forward(step.outputs(), {}); }, "workspace has 0 bytes"));
  EXPECT_TRUE(refuses([&] { step.backward(Gradients(out, out, out, out).set_grad_bias(lse)); }, "no such input"));
  EXPECT_TRUE(std::isnan(step.out.values[0]));
}

TEST(Interface, EveryGradientMatchesAFiniteDifferenceOnThreeThreads) {
  std::array inputs{random_floats({2, 9, 4, 8}, 1), random_floats({2, 11, 2, 8}, 2), random_floats({2, 11, 2, 6}, 3),
                    random_floats({4, 1, 11}, 4), random_floats({4}, 5)};
  const std::int64_t seed = 12;
  Step step(Problem(Layout::bshd, inputs[0].tensor(), inputs[1].tensor(), inputs[2].tensor())
                .set_bias(inputs[3].tensor())
                .set_sinks(inputs[4].tensor())
                .set_dropout(0.25, {&seed, DType::int64})
                .set_head_offset(4)
                .set_sequence_offset(1)
                .set_deterministic(true)
                .set_cpu_threads(3));
  const Floats grad_out = random_floats(step.out.shape, 6);
  const Floats grad_lse = random_floats(step.lse.shape, 7);
  const std::array grads = inputs;
  step.forward().backward(Gradients(grad_out.tensor(), grads[0].tensor(), grads[1].tensor(), grads[2].tensor())
                              .set_grad_lse(grad_lse.tensor())
                              .set_grad_bias(grads[3].tensor())
                              .set_grad_sinks(grads[4].tensor()));

  constexpr float kStep = 0.005;
  for (size_t which = 0; which < inputs.size(); ++which) {
    const Floats direction = random_floats(inputs[which].shape, 8);
    const auto loss_after_moving = [&](float distance) {
      std::vector<float>& values = inputs[which].values;
      for (size_t index = 0; index < values.size(); ++index) values[index] += distance * direction.values[index];
      step.forward();
      return step.out.dot(grad_out) + step.lse.dot(grad_lse);
    };
    const double above = loss_after_moving(kStep);
    const double below = loss_after_moving(-2 * kStep);
    loss_after_moving(kStep);
    EXPECT_NEAR(grads[which].dot(direction), (above - below) / (2 * kStep), 0.01) << which;
  }
}

}  // namespace
}  // namespace clearhead
