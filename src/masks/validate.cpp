#include "masks/validate.hpp"

#include <algorithm>
#include <array>

#include "core/results.hpp"
#include "core/text.hpp"
#include "core/views.hpp"

namespace clearhead::detail {
namespace {

/// Only a Mask's constructors make these tensors, so a user never sees this error.
void check_own(std::string_view name, const TensorView& tensor, DType dtype, bool well_formed, Device device) {
  check_memory("mask", tensor, device);
  int64_t count = 1;
  for (int dimension = tensor.rank() - 1; dimension >= 0; --dimension) {
    well_formed &= tensor.shape[dimension] == 1 || tensor.strides[dimension] == count;
    count *= tensor.shape[dimension];
  }
  if (tensor.is(dtype) && (well_formed || count == 0)) return;
  refuse(name, " has dtype ", dtype_name(tensor), ", shape ", list_of(tensor.shape), " and strides ",
         list_of(tensor.strides), ", which no Mask has. Build the mask with one of Mask's constructors.");
}

/// `shape` is [batch, heads, lists], without the batch if the mask is for packed sequences.
void read_sharing(Sizes shape, const Arguments& arguments, const Params& params, MaskLists& lists) {
  const bool packed = shape.size() == 2;
  if (packed != params.packed) {
    refuse("mask was made for ", packed ? "layout 'thd'" : "a layout with a batch dimension", ", but layout is '",
           name_of(arguments.layout), "'. Build it ",
           packed ? "from a tensor whose first dimension is the batch, or 1."
                  : "with from_ranges or from_indices, from a tensor without the batch dimension.");
  }
  const int64_t batch = packed ? 1 : shape[0];
  const int64_t heads = shape[shape.size() - 2];
  if (batch != 1 && batch != params.batch) {
    refuse("mask was made for a batch of ", batch, ", but q has ", params.batch,
           ". Build it for this batch, or for a batch of 1 that all sequences share.");
  }
  if (heads != 1 && heads != params.keys.heads && heads != params.queries.heads) {
    refuse("mask was made for ", heads, " heads, but q has ", params.queries.heads, " and k has ", params.keys.heads,
           ". Build it for one of these, or for 1 that all heads share.");
  }
  lists.sharing_heads = params.queries.heads / static_cast<int>(heads);
  lists.head_stride = heads == 1 ? 0 : shape.back();
  lists.batch_stride = batch == 1 ? 0 : heads * shape.back();
}

void check_list_rank(std::string_view name, const TensorView& tensor, int least) {
  if (tensor.rank() == least || tensor.rank() == least + 1) return;
  refuse(name, " has shape ", list_of(tensor.shape), ". Build the mask with one of Mask's constructors.");
}

MaskLists read_ranges(const TensorView& ranges, const Arguments& arguments, const Params& params) {
  check_list_rank("mask_ranges", ranges, 4);
  const Sizes outer = ranges.shape.first(ranges.rank() - 2);
  const int64_t entries = ranges.shape[ranges.rank() - 2];
  check_own("mask_ranges", ranges, DType::int32, ranges.shape.back() == 2 && entries <= kMostRanges,
            arguments.q.device);
  if (entries == 0 || ranges.shape.back() == 0) refuse("mask_ranges is empty. Build it with Mask.from_ranges.");
  MaskLists lists{.ranges = static_cast<const int*>(ranges.data), .entries = static_cast<int>(entries)};
  read_sharing(outer, arguments, params, lists);
  if (outer.back() != params.keys.rows) {
    refuse("mask was made for ", outer.back(), " keys, but k has ", params.keys.rows, ". Build it for this call.");
  }
  return lists;
}

int block_side(int64_t size, const Arguments& arguments) {
  if (size < 1) {
    refuse("mask has blocks of (", arguments.mask_block_queries, ", ", arguments.mask_block_keys,
           "). Give each side as 1 or more.");
  }
  return static_cast<int>(std::min<int64_t>(size, kMaxRows));
}

void read_patterns(const Arguments& arguments, MaskLists& lists) {
  constexpr int kSize = MaskLists::kPatternSize;
  if (!arguments.mask_cuts || !arguments.mask_patterns || lists.block_queries != kSize || lists.block_keys != kSize) {
    refuse("mask_cuts and mask_patterns need each other, and blocks of ", kSize, ". Use Mask's constructors.");
  }
  const TensorView& cuts = *arguments.mask_cuts;
  const TensorView& patterns = *arguments.mask_patterns;
  const int64_t count = patterns.rank() == 3 ? std::min<int64_t>(patterns.shape[0], MaskLists::kNoBlock) : 0;
  check_contiguous("mask_cuts", cuts, {DType::int32, arguments.mask_blocks->shape}, arguments.q.device);
  check_contiguous("mask_patterns", patterns, {DType::int64, std::array<int64_t, 3>{count, kSize, 2}},
                   arguments.q.device);
  lists.cuts = static_cast<const int*>(cuts.data);
  lists.patterns = static_cast<const uint64_t*>(patterns.data);
  lists.pattern_count = static_cast<int>(count);
}

MaskLists read_blocks(const TensorView& blocks, const Arguments& arguments, const Params& params) {
  check_list_rank("mask_blocks", blocks, 3);
  const Sizes outer = blocks.shape.first(blocks.rank() - 1);
  const int64_t entries = blocks.shape.back();
  check_own("mask_blocks", blocks, DType::int32, entries <= kMaxRows, arguments.q.device);
  if (entries == 0) refuse("mask_blocks is empty. Build it with Mask.from_indices.");
  MaskLists lists{.blocks = static_cast<const int*>(blocks.data),
                  .entries = static_cast<int>(entries),
                  .block_queries = block_side(arguments.mask_block_queries, arguments),
                  .block_keys = block_side(arguments.mask_block_keys, arguments)};
  read_sharing(outer, arguments, params, lists);
  if (params.packed && lists.block_queries != 1) {
    refuse("mask has blocks of ", lists.block_queries, " queries, but layout 'thd' needs a list for each query.");
  }
  if (const int needed = ceil_div(params.queries.rows, lists.block_queries); outer.back() != needed) {
    if (lists.block_queries == 1) {
      refuse("mask was made for ", outer.back(), " queries, but q has ", needed, ". Build it for this call.");
    }
    refuse("mask was made for ", outer.back(), " blocks of ", lists.block_queries, " queries, but q has ",
           params.queries.rows, ", which make ", needed, ". Build it for this call.");
  }
  if (arguments.mask_cuts || arguments.mask_patterns) read_patterns(arguments, lists);
  return lists;
}

}  // namespace

MaskLists read_mask_lists(const Arguments& arguments, const Params& params) {
  const bool has_cuts = arguments.mask_cuts || arguments.mask_patterns;
  if (arguments.mask || (arguments.mask_ranges ? arguments.mask_blocks || has_cuts : !arguments.mask_blocks)) {
    refuse("mask is given in two forms at once, or only in part. Pass either booleans or one Mask.");
  }
  if (arguments.placements) {
    refuse("mask is a Mask, which a sequence in pieces cannot take, as under ring attention. Split the heads instead.");
  }
  return arguments.mask_ranges ? read_ranges(*arguments.mask_ranges, arguments, params)
                               : read_blocks(*arguments.mask_blocks, arguments, params);
}

}  // namespace clearhead::detail
