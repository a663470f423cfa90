"""Head all-to-all (DeepSpeed-Ulysses; Jacobs et al., 2023): ranks trade tokens for heads, attend, and trade back.

A rank's heads go in stages, so that one stage's attention hides its neighbours' transfers. Whole sequences are held
with their tokens first: [tokens, (batch,) heads, columns].
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from clearhead._call.costs import scores
from clearhead._call.shapes import empty_in_order_of, empty_statistics
from clearhead._masks.lists import lists_in, rows_of
from clearhead.parallel import _problem
from clearhead.parallel._problem import Problem
from clearhead.parallel._transfer import Link, Transfer

_MOST_STAGES = 4


class Stage(NamedTuple):
    """Heads count within one rank's share."""

    heads: slice
    kv_heads: slice
    opens: bool  # whether it is the first stage with these key heads
    closes: bool  # or the last


def stages_of(heads: int, kv_heads: int) -> list[Stage]:
    """Equal stages, each of whole groups of query heads or inside one group."""
    count = max(n for n in range(1, _MOST_STAGES + 1) if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0))
    size, group = heads // count, heads // kv_heads
    bounds = [(index * size, (index + 1) * size) for index in range(count)]
    return [
        Stage(slice(start, end), slice(start // group, (end - 1) // group + 1), start % group == 0, end % group == 0)
        for start, end in bounds
    ]


def _inner_layout(layout: str) -> str:
    return layout if layout == "thd" else "sbhd"


def _rearranged(x: Tensor, axes: str, wanted: str) -> Tensor:
    return x.permute([axes.index(axis) for axis in wanted])


def _tokens_first(x: Tensor, layout: str) -> Tensor:
    return _rearranged(x, layout, _inner_layout(layout))


def _lse_tokens_first(lse: Tensor) -> Tensor:
    return lse.movedim(-1, 0).unsqueeze(-1)


def _lse_shape(q: Tensor) -> tuple[int, ...]:
    """For a q with its tokens first."""
    return *q.shape[1:-1], q.shape[0]


def _empty_whole(local: Tensor, ranks: int) -> Tensor:
    tokens, *batch, heads, columns = local.shape
    return local.new_empty(tokens * ranks, *batch, heads // ranks, columns)


def _empty_local(whole: Tensor, ranks: int, layout: str) -> Tensor:
    tokens, *batch, heads, columns = whole.shape
    sizes = dict(zip(_inner_layout(layout), (tokens // ranks, *batch, heads * ranks, columns), strict=True))
    return whole.new_empty([sizes[axis] for axis in layout])


class _Trade:
    """Starts transfers of some heads, and finishes them in the same order by putting what arrives in its place."""

    def __init__(self, problem: Problem, link: Link, query_rows: int, key_rows: int) -> None:
        self.link = link
        queries, keys = _problem.zigzags(problem, query_rows, key_rows, link.ranks)
        self.queries = queries.whole_rows(range(link.ranks))
        self.keys = self.queries if keys is queries else keys.whole_rows(range(link.ranks))
        self.problem: Problem = problem | {"layout": _inner_layout(problem["layout"])}
        for name, zigzag in (("cu_seqlens_q", queries), ("cu_seqlens_kv", keys)):
            if problem[name] is not None:
                self.problem[name] = _problem.spoiled(problem[name], zigzag.valid)
        self._homeward: list[tuple[Transfer, Tensor]] = []

    def _by_rank(self, local: Tensor, heads: slice) -> Tensor:
        return torch.unflatten(local, -2, (self.link.ranks, -1))[..., heads, :].movedim(-3, 0)

    def spread(self, local: Tensor, heads: slice) -> Transfer:
        return self.link.exchange(self._by_rank(local, heads).contiguous())

    def receive(self, transfer: Transfer, rows: Tensor, into: Tensor | None = None) -> Tensor:
        arrived = transfer.wait().flatten(0, 1)
        return (torch.empty_like(arrived) if into is None else into).index_copy_(0, rows, arrived)

    def send_home(self, whole: Tensor, rows: Tensor, local: Tensor, heads: slice) -> None:
        place = self._by_rank(local, heads)
        sent = whole.index_select(0, rows).to(local.dtype).contiguous().view(place.shape)
        self._homeward.append((self.link.exchange(sent), place))

    def finish(self) -> None:
        for transfer, place in self._homeward:
            place.copy_(transfer.wait())

    def own_heads(self, stage: Stage) -> slice:
        first = self.link.rank * self.problem["q"].shape[-2]
        return slice(first + stage.heads.start, first + stage.heads.stop)

    def part(self, stage: Stage) -> Problem:
        problem, heads = self.problem, self.own_heads(stage)
        if (lists := lists_in(problem)) is not None:
            problem = problem | rows_of(lists.share("h", self.link.ranks * problem["q"].shape[-2], heads))
        return problem | {
            "q": problem["q"][..., stage.heads, :],
            "k": problem["k"][..., stage.kv_heads, :],
            "v": problem["v"][..., stage.kv_heads, :],
            "head_offset": problem["head_offset"] + heads.start,
            **{name: problem[name][..., heads] for name in ("sinks", "alibi_slopes") if problem[name] is not None},
        }


def _one_ahead(started: Iterator[list[Transfer]]) -> Iterator[list[Transfer]]:
    """Starts each stage's transfers before the stage before it is handed over."""
    current = next(started)
    for following in started:
        yield current
        current = following
    yield current


def _empty_results(problem: Problem, ranks: int) -> tuple[Tensor, ...]:
    """out, lse, max_logit, and the whole q, k and v."""
    q, v, layout = problem["q"], problem["v"], problem["layout"]
    real, inner = _problem.real_dtype(q), _tokens_first(q, layout)
    return (
        empty_in_order_of(q, (*q.shape[:-1], v.shape[-1])),
        q.new_empty(_lse_shape(inner) if problem["with_lse"] else (0,), dtype=real),
        q.new_full((inner.shape[-2] if problem["with_max_logit"] else 0,), -math.inf, dtype=real),
        *(_empty_whole(_tokens_first(problem[name], layout), ranks) for name in "qkv"),
    )


def forward(problem: Problem, link: Link) -> tuple[Tensor, ...]:
    """Returns out, lse and max_logit; the whole q, k and v; and the whole out, lse and statistics of each stage."""
    _problem.check_whole(problem, link.ranks)
    layout = problem["layout"]
    q, k, v = (_tokens_first(problem[name], layout) for name in "qkv")
    results = out, lse, max_logit, whole_q, whole_k, whole_v = _empty_results(problem, link.ranks)
    trade = _Trade(problem | {"q": whole_q, "k": whole_k, "v": whole_v}, link, len(q), len(k))
    stages = stages_of(whole_q.shape[-2], whole_k.shape[-2])

    def start(stage: Stage) -> list[Transfer]:
        return [trade.spread(q, stage.heads), *(trade.spread(x, stage.kv_heads) for x in (k, v) if stage.opens)]

    saved = []
    for stage, transfers in zip(stages, _one_ahead(map(start, stages)), strict=True):
        part = trade.part(stage)
        for name, transfer in zip("qkv", transfers, strict=False):
            trade.receive(transfer, trade.queries if name == "q" else trade.keys, part[name])
        whole_out, whole_lse, statistics, largest = _problem.forward(part)
        trade.send_home(whole_out, trade.queries, _tokens_first(out, layout), stage.heads)
        if problem["with_lse"]:
            trade.send_home(_lse_tokens_first(whole_lse), trade.queries, _lse_tokens_first(lse), stage.heads)
        if problem["with_max_logit"]:
            max_logit[trade.own_heads(stage)] = largest
        saved.append((whole_out, whole_lse, statistics))
    stacked = [torch.stack(each).contiguous() for each in zip(*saved, strict=True)]
    trade.finish()
    if problem["with_max_logit"]:
        link.largest(max_logit)
    return *results, *stacked


def _empty_gradients(problem: Problem, ranks: int) -> tuple[Tensor, ...]:
    sinks = problem["sinks"]
    gradients = (_empty_local(problem[name], ranks, problem["layout"]) for name in "qkv")
    return *gradients, sinks.new_zeros(sinks.shape) if problem["with_sinks"] else problem["q"].new_empty(0)


def backward(problem: Problem, link: Link) -> tuple[Tensor, ...]:
    """Takes the whole q, k and v. Returns their local gradients, and this rank's share of the sinks'."""
    q, k, layout = problem["q"], problem["k"], problem["layout"]
    trade = _Trade(problem, link, len(q) // link.ranks, len(k) // link.ranks)
    stages = stages_of(q.shape[-2], k.shape[-2])
    gradients = _empty_gradients(problem, link.ranks)
    grad_q, grad_k, grad_v = (_tokens_first(gradient, layout) for gradient in gradients[:3])
    incoming = [_tokens_first(problem["grad_out"], layout)]
    if problem["grad_lse"] is not None:
        incoming.append(_lse_tokens_first(problem["grad_lse"]))

    started = ([trade.spread(x, stage.heads) for x in incoming] for stage in stages)
    totals: list[Tensor] = []
    for index, (stage, transfers) in enumerate(zip(stages, _one_ahead(started), strict=True)):
        part = trade.part(stage) | {name: problem[name][index] for name in ("out", "lse", "statistics")}
        part["grad_out"], *grad_lse = (trade.receive(transfer, trade.queries) for transfer in transfers)
        part["grad_lse"] = grad_lse[0].squeeze(-1).movedim(0, -1) if grad_lse else None
        dq, dk, dv, dsinks = _problem.backward(part)
        trade.send_home(dq, trade.queries, grad_q, stage.heads)
        real = _problem.real_dtype(q)
        totals = [dk, dv] if stage.opens else [totals[0].to(real).add_(dk), totals[1].to(real).add_(dv)]
        if stage.closes:
            trade.send_home(totals[0], trade.keys, grad_k, stage.kv_heads)
            trade.send_home(totals[1], trade.keys, grad_v, stage.kv_heads)
        if problem["with_sinks"]:
            gradients[3][trade.own_heads(stage)] = dsinks
    trade.finish()
    return gradients


def traced_forward(problem: Problem, ranks: int) -> tuple[Tensor, ...]:
    results = _, lse, _, q, k, v = _empty_results(problem, ranks)
    count = len(stages_of(int(q.shape[-2]), int(k.shape[-2])))
    out = q.new_empty(count, *q.shape[:-2], q.shape[-2] // count, v.shape[-1])
    rows = _lse_shape(out[0])
    statistics = empty_statistics(problem, math.prod(rows))
    return *results, out, lse.new_empty(count, *rows), statistics.new_empty(count, *statistics.shape)


traced_backward = _empty_gradients


def kept(results: tuple[Tensor, ...]) -> Problem:
    return dict(zip(("q", "k", "v", "out", "lse", "statistics"), results[3:], strict=True))


def scores_in_backward(problem: Problem, ranks: int) -> Any:
    return scores(problem | {"layout": _inner_layout(problem["layout"])})  # of all tokens, and this rank's heads
