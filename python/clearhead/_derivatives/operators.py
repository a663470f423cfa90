"""The operators of src/torch/tangent_call.cpp: what each returns, and its results and cost for traced calls."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from clearhead._call import costs, shapes
from clearhead._call.operators import library
from clearhead._call.table import BACKWARD, DIFFERENTIABLE, FORWARD, Arguments, Operator

TANGENTS = tuple(f"tangent_{name}" for name in DIFFERENTIABLE)
FIRST_TANGENTS = tuple(f"first_{name}" for name in DIFFERENTIABLE)
GRADS = ("grad_out", "grad_lse")
GRAD_TANGENTS = tuple(f"tangent_{name}" for name in GRADS)
_WANTS = ("with_queries", "with_keys", "with_bias", "with_sinks", "with_out")


def _operator(name: str, *own: str) -> Operator:
    """Only the names and their order matter here."""
    return Operator(name, ", ".join(f"Any {parameter}" for parameter in own))


DIFFERENTIABLE_BACKWARD = Operator("differentiable_backward", of_backward=True)
FORWARD_TANGENT = _operator("forward_tangent", *TANGENTS)
BACKWARD_TANGENT = _operator("backward_tangent", *TANGENTS, *GRADS, *GRAD_TANGENTS, *_WANTS)
SECOND_TANGENT = _operator("second_tangent", *TANGENTS, *FIRST_TANGENTS)

Likes = tuple[str | None, ...]  # for each result, the tensor whose shape it has; None if it is empty for want of one


def _of_forward(arguments: Arguments) -> Likes:
    return "out", "lse", "statistics", "max_logit" if arguments["with_max_logit"] else None


def _of_backward(arguments: Arguments) -> Likes:
    wants = (arguments.get(f"with_{kind}", True) for kind in ("queries", "keys", "keys", "bias", "sinks"))
    return tuple(
        name if want and arguments[name] is not None else None for name, want in zip(DIFFERENTIABLE, wants, strict=True)
    )


RESULTS: dict[Operator, Callable[[Arguments], Likes]] = {
    FORWARD: _of_forward,
    BACKWARD: _of_backward,
    DIFFERENTIABLE_BACKWARD: _of_backward,
    FORWARD_TANGENT: lambda arguments: (*_of_forward(arguments), "out", "lse"),
    BACKWARD_TANGENT: lambda arguments: (
        *_of_backward(arguments),
        *(("out", "lse") if arguments["with_out"] else (None, None)),
    ),
    SECOND_TANGENT: lambda _: ("out", "lse"),
}


def _declare(operator: Operator, with_keys: int, with_values: int) -> None:
    def traced(*values: Any) -> tuple[Tensor, ...]:
        arguments = operator.by_name(values)
        return tuple(shapes.empty_like_named(arguments, like) for like in RESULTS[operator](arguments))

    torch.library.register_fake(operator.overload, traced, lib=library)
    costs.declare_products(operator, with_keys, with_values, costs.scores)


_declare(DIFFERENTIABLE_BACKWARD, 3, 2)
_declare(FORWARD_TANGENT, 3, 3)
_declare(BACKWARD_TANGENT, 7, 5)
_declare(SECOND_TANGENT, 7, 3)
costs.declare_compute_intensive(FORWARD_TANGENT)
