"""The attention function."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from clearhead._call import direct as _direct
from clearhead._call.arguments import arguments_of
from clearhead._call.node import ONE_DEVICE
from clearhead._call.table import FORWARD, OPTIONAL_TENSORS
from clearhead._masks.mask import Mask
from clearhead._policy import Policy


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor | int,
    *,
    layout: str,
    causal: bool = False,
    window: Sequence[int | None] | None = None,
    chunk: int | None = None,
    align: str = "bottom_right",
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_kv: Tensor | None = None,
    lengths_q: Tensor | None = None,
    lengths_kv: Tensor | None = None,
    page_table: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    mask: Tensor | Mask | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    seed: int | Tensor | None = None,
    head_offset: int = 0,
    sequence_offset: int = 0,
    deterministic: bool | None = None,
    return_lse: bool = False,
    return_max_logit: bool = False,
    backend: str | None = None,
    policy: Policy | None = None,
    max_seqlen_hint: int | None = None,
) -> Any:
    """Exact scaled-dot-product attention, twice differentiable by q, k, v, bias and sinks, in either mode.

    A score is softcap(q.k * scale) + bias + ALiBi. Every restriction on what a query sees applies at once, and a query
    that sees no key gives zeros. k and v may have fewer heads than q, and v another head size.

    Args:
        q, k, v: Queries, keys and values, with any strides. An int v means that many of k's first columns.
        layout: Their dimensions: "bshd", "sbhd", "bhsd", or "thd" for packed sequences.
        causal: Hides the keys after a query's place on the diagonal.
        window: (left, right), how far a query sees from the diagonal, inclusive. None or -1 is unbounded.
        chunk: Attends only within blocks of this many positions.
        align: The corner that the diagonal passes through, "bottom_right" or "top_left".
        cu_seqlens_q: For "thd", where each sequence starts and the last ends: [b + 1], int32 or int64.
        cu_seqlens_kv: The same for k and v. Defaults to cu_seqlens_q.
        lengths_q: The used length of each sequence, [b]. It needs lengths_kv too, except in "thd" without
            cu_seqlens_kv, where it serves both sides.
        lengths_kv: The same for k and v. Alone, it leaves the queries whole, as in a KV cache.
        page_table: Each sequence's pages, [b, most pages], where k and v are a cache of [pages, page size, heads,
            head size] whatever the layout. It needs lengths_kv, and takes no mask, bias, dropout or gradient.
        scale: Defaults to 1/sqrt(head size).
        softcap: Replaces a score s with softcap * tanh(s / softcap).
        mask: A Mask; or, except with "thd", booleans that broadcast to [b, h, sq, skv], True to keep.
        bias: Floats to add to the scores, broadcast likewise. Not with "thd".
        alibi_slopes: [h] or [b, h]. Adds -slope * distance from the diagonal.
        sinks: [h]. A logit that joins each softmax and has no value.
        dropout: The share of probabilities to drop.
        seed: An int or a one-element int64 tensor. None draws from the generator of q's device.
        head_offset, sequence_offset: Where this shard starts in the whole problem, for the dropout mask.
        deterministic: Gives the same bits on every run, and a query the same bits in any batch, layout or cache. None
            follows torch.are_deterministic_algorithms_enabled().
        return_lse: Appends the log-sum-exp: [b, h, sq], or [h, t] for "thd". Differentiable.
        return_max_logit: Appends each head's largest visible score, [h]. Detached.
        backend: Forces a backend by name, or raises with its reason.
        policy: Steers the choice of backend, on top of the environment and any open `with Policy(...)`.
        max_seqlen_hint: About the length of the longest sequence. It affects only cuDNN's speed, in eager code.

    Returns:
        out, in q's layout and memory order; or a tuple in the order (out, lse, max_logit) of those asked for.

    Raises:
        TypeError, ValueError: Naming the argument, its value and the fix.
    """
    # Both in the signature's order, which gives them their names. A dict would add a tenth to a call's host time.
    tensors = (cu_seqlens_q, cu_seqlens_kv, lengths_q, lengths_kv, page_table, mask, bias, alibi_slopes, sinks)
    options = (layout, causal, chunk, align, scale, softcap, head_offset, sequence_offset, backend)
    traced = is_dynamo_compiling()
    if not traced and bias is sinks is None and return_lse is return_max_logit is False:
        out = _attend(q, k, v, tensors, options, window, dropout, seed, deterministic, policy, max_seqlen_hint)
        if out is not None:
            return out
    given = (
        *tensors,
        *options,
        window,
        dropout,
        seed,
        deterministic,
        return_lse,
        return_max_logit,
        policy,
        max_seqlen_hint,
    )
    if traced:
        named = zip(_SPELLED.split(), given, strict=True)
        keywords = {name: x for name, x in named if name not in _SPELLED_OPTIONAL.split() or x is not None}
    else:
        keywords = {name: given[place] for place, name, default in _KEYWORDS if given[place] is not default}
    if type(q) is not Tensor:
        if isinstance(q, torch.fx.Proxy):
            return q.tracer.create_proxy("call_function", attention, (q, k, v), keywords)
        if hasattr(q, "device_mesh"):
            from clearhead.parallel._dtensor import on_local_shards  # torch.distributed is slow to import

            return on_local_shards(attention, q, k, v, **keywords)
    arguments = arguments_of(q, k, v, keywords)
    # A compiler needs to see the operator. Eager code saves a trip through the dispatcher by calling its autograd.
    out, lse, _, max_logit = FORWARD(arguments) if arguments["compiled"] else ONE_DEVICE.run(arguments)
    if return_lse:
        return (out, lse, max_logit) if return_max_logit else (out, lse)
    return (out, max_logit) if return_max_logit else out


# Keywords that are no plain tensors or options: each needs some work before it is a row of the argument table.
_SPECIAL = ("window", "dropout", "seed", "deterministic", "return_lse", "return_max_logit", "policy", "max_seqlen_hint")
_DEFAULTS = {x.name: x.default for x in inspect.signature(attention).parameters.values() if x.kind is x.KEYWORD_ONLY}
_TENSORS = tuple(name for name in _DEFAULTS if name not in _SPECIAL and name in OPTIONAL_TENSORS)
_OPTIONS = tuple(name for name in _DEFAULTS if name not in _SPECIAL and name not in OPTIONAL_TENSORS)
_KEYWORDS = tuple((place, name, _DEFAULTS[name]) for place, name in enumerate((*_TENSORS, *_OPTIONS, *_SPECIAL)))
# At each call, compiled code checks every entry that its trace has read from a table, but a text only as a whole.
_SPELLED = " ".join(name for _, name, _ in _KEYWORDS)
# Even a look at the hint would make PyTorch 2.11 compile again when it changes.
_SPELLED_OPTIONAL = " ".join(name for _, name, default in _KEYWORDS if default is None and name != "max_seqlen_hint")
_attend = _direct.path_for(_TENSORS, _OPTIONS)
