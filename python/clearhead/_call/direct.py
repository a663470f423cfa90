"""The short way to the kernels, for a plain eager call that nothing traces, intercepts or transforms.

It gives the results of the general operators, at half their cost in host time: the options are parsed once and
remembered, few arguments cross the dispatcher, and autograd sees three inputs and one output.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from clearhead._call import arguments as _arguments
from clearhead._call import direct_node as _direct_node
from clearhead._call.ambient import in_force
from clearhead._call.observers import observed
from clearhead._call.operators import raise_with_type
from clearhead._call.table import OPTIONAL_TENSORS, Arguments, Operator
from clearhead._call.torch_private import (
    get_deterministic_algorithms,
    is_any_autocast_enabled,
    top_saved_tensors_default_hooks,
)
from clearhead._policy import Policy, changes_for

_pack_options = Operator("_pack_options", "int[] extras")

Run = Callable[..., Tensor]


def _runner(arguments: Arguments, extras: tuple[str, ...], needs_graph: bool) -> Run:
    """A function of q, k, v, the optional tensors that `extras` names and, if there are any, the hint."""
    order = [OPTIONAL_TENSORS.index(name) for name in extras]
    packed = _pack_options(arguments | dict.fromkeys("qkv", torch.empty(0, device="cpu")) | {"extras": order})
    if needs_graph:
        return _direct_node.in_use.recorder(packed, arguments, ("q", "k", "v", *extras))
    return functools.partial(_direct_node.INFERENCE[len(extras)], packed)


def path_for(tensor_names: tuple[str, ...], option_names: tuple[str, ...]) -> Callable[..., Tensor | None]:
    """The direct call, for a caller that gives these optional tensors and these plain options as two tuples."""

    @functools.lru_cache(maxsize=1024, typed=True)
    def prepare(kinds: tuple[type, ...], policy: str, training: bool | None, *options: Any) -> Run:
        """`kinds` has the optional tensors' types and the seed's. `training` is None for a call that needs a graph."""
        named = dict(zip(("window", "dropout", "deterministic", *option_names), options, strict=True))
        arguments = _arguments.translate(named) | {"policy": policy, "training": training is not False}
        extras = tuple(name for name, kind in zip((*tensor_names, "seed"), kinds, strict=False) if kind is Tensor)
        if training is None and "page_table" in extras:
            raise TypeError  # the general way names the tensor that asks for a gradient
        return _runner(arguments, extras, needs_graph=training is None)

    def attend(
        q: Tensor,
        k: Tensor,
        v: Any,
        tensors: tuple[Any, ...],
        options: tuple[Any, ...],
        window: Any,
        dropout: float,
        seed: Any,
        deterministic: bool | None,
        policy: Policy | None,
        hint: int | None,
    ) -> Tensor | None:
        """The output, or None if the call needs the general way. That way also words the errors about types."""
        if not type(q) is type(k) is type(v) is Tensor or observed():
            return None
        needs_graph = is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
        # A checkpoint's recompute must save the tensors that its forward did, whichever of the two is observed.
        if needs_graph and top_saved_tensors_default_hooks(True):
            return None
        extras: tuple[Any, ...] = ()
        for tensor in tensors:
            if tensor is not None:
                if type(tensor) is not Tensor or tensor.requires_grad:
                    return None
                extras += (tensor,)
        try:
            if dropout or seed is not None:
                if seed is not None and type(seed) is not Tensor and isinstance(seed, Tensor):
                    return None
                if (seed := _arguments.seed_tensor(seed, q, dropout, False)) is not None:
                    extras += (seed,)
            run = prepare(
                (*map(type, tensors), type(seed)) if extras else (),
                in_force() if policy is None else changes_for(policy, False),
                None if needs_graph else _arguments.may_be_recomputed(),
                None if window is None else _arguments.window_sides(window),
                dropout,
                get_deterministic_algorithms() if deterministic is None else deterministic,
                *options,
            )
        except TypeError:
            return None
        if is_any_autocast_enabled():
            q, k, v = _arguments.autocast(q, k, v, False)
        if hint is None:
            hint = 0
        elif (hint := _arguments.hint(hint)) < 0:
            return None
        try:
            return run(q, k, v, *extras, hint) if extras else run(q, k, v)
        except (RuntimeError, ValueError) as error:
            if q.is_meta or q.is_nested or k.is_nested or v.is_nested:  # too rare to ask about beforehand
                return None
            raise_with_type(error)

    return attend
