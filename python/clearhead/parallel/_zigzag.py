"""The zigzag token order: each sequence is cut into 2P equal chunks, and rank r of P holds chunks r and 2P - 1 - r.

Under a causal mask an early chunk is cheap and a late one dear, so every rank has the same work. A rank's two chunks
are its front half and its back half, and a span is one of those or both. Packed rows past the last sequence are cut
like one more sequence.
"""

import torch
from torch import Tensor

from clearhead._call.operators import switch

FRONT, BACK, BOTH = range(3)  # the spans, as src/backends/reference/parts.hpp numbers them


def chunks_of(rank: int, ranks: int) -> tuple[int, int]:
    return rank, 2 * ranks - 1 - rank


def readable(integers: Tensor | None) -> Tensor | None:
    """The values on the CPU, unless that would mean a wait that nobody asked for."""
    if integers is None or integers.is_cpu:
        return integers
    checked = not torch.compiler.is_compiling() and switch("CLEARHEAD_CHECK", False)
    return integers.cpu() if checked and not torch.cuda.is_current_stream_capturing() else None


def _check_starts(name: str, starts: Tensor, tokens: int, ranks: int) -> None:
    previous = 0
    for index, start in enumerate(starts.tolist()):
        if start % (2 * ranks):
            raise ValueError(
                f"clearhead: {name}[{index}] is {start}, which is not a multiple of {2 * ranks}. Each of {ranks} ranks "
                f"holds two equal chunks of a sequence, so pad each to a multiple of {2 * ranks} and pass its used "
                "length too."
            )
        if not previous <= start <= (tokens if index else 0):
            raise ValueError(
                f"clearhead: {name}[{index}] is {start}. Give running totals of the whole sequences' lengths, from 0 "
                f"to at most {tokens}."
            )
        previous = start


class Zigzag:
    """The cut of the queries or of the keys. `starts` describes whole packed sequences; `rows` counts one rank's."""

    def __init__(self, rows: int, ranks: int, starts: Tensor | None, device: torch.device, name: str) -> None:
        self.rows, self.ranks, self.device = rows, ranks, device
        self.half_starts: Tensor | None = None  # of packed sequences
        self.valid: Tensor | None = None  # whether the starts are right, where the host could not look
        if starts is None:
            return
        if (visible := readable(starts)) is not None:
            _check_starts(name, visible, rows * ranks, ranks)
        starts = starts.to(device, torch.int64, non_blocking=device.type != "cpu")
        if visible is None:
            ordered = (starts[0] == 0) & (starts.diff() >= 0).all() & (starts[-1] <= rows * ranks)
            self.valid = ordered & (starts % (2 * ranks) == 0).all()
            starts = starts * self.valid  # keeps every index below in range
        self.half_starts = starts // (2 * ranks)

    def _locate(self, half_rows: Tensor) -> tuple[Tensor | int, Tensor | int]:
        """Where the sequence of each of these rows of a half starts and ends in the half."""
        if self.half_starts is None:
            return 0, self.rows // 2
        bounds = torch.nn.functional.pad(self.half_starts, (0, 1), value=self.rows // 2)
        following = torch.searchsorted(self.half_starts, half_rows, right=True)
        return bounds[following - 1], bounds[following]

    def rows_and_places(self) -> tuple[Tensor, Tensor]:
        """The front half's rows and then the back half's, and where each row comes among those."""
        half_rows = torch.arange(self.rows // 2, device=self.device)
        start, end = self._locate(half_rows)
        rows = torch.cat((half_rows + start, half_rows + end))
        return rows, torch.empty_like(rows).index_copy_(0, rows, torch.arange(self.rows, device=self.device))

    def whole_rows(self, holders: range) -> Tensor:
        """The row of the whole tensor that each row of these ranks is, rank after rank."""
        rank = torch.arange(holders.start, holders.stop, device=self.device)[:, None]
        rows = torch.arange(self.rows, device=self.device)
        start, end = self._locate(rows // 2)
        chunks_skipped = torch.where(rows < start + end, rank, 2 * self.ranks - 2 - rank)
        return (rows + 2 * (self.ranks - 1) * start + chunks_skipped * (end - start)).flatten()
