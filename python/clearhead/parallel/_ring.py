"""Ring attention (Liu, Zaharia and Abbeel, 2023): queries stay, and each rank's keys and values visit every other.

At step s they go straight to the rank s places on, instead of being passed along. So only the halves that a rank can
see travel, and gradients go straight home, where they are summed in float32 and rounded once.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from clearhead._call.costs import scores
from clearhead._call.shapes import empty_in_order_of, empty_statistics
from clearhead.parallel import _problem
from clearhead.parallel._partials import Gradients, Outputs, merged
from clearhead.parallel._pieces import Pieces
from clearhead.parallel._problem import Problem
from clearhead.parallel._schedule import Piece, Step, own_pieces, steps_of
from clearhead.parallel._transfer import Link, Transfer
from clearhead.parallel._zigzag import BACK, BOTH, FRONT

Spans = tuple[int, ...]
Messages = dict[int, Tensor]  # for each span, its keys and values side by side, or their gradients


def _stacked(messages: Messages, like: Tensor) -> Tensor:
    """What travels in one transfer."""
    if len(messages) == 1:
        return next(iter(messages.values())).contiguous()
    return torch.stack(list(messages.values())).contiguous() if messages else like.new_empty(0)


def _unstacked(arrived: Tensor, spans: Spans) -> Messages:
    return {spans[0]: arrived} if len(spans) == 1 else {span: arrived[span] for span in spans}


class _Ring:
    """What both passes share: the pieces, and the keys' and values' journey."""

    def __init__(self, problem: Problem, link: Link) -> None:
        self._link = link
        self.pieces = pieces = Pieces(problem, link.rank, link.ranks)
        self._own = {BOTH: _problem.side_by_side(problem["k"], problem["v"])}
        whole = tuple(self._own[BOTH].shape)
        half = (*whole[: pieces.axis], whole[pieces.axis] // 2, *whole[pieces.axis + 1 :])
        self._shapes = {(): (0,), (FRONT,): half, (BACK,): half, (BOTH,): whole, (FRONT, BACK): (2, *half)}
        self._to_send: dict[Spans, Tensor] = {}
        self._steps = steps_of(pieces.reach, link.rank, link.ranks, pieces.joined)
        self._coming = self._send(0)
        self.own_first, self.own_last = own_pieces(pieces.reach, link.rank, link.ranks, pieces.joined)

    def own(self, spans: Iterable[int]) -> Messages:
        for span in spans:
            if span not in self._own:
                self._own[span] = self.pieces.keys.cut(self._own[BOTH], self.pieces.axis, span)
        return self._own

    def _send(self, index: int) -> Transfer | None:
        if index == len(self._steps):
            return None
        distance, _, received, sent = self._steps[index]
        if sent not in self._to_send:
            own = self.own(sent)
            self._to_send[sent] = _stacked({span: own[span] for span in sent}, own[BOTH])
        return self._link.shift(self._to_send[sent], distance, self._shapes[received])

    def send_home(self, step: Step, gradients: Messages) -> Transfer:
        return self._link.shift(_stacked(gradients, self._own[BOTH]), -step.distance, self._shapes[step.sent])

    def visitors(self) -> Iterator[tuple[Step, Messages]]:
        """Each step with its keys, while the next one's are on their way."""
        for index, step in enumerate(self._steps):
            assert self._coming is not None
            arrived = self._coming.wait()
            self._coming = self._send(index + 1)
            yield step, _unstacked(arrived, step.received)


def forward(problem: Problem, link: Link) -> tuple[Tensor, ...]:
    """Returns out, lse, max_logit and the statistics."""
    _problem.check_whole(problem, link.ranks)
    ring = _Ring(problem | {"training": True}, link)  # only then does a forward save what rounding took
    outputs = Outputs(problem["q"], ring.pieces.queries, problem["layout"])
    max_logits = []

    def attend(pieces: Iterable[Piece], distance: int, keys: Messages, with_sinks: bool = False) -> None:
        for piece in pieces:
            part = ring.pieces.problem(piece, distance, keys[piece[1]], with_sinks)
            out, lse, statistics, max_logit = _problem.forward_piece(part)
            outputs.add(piece[0], out, lse, statistics)
            max_logits.append(max_logit)

    if ring.pieces.joined:
        attend([(BOTH, BOTH)], 0, ring.own([BOTH]), with_sinks=True)
    else:
        attend(ring.own_first, 0, ring.own([FRONT, BACK]), with_sinks=True)
        attend(ring.own_last, 0, ring.own([FRONT, BACK]))
    for step, keys in ring.visitors():
        attend(step.pieces, step.distance, keys)

    out, lse, statistics = outputs.result()
    if problem["with_max_logit"]:
        max_logit = link.largest(torch.stack(max_logits).amax(0))
    else:
        max_logit = lse.new_empty(0, dtype=torch.float32)
    return out, lse, max_logit, statistics.view(2, statistics.numel() // 2)  # as exported programs have it


def _saved_for(span: int, q: Tensor, problem: Problem, pieces: Pieces) -> Problem:
    """That span of the forward's results and of their gradients."""
    out, lse, statistics = problem["out"], problem["lse"], problem["statistics"].flatten()
    if span != BOTH:
        out, lse, statistics = merged([(BOTH, (out, lse, statistics))], pieces.queries, problem["layout"], q, span)
    grad_out, grad_lse = pieces.queries.cut(problem["grad_out"], pieces.axis, span), problem["grad_lse"]
    if grad_lse is not None:
        grad_lse = pieces.queries.cut(grad_lse, -1, span).contiguous()
    return {"out": out, "lse": lse, "statistics": statistics, "grad_out": grad_out, "grad_lse": grad_lse}


def backward(problem: Problem, link: Link) -> tuple[Tensor, ...]:
    """Returns the gradients of q, k and v, and this rank's share of the sinks'."""
    q, k, v, sinks, layout = (problem[name] for name in ("q", "k", "v", "sinks", "layout"))
    if problem["with_sinks"]:  # so that their gradient is rounded once
        problem = problem | {"sinks": sinks.to(torch.promote_types(sinks.dtype, _problem.real_dtype(q)))}
    ring = _Ring(problem, link)
    grad_q, grad_keys = Gradients([q], ring.pieces.queries, layout), Gradients([k, v], ring.pieces.keys, layout)
    grad_sinks = []
    spans_with_saved = set()
    returning: list[tuple[Transfer, Spans]] = []

    def differentiate(pieces: Iterable[Piece], distance: int, keys: Messages, with_sinks: bool = False) -> Messages:
        gradients: Messages = {}
        for span, key_span in pieces:
            part = ring.pieces.problem((span, key_span), distance, keys[key_span], with_sinks)
            if span not in spans_with_saved:
                spans_with_saved.add(span)
                part |= _saved_for(span, part["q"], problem, ring.pieces)
            dq, message, dsinks = _problem.backward_piece(part)
            grad_q.add(span, dq)
            gradients[key_span] = gradients[key_span].add_(message) if key_span in gradients else message
            if with_sinks and problem["with_sinks"]:
                grad_sinks.append(dsinks)
        return gradients

    def take_in(gradients: Messages) -> None:
        for span, message in gradients.items():
            grad_keys.add(span, message)

    def returned() -> Messages:
        transfer, spans = returning.pop(0)
        return _unstacked(transfer.wait(), spans)

    # This rank's own pieces come first and last, where they hide the first keys' and the last gradients' journeys.
    own = ring.own([FRONT, BACK])
    take_in(differentiate(ring.own_first, 0, own, with_sinks=True))
    for step, keys in ring.visitors():
        returning.append((ring.send_home(step, differentiate(step.pieces, step.distance, keys)), step.sent))
        if len(returning) > 1:
            take_in(returned())
    take_in(differentiate(ring.own_last, 0, own))
    if returning:
        take_in(returned())

    total_of_sinks = sum(grad_sinks[1:], grad_sinks[0]).to(sinks.dtype) if grad_sinks else q.new_empty(0)
    return *grad_q.result(), *grad_keys.result(), total_of_sinks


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
