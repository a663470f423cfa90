"""Dense batches of up to 32 rows, where several heads share one tile on a GPU."""

import math

import pytest
import torch
from cases import Case, check, named, run

SHORT = Case(queries=5, batch=3, heads=14)
RAGGED = SHORT.but(batch=4, lengths_q=(5, 0, 2, 4), lengths_kv=(3, 5, 0, 5))

CASES = {
    "one token": Case(queries=1, batch=3, heads=40, dim=128, causal=True),
    "heads left over": SHORT.but(causal=True, max_logit=True),
    "a full tile": Case(queries=32, batch=2, dim=128, dtype=torch.float16),
    "one row more than a tile": Case(queries=33, keys=32, batch=2),
    "small groups": SHORT.but(queries=3, keys=4, kv_heads=7, layout="sbhd"),
    "groups across tiles": SHORT.but(queries=13, keys=19, kv_heads=2, causal=True, dropout=0.2),
    "more queries than keys": SHORT.but(queries=9, keys=2, causal=True, layout="bhsd"),
    "window and chunk": SHORT.but(queries=10, keys=15, window=(3, 1), chunk=6, align="top_left"),
    "tiny heads": SHORT.but(dim=8, memory="wide"),
    "larger keys": SHORT.but(dim=192, value_dim=72, memory="fused"),
    "larger values": SHORT.but(dim=40, value_dim=256, dtype=torch.float16),
    "lengths": RAGGED.but(causal=True),
    "dropout": RAGGED.but(dropout=0.3, head_offset=3, sequence_offset=2),
    "sinks": RAGGED.but(sinks=torch.float32, grad_lse=True, max_logit=True),
    "softcap": SHORT.but(softcap=2.0),
    "mask, bias and alibi": RAGGED.but(kv_heads=2, mask="b1qk", bias="bhqk", alibi="h"),
    "bias over a full tile": Case(queries=32, batch=2, bias="1hqk", bias_dtype=torch.float32),
    "zero scale": SHORT.but(scale=0.0, causal=True),
    "negative scale": SHORT.but(scale=-0.2, causal=True),
}


@named(CASES)
def test_short_sequences_are_accurate(case, target):
    check(case, target)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("name", ["q", "k", "v", "grad_out"])
def test_a_head_that_is_not_finite_leaves_the_others_alone(name, poison, target):
    call = SHORT.build(target.device)
    clean = run(call, target)
    getattr(call, name).detach()[:, :, 0] = poison
    poisoned = run(call, target)
    assert not poisoned["dq"][:, :, 0].isfinite().all()
    for result in ("out", "dq", "dk", "dv"):
        torch.testing.assert_close(poisoned[result][:, :, 1:], clean[result][:, :, 1:], rtol=2**-6, atol=2**-8)
