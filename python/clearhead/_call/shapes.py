"""The general operators' results for traced calls, whose sizes may be symbols."""

import math

import torch
from torch import Tensor

from clearhead._call.operators import call, library
from clearhead._call.table import BACKWARD, DIFFERENTIABLE, FORWARD, TENSORS, Arguments


def empty_in_order_of(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Ranks stand in for the symbolic strides. Each comparison becomes a guard of the traced graph."""
    leading = tensor.stride()[:-1]
    ranks = [sum(bool(stride > other) for other in (0, *leading)) for stride in leading]
    order = call(torch.ops.clearhead._memory_order, [*ranks, 1][: tensor.dim()])
    return torch.empty_permuted(shape, order, dtype=tensor.dtype, device=tensor.device)


def empty_statistics(arguments: Arguments, rows: int) -> Tensor:
    """It follows statistics_spec in src/core/results.cpp. There dropout counts as training, and paging never does."""
    q, training = (
        arguments["q"],
        (arguments["training"] or arguments["dropout"] > 0) and arguments["page_table"] is None,
    )
    remainder_words = (arguments["v"].shape[-1] + 31) // 32 * 8 if training and q.dtype.itemsize == 2 else 0
    statistics: Tensor = q.new_empty(
        rows * (remainder_words + (4 if q.dtype == torch.float64 else 2)), dtype=torch.int32
    )
    return statistics


def _nothing(q: Tensor) -> Tensor:
    return q.new_empty(0, dtype=torch.float32)


def empty_like_named(arguments: Arguments, name: str | None) -> Tensor:
    """A result of the forward, the gradient of an input, or for None what stands for an absent result."""
    q: Tensor = arguments["q"]
    if name is None:
        return _nothing(q)
    if name in DIFFERENTIABLE:
        return empty_in_order_of(arguments[name], arguments[name].shape)
    rows = [q.shape[axis] for axis in call(torch.ops.clearhead._lse_axes, arguments["layout"], q.dim())]
    if name == "out":
        return empty_in_order_of(q, (*q.shape[:-1], arguments["v"].shape[-1]))
    if name == "statistics":
        return empty_statistics(arguments, math.prod(rows))
    return q.new_empty(rows if name == "lse" else rows[-2], dtype=torch.promote_types(q.dtype, torch.float32))


def _traced_forward(arguments: Arguments) -> tuple[Tensor, ...]:
    q = arguments["q"]
    for name in TENSORS:
        # One meta tensor sends a real call here, where it would get uninitialised results.
        if arguments[name] is not None and arguments[name].is_meta and not q.is_meta:
            keyword = "mask" if name.startswith("mask_") else name
            raise ValueError(f"clearhead: {keyword} is on meta, but q is on {q.device}. Move it there.")
    names = ("out", "lse", "statistics", "max_logit" if arguments["with_max_logit"] else None)
    return tuple(empty_like_named(arguments, name) for name in names)


def _traced_backward(arguments: Arguments) -> tuple[Tensor, ...]:
    inputs = (arguments[name] if arguments.get(f"with_{name}", True) else None for name in DIFFERENTIABLE)
    return tuple(_nothing(arguments["q"]) if x is None else empty_in_order_of(x, x.shape) for x in inputs)


def register() -> None:
    torch.library.register_fake(FORWARD.overload, lambda *values: _traced_forward(FORWARD.by_name(values)), lib=library)
    torch.library.register_fake(
        BACKWARD.overload, lambda *values: _traced_backward(BACKWARD.by_name(values)), lib=library
    )
