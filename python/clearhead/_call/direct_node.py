"""Autograd for the direct operators. The node is in C++ if that was compiled for this very PyTorch, else in Python."""

import functools
import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from clearhead._call.node import ONE_DEVICE
from clearhead._call.observers import observed
from clearhead._call.operators import library, node_binary, raise_with_type, typed_error
from clearhead._call.table import DEFAULTS, DIFFERENTIABLE, OPTIONAL_TENSORS, Arguments
from clearhead._call.torch_private import without_torch_function

_OVERLOADS = [f"with_{extras}" for extras in range(len(OPTIONAL_TENSORS) + 1)]  # see src/torch/direct_schema.hpp
_USUAL = 3  # q, k and v


def _overloads(name: str) -> list[Callable[..., Any]]:
    """By the number of optional tensors. They only ever get plain ones, while no mode is open."""
    return [without_torch_function(getattr(getattr(torch.ops.clearhead, name), overload)) for overload in _OVERLOADS]


def _without_autograd(name: str) -> list[Callable[..., Any]]:
    for overload in _OVERLOADS:
        library.impl(f"{name}.{overload}", torch.library.fallthrough_kernel, "Autograd")
    return _overloads(name)


INFERENCE = _without_autograd("_direct_inference")
_FORWARD = _without_autograd("_direct_forward")
_BACKWARD = _without_autograd("_direct_backward")


class Node(NamedTuple):
    """`recorder` takes the packed options, the arguments that they hold and the names of the given tensors.

    It returns a function from those tensors to the output. After any optional ones, it takes the hint.
    """

    language: str
    recorder: Callable[[Tensor, Arguments, tuple[str, ...]], Callable[..., Tensor]]


def _general_backward(options: Arguments, names: Any, grad_out: Tensor, out: Tensor, saved: Tensor, *given: Any) -> Any:
    arguments: Arguments = DEFAULTS | options
    arguments.update(zip((*names, "max_seqlen_hint"), given, strict=False))
    q, layout = arguments["q"], arguments["layout"]
    rows = [q.shape[layout.index(axis)] for axis in ("ht" if layout == "thd" else "bhs")]
    real = torch.promote_types(q.dtype, torch.float32)
    statistics, lse = saved.tensor_split([len(saved) - math.prod(rows) * real.itemsize // saved.itemsize])
    arguments |= {"out": out, "lse": lse.view(real).view(rows), "statistics": statistics}
    arguments |= {"grad_out": grad_out, "grad_lse": None} | {f"with_{name}": False for name in DIFFERENTIABLE}
    return ONE_DEVICE.differentiate(arguments)[:_USUAL]


class _DirectAttention(torch.autograd.Function):
    """Each input costs time, so `rest` holds the packed options, their general form, optional tensors and hint."""

    @staticmethod
    def forward(ctx: Any, rest: tuple[Any, ...], q: Tensor, k: Tensor, v: Tensor) -> Any:
        packed, general, extras, hint = rest
        if extras:
            out, saved = _FORWARD[len(extras)](packed, q, k, v, *extras, hint)
            ctx.save_for_backward(out, saved, q, k, v, *extras)
            ctx.rest = packed, general, (), hint
        else:
            out, saved = _FORWARD[0](packed, q, k, v)
            ctx.save_for_backward(out, saved, q, k, v)
            ctx.rest = rest
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Any:
        out, saved, q, k, v, *extras = ctx.saved_tensors
        packed, general, _, hint = ctx.rest
        if is_dynamo_compiling() or observed() or type(grad_out) is not Tensor or is_grad_enabled():
            return None, *_general_backward(*general, grad_out, out, saved, q, k, v, *extras, hint)
        try:
            if extras:
                dq, dk, dv = _BACKWARD[len(extras)](grad_out, out, saved, packed, q, k, v, *extras, hint)
            else:
                dq, dk, dv = _BACKWARD[0](grad_out, out, saved, packed, q, k, v)
        except RuntimeError as error:
            raise_with_type(error)
        return None, dq, dk, dv


# Function.apply only adds checks for functorch, which is ruled out.
_apply = super(torch.autograd.Function, _DirectAttention).apply  # type: ignore[misc]


def _record_in_python(packed: Tensor, options: Arguments, names: tuple[str, ...]) -> Callable[..., Tensor]:
    general = options, names
    if len(names) > _USUAL:
        return lambda q, k, v, *extras_and_hint: _apply(
            (packed, general, extras_and_hint[:-1], extras_and_hint[-1]), q, k, v
        )
    return functools.partial(_apply, (packed, general, (), 0))


IN_PYTHON = Node("Python", _record_in_python)


def _general_backward_from_text(
    options_text: str, grad_out: Tensor, out: Tensor, saved: Tensor, packed: Tensor, *given: Any
) -> Any:
    options, names = json.loads(options_text)
    return _general_backward(options, names, grad_out, out, saved, *given)


def _raise_with_type(message: str) -> None:
    """Returns if the error has its right type already."""
    if error := typed_error(message):
        raise error


def _load_compiled() -> Node | None:
    try:
        torch.ops.load_library(str(node_binary()))
    except OSError:
        return None
    for overload in _OVERLOADS:
        for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):  # or vmap would loop over it
            library.impl(f"_general_backward.{overload}", _general_backward_from_text, key)
    library.impl("_raise_with_type", _raise_with_type, "CompositeImplicitAutograd")
    record = _overloads("_recorded_forward")

    def recorder(packed: Tensor, options: Arguments, names: tuple[str, ...]) -> Callable[..., Tensor]:
        changed = {name: value for name, value in options.items() if value != DEFAULTS[name]}
        return functools.partial(record[len(names) - _USUAL], json.dumps([changed, names]), packed)

    return Node("C++", recorder)


in_use = _load_compiled() or IN_PYTHON
