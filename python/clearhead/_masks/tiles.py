"""Lowers a `mask_mod` or a BlockMask to lists of whole and cut tiles, a few tiles at a time."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from clearhead._call import torch_private
from clearhead._masks.lists import NO_BLOCK, TILE, WHOLE, Lists, sorted_blocks
from clearhead._masks.patterns import PatternStore, as_bits

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

# A tile's state is one of these, WHOLE or the number of its pattern.
HIDDEN, PENDING = -2, -3

_USUAL_CUTS_IN_A_ROW = 8
_LEAST_ROOM = 16384  # patterns; 32 MiB


def evaluate(mask_mod: MaskMod, shape: torch.Size, sizes: tuple[int, int], tiles: Tensor) -> tuple[Tensor, Tensor]:
    """The bits of tiles with these flat indices into `shape`, and those that lie inside the queries and keys."""
    _, heads, rows, columns = shape
    batch, head = tiles // (heads * rows * columns), tiles // (rows * columns) % heads
    offsets = torch.arange(TILE, device=tiles.device)
    queries, keys = (x[:, None] * TILE + offsets for x in (tiles // columns % rows, tiles % columns))
    inside = as_bits(keys < sizes[1])[:, None, :] * (queries < sizes[0])[:, :, None]
    # The function may look its arguments up in tensors, so it gets none past the end.
    queries, keys = queries.clamp(max=sizes[0] - 1), keys.clamp(max=sizes[1] - 1)
    in_row = torch.vmap(mask_mod, in_dims=(None, None, None, 0))
    in_tiles = torch.vmap(torch.vmap(in_row, in_dims=(None, None, 0, None)))
    with torch_private.indexing_by_scalars():
        seen = in_tiles(batch, head, queries, keys)
    if seen.dtype != torch.bool or seen.dim() != 3:
        raise ValueError(
            f"clearhead: mask_mod returns {seen.dtype} of shape {list(seen.shape[3:])}. Return one boolean, True "
            "where the query sees the key."
        )
    return (as_bits(seen) & inside).flatten(1), inside.flatten(1)


def as_lists(states: Tensor, entries: int, patterns: Tensor) -> Lists:
    states = torch.nn.functional.pad(states, (0, 2), value=HIDDEN)
    columns = torch.arange(states.shape[-1], dtype=torch.int32, device=states.device)
    blocks = sorted_blocks(torch.where(states == HIDDEN, -1, columns))[..., :entries].clone().contiguous()
    cuts = states.gather(-1, torch.where(blocks == NO_BLOCK, states.shape[-1] - 1, blocks).long()).clamp_(min=WHOLE)
    return Lists(None, blocks, cuts, patterns, TILE, TILE)


def _tiles_at_once(states: Tensor) -> int:
    """A step costs a GPU's host milliseconds, so a large mask takes larger ones."""
    return min(max(states.numel() // 192, 2048), 8192) if states.is_cuda else 128


class _Lowering:
    """Settles the pending ones among `states`, which is [b, h, tiles of queries, tiles of keys]."""

    def __init__(self, mask_mod: MaskMod, states: Tensor, queries: int, keys: int) -> None:
        self.mask_mod, self.states, self.queries, self.keys = mask_mod, states, queries, keys
        self.usual_cuts = _USUAL_CUTS_IN_A_ROW * math.prod(states.shape[:-1])
        self.store = PatternStore(min(states.numel(), max(self.usual_cuts, _LEAST_ROOM)), states.device)
        self.at_once = _tiles_at_once(states)

    def settle(self, tiles: Tensor) -> None:
        """A tile stays pending if its pattern finds no room."""
        states = self.states.view(-1)
        for part in tiles.split(self.at_once) if len(tiles) else ():
            bits, inside = evaluate(self.mask_mod, self.states.shape, (self.queries, self.keys), part)
            hidden, whole = (bits == 0).all(1), (bits == inside).all(1)
            numbers, stored = self.store.add(bits, ~(hidden | whole))
            found = torch.where(hidden, HIDDEN, torch.where(whole, WHOLE, torch.where(stored, numbers, PENDING)))
            before = states[part]
            states[part] = torch.where(before == PENDING, found.int(), before)

    def settle_all(self) -> None:
        for first in range(0, self.states.numel(), self.at_once):
            last = min(first + self.at_once, self.states.numel())
            self.settle(torch.arange(first, last, device=self.states.device))

    def pending(self, count: int) -> Tensor:
        """So many pending tiles. The first one repeats if there are fewer."""
        tiles = torch.nonzero_static(self.states.view(-1) == PENDING, size=count, fill_value=0)[:, 0]
        return tiles.maximum(tiles[:1])

    def finish(self) -> Lists:
        """Waits for the device: once, if no tile is left pending."""
        while True:
            entries = (self.states != HIDDEN).sum(-1).flatten()
            longest = torch.cat([entries, entries.new_zeros(1)]).max()
            pending, most, patterns = torch.stack([(self.states == PENDING).sum(), longest, self.store.count]).tolist()
            if pending == 0:
                return self._lists(most, patterns)
            self.store.renew(patterns + min(pending, max(3 * patterns, _LEAST_ROOM)))
            self.settle(self.pending(pending))

    def _lists(self, entries: int, patterns: int) -> Lists:
        # The compiler specialises on sizes of 0 and 1, and would compile again for the next mask.
        entries, patterns = max(entries, 2), max(patterns, 2)
        return as_lists(self.states, entries, self.store.first(patterns))


def _tiles(rows: int, size: int = TILE) -> int:
    return -(-rows // size)


def lower_function(mask_mod: MaskMod, batch: int, heads: int, queries: int, keys: int, device: Any) -> Lists:
    states = torch.full((batch, heads, _tiles(queries), _tiles(keys)), PENDING, dtype=torch.int32, device=device)
    lowering = _Lowering(mask_mod, states, queries, keys)
    lowering.settle_all()
    return lowering.finish()


def _listed(counts: Tensor, indices: Tensor, rows: int, columns: int) -> Tensor:
    """One of a BlockMask's two kinds of list, as booleans [b, h, rows, columns]."""
    counts, indices = counts[(None,) * (3 - counts.dim())], indices[(None,) * (4 - indices.dim())]
    if indices.dim() != 4 or indices.shape[2] < rows:
        raise ValueError(
            f"clearhead: block_mask has kv_indices of shape {list(indices.shape)}, but its seq_lengths and BLOCK_SIZE "
            f"need [batch, heads, {rows}, n]. Build it for its lengths."
        )
    counts, indices = counts[:, :, :rows, None], indices[:, :, :rows]
    used = (torch.arange(indices.shape[-1], device=indices.device) < counts) & (indices >= 0) & (indices < columns)
    listed = used.new_zeros(*used.shape[:-1], columns + 1)
    return listed.scatter_(-1, torch.where(used, indices, columns).long(), True)[..., :columns]


def _any_in_tiles(blocks: Tensor, lengths: tuple[int, int], sides: tuple[int, int]) -> Tensor:
    """Whether each tile touches a block that is True."""
    for axis, length, side in zip((2, 3), lengths, sides, strict=True):
        if side != TILE:
            starts = torch.arange(0, length, TILE, device=blocks.device)
            first, last = starts // side, (starts + TILE - 1).clamp(max=length - 1) // side
            sums = blocks.cumsum(axis, dtype=torch.int32)
            blocks = blocks.index_select(axis, first) | (sums.index_select(axis, last) > sums.index_select(axis, first))
    return blocks


def tiles_of(block_mask: Any) -> tuple[MaskMod, Tensor]:
    """The states of a BlockMask's tiles, after the function that settles the pending ones."""
    (queries, keys), sides = block_mask.seq_lengths, tuple(block_mask.BLOCK_SIZE)
    grid = _tiles(queries, sides[0]), _tiles(keys, sides[1])
    partial = _listed(block_mask.kv_num_blocks, block_mask.kv_indices, *grid)
    full = torch.zeros_like(partial)
    if block_mask.full_kv_num_blocks is not None:
        full = _listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, *grid)
    partial, full = torch.broadcast_tensors(partial, full)

    def within_blocks(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        block = b, h, q // sides[0], k // sides[1]
        seen: Tensor = full[block] | (partial[block] & block_mask.mask_mod(b, h, q, k))
        return seen

    touched = _any_in_tiles(partial | full, (queries, keys), sides)
    states = torch.full(touched.shape, WHOLE, dtype=torch.int32, device=touched.device)
    states.masked_fill_(_any_in_tiles(~full, (queries, keys), sides), PENDING).masked_fill_(~touched, HIDDEN)
    in_one_block = sides[0] % TILE == sides[1] % TILE == 0
    return block_mask.mask_mod if in_one_block else within_blocks, states


def lower_block_mask(block_mask: Any) -> Lists:
    mask_mod, states = tiles_of(block_mask)
    lowering = _Lowering(mask_mod, states, *block_mask.seq_lengths)
    if states.is_cuda:  # counting the pending tiles first would be one more wait
        lowering.settle(lowering.pending(min(states.numel(), max(lowering.usual_cuts, 2048))))
    return lowering.finish()
