"""Describes each piece of the ring, a span of this rank's queries over a span of some rank's keys, to the kernels."""

import torch
from torch import Tensor

from clearhead.parallel import _problem
from clearhead.parallel._problem import Problem
from clearhead.parallel._schedule import Piece, Reach
from clearhead.parallel._zigzag import BOTH, Zigzag, chunks_of


class _Side:
    """The queries' or the keys' sequences. A table has a row for each of the 2P chunks and a column for each one."""

    def __init__(self, zigzag: Zigzag, lengths: Tensor | None, batch: int) -> None:
        self._zigzag, self._batch, device = zigzag, batch, zigzag.device
        self._starts = self._lengths = self._used = None
        if zigzag.half_starts is not None:
            half_starts = _problem.spoiled(zigzag.half_starts, zigzag.valid)
            self._starts = half_starts, half_starts, 2 * half_starts
        if lengths is not None:
            sizes = self._sizes()
            self._lengths = lengths = lengths.to(device, torch.int64, non_blocking=device.type != "cpu")
            used = (lengths - self.positions()).clamp_(min=0).minimum(sizes)
            used = _problem.spoiled(used, (lengths >= 0) & (lengths <= 2 * zigzag.ranks * sizes))
            # A back chunk has tokens only where the front one is full, so the two together have no gap.
            self._used = used, used + used.flip(0)

    def _sizes(self) -> Tensor:
        if self._zigzag.half_starts is None:
            return torch.full((self._batch,), self._zigzag.rows // 2, device=self._zigzag.device)
        return self._zigzag.half_starts.diff()

    def positions(self) -> Tensor:
        return torch.arange(2 * self._zigzag.ranks, device=self._zigzag.device)[:, None] * self._sizes()

    def whole_lengths(self) -> Tensor:
        return 2 * self._zigzag.ranks * self._sizes() if self._lengths is None else self._lengths

    def starts(self, span: int) -> Tensor | None:
        return None if self._starts is None else self._starts[span]

    def lengths(self, rank: int, span: int) -> Tensor | None:
        if self._used is None:
            return None
        of_chunks, of_ranks = self._used
        return of_ranks[rank] if span == BOTH else of_chunks[chunks_of(rank, self._zigzag.ranks)[span]]


def _reach(problem: Problem, queries: int, keys: int, ranks: int) -> Reach:
    left, right = problem["window_left"], 0 if problem["causal"] else problem["window_right"]
    top_left = problem["align"] == "top_left"
    if problem["layout"] == "thd":
        # The chunks' sizes are on the device. Only their order is known, and only if both sides are cut alike.
        if problem["cu_seqlens_kv"] is None and (top_left or problem["lengths_kv"] is None):
            return Reach(left=0 if left == 0 else -1, right=0 if right == 0 else -1)
    elif top_left or problem["lengths_kv"] is None:
        return Reach(left, right, problem["chunk"], queries, keys, 0 if top_left else 2 * ranks * (keys - queries))
    return Reach()


def _needs_positions(problem: Problem, reach: Reach) -> bool:
    """Otherwise only the order of the tokens matters, so a rank's two chunks can pass for one."""
    if problem["dropout"] > 0 or problem["alibi_slopes"] is not None or problem["chunk"] or problem["window_left"] >= 0:
        return True
    sees_everything = not problem["causal"] and problem["window_right"] < 0
    return not sees_everything and not (reach.right == 0 and reach.queries == reach.keys)


def _placements(problem: Problem, queries: _Side, keys: _Side, own_chunks: tuple[int, int]) -> Tensor:
    """[this rank's half, key chunk, sequence, 3]"""
    diagonal = keys.whole_lengths() - queries.whole_lengths()
    if problem["align"] == "top_left":
        diagonal.zero_()
    positions = queries.positions()
    own = torch.stack([positions[chunk] for chunk in own_chunks])[:, None]
    key_positions = positions if keys is queries else keys.positions()
    return torch.stack(torch.broadcast_tensors(own, key_positions, diagonal), -1).int()


class Pieces:
    """Where `joined`, a piece may hold both halves of a side, and each step with another rank's keys is one piece."""

    def __init__(self, problem: Problem, rank: int, ranks: int) -> None:
        self._whole, self._rank, self._ranks = problem, rank, ranks
        q, k, layout = problem["q"], problem["k"], problem["layout"]
        self.axis = _problem.token_axis(layout)
        self.queries, self.keys = _problem.zigzags(problem, q.shape[self.axis], k.shape[self.axis], ranks)
        self.reach = _reach(problem, self.queries.rows // 2, self.keys.rows // 2, ranks)
        self.joined = not _needs_positions(problem, self.reach)

        lengths_q, lengths_kv = problem["lengths_q"], problem["lengths_kv"]
        if lengths_kv is None:  # lengths_q alone is valid only where it serves both sides
            lengths_kv = lengths_q
        batch = problem["cu_seqlens_q"].shape[0] - 1 if layout == "thd" else q.shape[layout.index("b")]
        self._query_side = self._key_side = _Side(self.queries, lengths_q, batch)
        if self.keys is not self.queries or lengths_kv is not lengths_q:
            self._key_side = _Side(self.keys, lengths_kv, batch)
        if self.joined:  # these align both sides at their start, and tell the kernels that other keys exist
            self._placements = q.new_zeros((batch, 3), dtype=torch.int32)
        else:
            self._placements = _placements(problem, self._query_side, self._key_side, chunks_of(rank, ranks))
        self._of_span: dict[int, Problem] = {}

    def problem(self, piece: Piece, distance: int, message: Tensor, with_sinks: bool) -> Problem:
        """Over the keys of the rank `distance` places back. All pieces of a span of queries get the same dict."""
        span, key_span = piece
        if (problem := self._of_span.get(span)) is None:
            problem = self._of_span[span] = self._whole | {
                "q": self.queries.cut(self._whole["q"], self.axis, span),
                "cu_seqlens_q": self._query_side.starts(span),
                "lengths_q": self._query_side.lengths(self._rank, span),
                "placements": self._placements,
            }
        source = (self._rank - distance) % self._ranks
        problem["k"] = problem["v"] = message
        problem["cu_seqlens_kv"] = self._key_side.starts(key_span)
        problem["lengths_kv"] = self._key_side.lengths(source, key_span)
        problem["sinks"] = self._whole["sinks"] if with_sinks else None
        if self.joined:  # another rank sends only keys that all these queries see
            problem["causal"], problem["window_right"] = distance == 0 and self.reach.right == 0, -1
        else:
            problem["placements"] = self._placements[span, chunks_of(source, self._ranks)[key_span]]
        return problem
