"""Keeps each distinct pattern of a cut tile once, without ever waiting for the device."""

import torch
from torch import Tensor

from clearhead._masks.lists import TILE

_WORDS = TILE * TILE // 64
_NO_HASH = -1
_ODD = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D


def as_bits(seen: Tensor) -> Tensor:
    """Each 64 booleans of the last dimension as an int64, the first in its lowest bit."""
    if torch.compiler.is_compiling():  # Inductor fuses this sum, and in PyTorch 2.11 cannot view booleans as bytes
        return torch.sum(seen.unflatten(-1, (-1, 64)).long() << torch.arange(64, device=seen.device), -1)
    eights = seen.contiguous().view(torch.uint8).view(torch.int64)
    # The product has byte i's lowest bit in bit 56 + i.
    return ((eights * 0x0102040810204080) >> 56).to(torch.uint8).view(torch.int64)


def hashes_of(bits: Tensor, salt: int) -> Tensor:
    words = bits + torch.arange(salt * _WORDS + 1, (salt + 1) * _WORDS + 1, device=bits.device) * _ODD[0]
    for odd in _ODD:
        words = (words ^ ((words >> 32) & (2**32 - 1))) * odd
    return (words ^ ((words >> 32) & (2**32 - 1))).sum(1) & (2**63 - 1)


class PatternStore:
    """A hash only proposes a stored pattern, and the bits decide."""

    def __init__(self, room: int, device: torch.device) -> None:
        self.count = torch.zeros((), dtype=torch.int64, device=device)
        self._salt = 0
        # One more place takes the writes of whatever is not to be stored.
        self._bits = self.count.new_zeros(room + 1, _WORDS)
        self._hashes = self.count.new_full((room + 1,), _NO_HASH)

    def add(self, bits: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """Each pattern's number, and whether that holds it. It may not, for lack of room or for a shared hash."""
        room = len(self._bits) - 1
        hashes = torch.where(wanted, hashes_of(bits, self._salt), _NO_HASH)
        rising, order = torch.cat([self._hashes[:room], hashes]).sort(stable=True)
        first_equal = order[torch.searchsorted(rising, hashes)]
        places = torch.arange(room + len(bits), device=bits.device)
        new = wanted & (first_equal == places[room:])
        own = torch.where(new, self.count + new.cumsum(0) - 1, room).clamp_(max=room)
        self._bits[own], self._hashes[own] = bits, hashes
        self.count = (self.count + new.sum()).clamp_(max=room)
        numbers = torch.cat([places[:room], own])[first_equal]
        return numbers, (numbers < room) & (self._bits[numbers] == bits).all(1)

    def renew(self, room: int) -> None:
        """Makes at least this room, and takes another hash, which parts any patterns that shared one."""
        self._salt += 1
        self._bits = torch.nn.functional.pad(self._bits, (0, 0, 0, max(0, room + 1 - len(self._bits))))
        used = torch.arange(len(self._bits), device=self._bits.device) < self.count
        hashes = torch.cat([hashes_of(part, self._salt) for part in self._bits.split(4096)])
        self._hashes = torch.where(used, hashes, _NO_HASH)

    def first(self, count: int) -> Tensor:
        """[count, TILE, 2], in memory of its own. Those past the stored ones are zero."""
        stored = self._bits[:-1][:count]
        return torch.cat([stored, stored.new_zeros(count - len(stored), _WORDS)]).view(count, TILE, 2)
