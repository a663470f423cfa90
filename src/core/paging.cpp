#include "core/paging.hpp"

#include "core/pages.hpp"
#include "core/text.hpp"
#include "core/views.hpp"

namespace clearhead::detail {
namespace {

void refuse_other_arguments(const Arguments& arguments) {
  if (arguments.cu_seqlens_kv) {
    refuse("cu_seqlens_kv is given beside page_table, which says where the keys are. Pass each sequence's number of ",
           "keys as lengths_kv instead.");
  }
  if (!arguments.lengths_kv) {
    refuse("page_table is given without lengths_kv. Pass each sequence's number of keys, the new tokens included.");
  }
  const bool has_mask = arguments.mask || arguments.mask_ranges || arguments.mask_blocks;
  if (has_mask || arguments.bias) {
    refuse(has_mask ? "mask" : "bias", " is given beside page_table, and a paged call takes none. Use causal, window, ",
           "chunk or alibi_slopes, or gather the keys with k[page_table].flatten(1, 2) and leave page_table out.");
  }
  if (arguments.dropout > 0) {
    refuse("dropout is ", arguments.dropout, " beside page_table, which is for generation. Leave dropout out.");
  }
  if (arguments.placements) {
    refuse("placements is given beside page_table. A paged cache cannot be split by context parallelism.");
  }
}

void check_table(const TensorView& table, int batch, int64_t page_size, Device device_of_q) {
  if (!table.is(DType::int32) && !table.is(DType::int64)) {
    refuse("page_table has dtype ", dtype_name(table), ". Convert it to int32 or int64.");
  }
  if (table.rank() != 2 || table.shape[0] != batch) {
    refuse("page_table has shape ", list_of(table.shape), ", but there are ", batch,
           " sequences. Give each a row of pages: [", batch, ", most pages].");
  }
  check_memory("page_table", table, device_of_q);
  if (table.shape[1] > kMaxRows / page_size) {
    refuse("page_table has shape ", list_of(table.shape), ", which with pages of ", page_size, " makes room for more ",
           "than ", kMaxRows, " tokens in a sequence. Cut off the columns that no sequence uses.");
  }
}

}  // namespace

void check_cache_shape(std::string_view name, Sizes shape) {
  if (shape.size() == 4 && shape[1] != 0) return;
  refuse(name, " has shape ", list_of(shape), ", but page_table is given. Whatever the layout, make it [pages, page ",
         "size, heads, head size], with a page size of at least 1; a transposed view will do.");
}

void read_pages(const Arguments& arguments, Params& params) {
  refuse_other_arguments(arguments);
  const TensorView& table = arguments.page_table.value();
  const Sizes cache = arguments.k.shape;
  check_table(table, params.batch, cache[1], arguments.q.device);

  static constexpr int64_t kNeverRead = 0;  // an empty table has no address, and paged() goes by that
  params.pages = {.table = {.data = table.data != nullptr ? table.data : &kNeverRead,
                            .stride = table.shape[1] > 1 ? table.strides[1] : 1,
                            .wide = table.dtype == DType::int64},
                  .batch_stride = table.stride(0),
                  .most = static_cast<int>(table.shape[1]),
                  .size = static_cast<int>(cache[1]),
                  .count = static_cast<int>(cache[0])};
  params.keys.rows = params.pages.size * params.pages.most;
}

void check_page_entries(const Params& params) {
  const Pages& pages = params.pages;
  for (int sequence = 0; sequence < params.batch; ++sequence) {
    const auto length = static_cast<int>(params.keys.lengths[sequence]);
    const int entry = first_bad_entry(pages, sequence, length);
    if (entry < 0) continue;
    refuse("page_table[", sequence, ", ", entry, "] is ", page_at(pages, sequence, entry), ", but k has ", pages.count,
           " pages. lengths_kv[", sequence, "] is ", length, ", so give the first ", ceil_div(length, pages.size),
           " entries of that row pages of the cache, counted from 0.");
  }
}

}  // namespace clearhead::detail
