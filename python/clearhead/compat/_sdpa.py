"""The drop-ins for PyTorch's attention functions."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.bias import CausalBias, CausalVariant
from torch.nn.attention.varlen import AuxRequest

import clearhead
from clearhead.compat import _context_parallel, _nested
from clearhead.compat._translate import length_hint, unsupported


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Takes and returns what torch.nn.functional.scaled_dot_product_attention does."""
    options = {"causal": is_causal, "scale": _number(scale), "dropout": _number(dropout_p)}
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        _check_operand(name, tensor)
    if query.is_nested or key.is_nested or value.is_nested:
        return _nested.attention(query, key, value, attn_mask, enable_gqa, options)
    if is_causal and isinstance(attn_mask, CausalBias):
        raise ValueError(
            "clearhead: attn_mask is a CausalBias, and is_causal=True is given too. "
            "CausalBias should not be used with causal=True: leave one out."
        )

    sharing = _context_parallel.in_force()  # also for a DTensor, so that a later recompute knows of the block
    if type(query) is not Tensor and (of_query := _context_parallel.of_dtensor(query)) is not None:
        from clearhead.compat._whole_sequence import local, sharded_like  # torch.distributed is slow to import

        out = _attend(local(query), local(key), local(value), local(attn_mask), enable_gqa, of_query, options)
        return sharded_like(out, query)
    return _attend(query, key, value, attn_mask, enable_gqa, sharing, options)


def _number(value: Any) -> Any:
    """PyTorch takes a tensor of no dimensions, or a bool, for a float."""
    is_constant = isinstance(value, Tensor) and value.dim() == 0 and not value.requires_grad
    return float(value) if is_constant or isinstance(value, bool) else value


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    enable_gqa: bool,
    sharing: _context_parallel.Sharing | None,
    options: dict[str, Any],
) -> Tensor:
    rank = max(query.dim(), key.dim(), value.dim())
    q, k, v = (_with_rank(tensor, max(rank, 4)) for tensor in (query, key, value))
    batch = _common_batch(q, k, v)
    if sharing is not None and mask is not None and options["causal"]:
        raise ValueError("clearhead: attn_mask is given with is_causal=True inside context_parallel(). Fold them.")
    if 0 in (q.shape[-3], q.shape[-1], v.shape[-1]):
        return _without_columns(query, key, value, mask, enable_gqa, sharing, options)
    heads, kv_heads = _common_heads(q.shape[-3], k.shape[-3], v.shape[-3], enable_gqa)

    align = "top_left"
    if isinstance(mask, CausalBias):
        if sharing is not None:
            raise ValueError("clearhead: attn_mask is a causal bias. Inside context_parallel(), pass is_causal=True.")
        options, align, mask = options | {"causal": True}, _corner(mask, q.shape[-2], k.shape[-2]), None
    elif mask is not None:
        # Under context parallelism the number of keys is not known yet.
        keys = mask.shape[-1] if sharing is not None and isinstance(mask, Tensor) and mask.dim() else k.shape[-2]
        mask = _flat_mask(mask, (*batch, heads, q.shape[-2], keys), rank)

    q = _flat_batch(_with_heads(q, heads), batch)
    k = _flat_batch(_with_heads(k, kv_heads), batch)
    v = _flat_batch(_with_heads(v, kv_heads), batch)
    if sharing is None:
        masking: dict[str, Any] = {"bias" if mask is not None and mask.is_floating_point() else "mask": mask}
        out = clearhead.attention(q, k, v, layout="bhsd", align=align, **masking, **options)
    else:
        from clearhead.compat import _whole_sequence

        out = _whole_sequence.attention(sharing, q, k, v, mask, **options)
    result: Tensor = out if rank == 4 else out.view((*batch, *out.shape[1:])[-rank:])
    return result


def _without_columns(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool,
    sharing: _context_parallel.Sharing | None, options: dict[str, Any],
) -> Tensor:  # fmt: skip
    """For no heads, or a head size of 0. A column of zeros changes no score."""
    if query.dim() > 2 and query.shape[-3] == 0:
        return query @ key.mT @ value
    q, k, v = (functional.pad(x, (0, 1)) if x.shape[-1] == 0 else x for x in (query, key, value))
    return _attend(q, k, v, mask, enable_gqa, sharing, options)[..., : value.shape[-1]]


def varlen_attn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    *,
    return_aux: AuxRequest | None = None,
    scale: float | None = None,
    window_size: Sequence[int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> Any:
    """Takes and returns what torch.nn.attention.varlen.varlen_attn does."""
    if block_table is not None and seqused_k is None:
        raise ValueError("clearhead: block_table is given without seqused_k. Pass each sequence's number of keys.")
    if cu_seq_k is None and block_table is None:
        raise unsupported("cu_seq_k", cu_seq_k, "Pass cu_seq_q again if the keys are packed like the queries.")
    for name, tensor in (("query", query), ("key", key)):
        if isinstance(tensor, Tensor) and tensor.is_nested:
            raise TypeError(f"clearhead: {name} is a nested tensor. Pass its values() and offsets().")
        _check_operand(name, tensor)
    if not enable_gqa and query.shape[-2] != key.shape[-2]:
        raise ValueError(
            f"clearhead: query has {query.shape[-2]} heads and key has {key.shape[-2]}. Pass enable_gqa=True."
        )
    return clearhead.attention(
        query,
        key,
        value,
        layout="thd",
        cu_seqlens_q=cu_seq_q,
        cu_seqlens_kv=cu_seq_k if block_table is None else None,
        lengths_kv=seqused_k,
        page_table=block_table,
        max_seqlen_hint=length_hint(queries=max_q, keys=max_k),
        window=window_size,
        scale=_number(scale),
        deterministic=True if num_splits == 1 else None,
        return_lse=return_aux is not None and return_aux.lse,
    )


def _check_operand(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"clearhead: {name} is of type {type(tensor).__name__}. Pass a torch.Tensor.")
    if tensor.dim() < 2 and not tensor.is_nested:
        raise ValueError(f"clearhead: {name} has shape {list(tensor.shape)}. It needs at least two dimensions.")


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor if tensor.dim() == rank else tensor[(None,) * (rank - tensor.dim())]


def _common_batch(q: Tensor, k: Tensor, v: Tensor) -> tuple[int, ...]:
    batch = []
    for sizes in zip(q.shape[:-3], k.shape[:-3], v.shape[:-3], strict=True):
        wide = [size for size in sizes if size != 1]
        if any(size != wide[0] for size in wide):
            raise ValueError(
                f"clearhead: the batch dimensions of query {list(q.shape[:-3])}, key {list(k.shape[:-3])} and "
                f"value {list(v.shape[:-3])} do not broadcast."
            )
        batch.append(wide[0] if wide else 1)
    return tuple(batch)


def _common_heads(q: int, k: int, v: int, enable_gqa: bool) -> tuple[int, int]:
    """The heads of the output, and the fewest that the keys and values can share."""
    heads = q if enable_gqa else max(q, k, v)
    if not all(count > 0 and (heads % count == 0 if enable_gqa else count in (1, heads)) for count in (q, k, v)):
        fix = "Those of key and value must divide query's." if enable_gqa else "To group them, pass enable_gqa=True."
        raise ValueError(f"clearhead: query, key and value have {q}, {k} and {v} heads. {fix}")
    return heads, k if k % v == 0 else v if v % k == 0 else heads


def _with_heads(tensor: Tensor, heads: int) -> Tensor:
    if tensor.shape[-3] == heads:
        return tensor
    if tensor.shape[-3] == 1:
        return tensor.expand(*tensor.shape[:-3], heads, -1, -1)
    return tensor.repeat_interleave(heads // tensor.shape[-3], dim=-3)


def _flat_batch(tensor: Tensor, batch: tuple[int, ...]) -> Tensor:
    if len(batch) == 1 and tensor.shape[0] == batch[0]:
        return tensor
    return tensor.expand(*batch, -1, -1, -1).flatten(0, -4)


def _flat_mask(mask: Tensor, scores: tuple[int, ...], rank: int) -> Tensor:
    if not isinstance(mask, Tensor) or not (mask.dtype == torch.bool or mask.is_floating_point()):
        kind = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"clearhead: attn_mask is of type {kind}. Pass booleans, True to keep, or floats to add.")
    sizes = zip(mask.shape[::-1], scores[::-1], strict=False)
    if mask.dim() > rank or any(size != 1 and size != whole for size, whole in sizes):
        raise ValueError(
            f"clearhead: attn_mask has shape {list(mask.shape)}, which does not broadcast to {list(scores[-rank:])}."
        )
    if len(scores) == 4 or mask.dim() < 4:
        return mask
    if math.prod(mask.shape[:-3]) == 1:
        return mask.flatten(0, -4)
    return _flat_batch(mask, scores[:-3])


def _corner(bias: CausalBias, queries: int, keys: int) -> str:
    if bias.seq_len_q != queries or bias.seq_len_kv != keys:
        raise ValueError(
            f"clearhead: attn_mask is a causal bias for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, "
            f"but there are {queries} and {keys}."
        )
    return "bottom_right" if bias.variant == CausalVariant.LOWER_RIGHT else "top_left"
