// torch.ops.clearhead._merge and _sum_parts, with which ring attention joins the results of its pieces.
#include "backends/reference/merge.hpp"
#include "backends/reference/part_sum.hpp"
#include "core/views.hpp"
#include "runtime/gpu.hpp"
#include "torch/columns.hpp"
#include "torch/pass.hpp"
#include "torch/stack.hpp"

namespace clearhead::detail::binding {
namespace {

using reference::Halves;
using reference::Span;
using Tensors = std::vector<TorchTensor>;

Span span_of(int64_t number) {
  if (number < 0 || number > static_cast<int64_t>(Span::both)) refuse("a span is ", number, ". Use 0, 1 or 2.");
  return static_cast<Span>(number);
}

int count_parts(std::initializer_list<size_t> counts) {
  const auto [least, most] = std::minmax(counts);
  if (least != most || least == 0 || most > reference::kMostParts) {
    refuse("the lists of parts have ", least, " to ", most, " entries. Give each the same number, from 1 to ",
           reference::kMostParts, ".");
  }
  return static_cast<int>(most);
}

/// The sizes that all parts share, taken from one tensor, and the device that they are on.
class Frame {
 public:
  Frame(const TensorView& tensor, Span span, Layout layout, const OptionalTensor& places)
      : layout_(layout), axes_(axes_of(layout)), device_(tensor.device), current_(device_) {
    check_rank("the result", tensor.shape, layout);
    halves_ = {.batch = axes_.batch < 0 ? 1 : static_cast<int>(tensor.shape[axes_.batch]),
               .heads = static_cast<int>(tensor.shape[axes_.heads]),
               .rows = static_cast<int>(tensor.shape[axes_.rows]) * (span == Span::both ? 1 : 2),
               .columns = static_cast<int>(tensor.shape.back())};
    if (const OptionalView view = view_of("places", places)) {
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

  reference::Merge::Part checked(DType dtype, Span span, const TensorView& out, const TensorView& lse,
                                 const TensorView& statistics) const {
    checked(out, span);
    const Params sizes = params(dtype, span);
    check_contiguous("statistics", statistics, statistics_spec(sizes), device_);
    Arguments arguments;
    arguments.layout = layout_;
    arguments.q = arguments.v = out;
    return {validate_forward(arguments, sizes, {out, lse, statistics.data, {}}), span};
  }

  Launch launch() const {
    Launch launch{{.gpu = device_.is_gpu(), .cpu_threads = torch_threads()}, {}, {}, parallel_for_on_torch_threads};
    if (device_.is_gpu()) {
      runtime::make_gpu_current(device_.index());
      launch.stream = current_stream(device_);
    }
    return launch;
  }

 private:
  Layout layout_;
  Axes axes_;
  Device device_;
  CurrentDevice current_;
  Halves halves_;
};

/// Returns what one forward of `q`, which holds `span`, would have returned over all the parts' keys.
Results<3> merge(Stack stack) {
  StackReader reader(stack);
  const auto outs = reader.take<Tensors>();
  const auto lses = reader.take<Tensors>();
  const auto saved = reader.take<Tensors>();
  const auto spans = reader.take<std::vector<int64_t>>();
  const auto places = reader.take<OptionalTensor>();
  const auto layout_name = reader.take<std::string>();
  const auto q = reader.take<TorchTensor>();
  const Span span = span_of(reader.take<int64_t>());

  reference::Merge work;
  work.part_count = count_parts({outs.size(), lses.size(), saved.size(), spans.size()});
  Arguments arguments;
  arguments.layout = parse_layout(layout_name);
  arguments.q = view_of("q", q);
  arguments.v = view_of("out", outs.front());
  check_rank("q", arguments.q.shape, arguments.layout);
  check_rank("out", arguments.v.shape, arguments.layout);
  const Device device = arguments.q.device;
  const Result out("out", out_spec(arguments), device);
  const Frame frame(out.view(), span, arguments.layout, places);
  work.dtype = arguments.q.dtype;
  work.halves = frame.halves();
  const Params sizes = frame.params(work.dtype, span);
  const Result lse("lse", lse_spec(sizes), device);
  const Result statistics("the row statistics", statistics_spec(sizes), device);
  work.merged = frame.checked(work.dtype, span, out.view(), lse.view(), statistics.view());
  for (int index = 0; index < work.part_count; ++index) {
    work.parts[index] = frame.checked(work.dtype, span_of(spans[index]), view_of("out", outs[index]),
                                      view_of("lse", lses[index]), view_of("statistics", saved[index]));
  }
  reference::merge(work, frame.launch());
  return {out.boxed(), lse.boxed(), statistics.boxed()};
}

/// Beside parts of 16 bits, others and the total may be float32.
void sum_columns(std::span<const TensorView> parts, std::span<const int64_t> spans, int64_t first_column,
                 const TensorView& total, const Frame& frame) {
  reference::PartSum work;
  work.part_count = count_parts({parts.size(), spans.size()});
  work.halves = frame.halves();
  work.dtype = total.dtype;
  for (const TensorView& part : parts) {
    if (size_of(part.dtype) == 2) work.dtype = part.dtype;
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
    const Columns columns("a part", parts[index], first_column, work.halves.columns);
    work.parts[index] = checked(columns.view(), span_of(spans[index]));
  }
  reference::sum_parts(work, frame.launch());
}

/// Each total takes the parts' next columns.
Results<0> sum_parts(Stack stack) {
  StackReader reader(stack);
  const auto parts = reader.take<Tensors>();
  const auto spans = reader.take<std::vector<int64_t>>();
  const auto places = reader.take<OptionalTensor>();
  const auto layout_name = reader.take<std::string>();
  const auto totals = reader.take<Tensors>();

  std::vector<TensorView> views;
  views.reserve(parts.size());
  for (const TorchTensor& part : parts) views.push_back(view_of("a part", part));
  int64_t first_column = 0;
  for (const TorchTensor& total : totals) {
    const TensorView view = view_of("a total", total);
    sum_columns(views, spans, first_column, view, Frame(view, Span::both, parse_layout(layout_name), places));
    first_column += view.shape.back();
  }
  return {};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(clearhead, library) {
  library.def(
      "_merge(Tensor[] outs, Tensor[] lses, Tensor[] statistics, int[] spans, Tensor? places, str layout, Tensor q, "
      "int span) -> (Tensor, Tensor, Tensor)");
  library.def("_sum_parts(Tensor[] parts, int[] spans, Tensor? places, str layout, Tensor(a!)[] totals) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(clearhead, CompositeExplicitAutograd, library) {
  library.impl("_merge", boxed<merge>);
  library.impl("_sum_parts", boxed<sum_parts>);
}

}  // namespace clearhead::detail::binding
