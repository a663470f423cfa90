// What the source files of the public C++ interface share.
#pragma once

#include <algorithm>
#include <array>
#include <map>
#include <memory>

#include "clearhead/mask.hpp"
#include "core/arguments.hpp"

// A nested type would otherwise be exported with its class.
#define CLEARHEAD_HIDDEN __attribute__((visibility("hidden")))

namespace clearhead {
namespace detail::runtime {

inline std::vector<std::int64_t> contiguous_strides(const std::vector<std::int64_t>& shape) {
  std::vector<std::int64_t> strides(shape.size());
  std::uint64_t stride = 1;  // unsigned, since the sizes are not checked yet
  for (size_t dimension = shape.size(); dimension-- > 0;) {
    strides[dimension] = static_cast<std::int64_t>(stride);
    stride *= std::max<std::int64_t>(shape[dimension], 1);
  }
  return strides;
}

/// Keeps the caller's descriptions alive for the views that borrow from them. Copies share them.
class Holder {
 public:
  TensorView hold(std::string_view name, Tensor tensor) {
    if (tensor.strides.empty()) tensor.strides = contiguous_strides(tensor.shape);
    const auto& held = held_[name] = std::make_shared<const Tensor>(std::move(tensor));
    return {const_cast<void*>(held->data), held->dtype, held->device, held->shape, held->strides};
  }

 private:
  std::map<std::string_view, std::shared_ptr<const Tensor>> held_;
};

/// Throws unless work for the tensor `name` on `device` can be queued on `stream` from this thread.
void check_stream(std::string_view name, Device device, void* stream);

}  // namespace detail::runtime

struct CLEARHEAD_HIDDEN Mask::State {
  detail::runtime::Holder holder;
  detail::Arguments rows;                            // only those of a Mask are set
  std::optional<std::array<std::int64_t, 2>> sizes;  // the queries and keys, where the lists' shape does not tell
};

}  // namespace clearhead
