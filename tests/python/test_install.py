"""clearhead.compat.install(): PyTorch's attention in every thread, the summary and the check."""

import contextlib
import copy
import functools
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import test_sdpa_context_parallel as sharing
import torch
from ranks import Ranks
from steps import assert_fresh_and_consistent, assert_same, mask_probe, masks_of_step, randn, step
from test_transforms import CLOSE, COMPOSITIONS, point
from torch.nn import attention, functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention as imported_early
from torch.utils.checkpoint import checkpoint
from witness import assert_accurate, no_host_wait, profiled_passes

import clearhead
from clearhead._call import table
from clearhead._run import summary
from clearhead._run.kernels import in_front_of
from clearhead.compat import install, sdpa

pytestmark = pytest.mark.filterwarnings("ignore:clearhead")


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    summary._forget()
    yield
    summary._forget()


def served():
    return summary._counts.served.total()


def causal(x):
    return imported_early(x, x, x, is_causal=True)


def in_float64(x):
    return x.detach().double().requires_grad_()


def test_an_early_alias_in_an_early_thread_is_served_until_removal(device):
    x, environment = randn(2, 3, 20, 16, device=device), dict(os.environ)
    unfused, exact = step(causal, x), step(causal, in_float64(x))
    with ThreadPoolExecutor(1) as thread:
        thread.submit(int).result()
        with install():
            install().remove()  # leaves the outer one in force
            assert_accurate(thread.submit(step, causal, x).result(), unfused, exact)
            with no_host_wait(device), torch.inference_mode():
                causal(x)
    with profiled_passes() as ran:
        causal(x)
    assert (served(), ran.forwards, dict(os.environ)) == (2, 0, environment)
    backend = clearhead.explain(x, x, x, layout="bhsd", causal=True).backend
    assert f"2  {backend}  bf16, batch 2, length 20, heads 3, size 16, causal" in summary.report()


def test_compiled_code_and_its_caches_follow(device):
    x = randn(2, 2, 20, 16, device=device)
    unfused, exact = step(causal, x), step(causal, in_float64(x))
    compiled = torch.compile(causal, backend="inductor" if device == "cuda" else "aot_eager", fullgraph=True)
    step(compiled, x)
    with install():
        for _ in range(2):
            assert_accurate(step(compiled, x), unfused, exact)
        assert "clearhead" in torch.compiler.config.cache_key_tag
    with profiled_passes() as ran:
        step(compiled, x)
    assert (served(), ran.forwards) == (2, 0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recompute_after_the_removal_has_the_same_dropout(device, reentrant):
    def uniform(v):
        return imported_early(torch.zeros_like(v), torch.zeros_like(v), v, dropout_p=0.3)

    with install():
        v = mask_probe(device)
        out = checkpoint(uniform, v, use_reentrant=reentrant)
        other_step = masks_of_step(uniform, v)
    out.backward(v.detach())
    assert_fresh_and_consistent([(out != 0, v.grad.mT != 0), other_step])
    with profiled_passes() as ran:
        uniform(v)
    assert (served(), ran.forwards) == (2, 0)


class Tagged(torch.Tensor):
    pass


def second_derivative(x):
    with sdpa_kernel(SDPBackend.MATH):
        (gradient,) = torch.autograd.grad(causal(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), x)


@pytest.mark.parametrize("name", ["jvp", "penalty", "vmap", "vmap-grad", "grad-vmap", "hessian"])
def test_every_derivative_is_served(device, name):
    x, derivative = point(device), COMPOSITIONS[name](functools.partial(imported_early, is_causal=True))
    with sdpa_kernel(SDPBackend.MATH):
        expected = derivative(x)
    with install():
        torch.testing.assert_close(derivative(x), expected, **CLOSE)
    assert served() > 0


def exported(x):
    module = type("Model", (torch.nn.Module,), {"forward": lambda _, x: causal(x)})()
    return "clearhead" in str(torch.export.export(module, (x,)).run_decompositions().graph)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (second_derivative, "the program asks for the math backend"),
        (lambda x: causal(x.double()), "no fast kernel takes torch.float64"),
        (lambda x: causal(x.as_subclass(Tagged)), "an argument is a Tagged"),
        (lambda x: causal(x[:, :, :0]), "an argument is empty"),
        (exported, "an exported program"),
    ],
)
def test_what_is_left_to_pytorch_is_counted(device, call, reason):
    x = randn(1, 2, 6, 16, device=device, dtype=torch.float32)
    expected = call(x)
    with install():
        torch.testing.assert_close(call(x), expected)
    assert served() == 0
    assert f"scaled_dot_product_attention  {reason}" in summary.report()


def test_an_invalid_call_gets_pytorchs_error():
    x = torch.ones(1, 2, 5, 8)
    with install(), pytest.raises(RuntimeError, match="must match"):
        imported_early(x, x, x, torch.ones(3, 3))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("options", [{}, {"dropout_p": 0.1}, {"attn_mask": torch.ones(8, 8, dtype=torch.bool)}])
def test_the_output_has_pytorchs_strides(device, transposed, options):
    x = randn(2, 8, 8, 16, device=device).transpose(1, 1 + transposed)
    options = {name: value.to(device) if name == "attn_mask" else value for name, value in options.items()}
    expected = imported_early(x, x, x, **options).stride()
    with install():
        assert imported_early(x, x, x, **options).stride() == expected
    assert served() == 1


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("masks", [(), ("src_mask",), ("src_key_padding_mask",), ("src_mask", "src_key_padding_mask")])
def test_transformer_layers(device, training, masks):
    layer = torch.nn.TransformerEncoderLayer(32, 2, 32, dropout=0, batch_first=True).to(device).train(training)
    x, positions = torch.randn(2, 7, 32, device=device), torch.arange(7, device=device)
    hidden = {"src_mask": positions > positions[:, None], "src_key_padding_mask": positions > positions[4:6, None]}
    hidden = {name: hidden[name] for name in masks}
    exact = copy.deepcopy(layer).double()(x.double(), **hidden)
    with install(), torch.set_grad_enabled(training):
        torch.testing.assert_close(layer(x, **hidden).double(), exact, atol=1e-4, rtol=0)
    assert served() + summary._counts.left.total() == 1
    assert served() == 1 or clearhead.explain(*[x[None]] * 3, layout="bhsd").backend == "reference"


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_multi_head_attention_with_weights_scripted_compiled_and_routed():
    module, x = torch.nn.MultiheadAttention(32, 2), torch.randn(7, 2, 32)
    expected = module(x, x, x)
    with install():
        assert_same(module(x, x, x), expected)
        assert "1  nn.MultiheadAttention  need_weights=True" in summary.report()
        compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
        torch.testing.assert_close(compiled(x, x, x), expected)
        functions = [compiled, sdpa.route()(module.forward)]
        functions += [torch.jit.script(module)] if hasattr(torch.jit, "script") else []
        for function in functions:
            torch.testing.assert_close(function(x, x, x, need_weights=False)[0], expected[0])
    assert served() == len(functions)


def test_varlen_under_its_early_name(device):
    x, starts = randn(12, 2, 16, device=device), torch.tensor([0, 5, 12], dtype=torch.int32, device=device)

    def attend(x):
        return varlen_attn(x, x, x, starts, starts, 7, 7, window_size=(-1, 0))

    def one_by_one(x):
        return torch.cat([causal(part.transpose(0, 1)).transpose(0, 1) for part in x.split([5, 7])])

    code, unfused, exact = varlen_attn.__code__, step(one_by_one, x), step(one_by_one, in_float64(x))
    with contextlib.suppress(NotImplementedError, RuntimeError):  # PyTorch's own may not run here
        torch.compile(attend, backend="eager")(x)  # so that the compiler has seen it
    with install():
        for function in (attend, torch.compile(attend, backend="aot_eager", fullgraph=True)):
            assert_accurate(step(function, x), unfused, exact)
    assert (served(), varlen_attn.__code__) == (2, code)


def test_pytorchs_registry(device):
    x = randn(1, 2, 6, 16, device=device)
    assert "clearhead" in attention.list_flash_attention_impls()
    with profiled_passes() as ran:
        attention.activate_flash_attention_impl("clearhead")
        try:
            causal(x)
        finally:
            attention.restore_flash_attention_impl()
        causal(x)
    assert ran.forwards == 1


def training_step(device):
    torch.manual_seed(0)
    random.seed(0)
    q, k, bias = (randn(*shape, device=device) for shape in ((2, 4, 30, 16), (2, 2, 40, 16), (30, 40)))

    def attend(q, k, bias):
        return functional.scaled_dot_product_attention(q, k, k, bias, dropout_p=0.2, enable_gqa=True)

    with torch.autocast(device, torch.bfloat16), clearhead.Policy(shared_dropout_mask=True):
        results = step(lambda *x: checkpoint(attend, *x, use_reentrant=False), q, k, bias)
    return [results[0], torch.rand(3, device=device), random.random()], results[1:]


def test_a_check_disturbs_nothing(device):
    with install():
        exact, gradients = training_step(device)
    with install(check=True):
        checked = training_step(device)
        with torch.inference_mode():
            causal(torch.randn(1, 1, 1500, 16, device=device, dtype=torch.float16))  # too large for one piece
    assert_same(checked[0], exact)
    torch.testing.assert_close(
        checked[1], gradients, **({"atol": 0, "rtol": 0} if device == "cpu" else {"atol": 0.05, "rtol": 0.02})
    )
    assert summary._counts.checked == {"right": 4}


def test_a_check_allows_for_one_sum_of_keys_and_values(device):
    """Gathering kernels give k both gradients, and v none."""
    q, kv = (torch.randn(1, 40, h, 512, device=device, dtype=torch.bfloat16, requires_grad=True) for h in (8, 1))
    mask = clearhead.Mask.from_indices(torch.randint(40, (1, 1, 40, 8), device=device))
    with install(check=True):
        clearhead.attention(q, kv, kv, layout="bshd", mask=mask).backward(torch.randn_like(q))
    assert summary._counts.checked == {"right": 2}


@pytest.mark.parametrize(("operator", "name"), [(table.FORWARD, "out"), (table.BACKWARD, "dq")])
def test_a_check_finds_a_wrong_kernel(capsys, operator, name):
    def wrong(original, *values):
        first, *others = original(*values)
        return (first * 1.01, *others)

    with in_front_of(operator.overload, "CPU", wrong), install(check=True):
        step(causal, randn(1, 2, 20, 16, device="cpu", dtype=torch.float32))
    assert f"{name}: error" in capsys.readouterr().err
    assert "WRONG" in summary.report()


def test_many_shapes_give_a_short_summary():
    with install():
        for length in range(1, 31):
            causal(torch.ones(1, 1, length, 8))
    assert summary.report().splitlines()[9:] == ["       22  cpu  other shapes"]


def check_context_parallel(masking):
    summary._forget()
    with install(check=True):
        sharing.check_the_function(None, masking, True, wrap=lambda _: sharing.patched)
    assert served() > 0
    assert "right" in summary._counts.checked
    assert "WRONG" not in summary._counts.checked


def test_pytorchs_context_parallel():
    with Ranks(2) as ranks:
        for masking in ("causal", "mask"):
            ranks.run(check_context_parallel, masking)
