"""What FlashAttention's cache functions share: from their arguments to those of `attention`, with no copy of the cache.

One launch appends, rotates and works out the lengths, in src/torch/cache_operator.cpp.
"""

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from clearhead._call.observers import is_dual_level_open, is_torch_func_active
from clearhead._call.operators import call, library
from clearhead._call.torch_private import share_a_base
from clearhead._call.types import wrong_type

_UPDATE = torch.ops.clearhead._update_cache.default
_ONE_TENSOR = "clearhead: k_cache and v_cache are views of one tensor. For fullgraph=True, allocate them apart."
_NEEDS = (
    ("k", "v"),
    ("k", "cache_seqlens"),
    ("v", "k"),
    ("cu_seqlens_k_new", "k"),
    ("rotary_cos", "k"),
    ("rotary_cos", "rotary_sin"),
    ("rotary_sin", "rotary_cos"),
)


class Step(NamedTuple):
    """One call's tensors, under the names and in the order that the operator has."""

    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    k: Tensor | None = None
    v: Tensor | None = None
    cache_seqlens: Tensor | int | None = None
    table: Tensor | None = None
    cache_batch_idx: Tensor | None = None
    cache_leftpad: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    seqused_q: Tensor | None = None
    cu_seqlens_k_new: Tensor | None = None
    rotary_cos: Tensor | None = None
    rotary_sin: Tensor | None = None
    rotary_seqlens: Tensor | None = None


def _traced_update(*values: Any) -> tuple[Tensor, Tensor, Tensor]:
    step, entries = Step(*values[: len(Step._fields)]), values[-3]
    q, batch = step.q, _batch(step)
    rotated = q.new_empty(0 if step.rotary_cos is None else q.shape)
    return rotated, q.new_empty(batch, dtype=torch.int32), q.new_empty(batch, entries, dtype=torch.int32)


torch.library.register_fake(_UPDATE, _traced_update, lib=library)


def _batch(step: Step) -> int:
    return step.q.shape[0] if step.cu_seqlens_q is None else step.cu_seqlens_q.numel() - 1


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Callable[[], Any], *inputs: Tensor) -> Any:
        return run()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError(
            "clearhead: attention over a cache (flash_attn_with_kvcache, block_table or page_table) has no backward. "
            "Train with flash_attn_func or flash_attn_varlen_func, on unpaged keys and values."
        )


def forward_only(run: Callable[[], Any], *inputs: Any) -> Any:
    """The originals also run on inputs that require a gradient, and then lose it. Here only a backward raises."""
    if not torch.compiler.is_dynamo_compiling() and (is_torch_func_active() or is_dual_level_open()):
        raise ValueError(
            "clearhead: attention over a cache (flash_attn_with_kvcache, block_table or page_table) takes neither "
            "torch.func nor forward-mode AD. Use flash_attn_func or flash_attn_varlen_func there."
        )
    if torch.is_grad_enabled() and (wanting := [x for x in inputs if isinstance(x, Tensor) and x.requires_grad]):
        return _NoBackward.apply(run, *wanting)  # type: ignore[no-untyped-call]
    return run()


def _check(step: Step) -> None:
    """What the operator takes for granted, or would not see."""
    for place, (name, x) in enumerate(zip(Step._fields, step, strict=True)):
        if not isinstance(x, Tensor) and (x is not None or place < 3) and name != "cache_seqlens":
            raise wrong_type("the page table" if name == "table" else name, x, "a torch.Tensor")
    for name, x in (("k_cache", step.k_cache), ("v_cache", step.v_cache)):
        if x.dim() != 4:
            raise ValueError(f"clearhead: {name} has shape {list(x.shape)}. Pass [batch or pages, slots, heads, size].")
    if step.table is not None and step.table.dim() != 2:
        raise ValueError(f"clearhead: the page table has shape {list(step.table.shape)}. Pass [batch, most pages].")
    for name, needed in _NEEDS:
        if getattr(step, name) is not None and getattr(step, needed) is None:
            raise ValueError(f"clearhead: {name} is given, but {needed} is None. Pass it too, or leave {name} out.")


def _lengths(step: Step, capacity: int) -> Tensor:
    given = step.cache_seqlens
    if isinstance(given, Tensor):
        return given
    if given is not None and not isinstance(given, numbers.Integral | torch.SymInt):
        raise wrong_type("cache_seqlens", given, "an int, a torch.Tensor or None")
    return step.q.new_full((_batch(step),), capacity if given is None else given, dtype=torch.int64)


def _token_steps(k: Tensor, v: Tensor) -> tuple[int, int]:
    """How far a block and a row of the cache are from the next, in a unit of which both are multiples."""
    if all(x.stride(0) == x.shape[1] * x.stride(1) for x in (k, v)) or k.shape[1] == 1:
        return k.shape[1], 1
    if k.shape[0] == 1:
        return 0, 1
    unit = math.gcd(int(k.stride(0)), int(k.stride(1))) or 1
    if k.stride(0) * v.stride(1) != v.stride(0) * k.stride(1):
        raise ValueError(
            f"clearhead: cache_leftpad is given, and k_cache has strides {list(k.stride())} but v_cache "
            f"{list(v.stride())}. Lay both out in the same order."
        )
    return k.stride(0) // unit, k.stride(1) // unit


def _as_tokens(x: Tensor, block_step: int, row_step: int) -> Tensor:
    """A view with pages of one token, so that a sequence can start anywhere."""
    if (block_step, row_step) == (x.shape[1], 1):
        return x.flatten(0, 1).unsqueeze(1)
    count = (x.shape[0] - 1) * block_step + (x.shape[1] - 1) * row_step + 1
    unit = x.stride(1) // row_step if row_step else x.stride(0)
    return x.as_strided((count, 1, *x.shape[2:]), (unit, unit, *x.stride()[2:]))


def _updater(k: Tensor, v: Tensor) -> Callable[..., Any]:
    """A compiled graph that writes to overlapping inputs keeps their first offsets, and so another layer's cache."""
    if torch.compiler.is_dynamo_compiling() and share_a_base(k, v):
        return torch.compiler.disable(call, reason=_ONE_TENSOR)  # type: ignore[no-any-return]
    return call


def prepare(
    step: Step, *, interleaved: bool = True, queries_advance: bool = True
) -> tuple[Tensor, Tensor, Tensor, dict[str, Any]]:
    """Appends the new keys and values. Returns attention's q, k and v, and the keywords that say where they are."""
    _check(step)
    q, k, v, table = step.q, step.k_cache, step.v_cache, step.table
    most = 1 if table is None else table.shape[1]
    lengths = _lengths(step, most * k.shape[1])
    by_token = step.cache_leftpad is not None
    # Packed queries reach an unpaged cache through a table too, in which each sequence has one page.
    new_table = by_token or step.cache_batch_idx is not None or (table is None and step.cu_seqlens_q is not None)
    if new_table or step.k is not None:
        steps = _token_steps(k, v) if by_token else (1, 0)
        entries = most * k.shape[1] if by_token else most if new_table else 0
        values = (*step[:5], lengths, *step[6:], interleaved, queries_advance, entries, *steps)
        rotated, lengths, derived = _updater(k, v)(_UPDATE, *values)
        q = q if step.rotary_cos is None else rotated
        table = derived if new_table else table
        if by_token:
            k, v = _as_tokens(k, *steps), _as_tokens(v, *steps)
    if table is None and q.dim() == 4 and k.shape[0] > q.shape[0]:
        k, v = k[: q.shape[0]], v[: q.shape[0]]
    keywords = {"cu_seqlens_q": step.cu_seqlens_q, "lengths_q": step.seqused_q, "lengths_kv": lengths}
    return q, k, v, keywords | {"layout": "bshd" if step.cu_seqlens_q is None else "thd", "page_table": table}


def follows_positions(keywords: dict[str, Any]) -> bool:
    """Whether each query has a rotary position of its own."""
    window = keywords["window"]
    bounded = isinstance(window, tuple) and any(side is not None and side != -1 for side in window)
    return bool(keywords["causal"] or bounded or keywords.get("chunk"))
