// The tensors of the passes that differentiate along a direction.
#pragma once

#include "core/params.hpp"

namespace clearhead::detail {

/// The tangents of the differentiable inputs. An absent one is zero.
struct Direction {
  Rows q;
  Rows k;
  Rows v;
  ScoreTensor bias;
  HeadValues sinks;
};

/// The tangents of a backward's results, shaped as in BackwardTensors.
struct GradientTangents {
  Rows q;
  Rows k;  // present exactly if v is
  Rows v;
  ScoreTensor bias;
  HeadValues sinks;
};

enum class TangentOf : std::uint8_t { forward, backward, tangent };

/// A result is computed if its pointer is not null. Values of the LSE's shape are Real, by row_index.
struct TangentTensors {
  TangentOf of = TangentOf::forward;
  Direction along;
  Rows out_tangent;
  void* lse_tangent = nullptr;

  /// Of the forward: its own results, for kernels that write them on the way.
  ForwardTensors forward;

  // Of the backward. Only grad_out is required.
  Rows grad_out;
  Rows grad_out_tangent;
  const void* grad_lse = nullptr;
  const void* grad_lse_tangent = nullptr;
  GradientTangents gradients;

  /// Of a tangent: the direction of that one, which is held constant. The results are then second derivatives.
  Direction first;
};

}  // namespace clearhead::detail
