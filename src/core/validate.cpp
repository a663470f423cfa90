#include "core/validate.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "core/dropout.hpp"
#include "core/lengths.hpp"
#include "core/limits.hpp"
#include "core/paging.hpp"
#include "core/results.hpp"
#include "core/text.hpp"
#include "core/views.hpp"
#include "masks/validate.hpp"

namespace clearhead::detail {
namespace {

constexpr double kLargestFloat = std::numeric_limits<float>::max();
constexpr double kSmallestFloat = std::numeric_limits<float>::min();

void check_float(std::string_view name, const TensorView& tensor, std::string_view alternative = "") {
  if (tensor.is(DType::float16) || tensor.is(DType::bfloat16) || tensor.is(DType::float32) ||
      tensor.is(DType::float64)) {
    return;
  }
  refuse(name, " has dtype ", dtype_name(tensor), ". Convert it to float16, bfloat16, float32 or float64", alternative,
         ".");
}

void check_limit(std::string_view name, Sizes shape, int64_t count, std::string_view what, int64_t limit) {
  if (count <= limit) return;
  refuse(name, " has shape ", list_of(shape), ", which makes ", count, " ", what, "; the limit is ", limit,
         ". Check the layout, or split the call.");
}

/// The sizes of q, k or v, by meaning.
struct Dimensions {
  int64_t batch;  // 1 when packed
  int64_t rows;
  int64_t heads;
  int64_t head_size;
};

/// A cache's pages stand where the sequences of layout "bshd" do.
Layout layout_of(bool is_cache, const Arguments& arguments) {
  return is_cache ? Layout::bshd : arguments.layout;
}

Dimensions measure(std::string_view name, const TensorView& tensor, const Arguments& arguments, bool is_cache) {
  if (is_cache) check_cache_shape(name, tensor.shape);
  const Layout layout = layout_of(is_cache, arguments);
  check_rank(name, tensor.shape, layout);
  check_float(name, tensor);
  if (tensor.dtype != arguments.q.dtype) {
    refuse(name, " has dtype ", dtype_name(tensor), ", but q has ", dtype_name(arguments.q),
           ". Convert q, k and v to one dtype.");
  }
  check_memory(name, tensor, arguments.q.device);

  const Axes axes = axes_of(layout);
  const Dimensions size{.batch = axes.batch < 0 ? 1 : tensor.shape[axes.batch],
                        .rows = tensor.shape[axes.rows],
                        .heads = tensor.shape[axes.heads],
                        .head_size = tensor.shape.back()};
  if (size.heads == 0 || size.head_size == 0) {
    refuse(name, " has shape ", list_of(tensor.shape), ": ", size.heads, " heads of size ", size.head_size,
           " in layout '", name_of(layout), "'. Use at least one head, of size at least 1.");
  }
  check_limit(name, tensor.shape, size.batch, is_cache ? "pages" : "sequences", is_cache ? kMaxRows : kMaxSequences);
  check_limit(name, tensor.shape, size.heads, "heads", kMaxHeads);
  check_limit(name, tensor.shape, size.head_size, "values in a head", kMaxHeadSize);
  check_limit(name, tensor.shape, size.rows, "tokens", kMaxRows);
  check_limit(name, tensor.shape, size.batch * size.rows, "tokens", kMaxRows);
  check_limit(name, tensor.shape, size.batch * size.rows * size.heads, "tokens times heads", kMaxTokenHeads);
  return size;
}

void read_inputs(const Arguments& arguments, Params& params) {
  const bool paged = arguments.page_table.has_value();
  const Dimensions q = measure("q", arguments.q, arguments, false);
  const Dimensions k = measure("k", arguments.k, arguments, paged);
  const Dimensions v = measure("v", arguments.v, arguments, paged);
  const auto mismatch = [&](const auto&... parts) {
    refuse(parts..., " (In layout '", name_of(arguments.layout), "', q is ", list_of(arguments.q.shape), ", k is ",
           list_of(arguments.k.shape), " and v is ", list_of(arguments.v.shape),
           paged ? "; a cache is [pages, page size, heads, head size].)" : ".)");
  };
  if (paged && v.batch != k.batch) mismatch("v has ", v.batch, " pages, but k has ", k.batch, ". Make them equal.");
  if (!paged && k.batch != q.batch) {
    mismatch("k has batch size ", k.batch, ", but q has ", q.batch, ". Expand k to q's batch, or check the layout.");
  }
  if (!paged && v.batch != q.batch) {
    mismatch("v has batch size ", v.batch, ", but q has ", q.batch, ". Expand v to q's batch, or check the layout.");
  }
  if (k.head_size != q.head_size) {
    mismatch("k has head size ", k.head_size, ", but q has ", q.head_size, ". Make them equal; only v's may differ.");
  }
  if (v.rows != k.rows) mismatch("v has ", v.rows, " positions, but k has ", k.rows, ". Give one value for each key.");
  if (v.heads != k.heads) mismatch("v has ", v.heads, " heads, but k has ", k.heads, ". Make them equal.");
  if (q.heads % k.heads != 0) {
    mismatch("q has ", q.heads, " heads, which is not a multiple of k's ", k.heads,
             ". Give k and v a number of heads that divides q's, or check the layout.");
  }

  params.dtype = arguments.q.dtype;
  params.packed = arguments.layout == Layout::thd;
  params.batch = static_cast<int>(q.batch);
  params.queries.rows = static_cast<int>(q.rows);
  params.queries.heads = static_cast<int>(q.heads);
  params.keys.rows = static_cast<int>(k.rows);
  params.keys.heads = static_cast<int>(k.heads);
  params.key_dim = static_cast<int>(q.head_size);
  params.value_dim = static_cast<int>(v.head_size);
  params.q = rows_of(arguments.q, arguments.layout);
  params.k = rows_of(arguments.k, layout_of(paged, arguments));
  params.v = rows_of(arguments.v, layout_of(paged, arguments));
}

/// Lengths and seeds may be on the CPU even when q is not.
void check_memory_or_host(std::string_view name, const TensorView& tensor, Device device_of_q) {
  check_memory(name, tensor, tensor.device.is_gpu() ? device_of_q : tensor.device);
}

void check_integer_list(std::string_view name, const OptionalView& tensor, Device device_of_q) {
  if (!tensor) return;
  if (!tensor->is(DType::int32) && !tensor->is(DType::int64)) {
    refuse(name, " has dtype ", dtype_name(*tensor), ". Convert it to int32 or int64.");
  }
  if (tensor->rank() != 1) refuse(name, " has shape ", list_of(tensor->shape), ". Give it one dimension.");
  check_memory_or_host(name, *tensor, device_of_q);
}

int count_packed_sequences(const Arguments& arguments) {
  if (!arguments.cu_seqlens_q) {
    refuse("cu_seqlens_q is missing, and layout 'thd' needs it. Pass where each sequence starts and the last one ",
           "ends, such as [0, ", arguments.q.shape[0], "] for one sequence.");
  }
  const Sizes shape = arguments.cu_seqlens_q->shape;
  if (shape[0] == 0) refuse("cu_seqlens_q has shape [0]. Give it one more entry than there are sequences, from 0.");
  check_limit("cu_seqlens_q", shape, shape[0] - 1, "sequences", kMaxSequences);
  if (arguments.cu_seqlens_kv && arguments.cu_seqlens_kv->shape[0] != shape[0]) {
    refuse("cu_seqlens_kv has shape ", list_of(arguments.cu_seqlens_kv->shape), ", but cu_seqlens_q has ",
           list_of(shape), ". Give both the same number of sequences.");
  }
  return static_cast<int>(shape[0] - 1);
}

void read_side(const LengthSources& sources, int batch, Side& side) {
  if (sources.starts.tensor != nullptr) side.starts = integers_of(*sources.starts.tensor);
  if (const TensorView* lengths = sources.lengths.tensor) {
    if (lengths->shape[0] != batch) {
      refuse(sources.lengths.name, " has shape ", list_of(lengths->shape), ", but there are ", batch,
             " sequences. Give one length for each, not running totals.");
    }
    side.lengths = integers_of(*lengths);
  }
}

void read_lengths(const Arguments& arguments, Params& params) {
  check_integer_list("cu_seqlens_q", arguments.cu_seqlens_q, arguments.q.device);
  check_integer_list("cu_seqlens_kv", arguments.cu_seqlens_kv, arguments.q.device);
  check_integer_list("lengths_q", arguments.lengths_q, arguments.q.device);
  check_integer_list("lengths_kv", arguments.lengths_kv, arguments.q.device);

  if (params.packed) {
    params.batch = count_packed_sequences(arguments);
  } else if (arguments.cu_seqlens_q || arguments.cu_seqlens_kv) {
    refuse(arguments.cu_seqlens_q ? "cu_seqlens_q" : "cu_seqlens_kv", " is given, but layout is '",
           name_of(arguments.layout), "'. Use layout 'thd' for packed sequences, or lengths_q and lengths_kv for ",
           "padded ones.");
  }
  check_limit("q", arguments.q.shape, int64_t{params.batch} * params.queries.heads, "sequences times heads",
              kMaxSequenceHeads);
  if (arguments.page_table) read_pages(arguments, params);

  if (arguments.lengths_q && !arguments.lengths_kv && (!params.packed || arguments.cu_seqlens_kv)) {
    refuse("lengths_q is given without lengths_kv, which could mean two things. If the keys are padded like the ",
           "queries, pass lengths_kv=lengths_q. If every key is used, pass the keys' full lengths as lengths_kv.");
  }
  read_side(query_sources(arguments), params.batch, params.queries);
  read_side(key_sources(arguments), params.batch, params.keys);
}

int window_side(int64_t reach) {
  return reach == -1 ? kUnbounded : static_cast<int>(std::min<int64_t>(reach, kUnbounded));
}

Band read_band(const Arguments& arguments) {
  if (arguments.window_left < -1 || arguments.window_right < -1) {
    refuse("window is (", arguments.window_left, ", ", arguments.window_right,
           "). Give each side as a distance of 0 or more, or -1 for no limit.");
  }
  if (arguments.chunk && *arguments.chunk < 1) {
    refuse("chunk is ", *arguments.chunk, ". Use 1 or more, or leave it out for no chunks.");
  }
  return {.left = window_side(arguments.window_left),
          .right = arguments.causal ? 0 : window_side(arguments.window_right),
          .chunk = static_cast<int>(std::min<int64_t>(arguments.chunk.value_or(0), kUnbounded))};
}

ScoreTensor read_score_tensor(std::string_view name, const TensorView& tensor, const Params& params, Device device) {
  if (params.packed) {
    refuse(name, " is given, but layout 'thd' has no [batch, heads, queries, keys] to broadcast it to. Use a padded ",
           "layout with lengths_q and lengths_kv.");
  }
  const std::array<int64_t, 4> full{params.batch, params.queries.heads, params.queries.rows, params.keys.rows};
  const auto broadcasts = [](int64_t size, int64_t target) { return size == target || size == 1; };
  if (tensor.rank() > 4 || !std::equal(tensor.shape.rbegin(), tensor.shape.rend(), full.rbegin(), broadcasts)) {
    refuse(name, " has shape ", list_of(tensor.shape),
           ", which does not broadcast to [batch, heads, queries, keys] = ", list_of(full),
           ". Make each dimension that size or 1, as in [", full[0], ", 1, 1, ", full[3], "] for one value a key.");
  }
  check_memory(name, tensor, device);
  return score_tensor_of(tensor);
}

HeadValues read_alibi_slopes(const TensorView& slopes, const Params& params, Device device) {
  check_float("alibi_slopes", slopes);
  const std::array<int64_t, 2> full{params.batch, params.queries.heads};
  if (!std::ranges::equal(slopes.shape, full) && !std::ranges::equal(slopes.shape, Sizes(full).last(1))) {
    refuse("alibi_slopes has shape ", list_of(slopes.shape), ". Give one slope for each query head: [", full[1],
           "] or ", list_of(full), ".");
  }
  check_memory("alibi_slopes", slopes, device);
  return head_values_of(slopes);
}

bool joins_calls(const Arguments& arguments) {
  return arguments.seed && arguments.seed->foreign_dtype == kSeedList;
}

HeadValues read_sinks(const TensorView& sinks, const Params& params, Device device, bool joined) {
  check_float("sinks", sinks);
  const std::array<int64_t, 2> full{params.batch, params.queries.heads};
  if (!std::ranges::equal(sinks.shape, Sizes(full).last(1)) && !(joined && std::ranges::equal(sinks.shape, full))) {
    refuse("sinks has shape ", list_of(sinks.shape), ". Give one logit for each query head: [", params.queries.heads,
           "].");
  }
  check_memory("sinks", sinks, device);
  return head_values_of(sinks);
}

void read_scores(const Arguments& arguments, Params& params) {
  params.scale = arguments.scale.value_or(1 / std::sqrt(static_cast<double>(params.key_dim)));
  if (!(std::abs(params.scale) <= kLargestFloat)) {
    refuse("scale is ", params.scale, ". Use a finite float32, or leave it out for 1/sqrt(head size).");
  }
  params.softcap = arguments.softcap.value_or(0);
  if (params.softcap != 0 && !(params.softcap >= kSmallestFloat && std::isfinite(params.softcap))) {
    refuse("softcap is ", params.softcap, ". Use a positive, finite float32, or leave it out for no cap.");
  }
  // People pass such caps for none. They would move only dot products above 1e26, and their tanh underflows a float.
  if (params.dtype != DType::float64 && std::abs(params.scale) < params.softcap * 0x1p-100) params.softcap = 0;
  if (!arguments.placements) {
    params.steepest_slope = 0x1p125F / static_cast<float>(params.queries.rows + params.keys.rows + 1);
  }

  const Device device = arguments.q.device;
  if (arguments.mask) {
    if (!arguments.mask->is(DType::boolean)) {
      refuse("mask has dtype ", dtype_name(*arguments.mask),
             ". Convert it to bool, where True keeps a key, or pass values to add to the scores as bias.");
    }
    params.mask = read_score_tensor("mask", *arguments.mask, params, device);
  }
  if (arguments.bias) {
    check_float("bias", *arguments.bias, ", or pass booleans as mask");
    params.bias = read_score_tensor("bias", *arguments.bias, params, device);
  }
  if (arguments.alibi_slopes) params.alibi_slopes = read_alibi_slopes(*arguments.alibi_slopes, params, device);
  if (arguments.sinks) params.sinks = read_sinks(*arguments.sinks, params, device, joins_calls(arguments));
}

int read_offset(std::string_view name, int64_t offset) {
  if (offset < 0 || offset > kMaxOffset) {
    refuse(name, " is ", offset, ". Use the index at which this shard starts, from 0 to ", kMaxOffset, ".");
  }
  return static_cast<int>(offset);
}

const int64_t* read_seed_list(TensorView list, int batch, Device device) {
  list.foreign_dtype = {};
  check_contiguous("seed", list, {DType::int64, std::array<int64_t, 2>{batch, 2}}, device);
  return static_cast<const int64_t*>(list.data);
}

DropoutParams read_dropout(const Arguments& arguments, int batch) {
  if (!(arguments.dropout >= 0 && arguments.dropout <= 1)) {
    refuse("dropout is ", arguments.dropout, ". Use the share of probabilities to drop, from 0 to 1.");
  }
  DropoutParams dropout{.rate = arguments.dropout, .head_offset = read_offset("head_offset", arguments.head_offset)};
  if (joins_calls(arguments)) {
    dropout.sequence_offset = kListedSequences;
    if (dropout.rate > 0) dropout.seed = read_seed_list(arguments.seed.value(), batch, arguments.q.device);
    return dropout;
  }
  dropout.sequence_offset = read_offset("sequence_offset", arguments.sequence_offset);
  if (const OptionalView& seed = arguments.seed) {
    if (!seed->is(DType::int64)) refuse("seed has dtype ", dtype_name(*seed), ". Convert it to int64.");
    if (!std::ranges::all_of(seed->shape, [](int64_t size) { return size == 1; })) {
      refuse("seed has shape ", list_of(seed->shape), ". Give it exactly one element.");
    }
    check_memory_or_host("seed", *seed, arguments.q.device);
    if (dropout.rate > 0) dropout.seed = static_cast<const int64_t*>(seed->data);
  } else if (dropout.rate > 0) {
    refuse("dropout is ", dropout.rate, ", but seed is missing. Pass one int64.");
  }
  return dropout;
}

const Placement* read_placements(const TensorView& placements, const Params& params, Device device) {
  static_assert(sizeof(Placement) == 3 * sizeof(std::int32_t));
  check_contiguous("placements", placements, {DType::int32, std::array<int64_t, 2>{params.batch, 3}}, device);
  return static_cast<const Placement*>(placements.data);
}

int read_hint(int64_t hint) {
  if (hint < 0) refuse("max_seqlen_hint is ", hint, ". Use the longest sequence's length, or leave it out.");
  return static_cast<int>(std::min<int64_t>(hint, kMaxRows));
}

}  // namespace

Params validate(const Arguments& arguments) {
  Params params;
  read_inputs(arguments, params);
  read_lengths(arguments, params);
  params.align = arguments.align;
  params.band = read_band(arguments);
  read_scores(arguments, params);
  if (has_mask_lists(arguments)) params.mask_lists = read_mask_lists(arguments, params);
  params.dropout = read_dropout(arguments, params.batch);
  params.deterministic = arguments.deterministic;
  // Whether a checkpoint's first forward keeps a graph must not decide who draws the mask.
  params.training = (arguments.training || params.dropout.rate > 0) && !params.paged();
  params.max_seqlen_hint = read_hint(arguments.max_seqlen_hint);
  if (arguments.placements) params.placements = read_placements(*arguments.placements, params, arguments.q.device);
  if (arguments.spare_multiprocessors < 0) {
    refuse("spare_multiprocessors is ", arguments.spare_multiprocessors, ". Use 0 or more.");
  }
  return params;
}

}  // namespace clearhead::detail
