"""Which chunks of queries meet which chunks of keys at each step of the ring. Every rank works out the same steps."""

from functools import lru_cache
from typing import NamedTuple

from clearhead.parallel._zigzag import BACK, BOTH, FRONT, chunks_of

Piece = tuple[int, int]  # a span of this rank's queries, and a span of some rank's keys


class Reach(NamedTuple):
    """What the host knows of visibility. The default knows nothing. Kernels skip whatever else is hidden."""

    left: int = -1  # -1 is unbounded
    right: int = -1
    block: int | None = None  # attention's `chunk`
    queries: int = 1  # in a chunk
    keys: int = 1
    diagonal: int = 0

    def may_see(self, query_chunk: int, key_chunk: int) -> bool:
        first = query_chunk * self.queries + self.diagonal
        last = first + self.queries - 1
        first_key = key_chunk * self.keys
        last_key = first_key + self.keys - 1
        return (
            (self.left < 0 or first - self.left <= last_key)
            and (self.right < 0 or first_key <= last + self.right)
            and not (self.block and (last_key // self.block < first // self.block))
            and not (self.block and (last // self.block < first_key // self.block))
        )


class Step(NamedTuple):
    distance: int  # keys travel this many ranks round the ring
    pieces: tuple[Piece, ...]
    received: tuple[int, ...]  # the spans that this rank needs of rank - distance
    sent: tuple[int, ...]  # the spans that rank + distance needs of this one


def _span_of(halves: set[int]) -> int:
    return BOTH if len(halves) == 2 else min(halves)


def _pieces_between(reach: Reach, rank: int, source: int, ranks: int, joined: bool = False) -> tuple[Piece, ...]:
    queries, keys = chunks_of(rank % ranks, ranks), chunks_of(source % ranks, ranks)
    pieces = tuple((i, j) for j in (FRONT, BACK) for i in (FRONT, BACK) if reach.may_see(queries[i], keys[j]))
    if joined and pieces:
        return ((_span_of({i for i, _ in pieces}), _span_of({j for _, j in pieces})),)
    return pieces


def _key_spans(pieces: tuple[Piece, ...]) -> tuple[int, ...]:
    return tuple(sorted({key_span for _, key_span in pieces}))


@lru_cache(maxsize=256)
def steps_of(reach: Reach, rank: int, ranks: int, joined: bool = False) -> tuple[Step, ...]:
    """The steps with other ranks' keys, without those in which no rank needs anything. If `joined`, one piece each."""
    steps = []
    for distance in range(1, ranks):
        if any(_pieces_between(reach, other, other - distance, ranks) for other in range(ranks)):
            pieces = _pieces_between(reach, rank, rank - distance, ranks, joined)
            wanted = _pieces_between(reach, rank + distance, rank, ranks, joined)
            steps.append(Step(distance, pieces, _key_spans(pieces), _key_spans(wanted)))
    return tuple(steps)


class Lot(NamedTuple):
    """The pieces that run between two waits."""

    step: Step
    with_sinks: tuple[Piece, ...] = ()  # between them these have each query once

    def as_integers(self) -> tuple[int, ...]:
        """As src/torch/ring/ring.hpp reads it."""
        distance, pieces, received, sent = self.step
        numbered = ([3 * key_span + span for span, key_span in each] for each in (pieces, self.with_sinks))
        return distance, *(sum(1 << member for member in members) for members in (*numbered, received, sent))


def lots_of(reach: Reach, rank: int, ranks: int, joined: bool, is_backward: bool) -> tuple[Lot, ...]:
    """This rank's own pieces come first, where they hide the first keys' journey. A backward keeps some of them for
    last, to hide that of the last gradients."""
    first: tuple[Piece, ...]
    if not joined:
        first = (FRONT, FRONT), (BACK, BACK)
        last = tuple((i, j) for i, j in _pieces_between(reach, rank, rank, ranks) if i != j)
    elif is_backward:
        first, last = ((BOTH, FRONT),), ((BACK if reach.right == 0 else BOTH, BACK),)
    else:
        first, last = ((BOTH, BOTH),), ()
    visits = map(Lot, steps_of(reach, rank, ranks, joined))
    if is_backward:
        return Lot(Step(0, first, (), ()), first), *visits, Lot(Step(0, last, (), ()))
    return Lot(Step(0, first + last, (), ()), first), *visits
