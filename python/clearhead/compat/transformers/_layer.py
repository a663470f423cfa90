"""The function that attention layers call."""

from typing import Any

import torch
from torch import Tensor

import clearhead
from clearhead.compat import _context_parallel
from clearhead.compat._translate import length_hint, unsupported
from clearhead.compat.transformers import _batching
from clearhead.compat.transformers._documents import Documents
from clearhead.compat.transformers._fitting import documents_of_layer, fitted, keeps_last_queries
from clearhead.compat.transformers._pattern import Pattern, Shape
from clearhead.compat.transformers._selection import as_lists, with_appended_keys
from clearhead.compat.transformers._traits import is_causal_without_mask

# Layers also pass on every keyword of the model's own call, so the unknown ones cannot all be refused.
_REFUSED = ("head_mask", "block_indices")


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Pattern | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    indices: Tensor | None = None,
    position_bias: Tensor | None = None,
    max_length_q: int | None = None,
    max_length_k: int | None = None,
    deterministic: bool | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, length, size], and returns [batch, length, heads, size] without the weights."""
    _context_parallel.refuse(
        "attn_implementation='clearhead'",
        "Load the model with attn_implementation='sdpa', and run it under clearhead.compat.sdpa.route().",
    )
    if output_attentions:
        raise unsupported("output_attentions", True, "The weights are never stored; use attn_implementation='eager'.")
    for name in _REFUSED:
        if others.get(name) is not None:
            raise unsupported(name, others[name], "Use another attn_implementation for this call.")
    if isinstance(attention_mask, Pattern) and attention_mask.indices is not None:
        indices = attention_mask.indices  # some models pass their lists both ways, and some only this way
    if _batching.thread.is_in_step:
        given = others | {"position_bias": position_bias, "indices": indices, "sinks": sinks}
        scores = {"scale": scaling, "softcap": softcap, "sinks": s_aux, "deterministic": deterministic or None}
        return _batching.attend(module, query, key, value, given, dropout=dropout, **scores), None
    q, k = query.transpose(1, 2), key.transpose(1, 2)
    v = k if value is key else value.transpose(1, 2)  # one tensor lets a backward sum one gradient for both
    if q.shape[0] != k.shape[0] and q.shape[0] == 1:  # learned queries, shared by the batch
        q = q.expand(k.shape[0], -1, -1, -1)
    batch, queries, keys = q.shape[0], q.shape[1], k.shape[1]
    shape = (batch, 1, queries, keys)

    # As in eager attention, a mask is the whole truth. The layer's own settings count only without one.
    bias = position_bias
    if isinstance(attention_mask, Pattern):
        attention_mask = attention_mask.as_edited()
    if isinstance(attention_mask, Pattern) and attention_mask.appended is not None:
        attention_mask = with_appended_keys(attention_mask)
        indices = attention_mask.indices if isinstance(attention_mask, Pattern) else indices
    if isinstance(attention_mask, Pattern):
        pattern = fitted(attention_mask, shape, others)
    elif attention_mask is None:
        causal = is_causal_without_mask(module) if is_causal is None else bool(is_causal)
        window = (sliding_window - 1, sliding_window - 1) if isinstance(sliding_window, int) else sliding_window
        pattern = Pattern(shape, q.dtype, q.device, causal, window)
    else:
        pattern = Pattern(shape, q.dtype, q.device, causal=False)
        if attention_mask.is_floating_point():
            bias = attention_mask if bias is None else bias + attention_mask
        else:
            pattern.mask = attention_mask
    documents = documents_of_layer(module, pattern, shape, others, has_tensor=isinstance(attention_mask, Tensor))
    options: dict[str, Any] = {
        "causal": pattern.causal,
        "window": pattern.window,
        "chunk": pattern.chunk if documents is None or documents.numbers is None else None,  # else they are the chunks
        "scale": scaling,
        "softcap": softcap,
        "sinks": s_aux,
        "dropout": dropout,
        "deterministic": deterministic or None,
    }

    mask, lengths_kv = pattern.mask, pattern.lengths_kv
    if documents is not None:
        only_the_last = keeps_last_queries(pattern, documents, shape, others)
        drops_padding = documents.order is not None and not isinstance(attention_mask, Tensor)
        dense_only = any(x is not None for x in (bias, lengths_kv, indices, sinks, None if drops_padding else mask))
        if not only_the_last and not dense_only:
            hint = length_hint(queries=max_length_q, keys=max_length_k) or length_hint(queries=queries, keys=keys)
            return _attend_packed(q, k, v, documents, max_seqlen_hint=hint, **options), None
        if queries != keys and not only_the_last:
            raise ValueError(
                f"clearhead: cu_seq_lens_q packs {queries} queries and cu_seq_lens_k {keys} keys, which is not "
                "supported beside an attention mask or a position bias. Pad the batch instead."
            )
    mask = _one_mask(pattern, documents, indices, shape)
    if isinstance(mask, Tensor) and not pattern.has_diagonal and lengths_kv is None:
        lengths_kv = _used_keys(mask, shape)

    options |= {"layout": "bshd", "mask": mask, "bias": bias, "lengths_kv": lengths_kv}
    out = clearhead.attention(q, k, v, **options) if sinks is None else _attend_with_sinks(q, k, v, sinks, **options)
    if documents is not None and documents.sound is not None:
        out = out.where(documents.sound.to(out.device), torch.nan)
    return out.contiguous(), None


def _attend_packed(q: Tensor, k: Tensor, v: Tensor, documents: Documents, **options: Any) -> Any:
    rows = q.shape[:2]
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    if documents.order is not None:
        q, k, v = (x.index_select(0, documents.order) for x in (q, k, v))
    out = clearhead.attention(
        q, k, v, layout="thd", cu_seqlens_q=documents.starts_q, cu_seqlens_kv=documents.starts_kv, **options
    )
    if documents.slots is not None:
        out = out.index_select(0, documents.slots)
    return out.unflatten(0, rows).contiguous()


def _attend_with_sinks(q: Tensor, k: Tensor, v: Tensor, logits: Tensor, /, **options: Any) -> Any:
    """`logits` has a sink for each query, [batch, heads, queries, 1], which takes its share of the softmax."""
    out, lse = clearhead.attention(q, k, v, return_lse=True, **options)
    return (out * torch.sigmoid(lse[..., None] - logits).transpose(1, 2)).to(out.dtype)


def _one_mask(pattern: Pattern, documents: Documents | None, indices: Tensor | None, shape: Shape) -> Any:
    """All that attention's other options do not say. It is quadratic only if the pattern's mask already is."""
    batch, _, queries, keys = shape
    if indices is not None:
        return clearhead.Mask.from_indices(pattern.only_allowed(as_lists(indices), documents, keys))
    if documents is None:
        return pattern.mask
    mask = None if pattern.mask is None else pattern.mask_rows(0)
    if mask is not None and (mask.dim() != 4 or mask.shape[2] != 1 or mask.dtype != torch.bool):
        return mask & documents.as_mask(batch, queries, keys, pattern.device)
    ranges = documents.as_ranges(batch, queries, keys, pattern.device)
    return clearhead.Mask.from_ranges(ranges if mask is None else ranges * mask[:, :, 0, :, None, None])


def _used_keys(mask: Tensor, shape: Shape) -> Tensor | None:
    """Spares decoding the empty end of a static cache. Uncompiled, finding it would cost more host time than that."""
    if not torch.compiler.is_compiling() or shape[2] != 1 or mask.shape != shape:
        return None
    return (mask.flatten(1) * torch.arange(1, shape[3] + 1, device=mask.device)).amax(1)
