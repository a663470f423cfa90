"""Keeps the Mask of each BlockMask, for as long as nothing that it was made from has changed."""

import weakref

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from clearhead import Mask
from clearhead._call.torch_private import assert_async, version_of, without_dispatch_modes
from clearhead.compat.flex._block_lists import block_lists, for_each_that_differs
from clearhead.compat.flex._reads import Reads

_UNSEEN_WRITE = (
    "clearhead: a tensor of block_mask or its mask_mod was written where PyTorch does not note it, as by a CUDA graph, "
    "a collective or .data. Make a new BlockMask after such a write."
)


class _Kept:
    def __init__(self, mask: Mask, facts: object, sources: list[Tensor]) -> None:
        self.mask, self.facts = mask, facts
        self.sources = [(weakref.ref(x), version_of(x), x.detach().clone()) for x in sources]

    def holds_for(self, facts: object, sources: list[Tensor]) -> bool:
        """Values on a GPU are compared without a wait, which can only confirm what their versions say."""
        if facts != self.facts or len(sources) != len(self.sources):
            return False
        confirmations = []
        for x, (source, version, copy) in zip(sources, self.sources, strict=True):
            if (x.shape, x.dtype, x.device) != (copy.shape, copy.dtype, copy.device):
                return False
            same = ((x == copy) | (x.isnan() & copy.isnan()) if x.is_floating_point() else x == copy).all()
            if x.is_cuda and x is source() and version is not None and version == version_of(x):
                confirmations.append(same)
            elif not same:
                return False
        if confirmations:
            assert_async(torch.stack(confirmations).all(), _UNSEEN_WRITE)
        return True


_kept: weakref.WeakKeyDictionary[BlockMask, dict[tuple[int, int], _Kept]] = weakref.WeakKeyDictionary()


def converted_once(block_mask: BlockMask, batch: int, heads: int) -> Mask:
    # A selective checkpoint must see the same operators when it recomputes, and training may follow inference.
    with without_dispatch_modes(), torch.inference_mode(False), torch.no_grad():
        lists = block_lists(block_mask)
        facts: list[object] = [tuple(block_mask.seq_lengths), tuple(block_mask.BLOCK_SIZE), len(lists)]
        if 0 not in block_mask.seq_lengths:
            reads = Reads(block_mask.mask_mod, lists[0].device)
            facts, lists = facts + reads.steps, lists + reads.tensors
        by_shape = _kept.setdefault(block_mask, {})
        kept = by_shape.get((batch, heads))
        if kept is None or not kept.holds_for(facts, lists):
            mask = Mask.from_block_mask(for_each_that_differs(block_mask, batch, heads))
            kept = by_shape[batch, heads] = _Kept(mask, facts, lists)
        return kept.mask
