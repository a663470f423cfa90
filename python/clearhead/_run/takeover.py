"""Sends a Python function's calls to a drop-in, under every name that the function has been imported by."""

import contextlib
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from clearhead._call.torch_private import forget_signature
from clearhead._run import summary

Function = Callable[..., Any]


def reason_of_context() -> str | None:
    """Why PyTorch's own attention has to run here, whatever the arguments."""
    if torch.compiler.is_exporting():
        return "an exported program keeps the original operator"
    return None


def _trampoline(*args: Any, _clearhead_route: Function, **kwargs: Any) -> Any:
    return _clearhead_route(*args, **kwargs)


def _route(name: str, drop_in: Function, original: Function) -> Function:
    def route(*args: Any, **kwargs: Any) -> Any:
        traced = torch.compiler.is_dynamo_compiling()
        reason = None if traced else reason_of_context()
        if reason is None:
            try:
                return drop_in(*args, **kwargs)
            except (TypeError, ValueError) as refusal:
                reason = refusal.args[0]
        result = original(*args, **kwargs)
        summary.count_left(name, reason, traced)
        return result

    return route


@contextlib.contextmanager
def taken_over(function: Any, drop_in: Function) -> Iterator[None]:
    """Replaces the code of a function that has no closure. What the drop-in refuses runs on the original code."""
    before = function.__code__, function.__defaults__, function.__kwdefaults__
    original = types.FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    function.__signature__ = inspect.signature(function)  # frameworks choose their arguments by it
    function.__kwdefaults__ = {"_clearhead_route": _route(function.__name__, drop_in, original)}
    function.__code__, function.__defaults__ = _trampoline.__code__, None
    forget_signature(function)
    try:
        yield
    finally:
        function.__code__, function.__defaults__, function.__kwdefaults__ = before
        del function.__signature__
        forget_signature(function)
