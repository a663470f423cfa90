"""What a paged call refuses, and how it meets the rest of the library."""

import pytest
import torch
from paged import Paged

import clearhead

CASE = Paged(queries=(3, 1), keys=(40, 9), layout="bshd", dim=16, return_lse=False)


def arguments(case=CASE, **changes):
    call = case.build("cpu")
    given = {"q": call.q, "k": call.k, "v": call.v, **call.keywords}
    return given | {name: change(given[name]) if callable(change) else change for name, change in changes.items()}


@pytest.mark.parametrize("function", [clearhead.attention, clearhead.explain])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lengths_kv": None}, "page_table is given without lengths_kv"),
        ({"lengths_kv": lambda x: x[:1]}, r"lengths_kv has shape \[1\], but there are 2 sequences"),
        ({"cu_seqlens_kv": torch.tensor([0, 40, 49]), "lengths_kv": None}, "cu_seqlens_kv is given"),
        ({"page_table": lambda x: x.float()}, "page_table has dtype float32"),
        ({"page_table": lambda x: x[0]}, r"page_table has shape \[4\].* \[2, most pages\]"),
        ({"page_table": lambda x: x[:1]}, r"page_table has shape \[1, 4\], but there are 2 sequences"),
        ({"page_table": lambda x: x[:, :2]}, r"lengths_kv\[0\] is 40, .* room for 32 tokens in its row of page_table"),
        ({"page_table": lambda x: x[:, :1].expand(2, 2**26)}, "makes room for more than"),
        ({"k": lambda x: x[0]}, r"k has shape \[16, 1, 16\], but page_table is given"),
        ({"k": lambda x: x[:, :0], "v": lambda x: x[:, :0]}, "page size of at least 1"),
        ({"v": lambda x: x[1:]}, "v has 5 pages, but k has 6"),
        ({"v": lambda x: x[:, :8]}, "v has 8 positions, but k has 16.*a cache is"),
        ({"mask": torch.ones(3, 64, dtype=torch.bool)}, "mask is given beside page_table"),
        ({"bias": torch.zeros(3, 64)}, "bias is given beside page_table"),
        ({"dropout": 0.1}, "dropout is 0.1 beside page_table"),
        ({"q": lambda x: x.requires_grad_()}, "q requires a gradient, but page_table is given"),
        ({"v": lambda x: x.requires_grad_()}, "v requires a gradient, but page_table is given"),
        ({"sinks": torch.zeros(4, requires_grad=True)}, "sinks requires a gradient, but page_table is given"),
    ],
)
def test_errors_name_the_argument(function, changes, message):
    with pytest.raises(ValueError, match=message):
        function(**arguments(**changes))


def test_packed_queries_take_no_starts_for_the_keys():
    with pytest.raises(ValueError, match="cu_seqlens_kv is given beside page_table"):
        clearhead.attention(**arguments(CASE.but(layout="thd"), cu_seqlens_kv=torch.tensor([0, 40, 49])))


def test_parameters_may_generate_without_a_graph():
    given = arguments(q=lambda x: x.requires_grad_(), sinks=torch.zeros(4, requires_grad=True))
    with torch.no_grad():
        assert not clearhead.attention(**given).requires_grad
        assert not clearhead.explain(**given).kernels["backward"]


def test_an_autograd_functions_forward_may_generate():
    class Generate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q):
            return clearhead.attention(**arguments(q=q))

    given = arguments()
    assert torch.equal(Generate.apply(given["q"].clone().requires_grad_()), clearhead.attention(**given))


def test_an_empty_batch():
    given = arguments(**dict.fromkeys(("q", "page_table", "lengths_q", "lengths_kv"), lambda x: x[:0]))
    assert clearhead.attention(**given).shape == (0, 3, 4, 16)
