"""Finds the documents of a packed batch on its device, without a wait."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.utils.import_utils import is_tracing

from clearhead.compat._translate import sequence_of_tokens


class Documents(NamedTuple):
    """The cu_seqlens of a batch's rows laid end to end.

    Beside padding they count real tokens only. `order` then lists the tokens with the real ones first, and `slots` is
    its inverse. `numbers` gives each token's document. `sound` is False for bad boundaries that the host cannot read.
    """

    starts_q: Tensor
    starts_kv: Tensor
    numbers: Tensor | None = None
    order: Tensor | None = None
    slots: Tensor | None = None
    sound: Tensor | None = None

    def to(self, device: Any, non_blocking: bool) -> "Documents":
        moved: list[Any] = [None if x is None else x.to(device, non_blocking=non_blocking) for x in self]
        return Documents(*moved)

    def of_tokens(self, batch: int, queries: int, keys: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """The document of each query and of each key, rising along a row. The queries are the last of the keys."""
        if self.numbers is not None:
            of_queries = of_keys = self.numbers
        else:
            of_queries, of_keys = (_numbers(x, batch, keys, device) for x in (self.starts_q, self.starts_kv))
        return of_queries[:, keys - queries :], of_keys

    def as_mask(self, batch: int, queries: int, keys: int, device: torch.device) -> Tensor:
        """Who shares a document."""
        of_queries, of_keys = self.of_tokens(batch, queries, keys, device)
        return of_queries[:, None, :, None] == of_keys[:, None, None, :]

    def as_ranges(self, batch: int, queries: int, keys: int, device: torch.device) -> Tensor:
        """The same as each key's range of queries, [batch, 1, keys, 1, 2]."""
        of_queries, of_keys = (x.contiguous() for x in self.of_tokens(batch, queries, keys, device))
        ends = [torch.searchsorted(of_queries, of_keys, right=right, out_int32=True) for right in (False, True)]
        return torch.stack(ends, -1)[:, None, :, None]


def is_free_to_read(x: Tensor) -> bool:
    return x.is_cpu and not is_tracing(x)


def token_positions(position_ids: Any, batch: int, length: int) -> Tensor | None:
    """[batch, length] positions that restart with each document, or None if these number something else."""
    if not isinstance(position_ids, Tensor) or position_ids.dim() == 0 or position_ids.shape[-1] != length:
        return None
    positions = position_ids[None] if position_ids.dim() == 1 else position_ids
    if positions.dim() == 3 and positions.shape[0] == 4:  # the text's own, before time, height and width
        positions = positions[0]
    elif positions.dim() == 3 and positions.shape[0] == 3:
        # Within an image these go up and down. Only a document's first token has all three at their least.
        highest = positions.amax(0)
        positions = torch.arange(1, length + 1, device=highest.device) * (highest != highest.amin(1, keepdim=True))
    if positions.dim() != 2 or (positions.shape[0] != batch and positions.shape[0] != 1):
        return None
    return positions.expand(batch, -1)


def restarts(positions: Tensor, real: Tensor | None, at_any_jump: bool) -> Tensor:
    """Marks each token that begins a document, except a row's first. Padding's positions mean nothing."""
    if real is None:
        step = positions.diff()
        found = step != 1 if at_any_jump else (step < 0) | (positions[:, 1:] == positions.amin(1, keepdim=True))
    else:
        previous = last_marked(real)[:, :-1]
        least = positions.where(real, positions.amax(1, keepdim=True)).amin(1, keepdim=True)
        found = (positions[:, 1:] < positions.gather(1, previous)) | (positions[:, 1:] == least)
        found = found & real[:, 1:] & real.gather(1, previous)
    return pad(found, (1, 0))


def restarts_at(starts: Tensor, batch: int, length: int, device: torch.device) -> Tensor:
    """The same marks, from cu_seqlens."""
    return pad(_numbers(starts, batch, length, device).diff() != 0, (1, 0))


def places(marks: Tensor, real: Tensor | None, positions: Tensor | None) -> Tensor:
    """Each token's position in its document. Without `positions`, every document counts from 0."""
    real = torch.ones_like(marks) if real is None else real
    before = real.cumsum(1) - real.long()
    offsets = before - before.gather(1, last_marked(marks))
    if positions is None:
        return offsets
    return offsets + positions.gather(1, last_marked(real & (offsets == 0))).long()


def from_marks(marks: Tensor, real: Tensor | None, sound: Tensor | None = None) -> Documents:
    """Counting the documents would wait for the GPU, so there is room for one per token. The spare ones are empty."""
    tokens = marks.numel()
    numbers = pad(marks[:, 1:], (1, 0), value=True).flatten().cumsum(0)
    index = torch.arange(tokens + 1, device=marks.device)
    ascending, order, slots = numbers, None, None
    if real is not None:
        real = real.flatten()
        count = real.cumsum(0)
        slots = torch.where(real, count - 1, count[-1] + index[:-1] - count)
        order = torch.empty_like(slots).scatter(0, slots, index[:-1])
        ascending = numbers.where(real, tokens + 1)[order]
    starts = torch.searchsorted(ascending, index + 1, out_int32=True)
    starts = starts if sound is None else starts.where(sound, -1)
    return Documents(starts, starts, numbers.view(marks.shape), order, slots, sound)


def from_boundaries(cu_q: Tensor, cu_k: Tensor, queries: int, keys: int, unowned: int | Tensor) -> Documents:
    """Up to `unowned` tokens may follow the last boundary, as padding does. They become a document of their own."""
    if is_free_to_read(cu_q) and is_free_to_read(cu_k):
        if cu_q[-1] == queries and cu_k[-1] == keys:
            return Documents(cu_q, cu_k)
        return Documents(pad(cu_q, (0, 1), value=queries), pad(cu_k, (0, 1), value=keys))
    spare_q, spare_k = queries - cu_q[-1], keys - cu_k[-1]
    sound = (torch.minimum(spare_q, spare_k) >= 0) & (torch.maximum(spare_q, spare_k) <= unowned)
    # Invalid lengths give NaN on a GPU, and an error in checked mode.
    starts_q = torch.cat([cu_q, torch.where(sound, queries, -1).to(cu_q)[None]])
    starts_kv = torch.cat([cu_k, torch.where(sound, keys, -1).to(cu_k)[None]])
    return Documents(starts_q, starts_kv, sound=sound)


def reach_the_end(starts: Tensor, shape: tuple[int, int], positions: Tensor | None, real: Tensor | None) -> Tensor:
    """Whether boundaries cover a batch, or all of it but what its positions or its mask set apart in the last row."""
    batch, length = shape
    device = next(x.device for x in (positions, real, starts) if x is not None)
    end = starts[-1:].to(device, torch.int64, non_blocking=device.type == "cuda") - (batch - 1) * length
    may_end = torch.zeros(length, dtype=torch.bool, device=device)
    if positions is not None:
        may_end = pad(positions[-1].diff() != 1, (1, 0))
    if real is not None:
        may_end = may_end | ~real[-1].to(device)
    return ((end >= length) | ((end > 0) & may_end[end.clamp(0, length - 1)]))[0]


def check_boundaries(name: str, starts: Tensor, tokens: int, unowned: int) -> None:
    if is_free_to_read(starts) and not 0 <= tokens - int(starts[-1]) <= unowned:
        raise ValueError(
            f"clearhead: {name} ends at {int(starts[-1])}, but this layer has {tokens} tokens, so it was made for "
            "other tokens. Give boundaries that count through all the rows that attention gets."
        )


def _numbers(starts: Tensor, batch: int, length: int, device: torch.device) -> Tensor:
    starts = starts.to(device, non_blocking=device.type == "cuda")
    return sequence_of_tokens(starts, batch * length).view(batch, length)


def last_marked(marks: Tensor) -> Tensor:
    """For each token, the index of the last marked one up to it, or 0."""
    return (torch.arange(marks.shape[1], device=marks.device) * marks).cummax(1).values
