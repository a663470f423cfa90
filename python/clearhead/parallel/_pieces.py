"""Plans the ring's pieces, each a span of this rank's queries over a span of some rank's keys, and makes the tables
that describe their sequences to the kernels."""

import functools
import itertools
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from clearhead._call.table import DEFAULTS, Operator, names_with
from clearhead.parallel import _problem
from clearhead.parallel._problem import Problem
from clearhead.parallel._schedule import Lot, Reach, lots_of
from clearhead.parallel._zigzag import Zigzag, chunks_of

Tables = tuple[Tensor | None, ...]

_PACK_PLAN = Operator("_ring_plan", "int[] lots")
_OPTIONS = names_with("option", "context")
_options_in = operator.itemgetter(*_OPTIONS)
NO_TABLES: Tables = (None,) * 13


class _Side:
    """The queries' or the keys' sequences. A table has a row for each of the 2P chunks and a column for each one."""

    def __init__(self, zigzag: Zigzag, lengths: Tensor | None, batch: int) -> None:
        self._zigzag, self._batch, device = zigzag, batch, zigzag.device
        self._lengths = None
        packing: Tables = (None,) * 4
        used: Tables = (None,) * 2
        if zigzag.half_starts is not None:
            half_starts = _problem.spoiled(zigzag.half_starts, zigzag.valid)
            packing = half_starts, 2 * half_starts, *zigzag.rows_and_places()
        if lengths is not None:
            sizes = self._sizes()
            self._lengths = lengths = lengths.to(device, torch.int64, non_blocking=device.type != "cpu")
            of_chunks = (lengths - self.positions()).clamp_(min=0).minimum(sizes)
            of_chunks = _problem.spoiled(of_chunks, (lengths >= 0) & (lengths <= 2 * zigzag.ranks * sizes))
            # A back chunk has tokens only where the front one is full, so the two together have no gap.
            used = of_chunks, of_chunks + of_chunks.flip(0)
        self.tables = packing + used  # Sequences in src/torch/ring/ring.hpp

    def _sizes(self) -> Tensor:
        if self._zigzag.half_starts is None:
            return torch.full((self._batch,), self._zigzag.rows // 2, device=self._zigzag.device)
        return self._zigzag.half_starts.diff()

    def positions(self) -> Tensor:
        return torch.arange(2 * self._zigzag.ranks, device=self._zigzag.device)[:, None] * self._sizes()

    def whole_lengths(self) -> Tensor:
        return 2 * self._zigzag.ranks * self._sizes() if self._lengths is None else self._lengths


class Outline(NamedTuple):
    """What the schedule depends on, beside the options."""

    queries: int  # in a chunk
    keys: int
    has_key_starts: bool = False
    has_key_lengths: bool = False
    has_alibi: bool = False


def _reach(problem: Problem, outline: Outline, ranks: int) -> Reach:
    queries, keys = outline.queries, outline.keys
    left, right = problem["window_left"], 0 if problem["causal"] else problem["window_right"]
    top_left = problem["align"] == "top_left"
    if problem["layout"] == "thd":
        # The chunks' sizes are on the device. Only their order is known, and only if both sides are cut alike.
        if not outline.has_key_starts and (top_left or not outline.has_key_lengths):
            return Reach(left=0 if left == 0 else -1, right=0 if right == 0 else -1)
    elif top_left or not outline.has_key_lengths:
        return Reach(left, right, problem["chunk"], queries, keys, 0 if top_left else 2 * ranks * (keys - queries))
    return Reach()


def _needs_positions(problem: Problem, outline: Outline, reach: Reach) -> bool:
    """Otherwise only the order of the tokens matters, so a rank's two chunks can pass for one."""
    if problem["dropout"] > 0 or outline.has_alibi or problem["chunk"] or problem["window_left"] >= 0:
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


class Plan(NamedTuple):
    packed: Tensor  # the options and the lots, as the ring's operators take them
    lots: tuple[Lot, ...]
    turns: tuple[tuple[int, int], ...]  # each lot's distance, and the next one's or 0
    joined: bool  # a piece may hold both halves of a side, and each step with another rank's keys is one piece


def plan_with(problem: Problem, lots: tuple[Lot, ...], joined: bool) -> Plan:
    tensors = dict.fromkeys("qkv", torch.empty(0, device="cpu"))
    integers = [integer for lot in lots for integer in lot.as_integers()]
    packed = _PACK_PLAN(DEFAULTS | {name: problem[name] for name in _OPTIONS} | tensors | {"lots": integers})
    turns = itertools.pairwise([*(lot.step.distance for lot in lots), 0])
    return Plan(packed, lots, tuple(turns), joined)


@functools.lru_cache(maxsize=256)
def _plan(options: tuple[Any, ...], outline: Outline, rank: int, ranks: int, is_backward: bool) -> Plan:
    problem = dict(zip(_OPTIONS, options, strict=True))
    reach = _reach(problem, outline, ranks)
    joined = not _needs_positions(problem, outline, reach)
    return plan_with(problem, lots_of(reach, rank, ranks, joined, is_backward), joined)


def plan_for(problem: Problem, outline: Outline, rank: int, ranks: int, is_backward: bool) -> Plan:
    """It reads only the problem's options."""
    return _plan(_options_in(problem), outline, rank, ranks, is_backward)


def outline_of(problem: Problem) -> Outline:
    axis = _problem.token_axis(problem["layout"])
    given = (problem[name] is not None for name in ("cu_seqlens_kv", "lengths_kv", "alibi_slopes"))
    return Outline(problem["q"].shape[axis] // 2, problem["k"].shape[axis] // 2, *given)


def needs_tables(problem: Problem, plan: Plan) -> bool:
    return not plan.joined or any(problem[name] is not None for name in _problem.LENGTHS)


def tables_of(problem: Problem, plan: Plan, rank: int, ranks: int) -> Tables:
    """The placements, the queries' sequences and the keys'."""
    q, k, layout = problem["q"], problem["k"], problem["layout"]
    lengths_q, lengths_kv = problem["lengths_q"], problem["lengths_kv"]
    axis = _problem.token_axis(layout)
    queries, keys = _problem.zigzags(problem, q.shape[axis], k.shape[axis], ranks)
    if lengths_kv is None:  # lengths_q alone is valid only where it serves both sides
        lengths_kv = lengths_q
    batch = problem["cu_seqlens_q"].shape[0] - 1 if layout == "thd" else q.shape[layout.index("b")]
    query_side = key_side = _Side(queries, lengths_q, batch)
    if keys is not queries or lengths_kv is not lengths_q:
        key_side = _Side(keys, lengths_kv, batch)
    placements = None if plan.joined else _placements(problem, query_side, key_side, chunks_of(rank, ranks))
    return placements, *query_side.tables, *key_side.tables
