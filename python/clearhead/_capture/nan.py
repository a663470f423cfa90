"""Decides whether a pass made NaN of its own, or only passed on what it was given."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from clearhead._call.table import OPTIONAL_TENSORS


def results_with_nan(results: Mapping[str, Tensor]) -> list[str]:
    # A maximum is NaN if any entry is, and needs no memory of the result's size.
    return [name for name, result in results.items() if result.numel() and bool(result.amax().isnan())]


def _used_rows(shape: torch.Size, starts: Tensor | None, lengths: Tensor | None) -> Tensor:
    """On the CPU, [tokens] or [batch, rows]. Invalid lengths give some answer and no error."""
    positions = torch.arange(shape[-1])
    if starts is None:
        return (positions < (shape[-1] if lengths is None else lengths.cpu()[:, None])).expand(shape)
    starts = starts.cpu().long().contiguous()
    ends = torch.cat([starts[1:] if lengths is None else starts[:-1] + lengths.cpu(), starts.new_zeros(1)])
    return positions < ends[torch.searchsorted(starts, positions, right=True) - 1]


def _used_rows_are_finite(x: Tensor, layout: str, starts: Tensor | None, lengths: Tensor | None) -> bool:
    across = (layout.index("h"), layout.index("d"))
    finite = (x.amax(across).isfinite() & x.amin(across).isfinite()).cpu()
    finite = finite.T if layout == "sbhd" else finite
    return bool(finite[_used_rows(finite.shape, starts, lengths)].all())


def _used_slots_are_finite(cache: Tensor, table: Tensor, lengths: Tensor) -> bool:
    """An entry outside the cache counts as finite, so that the call is captured."""
    table, size = table.cpu().long(), cache.shape[1]
    used = torch.arange(table.shape[1] * size).view(-1, size) < lengths.cpu()[:, None, None]
    is_read = used[..., 0] & (table >= 0) & (table < len(cache))
    finite = (cache.amax((2, 3)).isfinite() & cache.amin((2, 3)).isfinite()).cpu()
    return bool(finite[table[is_read]][used[is_read]].all())


def inputs_are_finite(arguments: Mapping[str, Any]) -> bool:
    """Of the operator's arguments. Padding may hold anything, and -inf is an ordinary bias or sink."""
    layout, queries = arguments["layout"], (arguments["cu_seqlens_q"], arguments["lengths_q"])
    keys = arguments["cu_seqlens_kv"], arguments["lengths_kv"]
    if layout == "thd" and keys[0] is None:
        keys = queries[0], queries[1] if keys[1] is None else keys[1]
    rows = {name: (arguments.get(name), layout, *queries) for name in ("q", "out", "grad_out")}
    if (table := arguments["page_table"]) is None:
        rows |= {name: (arguments[name], layout, *keys) for name in "kv"}
    elif not all(_used_slots_are_finite(arguments[name], table, arguments["lengths_kv"]) for name in "kv"):
        return False
    if (grad_lse := arguments.get("grad_lse")) is not None:
        rows["grad_lse"] = (grad_lse[..., None], "htd" if layout == "thd" else "bhsd", *queries)
    others = (arguments[name] for name in OPTIONAL_TENSORS)
    scores = [x for x in others if x is not None and x.is_floating_point()]
    return all(bool(x.amax() < math.inf) for x in scores if x.numel()) and all(
        _used_rows_are_finite(x, *where) for x, *where in rows.values() if x is not None and x.numel()
    )
