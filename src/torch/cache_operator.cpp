// torch.ops.clearhead._update_cache, which the FlashAttention drop-ins call before they attend over a cache. Its errors
// use the names of flash_attn_with_kvcache.
#include "backends/reference/cache_update.hpp"
#include "core/lengths.hpp"
#include "core/limits.hpp"
#include "core/views.hpp"
#include "runtime/gpu.hpp"
#include "torch/pass.hpp"
#include "torch/stack.hpp"

namespace clearhead::detail::binding {
namespace {

using reference::CacheFault;
using reference::CacheUpdate;

/// In the order of the schema.
struct CacheInputs {
  StackReader& stack;
  TorchTensor q = stack.take<TorchTensor>();
  TorchTensor k_cache = stack.take<TorchTensor>();
  TorchTensor v_cache = stack.take<TorchTensor>();
  OptionalTensor k = stack.take<OptionalTensor>();
  OptionalTensor v = stack.take<OptionalTensor>();
  TorchTensor cache_seqlens = stack.take<TorchTensor>();
  OptionalTensor table = stack.take<OptionalTensor>();
  OptionalTensor cache_batch_idx = stack.take<OptionalTensor>();
  OptionalTensor cache_leftpad = stack.take<OptionalTensor>();
  OptionalTensor cu_seqlens_q = stack.take<OptionalTensor>();
  OptionalTensor seqused_q = stack.take<OptionalTensor>();
  OptionalTensor cu_seqlens_k_new = stack.take<OptionalTensor>();
  OptionalTensor rotary_cos = stack.take<OptionalTensor>();
  OptionalTensor rotary_sin = stack.take<OptionalTensor>();
  OptionalTensor rotary_seqlens = stack.take<OptionalTensor>();
  bool rotary_interleaved = stack.take<bool>();
  bool queries_advance = stack.take<bool>();
  int64_t entries = stack.take<int64_t>();
  int64_t block_step = stack.take<int64_t>();
  int64_t row_step = stack.take<int64_t>();
};

/// Checks all that needs no tensor's memory.
class CacheReader {
 public:
  explicit CacheReader(const CacheInputs& inputs) : inputs_(inputs) {
    read_queries();
    read_cache();
    if (inputs.k || inputs.v) read_new_rows();
    if (inputs.rotary_cos || inputs.rotary_sin) read_rotary();
  }

  Device device() const { return device_; }
  const CacheUpdate& update() const { return update_; }

 private:
  static constexpr int64_t kAny = -1;

  /// `wanted` words the shape for the error.
  TensorView shaped(std::string_view name, const OptionalTensor& given, std::initializer_list<int64_t> shape,
                    std::string_view wanted) const {
    if (!given) refuse(name, " is None, but its partner is given. Pass both, or neither.");
    const TensorView tensor = view_of(name, *given);
    const auto fits = [](int64_t size, int64_t target) { return target == kAny ? size <= kMaxRows : size == target; };
    if (!std::ranges::equal(tensor.shape, shape, fits)) {
      refuse(name, " has shape ", list_of(tensor.shape), ". Pass ", wanted, ", to go with the ", update_.batch,
             " sequences in q ", list_of(view_of("q", inputs_.q).shape), " and with k_cache ",
             list_of(view_of("k_cache", inputs_.k_cache).shape), ".");
    }
    check_memory(name, tensor, device_);
    return tensor;
  }

  static TensorView floats(std::string_view name, const TensorView& tensor) {
    for (const DType dtype : {DType::float16, DType::bfloat16, DType::float32, DType::float64}) {
      if (tensor.is(dtype)) return tensor;
    }
    refuse(name, " has dtype ", dtype_name(tensor), ". Convert it to float16, bfloat16, float32 or float64.");
  }

  static TensorView integers(std::string_view name, const TensorView& tensor) {
    if (tensor.is(DType::int32) || tensor.is(DType::int64)) return tensor;
    refuse(name, " has dtype ", dtype_name(tensor), ". Convert it to int32 or int64.");
  }

  Rows like_the_cache(std::string_view name, const TensorView& tensor) const {
    if (!tensor.is(update_.dtype)) {
      refuse(name, " has dtype ", dtype_name(tensor), ", but k_cache has ", name_of(update_.dtype), ". Convert it.");
    }
    return rows_of(tensor, tensor.rank() == 3 ? Layout::thd : Layout::bshd);
  }

  Integers list(std::string_view name, const OptionalTensor& given) const {
    return given ? integers_of(integers(name, shaped(name, given, {update_.batch}, "[batch]"))) : Integers{};
  }

  Integers starts(std::string_view name, const OptionalTensor& given) const {
    return given ? integers_of(integers(name, shaped(name, given, {update_.batch + 1}, "[batch + 1]"))) : Integers{};
  }

  void read_queries() {
    const Layout layout = inputs_.cu_seqlens_q ? Layout::thd : Layout::bshd;
    const TensorView q = floats("q", view_of("q", inputs_.q));
    check_rank("q", q.shape, layout);
    const int64_t batch = inputs_.cu_seqlens_q ? inputs_.cu_seqlens_q->numel() - 1 : q.shape[0];
    update_.batch = static_cast<int>(std::clamp<int64_t>(batch, 0, kMaxSequences));
    if (layout == Layout::thd) {
      shaped("q", inputs_.q, {kAny, kAny, kAny}, "[tokens, heads, size]");
    } else {
      shaped("q", inputs_.q, {update_.batch, kAny, kAny, kAny}, "[batch, length, heads, size]");
    }
    update_.key_dim = static_cast<int>(q.shape.back());
    update_.q_dtype = q.dtype;
    update_.q = rows_of(q, layout);
    update_.queries = {static_cast<int>(q.shape[q.rank() - 3]), static_cast<int>(q.shape[q.rank() - 2]),
                       starts("cu_seqlens_q", inputs_.cu_seqlens_q), list("seqused_q", inputs_.seqused_q)};
  }

  void read_cache() {
    const TensorView k = floats("k_cache", shaped("k_cache", inputs_.k_cache, {kAny, kAny, kAny, update_.key_dim},
                                                  "[batch or pages, slots, heads, q's head size]"));
    const TensorView v = shaped("v_cache", inputs_.v_cache, {k.shape[0], k.shape[1], k.shape[2], kAny},
                                "k_cache's shape, but for the head size");
    update_.dtype = k.dtype;
    update_.value_dim = static_cast<int>(v.shape[3]);
    update_.k_cache = like_the_cache("k_cache", k);
    update_.v_cache = like_the_cache("v_cache", v);
    update_.fresh.heads = static_cast<int>(k.shape[2]);
    update_.pages = {
        .table = {}, .most = 1, .size = static_cast<int>(k.shape[1]), .count = static_cast<int>(k.shape[0])};
    update_.owners = update_.pages.count;
    if (inputs_.table) read_table();
    update_.owner_of = list("cache_batch_idx", inputs_.cache_batch_idx);
    update_.left_pads = list("cache_leftpad", inputs_.cache_leftpad);
    update_.used = update_.rotary.firsts = list("cache_seqlens", inputs_.cache_seqlens);
    if (!inputs_.cache_batch_idx && update_.owners < update_.batch) {
      refuse("k_cache has shape ", list_of(k.shape), ", but q has ", update_.batch,
             " sequences. Give each a row of the cache, or pass cache_batch_idx or a page table.");
    }
  }

  void read_table() {
    constexpr std::string_view kName = "the page table";
    const int64_t rows = inputs_.cache_batch_idx ? kAny : update_.batch;
    const TensorView table = integers(kName, shaped(kName, inputs_.table, {rows, kAny}, "[batch, most pages]"));
    Pages& pages = update_.pages;
    if (table.shape[1] * pages.size > kMaxRows) {
      refuse(kName, " has room for more than ", kMaxRows, " tokens in a sequence. Cut off the unused columns.");
    }
    pages.table = {table.data, table.strides[1], table.dtype == DType::int64};
    pages.batch_stride = table.strides[0];
    pages.most = static_cast<int>(table.shape[1]);
    update_.owners = static_cast<int>(table.shape[0]);
  }

  void read_new_rows() {
    Side& fresh = update_.fresh;
    const auto rows = [&](std::string_view name, const OptionalTensor& given, int64_t length, int size) {
      return inputs_.cu_seqlens_k_new
                 ? shaped(name, given, {length, fresh.heads, size}, "[new tokens, key heads, size]")
                 : shaped(name, given, {update_.batch, length, fresh.heads, size},
                          "[batch, new tokens, key heads, size]");
    };
    const TensorView k = rows("k", inputs_.k, kAny, update_.key_dim);
    fresh.rows = static_cast<int>(k.shape[k.rank() - 3]);
    fresh.starts = starts("cu_seqlens_k_new", inputs_.cu_seqlens_k_new);
    update_.k = like_the_cache("k", k);
    update_.v = like_the_cache("v", rows("v", inputs_.v, fresh.rows, update_.value_dim));
  }

  void read_rotary() {
    const TensorView cos =
        floats("rotary_cos", shaped("rotary_cos", inputs_.rotary_cos, {kAny, kAny}, "[positions, pairs]"));
    const TensorView sin = floats(
        "rotary_sin", shaped("rotary_sin", inputs_.rotary_sin, {cos.shape[0], cos.shape[1]}, "rotary_cos's shape"));
    if (cos.shape[1] == 0 || 2 * cos.shape[1] > update_.key_dim) {
      refuse("rotary_cos has ", cos.shape[1], " columns. Give it one for each pair that turns: from 1 to ",
             update_.key_dim / 2, ".");
    }
    update_.rotary = {.cos = {cos.data, cos.dtype, cos.strides[0], cos.strides[1]},
                      .sin = {sin.data, sin.dtype, sin.strides[0], sin.strides[1]},
                      .positions = cos.shape[0],
                      .pairs = static_cast<int>(cos.shape[1]),
                      .interleaved = inputs_.rotary_interleaved,
                      .queries_advance = inputs_.queries_advance,
                      .firsts = inputs_.rotary_seqlens ? list("rotary_seqlens", inputs_.rotary_seqlens) : update_.used};
  }

  const CacheInputs& inputs_;
  Device device_ = view_of("q", inputs_.q).device;
  CacheUpdate update_;
};

void check_sequence(const CacheUpdate& update, int index) {
  switch (update.fault(index)) {
    case CacheFault::owner:
      refuse("cache_batch_idx[", index, "] is ", update.owner(index), ". Use one of the ", update.owners,
             " rows of the cache, or of its page table, counted from 0.");
    case CacheFault::length:
      refuse("cache_seqlens[", index, "] is ", update.used[index], ", and ", extent_of(update.fresh, index).length,
             " tokens are appended, but a sequence has room for ", update.capacity(),
             ". Give the tokens that it holds before the call, and enlarge the cache or its page table if it is full.");
    case CacheFault::left_padding:
      refuse("cache_leftpad[", index, "] is ", update.left_pad(index), ". Use the sequence's first slot, from 0 to ",
             update.end(index), ".");
    case CacheFault::rotary_position:
      refuse("rotary_cos has ", update.rotary.positions, " rows, but sequence ", index, " needs ",
             update.rotated_positions(index), " from position ", update.rotary.firsts[index],
             " on. Give the tables a row for each position.");
    default:
      break;
  }
  if (update.pages.table.data == nullptr || update.is_spare(index)) return;
  const int size = update.pages.size;
  const auto first = static_cast<int>(std::min(update.left_pad(index), update.used[index]));
  for (int slot = first; slot < update.end(index); slot += size - slot % size) {
    if (update.place(index, slot).block >= 0) continue;
    const auto row = static_cast<int>(update.owner(index));
    refuse("entry [", row, ", ", slot / size, "] of the page table is ", page_at(update.pages, row, slot / size),
           ", but k_cache has ", update.pages.count, " pages. Give sequence ", index, " pages for its ",
           update.end(index), " tokens, the new ones included.");
  }
}

/// On the CPU, a fault raises before anything is written.
void check_values(const CacheUpdate& update) {
  check_lengths({"q", {"cu_seqlens_q"}, {"seqused_q"}}, update.queries, update.batch);
  check_lengths({"k", {"cu_seqlens_k_new"}, {}}, update.fresh, update.batch);
  for (int index = 0; index < update.batch; ++index) check_sequence(update, index);
}

reference::DerivedTable derived_table(const CacheInputs& inputs, const CacheUpdate& update) {
  const int tokens = inputs.cache_leftpad ? 1 : update.pages.size;
  const int64_t last = (update.pages.count - 1) * inputs.block_step + (update.pages.size - 1) * inputs.row_step;
  if (inputs.entries * tokens > update.capacity() || last >= kMaxRows) {
    refuse("cache_leftpad is given, but k_cache spans more than ", kMaxRows, " tokens. Split the cache.");
  }
  return {.entries = static_cast<int>(inputs.entries),
          .tokens = tokens,
          .block_step = static_cast<int>(inputs.block_step),
          .row_step = static_cast<int>(inputs.row_step)};
}

Results<3> update_cache(Stack stack) {
  StackReader reader(stack);
  const CacheInputs inputs{reader};
  const CacheReader read(inputs);
  const Device device = read.device();
  CacheUpdate update = read.update();
  update.table = derived_table(inputs, update);
  if (!device.is_gpu()) check_values(update);
  if (inputs.k) {  // a copy-on-write cache gets its own memory
    update.k_cache.data = inputs.k_cache.mutable_data_ptr();
    update.v_cache.data = inputs.v_cache.mutable_data_ptr();
  }

  const CurrentDevice current(device);
  constexpr std::array<int64_t, 1> kNothing{0};
  const Sizes q_shape = update.rotary.pairs > 0 ? view_of("q", inputs.q).shape : kNothing;
  const Result q("the rotated q", {update.q_dtype, q_shape}, device);
  const Result lengths("the lengths", {DType::int32, std::array<int64_t, 1>{update.batch}}, device);
  const Result table("the page table", {DType::int32, std::array<int64_t, 2>{update.batch, inputs.entries}}, device);
  if (update.rotary.pairs > 0) update.rotated_q = rows_of(q.view(), inputs.cu_seqlens_q ? Layout::thd : Layout::bshd);
  update.lengths = static_cast<int*>(lengths.view().data);
  update.table.data = static_cast<int*>(table.view().data);

  Launch launch{{.gpu = device.is_gpu(), .cpu_threads = torch_threads()}, {}, {}, parallel_for_on_torch_threads};
  if (device.is_gpu()) {
    runtime::make_gpu_current(device.index());
    launch.stream = current_stream(device);
  }
  reference::update_cache(update, launch);
  return {q.boxed(), lengths.boxed(), table.boxed()};
}

}  // namespace

// Exported programs store this schema, so only arguments with defaults may be added, at its end.
STABLE_TORCH_LIBRARY_FRAGMENT(clearhead, library) {
  library.def(
      "_update_cache(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor? k, Tensor? v, Tensor cache_seqlens, "
      "Tensor? table, Tensor? cache_batch_idx, Tensor? cache_leftpad, Tensor? cu_seqlens_q, Tensor? seqused_q, "
      "Tensor? cu_seqlens_k_new, Tensor? rotary_cos, Tensor? rotary_sin, Tensor? rotary_seqlens, "
      "bool rotary_interleaved, bool queries_advance, SymInt entries, SymInt block_step, SymInt row_step) "
      "-> (Tensor, Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(clearhead, CompositeExplicitAutograd, library) {
  library.impl("_update_cache", boxed<update_cache>);
}

}  // namespace clearhead::detail::binding
