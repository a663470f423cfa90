"""The kernels that join the ring's partial results, over more parts than one launch takes."""

import pytest
import torch

from clearhead._call.arguments import arguments_of
from clearhead._call.table import FORWARD
from clearhead._verify import oracle
from clearhead.parallel import _pieces, _ring
from clearhead.parallel._schedule import Lot, Step
from clearhead.parallel._zigzag import BACK, BOTH, FRONT

MOST_PARTS = 16  # kMostParts in src/backends/reference/parts.hpp
ROWS, KEYS = 44, 5
SPANS = [FRONT, BOTH, BACK, BACK, BOTH] * (MOST_PARTS // 2)

pytestmark = [
    pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]),
    pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64]),
    pytest.mark.parametrize("columns", [3, 20, 72, 128]),
]


def draw(*shape, dtype, device):
    return torch.randn(shape, dtype=torch.float64).to(device, dtype)


def covers(span, device):
    """Which rows of the sequences of 12, 0 and 28 rows, and of the 4 after them, are in the span."""
    front = torch.cat([torch.arange(rows) < rows // 2 for rows in (12, 28, 4)]).to(device)
    return {FRONT: front, BACK: ~front, BOTH: front | True}[span]


def half(x, axis, span):
    return x if span == BOTH else x.chunk(2, axis)[span]


def ring_with(problem, spans, is_backward):
    """The first of two ranks, with one piece for each span of queries and keys, and no transfer."""
    lots = tuple(Lot(Step(0, ((span, span),), (), ())) for span in spans)
    return _ring._open(problem, _pieces.plan_with(problem, lots, joined=True), 0, 2, is_backward)[0]


def with_saved(problem, out, lse, statistics):
    saved = {"out": out, "lse": lse, "statistics": statistics}
    return problem | saved | {"grad_out": out, "grad_lse": None, "with_sinks": False}


def give(ring, *results):
    _ring._take(ring, results)
    _ring._advance(ring)


def test_gradients_are_rounded_once(device, dtype, columns):
    torch.manual_seed(0)
    k = draw(3, ROWS, columns, dtype=dtype, device=device).transpose(0, 1)
    q, v = draw(ROWS, 3, columns, dtype=dtype, device=device), draw(ROWS, 3, 8, dtype=dtype, device=device)
    problem = arguments_of(q, k, v, {"layout": "thd", "cu_seqlens_q": torch.tensor([0, 24, 24, 80])})
    ring = ring_with(with_saved(problem, v, v, v), SPANS, is_backward=True)
    exact = k.new_zeros(ROWS, 3, 2 * columns + 8, dtype=torch.float64)
    for span in SPANS:
        rows = covers(span, device)
        part = draw(int(rows.sum()), 3, 2 * columns + 8, dtype=dtype, device=device)
        give(ring, *(x.contiguous() for x in part.tensor_split([columns], -1)))
        exact[rows] += part
    totals = _ring._results(ring)[:3]
    assert [total.stride() for total in totals] == [q.stride(), k.stride(), v.stride()]
    total = torch.cat(totals, -1)
    in_the_sum = 64 * torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    torch.testing.assert_close(total.double(), exact, rtol=torch.finfo(dtype).eps / 2, atol=in_the_sum)


def test_a_chain_of_merges_is_as_exact_as_one_rounding(device, dtype, columns):
    torch.manual_seed(0)
    q = draw(2, 3, ROWS, 8, dtype=dtype, device=device)
    k, v = (draw(2, 3, KEYS * len(SPANS), size, dtype=dtype, device=device) for size in (8, columns))
    seen = torch.zeros(ROWS, k.shape[2], dtype=torch.bool, device=device)
    problem = arguments_of(q, k, v, {"layout": "bhsd", "backend": "reference"}) | {"training": True}
    ring = ring_with(problem, SPANS, is_backward=False)
    for index, span in enumerate(SPANS):
        keys = slice(KEYS * index, KEYS * (index + 1))
        half(seen, 0, span)[:, keys] = True
        give(ring, *FORWARD(problem | {"q": half(q, 2, span), "k": k[:, :, keys], "v": v[:, :, keys]}))
    out, lse, _, statistics = _ring._results(ring)
    exact = oracle.attention(q.double(), k.double(), v.double(), layout="bhsd", mask=seen, return_lse=True)

    in_the_sum = 64 * torch.finfo(lse.dtype).eps
    rounding = torch.finfo(dtype).eps
    for span in (BOTH, FRONT, BACK):
        backward = ring_with(with_saved(problem, out, lse, statistics), [span], is_backward=True)
        piece = _ring._described_piece(backward, problem)
        exact_out, exact_lse = (half(x, 2, span) for x in exact)
        torch.testing.assert_close(piece["out"].double(), exact_out, rtol=rounding / 2, atol=rounding / 64 + in_the_sum)
        torch.testing.assert_close(piece["lse"].double(), exact_lse, rtol=0, atol=in_the_sum)
