"""The lists that a Mask holds, as MaskLists in src/core/params.hpp describes them, and the booleans that they mean."""

from collections.abc import Mapping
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

    def share(self, axis: str, total: int, part: slice) -> "Lists":
        """For `part` of the `total` sequences ("b") or query heads ("h"), which splits no group of heads unevenly."""
        outer = self.outer_shape()
        dim = len(outer) - (3 if axis == "b" else 2)
        if dim < 0 or outer[dim] == 1:
            return self
        sharing = total // outer[dim]
        first, last = part.start // sharing, (part.stop - 1) // sharing
        return self.change_each_list(lambda x: x.narrow(dim, first, last + 1 - first).contiguous())

    def for_repeated_keys(self, key_heads: int, repeats: int) -> "Lists":
        """For a call in which each of so many key heads has become `repeats` consecutive ones."""
        outer = self.outer_shape()
        if key_heads == 1 or repeats == 1 or outer[-2] != key_heads:
            return self
        return self.change_each_list(lambda x: x.repeat_interleave(repeats, len(outer) - 2))


ROWS = tuple(f"mask_{name}" for name in Lists._fields)


def rows_of(lists: Lists) -> dict[str, Any]:
    return dict(zip(ROWS, lists, strict=True))


def lists_in(arguments: Mapping[str, Any]) -> Lists | None:
    if arguments.get("mask_ranges") is None and arguments.get("mask_blocks") is None:
        return None
    return Lists(*(arguments.get(row, default) for row, default in zip(ROWS, Lists(), strict=True)))


def _shape_for(given: Tensor) -> tuple[int, ...]:
    """A list has at least one entry."""
    return (*given.shape[:-1], 1) if given.shape[-1] == 0 else given.shape


def _made_by(operator: Any, given: Tensor) -> Tensor:
    flat: Tensor = operator(given) if torch.compiler.is_dynamo_compiling() else call(operator, given)
    return flat.view(_shape_for(given))


def clamped_ranges(ranges: Tensor) -> Tensor:
    return _made_by(torch.ops.clearhead._mask_ranges.default, ranges)


def sorted_blocks(indices: Tensor) -> Tensor:
    return _made_by(torch.ops.clearhead._mask_blocks.default, indices)


def _traced(given: Tensor) -> Tensor:
    return given.new_empty(_shape_for(given), dtype=torch.int32).flatten()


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
    if lists.cuts is None or lists.patterns is None or len(lists.patterns) == 0:
        return listed
    cuts = lists.cuts[:, :, rows].gather(-1, entries)
    whole = (cuts < 0) | (cuts >= len(lists.patterns))
    words = lists.patterns[cuts.masked_fill(whole, 0), queries[:, None] % TILE, keys % TILE // 64]
    return listed & (whole | ((words >> keys % 64) & 1).bool())
