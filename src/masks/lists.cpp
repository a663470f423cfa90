#include "masks/lists.hpp"

#include <algorithm>

#include "core/text.hpp"
#include "core/views.hpp"
#include "masks/given_lists.hpp"
#include "masks/validate.hpp"

namespace clearhead::detail::masks {
namespace {

void check_integers(std::string_view name, const TensorView& tensor) {
  if (!tensor.is(DType::int32) && !tensor.is(DType::int64)) {
    refuse(name, " has dtype ", dtype_name(tensor), ". Convert it to int32 or int64.");
  }
  check_memory(name, tensor, tensor.device);
}

GivenLists lists_of(const TensorView& tensor) {
  GivenLists lists{.first = {tensor.data, tensor.strides.back(), tensor.dtype == DType::int64},
                   .entries = static_cast<int>(tensor.shape.back())};
  for (int dimension = 0; dimension < tensor.rank() - 1; ++dimension) {
    lists.shape[dimension] = tensor.shape[dimension];
    lists.strides[dimension] = lists.entries == 0 ? 0 : tensor.strides[dimension];
    lists.count *= tensor.shape[dimension];
  }
  return lists;
}

template <class Write>
void for_each_list(const GivenLists& lists, const Launch& launch, Write write) {
  constexpr int64_t kEntriesWorthAThread = 1 << 14;
  const int64_t useful = ceil_div(lists.count * lists.room_for_blocks(), kEntriesWorthAThread);
  const int tasks = static_cast<int>(std::min<int64_t>(useful, launch.machine.cpu_threads));
  launch.parallel_for(tasks, [&](int task) {
    for (int64_t index = lists.count * task / tasks; index < lists.count * (task + 1) / tasks; ++index) write(index);
  });
}

void write_list(const GivenLists& indices, int64_t index, int* result) {
  const Integers given = indices[index];
  int* list = result + index * indices.room_for_blocks();
  int* end = list;
  for (int entry = 0; entry < indices.entries; ++entry) {
    if (const int block = block_of(given[entry]); block != MaskLists::kNoBlock) *end++ = block;
  }
  std::sort(list, end);
  std::fill(std::unique(list, end), list + indices.room_for_blocks(), MaskLists::kNoBlock);
}

}  // namespace

std::vector<int64_t> shape_of_ranges(const TensorView& ranges) {
  check_integers("ranges", ranges);
  const int rank = ranges.rank();
  if ((rank != 4 && rank != 5) || ranges.shape.back() != 2 || ranges.shape[rank - 2] < 1 ||
      ranges.shape[rank - 2] > kMostRanges) {
    refuse("ranges has shape ", list_of(ranges.shape), ". Give it [batch, heads, keys, n, 2], or [heads, keys, n, 2] ",
           "for layout 'thd', with n from 1 to ", kMostRanges, ". The batch and the heads may be 1.");
  }
  return {ranges.shape.begin(), ranges.shape.end()};
}

std::vector<int64_t> shape_of_blocks(const TensorView& indices) {
  check_integers("indices", indices);
  if ((indices.rank() != 3 && indices.rank() != 4) || indices.shape.back() > kMaxRows) {
    refuse("indices has shape ", list_of(indices.shape), ". Give it [batch, heads, blocks of queries, n], or ",
           "[heads, queries, n] for layout 'thd'. The batch and the heads may be 1.");
  }
  std::vector<int64_t> shape(indices.shape.begin(), indices.shape.end());
  shape.back() = lists_of(indices).room_for_blocks();
  return shape;
}

void write_ranges(const TensorView& ranges, int* result, const Launch& launch) {
  const GivenLists lists = lists_of(ranges);
  if (lists.count == 0) return;
#ifdef CLEARHEAD_WITH_CUDA
  if (launch.machine.gpu) return write_ranges_on_gpu(lists, result, launch);
#endif
  for_each_list(lists, launch, [&](int64_t index) { write_range(lists, index, result); });
}

void write_blocks(const TensorView& indices, int* result, const Launch& launch) {
  const GivenLists lists = lists_of(indices);
  if (lists.count == 0) return;
#ifdef CLEARHEAD_WITH_CUDA
  if (launch.machine.gpu) return write_blocks_on_gpu(lists, result, launch);
#endif
  for_each_list(lists, launch, [&](int64_t index) { write_list(lists, index, result); });
}

}  // namespace clearhead::detail::masks
