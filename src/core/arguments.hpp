// A call as the user made it, before any check. Both the C++ interface and the PyTorch binding fill these in.
#pragma once

#include <iterator>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

#include "clearhead/tensor.hpp"
#include "core/portable.hpp"

namespace clearhead::detail {

using Sizes = std::span<const int64_t>;

/// Borrows its shape and strides.
struct TensorView {
  void* data = nullptr;
  DType dtype = DType::float32;
  Device device;
  Sizes shape;
  Sizes strides;
  std::string_view foreign_dtype{};  // the name of a type that DType lacks; `dtype` then means nothing

  int rank() const { return static_cast<int>(shape.size()); }
  bool is(DType type) const { return foreign_dtype.empty() && dtype == type; }

  /// 0 for a dimension of one element, whose stride is arbitrary and should not look misaligned.
  int64_t stride(int dimension) const { return shape[dimension] == 1 ? 0 : strides[dimension]; }
};

using OptionalView = std::optional<TensorView>;

/// The argument table: name, type, default and role. The operators' schemas, both call paths, the saved tensors, the
/// captures and the context-parallel operators all follow from it.
///
/// A PROBLEM row is a member of Arguments. A PLANNER row only steers the choice of backend. The roles:
///   differentiable  a tensor that gets a gradient
///   constant        a tensor that gets none
///   integers        a small tensor whose values a capture always lists
///   option          a plain value that the caller gives
///   context         a plain value that follows from the circumstances of the call
///
/// Exported programs store these names and this order, and leave out later rows that have their defaults. So a new row
/// goes last, its default means "as before", and no released row ever changes. A new PROBLEM row is also a feature of
/// its name, which every kernel family refuses until its row in planner/families.cpp lists it.
// clang-format off
#define CLEARHEAD_ARGUMENTS(PROBLEM, PLANNER)                                                      \
  PROBLEM(q,                     TensorView,                 {},                  differentiable)  \
  PROBLEM(k,                     TensorView,                 {},                  differentiable)  \
  PROBLEM(v,                     TensorView,                 {},                  differentiable)  \
  PROBLEM(bias,                  OptionalView,               {},                  differentiable)  \
  PROBLEM(sinks,                 OptionalView,               {},                  differentiable)  \
  PROBLEM(cu_seqlens_q,          OptionalView,               {},                  integers)        \
  PROBLEM(cu_seqlens_kv,         OptionalView,               {},                  integers)        \
  PROBLEM(lengths_q,             OptionalView,               {},                  integers)        \
  PROBLEM(lengths_kv,            OptionalView,               {},                  integers)        \
  PROBLEM(mask,                  OptionalView,               {},                  constant)        \
  PROBLEM(alibi_slopes,          OptionalView,               {},                  constant)        \
  PROBLEM(seed,                  OptionalView,               {},                  integers)        \
  PROBLEM(layout,                Layout,                     Layout::bshd,        option)          \
  PROBLEM(causal,                bool,                       false,               option)          \
  PROBLEM(window_left,           int64_t,                    -1,                  option)          \
  PROBLEM(window_right,          int64_t,                    -1,                  option)          \
  PROBLEM(chunk,                 std::optional<int64_t>,     {},                  option)          \
  PROBLEM(align,                 Align,                      Align::bottom_right, option)          \
  PROBLEM(scale,                 std::optional<double>,      {},                  option)          \
  PROBLEM(softcap,               std::optional<double>,      {},                  option)          \
  PROBLEM(dropout,               double,                     0,                   option)          \
  PROBLEM(head_offset,           int64_t,                    0,                   option)          \
  PROBLEM(sequence_offset,       int64_t,                    0,                   option)          \
  PROBLEM(deterministic,         bool,                       false,               option)          \
  PLANNER(backend,               std::optional<std::string>, {},                  option)          \
  PLANNER(with_max_logit,        bool,                       false,               option)          \
  PROBLEM(placements,            OptionalView,               {},                  integers)        \
  PLANNER(policy,                std::string,                {},                  context)         \
  PROBLEM(max_seqlen_hint,       int64_t,                    0,                   option)          \
  PROBLEM(spare_multiprocessors, int64_t,                    0,                   option)          \
  PROBLEM(training,              bool,                       true,                context)         \
  PLANNER(compiled,              bool,                       false,               context)         \
  PROBLEM(mask_ranges,           OptionalView,               {},                  constant)        \
  PROBLEM(mask_blocks,           OptionalView,               {},                  constant)        \
  PROBLEM(mask_cuts,             OptionalView,               {},                  constant)        \
  PROBLEM(mask_patterns,         OptionalView,               {},                  constant)        \
  PROBLEM(mask_block_queries,    int64_t,                    1,                   option)          \
  PROBLEM(mask_block_keys,       int64_t,                    1,                   option)          \
  PROBLEM(page_table,            OptionalView,               {},                  integers)        \
  PROBLEM(values_are_keys,       bool,                       false,               context)
// clang-format on

/// The rows that the first release had, which every exported program gives.
inline constexpr size_t kFirstReleaseArguments = 32;

#define CLEARHEAD_AS_ONE(name, Type, initial, role) 1,
inline constexpr size_t kArgumentCount = std::size({CLEARHEAD_ARGUMENTS(CLEARHEAD_AS_ONE, CLEARHEAD_AS_ONE)});

#define CLEARHEAD_AS_MEMBER(name, Type, initial, role) Type name = initial;
#define CLEARHEAD_LEFT_OUT(name, Type, initial, role)

/// `placements` and `spare_multiprocessors` are for a piece of a problem that is split among devices.
/// `values_are_keys` says that only grad_k + grad_v matters, so that a backward may divide that sum as it likes.
struct Arguments {
  CLEARHEAD_ARGUMENTS(CLEARHEAD_AS_MEMBER, CLEARHEAD_LEFT_OUT)
};

/// Calls visit(name, pointer to the member) for each PROBLEM row from the table's place `first` on.
template <class Visit>
constexpr void for_each_row_from(size_t first, Visit visit) {
  size_t place = 0;
  const auto reach = [&](std::string_view name, auto member) {
    if (place++ >= first) visit(name, member);
  };
#define CLEARHEAD_AS_REACHED(name, Type, initial, role) reach(#name, &Arguments::name);
#define CLEARHEAD_AS_PASSED(name, Type, initial, role) ++place;
  CLEARHEAD_ARGUMENTS(CLEARHEAD_AS_REACHED, CLEARHEAD_AS_PASSED)
}

template <class T>
inline constexpr bool kIsTensor = std::is_same_v<T, TensorView> || std::is_same_v<T, OptionalView>;

inline constexpr Arguments kDefaultArguments;

template <class T>
constexpr bool differs_from_default(const Arguments& arguments, T Arguments::*member) {
  if constexpr (kIsTensor<T>) {
    return OptionalView(arguments.*member).has_value();
  } else {
    return arguments.*member != kDefaultArguments.*member;
  }
}

struct OutputViews {
  TensorView out;
  TensorView lse;
  void* statistics = nullptr;
  OptionalView max_logit;
};

struct GradientViews {
  TensorView grad_out;
  OptionalView grad_lse;
  TensorView grad_q;
  TensorView grad_k;
  TensorView grad_v;
  OptionalView grad_bias;
  OptionalView grad_sinks;
};

}  // namespace clearhead::detail
