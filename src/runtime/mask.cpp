// The public C++ interface's Mask.
#include <functional>
#include <numeric>
#include <thread>

#include "core/text.hpp"
#include "masks/lists.hpp"
#include "masks/tiles.hpp"
#include "runtime/gpu.hpp"
#include "runtime/interface.hpp"
#include "runtime/threads.hpp"

namespace clearhead {
namespace {

using detail::kWorkspaceAlignment;
using detail::runtime::Holder;
using Shape = std::vector<std::int64_t>;

void* take_memory(const Mask::Allocate& allocate, size_t bytes) {
  size_t room = bytes + kWorkspaceAlignment;
  void* memory = allocate ? allocate(room) : nullptr;
  if (memory == nullptr) detail::refuse("allocate gave no memory. Return ", room, " bytes on the mask's device.");
  return std::align(kWorkspaceAlignment, bytes, memory, room);
}

template <auto kShapeOf, auto kWrite>
Tensor make_lists(std::string_view name, const Tensor& given, const Mask::Allocate& allocate, void* stream) {
  Holder holder;
  const detail::TensorView view = holder.hold(name, given);
  const Shape shape = kShapeOf(view);
  detail::runtime::check_stream(name, given.device, stream);
  const size_t count = std::accumulate(shape.begin(), shape.end(), size_t{1}, std::multiplies());
  auto* lists = static_cast<int*>(take_memory(allocate, count * sizeof(int)));
  const int threads = std::max(static_cast<int>(std::thread::hardware_concurrency()), 1);
  const detail::Machine machine{.gpu = given.device.is_gpu(), .cpu_threads = threads};
  if (machine.gpu) detail::runtime::make_gpu_current(given.device.index());
  kWrite(view, lists, {machine, stream, nullptr, detail::runtime::parallel_for_on_new_threads(threads)});
  return {lists, DType::int32, shape, given.device};
}

template <class T>
void copy_to(Device device, T* destination, const std::vector<T>& values, void* stream) {
  if (!device.is_gpu()) {
    std::ranges::copy(values, destination);
  } else if (!values.empty()) {
    detail::runtime::make_gpu_current(device.index());
    detail::runtime::copy_to_gpu(destination, values.data(), values.size() * sizeof(T), stream);
  }
}

}  // namespace

Mask::Mask(std::shared_ptr<const State> state) : state_(std::move(state)) {}

Mask Mask::from_ranges(const Tensor& ranges, const Allocate& allocate, void* stream) {
  using namespace detail::masks;
  auto state = std::make_shared<State>();
  state->rows.mask_ranges =
      state->holder.hold("ranges", make_lists<shape_of_ranges, write_ranges>("ranges", ranges, allocate, stream));
  return Mask(std::move(state));
}

Mask Mask::from_indices(const Tensor& indices, std::int64_t block_queries, std::int64_t block_keys,
                        const Allocate& allocate, void* stream) {
  using namespace detail::masks;
  if (block_queries < 1 || block_keys < 1) {
    detail::refuse("block is (", block_queries, ", ", block_keys, "). Give each side as 1 or more.");
  }
  auto state = std::make_shared<State>();
  state->rows.mask_blocks =
      state->holder.hold("blocks", make_lists<shape_of_blocks, write_blocks>("indices", indices, allocate, stream));
  state->rows.mask_block_queries = block_queries;
  state->rows.mask_block_keys = block_keys;
  return Mask(std::move(state));
}

Mask Mask::from_function(const Predicate& sees, std::int64_t batch, std::int64_t heads, std::int64_t queries,
                         std::int64_t keys, Device device, const Allocate& allocate, void* stream) {
  constexpr int kSize = detail::MaskLists::kPatternSize;
  detail::runtime::check_stream("the mask", device, stream);
  const detail::masks::TileLists tiles = detail::masks::lower(sees, batch, heads, queries, keys);
  const size_t bytes = tiles.patterns.size() * sizeof(std::uint64_t) + 2 * tiles.blocks.size() * sizeof(int);
  auto* patterns = static_cast<std::uint64_t*>(take_memory(allocate, bytes));
  int* blocks = reinterpret_cast<int*>(patterns + tiles.patterns.size());
  int* cuts = blocks + tiles.blocks.size();
  copy_to(device, patterns, tiles.patterns, stream);
  copy_to(device, blocks, tiles.blocks, stream);
  copy_to(device, cuts, tiles.cuts, stream);

  auto state = std::make_shared<State>();
  const Shape shape{batch, heads, tiles.lists, tiles.entries};
  const Shape of_patterns{std::ssize(tiles.patterns) / 2 / kSize, kSize, 2};
  state->rows.mask_blocks = state->holder.hold("blocks", {blocks, DType::int32, shape, device});
  state->rows.mask_cuts = state->holder.hold("cuts", {cuts, DType::int32, shape, device});
  state->rows.mask_patterns = state->holder.hold("patterns", {patterns, DType::int64, of_patterns, device});
  state->rows.mask_block_queries = state->rows.mask_block_keys = kSize;
  state->sizes = {queries, keys};
  return Mask(std::move(state));
}

}  // namespace clearhead
