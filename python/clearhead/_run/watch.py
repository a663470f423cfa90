"""Sees each pass that Clearhead runs, compiled or not, for the summary and the check."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from clearhead import _attention
from clearhead._call import ambient, observers, table
from clearhead._call.arguments import arguments_of
from clearhead._derivatives.operators import FORWARD_TANGENT
from clearhead._explain import plan_of
from clearhead._masks.lists import lists_in
from clearhead._run import summary
from clearhead._run.kernels import in_front_of

_MOST_REMEMBERED = 4096
_TYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32", torch.float64: "fp64"}
_FEATURES = ("causal", "chunk", "softcap", "dropout", "mask", "bias", "alibi_slopes", "sinks")

_kinds: dict[object, summary.Kind] = {}
_check: Callable[[summary.Kind, table.Arguments, Any], None] | None = None


def _describe(arguments: table.Arguments) -> str:
    paged = arguments["page_table"] is not None
    q = dict(zip(arguments["layout"], arguments["q"].shape, strict=True))
    k, v = (dict(zip("bshd" if paged else arguments["layout"], arguments[name].shape, strict=True)) for name in "kv")

    def pair(first: int, second: int) -> str:
        return str(first) if first == second else f"{first}/{second}"

    words = [_TYPES[arguments["q"].dtype]]
    words += ["packed" if "t" in q else f"batch {q['b']}, length {q['s'] if paged else pair(q['s'], k['s'])}"]
    words += [f"pages of {k['s']}"] if paged else []
    words += [f"heads {pair(q['h'], k['h'])}", f"size {pair(q['d'], v['d'])}"]
    words += [name for name in _FEATURES if isinstance(arguments[name], Tensor) or arguments[name]]
    words += ["Mask"] * (lists_in(arguments) is not None)
    return ", ".join(words + ["window"] * (max(arguments["window_left"], arguments["window_right"]) >= 0))


def _kind_of(key: object, arguments: Callable[[], table.Arguments]) -> summary.Kind:
    if (kind := _kinds.get(key)) is None:
        if len(_kinds) >= _MOST_REMEMBERED:
            _kinds.clear()
        given = arguments()
        kind = _kinds[key] = plan_of(given).backend, _describe(given)
    return kind


def _outline(value: object) -> object:
    return (value.shape, value.dtype, value.device) if isinstance(value, Tensor) else value


def _general(operator: table.Operator, original: Callable[..., Any], *values: Any) -> Any:
    results = original(*values)
    arguments = operator.by_name(values)
    kind = _kind_of(tuple([_outline(arguments[row.name]) for row in table.ROWS]), lambda: arguments)
    if operator is not table.BACKWARD:
        summary.count_served(kind)
    if _check is not None:
        _check(kind, arguments, results[:4] if operator is FORWARD_TANGENT else results)
    return results


def _direct(
    attend: Callable[..., Tensor | None], q: Tensor, k: Tensor, v: Tensor, tensors: tuple[Any, ...],
    options: tuple[Any, ...], window: Any, dropout: float, seed: Any, deterministic: Any, policy: Any, hint: Any,
) -> Tensor | None:  # fmt: skip
    """The direct call has no operator with named arguments. So it is counted here, and a check goes without it."""
    if _check is not None:
        return None
    out = attend(q, k, v, tensors, options, window, dropout, seed, deterministic, policy, hint)
    if out is not None:

        def arguments() -> table.Arguments:
            keywords = dict(zip(_attention._TENSORS + _attention._OPTIONS, tensors + options, strict=True))
            keywords |= {"window": window, "dropout": dropout, "deterministic": deterministic, "policy": policy}
            return arguments_of(q, k, v, keywords | {"max_seqlen_hint": hint}, dry_run=True)

        given = tuple([tensor is None for tensor in tensors]), options, window and tuple(window), dropout, deterministic
        key = q.shape, k.shape, v.shape, out.dtype, out.device, out.requires_grad, given, policy, ambient.in_force()
        summary.count_served(_kind_of(key, arguments))
    return out


@contextlib.contextmanager
def _watching(operator: table.Operator) -> Iterator[None]:
    watcher = functools.partial(_general, operator)
    overload = operator.overload
    with observers.watching(), in_front_of(overload, "CPU", watcher), in_front_of(overload, "CUDA", watcher):
        yield


@contextlib.contextmanager
def counting() -> Iterator[None]:
    attend = _attention._attend
    with _watching(table.FORWARD), _watching(FORWARD_TANGENT):
        _attention._attend, summary.is_on = functools.partial(_direct, attend), True
        try:
            yield
        finally:
            _attention._attend, summary.is_on = attend, False


@contextlib.contextmanager
def checking() -> Iterator[None]:
    global _check
    from clearhead._run.check import Checker

    with _watching(table.BACKWARD):
        _check = Checker().see
        try:
            yield
        finally:
            _check = None
