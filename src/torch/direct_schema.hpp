// The arguments of the direct operators, and of the autograd node around them.
#pragma once

#include <string_view>

namespace clearhead::detail::binding {

inline constexpr std::string_view kDirectSchema = "Tensor options, Tensor q, Tensor k, Tensor v";

/// Only the overloads named "with_extras" take these, since even an absent argument costs time.
inline constexpr std::string_view kExtraSchema =
    "int max_seqlen_hint, Tensor? cu_seqlens_q, Tensor? cu_seqlens_kv, Tensor? lengths_q, Tensor? lengths_kv, "
    "Tensor? mask, Tensor? seed";

}  // namespace clearhead::detail::binding
