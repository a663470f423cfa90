"""FlashAttention-3's functions, with its arguments in its order.

num_splits, pack_gqa, sm_margin and scheduler_metadata tune its kernels. Here the planner makes those choices, but over
a cache num_splits=1 asks for a deterministic call.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import clearhead
from clearhead.compat import _key_block, _kv_cache
from clearhead.compat._translate import length_hint, number, switch, unstack, unsupported, window_of

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over [batch, length, heads, size]."""
    return flash_attn_varlen_func(
        q,
        k,
        v,
        None,
        None,
        None,
        None,
        softmax_scale=softmax_scale,
        causal=causal,
        qv=qv,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        window_size=window_size,
        attention_chunk=attention_chunk,
        softcap=softcap,
        num_splits=num_splits,
        pack_gqa=pack_gqa,
        deterministic=deterministic,
        sm_margin=sm_margin,
        return_attn_probs=return_attn_probs,
    )


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """The same, from [batch, length, 3, heads, size], or with num_heads_q from [batch, length, all heads, size]."""
    q, k, v = _split(qkv, num_heads_q)
    return flash_attn_func(
        q,
        k,
        v,
        softmax_scale=softmax_scale,
        causal=causal,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        window_size=window_size,
        attention_chunk=attention_chunk,
        softcap=softcap,
        deterministic=deterministic,
        sm_margin=sm_margin,
        return_attn_probs=return_attn_probs,
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over packed sequences, [tokens, heads, size]. A side without cu_seqlens is a padded batch."""
    _refuse_fp8(q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    keywords = _keywords(softmax_scale, causal, window_size, attention_chunk, softcap, deterministic)
    keywords["max_seqlen_hint"] = length_hint(queries=max_seqlen_q, keys=max_seqlen_k)
    keywords |= _placement(q, k, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
    return _attend(q, k, v, qv, keywords, switch(return_attn_probs))


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v into the cache at cache_seqlens, and attends over it. The LSE comes with two empty tensors."""
    _refuse_fp8(q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    keywords = _keywords(softmax_scale, causal, window_size, attention_chunk, softcap, num_splits == 1)
    places = (cache_seqlens, page_table, cache_batch_idx, cache_leftpad, cu_seqlens_q, None, cu_seqlens_k_new)
    step = _kv_cache.Step(q, k_cache, v_cache, k, v, *places, rotary_cos, rotary_sin, rotary_seqlens)
    result = _attend_to_cache(step, qv, keywords, rotary_interleaved, bool(return_softmax_lse))
    return (*result, result[1].new_empty(0), result[1].new_empty(0)) if return_softmax_lse else result


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merges [parts, batch, length, heads, size] by [parts, batch, length, heads]. Returns out and the log-sum-exp."""
    if out_partial.dim() != 5 or lse_partial.shape != out_partial.shape[:-1]:
        raise ValueError(
            f"clearhead: out_partial has shape {list(out_partial.shape)}, and lse_partial {list(lse_partial.shape)}. "
            "Pass [parts, batch, length, heads, size] and [parts, batch, length, heads]."
        )
    merged, lse = clearhead.merge(out_partial, lse_partial.mT, layout="bshd", return_lse=True)
    return _key_block.written("out", out, merged.to(out_dtype or merged.dtype)), lse.mT


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    *arguments: Any,
    **keywords: Any,
) -> Tensor:
    """Our kernels schedule themselves from the lengths, so the metadata is empty."""
    return cache_seqlens.new_empty(0, dtype=torch.int32)


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns out, the log-sum-exp, and two empty tensors where the original has its splits' partial results."""
    _refuse_fp8(q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    keywords = _keywords(softmax_scale, causal, (window_size_left, window_size_right), attention_chunk, softcap, False)
    rotary = (rotary_cos, rotary_sin, seqlens_rotary)
    if any(x is not None for x in (k_new, v_new, cu_seqlens_k_new, page_table, kv_batch_idx, *rotary)):
        _refuse("A cache is [batch or pages, slots, heads, size]: pass seqused_k instead.", cu_seqlens_k=cu_seqlens_k)
        places = (seqused_k, page_table, kv_batch_idx, leftpad_k, cu_seqlens_q, seqused_q, cu_seqlens_k_new)
        step = _kv_cache.Step(q, k, v, k_new, v_new, *places, *rotary)
        keywords["deterministic"] = num_splits == 1 or None
        out, lse = _attend_to_cache(step, qv, keywords, rotary_interleaved, True)
    else:
        if leftpad_k is not None:
            k, v, seqused_k = _key_block.without_left_padding(k, v, cu_seqlens_k, seqused_k, leftpad_k)
        keywords["max_seqlen_hint"] = length_hint(queries=max_seqlen_q, keys=max_seqlen_k)
        keywords |= _placement(q, k, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
        out, lse = _attend(q, k, v, qv, keywords, True)
    return _key_block.written("out_", out_, out), lse, lse.new_empty(0), lse.new_empty(0)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,  # the original's spelling
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> Tensor:
    """Writes these keys' share of the gradients. `out` and `softmax_lse` may be over more keys. Returns softmax_d."""
    _key_block.check_saved(dout, q, v, out, softmax_lse)
    dots = _key_block.row_dots(dout, out)
    keywords = _keywords(softmax_scale, is_causal, (window_size_left, window_size_right), 0, softcap, deterministic)
    keywords["max_seqlen_hint"] = length_hint(queries=max_seqlen_q, keys=max_seqlen_k)
    keywords |= _placement(q, k, cu_seqlens_q, cu_seqlens_k, sequed_q, sequed_k)
    tensors, lse = [dout, q, k, v, out], softmax_lse
    if keywords["layout"] == "thd":
        tensors = [_packed(x) for x in tensors]
        lse = lse.transpose(0, 1).flatten(1) if q.dim() == 4 else lse
    gradients = _key_block.gradients(tensors[0], tensors[1], tensors[2], tensors[3], tensors[4], lse, keywords)
    _key_block.write((dq, dk, dv), [x.reshape(like.shape) for x, like in zip(gradients, (q, k, v), strict=True)])
    return dots


def _refuse(fix: str, **arguments: Tensor | None) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise unsupported(name, value, fix)


def _refuse_fp8(**descales: Tensor | None) -> None:
    _refuse("Convert FP8 inputs to bfloat16 and scale them first.", **descales)


def _keywords(
    scale: float | None, causal: bool, window: Sequence[int], chunk: int, softcap: float, deterministic: bool
) -> dict[str, Any]:
    return {
        "causal": switch(causal),
        "window": window_of(window),
        "chunk": number("attention_chunk", chunk) or None,
        "scale": number("softmax_scale", scale),
        "softcap": number("softcap", softcap),
        "deterministic": switch(deterministic) or None,
    }


def _placement(
    q: Tensor, k: Tensor, starts_q: Tensor | None, starts_k: Tensor | None, used_q: Tensor | None, used_k: Tensor | None
) -> dict[str, Any]:
    if used_q is not None and used_k is None:
        used_k = _key_block.used_lengths(k, starts_k, None)
    lengths = {"lengths_q": used_q, "lengths_kv": used_k}
    if starts_q is None and starts_k is None:
        return {"layout": "bshd", **lengths}
    starts_q, starts_k = _starts("q", q, starts_q), _starts("k", k, starts_k)
    return {"layout": "thd", "cu_seqlens_q": starts_q, "cu_seqlens_kv": starts_k, **lengths}


def _starts(name: str, x: Tensor, starts: Tensor | None) -> Tensor:
    """Beside a packed side, a padded batch is packed too."""
    if isinstance(x, Tensor) and x.dim() != (4 if starts is None else 3):
        raise ValueError(
            f"clearhead: {name} has shape {list(x.shape)}. Pass [tokens, heads, size] with cu_seqlens_{name}, or "
            "[batch, length, heads, size] without."
        )
    return torch.arange(len(x) + 1, dtype=torch.int32, device=x.device) * x.shape[1] if starts is None else starts


def _packed(x: Tensor) -> Tensor:
    return x.flatten(0, 1) if isinstance(x, Tensor) and x.dim() == 4 else x


def _check_qv(q: Tensor, v: Tensor, qv: Tensor) -> None:
    if qv.shape != (*q.shape[:-1], v.shape[-1]):
        raise ValueError(f"clearhead: qv has shape {list(qv.shape)}. Pass {[*q.shape[:-1], v.shape[-1]]}.")


def _follows(second: Tensor, first: Tensor) -> bool:
    """Whether two tensors are neighbouring columns of one."""
    return bool(
        not torch.compiler.is_compiling()
        and (first.dtype, first.stride(), first.stride(-1)) == (second.dtype, second.stride(), 1)
        and first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
        and first.storage_offset() + first.shape[-1] == second.storage_offset()
    )


def _side_by_side(q: Tensor, qv: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The queries and the cache of keys whose product is q.k + qv.v."""
    joint = (*k.shape[:-1], k.shape[-1] + v.shape[-1])
    if _follows(k, v):  # as latent attention keeps them
        return torch.cat([qv, q], -1), v.as_strided(joint, v.stride())
    return torch.cat([q, qv], -1), k.as_strided(joint, k.stride()) if _follows(v, k) else torch.cat([k, v], -1)


def _attend_to_cache(
    step: _kv_cache.Step, qv: Tensor | None, keywords: dict[str, Any], interleaved: bool, with_lse: bool
) -> Any:
    if qv is not None:
        _check_qv(step.q, step.v_cache, qv)

    def run() -> Any:
        advance = _kv_cache.follows_positions(keywords)
        q, k, v, of_cache = _kv_cache.prepare(step, interleaved=bool(interleaved), queries_advance=advance)
        if qv is not None:
            q, k = _side_by_side(q, qv, k, v)
        return clearhead.attention(q, k, v, **keywords, **of_cache, return_lse=with_lse)

    return _kv_cache.forward_only(run, *step, qv)


def _attend(q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None, keywords: dict[str, Any], with_lse: bool) -> Any:
    if qv is not None:  # a score is q.k + qv.v
        _check_qv(q, v, qv)
        q, k = torch.cat([q, qv], -1), torch.cat([k, v], -1)
    packed = keywords["layout"] == "thd"
    inputs = (_packed(q), _packed(k), _packed(v)) if packed else (q, k, v)
    result = clearhead.attention(*inputs, **keywords, return_lse=with_lse)
    out, lse = result if with_lse else (result, None)
    if packed and q.dim() == 4:
        out = out.unflatten(0, q.shape[:2])
        lse = None if lse is None else lse.unflatten(1, q.shape[:2]).transpose(0, 1).contiguous()
    if lse is None:
        return out
    # FlashAttention-3's one exception to -inf for an empty row
    return out, lse.new_full(lse.shape, math.inf) if k.numel() == 0 else lse


def _split(qkv: Tensor, num_heads_q: int | None) -> Sequence[Tensor]:
    if num_heads_q is not None and qkv.dim() == 4:
        heads_kv, odd = divmod(qkv.shape[2] - num_heads_q, 2)
        if odd or heads_kv < 1 or num_heads_q < 1:
            raise ValueError(
                f"clearhead: num_heads_q is {num_heads_q}, and qkv has {qkv.shape[2]} heads. The rest must be as many "
                "for the keys as for the values."
            )
        return qkv.split_with_sizes([num_heads_q, heads_kv, heads_kv], dim=2)
    parts = unstack("qkv", qkv, ("batch", "length", 3, "heads", "size"))
    if num_heads_q not in (None, qkv.shape[3]):
        raise ValueError(f"clearhead: num_heads_q is {num_heads_q}, but qkv stacks three times {qkv.shape[3]} heads.")
    return parts
