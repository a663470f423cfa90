#include "core/results.hpp"

#include <algorithm>
#include <cstdint>
#include <limits>

#include "core/text.hpp"
#include "core/views.hpp"

namespace clearhead::detail {
namespace {

DType real_type(const Params& params) {
  return params.dtype == DType::float64 ? DType::float64 : DType::float32;
}

size_t row_statistics_bytes(const Params& params) {
  return 2 * static_cast<size_t>(size_of(real_type(params)));
}

int remainder_pitch(const Params& params) {
  return params.training && size_of(params.dtype) == 2 ? round_up(params.value_dim, kRemainderGroup) : 0;
}

/// The saved memory holds all rows' remainders, and then their statistics.
template <class Tensors>
void place_saved(Tensors& tensors, const Params& params, void* saved) {
  const int pitch = remainder_pitch(params);
  auto* bytes = static_cast<std::uint8_t*>(saved);
  tensors.remainders = {pitch == 0 ? nullptr : bytes, pitch};
  tensors.statistics = bytes + params.row_count() * pitch;
}

bool is_empty(Sizes shape) {
  return std::ranges::find(shape, 0) != shape.end();
}

void check_matches(std::string_view name, const TensorView& tensor, DType dtype, Sizes shape, Device device_of_q) {
  if (!tensor.is(dtype) || !std::ranges::equal(tensor.shape, shape)) {
    refuse(name, " is ", dtype_name(tensor), " ", list_of(tensor.shape), ". Make it ", name_of(dtype), " ",
           list_of(shape), ".");
  }
  check_memory(name, tensor, device_of_q);
}

/// Taken by rising stride, each dimension must step over all the earlier ones.
void check_no_overlap(std::string_view name, const TensorView& tensor) {
  if (is_empty(tensor.shape)) return;
  for (int outer = 0; outer < tensor.rank(); ++outer) {
    if (tensor.shape[outer] == 1) continue;
    int64_t reach = 0;
    for (int inner = 0; inner < tensor.rank(); ++inner) {
      if (inner != outer && tensor.strides[inner] <= tensor.strides[outer]) {
        reach += (tensor.shape[inner] - 1) * tensor.strides[inner];
      }
    }
    if (tensor.strides[outer] <= reach) {
      refuse(name, " has shape ", list_of(tensor.shape), " and strides ", list_of(tensor.strides),
             ", so its elements may overlap. Give a result dense or padded strides.");
    }
  }
}

void check_gradient(std::string_view name, const TensorView& gradient, const TensorView& input) {
  check_matches(name, gradient, input.dtype, input.shape, input.device);
  check_no_overlap(name, gradient);
}

void check_optional_gradient(std::string_view name, const TensorView& gradient, const OptionalView& input) {
  if (!input) refuse(name, " is given, but the problem has no such input. Set the input, or leave this out.");
  check_gradient(name, gradient, *input);
}

void check_saved(const Arguments& arguments, const Params& params, const OutputViews& outputs) {
  check_matches("out", outputs.out, params.dtype, out_spec(arguments).shape(), arguments.q.device);
  check_contiguous("lse", outputs.lse, lse_spec(params), arguments.q.device);
  if ((outputs.statistics == nullptr && params.row_count() > 0) ||
      reinterpret_cast<std::uintptr_t>(outputs.statistics) % row_statistics_bytes(params) != 0) {
    refuse("statistics is at ", outputs.statistics, ". Allocate ", statistics_bytes(params), " bytes, aligned to ",
           row_statistics_bytes(params), ".");
  }
}

}  // namespace

Order memory_order(Sizes strides) {
  const auto size_of_step = [&](int dimension) {
    return strides[dimension] == 0 ? std::numeric_limits<int64_t>::max() : strides[dimension];
  };
  Order order{0, 1, 2, 3};
  const auto leading = std::span(order).first(std::clamp<size_t>(strides.size(), 1, order.size()) - 1);
  // Not stable_sort, which allocates.
  std::ranges::sort(leading, {}, [&](int dimension) { return std::pair(-size_of_step(dimension), dimension); });
  return order;
}

ResultSpec::ResultSpec(DType dtype, Sizes shape, Order order) : dtype_(dtype), rank_(shape.size()) {
  std::ranges::copy(shape, shape_.begin());
  int64_t stride = 1;
  for (size_t place = rank_; place-- > 0;) {
    strides_[order[place]] = stride;
    if (__builtin_mul_overflow(stride, std::max<int64_t>(shape[order[place]], 1), &stride)) {
      refuse("a result of shape ", list_of(shape), " has more than 2^63 elements. Do not expand the bias.");
    }
  }
}

ResultSpec out_spec(const Arguments& arguments) {
  const TensorView& q = arguments.q;
  std::array<int64_t, 4> shape{};
  std::ranges::copy(q.shape, shape.begin());
  shape[q.rank() - 1] = arguments.v.shape.back();
  return {q.dtype, Sizes(shape).first(q.rank()), memory_order(q.strides)};
}

ResultSpec lse_spec(const Params& params) {
  const std::array<int64_t, 3> shape{params.batch, params.queries.heads, params.queries.rows};
  return {real_type(params), Sizes(shape).last(params.packed ? 2 : 3)};
}

ResultSpec statistics_spec(const Params& params) {
  return {DType::int32, std::array{static_cast<int64_t>(statistics_bytes(params) / sizeof(std::int32_t))}};
}

ResultSpec max_logit_spec(const Params& params) {
  return {real_type(params), std::array<int64_t, 1>{params.queries.heads}};
}

ResultSpec gradient_spec(const TensorView& input) {
  return {input.dtype, input.shape, memory_order(input.strides)};
}

size_t statistics_bytes(const Params& params) {
  return static_cast<size_t>(params.row_count()) * (remainder_pitch(params) + row_statistics_bytes(params));
}

void check_contiguous(std::string_view name, const TensorView& tensor, const ResultSpec& spec, Device device_of_q) {
  check_matches(name, tensor, spec.dtype(), spec.shape(), device_of_q);
  if (is_empty(tensor.shape)) return;
  for (int dimension = 0; dimension < tensor.rank(); ++dimension) {
    if (tensor.shape[dimension] != 1 && tensor.strides[dimension] != spec.strides()[dimension]) {
      refuse(name, " has strides ", list_of(tensor.strides), ". Make it contiguous: ", list_of(spec.strides()), ".");
    }
  }
}

ForwardTensors validate_forward(const Arguments& arguments, const Params& params, const OutputViews& outputs) {
  check_saved(arguments, params, outputs);
  check_no_overlap("out", outputs.out);
  if (outputs.max_logit) check_contiguous("max_logit", *outputs.max_logit, max_logit_spec(params), arguments.q.device);
  ForwardTensors tensors{.out = rows_of(outputs.out, arguments.layout),
                         .lse = outputs.lse.data,
                         .max_logit = outputs.max_logit ? outputs.max_logit->data : nullptr};
  place_saved(tensors, params, outputs.statistics);
  return tensors;
}

BackwardTensors validate_backward(const Arguments& arguments, const Params& params, const OutputViews& outputs,
                                  const GradientViews& gradients) {
  if (params.paged()) refuse("page_table is given, and a paged call has no backward. Train on unpaged k and v.");
  check_saved(arguments, params, outputs);
  check_matches("grad_out", gradients.grad_out, params.dtype, outputs.out.shape, arguments.q.device);
  check_gradient("grad_q", gradients.grad_q, arguments.q);
  check_gradient("grad_k", gradients.grad_k, arguments.k);
  check_gradient("grad_v", gradients.grad_v, arguments.v);

  BackwardTensors tensors;
  tensors.out = rows_of(outputs.out, arguments.layout);
  tensors.lse = outputs.lse.data;
  place_saved(tensors, params, outputs.statistics);
  tensors.grad_out = rows_of(gradients.grad_out, arguments.layout);
  tensors.grad_q = rows_of(gradients.grad_q, arguments.layout);
  tensors.grad_k = rows_of(gradients.grad_k, arguments.layout);
  tensors.grad_v = rows_of(gradients.grad_v, arguments.layout);
  if (gradients.grad_lse) {
    check_contiguous("grad_lse", *gradients.grad_lse, lse_spec(params), arguments.q.device);
    tensors.grad_lse = gradients.grad_lse->data;
  }
  if (gradients.grad_bias) {
    check_optional_gradient("grad_bias", *gradients.grad_bias, arguments.bias);
    tensors.grad_bias = score_tensor_of(*gradients.grad_bias);
  }
  if (gradients.grad_sinks) {
    check_optional_gradient("grad_sinks", *gradients.grad_sinks, arguments.sinks);
    tensors.grad_sinks = head_values_of(*gradients.grad_sinks);
  }
  return tensors;
}

}  // namespace clearhead::detail
