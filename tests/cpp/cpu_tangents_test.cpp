// The cpu backend's tangents against the reference's, on every instruction set and on several threads.
#include "cpu_harness.hpp"

namespace clearhead::detail::cpu::testing {
namespace {

/// The tangents of all results, along the inputs of another seed.
Results tangents_of(const TangentKernels& kernels, Inputs inputs, int threads) {
  Case other = inputs.spec;
  ++other.seed;
  Inputs along(other);
  along.bias.assign([&](Shape at) { return greater(along.bias.get(at), -1.0); });
  Results results = inputs.run(cpu_backend());
  for (Tensor* result : {&results.out, &results.lse, &results.grad_q, &results.grad_k, &results.grad_v,
                         &results.grad_bias, &results.grad_sinks}) {
    result->assign([](Shape) { return kNan; });
  }

  const Params params = inputs.params();
  const Params direction = along.params();
  TangentTensors tensors;
  tensors.of = TangentOf::backward;
  tensors.along = {direction.q, direction.k, direction.v, direction.bias, direction.sinks};
  tensors.out_tangent = results.out.rows();
  tensors.lse_tangent = results.lse.data();
  tensors.grad_out = inputs.grad_out.rows();
  tensors.grad_out_tangent = along.grad_out.rows();
  tensors.grad_lse = inputs.grad_lse.data();
  tensors.grad_lse_tangent = along.grad_lse.data();
  tensors.gradients = {results.grad_q.rows(), results.grad_k.rows(), results.grad_v.rows(),
                       other.bias ? results.grad_bias.scores() : ScoreTensor{},
                       other.sinks ? results.grad_sinks.head_values() : HeadValues{}};
  const Machine machine{.cpu_threads = threads};
  kernels.run(params, tensors,
              {machine, nullptr, Inputs::workspace(kernels.workspace(params, tensors, machine)).get(), on_threads});
  return results;
}

class CpuTangents : public OnEachInstructionSet {
 protected:
  static void check_tangents(const Case& spec) {
    const auto kernels = make_tangents(instruction_sets()[std::get<0>(GetParam())]);
    const Results results = tangents_of(*kernels, inputs_for(spec), 3);
    expect_accurate(results, tangents_of(reference_tangents(), inputs_for(spec), 1));
    const Results alone = tangents_of(*kernels, inputs_for(spec), 1);
    for (const auto result :
         {&Results::out, &Results::grad_q, &Results::grad_k, &Results::grad_v, &Results::grad_bias}) {
      EXPECT_EQ((results.*result).bytes(), (alone.*result).bytes());
    }
  }
};

TEST_P(CpuTangents, PackedAndGrouped) {
  check_tangents({.batch = 3,
                  .key_heads = 1,
                  .queries = 90,
                  .keys = 90,
                  .key_dim = 9,
                  .value_dim = 18,
                  .query_starts = {0, 70, 70, 87},
                  .key_starts = {0, 67, 72, 89},
                  .band = {.right = 0}});
}

TEST_P(CpuTangents, EveryOption) {
  check_tangents({.batch = 2,
                  .queries = 67,
                  .keys = 75,
                  .key_dim = 8,
                  .value_dim = 5,
                  .query_lengths = {67, 9},
                  .key_lengths = {70, 75},
                  .band = {.left = 30},
                  .softcap = 3,
                  .mask = kFull,
                  .bias = Dimensions{false, true, true, true},
                  .alibi = true,
                  .sinks = true,
                  .dropout = 0.2});
}

INSTANTIATE_TEST_SUITE_P(, CpuTangents, CpuTangents::all(), CpuTangents::name);

}  // namespace
}  // namespace clearhead::detail::cpu::testing
