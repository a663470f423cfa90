#include "torch/ring/partials.hpp"

#include "backends/reference/part_sum.hpp"
#include "core/views.hpp"
#include "runtime/gpu.hpp"
#include "torch/ring/columns.hpp"
#include "torch/ring/slices.hpp"

namespace clearhead::detail::binding::ring {
namespace {

using reference::Halves;

/// The sizes that all parts share, taken from one tensor, and the device that they are on.
class Frame {
 public:
  Frame(const TensorView& tensor, Span span, const TokenOrder& order)
      : layout_(order.layout), axes_(axes_of(layout_)), device_(tensor.device) {
    check_rank("the result", tensor.shape, layout_);
    halves_ = {.batch = axes_.batch < 0 ? 1 : static_cast<int>(tensor.shape[axes_.batch]),
               .heads = static_cast<int>(tensor.shape[axes_.heads]),
               .rows = static_cast<int>(tensor.shape[axes_.rows]) * (span == Span::both ? 1 : 2),
               .columns = static_cast<int>(tensor.shape.back())};
    if (const OptionalView view = view_of("places", order.places)) {
      check_contiguous("places", *view, {DType::int64, std::array<int64_t, 1>{halves_.rows}}, device_);
      halves_.places = static_cast<const int64_t*>(view->data);
    }
  }

  const Halves& halves() const { return halves_; }

  Rows checked(const TensorView& part, Span span) const {
    std::array<int64_t, 4> sizes{};
    if (axes_.batch >= 0) sizes[axes_.batch] = halves_.batch;
    sizes[axes_.heads] = halves_.heads;
    sizes[axes_.rows] = halves_.rows_of(span);
    sizes[axes_.rank - 1] = halves_.columns;
    const Sizes shape = Sizes(sizes).first(axes_.rank);
    if (!std::ranges::equal(part.shape, shape) || (halves_.columns > 1 && part.strides.back() != 1)) {
      refuse("a part has shape ", list_of(part.shape), " and strides ", list_of(part.strides), ". Make it ",
             list_of(shape), ", with contiguous columns.");
    }
    check_memory("a part", part, device_);
    return rows_of(part, layout_);
  }

  /// Of a forward in training that has these queries.
  Params params(DType dtype, Span span) const {
    Params params;
    params.dtype = dtype;
    params.packed = axes_.batch < 0;
    params.batch = halves_.batch;
    params.queries.rows = halves_.rows_of(span);
    params.queries.heads = halves_.heads;
    params.value_dim = halves_.columns;
    return params;
  }

  reference::Merge::Part checked(DType dtype, Span span, const Attended& part) const {
    const TensorView out = view_of("out", part.out);
    const TensorView statistics = view_of("statistics", part.statistics);
    checked(out, span);
    const Params sizes = params(dtype, span);
    check_contiguous("statistics", statistics, statistics_spec(sizes), device_);
    Arguments arguments;
    arguments.layout = layout_;
    arguments.q = arguments.v = out;
    return {validate_forward(arguments, sizes, {out, view_of("lse", part.lse), statistics.data, {}}), span};
  }

 private:
  Layout layout_;
  Axes axes_;
  Device device_;
  Halves halves_;
};

Launch launch_on(Device device) {
  if (!device.is_gpu()) return {{.cpu_threads = torch_threads()}, {}, {}, parallel_for_on_torch_threads};
  runtime::make_gpu_current(device.index());
  return {{.gpu = true}, current_stream(device), {}, {}};
}

int64_t bytes_of(const TorchTensor& tensor) {
  return tensor.numel() * static_cast<int64_t>(tensor.element_size());
}

/// Beside parts of 16 bits, others and the total may be float32.
void sum_columns(std::span<const std::pair<Span, TorchTensor>> parts, int64_t first_column, const TensorView& total,
                 const TokenOrder& order) {
  const Frame frame(total, Span::both, order);
  reference::PartSum work;
  work.halves = frame.halves();
  work.dtype = total.dtype;
  std::array<TensorView, reference::kMostParts> views;
  for (const auto& [span, part] : parts) {
    const TensorView& view = views.at(work.part_count++) = view_of("a part", part);
    if (size_of(view.dtype) == 2) work.dtype = view.dtype;
  }
  const auto checked = [&](const TensorView& part, Span span) -> reference::PartSum::Part {
    const bool unrounded = size_of(work.dtype) == 2 && part.is(DType::float32);
    if (!unrounded && !part.is(work.dtype)) {
      refuse("a part has dtype ", dtype_name(part), ". Convert it to ", name_of(work.dtype), ".");
    }
    return {frame.checked(part, span), span, unrounded};
  };
  work.total = checked(total, Span::both);
  for (int index = 0; index < work.part_count; ++index) {
    const Columns columns("a part", views[index], first_column, work.halves.columns);
    work.parts[index] = checked(columns.view(), parts[index].first);
  }
  reference::sum_parts(work, launch_on(total.device));
}

}  // namespace

bool Room::overflows(size_t count, int64_t new_bytes) {
  bytes_ += new_bytes;
  if (count < reference::kMostParts && (count == 1 || bytes_ <= most_bytes_)) return false;
  bytes_ = 0;
  return true;
}

void Outputs::keep(const TorchTensor& q, Span span, const Attended& part) {
  const TensorView queries = view_of("q", q);
  const ResultSpec whole = resized(queries, queries.rank() - 1, columns_);
  const Frame frame(whole.view(nullptr, queries.device), Span::both, order_);
  parts_.push_back(frame.checked(queries.dtype, span, part));
  memory_.insert(memory_.end(), {part.out, part.lse, part.statistics});
}

void Outputs::join_if_full(const TorchTensor& q, int64_t new_bytes) {
  if (!room_.overflows(parts_.size(), new_bytes)) return;
  const Attended joined = merged(q, Span::both);
  parts_.clear();
  memory_.clear();
  keep(q, Span::both, joined);
}

void Outputs::add(const TorchTensor& q, Span span, const Attended& part) {
  keep(q, span, part);
  join_if_full(q, bytes_of(part.out) + bytes_of(part.lse) + bytes_of(part.statistics));
}

void Outputs::add(const TorchTensor& q, const reference::Merge::Part& part, TorchTensor memory) {
  parts_.push_back(part);
  join_if_full(q, bytes_of(memory_.emplace_back(std::move(memory))));
}

Attended Outputs::merged(const TorchTensor& q, Span span) const {
  Arguments arguments;
  arguments.layout = order_.layout;
  arguments.q = view_of("q", q);
  arguments.v.shape = {&columns_, 1};
  const Device device = arguments.q.device;
  const ResultSpec out = out_spec(arguments);
  const Frame frame(out.view(nullptr, device), span, order_);
  reference::Merge work;
  work.dtype = arguments.q.dtype;
  work.halves = frame.halves();
  const Params sizes = frame.params(work.dtype, span);
  Attended result{allocate("out", out, device), allocate("lse", lse_spec(sizes), device),
                  allocate("the row statistics", statistics_spec(sizes), device)};
  work.merged = frame.checked(work.dtype, span, result);
  for (const reference::Merge::Part& part : parts_) work.parts[work.part_count++] = part;
  reference::merge(work, launch_on(device));
  return result;
}

void Gradients::add(Span span, TorchTensor part) {
  const int64_t bytes = bytes_of(part);
  parts_.emplace_back(span, std::move(part));
  if (!room_.overflows(parts_.size(), bytes)) return;
  if (!running_) {
    TensorView like = view_of("a part", parts_.back().second);
    check_rank("a part", like.shape, order_.layout);
    if (size_of(like.dtype) == 2) like.dtype = DType::float32;
    const int axis = axes_of(order_.layout).rows;
    const ResultSpec spec = resized(like, axis, like.shape[axis] * (span == Span::both ? 1 : 2));
    running_ = allocate("the gradients' sum", spec, like.device);
  }
  sum_into(view_of("the gradients' sum", *running_), 0);
  parts_ = {{Span::both, *running_}};
}

void Gradients::sum_into(const TensorView& total, int64_t first_column) const {
  sum_columns(parts_, first_column, total, order_);
}

void write_sum(std::span<const TorchTensor> parts, const TensorView& total, Layout layout) {
  std::vector<std::pair<Span, TorchTensor>> whole;
  whole.reserve(parts.size());
  for (const TorchTensor& part : parts) whole.emplace_back(Span::both, part);
  sum_columns(whole, 0, total, {layout, {}});
}

void write_zeros(const TensorView& tensor) {
  reference::PartSum nothing;
  nothing.dtype = DType::float32;
  nothing.halves = {.batch = 1, .heads = 1, .rows = 1, .columns = 1};
  for (const int64_t size : tensor.shape) nothing.halves.columns *= static_cast<int>(size);
  nothing.total.rows.data = tensor.data;
  reference::sum_parts(nothing, launch_on(tensor.device));
}

}  // namespace clearhead::detail::binding::ring
