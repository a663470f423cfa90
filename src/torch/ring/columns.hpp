// Some of a tensor's columns. The ring keeps each key and its value, or their gradients, side by side in one row.
#pragma once

#include <algorithm>
#include <array>

#include "core/arguments.hpp"
#include "core/portable.hpp"
#include "core/text.hpp"

namespace clearhead::detail::binding::ring {

class Columns {
 public:
  Columns(std::string_view name, const TensorView& whole, int64_t first, int64_t count) : whole_(whole) {
    if (whole.shape.empty() || whole.shape.size() > shape_.size() || count < 0 || first + count > whole.shape.back()) {
      refuse(name, " has shape ", list_of(whole.shape), ", which lacks ", count, " columns from ", first, " on.");
    }
    std::ranges::copy(whole.shape, shape_.begin());
    shape_[whole.rank() - 1] = count;
    if (whole.data != nullptr) {
      whole_.data = static_cast<std::byte*>(whole.data) + first * whole.strides.back() * size_of(whole.dtype);
    }
  }

  /// Valid for as long as this object and the whole are.
  TensorView view() const {
    TensorView part = whole_;
    part.shape = Sizes(shape_).first(whole_.shape.size());
    return part;
  }

 private:
  TensorView whole_;
  std::array<int64_t, 4> shape_{};
};

}  // namespace clearhead::detail::binding::ring
