"""The lists that a Mask holds, as MaskLists in src/core/params.hpp describes them, and the booleans that they mean."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from clearhead._call.operators import call, library

TILE = 128  # the side of a pattern
WHOLE = -1
NO_BLOCK = 2**31 - 1


class Lists(NamedTuple):
    """Each is the row of the argument table that has its name after "mask_"."""

    ranges: Tensor | None = None
    blocks: Tensor | None = None
    cuts: Tensor | None = None
    patterns: Tensor | None = None
    block_queries: int = 1
    block_keys: int = 1

    def outer_shape(self) -> tuple[int, ...]:
        """[b, h, lists], or [h, lists] for packed sequences."""
        return tuple(self.main().shape[: -1 if self.ranges is None else -2])

    def main(self) -> Tensor:
        main = self.blocks if self.ranges is None else self.ranges
        assert main is not None
        return main

    def change_each_list(self, change: Any) -> "Lists":
        """`change` maps each tensor that starts with the outer shape."""
        ranges, blocks, cuts = (None if x is None else change(x) for x in (self.ranges, self.blocks, self.cuts))
        return Lists(ranges, blocks, cuts, self.patterns, self.block_queries, self.block_keys)

    def with_batch(self) -> "Lists":
        return self if len(self.outer_shape()) == 3 else self.change_each_list(lambda x: x[None])


ROWS = tuple(f"mask_{name}" for name in Lists._fields)


def _made_by(operator: Any, given: Tensor) -> Tensor:
    flat: Tensor = operator(given) if torch.compiler.is_dynamo_compiling() else call(operator, given)
    return flat.view(*given.shape[:-1], torch.sym_max(given.shape[-1], 1))


def clamped_ranges(ranges: Tensor) -> Tensor:
    return _made_by(torch.ops.clearhead._mask_ranges.default, ranges)


def sorted_blocks(indices: Tensor) -> Tensor:
    return _made_by(torch.ops.clearhead._mask_blocks.default, indices)


def _traced(given: Tensor) -> Tensor:
    return given.new_empty((*given.shape[:-1], torch.sym_max(given.shape[-1], 1)), dtype=torch.int32).flatten()


torch.library.register_fake("clearhead::_mask_ranges", _traced, lib=library)
torch.library.register_fake("clearhead::_mask_blocks", _traced, lib=library)


def sees(lists: Lists, queries: Tensor, keys: Tensor) -> Tensor:
    """Booleans [b or 1, h or 1, len(queries), len(keys)], for int64 rows that the mask has."""
    lists = lists.with_batch()
    if lists.ranges is not None:
        seen = torch.zeros((), dtype=torch.bool, device=queries.device)
        for ends in lists.ranges[:, :, None, keys].unbind(-2):
            seen = seen | ((ends[..., 0] <= queries[:, None]) & (queries[:, None] < ends[..., 1]))
        return seen
    rows = queries // lists.block_queries
    blocks = lists.main()[:, :, rows].contiguous()
    wanted = (keys // lists.block_keys).int().expand(*blocks.shape[:-1], -1).contiguous()
    entries = torch.searchsorted(blocks, wanted).clamp_(max=blocks.shape[-1] - 1)
    listed = blocks.gather(-1, entries) == wanted
    if lists.cuts is None or lists.patterns is None:
        return listed
    cuts = lists.cuts[:, :, rows].gather(-1, entries)
    words = lists.patterns[cuts.clamp(min=0), queries[:, None] % TILE, keys % TILE // 64]
    return listed & ((cuts == WHOLE) | ((words >> keys % 64) & 1).bool())
