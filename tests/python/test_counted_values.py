"""An int in v's place makes that many of k's first columns the values."""

import pytest
import torch
from cases import check_call, named
from test_wide import Wide, top
from witness import Witness

import clearhead

COUNTED = Wide(queries=70, heads=4, kv_heads=2, dim=96, value_dim=64, causal=True, values="count")


@named({"dense": COUNTED, "top-k": COUNTED.but(mask=top(9)), "all-columns": COUNTED.but(value_dim=96)})
def test_the_keys_get_both_gradients(case, target):
    check_call(case.build(target.device), target, case)


def inputs():
    torch.manual_seed(0)
    q, k = (torch.randn(1, 20, heads, 24, requires_grad=True) for heads in (4, 1))
    return q, k, {"layout": "bshd", "mask": clearhead.Mask.from_indices(torch.randint(20, (1, 1, 20, 5)))}


@pytest.mark.parametrize("autocast", [False, True])
def test_only_a_count_or_the_keys_themselves_let_the_gradients_share_a_sum(autocast):
    q, k, options = inputs()
    with Witness() as ran, torch.autocast("cpu", enabled=autocast):
        for v in (16, k, k[..., :16], k.detach()):
            clearhead.attention(q, k, v, **options)
    assert [call.values_are_keys for call in ran.forwards] == [True, True, False, False]
    assert all(call.v.data_ptr() == call.k.data_ptr() for call in ran.forwards[:2])


def test_a_count_compiles():
    q, k, options = inputs()
    compiled = torch.compile(lambda n: clearhead.attention(q, k, n, **options), fullgraph=True, backend="aot_eager")
    for count in (16, 8, 24):
        outs = compiled(count), clearhead.attention(q, k, k[..., :count], **options)
        torch.testing.assert_close(*((out, *torch.autograd.grad(out.square().sum(), (q, k))) for out in outs))


@pytest.mark.parametrize("function", [clearhead.attention, clearhead.explain])
@pytest.mark.parametrize(
    ("v", "error", "message"),
    [
        (0, ValueError, "v is 0, but k has head size 24"),
        (-8, ValueError, "v is -8, but k has head size 24"),
        (25, ValueError, "v is 25, but k has head size 24"),
        (True, TypeError, "v is True, of type bool. Pass a torch.Tensor, or how many"),
        (16.0, TypeError, "v is 16.0, of type float"),
        (None, TypeError, "v is None"),
    ],
)
def test_a_bad_count_is_refused(function, v, error, message):
    q, k, options = inputs()
    with pytest.raises(error, match=message):
        function(q, k, v, **options)
