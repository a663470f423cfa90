"""The check of kernels on their first use, asked for or rehearsed so that a tested machine makes it too.

Faults in the kernels themselves are injected in tests/cpp/cpu_first_use_test.cpp.
"""

import functools
import os
import subprocess
import sys

import pytest
import torch
from cases import Case, assert_accurate, named
from drawn_masks import Pattern
from steps import assert_same, randn, step

import clearhead

CHECK, FAULT = "CLEARHEAD_CHECK_KERNELS", "CLEARHEAD_KERNEL_FAULT"
FAILED = "kernels failed their check on first use"
PLAIN = Case(queries=256, causal=True)
SHORT, DECODING = Case(batch=64, queries=16, causal=True), Case(batch=2, queries=1, keys=600)
EVERY_SCORE_CHANGE = {"mask": "b1qk", "bias": "1hqk", "alibi": "h", "softcap": 30.0, "sinks": torch.float32}

fused = pytest.mark.backends("hopper", "ampere", "cudnn", "cpu")


@pytest.fixture
def set_variable(monkeypatch):
    def set_and_forget(name, value):
        monkeypatch.setenv(name, value)
        torch.ops.clearhead._forget()

    yield set_and_forget
    torch.ops.clearhead._forget()


def plan_of(call, **overrides):
    leaves = (x.detach().requires_grad_() for x in (call.q, call.k, call.v))
    return clearhead.explain(*leaves, **call.keywords | overrides)


@fused
@named(
    {
        "plain": PLAIN,
        "long-d128": Case(queries=1024, dim=128, causal=True, heads=4, kv_heads=2),
        "float16-window": Case(queries=128, keys=256, window=(200, 30), dim=40, dtype=torch.float16),
        "float32": Case(queries=99, softcap=30.0, bias="1hqk", sinks=torch.float32, dtype=torch.float32),
        "packed": Case(pack=(900, 900), causal=True, sinks=torch.float32, dim=128),
        "gaps": Case(pack=(50, 70), pack_kv=(90, 90), lengths_q=(9, 70), lengths_kv=(90, 5), causal=True),
        "padded": Case(batch=2, queries=99, lengths_q=(9, 99), lengths_kv=(9, 99), dim=192, value_dim=128),
        "d256": Case(queries=256, dim=256),
        "d300": Case(queries=99, dim=300, causal=True),
        "d3": Case(queries=99, dim=3, dropout=0.1, chunk=32, deterministic=True, max_logit=True, scale=-1.0),
        "general": Case(queries=99, dropout=0.1, dtype=torch.float16, **EVERY_SCORE_CHANGE),
        "short": SHORT,
        "short-general": SHORT.but(heads=4, kv_heads=2, dropout=0.1, max_logit=True, **EVERY_SCORE_CHANGE),
        "decoding": DECODING,
        "decoding-general": DECODING.but(lengths_kv=(9, 600), causal=True, dim=128, **EVERY_SCORE_CHANGE),
    }
)
def test_sound_kernels_pass(case, target, set_variable):
    set_variable(CHECK, "1")
    plan = plan_of(case.build(target.device), backend=target.backend)
    assert not [note for note in plan.notes if FAILED in note]


@pytest.mark.backends("hopper", "ampere", "cpu")
@named(
    {
        "ranges": PLAIN.but(causal=False, mask=Pattern("ranges")),
        "packed-ranges": Case(pack=(90, 200), heads=4, kv_heads=2, mask=Pattern("ranges", shared="1h", entries=4)),
        "top-k": PLAIN.but(heads=4, kv_heads=1, dim=128, mask=Pattern("indices", entries=9)),
        "packed-blocks": Case(pack=(90, 200), causal=True, mask=Pattern("indices", entries=2, block=(1, 4))),
        "large-blocks": PLAIN.but(dropout=0.1, mask=Pattern("indices", shared="1g", entries=2, block=(999, 999))),
        "no-keys": Case(queries=9, keys=0, mask=Pattern("ranges")),
        "no-queries": Case(keys=9, mask=Pattern("function")),
        "function": PLAIN.but(keys=300, mask=Pattern("function")),
    }
)
def test_sound_kernels_pass_with_a_mask(case, target, set_variable):
    test_sound_kernels_pass(case, target, set_variable)


@fused
@pytest.mark.parametrize(("suffix", "result"), [("", "out"), (":backward", "grad_k")])
def test_a_backend_that_fails_gives_way_or_raises(suffix, result, target, set_variable):
    call, preferred = PLAIN.build(target.device), clearhead.Policy(prefer=target.backend)
    set_variable(FAULT, target.backend + suffix)
    with preferred, pytest.warns(UserWarning, match=f"{FAILED} on .*: {result} has .*{FAULT}"):
        assert_accurate(call, call.run())
    assert FAILED in plan_of(call, policy=preferred).rejected[target.backend]
    with pytest.raises(ValueError, match=f"backend is '{target.backend}'.*{FAILED}"):
        call.run(backend=target.backend)


@pytest.mark.backends("hopper")
@pytest.mark.parametrize(("family", "problem"), [("short_sequences", SHORT), ("split_keys", DECODING)])
def test_a_special_family_gives_way_to_the_tiled_kernels(family, problem, gpu_target, set_variable):
    call = problem.build("cuda")
    set_variable(FAULT, family)
    with pytest.warns(UserWarning, match=f"hopper/d64 runs in place of {family}"):
        assert_accurate(call, call.run(backend="hopper"))


def test_both_passes_of_compiled_code_run_on_the_replacement(device, set_variable):
    q = randn(2, 40, 2, 32, device=device)

    def attend(q, backend=None):
        return clearhead.attention(q, q, q, layout="bshd", deterministic=True, backend=backend)

    first = clearhead.explain(q, q, q, layout="bshd", deterministic=True).backend
    set_variable(FAULT, f"{first}:backward")
    with pytest.warns(UserWarning, match=FAILED):
        actual = step(torch.compile(attend, fullgraph=True, backend="aot_eager"), q)
    replacement = clearhead.explain(q, q, q, layout="bshd", deterministic=True).backend
    assert replacement != first
    assert_same(actual, step(functools.partial(attend, backend=replacement), q))


@pytest.mark.backends("hopper", "ampere", "cudnn")
def test_the_check_waits_for_no_stream_and_leaves_pytorch_alone(gpu_target, set_variable):
    call = Case(queries=99, dim=32, dropout=0.1, align="top_left").build("cuda")
    seed = torch.tensor([1], device="cuda")  # or explain would allocate one

    def check_anew():
        set_variable(FAULT, f"{gpu_target.backend}:backward")
        with pytest.raises(ValueError, match="grad_k has"):  # so both passes ran, and all before it was right
            plan_of(call, backend=gpu_target.backend, seed=seed)

    def state():
        allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
        return allocations, torch.cuda.get_rng_state().tolist(), torch.get_rng_state().tolist()

    check_anew()  # loading kernels waits for the GPU, with or without a check
    before = state()
    torch.cuda._sleep(4 * 10**9)
    sleep_over = torch.cuda.current_stream().record_event()
    torch.cuda.set_sync_debug_mode("error")
    try:
        check_anew()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not sleep_over.query()
    assert state() == before


FIRST_CALLS = """
import concurrent.futures, sys, threading, warnings, torch, clearhead

warnings.simplefilter("always")
q = torch.randn(2, 256, 2, 64, dtype=torch.bfloat16, device="cuda")
policy = clearhead.Policy(prefer=[sys.argv[1], "hopper", "ampere"])

def step(**options):
    leaf = q.detach().requires_grad_()
    out = clearhead.attention(leaf, leaf, leaf, layout="bshd", policy=policy, **options)
    return out.detach(), *torch.autograd.grad(out, leaf, q)

graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph, capture_error_mode="global"):
    captured = step()
q.normal_()
graph.replay()
torch.testing.assert_close(captured, step(), rtol=2e-2, atol=2e-2)

barrier = threading.Barrier(2)

def first_causal_call(_):
    barrier.wait()
    return step(causal=True)

with concurrent.futures.ThreadPoolExecutor(2) as pool:
    for results in pool.map(first_causal_call, range(2)):
        torch.testing.assert_close(results, step(causal=True), rtol=2e-2, atol=2e-2)
print(clearhead.explain(q.requires_grad_(), q, q, layout="bshd", policy=policy).backend)
"""


@pytest.mark.backends("hopper", "ampere", "cudnn")
@pytest.mark.parametrize("spoilt", [False, True])
def test_first_calls_inside_a_graph_and_from_two_threads(spoilt, gpu_target):
    name = gpu_target.backend
    environment = os.environ | ({FAULT: f"{name}:backward"} if spoilt else {CHECK: "1"})
    run = subprocess.run([sys.executable, "-c", FIRST_CALLS, name], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert (run.stdout.strip() != name, FAILED in run.stderr) == (spoilt, spoilt), run.stderr
