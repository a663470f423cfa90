"""What print(mask) shows. Its cost follows the lists and the tiles, not the queries times the keys."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from clearhead._masks.lists import NO_BLOCK, TILE, Lists, sees

_MOST_MARKS = 24  # on a side
_MOST_GUESSED_KEYS = 2**20
_ENTRIES_AT_ONCE = 2**22


def guessed_sizes(lists: Lists) -> tuple[int, int]:
    """Lists tell the length of one side only. The other is taken as the same, unless more keys are listed."""
    count = lists.outer_shape()[-1]
    if lists.blocks is None:
        return count, count
    listed = lists.blocks.masked_fill(lists.blocks == NO_BLOCK, -1)
    reach = (int(listed.max()) + 1) * lists.block_keys if listed.numel() else 0
    queries = count * lists.block_queries
    return queries, max(queries, min(reach, _MOST_GUESSED_KEYS))


def _rectangles(lists: Lists, queries: int, keys: int) -> Iterator[tuple[Tensor, ...]]:
    """Disjoint ones that make up one head's mask without patterns: the first query, its end, the first key, its end."""
    main = lists.main()
    for rows in torch.arange(len(main), device=main.device).split(max(1, _ENTRIES_AT_ONCE // main.shape[1])):
        part, row = main[rows].long(), rows[:, None].expand(-1, main.shape[1])
        if lists.ranges is None:
            height, width = min(lists.block_queries, queries), min(lists.block_keys, keys)
            sides = row * height, (row + 1) * height, part * width, (part + 1) * width
        else:
            starts, order = part[..., 0].sort()
            ends = part[..., 1].gather(-1, order).cummax(-1).values
            sides = starts.maximum(pad(ends, (1, -1))), ends, row, row + 1
        top, bottom, left, right = (
            x.clamp(max=end) for x, end in zip(sides, (queries, queries, keys, keys), strict=True)
        )
        filled = (top < bottom) & (left < right)
        yield top[filled], bottom[filled], left[filled], right[filled]


def _steps(start: Tensor, end: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Where and by how much an interval's share of a tile differs from its share of the tile before."""
    for edge, sign in ((start, 1), (end, -1)):
        yield edge // TILE, sign * (TILE - edge % TILE)
        yield edge // TILE + 1, sign * (edge % TILE)


def _tiles(lists: Lists, queries: int, keys: int) -> tuple[Tensor, Tensor]:
    """For one head's lists: the tiles in which any query sees a key, and those in which all see all."""
    device = lists.main().device
    heights, widths = ((size - torch.arange(0, size, TILE, device=device)).clamp(max=TILE) for size in (queries, keys))
    counts = torch.zeros(len(heights) + 2, len(widths) + 2, dtype=torch.int32, device=device)
    if lists.cuts is not None:
        counts[:-2].scatter_(1, lists.main().long().clamp(max=len(widths)), torch.where(lists.cuts < 0, 2, 1).int())
        return counts[:-2, :-2] > 0, counts[:-2, :-2] == 2
    for top, bottom, left, right in _rectangles(lists, queries, keys):
        for (row, down), (column, across) in itertools.product(_steps(top, bottom), _steps(left, right)):
            counts.view(-1).index_add_(0, row * counts.shape[1] + column, (down * across).int())
    counts = counts.cumsum_(0).cumsum_(1)[:-2, :-2]
    return counts > 0, counts == heights.int()[:, None] * widths.int()


def _drawn(some: Tensor, every: Tensor, unit: int) -> list[str]:
    height, width = (-(-size // _MOST_MARKS) for size in some.shape)

    def in_marks(flags: Tensor) -> Tensor:
        flags = pad(flags, (0, -flags.shape[1] % width, 0, -flags.shape[0] % height))
        return flags.view(-1, height, flags.shape[1] // width, width).any(3).any(1)

    marks = (in_marks(some).int() + (~in_marks(~every)).int()).tolist()
    legend = f"A mark is {height * unit} x {width * unit}: # all seen, + some, . none."
    return [*(" ".join(".+#"[mark] for mark in row) for row in marks), legend]


def picture(lists: Lists, queries: int, keys: int) -> list[str]:
    """Of the first sequence and head, and the tiles of all."""
    lists = lists.with_batch()
    heads = list(itertools.product(*map(range, lists.outer_shape()[:2])))
    if not heads or not queries or not keys:
        return []
    lines, touched, whole = [], 0, 0
    for head in heads:
        own = lists.change_each_list(lambda x, head=head: x[head])
        some, every = _tiles(own, queries, keys)
        touched, whole = touched + int(some.sum()), whole + int(every.sum())
        if head == heads[0] and queries * keys > (TILE * _MOST_MARKS) ** 2:
            lines = _drawn(some, every, TILE)
        elif head == heads[0]:
            rows = (torch.arange(size, device=some.device) for size in (queries, keys))
            dense = sees(own.change_each_list(lambda x: x[None]), *rows)[0, 0]
            lines = _drawn(dense, dense, 1)
    total = len(heads) * some.numel()
    shares = f"{whole / total:.1%} whole, {(touched - whole) / total:.1%} cut, {1 - touched / total:.1%} hidden"
    title = f"{queries} queries down, {keys} keys across" + (", in the first sequence and head" * (len(heads) > 1))
    return [f"{title}:", *lines, f"Tiles of {TILE} x {TILE}: {shares}."]
