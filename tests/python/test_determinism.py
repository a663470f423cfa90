"""Deterministic calls repeat bit for bit, and a sequence's forward does not depend on its company."""

import pytest
import torch
from cases import Case, named, run

import clearhead

GROUPED = Case(batch=2, queries=2048, heads=16, kv_heads=2, dim=128, deterministic=True)


def same_bits(a, b):
    return torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))


@named(
    {
        "dense": GROUPED,
        "causal-d64": GROUPED.but(causal=True, dim=64),
        "window-d256": GROUPED.but(window=(300, 0), dim=256),
        "fp32": GROUPED.but(causal=True, dim=64, dtype=torch.float32),
        "packed": GROUPED.but(pack=(1500, 3, 700, 0, 2000), causal=True, dropout=0.1, sinks=torch.float32),
        "bias": GROUPED.but(bias="11qk", grad_lse=True, max_logit=True),
    }
)
def test_repeats_have_the_same_bits(case, target):
    repeats = 20
    if target.backend in ("cpu", "reference"):  # the full size takes these minutes
        case, repeats = case.but(queries=100, heads=4, pack=case.pack and (130, 3, 70, 0)), 4
    call = case.build(target.device)
    first = run(call, target)
    assert first["dq"].isfinite().all()
    for _ in range(repeats - 1):
        assert not [name for name, x in run(call, target).items() if not same_bits(x, first[name])]


@named(
    {
        "packed": Case(pack=(77, 300, 1, 130), heads=4, kv_heads=2, causal=True),
        "window-d128": Case(pack=(5, 260, 129), dim=128, window=(90, 10), sinks=torch.float32),
        "decoding": Case(pack=(1, 1, 200, 2), pack_kv=(3000, 50, 200, 1100), dim=128, causal=True),
    }
)
def test_forward_bits_do_not_depend_on_the_batch(case, target):
    call = case.but(deterministic=True).build(target.device)
    keywords = call.keywords | {"backend": target.backend}
    out, lse = clearhead.attention(call.q, call.k, call.v, **keywords)

    keywords |= {"layout": "bshd", "cu_seqlens_q": None, "cu_seqlens_kv": None}
    queries = [x.split(case.pack) for x in (call.q, out, lse.T)]
    keys = [x.split(case.pack_kv or case.pack) for x in (call.k, call.v)]
    for index, (q, packed_out, packed_lse, k, v) in enumerate(zip(*queries, *keys, strict=True)):
        alone, alone_lse = clearhead.attention(q[None], k[None], v[None], **keywords)
        assert same_bits(alone[0], packed_out), f"sequence {index}"
        assert same_bits(alone_lse[0].flatten(), packed_lse.T.flatten()), f"sequence {index}"


@pytest.mark.backends("hopper", "ampere")
def test_forward_bits_do_not_depend_on_the_batch_size(target):
    call = Case(batch=64, queries=500, heads=8, dim=128, causal=True, deterministic=True).build(target.device)
    keywords = call.keywords | {"backend": target.backend, "return_lse": False}
    together = clearhead.attention(call.q, call.k, call.v, **keywords)
    assert same_bits(clearhead.attention(call.q[-1:], call.k[-1:], call.v[-1:], **keywords), together[-1:])
