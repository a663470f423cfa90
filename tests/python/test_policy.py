"""Steering the planner, and what it says unasked: warnings and the log."""

import concurrent.futures
import functools
import logging
import os
import subprocess
import sys
import warnings

import pytest
import torch
from steps import assert_same, randn, step
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import clearhead
from clearhead import Policy
from clearhead._explain import explain_for

attend = functools.partial(clearhead.attention, layout="bshd", deterministic=True)
REFERENCE = Policy(force="reference")


@pytest.fixture(autouse=True)
def forget_what_was_said():
    torch.ops.clearhead._forget()
    torch.compiler.reset()


@pytest.fixture
def inputs(device):
    return [randn(2, 40, 2, 32, device=device) for _ in range(3)]


def choice(**options):
    q = torch.zeros(1, 4, 1, 8)
    return clearhead.explain(q, q, q, layout="bshd", **options).backend


def on_reference(function):
    return functools.partial(function, backend="reference")


def warnings_of(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [warning for warning in caught if str(warning.message).startswith("clearhead: ")]


def test_blocks_nest_and_arguments_override_them():
    with Policy(prefer=["cudnn", "REFERENCE"]):
        assert choice() == "reference"
        with Policy(disable="reference:dropout"):
            assert (choice(), choice(dropout=0.1)) == ("reference", "cpu")
        assert choice(policy=Policy(prefer="cpu")) == "cpu"
        assert choice(policy=REFERENCE, backend="cpu") == "cpu"
    assert choice() == "cpu"


def test_a_block_ends_with_its_exception_and_belongs_to_its_thread():
    with pytest.raises(ValueError, match="force is 'hopper', which cannot"), Policy(force="hopper"):
        choice()
    assert choice() == "cpu"
    with REFERENCE, concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert (choice(), pool.submit(choice).result()) == ("reference", "cpu")


@pytest.mark.parametrize(
    ("error", "fields", "message"),
    [
        (ValueError, {"prefer": "flash"}, "prefer has 'flash'. Use one of"),
        (ValueError, {"disable": ["cpu:pakced"]}, "setting 'pakced'"),
        (ValueError, {"force": ""}, "force is ''"),
        (TypeError, {"force": ["cpu"]}, "force is"),
        (TypeError, {"disable": [1]}, "disable is"),
        (TypeError, {"strict": "yes"}, "strict is"),
    ],
)
def test_a_bad_policy_is_refused_when_it_is_made(error, fields, message):
    with pytest.raises(error, match=message):
        Policy(**fields)


def test_a_policy_prints_as_it_could_be_made():
    policy = Policy(prefer=["cpu", "reference"], strict=False)
    assert repr(policy) == "Policy(prefer='cpu,reference', strict=False)"


ENVIRONMENT = """
import logging, torch, clearhead

q = torch.zeros(1, 4, 1, 8)
for options in ({}, {}, {"causal": True}, {"causal": True, "backend": "cpu"}, {"dropout": 0.1}):
    try:
        clearhead.attention(q, q, q, layout="bshd", **options)
    except ValueError as error:
        print(error)
"""


def test_the_environment_steers_and_logs():
    variables = {"LOG": "1", "FORCE": " CPU", "DISABLE": "cpu:causal,cpu:dropout,reference:dropout", "STRICT": "On"}
    environment = os.environ | {f"CLEARHEAD_{name}": value for name, value in variables.items()}
    run = subprocess.run([sys.executable, "-c", ENVIRONMENT], env=environment, capture_output=True, text=True)
    assert [line.split(";")[0] for line in run.stderr.splitlines() if line.startswith("clearhead")] == [
        "clearhead: cpu runs float32, dense, inference, eager",
        "clearhead: cpu runs float32, dense, causal, inference, eager",
    ]
    assert "strict mode refuses a slow path" in run.stdout
    assert "reference: disabled by the policy or CLEARHEAD_DISABLE for dropout" in run.stdout


def test_the_log_has_each_distinct_plan_once(caplog, device):
    def run(length, **options):
        step(functools.partial(attend, **options), *(randn(2, length, 2, 32, device=device) for _ in range(3)))

    with caplog.at_level(logging.INFO, "clearhead"):
        for length in (8, 8, 24):
            run(length, max_seqlen_hint=length)
            run(length, backend="reference")
    with caplog.at_level(logging.DEBUG, "clearhead"):
        run(8, causal=True)
    fused, slow, with_reasons = caplog.messages
    assert "training" in fused
    assert "\n" not in fused
    assert slow.startswith("reference runs")
    assert "note: the reference backend runs scalar" in slow
    assert "not reference: could run" in with_reasons


def test_swapped_batch_and_sequence_warn_once_at_the_user_s_line(device):
    def swapped():
        for batch in (2048, 2048, 3000):
            q = torch.zeros(batch, 1, 2, 16, device=device, dtype=torch.bfloat16)
            clearhead.attention(q, q, q, layout="bshd", causal=True)

    (warning,) = warnings_of(swapped)
    assert "2048 sequences of length 1, so batch and sequence may be swapped" in str(warning.message)
    assert warning.filename == __file__


@pytest.mark.parametrize("side", ["cu_seqlens_q", "cu_seqlens_kv"])
@pytest.mark.parametrize(("ends", "warns"), [([100, 102], True), ([], True), ([200, 250], False), ([9, 400], False)])
def test_a_last_boundary_left_out_warns_and_is_still_padding(side, ends, warns, device):
    q = torch.ones(400, 1, 16, device=device, dtype=torch.bfloat16)
    starts = {name: torch.tensor([0, 200, 400]) for name in ("cu_seqlens_q", "cu_seqlens_kv")}
    starts = (starts if ends else {}) | {side: torch.tensor([0, *ends])}
    starts.setdefault("cu_seqlens_q", torch.tensor([0]))
    outs = []
    said = warnings_of(lambda: outs.append(clearhead.attention(q, q, q, layout="thd", **starts)))
    end = starts[side][-1].item()
    expected = f"{side} ends at {end}, so the last {400 - end} of the 400 tokens"
    assert any(expected in str(warning.message) for warning in said) == warns
    assert any(expected in note for note in clearhead.explain(q, q, q, layout="thd", **starts).notes) == warns
    assert outs[0].any(-1).sum() == starts["cu_seqlens_q"][-1]


@pytest.mark.gpu
def test_checked_mode_finds_a_last_boundary_left_out_on_the_gpu(monkeypatch):
    q, starts = torch.ones(400, 1, 16, device="cuda").bfloat16(), torch.tensor([0, 100, 102], device="cuda")
    monkeypatch.setenv("CLEARHEAD_CHECK", "1")
    (warning,) = warnings_of(lambda: clearhead.attention(q, q, q, layout="thd", cu_seqlens_q=starts))
    assert "append 400" in str(warning.message)


def test_decoding_is_no_mistake(device):
    q, k = (torch.zeros(2048, rows, 1, 16, device=device, dtype=torch.bfloat16) for rows in (1, 9))
    assert warnings_of(lambda: attend(q, k, k, causal=True)) == []


def test_compiled_code_warns_too_and_a_filter_can_make_it_an_error():
    q = torch.zeros(1, 4, 1, 8, dtype=torch.float64)
    (warning,) = warnings_of(lambda: torch.compile(attend, fullgraph=True, backend="aot_eager")(q, q, q))
    assert "no fused backend" in str(warning.message)
    torch.ops.clearhead._forget()
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match=r"^clearhead: no fused backend"):
        attend(q, q, q)


def test_strict_mode_refuses_slow_paths_every_time_but_not_what_was_asked_for():
    q = torch.ones(1, 4, 1, 8, dtype=torch.float64)
    with Policy(strict=True):
        for function in (attend, attend, functools.partial(clearhead.explain, layout="bshd")):
            with pytest.raises(ValueError, match=r"(?s)strict mode refuses a slow path.*not float64"):
                function(q, q, q)
        assert torch.equal(attend(q, q, q, backend="reference"), q)


def layers(first, second):
    return lambda q, k, v: second(first(q, k, v), k, v)


def plainly(function):
    return function


def checkpointed(function, reentrant=False):
    return functools.partial(checkpoint, function, use_reentrant=reentrant)


def compiled(function):
    return torch.compile(lambda *tensors: function(*tensors), fullgraph=True, backend="aot_eager")


WRAPPERS = {
    "plain": plainly,
    "checkpoint": checkpointed,
    "reentrant": functools.partial(checkpointed, reentrant=True),
    "nested": lambda function: checkpointed(checkpointed(function)),
    "nested-reentrant": lambda function: checkpointed(checkpointed(function, reentrant=True), reentrant=True),
    "compiled": compiled,
    "compiled-checkpoint": lambda function: compiled(checkpointed(function)),
    "checkpoint-compiled": lambda function: checkpointed(compiled(function)),
}


def gradients(function, inputs, around_backward):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    with around_backward:
        out.square().sum().backward()
    return [x.grad for x in leaves]


def under(policy, function):
    def run(*tensors):
        with policy:
            return function(*tensors)

    return run


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_backward_and_a_recompute_use_their_forward_s_choice(wrapper, inputs):
    """The backends round differently, so the bits tell which ran. No backend at all is allowed around the backward."""
    nothing = Policy(disable=list(clearhead._policy.BACKENDS))
    layer = WRAPPERS[wrapper](attend)
    expected = gradients(layers(on_reference(attend), attend), inputs, Policy())
    assert not torch.equal(expected[0], gradients(layers(attend, attend), inputs, Policy())[0])
    assert_same(gradients(layers(under(REFERENCE, layer), layer), inputs, nothing), expected)


@pytest.mark.parametrize("wrapper", ["checkpoint", "reentrant", "compiled"])
def test_a_block_inside_a_function_covers_only_its_part(wrapper, inputs):
    def second(*tensors):
        with Policy(force="reference"):
            return attend(*tensors)

    model = WRAPPERS[wrapper](layers(attend, second))
    expected = gradients(layers(attend, on_reference(attend)), inputs, Policy())
    assert_same(gradients(model, inputs, Policy()), expected)


def test_a_reentrant_checkpoint_s_first_forward_counts_as_training(inputs):
    only_training = Policy(disable=[f"{name}:inference" for name in clearhead._policy.BACKENDS])
    gradients(under(only_training, checkpointed(attend, reentrant=True)), inputs, Policy())
    with torch.no_grad(), pytest.raises(ValueError, match="for inference"):
        attend(*inputs, policy=only_training)


def test_a_backend_can_be_disabled_for_compiled_code_alone():
    inputs = [randn(2, 40, 2, 32, device="cpu") for _ in range(3)]

    def run(*tensors):
        return attend(*tensors, policy=Policy(disable="cpu:compiled", prefer=["cpu", "reference"]))

    assert_same(step(run, *inputs), step(attend, *inputs))
    assert_same(step(compiled(run), *inputs), step(on_reference(attend), *inputs))


def test_a_hint_changes_no_result_and_compiles_nothing(device):
    def run(q, starts, hint):
        return clearhead.attention(q, q, q, layout="thd", cu_seqlens_q=starts, max_seqlen_hint=hint)

    q, starts = randn(30, 2, 16, device=device).detach(), torch.tensor([0, 10, 30], device=device)
    counter = CompileCounterWithBackend("aot_eager")
    for function in (run, torch.compile(run, fullgraph=True, backend=counter)):
        for hint in (20, 21, 1, 0, 2**40, None):
            assert_same(function(q, starts, hint), run(q, starts, None))
    assert counter.frame_count == 1
    with pytest.raises(ValueError, match="max_seqlen_hint is -1"):
        run(q, starts, -1)
    with pytest.raises(TypeError, match="max_seqlen_hint is tensor"):
        run(q, starts, starts.max())


def test_planning_for_a_gpu_that_is_not_here():
    q = torch.empty(4096, 16, 128, dtype=torch.bfloat16, device="meta", requires_grad=True)
    starts = torch.empty(5, dtype=torch.int32, device="meta")
    plan = functools.partial(explain_for, q, q, q, layout="thd", cu_seqlens_q=starts, causal=True, gpu="sm_103")
    assert plan(cudnn="9.24").backend == "cudnn"
    assert "cuDNN is not installed" in plan().notes[0]
    with_dropout = plan(cudnn="9.24.0", dropout=0.1, policy=Policy(shared_dropout_mask=False))
    assert with_dropout.backend == "ampere"
    assert "5 to 7 times slower" in with_dropout.rejected["cudnn"]
    assert plan(gpu="sm_90", compiled=True, policy=Policy(disable="hopper:compiled")).backend == "ampere"
    assert plan(gpu="cpu").workspace_bytes > 0
    with pytest.raises(ValueError, match="cudnn is 'nine'"):
        plan(cudnn="nine")


def test_very_long_grouped_rows_take_no_more_scratch_than_the_sums_of_q():
    q, k = (torch.empty(1, 160_000, h, 128, dtype=torch.bfloat16, device="meta", requires_grad=True) for h in (32, 8))
    plan = explain_for(q, k, k, layout="bshd", causal=True, gpu="sm_90")
    assert plan.backend == "hopper"
    if plan.workspace_bytes == 0:
        pytest.skip("only a build with hopper can size its workspace")
    assert plan.workspace_bytes < 1.05 * q.numel() * torch.float32.itemsize


def test_a_bad_variable_is_named_at_each_call():
    environment = os.environ | {"CLEARHEAD_DISABLE": "flash"}
    said = subprocess.check_output([sys.executable, "-c", ENVIRONMENT], env=environment, text=True)
    assert said.count("CLEARHEAD_DISABLE has 'flash'. Use one of") == 5
