// Paged caches and row invariance of the cpu backend, on every instruction set.
#include <algorithm>
#include <numeric>

#include "cpu_harness.hpp"

namespace clearhead::detail::cpu::testing {
namespace {

/// The first `length` keys of one sequence, in shuffled pages whose other slots are NaN.
struct Cache {
  Cache(const Inputs& inputs, int length, int page_size, std::mt19937& random) : table(ceil_div(length, page_size)) {
    const Case& spec = inputs.spec;
    const int count = static_cast<int>(table.size());
    std::iota(table.begin(), table.end(), 0);
    std::ranges::shuffle(table, random);
    const auto paged = [&](const Tensor& from, int size) {
      Tensor to(spec.dtype, {count, spec.key_heads, page_size, size}, random() % 2 == 0);
      from.for_each([&](Shape at) {
        if (at[2] < length) to.set({table[at[2] / page_size], at[1], at[2] % page_size, at[3]}, from.get(at));
      });
      return to;
    };
    k = paged(inputs.k, spec.key_dim);
    v = paged(inputs.v, spec.value_dim);
    table.push_back(std::numeric_limits<int>::max());
    pages = {.table = {table.data()}, .most = count + 1, .size = page_size, .count = count};
  }

  std::vector<int> table;
  Tensor k;
  Tensor v;
  Pages pages;
};

class CpuPaging : public OnEachInstructionSet {
 protected:
  /// Runs these queries of a batch of one over a cache that ends with the last of them.
  void expect_bits(Inputs& inputs, const Results& trained, Range queries, int page_size, std::mt19937& random) const {
    SCOPED_TRACE(::testing::Message() << "queries " << queries.begin << " to " << queries.end << ", " << page_size);
    const Case& spec = inputs.spec;
    Cache cache(inputs, queries.end, page_size, random);
    Params params = inputs.params();
    params.deterministic = true;
    params.training = false;
    params.q.data = params.q.at<std::byte>(0, 0, queries.begin * size_of(spec.dtype));
    params.queries.rows = queries.size();
    params.k = cache.k.rows();
    params.v = cache.v.rows();
    params.pages = cache.pages;
    params.keys.rows = page_size * cache.pages.most;
    params.keys.lengths = {&queries.end};

    Tensor out(spec.dtype, {1, spec.heads, queries.size(), spec.value_dim});
    Tensor lse(DType::float32, {1, spec.heads, queries.size(), 1});
    Tensor statistics(DType::float32, {1, spec.heads, queries.size(), 2});
    const ForwardTensors results{out.rows(), lse.data(), statistics.data()};
    const Machine machine{.cpu_threads = 2};
    const auto workspace = Inputs::workspace(backend().forward_workspace(params, results, machine));
    backend().forward(params, results, {machine, nullptr, workspace.get(), on_threads});

    for (const auto& pair : {std::pair{&out, &trained.out}, {&lse, &trained.lse}}) {
      int wrong = 0;
      pair.first->for_each([&](Shape at) {
        const double got = pair.first->get(at);
        const double wanted = pair.second->get({0, at[1], queries.begin + at[2], at[3]});
        if ((got == wanted && std::signbit(got) == std::signbit(wanted)) || wrong++ > 0) return;
        ADD_FAILURE() << ::testing::PrintToString(at) << " is " << got << ", and in training " << wanted;
      });
    }
  }
};

TEST_P(CpuPaging, GenerationGivesTheBitsOfTraining) {
  for (unsigned seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(::testing::Message() << "seed " << seed);
    std::mt19937 random(seed);
    const auto below = [&](int end) { return static_cast<int>(random() % end); };
    const int length = 70 + below(200);
    Case spec{.key_heads = 1 + below(2),
              .queries = length,
              .keys = length,
              .key_dim = 4 + below(60),
              .value_dim = 4 + below(60),
              .band = {.left = below(3) == 0 ? below(150) : kUnbounded, .right = 0, .chunk = below(5) == 0 ? 90 : 0},
              .softcap = below(4) == 0 ? 20.0 : 0,
              .alibi = below(3) == 0,
              .sinks = below(3) == 0,
              .seed = seed};
    spec.heads = spec.key_heads * (1 + below(7));
    Inputs inputs = inputs_for(spec);
    const double gain = std::array{1, 4, 40}[seed % 3];
    inputs.q.assign([&](Shape at) { return inputs.q.get(at) * gain; });
    inputs.v.assign([&](Shape at) { return at[2] > 63 && at[3] % 4 == 0 ? 0 : inputs.v.get(at); });
    const Results trained = inputs.run(backend());
    for (int begin = 0, end = 0; begin < length; begin = end) {
      end = lesser(begin + 1 + below(std::array{1, 8, 150}[below(3)]), length);
      expect_bits(inputs, trained, {begin, end}, std::array{1, 7, 16, 256}[below(4)], random);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, CpuPaging, CpuPaging::all(), CpuPaging::name);

}  // namespace
}  // namespace clearhead::detail::cpu::testing
