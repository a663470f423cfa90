"""Above head size 128, hopper saves the scores' gradients of the heads that fit, and recomputes the others."""

import pytest
import torch
from cases import Case, check, named, run
from drawn_masks import Pattern
from steps import assert_same

import clearhead

pytestmark = pytest.mark.backends("hopper")

# The room is for rows that see about 2,048 keys on average.
ALL_FIT = Case(pack=(1500, 0, 100, 65), heads=4, kv_heads=2, tail=3)
SOME_FIT = Case(queries=330, keys=4200, heads=6, kv_heads=2)
NONE_FITS = Case(queries=330, keys=4200, heads=1)


@pytest.mark.parametrize(("dim", "value_dim"), [(136, 136), (192, 128), (184, 192), (256, 256)])
@pytest.mark.parametrize("size", [ALL_FIT, SOME_FIT, NONE_FITS], ids=["all", "some", "none"])
@named(
    {
        "plain": {},
        "causal-dropout": {"causal": True, "dropout": 0.1, "dtype": torch.float16, "grad_lse": True},
        "huge": {"gain": 250.0},
        "ranges": {"mask": Pattern("ranges", "scattered", "1h", entries=4), "causal": True},
        "blocks-dropout": {"mask": Pattern("indices", "documents", entries=5, block=(1, 64)), "dropout": 0.1},
    }
)
def test_each_division_of_the_heads(case, size, dim, value_dim, target):
    check(size.but(dim=dim, value_dim=value_dim, **case), target)


@named(
    {
        "many-items": Case(batch=5, queries=700, keys=4300, heads=8, dim=160, causal=True),
        "chunks": Case(queries=700, dim=256, chunk=100),
        "long-chunks": Case(queries=400, keys=9000, heads=3, dim=256, chunk=4500),
        "window": Case(batch=2, queries=900, heads=3, dim=192, window=(70, 10)),
        "keyless-rows": Case(queries=700, keys=300, dim=256, causal=True),
        "keyless-sequence": Case(batch=3, queries=200, keys=4200, lengths_kv=(4200, 0, 70), heads=5, dim=256),
        "packed-some": Case(pack=(200, 0, 130, 1), pack_kv=(4500, 7, 3000, 0), heads=7, dim=192, causal=True),
        "many-sequences": Case(pack=(3, 70, 0, 1) * 300, heads=2, dim=256, causal=True),
        "one-token-sequences": Case(batch=40, queries=1, keys=130, heads=8, dim=256, deterministic=True),
        "hidden-tiles": SOME_FIT.but(dim=256, mask="1hqk", mask_block=64),
        "documents": Case(queries=3000, heads=2, dim=256, causal=True, mask=Pattern("ranges")),
    }
)
def test_edges(case, target):
    check(case, target)


# With many items for each multiprocessor, the product runs beside the backward, and waits for it head by head. Reading
# a square too soon would give the workspace's NaN.
FOLLOWED = Case(batch=7, queries=520, heads=24, dim=192, value_dim=128, causal=True)


@named(
    {
        "dense": FOLLOWED,
        "one-follower": FOLLOWED.but(batch=2, heads=9),
        "d256": FOLLOWED.but(dim=256, value_dim=256, causal=False, dtype=torch.float16),
        "whole-groups": FOLLOWED.but(batch=4, heads=48, kv_heads=24, dim=160, dropout=0.1),
        "split-groups": FOLLOWED.but(queries=1100, batch=1, heads=32, kv_heads=2),
        "window": FOLLOWED.but(causal=False, window=(200, 100), sinks=torch.float32),
        "some-heads": FOLLOWED.but(batch=1, queries=600, keys=4200, causal=False),
        "lengths": FOLLOWED.but(batch=5, lengths_q=(520, 0, 70, 513, 520), lengths_kv=(450, 520, 0, 64, 520)),
        "packed": Case(pack=(700, 0, 1, 200, 500), pack_kv=(600, 100, 1, 0, 700), heads=32, dim=192, tail=70),
    }
)
def test_a_product_that_follows_the_backward(case, target):
    check(case, target)


def test_the_bits_repeat(target):
    call = SOME_FIT.but(dim=256, batch=4, deterministic=True).build(target.device)
    assert_same(run(call, target), run(call, target))


@pytest.mark.parametrize("tokens", [512, 16_000, 1_000_000])
def test_the_room_is_bounded(tokens, target):
    q = torch.empty(1, tokens, 4, 256, dtype=torch.bfloat16, device=target.device, requires_grad=True)
    planned = clearhead.explain(q, q, q, layout="bshd", backend=target.backend).workspace_bytes
    assert planned <= 1.05 * min(8.25 * q.nbytes, 2 * 2**30)
