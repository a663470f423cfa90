"""Whether anything traces, intercepts or transforms the calls on this thread. That has to see the general operators."""

import contextlib
from collections.abc import Iterator

from clearhead._call.torch_private import (
    are_functorch_transforms_active,
    dual_level,
    has,
    is_torch_function_mode_enabled,
    is_tracing,
    len_torch_dispatch_stack,
)

# Without any of the names that the direct call uses, every call goes the general way.
_always = not has(
    *("are_functorch_transforms_active", "dual_level", "is_torch_function_mode_enabled", "is_tracing"),
    *("len_torch_dispatch_stack", "get_deterministic_algorithms", "is_any_autocast_enabled"),
    "top_saved_tensors_default_hooks",
)
_KNOWS_TRANSFORMS = has("are_functorch_transforms_active", "dual_level")
_watchers = 0


def is_torch_func_active() -> bool:
    return _KNOWS_TRANSFORMS and bool(are_functorch_transforms_active())


def is_dual_level_open() -> bool:
    return _KNOWS_TRANSFORMS and bool(dual_level() >= 0)


def is_transformed() -> bool:
    """By either of those two."""
    return _KNOWS_TRANSFORMS and bool(are_functorch_transforms_active() or dual_level() >= 0)


def observe_always() -> None:
    """For whatever has to see every call of torch.ops.clearhead.forward and backward."""
    global _always
    _always = True


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """For whatever counts the direct call by itself, but sees all other passes only in the general operators."""
    global _watchers
    _watchers += 1
    try:
        yield
    finally:
        _watchers -= 1


def observed_or_watched() -> bool | int:
    return _watchers or observed()


def observed() -> bool | int:
    """Not for code that Dynamo traces."""
    return (
        _always
        or len_torch_dispatch_stack()
        or is_torch_function_mode_enabled()
        or are_functorch_transforms_active()
        or is_tracing()
        or dual_level() >= 0
    )
