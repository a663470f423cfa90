// The Mask of a trial: of the same kind as the call's, with whole, cut and hidden parts.
#include <algorithm>

#include "runtime/interface.hpp"
#include "runtime/trial_problem.hpp"

namespace clearhead::detail::runtime {
namespace {

constexpr int kTile = MaskLists::kPatternSize;

}  // namespace

MaskRecipe mask_recipe_for(const Params& params, Settings settings, TrialSize size) {
  // The settings tell its kind, since the lists of a call without tokens have no address.
  const MaskLists& lists = params.mask_lists;
  // A block that held all the keys would hide nothing.
  const int largest = size.keys > kTile || (settings & named({"mask_cuts"})) != 0 ? kTile : ceil_div(size.keys, 2);
  return {.ranges = (settings & named({"mask_ranges"})) != 0 ? lists.entries : 1,
          .block_queries = lesser(lists.block_queries, kTile),
          .block_keys = lesser(lists.block_keys, largest),
          .by_head = lists.head_stride != 0,
          .by_query_head = lists.head_stride != 0 && lists.sharing_heads < params.group()};
}

// Below, `shape` starts as the batch and the heads.

void TrialProblem::add_ranges(std::vector<int64_t> shape, int64_t queries, int64_t keys) {
  const int entries = recipe_.mask.ranges;
  shape.insert(shape.end(), {keys, entries, 2});
  int* ends = static_cast<int*>(add("mask_ranges", {DType::int32, std::array{count_of(shape)}}));
  for (int64_t list = 0; list < count_of(shape) / entries / 2; ++list) {
    const bool whole = (list / keys + list % keys / kTile) % 2 == 1;
    for (int entry = 0; entry < entries; ++entry) {
      const auto begin = static_cast<int>(random_() % (queries + 1));
      *ends++ = whole ? 0 : begin - begin / 3;
      *ends++ = whole ? kTile : begin + static_cast<int>(random_() % (queries / entries + 2));
    }
  }
  ranges_strides_ = contiguous_strides(shape);
  ranges_shape_ = std::move(shape);
}

OptionalView TrialProblem::ranges_view(void* base, Device device) const {
  OptionalView ranges = view("mask_ranges", base, device);
  if (ranges) ranges = TensorView{ranges->data, DType::int32, device, ranges_shape_, ranges_strides_};
  return ranges;
}

void TrialProblem::add_blocks(std::vector<int64_t> shape, int64_t queries) {
  const int entries = ceil_div(recipe_.size.keys, recipe_.mask.block_keys);
  shape.insert(shape.end(), {ceil_div<int64_t>(queries, recipe_.mask.block_queries), entries});
  std::vector<int> blocks(count_of(shape), MaskLists::kNoBlock);
  std::vector<int> cuts(blocks.size());
  for (int list = 0; list < std::ssize(blocks) / entries; ++list) {
    for (int block = 0, entry = list * entries; block < entries; ++block) {
      const auto kind = entries > 2 ? random_() % 3 : (list + block) % 3;
      if (kind == 1) continue;
      blocks[entry] = block;
      cuts[entry++] = kind == 0 ? list % 2 : MaskLists::kWhole;
    }
  }
  std::ranges::copy(blocks, static_cast<int*>(add("mask_blocks", {DType::int32, shape})));
  if (!has(named({"mask_cuts"}))) return;
  std::ranges::copy(cuts, static_cast<int*>(add("mask_cuts", {DType::int32, shape})));
  constexpr std::array<int64_t, 3> kPatterns{2, kTile, 2};
  std::generate_n(static_cast<uint64_t*>(add("mask_patterns", {DType::int64, kPatterns})), count_of(kPatterns),
                  [&] { return uint64_t{random_()} << 32U | random_(); });
}

void TrialProblem::add_mask(int64_t batch, int64_t heads, int64_t key_heads, int64_t queries, int64_t keys) {
  std::vector<int64_t> outer{recipe_.mask.by_query_head ? heads : (recipe_.mask.by_head ? key_heads : 1)};
  if (!has(named({"packed"}))) outer.insert(outer.begin(), batch);
  if (has(named({"mask_ranges"}))) add_ranges(outer, queries, keys);
  if (has(named({"mask_blocks"}))) add_blocks(outer, queries);
}

}  // namespace clearhead::detail::runtime
