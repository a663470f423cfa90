"""Ring attention (Liu, Zaharia and Abbeel, 2023): queries stay, and each rank's keys and values visit every other.

At step s they go straight to the rank s places on, instead of being passed along. So only the halves that a rank can
see travel, and gradients go straight home, where they are summed in float32 and rounded once.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from clearhead._call.costs import scores
from clearhead._call.observers import observed_or_watched
from clearhead._call.operators import library, raise_with_type
from clearhead._call.shapes import empty_in_order_of, empty_statistics
from clearhead._call.torch_private import without_torch_function
from clearhead.parallel import _pieces, _problem
from clearhead.parallel._pieces import Plan
from clearhead.parallel._problem import Problem
from clearhead.parallel._transfer import Link, Transfer

Results = tuple[Tensor, ...]

MOST_WAITING_BYTES = 256 * 2**20  # of partial results, before one kernel joins them


def _operator(name: str) -> Any:
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return without_torch_function(getattr(torch.ops.clearhead, name).default)


# src/torch/ring/operators.cpp describes these.
_open_forward = _operator("_ring_open_forward")
_open_backward = _operator("_ring_open_backward")
_advance = _operator("_ring_advance")
_results = _operator("_ring_results")
_results_by_head = _operator("_ring_results_by_head")
_next_piece = _operator("_ring_next_piece")
_take = _operator("_ring_take")

_inputs_in = operator.itemgetter("q", "k", "v", "sinks", "alibi_slopes", "seed")
_saved_in = operator.itemgetter("out", "lse", "statistics", "grad_out", "grad_lse", "with_sinks")
_OF_SOME_PIECES = dict.fromkeys(("sinks", "cu_seqlens_q", "cu_seqlens_kv", "lengths_q", "lengths_kv"))


def _open(problem: Problem, plan: Plan, rank: int, ranks: int, is_backward: bool) -> Any:
    """The ring, which judges the whole problem, and what its first transfer sends and receives."""
    tables = _pieces.NO_TABLES
    if _pieces.needs_tables(problem, plan):
        if not is_backward:  # the tables take the lengths to be sound, and the ring does not see them
            _problem.check_whole(problem, ranks)
        tables = _pieces.tables_of(problem, plan, rank, ranks)
    share = plan.packed, rank, ranks, MOST_WAITING_BYTES, *_inputs_in(problem), *tables
    return _open_backward(*share, *_saved_in(problem)) if is_backward else _open_forward(*share)


def _described_piece(ring: Tensor, problem: Problem) -> Problem:
    names, tensors, causal, window_right = _next_piece(ring)
    piece: Problem = problem | _OF_SOME_PIECES | dict(zip(names, tensors, strict=True))
    k, v = piece["message"].tensor_split([piece["q"].shape[-1]], -1)
    return piece | {"k": k, "v": v, "causal": causal, "window_right": window_right, "training": True}


def _advance_in_the_open(problem: Problem, plan: Plan, is_backward: bool) -> Callable[[Tensor], Any]:
    """`_advance`, but each piece runs in a general operator. Captures and checks see only those."""
    lots = iter(plan.lots)

    def advance(ring: Tensor) -> Any:
        for _ in next(lots).step.pieces:
            piece = _described_piece(ring, problem)
            if is_backward:
                dq, dk, dv, dsinks = _problem.backward(piece)
                _take(ring, (dq, torch.cat((dk, dv), -1).contiguous(), dsinks))
            else:
                _take(ring, _problem.forward(piece))
        return _advance(ring)

    return advance


def _go_round(plan: Plan, link: Link, advance: Callable[[Tensor], Any], opened: list[Tensor]) -> Results:
    """While a lot runs, the next one's keys and the last one's gradients are under way."""
    ring, sent, received = opened
    opened.clear()  # it would keep the first keys to the end
    arriving: Transfer | None = None
    returning: Transfer | None = None
    for distance, next_distance in plan.turns:
        if distance:
            assert arriving is not None
            arriving.wait()
        if next_distance:
            arriving = link.shift(sent, received, next_distance)
        sent, received, leaving, returned = advance(ring)
        if leaving is not None:
            earlier, returning = returning, link.shift(leaving, returned, -distance)
            if earlier is not None:
                earlier.wait()
    if returning is not None:
        returning.wait()
    results: Results = _results(ring)
    return results


def without_other_tensors(plan: Plan, link: Link, q: Tensor, k: Tensor, v: Tensor, *saved: Any) -> Results:
    """A pass that nothing observes, and whose plan is joined. A backward is given what `_saved_in` names."""
    share = plan.packed, link.rank, link.ranks, MOST_WAITING_BYTES, q, k, v, None, None, None, *_pieces.NO_TABLES
    with link:
        try:
            return _go_round(plan, link, _advance, [*(_open_backward if saved else _open_forward)(*share, *saved)])
        except RuntimeError as error:
            raise_with_type(error)


def _run(problem: Problem, link: Link, is_backward: bool) -> tuple[Tensor, Results]:
    """The ring and its results."""
    plan = _pieces.plan_for(problem, _pieces.outline_of(problem), link.rank, link.ranks, is_backward)
    advance = _advance_in_the_open(problem, plan, is_backward) if observed_or_watched() else _advance
    try:
        opened = list(_open(problem, plan, link.rank, link.ranks, is_backward))
        return opened[0], _go_round(plan, link, advance, opened)
    except RuntimeError as error:
        raise_with_type(error)


def forward(problem: Problem, link: Link) -> Results:
    """Returns out, lse, max_logit and the statistics."""
    ring, (out, lse, max_logit, statistics) = _run(problem, link, is_backward=False)
    if problem["with_max_logit"]:
        max_logit = link.largest(torch.stack(_results_by_head(ring)).amax(0))
    return out, lse, max_logit, statistics


def backward(problem: Problem, link: Link) -> Results:
    """Returns the gradients of q, k and v, and this rank's share of the sinks'."""
    if not problem["with_sinks"]:
        return _run(problem, link, is_backward=True)[1]
    sinks = problem["sinks"]
    precise = sinks.to(torch.promote_types(sinks.dtype, _problem.real_dtype(problem["q"])))  # to round their sum once
    ring, (*gradients, _) = _run(problem | {"sinks": precise}, link, is_backward=True)
    first, *others = _results_by_head(ring)
    return *gradients, sum(others, first).to(sinks.dtype)


def traced_forward(problem: Problem, ranks: int) -> tuple[Tensor, ...]:
    out, lse, _, max_logit = _problem.forward(problem)
    half = empty_statistics(problem | {"training": True}, lse.numel() // 2)
    return out, lse, max_logit, half.new_empty(2, *half.shape)


def traced_backward(problem: Problem, ranks: int) -> tuple[Tensor, ...]:
    q, sinks = problem["q"], problem["sinks"]
    gradients = (empty_in_order_of(problem[name], problem[name].shape) for name in "qkv")
    return *gradients, sinks.new_empty(sinks.shape) if problem["with_sinks"] else q.new_empty(0)


def kept(results: tuple[Tensor, ...]) -> Problem:
    out, lse, _, statistics = results
    return {"out": out, "lse": lse, "statistics": statistics}


def scores_in_backward(problem: Problem, ranks: int) -> Any:
    return scores(problem, ranks) // ranks
