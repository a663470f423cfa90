"""FlexAttention's arguments: what is refused, and how a BlockMask becomes a Mask."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, FlexKernelOptions

from clearhead import Mask
from clearhead._call.torch_private import unchecked_side_effects
from clearhead._call.types import wrong_type
from clearhead.compat._translate import unsupported
from clearhead.compat.flex._in_graph import lowered_in_graph
from clearhead.compat.flex._kept import converted_once

# None of them changes the function that is computed. PyTorch leaves the last ones out of its own list.
_TUNING = (*FlexKernelOptions.__annotations__, "SPLIT_KV", "IS_DIVISIBLE", "FLOAT32_PRECISION")


def refuse_score_mod(score_mod: Any) -> None:
    if score_mod is not None:
        raise ValueError(
            "clearhead: score_mod is given, which is not supported. Call clearhead.attention(q, k, v, layout='bhsd', "
            "mask=clearhead.Mask.from_block_mask(block_mask)) with the option that does the same: softcap=c for "
            "c * tanh(score / c), alibi_slopes for a penalty on distance, bias for a table added to the scores, or "
            "scale for a factor. Scores set to -inf belong in the mask_mod. Anything else needs PyTorch's function."
        )


def check_kernel_options(options: Any) -> None:
    if not isinstance(options, Mapping | None):
        raise wrong_type("kernel_options", options, "a dict or None")
    for name, value in (options or {}).items():
        if not isinstance(name, str) or name.removeprefix("fwd_").removeprefix("bwd_") not in _TUNING:
            raise unsupported(f"kernel_options[{name!r}]", value, "Leave it out; Clearhead chooses its own kernels.")


def check_tensors(query: Any, key: Any, value: Any, enable_gqa: bool) -> None:
    for name, x in (("query", query), ("key", key), ("value", value)):
        if not isinstance(x, Tensor):
            raise wrong_type(name, x, "a torch.Tensor")
        if x.is_nested:
            raise ValueError(f"clearhead: {name} is a nested tensor. Use clearhead.attention with layout='thd'.")
        if x.dim() != 4:
            raise ValueError(f"clearhead: {name} has shape {list(x.shape)}. Pass [batch, heads, length, size].")
    if not enable_gqa and query.shape[1] != key.shape[1]:
        raise ValueError(
            f"clearhead: query has {query.shape[1]} heads and key has {key.shape[1]}. Pass enable_gqa=True."
        )


def mask_of(block_mask: Any, batch: int, heads: int) -> Mask | None:
    if block_mask is None or isinstance(block_mask, Mask):
        return block_mask
    if not isinstance(block_mask, BlockMask):
        raise wrong_type("block_mask", block_mask, "a BlockMask, a clearhead.Mask or None")
    made_for = (1, 1, *block_mask.kv_num_blocks.shape)[-3:-1]
    for name, given, needed in zip(("batch entries", "heads"), made_for, (batch, heads), strict=True):
        if given != 1 and given != needed:  # FlexAttention's kernels disagree on what that means
            raise ValueError(
                f"clearhead: block_mask was made for {given} {name}, but query has {needed}. Build it for those, or "
                "with None for one that all share."
            )
    if not torch.compiler.is_compiling():
        return converted_once(block_mask, batch, heads)
    # create_mask enters and leaves a function mode, which a compiled checkpoint takes for a side effect.
    mask: Mask = unchecked_side_effects(lowered_in_graph, block_mask, batch, heads)
    return mask
