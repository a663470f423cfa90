"""Inputs on which the scores' gradient is a small difference of large terms, so that the output's rounding shows."""

import pytest
import torch
from cases import Case, check, check_call, named, run
from drawn_masks import Pattern

import clearhead

BASE = Case(queries=512, offsets=(30, 4))
WIDE_FP32 = BASE.but(queries=70, keys=700, heads=4, dim=440, dtype=torch.float32)
CASES = {
    "plain": BASE,
    "fp16": BASE.but(dtype=torch.float16),
    "fp32": BASE.but(dtype=torch.float32),
    "fp32-wide": WIDE_FP32,
    "fp32-few-keys": WIDE_FP32.but(keys=9, dim=128, offsets=(100, 30), causal=True, deterministic=True),
    "fp32-keys-alone": WIDE_FP32.but(queries=30, keys=40, kv_heads=1, dim=256, offsets=(100, 0), seed=98),
    "fp32-lse-gradient": WIDE_FP32.but(offsets=(8, 8), grad_lse=True),
    "fp32-general": WIDE_FP32.but(sinks=torch.float32, softcap=30.0, dropout=0.001, grad_lse=True),
    "negative": BASE.but(offsets=(-20, -9)),
    "causal-d128": BASE.but(queries=640, dim=128, causal=True, heads=4, kv_heads=2),
    "d16": BASE.but(dim=16),
    "d40": BASE.but(dim=40, dtype=torch.float16),
    "d80": BASE.but(dim=80),
    "d100-misaligned": BASE.but(dim=100, memory="offset1"),
    "d192-v128": BASE.but(dim=192, value_dim=128),
    "d256": BASE.but(dim=256),
    "d256-fp16": BASE.but(dim=256, dtype=torch.float16),
    "d512": BASE.but(dim=512, heads=1),
    "many-keys": BASE.but(queries=200, keys=4096, heads=1),
    "few-queries": BASE.but(queries=3, keys=1500, heads=4, kv_heads=1, dim=72),
    "short": BASE.but(batch=40, queries=30, offsets=(60, 16)),
    "one-key-tile": BASE.but(batch=3, queries=128, offsets=(60, 16)),
    "packed": BASE.but(queries=0, pack=(301, 1, 0, 450), tail=3, dim=128),
    "padded": BASE.but(batch=2, lengths_q=(511, 77), lengths_kv=(400, 512), layout="bhsd"),
    "dropout": BASE.but(dropout=0.02),
    "sinks": BASE.but(sinks=torch.float32),
    "softcap": BASE.but(softcap=30.0),
    "bias": BASE.but(bias="1hqk"),
    "lse-gradient": BASE.but(grad_lse=True),
    "tied": BASE.but(tied=5),
    "tied-far-ahead": BASE.but(tied=14),
}


def within_reach(case, target):
    if target.backend == "reference":  # which is slow, and sums in float64 without the saved output
        case = case.but(heads=1, kv_heads=1) if case.heads == 2 else case
        case = case.but(queries=min(case.queries, 64), keys=case.keys or case.queries) if case.batch == 1 else case
    return case


@named(CASES)
def test_shared_offsets_and_tied_maxima_keep_the_rule(case, target):
    check(within_reach(case, target), target)


def test_the_rounding_of_a_few_large_weights_keeps_the_rule(target):
    few_keys = Case(queries=7, heads=3, kv_heads=3, dim=273, causal=True, alibi="h", gain=3.0, grad_lse=True)
    check(few_keys.but(dim=min(273, target.largest_head), offsets=(0, 20), tied=14, seed=1470609812), target)


@pytest.mark.parametrize("dim", [32, 64, 128, 256])
@pytest.mark.parametrize(
    "options",
    [{}, {"dropout": 1e-9}, {"softcap": 30.0}, {"deterministic": True}, {"mask": Pattern("ranges")}],
    ids=lambda options: "-".join(options) or "plain",
)
def test_equal_values_come_out_exactly(target, dim, options):
    """Unless the output is divided by the weights as they were rounded, their rounding scales it."""
    call = Case(queries=40, keys=400, heads=1, dim=dim, gain=3.0, **options).build(target.device)
    call.v.fill_(31.875)  # just under a power of two, where a last place is smallest
    results = run(call, target)
    assert torch.all(results["out"][results["lse"].mT.isfinite()] == 31.875)


@pytest.mark.backends("hopper", "ampere")
@pytest.mark.parametrize("dim", [64, 128])
def test_equal_values_come_out_exactly_beside_a_tangent(gpu_target, dim):
    call = Case(queries=200, keys=400, heads=1, dim=dim, gain=3.0).build(gpu_target.device)
    v = torch.full_like(call.v, 31.875)

    def attend(q):
        return clearhead.attention(q, call.k.detach(), v, layout="bshd", backend=gpu_target.backend)

    out, _ = torch.func.jvp(attend, (call.q.detach(),), (call.grad_out,))
    assert torch.all(out == 31.875)


@pytest.mark.backends("hopper", "ampere", "cudnn")
@pytest.mark.parametrize("dim", [64, 128])
def test_long_rows_keep_the_rule(gpu_target, dim):
    check(BASE.but(queries=8192, heads=1, dim=dim), gpu_target)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_gradient_in_a_single_column_keeps_the_rule(target, dtype):
    call = within_reach(BASE.but(dtype=dtype), target).build(target.device)
    call.grad_out[..., 1:] = 0
    check_call(call, target)


@pytest.mark.parametrize("lead", [9, 14])
def test_tied_maxima_leave_no_drift_in_the_sum_over_tokens(target, lead):
    """That sum is a query bias's gradient. Errors of one sign add up in it, although each keeps the rule."""
    call = Case(queries=256 if target.backend == "reference" else 1024, keys=140, gain=0.5, tied=lead).build(
        target.device
    )
    call.v.copy_(-2 - 2 * torch.special.ndtr(call.v.float()))
    call.v[:, 2:] -= 2
    call.grad_out += 0.5
    exact, unfused, _ = call.expected()
    results = run(call, target)

    def drift(results):
        total = exact["dq"].sum(1)
        return ((results["dq"].double().sum(1) - total).norm() / total.norm()).item()

    def lean(results):
        return abs((results["out"] - exact["out"]).mean().item()) * 64  # in units of the last place

    assert drift(results) <= max(3 * drift(unfused), 0.02)
    assert lean(results) <= lean(unfused) + 0.05
