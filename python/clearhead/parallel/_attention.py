"""The context-parallel attention function."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.distributed.tensor import DTensor

import clearhead
from clearhead._call.arguments import arguments_of
from clearhead._call.types import wrong_type
from clearhead._masks.lists import rows_of
from clearhead._masks.mask import Mask, check_sizes, lists_of
from clearhead._policy import Policy
from clearhead.parallel import _direct
from clearhead.parallel._dtensor import on_local_shards
from clearhead.parallel._operators import METHODS
from clearhead.parallel._problem import check_dimensions, token_axis
from clearhead.parallel._transfer import check_group


def _check_halves(q: Tensor, k: Tensor, layout: str, ranks: int) -> None:
    for name, x in (("q", q), ("k", k)):
        if (tokens := x.shape[token_axis(layout)]) % 2 != 0:
            raise ValueError(
                f"clearhead: {name} has {tokens} tokens on this rank, which are not two equal chunks. Pad the whole "
                f"to a multiple of {2 * ranks} tokens, and share it out with clearhead.parallel.shard."
            )


def _with_a_key_head_for_each_rank(q: Tensor, k: Tensor, v: Tensor, layout: str, ranks: int) -> tuple[Tensor, Tensor]:
    axis = layout.index("h")
    heads, kv_heads = int(q.shape[axis]), int(k.shape[axis])
    if heads % ranks != 0:
        raise ValueError(
            f"clearhead: q has {heads} heads, which {ranks} ranks cannot share equally. Use method='ring', or a group "
            f"whose size divides {heads}."
        )
    if kv_heads % ranks == 0 or heads % kv_heads != 0 or v.shape[axis] != kv_heads:  # the core refuses the last two
        return k, v
    repeats = ranks // math.gcd(kv_heads, ranks)
    return k.repeat_interleave(repeats, axis), v.repeat_interleave(repeats, axis)


def _simplify_self_attention(options: dict[str, Any]) -> None:
    """One tensor given for both sides shows, without reading it, that the diagonal starts in the corner."""
    unambiguous = options["lengths_q"] is None or options["lengths_kv"] is not None
    if options["cu_seqlens_kv"] is options["cu_seqlens_q"] and unambiguous:
        options["cu_seqlens_kv"] = None
    same_lengths = options["lengths_q"] is not None and options["lengths_kv"] is options["lengths_q"]
    if same_lengths and options["align"] == "bottom_right":
        options["align"] = "top_left"


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: dist.ProcessGroup,
    method: str = "ring",
    spare_multiprocessors: int = 0,
    layout: str,
    causal: bool = False,
    window: Sequence[int | None] | None = None,
    chunk: int | None = None,
    align: str = "bottom_right",
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_kv: Tensor | None = None,
    lengths_q: Tensor | None = None,
    lengths_kv: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    mask: Mask | None = None,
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
    """`clearhead.attention` on sequences whose tokens are shared out among the ranks of a group.

    Each sequence is cut into 2P equal chunks, and rank r of P holds chunks r and 2P - 1 - r, as `shard` and Megatron
    arrange them. Every rank calls this, and later its backward, with the same shapes and options. Those not listed
    here are `clearhead.attention`'s, and describe the whole sequences. There is no bias.

    Args:
        q, k, v: This rank's tokens. They may be DTensors sharded by head or batch over other ranks.
        group: The ranks that share the sequences.
        method: "ring" sends keys and values round. "all_to_all" trades tokens for heads, so P must divide q's heads.
        mask: A Mask of the whole sequences, the same on every rank. It needs "all_to_all".
        spare_multiprocessors: How many of the GPU's multiprocessors attention leaves to communication.

    Returns:
        This rank's tokens of out and lse, and the max_logit of all ranks. The gradient of sinks is this rank's share,
        to be summed over the group like that of any other weight.
    """
    check_group(group)
    if method not in ("ring", "all_to_all"):
        raise ValueError(f"clearhead: method is {method!r}. Use 'ring' or 'all_to_all'.")
    if mask is not None and not isinstance(mask, Mask):
        raise wrong_type("mask", mask, "a clearhead.Mask of the whole sequences, with method='all_to_all'")
    if mask is not None and method == "ring":
        raise ValueError("clearhead: mask is given, but method is 'ring', which takes none. Use method='all_to_all'.")
    if (
        not is_dynamo_compiling()
        and method == "ring"
        and cu_seqlens_q is cu_seqlens_kv is lengths_q is lengths_kv is alibi_slopes is sinks is seed is None
        and window is None
        and chunk is max_seqlen_hint is None
        and return_lse is return_max_logit is False
    ):
        plain = layout, causal, align, scale, softcap, dropout, head_offset, sequence_offset, backend
        if (out := _direct.attend(q, k, v, group, policy, deterministic, *plain, spare_multiprocessors)) is not None:
            return out
    options: dict[str, Any] = {
        "layout": layout,
        "causal": causal,
        "window": window,
        "chunk": chunk,
        "align": align,
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_kv": cu_seqlens_kv,
        "lengths_q": lengths_q,
        "lengths_kv": lengths_kv,
        "scale": scale,
        "softcap": softcap,
        "mask": mask,
        "alibi_slopes": alibi_slopes,
        "sinks": sinks,
        "dropout": dropout,
        "seed": seed,
        "head_offset": head_offset,
        "sequence_offset": sequence_offset,
        "deterministic": deterministic,
        "return_lse": return_lse,
        "return_max_logit": return_max_logit,
        "backend": backend,
        "policy": policy,
        "max_seqlen_hint": max_seqlen_hint,
    }
    ranks = group.size()
    if ranks == 1:  # nothing is sent, so no multiprocessor need be spared
        return clearhead.attention(q, k, v, **options)
    _simplify_self_attention(options)
    if isinstance(q, DTensor):
        local = functools.partial(attention, group=group, method=method, spare_multiprocessors=spare_multiprocessors)
        return on_local_shards(local, q, k, v, **options)

    arguments = arguments_of(q, k, v, {**options, "mask": None, "spare_multiprocessors": spare_multiprocessors})
    q, k, v = arguments["q"], arguments["k"], arguments["v"]
    check_dimensions(q, k, v, layout)
    _check_halves(q, k, layout, ranks)
    if method == "all_to_all":
        arguments["k"], arguments["v"] = _with_a_key_head_for_each_rank(q, k, v, layout, ranks)
    if mask is not None:
        check_sizes(mask, arguments, ranks)
        key_heads, repeated = (x.shape[layout.index("h")] for x in (k, arguments["k"]))
        arguments.update(rows_of(lists_of(mask).for_repeated_keys(key_heads, repeated // max(key_heads, 1))))
    arguments["group"], arguments["with_lse"] = group.group_name, bool(return_lse)
    passes = METHODS[method]  # only a compiler needs to see the operator above its autograd
    out, lse, max_logit, *_ = passes.forward(arguments) if arguments["compiled"] else passes.run(arguments)
    if return_lse:
        return (out, lse, max_logit) if return_max_logit else (out, lse)
    return (out, max_logit) if return_max_logit else out
