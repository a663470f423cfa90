"""The kernels that join the ring's partial results, over more parts than one launch takes."""

import pytest
import torch

from clearhead._call.arguments import arguments_of
from clearhead._call.table import FORWARD
from clearhead._verify import oracle
from clearhead.parallel._partials import MOST_PARTS, Gradients, Outputs, merged
from clearhead.parallel._zigzag import BACK, BOTH, FRONT, Zigzag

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


def test_gradients_are_rounded_once(device, dtype, columns):
    torch.manual_seed(0)
    zigzag = Zigzag(ROWS, 2, torch.tensor([0, 24, 24, 80]), torch.device(device), "starts")
    k = torch.empty(3, ROWS, columns, dtype=dtype, device=device).transpose(0, 1)
    v = k.new_empty(ROWS, 3, 8)
    gradients, exact = Gradients([k, v], zigzag, "thd"), k.new_zeros(ROWS, 3, columns + 8, dtype=torch.float64)
    for span in SPANS:
        rows = covers(span, device)
        part = draw(int(rows.sum()), 3, columns + 8, dtype=dtype, device=device)
        gradients.add(span, part)
        exact[rows] += part
    totals = gradients.result()
    assert [total.stride() for total in totals] == [k.stride(), v.stride()]
    total = torch.cat(totals, -1)
    in_the_sum = 64 * torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    torch.testing.assert_close(total.double(), exact, rtol=torch.finfo(dtype).eps / 2, atol=in_the_sum)


def test_a_chain_of_merges_is_as_exact_as_one_rounding(device, dtype, columns):
    torch.manual_seed(0)
    zigzag = Zigzag(ROWS, 2, None, torch.device(device), "starts")
    q = draw(2, 3, ROWS, 8, dtype=dtype, device=device)
    k, v = (draw(2, 3, KEYS * len(SPANS), size, dtype=dtype, device=device) for size in (8, columns))
    seen = torch.zeros(ROWS, k.shape[2], dtype=torch.bool, device=device)
    outputs = Outputs(q, zigzag, "bhsd")
    for index, span in enumerate(SPANS):
        keys = slice(KEYS * index, KEYS * (index + 1))
        zigzag.cut(seen, 0, span)[:, keys] = True
        part = zigzag.cut(q, 2, span), k[:, :, keys], v[:, :, keys]
        arguments = arguments_of(*part, {"layout": "bhsd", "backend": "reference"}) | {"training": True}
        outputs.add(span, *FORWARD(arguments)[:3])
    whole = outputs.result()
    exact = oracle.attention(q.double(), k.double(), v.double(), layout="bhsd", mask=seen, return_lse=True)

    in_the_sum = 64 * torch.finfo(whole[1].dtype).eps
    rounding = torch.finfo(dtype).eps
    for span in (BOTH, FRONT, BACK):
        out, lse, _ = merged([(BOTH, whole)], zigzag, "bhsd", zigzag.cut(q, 2, span), span)
        exact_out, exact_lse = (zigzag.cut(x, 2, span) for x in exact)
        torch.testing.assert_close(out.double(), exact_out, rtol=rounding / 2, atol=rounding / 64 + in_the_sum)
        torch.testing.assert_close(lse.double(), exact_lse, rtol=0, atol=in_the_sum)
