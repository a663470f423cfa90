// torch.ops.clearhead._mask_ranges and _mask_blocks, which make the lists that a Mask holds.
#include <functional>
#include <numeric>

#include "masks/lists.hpp"
#include "runtime/gpu.hpp"
#include "torch/pass.hpp"
#include "torch/stack.hpp"

namespace clearhead::detail::binding {
namespace {

/// The result is flat, and Python gives it its shape.
template <auto kShapeOf, auto kWrite>
Results<1> make_lists(Stack stack) {
  const auto tensor = StackReader(stack).take<TorchTensor>();
  const TensorView given = view_of("the mask's input", tensor);
  const std::vector<int64_t> shape = kShapeOf(given);
  const int64_t count = std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());

  const CurrentDevice current(given.device);
  const Result lists("the mask", {DType::int32, std::array{count}}, given.device);
  Launch launch{{.gpu = given.device.is_gpu(), .cpu_threads = torch_threads()}, {}, {}, parallel_for_on_torch_threads};
  if (given.device.is_gpu()) {
    runtime::make_gpu_current(given.device.index());
    launch.stream = current_stream(given.device);
  }
  kWrite(given, static_cast<int*>(lists.view().data), launch);
  return {lists.boxed()};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(clearhead, library) {
  library.def("_mask_ranges(Tensor ranges) -> Tensor");
  library.def("_mask_blocks(Tensor indices) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(clearhead, CompositeExplicitAutograd, library) {
  library.impl("_mask_ranges", boxed<make_lists<masks::shape_of_ranges, masks::write_ranges>>);
  library.impl("_mask_blocks", boxed<make_lists<masks::shape_of_blocks, masks::write_blocks>>);
}

}  // namespace clearhead::detail::binding
