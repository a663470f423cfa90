"""Tangents and second derivatives on every backend, by the accuracy rule: a ladder, and then drawn cases.

pytest tests/python/test_derivatives.py -k random --backend hopper --draws 2000
"""

import pytest
import torch
from cases import Case, named
from directions import (
    WAYS,
    Derivatives,
    check,
    check_derivatives,
    forward_over_forward,
    forward_over_reverse,
    reverse_over_forward,
    reverse_over_reverse,
)
from drawn_masks import Pattern
from test_property import Draw, MaskDraw, within_cudnn

import clearhead
from clearhead._verify import oracle

PLAIN = Case(queries=200, keys=330)
OFFSETS = PLAIN.but(offsets=(30, 4))
EVERYTHING = PLAIN.but(
    batch=2, heads=4, kv_heads=2, dim=40, value_dim=24, lengths_q=(200, 77), lengths_kv=(301, 330), causal=True,
    window=(150, None), softcap=5.0, mask="b1qk", bias="1hqk", alibi="h", sinks=torch.float32, dropout=0.2,
    grad_lse=True, max_logit=True,
)  # fmt: skip
LADDER = {
    "one-tile": Case(queries=64, heads=1),
    "plain": PLAIN,
    "d128": PLAIN.but(dim=128),
    "fp16": PLAIN.but(dtype=torch.float16, dim=128, causal=True),
    "fp16-d64": PLAIN.but(dtype=torch.float16),
    "fp32": PLAIN.but(dtype=torch.float32),
    "causal": PLAIN.but(queries=330, causal=True, grad_lse=True),
    "rows-without-keys": PLAIN.but(queries=330, keys=100, causal=True, grad_lse=True),
    "one-key-each": PLAIN.but(window=(0, 0)),
    "no-keys": PLAIN.but(keys=0, sinks=torch.float32, grad_lse=True),
    "no-queries": PLAIN.but(queries=0),
    "grouped": PLAIN.but(heads=6, kv_heads=2, dim=128, causal=True),
    "packed": Case(pack=(130, 0, 1, 257), pack_kv=(64, 5, 300, 257), tail=3, causal=True, dim=128),
    "padded": PLAIN.but(batch=2, lengths_q=(199, 0), lengths_kv=(130, 330), layout="bhsd"),
    "dropout": PLAIN.but(dropout=0.3, heads=4, kv_heads=2, head_offset=3, sequence_offset=5),
    "dropout-d128": PLAIN.but(dropout=0.3, dim=128),
    "sinks": PLAIN.but(sinks=torch.float32, grad_lse=True, max_logit=True),
    "misaligned": PLAIN.but(dim=37, value_dim=70, memory="offset1", grad_memory="every_other"),
    "sharp": PLAIN.but(gain=30.0),
    "huge-scores": PLAIN.but(gain=1000.0, dim=128),
    "negative-scale": PLAIN.but(scale=-0.1),
    "softcap": PLAIN.but(softcap=2.0),
    "bias": PLAIN.but(batch=2, bias="1hqk", causal=True),
    "bias-of-keys": PLAIN.but(batch=2, bias="b11k"),
    "bias-of-queries": PLAIN.but(batch=2, bias="1hq1", sinks=torch.float32, grad_lse=True),
    "constant-bias": PLAIN.but(batch=2, bias="b1qk", bias_grad=False, lengths_q=(200, 9), lengths_kv=(70, 330)),
    "float-bias-of-keys": PLAIN.but(bias="b11k", bias_grad=False, bias_dtype=torch.float32, dim=128),
    "alibi": PLAIN.but(alibi="h", causal=True, dtype=torch.float16, dropout=0.1),
    "capped-mask": PLAIN.but(softcap=30.0, mask="b1qk", dim=128, heads=4, kv_heads=2),
    "mask": PLAIN.but(mask="1hqk", mask_block=128),
    "ranges": PLAIN.but(mask=Pattern("ranges", "documents", "1h")),
    "indices": PLAIN.but(mask=Pattern("indices", "scattered", "1h", entries=7)),
    "d192-v128": PLAIN.but(dim=192, value_dim=128),
    "d256": PLAIN.but(dim=256, heads=1),
    "d512-fp32": PLAIN.but(dim=512, heads=1, queries=70, dtype=torch.float32),
    "offsets": OFFSETS,
    "offsets-d128-fp16": OFFSETS.but(dim=128, dtype=torch.float16),
    "offsets-fp32": OFFSETS.but(dtype=torch.float32),
    "offsets-of-values": OFFSETS.but(offsets=(0, 20), causal=True),
    "tied": OFFSETS.but(tied=14),
    "everything": EVERYTHING,
    "everything-fp32": EVERYTHING.but(dtype=torch.float32, deterministic=True),
}
FUSED = pytest.mark.backends("hopper", "ampere", "cudnn", "cpu")


@FUSED
@named(LADDER)
def test_ladder(case, target):
    check(case, target)


@pytest.mark.backends("hopper", "ampere", "cpu", "reference")
@pytest.mark.parametrize("moving", ["q", "k", "v", "bias", "sinks", "q out", "v lse"])
def test_an_input_without_a_tangent_counts_as_still(moving, target):
    case = Case(queries=40, keys=70, dim=16, sinks=torch.float32, grad_lse=True)
    check(case.but(bias="1hqk") if moving == "bias" else case, target, moving=moving.split())


def test_a_tangent_of_a_tangent(target):
    case = EVERYTHING.but(queries=20, keys=30, lengths_q=(20, 7), lengths_kv=(25, 30), window=(9, None))
    check(case if target.takes(case) else Case(queries=20, causal=True), target, [forward_over_forward])


def test_random_case(target, draw):
    drawn = (MaskDraw if draw % 4 == 3 and target.backend != "cudnn" else Draw)(f"derivatives {draw}")
    # A smaller problem, since each pass costs about four of the first derivative's.
    drawn.sizes = lambda scores, sizes=drawn.sizes: sizes(scores / 4)
    case = drawn.case(target)
    if target.backend == "cudnn":
        case = within_cudnn(case, target)
    moving = drawn.maybe(0.3, [drawn.choice("qkv"), *drawn.sample(["q", "k", "v", "bias", "sinks", "out", "lse"], 3)])
    check(case, target, [drawn.choice(WAYS)], moving, f"drawn with --first-draw {draw} --draws 1")


@pytest.mark.parametrize("layout", ["bhsd", "thd"])
def test_finite_differences(layout):
    case = Case(heads=2, kv_heads=1, dim=2, dtype=torch.float64, causal=True, softcap=1.5, alibi="h", dropout=0.25)
    case = case.but(sinks=torch.float64, lengths_q=(3, 2), lengths_kv=(4, 3))
    sizes = {"pack": (3, 2), "pack_kv": (4, 3)} if layout == "thd" else {"queries": 3, "keys": 4, "batch": 2}
    call = case.but(layout=layout, bias=None if layout == "thd" else "1hqk", **sizes).build("cpu")
    inputs = {name: x.detach().nan_to_num().requires_grad_() for name, x in Derivatives(call).inputs.items()}

    def attend(*values):
        out, lse = clearhead.attention(**call.keywords | dict(zip(inputs, values, strict=True)), backend="reference")
        return out, lse.nan_to_num(neginf=0)

    values = tuple(inputs.values())
    assert torch.autograd.gradcheck(
        attend, values, check_forward_ad=True, check_batched_grad=True, check_batched_forward_grad=True
    )
    assert torch.autograd.gradgradcheck(attend, values, check_fwd_over_rev=True, check_batched_grad=True)


@FUSED
@named({"plain": PLAIN.but(heads=4, kv_heads=1, deterministic=True), "everything": LADDER["everything-fp32"]})
def test_deterministic_calls_repeat_their_bits(case, target):
    derivatives = Derivatives(case.build(target.device))
    first, second = (derivatives.take(forward_over_reverse, backend=target.backend) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)
    out = derivatives.take(reverse_over_forward, backend=target.backend)["out"]
    assert torch.equal(out, derivatives.call.run(backend=target.backend)["out"])


@FUSED
@pytest.mark.parametrize("hidden", [-1e9, torch.finfo(torch.bfloat16).min, -torch.inf])
def test_a_bias_may_serve_as_a_mask(hidden, target):
    call = PLAIN.but(bias="11qk", bias_grad=False).build(target.device)
    call.keywords["bias"][..., :140] = hidden
    call.keywords["bias"][..., 100:, 200:] = hidden
    check_derivatives(Derivatives(call), target)


@FUSED
def test_float16_takes_large_tangents(target):
    """As under loss scaling. A late key that leads the row by e^4 must not push a weighted tangent out of range."""
    derivatives = Derivatives(PLAIN.but(dtype=torch.float16).build(target.device), moving=["q"])
    derivatives.call.k[:, 300] = 1
    derivatives.call.q.mul_(0.1).add_(0.5)
    derivatives.directions["q"] *= 1000
    results = derivatives.take(forward_over_reverse, backend=target.backend)
    exact = derivatives.take(forward_over_reverse, oracle.attention, torch.float64)
    assert (results["out"] - exact["out"]).abs().max() < 2e-3 * exact["out"].abs().max()


@pytest.mark.backends("hopper", "ampere", "reference")
@pytest.mark.parametrize("bias", [None, "1hqk"])
def test_invalid_lengths_on_a_gpu_give_nan(gpu_target, bias):
    call = Case(queries=70, batch=2, lengths_kv=(70, 70), bias=bias, sinks=torch.float32).build("cuda")
    call.keywords["lengths_kv"][1] = 71
    for way in (forward_over_reverse, reverse_over_reverse):
        results = Derivatives(call).take(way, backend=gpu_target.backend)
        assert [name for name, x in results.items() if not x.isnan().all()] == []


@pytest.mark.sanitizer
@pytest.mark.backends("hopper", "ampere")
@pytest.mark.parametrize("name", ["packed", "padded", "misaligned", "everything"])
def test_small_cases_for_the_sanitizer(name, gpu_target):
    check(LADDER[name], gpu_target, [forward_over_reverse])
