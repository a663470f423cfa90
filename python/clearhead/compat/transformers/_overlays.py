"""Turns any mask function of transformers' into a Mask: images that see themselves, prefixes, padded chunks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from clearhead import Mask
from clearhead._call.torch_private import are_functorch_transforms_active, unchecked_side_effects
from clearhead._masks.lists import TILE
from clearhead.compat.flex._in_graph import function_in_graph
from clearhead.compat.transformers._pattern import Shape


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    """Asked while PyTorch 2.11 traces, it says True under torch.compile too."""
    return torch.compiler.is_exporting()


def _may_wait(device: torch.device) -> bool:
    return not (device.type == "meta" or are_functorch_transforms_active() or is_tracing(torch.empty(0, device=device)))


def as_mask(
    mask_function: Callable[..., Any],
    shape: Shape,
    q_offset: int | Tensor,
    kv_offset: int,
    padding: Tensor | None,
    device: torch.device,
) -> Mask | None:
    """None where booleans are better: for the few queries of a decoding step, and where nothing may wait."""
    batch, _, queries, keys = shape
    if torch.compiler.is_dynamo_compiling() and not _is_exporting():
        if queries <= TILE:
            return None
    elif queries == 1 or not _may_wait(device):
        return None
    padding = masking_utils.prepare_padding_mask(padding, keys, kv_offset)

    def mask_mod(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Any:
        query, key = query + q_offset, key + kv_offset
        keep = mask_function(row, head, query, key)
        return keep if padding is None else keep & padding[row, key].bool()

    if torch.compiler.is_dynamo_compiling():
        mask: Mask = unchecked_side_effects(function_in_graph, mask_mod, batch, queries, keys, device)
        return mask
    return Mask.from_function(mask_mod, batch, None, queries, keys, device)
