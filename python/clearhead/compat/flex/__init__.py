"""torch.nn.attention.flex_attention, with Clearhead as its `flex_attention`. The other names are PyTorch's own."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.nn.attention.flex_attention import (
    AuxOutput,
    AuxRequest,
    BlockMask,
    FlexKernelOptions,
    and_masks,
    create_block_mask,
    create_mask,
    noop_mask,
    or_masks,
)

import clearhead
from clearhead._call.types import wrong_type
from clearhead.compat._translate import number, unsupported
from clearhead.compat.flex._arguments import check_kernel_options, check_tensors, mask_of, refuse_score_mod

__all__ = [
    "AuxOutput",
    "AuxRequest",
    "BlockMask",
    "FlexKernelOptions",
    "and_masks",
    "create_block_mask",
    "create_mask",
    "flex_attention",
    "noop_mask",
    "or_masks",
]


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: BlockMask | clearhead.Mask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """What compiled FlexAttention computes, with or without a compiler. Tensors are [batch, heads, length, size].

    It takes no `score_mod` and returns no `max_scores`. `kernel_options` only tune other kernels, and change nothing.
    """
    refuse_score_mod(score_mod)
    check_kernel_options(kernel_options)
    check_tensors(query, key, value, enable_gqa)
    if return_aux is not None:
        if not isinstance(return_aux, AuxRequest):
            raise wrong_type("return_aux", return_aux, "an AuxRequest")
        if return_lse:
            raise ValueError("clearhead: return_lse and return_aux are both given. Pass AuxRequest(lse=True) alone.")
        if return_aux.max_scores:
            fix = "For each head's largest score, call clearhead.attention with return_max_logit=True."
            raise unsupported("return_aux.max_scores", True, fix)
        return_lse = return_aux.lse
    if key.shape[0] == 1 != query.shape[0]:  # one cache for the whole batch
        key, value = (x.expand(query.shape[0], -1, -1, -1) for x in (key, value))

    mask = mask_of(block_mask, query.shape[0], query.shape[1])
    result = clearhead.attention(
        query, key, value, layout="bhsd", mask=mask, scale=number("scale", scale), return_lse=bool(return_lse)
    )
    if return_aux is None:
        return result
    return (result[0], AuxOutput(lse=result[1])) if return_lse else (result, AuxOutput())
