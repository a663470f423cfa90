"""Top-k attention: keeps the keys that a model's indexer picks for each query as a list."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from clearhead.compat.transformers._pattern import Pattern
from clearhead.compat.transformers._traits import NAME


def as_lists(indices: Tensor) -> Tensor:
    """[batch, 1 or heads, queries, n]."""
    return indices[:, None] if indices.dim() == 3 else indices


def keep_lists(modeling: Any) -> None:
    """Such a model spreads its lists over a queries-by-keys mask, by a function that its module has imported."""
    stock = getattr(modeling, "build_attention_mask_from_topk", None)
    if stock is not None and not hasattr(stock, NAME):
        modeling.build_attention_mask_from_topk = _in_place_of(stock)


def _in_place_of(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def build(config: Any, topk_indices: Tensor, query_states: Tensor, kv_length: int) -> Any:
        if config._attn_implementation != NAME:
            return stock(config, topk_indices, query_states, kv_length)
        lists = as_lists(topk_indices)
        batch, heads, queries, _ = lists.shape
        pattern = Pattern((batch, heads, queries, kv_length), query_states.dtype, lists.device, causal=False)
        pattern.indices, pattern.is_dense = lists, True
        return pattern

    setattr(build, NAME, True)
    return build


def with_appended_keys(pattern: Pattern) -> Pattern | Tensor:
    """DeepSeek V4 appends compressed keys to a window's, and their mask to the window's. Lists replace both.

    It waits for the GPU, to learn the longest list and that the appended floats only hide keys.
    """
    window, appended = pattern.before_appending, pattern.appended
    assert window is not None
    assert appended is not None
    batch, _, queries, keys = window.shape
    if not window.causal or window.window is None or window.chunk is not None or appended.shape[-1] == 0:
        return pattern.floats()
    seen = appended == 0
    places = seen.cumsum(-1, dtype=torch.int32)
    longest, only_hides = torch.stack([places[..., -1].max(), (seen | appended.isneginf()).all()]).tolist()
    if not only_hides:
        return pattern.floats()
    ranks = torch.arange(1, longest + 1, dtype=torch.int32, device=seen.device).expand(*seen.shape[:-1], -1)
    chosen = torch.searchsorted(places, ranks.contiguous(), out_int32=True) + keys  # past the end where there is none

    end = keys if window.lengths_kv is None else window.lengths_kv.view(-1, 1, 1, 1)
    last = torch.arange(queries, device=seen.device)[:, None] + (end - queries)
    near = (last - torch.arange(min(window.window[0] + 1, keys), device=seen.device)).expand(batch, 1, -1, -1)
    listed = Pattern(pattern.shape, pattern.dtype, pattern.device, causal=False)
    listed.indices = torch.cat([window.only_allowed(near, window.documents, keys).int(), chosen], -1)
    listed.is_dense, listed.is_numbered, listed.is_settled = True, window.is_numbered, window.is_settled
    return listed
