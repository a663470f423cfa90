"""Masks for where only the shapes are known: in `clearhead verify` and `explain`, and in a capture without values."""

import torch
from torch import Tensor

from clearhead._masks.lists import WHOLE, sorted_blocks


def random_ranges(shape: list[int], queries: int, generator: torch.Generator) -> Tensor:
    """Runs of keys share their ranges, so that tiles are whole, cut and hidden."""
    *outer, keys, entries, ends = shape
    run = max(1, min(keys // 3, 160))
    ranges = torch.randint(
        -queries // 2, queries * 3 // 2 + 1, (*outer, keys // run + 1, entries, ends), generator=generator
    )
    return ranges.sort().values.clamp(min=0).repeat_interleave(run, -3)[..., :keys, :, :]


def random_indices(shape: list[int], blocks: int, generator: torch.Generator) -> Tensor:
    """With repeats, and some that are no block."""
    return torch.randint(-1, blocks + 1, shape, generator=generator)


def random_row(name: str, shape: list[int], sizes: tuple[int, int], generator: torch.Generator) -> Tensor:
    """For a row of the argument table. `sizes` counts the queries, and the blocks of keys."""
    if name == "mask_ranges":
        return random_ranges(shape, sizes[0], generator)
    if name == "mask_blocks":
        return sorted_blocks(random_indices(shape, sizes[1], generator))
    return torch.randint(*((WHOLE, 1) if name == "mask_cuts" else (-(2**63), 2**63 - 1)), shape, generator=generator)
