"""The short way round the ring, for a plain eager call that has no tensor beside q, k and v, and returns only out.

Its steps are those of the operators. It spares the host their arguments: the options are checked and planned once, and
autograd sees three inputs and one output.
"""

import functools
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from clearhead._call.arguments import translate
from clearhead._call.observers import observed_or_watched
from clearhead._call.table import Arguments
from clearhead._call.torch_private import (
    get_deterministic_algorithms,
    has,
    is_any_autocast_enabled,
    is_legacy_batched,
    never_compile_alone,
    top_saved_tensors_default_hooks,
)
from clearhead._policy import Policy, changes_for
from clearhead.parallel import _pieces, _ring
from clearhead.parallel._operators import METHODS
from clearhead.parallel._pieces import Outline, Plan
from clearhead.parallel._transfer import Link

# The keywords whose values `attend` takes, in order.
_OPTIONS = (
    *("layout", "causal", "align", "scale", "softcap", "dropout"),
    *("head_offset", "sequence_offset", "backend", "spare_multiprocessors"),
)
_IS_POSSIBLE = has("is_legacy_batched")


class _Prepared(NamedTuple):
    arguments: Arguments  # without tensors
    forward: Plan
    backward: Plan


@functools.lru_cache(maxsize=256, typed=True)
def _prepare(
    shapes: tuple[torch.Size, ...], rank: int, ranks: int, policy: str, deterministic: bool, *options: Any
) -> _Prepared | None:
    arguments = translate(dict(zip(_OPTIONS, options, strict=True), deterministic=deterministic)) | {"policy": policy}
    if arguments["layout"] not in ("bshd", "sbhd", "bhsd") or any(len(shape) != 4 for shape in shapes):
        return None
    queries, keys, _ = (shape[arguments["layout"].index("s")] for shape in shapes)
    if queries % 2 or keys % 2:
        return None
    outline = Outline(queries // 2, keys // 2)
    forward, backward = (_pieces.plan_for(arguments, outline, rank, ranks, each) for each in (False, True))
    return _Prepared(arguments, forward, backward) if forward.joined else None


class _DirectRing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rest: tuple[_Prepared, Link], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        prepared, link = ctx.rest = rest
        out, lse, _, statistics = _ring.without_other_tensors(prepared.forward, link, q, k, v)
        ctx.save_for_backward(q, k, v, out, lse, statistics)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Any:
        (prepared, link), saved = ctx.rest, ctx.saved_tensors
        is_plain = not is_dynamo_compiling() and type(grad_out) is Tensor and not is_legacy_batched(grad_out)
        if is_plain and not (observed_or_watched() or is_grad_enabled()):
            dq, dk, dv, _ = _ring.without_other_tensors(prepared.backward, link, *saved, grad_out, None, False)
            return None, dq, dk, dv
        arguments = prepared.arguments | dict(zip(("q", "k", "v", "out", "lse", "statistics"), saved, strict=True))
        arguments |= {"grad_out": grad_out, "grad_lse": None, "with_bias": False, "with_sinks": False}
        arguments |= {"group": link.group.group_name, "with_lse": False}
        return None, *METHODS["ring"].differentiate(arguments)[:3]


never_compile_alone(_DirectRing.backward)

# Function.apply only adds checks for functorch, which is ruled out.
_apply = super(torch.autograd.Function, _DirectRing).apply  # type: ignore[misc]


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    group: dist.ProcessGroup,
    policy: Policy | None,
    deterministic: bool | None,
    *options: Any,
) -> Tensor | None:
    """The output, or None if the call needs the general way. That way also words most errors."""
    if not (_IS_POSSIBLE and type(q) is type(k) is type(v) is Tensor) or observed_or_watched():
        return None
    # A checkpoint's recompute must save the tensors that its forward did, whichever of the two is observed.
    if top_saved_tensors_default_hooks(True) or is_any_autocast_enabled() or q.is_meta or k.is_meta or v.is_meta:
        return None
    link = Link(group)
    if link.ranks == 1:
        return None
    if deterministic is None:
        deterministic = get_deterministic_algorithms()
    try:
        shapes = q.shape, k.shape, v.shape  # a nested tensor has none
        prepared = _prepare(shapes, link.rank, link.ranks, changes_for(policy, False), deterministic, *options)
    except (TypeError, ValueError, RuntimeError):
        return None
    if prepared is None:
        return None
    out: Tensor = _apply((prepared, link), q, k, v)
    return out
