"""Names a Mask in a few words, and draws what its constructor is given."""

import random
from typing import NamedTuple

import torch

from clearhead import Mask

FAR = (-(2**40), -(2**31), -1, 2**29, 2**31 - 1, 2**32, 2**32 + 1, 2**63 - 1)  # several wrap to 0 or 1 in 32 bits


class Pattern(NamedTuple):
    """The value of a Case's `mask`.

    Styles of ranges: "documents" has runs of keys with equal ranges, so whole, cut and hidden tiles; "scattered" has
    each key's own, some empty, reversed or far outside; "uneven" has a few queries that see all and many that see
    little. Of indices: "documents" lists neighbours, "scattered" has repeats and entries that are no block, "uneven"
    has mostly empty lists, and "same" has one list for all. Of functions and BlockMasks: "documents" is causal within
    documents beside a band, "scattered" draws whole, hidden and noisy squares, and "uneven" is as for ranges.
    """

    constructor: str  # "ranges", "indices", "function" or "block_mask"
    style: str = "documents"
    shared: str = "11"  # "b" or "1", and then "h" for query heads, "g" for key heads or "1"
    entries: int = 1  # n, for ranges and indices
    block: tuple = (1, 1)  # for indices, and a BlockMask's BLOCK_SIZE

    def build(self, sizes, packed, dtype, seed, device):
        """`sizes` has b, h, g, q, k and 1. When packed, q and k count all rows, and `longest` one sequence's keys."""
        draw = _Draw(self, sizes, seed)
        if self.constructor in ("function", "block_mask"):
            return draw.from_function(device)
        given = draw.ranges() if self.constructor == "ranges" else draw.indices()
        if dtype == torch.int32:
            given = given.clamp(-(2**31), 2**31 - 1)
        given = (given[0] if packed else given).to(device, dtype)
        return Mask.from_ranges(given) if self.constructor == "ranges" else Mask.from_indices(given, self.block)


class _Draw:
    def __init__(self, pattern, sizes, seed):
        self.pattern, self.queries, self.keys = pattern, sizes["q"], sizes["k"]
        self.longest = sizes.get("longest", self.keys)
        self.lead = ("longest" in sizes and 1) or sizes[pattern.shared[0]], sizes[pattern.shared[1]]
        self.generator, self.random = torch.Generator().manual_seed(seed), random.Random(seed)

    def below(self, limit, *shape):
        return torch.randint(max(limit, 1), (*self.lead, *shape), generator=self.generator)

    def runs(self, length):
        """For each of so many rows, the first row of its run and the end of it."""
        cuts = self.below(length, self.random.choice((1, 2, 5)))
        if self.random.random() < 0.3:
            cuts = cuts // 128 * 128
        rows, cuts = torch.arange(length)[:, None], cuts[:, :, None]
        return torch.where(cuts <= rows, cuts, 0).amax(-1), torch.where(cuts > rows, cuts, length).amin(-1)

    def with_far(self, values):
        far = torch.tensor(FAR)[self.below(len(FAR), *values.shape[2:])]
        return torch.where(self.below(12, *values.shape[2:]) == 0, far, values)

    def ranges(self):
        style, shape = self.pattern.style, (self.keys, self.pattern.entries)
        if style == "documents":
            ends = [torch.stack(self.runs(self.keys), -1) for _ in range(self.pattern.entries)]
            ranges = torch.stack(ends, -2) * self.queries // max(self.keys, 1)
            ranges[..., 1:, :] += self.below(self.queries + 1, 1, self.pattern.entries - 1, 1) - self.queries // 2
            return ranges
        # Near the diagonal, since the sequences of a pack stay apart.
        reach = self.longest * self.queries // max(self.keys, 1) + 2
        diagonal = torch.arange(self.keys)[:, None] * self.queries // max(self.keys, 1)
        starts = diagonal + self.below(2 * reach, *shape) - reach
        if style == "scattered":
            return self.with_far(torch.stack([starts, starts + self.below(reach, *shape) - reach // 8], -1))
        assert style == "uneven"
        starts = self.below(self.queries, 1, self.pattern.entries).expand_as(starts)
        ranges = torch.stack([starts, starts + 3], -1)
        return torch.where(self.below(100, self.keys, 1, 1) == 0, torch.tensor([0, self.queries]), ranges)

    def indices(self):
        (block_queries, block_keys), style, entries = self.pattern.block, self.pattern.style, self.pattern.entries
        lists, blocks = -(-self.queries // block_queries), -(-self.longest // block_keys)
        if style == "documents":
            first = self.below(blocks, lists + 1).gather(-1, self.runs(lists)[0]) - entries // 2
            return first[..., None] + torch.randperm(entries, generator=self.generator)
        if style == "same":
            return self.below(blocks, 1, entries).expand(-1, -1, lists, -1)
        indices = self.below(blocks + 2, lists, entries) - 1
        if style == "scattered":
            return self.with_far(indices)
        assert style == "uneven"
        return torch.where(self.below(8, lists, 1) == 0, indices, -1)

    def mask_mod(self, device):
        if self.pattern.style == "documents":
            of_query, of_key = self.runs(self.queries)[0].to(device), self.runs(self.keys)[1].to(device)
            shift, width = self.keys - self.queries, self.random.choice((0, 1, 40))
            return lambda b, h, q, k: (
                ((k >= of_query[b, h, q] + shift) & (k <= q + shift + 128 * (h % 2))) | (of_key[b, h, k] - k <= width)
            )
        if self.pattern.style == "uneven":
            rows, columns = ((self.below(100, size) == 0).to(device) for size in (self.queries, self.keys))
            return lambda b, h, q, k: (rows[b, h, q] & (q < 128)) | (columns[b, h, k] & (k < 128)) | (q == k)
        assert self.pattern.style == "scattered"
        side = self.random.choice((48, 128, 128, 256))
        kinds = self.below(3, self.queries // side + 1, self.keys // side + 1).to(device)
        noise = self.below(2, 61, 67).to(device)
        return lambda b, h, q, k: kinds[b, h, q // side, k // side] + noise[b, h, q % 61, k % 67] >= 2

    def from_function(self, device):
        sizes = *self.lead, self.queries, self.keys
        if self.pattern.constructor == "function":
            return Mask.from_function(self.mask_mod(device), *sizes, device)
        from torch.nn.attention.flex_attention import create_block_mask

        return Mask.from_block_mask(create_block_mask(self.mask_mod(device), *sizes, device, self.pattern.block))
