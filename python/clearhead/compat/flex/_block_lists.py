"""The part of a BlockMask that says what is visible."""

from typing import Any

from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_mask


def block_lists(block_mask: BlockMask) -> list[Tensor]:
    lists = block_mask.kv_num_blocks, block_mask.kv_indices, block_mask.full_kv_num_blocks, block_mask.full_kv_indices
    return [x for x in lists if x is not None]


def for_each_that_differs(block_mask: BlockMask, batch: int, heads: int) -> BlockMask:
    """FlexAttention gives `mask_mod` the true batch entry and head, also where all of them share their lists."""
    lists, outer = block_lists(block_mask), [-1, -1]
    if 0 not in block_mask.seq_lengths:
        sizes = (2 if batch > 1 else 1), (2 if heads > 1 else 1)
        probe = create_mask(block_mask.mask_mod, *sizes, 1, 1, lists[0].device)
        # vmap repeats a result that does not depend on an argument by a stride of 0.
        outer = [size if size > 1 and probe.stride(axis) != 0 else -1 for axis, size in enumerate((batch, heads))]
    spread: list[Any] = [None] * 8
    for place, x in enumerate(lists):
        rank = 3 + place % 2  # counts and indices take turns
        spread[place] = x[(None,) * (rank - x.dim())].expand(*outer, *[-1] * (rank - 2))
    return BlockMask(block_mask.seq_lengths, *spread, BLOCK_SIZE=block_mask.BLOCK_SIZE, mask_mod=block_mask.mask_mod)  # type: ignore[misc]
