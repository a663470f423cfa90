"""FlashAttention-2's functions, with its arguments in its order."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import clearhead
from clearhead._call.arguments import seed_tensor
from clearhead._call.types import real, wrong_type
from clearhead._verify.oracle import Options, Oracle
from clearhead.compat import _key_block, _kv_cache
from clearhead.compat._translate import length_hint, number, sequence_of_tokens, switch, unstack, unsupported, window_of

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_PADDED_TO = 128  # the rows and columns of FlashAttention-2's probabilities, and the rows of its softmax_d
# The private backward is planned apart from its forward, so both need a backend with the shared mask.
_SHARED_MASK = clearhead.Policy(shared_dropout_mask=True)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over [batch, length, heads, size]."""
    keywords = _keywords(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return _attend(q, k, v, keywords, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """The same, from [batch, length, 3, heads, size]."""
    q, k, v = unstack("qkv", qkv, ("batch", "length", 3, "heads", "size"))
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_func(q, k, v, *options)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """The same, with keys and values in [batch, length, 2, heads, size]."""
    k, v = unstack("kv", kv, ("batch", "length", 2, "heads", "size"))
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_func(q, k, v, *options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention over packed sequences, [tokens, heads, size]. With block_table, k and v are a paged cache."""
    keywords = _keywords(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    keywords |= _packing(cu_seqlens_q, cu_seqlens_k, length_hint(queries=max_seqlen_q, keys=max_seqlen_k))
    if block_table is not None:
        step = _kv_cache.Step(q, k, v, None, None, cu_seqlens_k.diff(), block_table, cu_seqlens_q=cu_seqlens_q)
        results = _attend_to_cache(step, keywords, bool(return_attn_probs))
        return results[:3] if return_attn_probs else results
    return _attend(q, k, v, keywords, return_attn_probs, (max_seqlen_q, max_seqlen_k))


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """The same, from [tokens, 3, heads, size]."""
    q, k, v = unstack("qkv", qkv, ("tokens", 3, "heads", "size"))
    keywords = _keywords(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    keywords |= _packing(cu_seqlens, cu_seqlens, length_hint(queries=max_seqlen, keys=max_seqlen))
    return _attend(q, k, v, keywords, return_attn_probs, (max_seqlen, max_seqlen))


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """The same, with keys and values in [tokens, 2, heads, size]."""
    k, v = unstack("kv", kv, ("tokens", 2, "heads", "size"))
    keywords = _keywords(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    keywords |= _packing(cu_seqlens_q, cu_seqlens_k, length_hint(queries=max_seqlen_q, keys=max_seqlen_k))
    return _attend(q, k, v, keywords, return_attn_probs, (max_seqlen_q, max_seqlen_k))


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v into the cache at cache_seqlens, and attends over it. num_splits=1 is deterministic."""
    keywords = _keywords(0.0, softmax_scale, causal, window_size, softcap, alibi_slopes, num_splits == 1)
    places = (cache_seqlens, block_table, cache_batch_idx, cache_leftpad)
    step = _kv_cache.Step(q, k_cache, v_cache, k, v, *places, rotary_cos=rotary_cos, rotary_sin=rotary_sin)
    results = _attend_to_cache(step, keywords, bool(return_softmax_lse), bool(rotary_interleaved))
    return results[:2] if return_softmax_lse else results


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns out, the log-sum-exp, the signed probabilities and the backward's rng_state."""
    window = (window_size_left, window_size_right)
    keywords = _keywords(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, False)
    return _forward(q, k, v, keywords, return_softmax)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
    num_splits: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The same for packed sequences. Unused rows are always zeros, and num_splits=1 is deterministic."""
    window = (window_size_left, window_size_right)
    keywords = _keywords(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, num_splits == 1)
    keywords |= _packing(cu_seqlens_q, cu_seqlens_k, length_hint(queries=max_seqlen_q, keys=max_seqlen_k))
    if block_table is not None:
        used = cu_seqlens_k.diff() if seqused_k is None else seqused_k
        step = _kv_cache.Step(q, k, v, None, None, used, block_table, None, leftpad_k, cu_seqlens_q)
        return _attend_to_cache(step, keywords, True)  # type: ignore[no-any-return]
    if leftpad_k is not None:
        k, v, seqused_k = _key_block.without_left_padding(k, v, cu_seqlens_k, seqused_k, leftpad_k)
    return _forward(q, k, v, keywords | {"lengths_kv": seqused_k}, return_softmax, (max_seqlen_q, max_seqlen_k))


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Writes these keys' share of the gradients. `out` and `softmax_lse` may be over more keys. Returns softmax_d."""
    window = (window_size_left, window_size_right)
    keywords = _keywords(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, deterministic)
    dots = _backward(dout, q, k, v, out, softmax_lse, (dq, dk, dv), keywords, rng_state)
    return functional.pad(dots, (0, -dots.shape[-1] % _PADDED_TO))


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    """The same for packed sequences. In softmax_d, each sequence is followed by a gap."""
    window = (window_size_left, window_size_right)
    keywords = _keywords(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, deterministic)
    keywords |= _packing(cu_seqlens_q, cu_seqlens_k, length_hint(queries=max_seqlen_q, keys=max_seqlen_k))
    dots = _backward(dout, q, k, v, out, softmax_lse, (dq, dk, dv), keywords, rng_state)
    gaps = _PADDED_TO * sequence_of_tokens(cu_seqlens_q.to(q.device), len(q))
    spaced = dots.new_zeros(len(dots), len(q) + _PADDED_TO * (len(cu_seqlens_q) - 1))
    return spaced.index_copy_(1, torch.arange(len(q), device=q.device) + gaps, dots)


_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward


def _get_block_size_n(device: torch.device | str, head_dim: int, is_dropout: bool, is_causal: bool) -> int:
    """How many keys share one scaling in the signed probabilities: all of a row's, up to the limit on tokens."""
    return 2**29


def _keywords(
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
) -> dict[str, Any]:
    return {
        "layout": "bshd",
        "causal": switch(causal),
        "window": window_of(window_size),
        "scale": number("softmax_scale", softmax_scale),
        "softcap": number("softcap", softcap),
        "alibi_slopes": alibi_slopes,
        "dropout": number("dropout_p", dropout_p),
        "deterministic": switch(deterministic) or None,
    }


def _packing(starts_q: Tensor, starts_k: Tensor, longest: int | None) -> dict[str, Any]:
    for name, starts in (("cu_seqlens_q", starts_q), ("cu_seqlens_k", starts_k)):
        if starts is None:
            raise unsupported(name, starts, "For sequences that are not packed, call flash_attn_func.")
    return {"layout": "thd", "cu_seqlens_q": starts_q, "cu_seqlens_kv": starts_k, "max_seqlen_hint": longest}


def _attend(
    q: Tensor, k: Tensor, v: Tensor, keywords: dict[str, Any], with_probabilities: bool, longest: Sequence[int] = (0, 0)
) -> Any:
    if with_probabilities:
        return _forward(q, k, v, keywords, True, longest)[:3]
    return clearhead.attention(q, k, v, **keywords)


def _attend_to_cache(step: _kv_cache.Step, keywords: dict[str, Any], with_rest: bool, interleaved: bool = True) -> Any:
    """The output, or all that the private forward returns."""

    def run() -> Any:
        advance = _kv_cache.follows_positions(keywords)
        q, k, v, of_cache = _kv_cache.prepare(step, interleaved=interleaved, queries_advance=advance)
        given: dict[str, Any] = keywords | of_cache | {"cu_seqlens_kv": None}
        return _forward(q, k, v, given, False) if with_rest else clearhead.attention(q, k, v, **given)

    return _kv_cache.forward_only(run, *step)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, keywords: dict[str, Any], with_probabilities: bool, longest: Sequence[int] = (0, 0)
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if not isinstance(q, Tensor):
        raise wrong_type("q", q, "a torch.Tensor")
    seed = seed_tensor(None, q, real("dropout_p", keywords["dropout"]), dry_run=False)
    policy = None if seed is None else _SHARED_MASK
    out, lse = clearhead.attention(q, k, v, **keywords, seed=seed, policy=policy, return_lse=True)
    if _measures_alibi_from_first_key(keywords):
        lse = lse + _causal_alibi_shift(q, k, keywords)
    probabilities = out.new_empty(0)
    if with_probabilities and seed is not None:
        probabilities = _signed_probabilities(q.to(out.dtype), k.to(out.dtype), keywords | {"seed": seed}, longest)
    rng_state = out.new_zeros(2, dtype=torch.int64) if seed is None else functional.pad(seed, (0, 1))
    return out, lse.masked_fill(lse == -math.inf, math.inf), probabilities, rng_state


def _backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    into: Sequence[Tensor | None],
    keywords: dict[str, Any],
    rng_state: Tensor | None,
) -> Tensor:
    if keywords["dropout"]:
        if rng_state is None:
            raise ValueError(
                f"clearhead: dropout_p is {keywords['dropout']}, and rng_state is None. Pass the forward's last "
                "result, without which the backward cannot drop what the forward dropped."
            )
        keywords = keywords | {"seed": rng_state[:1], "policy": _SHARED_MASK}
    _key_block.check_saved(dout, q, v, out, lse)
    if _measures_alibi_from_first_key(keywords):
        lse = lse - _causal_alibi_shift(q, k, keywords)
    _key_block.write(into, _key_block.gradients(dout, q, k, v, out, lse, keywords))
    kept: float = 1 - keywords["dropout"]
    return _key_block.row_dots(dout, out) * kept


def _measures_alibi_from_first_key(keywords: dict[str, Any]) -> bool:
    left, right = keywords["window"] or (-1, -1)
    return keywords["alibi_slopes"] is not None and left == -1 and (keywords["causal"] or right == 0)


def _causal_alibi_shift(q: Tensor, k: Tensor, keywords: dict[str, Any]) -> Tensor:
    """FlashAttention-2 measures causal ALiBi from the first key, not the diagonal. Only its log-sum-exp shows that."""
    slopes: Tensor = keywords["alibi_slopes"].to(torch.promote_types(q.dtype, torch.float32))
    if keywords["layout"] == "bshd":
        ends = k.shape[1] if keywords.get("lengths_kv") is None else keywords["lengths_kv"].to(q.device)[:, None, None]
        return slopes[..., None] * (torch.arange(-q.shape[1], 0, device=q.device) + ends)
    starts: Tensor = keywords["cu_seqlens_q"].to(q.device)
    keys: Tensor = _key_block.used_lengths(k, keywords["cu_seqlens_kv"], keywords.get("lengths_kv"))
    sequence = sequence_of_tokens(starts, len(q)).clamp(max=len(starts) - 2)
    diagonal = torch.arange(len(q), device=q.device) + (keys - starts[1:])[sequence]
    return (slopes[:, None] if slopes.dim() == 1 else slopes[sequence].T) * diagonal


@torch.no_grad()
def _signed_probabilities(q: Tensor, k: Tensor, keywords: dict[str, Any], longest: Sequence[int]) -> Tensor:
    """exp(score - the row's largest), negative where dropped. No kernel stores it, so it is computed again, unfused."""
    oracle = Oracle(q, k, Options.from_keywords(keywords))
    wide = torch.promote_types(q.dtype, torch.float32)
    queries, keys = oracle.queries.pad(q.to(wide)), oracle.keys.pad(k.to(wide))
    with torch.autocast(q.device.type, enabled=False):
        scores = oracle._scores(queries, keys.repeat_interleave(queries.shape[1] // keys.shape[1], dim=1), None)
    if scores.numel():
        scores = (scores - scores.amax(-1, keepdim=True)).exp()
    assert oracle.keeps is not None
    smallest = torch.finfo(q.dtype).tiny * torch.finfo(q.dtype).eps  # -0.0 would read as kept
    signed = torch.where(oracle.keeps, scores, -scores.clamp(min=smallest)).masked_fill(~oracle.visible, 0).to(q.dtype)
    rows, columns = (max(int(stated), size) for stated, size in zip(longest, signed.shape[2:], strict=True))
    rows, columns = rows + -rows % _PADDED_TO, columns + -columns % _PADDED_TO
    return functional.pad(signed, (0, columns - signed.shape[3], 0, rows - signed.shape[2]))
