// Builds attention problems in memory and runs both passes of a backend on them.
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <cstdlib>
#include <limits>
#include <memory>
#include <random>
#include <thread>

#include "backends/backend.hpp"
#include "backends/cpu/instruction_sets.hpp"
#include "core/elements.hpp"

namespace clearhead::detail::cpu::testing {

inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
inline constexpr double kInf = std::numeric_limits<double>::infinity();

using Shape = std::array<int, 4>;

/// Which of batch, heads, queries and keys a mask or bias has; the others are broadcast.
using Dimensions = std::array<bool, 4>;
inline constexpr Dimensions kFull{true, true, true, true};

struct Case {
  DType dtype = DType::float32;
  int batch = 1;
  int heads = 2;
  int key_heads = 2;
  int queries = 100;  // rows of the tensor
  int keys = 100;
  int key_dim = 32;
  int value_dim = 32;
  std::vector<int> query_starts{};  // packed when not empty
  std::vector<int> key_starts{};
  std::vector<int> query_lengths{};
  std::vector<int> key_lengths{};
  std::vector<Placement> placements{};
  Align align = Align::bottom_right;
  Band band{};
  double softcap = 0;
  std::optional<Dimensions> mask{};
  MaskLists mask_lists{};  // in memory that outlives the case
  std::optional<Dimensions> bias{};
  DType bias_dtype = DType::float32;
  bool alibi = false;
  bool sinks = false;
  double dropout = 0;
  bool grad_lse = false;
  bool heads_first = false;  // bhsd memory rather than bshd
  int column_stride = 1;
  unsigned seed = 1;
};

/// A four-dimensional tensor that starts as NaN, in an allocation of its exact size.
class Tensor {
 public:
  Tensor() = default;

  Tensor(DType dtype, Shape shape, bool swap_middle = false, int last_stride = 1) : dtype_(dtype), shape_(shape) {
    int64_t size = last_stride;
    for (const int dimension : swap_middle ? Shape{3, 1, 2, 0} : Shape{3, 2, 1, 0}) {
      strides_[dimension] = shape[dimension] == 1 && dimension != 3 ? 0 : size;
      size *= shape[dimension];
    }
    bytes_.assign(greater<int64_t>(size, 1) * size_of(dtype), 0xFF);
  }

  void* data() { return bytes_.data(); }
  const std::vector<std::uint8_t>& bytes() const { return bytes_; }
  DType dtype() const { return dtype_; }

  double get(Shape at) const { return load_float<double>(bytes_.data(), dtype_, offset(at)); }

  void set(Shape at, double value) {
    if (dtype_ == DType::boolean) {
      bytes_[offset(at)] = value != 0 ? 1 : 0;
    } else {
      store_float(data(), dtype_, offset(at), value);
    }
  }

  template <class Visit>
  void for_each(Visit visit) const {
    for (int a = 0; a < shape_[0]; ++a) {
      for (int b = 0; b < shape_[1]; ++b) {
        for (int c = 0; c < shape_[2]; ++c) {
          for (int d = 0; d < shape_[3]; ++d) visit(Shape{a, b, c, d});
        }
      }
    }
  }

  template <class Value>
  void assign(Value value) {
    for_each([&](Shape at) { set(at, value(at)); });
  }

  Tensor as_float64() const {
    Tensor wide(DType::float64, shape_);
    wide.assign([&](Shape at) { return get(at); });
    return wide;
  }

  /// Leaves out infinities.
  double largest() const {
    double largest = 0;
    for_each([&](Shape at) { largest = std::isinf(get(at)) ? largest : greater(largest, std::fabs(get(at))); });
    return largest;
  }

  Rows rows() { return {data(), strides_[0], strides_[1], strides_[2], strides_[3]}; }
  ScoreTensor scores() {
    return {data(), dtype_, strides_[0], strides_[1], strides_[2], shape_[3] == 1 ? 0 : strides_[3]};
  }
  HeadValues head_values() { return {data(), dtype_, strides_[0], strides_[1]}; }

 private:
  int64_t offset(Shape at) const {
    return at[0] * strides_[0] + at[1] * strides_[1] + at[2] * strides_[2] + at[3] * strides_[3];
  }

  DType dtype_ = DType::float32;
  Shape shape_{};
  std::array<int64_t, 4> strides_{};
  std::vector<std::uint8_t> bytes_;
};

struct Results {
  Tensor out, lse, statistics, max_logit, grad_q, grad_k, grad_v, grad_bias, grad_sinks;
};

inline void on_threads(int count, const std::function<void(int)>& task) {
  std::vector<std::thread> threads;
  threads.reserve(count);
  for (int index = 0; index < count; ++index) threads.emplace_back(task, index);
  for (std::thread& thread : threads) thread.join();
}

/// A case's inputs: random, with NaN in every unused row. Tests may change them before running.
struct Inputs {
  Case spec;
  Tensor q, k, v, grad_out, grad_lse, mask, bias, slopes, sinks;
  int64_t dropout_seed = 0x5EED;

  explicit Inputs(Case described) : spec(std::move(described)) {
    std::mt19937 random(spec.seed);
    std::normal_distribution<double> normal;
    const Params shape = params();
    const auto used_rows = [&](Tensor tensor, const Side& side) {
      for (int sequence = 0; sequence < spec.batch; ++sequence) {
        const Extent extent = extent_of(side, sequence);
        tensor.for_each([&](Shape at) {
          if ((shape.packed || at[0] == sequence) &&
              Range{extent.start, extent.start + extent.length}.contains(at[2])) {
            tensor.set(at, normal(random));
          }
        });
      }
      return tensor;
    };
    q = used_rows(query_tensor(spec.key_dim), shape.queries);
    k = used_rows(key_tensor(spec.key_dim), shape.keys);
    v = used_rows(key_tensor(spec.value_dim), shape.keys);
    grad_out = used_rows(query_tensor(spec.value_dim), shape.queries);
    grad_lse = used_rows(row_tensor(1), shape.queries);
    slopes = Tensor(DType::float32, {spec.batch, spec.heads, 1, 1});
    slopes.assign([&](Shape) { return std::fabs(normal(random)) / 50; });
    sinks = Tensor(DType::float32, {1, spec.heads, 1, 1});
    sinks.assign([&](Shape) { return 3 * normal(random); });
    if (spec.bias) {
      bias = score_tensor(spec.bias_dtype, *spec.bias);
      bias.assign([&](Shape) { return random() % 16 == 0 ? -kInf : normal(random); });
    }
    if (spec.mask) {
      // Squares that are hidden, kept and mixed, each large enough to hold a whole patch.
      mask = score_tensor(DType::boolean, *spec.mask);
      mask.assign([&](Shape at) {
        const unsigned kind = (spec.seed + at[0] + at[1] + at[2] / 70 + at[3] / 70) % 3;
        return kind == 2 ? random() % 2 : kind;
      });
    }
  }

  Params params() {
    const auto integers = [](const std::vector<int>& values) {
      return Integers{values.empty() ? nullptr : values.data()};
    };
    Params params;
    params.dtype = spec.dtype;
    params.packed = !spec.query_starts.empty();
    params.batch = spec.batch;
    params.queries = {spec.queries, spec.heads, integers(spec.query_starts), integers(spec.query_lengths)};
    params.keys = {spec.keys, spec.key_heads, integers(spec.key_starts), integers(spec.key_lengths)};
    params.key_dim = spec.key_dim;
    params.value_dim = spec.value_dim;
    params.q = q.rows();
    params.k = k.rows();
    params.v = v.rows();
    params.align = spec.align;
    params.placements = spec.placements.empty() ? nullptr : spec.placements.data();
    params.band = spec.band;
    params.scale = 1 / std::sqrt(spec.key_dim);
    params.softcap = spec.softcap;
    if (spec.mask) params.mask = mask.scores();
    params.mask_lists = spec.mask_lists;
    if (spec.bias) params.bias = bias.scores();
    if (spec.alibi) params.alibi_slopes = slopes.head_values();
    if (spec.sinks) params.sinks = sinks.head_values();
    if (spec.dropout > 0) params.dropout = {spec.dropout, &dropout_seed, 3, 5};
    return params;
  }

  Results run(const Backend& backend, int threads = 1, const ParallelFor& parallel_for = on_threads) {
    Results results{query_tensor(spec.value_dim),
                    row_tensor(1),
                    row_tensor(2),
                    Tensor(real(), {1, spec.heads, 1, 1}),
                    query_tensor(spec.key_dim),
                    key_tensor(spec.key_dim),
                    key_tensor(spec.value_dim),
                    spec.bias ? score_tensor(spec.bias_dtype, *spec.bias) : Tensor(),
                    spec.sinks ? Tensor(real(), {1, spec.heads, 1, 1}) : Tensor()};
    const Params problem = params();
    const Machine machine{.cpu_threads = threads};
    const ForwardTensors forward{results.out.rows(), results.lse.data(), results.statistics.data(),
                                 results.max_logit.data()};
    backend.forward(
        problem, forward,
        {machine, nullptr, workspace(backend.forward_workspace(problem, forward, machine)).get(), parallel_for});
    const BackwardTensors backward{forward.out,
                                   forward.lse,
                                   forward.statistics,
                                   grad_out.rows(),
                                   spec.grad_lse ? grad_lse.data() : nullptr,
                                   results.grad_q.rows(),
                                   results.grad_k.rows(),
                                   results.grad_v.rows(),
                                   spec.bias ? results.grad_bias.scores() : ScoreTensor{},
                                   spec.sinks ? results.grad_sinks.head_values() : HeadValues{}};
    backend.backward(
        problem, backward,
        {machine, nullptr, workspace(backend.backward_workspace(problem, backward, machine)).get(), parallel_for});
    return results;
  }

  /// The reference backend's results for the same values in float64.
  Results exact() const {
    Inputs wide = *this;
    wide.spec.dtype = wide.spec.bias_dtype = DType::float64;
    for (Tensor* tensor : {&wide.q, &wide.k, &wide.v, &wide.grad_out, &wide.grad_lse, &wide.bias}) {
      *tensor = tensor->as_float64();
    }
    return wide.run(reference_backend());
  }

  /// Filled with NaN.
  static std::unique_ptr<void, void (*)(void*)> workspace(size_t bytes) {
    void* memory = std::aligned_alloc(kWorkspaceAlignment, bytes);
    std::fill_n(static_cast<std::uint8_t*>(memory), bytes, 0xFF);
    return {memory, std::free};
  }

 private:
  int outer() const { return spec.query_starts.empty() ? spec.batch : 1; }
  DType real() const { return spec.dtype == DType::float64 ? DType::float64 : DType::float32; }

  Tensor query_tensor(int size) const {
    return {spec.dtype, {outer(), spec.heads, spec.queries, size}, !spec.heads_first, spec.column_stride};
  }
  Tensor key_tensor(int size) const {
    return {spec.dtype, {outer(), spec.key_heads, spec.keys, size}, !spec.heads_first, spec.column_stride};
  }
  Tensor row_tensor(int size) const { return {real(), {outer(), spec.heads, spec.queries, size}}; }
  Tensor score_tensor(DType dtype, Dimensions has) const {
    const Shape shape{has[0] ? spec.batch : 1, has[1] ? spec.heads : 1, has[2] ? spec.queries : 1,
                      has[3] ? spec.keys : 1};
    return {dtype, shape, !spec.heads_first, spec.column_stride};
  }
};

/// The accuracy rule's allowance alone, without the error of unfused attention that it adds.
inline double allowance(DType dtype) {
  if (dtype == DType::bfloat16) return 2 * 0x1p-7;
  return dtype == DType::float16 ? 2 * 0x1p-10 : 64 * 0x1p-23;
}

inline void expect_within(const char* name, const Tensor& actual, const Tensor& exact, double tolerance) {
  int wrong = 0;
  exact.for_each([&](Shape at) {
    if (actual.get(at) == exact.get(at) || std::fabs(actual.get(at) - exact.get(at)) <= tolerance || wrong++ > 0)
      return;
    ADD_FAILURE() << name << ::testing::PrintToString(at) << " is " << actual.get(at) << ", not within " << tolerance
                  << " of " << exact.get(at);
  });
}

inline void expect_accurate(const Results& actual, const Results& exact) {
  const double relative = allowance(actual.out.dtype());
  expect_within("out", actual.out, exact.out, relative * exact.out.largest());
  // Dot products of size 1 may cancel, so these two are never held to less than that.
  expect_within("lse", actual.lse, exact.lse, allowance(DType::float32) * greater(exact.lse.largest(), 1.0));
  expect_within("max_logit", actual.max_logit, exact.max_logit,
                allowance(DType::float32) * greater(exact.max_logit.largest(), 1.0));
  const auto expect_gradient = [&](const char* name, Tensor Results::*gradient) {
    const double rounding = greater(relative, allowance((actual.*gradient).dtype()));
    const double largest = greater((exact.*gradient).largest(), exact.grad_v.largest());
    expect_within(name, actual.*gradient, exact.*gradient, rounding * largest);
  };
  expect_gradient("grad_q", &Results::grad_q);
  expect_gradient("grad_k", &Results::grad_k);
  expect_gradient("grad_v", &Results::grad_v);
  expect_gradient("grad_bias", &Results::grad_bias);
  expect_gradient("grad_sinks", &Results::grad_sinks);
}

/// Runs each test once for every instruction set and dtype. A set that the processor lacks reports as skipped.
class OnEachInstructionSet : public ::testing::TestWithParam<std::tuple<size_t, DType>> {
 public:
  static auto all() {
    return ::testing::Combine(::testing::Range(size_t{0}, instruction_sets().size()),
                              ::testing::Values(DType::float32, DType::bfloat16, DType::float16));
  }

  static std::string name(const ::testing::TestParamInfo<ParamType>& info) {
    const auto [set, dtype] = info.param;
    return std::string(instruction_sets()[set].name) +
           (dtype == DType::float32 ? "_float32" : (dtype == DType::bfloat16 ? "_bfloat16" : "_float16"));
  }

 protected:
  void SetUp() override {
    const InstructionSet& set = instruction_sets()[std::get<0>(GetParam())];
    if (!set.available) GTEST_SKIP() << "this processor has no " << set.name;
    backend_ = make_backend(set);
  }

  const Backend& backend() const { return *backend_; }

  static Inputs inputs_for(Case spec) {
    spec.dtype = std::get<1>(GetParam());
    return Inputs(std::move(spec));
  }

  Results check(Inputs inputs) const {
    Results results = inputs.run(backend(), 3);
    expect_accurate(results, inputs.exact());
    return results;
  }

  Results check(const Case& spec) const { return check(inputs_for(spec)); }

 private:
  std::unique_ptr<Backend> backend_;
};

}  // namespace clearhead::detail::cpu::testing
