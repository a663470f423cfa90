"""Checks that a mask and a call's boundaries were made for the tokens that an attention layer really has."""

from typing import Any

import torch
from torch import Tensor

from clearhead.compat.transformers._calls import ONLY_ONE_SIDE, TEXT, Text, current
from clearhead.compat.transformers._documents import Documents, check_boundaries, from_boundaries, token_positions
from clearhead.compat.transformers._packing import find_packing
from clearhead.compat.transformers._pattern import Pattern, Shape
from clearhead.compat.transformers._traits import attends_within_text


def fitted(pattern: Pattern, shape: Shape, keywords: dict[str, Any]) -> Pattern:
    """The pattern, or what holds of it for other tokens, such as those that a wrapper has gathered from all ranks."""
    batch, _, queries, keys = pattern.shape
    numbers_rows = pattern.documents is not None or pattern.is_numbered
    same_for_all_queries = not (pattern.has_diagonal or numbers_rows) and (not pattern.is_dense or queries == 1)
    same_for_all_rows = not numbers_rows and (batch == 1 or pattern.mask is None)
    if keys == shape[3] and (queries == shape[2] or same_for_all_queries) and (batch == shape[0] or same_for_all_rows):
        return pattern

    def refusal(fix: str) -> ValueError:
        return ValueError(
            f"clearhead: the mask was made for {queries} queries and {keys} keys in {batch} rows, but attention got "
            f"{shape[2]} and {shape[3]} in {shape[0]}{fix}"
        )

    if pattern.is_dense or (pattern.has_diagonal and (queries != keys or shape[2] != shape[3])):
        raise refusal(". Build the mask for the tokens that attention gets.")
    if isinstance(pattern.mask, Tensor) and not pattern.mask.all():
        raise refusal(", whose padding is unknown. Pack the batch instead of padding it.")
    if pattern.is_numbered and keywords.get("position_ids") is None and keywords.get("cu_seq_lens_q") is None:
        raise refusal(", whose documents are unknown. Pass their position_ids or cu_seq_lens with them.")
    return Pattern(shape, pattern.dtype, pattern.device, pattern.causal, pattern.window, pattern.chunk)


def documents_of_layer(
    layer: torch.nn.Module, pattern: Pattern, shape: Shape, keywords: dict[str, Any], has_tensor: bool
) -> Documents | None:
    """The pattern's documents, or those in the layer's keywords where no mask has accounted for them."""
    batch, _, queries, keys = shape
    text: Text | None = keywords.get(TEXT)
    if (keywords.get("cu_seq_lens_q") is None) != (keywords.get("cu_seq_lens_k") is None):
        raise ValueError(ONLY_ONE_SIDE)
    sees_text = pattern.causal or pattern.is_numbered or attends_within_text(layer)

    if keywords.get("cu_seq_lens_q") is not None:
        if text is None or not text.boundaries:
            return _from_keywords(keywords, batch * queries, batch * keys, unowned=0)
        if not sees_text:
            return pattern.documents
        rows, length = text.shape
        if (pattern.is_settled and pattern.is_numbered) or (has_tensor and text.has_our_mask):
            check_boundaries("cu_seq_lens_q", keywords["cu_seq_lens_q"], rows * length, unowned=length)
            return pattern.documents
        queries = keys if text.shape == (batch, keys) else queries
        # Padding may follow the last boundary. But for gathered tokens, one within the caller's shard is the shard's.
        unowned = queries if queries <= length else min(queries, batch * (queries - length) - 1)
        return _from_keywords(keywords, batch * queries, batch * keys, unowned)

    if pattern.is_settled or pattern.is_dense or not sees_text or queries != keys or pattern.lengths_kv is not None:
        return pattern.documents
    position_ids = None if has_tensor else keywords.get("position_ids")
    if position_ids is None and text is None:
        _refuse_lost_packing(batch, queries)
    positions = token_positions(position_ids, batch, queries)
    real = pattern.mask[:, 0, 0].expand(batch, -1) if isinstance(pattern.mask, Tensor) and not has_tensor else None
    if positions is None and text is not None and not (has_tensor and text.is_masked):
        position_ids = text.positions  # the model makes its own mask, or none
        if text.shape == (batch, queries):
            positions, real = text.positions, text.real()
    is_shorter = position_ids is not None and position_ids.dim() == 2 and position_ids.shape[1] < queries
    if positions is None and is_shorter and not has_tensor:
        raise ValueError(
            f"clearhead: position_ids number fewer tokens than the {queries} in each row that attention got, whose "
            "documents are therefore unknown. Gather position_ids with the tokens."
        )
    packing = find_packing((batch, queries), positions, {}, real, False, pattern.device)
    return None if packing is None else packing.documents(pattern.chunk)


def keeps_last_queries(pattern: Pattern, documents: Documents, shape: Shape, keywords: dict[str, Any]) -> bool:
    """Whether the documents were made for as many queries as there are keys, of which the layer has only the last."""
    batch, _, queries, keys = shape
    text = keywords.get(TEXT)
    return queries != keys and (documents is pattern.documents or (text is not None and text.shape == (batch, keys)))


def _refuse_lost_packing(batch: int, length: int) -> None:
    """The call cannot stand in for the keywords, since a checkpoint's recompute would find it gone."""
    call = current.call
    if call is not None and call.text is not None and call.text.shape == (batch, length) and not call.text.has_our_mask:
        call.refuse_packing("gives its attention neither a mask from transformers nor its keywords")


def _from_keywords(keywords: dict[str, Any], queries: int, keys: int, unowned: int) -> Documents:
    check_boundaries("cu_seq_lens_q", keywords["cu_seq_lens_q"], queries, unowned)
    check_boundaries("cu_seq_lens_k", keywords["cu_seq_lens_k"], keys, unowned)
    return from_boundaries(keywords["cu_seq_lens_q"], keywords["cu_seq_lens_k"], queries, keys, unowned)
