// Causal attention over two packed sequences, forward and backward, on the CPU and without PyTorch.
#include <algorithm>
#include <clearhead/clearhead.hpp>
#include <cmath>
#include <iostream>
#include <random>
#include <vector>

namespace {

constexpr std::int64_t kTokens = 100;
constexpr std::int64_t kHeads = 4;
constexpr std::int64_t kHeadSize = 64;

std::vector<float> random_rows(unsigned seed) {
  std::mt19937 generator(seed);
  std::normal_distribution<float> normal;
  std::vector<float> rows(kTokens * kHeads * kHeadSize);
  std::generate(rows.begin(), rows.end(), [&] { return normal(generator); });
  return rows;
}

clearhead::Tensor as_tensor(const std::vector<float>& rows) {
  return {rows.data(), clearhead::DType::float32, {kTokens, kHeads, kHeadSize}};
}

}  // namespace

int main() {
  const std::vector<float> q = random_rows(1);
  const std::vector<float> k = random_rows(2);
  const std::vector<float> v = random_rows(3);
  const std::vector<std::int32_t> starts{0, 30, kTokens};

  clearhead::Problem problem(clearhead::Layout::thd, as_tensor(q), as_tensor(k), as_tensor(v));
  problem.set_cu_seqlens_q({starts.data(), clearhead::DType::int32, {3}}).set_causal(true);
  const clearhead::Plan plan(problem);
  std::cout << "backend: " << plan.backend() << '\n';

  std::vector<float> out(q.size());
  std::vector<float> lse(kHeads * kTokens);
  std::vector<std::byte> statistics(plan.statistics_bytes());
  const clearhead::Outputs outputs(as_tensor(out), {lse.data(), clearhead::DType::float32, {kHeads, kTokens}},
                                   statistics.data());
  std::vector<std::byte> workspace(plan.forward_workspace_bytes(outputs));
  plan.forward(outputs, {workspace.data(), workspace.size()});

  const std::vector<float> grad_out = random_rows(4);
  std::vector<float> grad_q(q.size());
  std::vector<float> grad_k(k.size());
  std::vector<float> grad_v(v.size());
  const clearhead::Gradients gradients(as_tensor(grad_out), as_tensor(grad_q), as_tensor(grad_k), as_tensor(grad_v));
  workspace.resize(plan.backward_workspace_bytes(outputs, gradients));
  plan.backward(outputs, gradients, {workspace.data(), workspace.size()});

  // A sequence's first token sees only itself, so it returns its own value whatever its query is.
  const std::size_t first = starts[1] * kHeads * kHeadSize;
  std::cout << "out " << out[first] << ", v " << v[first] << ", grad_q " << grad_q[first] << '\n';
  return std::abs(out[first] - v[first]) < 1e-5F && std::abs(grad_q[first]) < 1e-5F ? 0 : 1;
}
