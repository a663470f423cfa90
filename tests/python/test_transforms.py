"""torch.func, torch.autograd.functional and their compositions, against the same transform of unfused attention."""

import functools
import runpy
from pathlib import Path

import pytest
import torch
from cases import Case
from drawn_masks import Pattern
from torch import func
from torch.autograd import forward_ad, functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import clearhead
from clearhead._verify import oracle
from clearhead.compat import flash_attn, sdpa

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # of PyTorch's own rules for forward mode
CLOSE = {"rtol": 2e-4, "atol": 2e-4}


def randn(*shape, device="cpu", seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device)


def unfused(q, k, v, bias=None):
    """In bhsd. Unlike PyTorch's softmax, it has the gradient of a tangent in every mode."""
    scores = q @ k.mT * q.shape[-1] ** -0.5 + (0 if bias is None else bias)
    weights = scores.exp() * torch.ones(scores.shape[-2:], device=q.device).tril()
    return weights / weights.sum(-1, keepdim=True) @ v


def fused(q, k, v, bias=None):
    return clearhead.attention(q, k, v, layout="bhsd", causal=True, bias=bias)


def layer(attend):
    return lambda x: attend(x.sin(), x * 0.5, x.cos()).tanh()


def loss(attend):
    return lambda x: layer(attend)(x).square().sum()


def tangent(function):
    return lambda x: func.jvp(function, (x,), (x.flip(-1),))[1]  # a direction that moves with the point


def penalty(function):
    def penalised(x):
        x = x.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(function(x), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x)

    return penalised


def dual_gradient(function):
    def differentiated(x):
        with forward_ad.dual_level():
            x = forward_ad.make_dual(x.detach().requires_grad_(), x.flip(-1))
            return forward_ad.unpack_dual(torch.autograd.grad(function(x), x)[0]).tangent

    return differentiated


def dual_cotangent(function):
    """The forward is a plain one, and only the backward meets a tangent."""

    def differentiated(x):
        out = function(x := x.detach().requires_grad_())
        with forward_ad.dual_level():
            cotangent = forward_ad.make_dual(x.detach(), x.detach().flip(-1))
            return forward_ad.unpack_dual(torch.autograd.grad(out, x, cotangent)[0]).tangent

    return differentiated


def then_backward(function):
    """Plain autograd around a transform, as when a model's parameters are trained through one."""

    def differentiated(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(function(x).square().sum(), x)

    return differentiated


def of_several(function, times=2):
    return lambda x: function(torch.stack([x * (1 + number / 4) for number in range(times)]))


COMPOSITIONS = {
    "grad": lambda f: func.grad(loss(f)),
    "vjp": lambda f: lambda x: func.vjp(layer(f), x)[1](x),
    "jvp": lambda f: lambda x: func.jvp(layer(f), (x,), (x.flip(-1),)),
    "vmap": lambda f: of_several(func.vmap(layer(f))),
    "vmap-vmap": lambda f: of_several(of_several(func.vmap(func.vmap(layer(f))), 3)),
    "jacrev": lambda f: func.jacrev(layer(f)),
    "jacfwd": lambda f: func.jacfwd(layer(f)),
    "hessian": lambda f: func.hessian(loss(f)),
    "jacrev-jacrev": lambda f: func.jacrev(func.jacrev(loss(f))),
    "jacrev-jacfwd": lambda f: func.jacrev(func.jacfwd(loss(f))),
    "jacfwd-jacfwd": lambda f: func.jacfwd(func.jacfwd(loss(f))),
    "jvp-jvp": lambda f: tangent(tangent(layer(f))),
    "jvp-grad": lambda f: tangent(func.grad(loss(f))),
    "grad-jvp": lambda f: func.grad(lambda x: tangent(layer(f))(x).square().sum()),
    "grad-grad": lambda f: func.grad(lambda x: func.grad(loss(f))(x).square().sum()),
    "vmap-grad": lambda f: of_several(func.vmap(func.grad(loss(f)))),
    "grad-vmap": lambda f: func.grad(lambda x: of_several(func.vmap(loss(f)))(x).sum()),
    "jvp-vmap": lambda f: tangent(of_several(func.vmap(layer(f)))),
    "vmap-hessian": lambda f: of_several(func.vmap(func.hessian(loss(f)))),
    "linearize": lambda f: lambda x: func.linearize(layer(f), x)[1](x.flip(-1)),
    "backward-jvp": lambda f: then_backward(tangent(layer(f))),
    "backward-vmap": lambda f: then_backward(of_several(func.vmap(layer(f)))),
    "backward-jacfwd": lambda f: then_backward(func.jacfwd(loss(f))),
    "backward-vmap-grad": lambda f: then_backward(of_several(func.vmap(func.grad(loss(f))))),
    "penalty": lambda f: penalty(loss(f)),
    "checkpointed-penalty": lambda f: penalty(functools.partial(checkpoint, loss(f), use_reentrant=False)),
    "dual-gradient": lambda f: dual_gradient(loss(f)),
    "dual-cotangent": lambda f: dual_cotangent(layer(f)),
    "functional-jvp": lambda f: lambda x: functional.jvp(layer(f), x, x.flip(-1)),
    "functional-hvp": lambda f: lambda x: functional.hvp(loss(f), x, x.flip(-1)),
    "functional-vhp": lambda f: lambda x: functional.vhp(loss(f), x, x.flip(-1)),
    "functional-hessian": lambda f: lambda x: functional.hessian(loss(f), x, vectorize=True),
    "functional-forward-hessian": lambda f: (
        lambda x: functional.hessian(loss(f), x, vectorize=True, outer_jacobian_strategy="forward-mode")
    ),
}


def point(device="cpu"):
    return randn(2, 2, 3, 4, device=device)


@pytest.mark.parametrize("name", COMPOSITIONS)
def test_compositions(name, device):
    assert_close(COMPOSITIONS[name](fused)(point(device)), COMPOSITIONS[name](unfused)(point(device)), **CLOSE)


@pytest.mark.parametrize("name", ["jvp", "vmap-grad", "hessian", "grad-jvp"])
def test_compiled_compositions(name, device):
    torch.compiler.reset()
    compiled = torch.compile(COMPOSITIONS[name](fused), backend="aot_eager", fullgraph=True)
    assert_close(compiled(point(device)), COMPOSITIONS[name](unfused)(point(device)), **CLOSE)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_dual_level(backend):
    def dual_tangent(attend, x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(layer(attend)(forward_ad.make_dual(x, x.flip(-1)))).tangent

    torch.compiler.reset()
    compiled = torch.compile(dual_tangent, backend=backend, fullgraph=True)
    assert_close(compiled(fused, point()), dual_tangent(unfused, point()), **CLOSE)


@pytest.mark.parametrize("detached", [True, False])
def test_a_compiled_step_trains_through_a_tangent(detached, device):
    def step(attend, x):
        out, change = func.jvp(layer(attend), (x,), (torch.ones_like(x),))
        return (out - (change.detach() if detached else change)).square().sum()

    torch.compiler.reset()
    compiled = torch.compile(functools.partial(step, fused), backend="aot_eager", fullgraph=True)
    expected = then_backward(functools.partial(step, unfused))(point(device))
    assert_close(then_backward(compiled)(point(device)), expected, **CLOSE)


def test_an_exported_program_has_every_derivative():
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return fused(q, k, v)

    program = torch.export.export(Layer(), (point(), point(), point())).module()
    for name in ("jvp", "penalty", "vmap-grad"):
        assert_close(COMPOSITIONS[name](program)(point()), COMPOSITIONS[name](unfused)(point()), **CLOSE)


def routed(q, k, v):
    with sdpa.route():
        return scaled_dot_product_attention(q, k, v, is_causal=True)


def as_flash(q, k, v):
    return flash_attn.flash_attn_func(*(x.transpose(1, 2) for x in (q, k, v)), causal=True).transpose(1, 2)


@pytest.mark.parametrize("name", ["jvp", "vmap-grad", "penalty", "hessian"])
@pytest.mark.parametrize(
    "attend", [functools.partial(sdpa.scaled_dot_product_attention, is_causal=True), routed, as_flash]
)
def test_the_ways_in(attend, name):
    with Calls() as calls:
        results = COMPOSITIONS[name](attend)(point())
    assert_close(results, COMPOSITIONS[name](unfused)(point()), **CLOSE)
    assert calls.names


def test_per_sample_gradients_of_a_routed_transformer_layer():
    torch.manual_seed(0)
    model = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    samples, padding = randn(3, 1, 5, 16), torch.arange(5) >= torch.tensor([5, 2, 4]).view(3, 1, 1)

    def of_sample(parameters, x, hidden):
        return func.functional_call(model, parameters, x, {"src_key_padding_mask": hidden}).sin().sum()

    gradients = functools.partial(func.vmap(func.grad(of_sample), (None, 0, 0)), dict(model.named_parameters()))
    with sdpa_kernel(SDPBackend.MATH):
        expected = gradients(samples, padding)
    with sdpa.route(), Calls() as calls:
        assert_close(gradients(samples, padding), expected, **CLOSE)
    assert calls.names == ["forward", "backward"]


class Calls(TorchDispatchMode):
    """The passes that reach the kernels."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "clearhead" and not operator.name().startswith("clearhead::_"):
            self.names.append(operator.name().removeprefix("clearhead::"))
        return operator(*args, **kwargs or {})


SMALL = Case(queries=5, keys=7, batch=2, heads=4, kv_heads=2, dim=8, dtype=torch.float32, grad_lse=True)
PACKED = SMALL.but(pack=(3, 0, 4), pack_kv=(2, 3, 5), tail=1, alibi="h")
# Each with the arguments that differ among instances, and the number of calls for each pass.
MAPPED = {
    "inputs": (SMALL.but(causal=True, alibi="bh", bias="b1qk", mask="1hqk"), "q k v", 1),
    "queries-alone": (SMALL.but(layout="sbhd", bias="k", alibi="h"), "q", 1),
    "half": (SMALL.but(dtype=torch.bfloat16, layout="bhsd"), "k v", 1),
    "bias": (SMALL.but(bias="hqk"), "bias", 1),
    "padding": (SMALL.but(mask="b11k", lengths_q=(5, 2), lengths_kv=(4, 7)), "q mask lengths_q lengths_kv", 1),
    "slopes": (SMALL.but(alibi="h"), "alibi_slopes", 1),
    "sinks": (SMALL.but(sinks=torch.float32, bias="1hqk", mask="qk", max_logit=True), "sinks mask", 1),
    "shared-sinks": (SMALL.but(sinks=torch.float32, dtype=torch.float16, alibi="h"), "v", 1),
    "packed": (PACKED, "q k v", 1),
    "packed-offsets": (PACKED.but(causal=True), "q cu_seqlens_q cu_seqlens_kv", 3),
    "ranges": (SMALL.but(mask=Pattern("ranges", "scattered", "bg")), "q", 1),
    "packed-indices": (PACKED.but(mask=Pattern("indices", "scattered", "1h", entries=2)), "k", 1),
    "sinks-and-lengths": (SMALL.but(sinks=torch.float32, lengths_kv=(4, 7)), "lengths_kv", 3),
    "dropout": (SMALL.but(dropout=0.3), "q", 3),
}


def instances_of(name, x):
    if x.is_floating_point():
        return torch.stack([x, x.flip(-1), x * 0.5])
    if name.startswith("cu_seqlens"):
        return torch.stack([x, x // 2, x.clamp(max=4)])
    return torch.stack([x, x.flip(0), x.flip(-1)])


@pytest.mark.parametrize("name", MAPPED)
def test_vmap_equals_a_loop_and_makes_one_call(name, device):
    case, varying, count = MAPPED[name]
    call = case.build(device)
    given = call.keywords | {"q": call.q, "k": call.k, "v": call.v}
    given |= {key: x.detach().nan_to_num() for key, x in given.items() if torch.is_tensor(x) and x.is_floating_point()}
    mapped = {key: instances_of(key, given[key]) for key in varying.split()}
    cotangents = call.grad_out.nan_to_num(), call.grad_lse.nan_to_num().float()

    def everything(own):
        keywords = given | own
        inputs = {key: keywords[key] for key in ("q", "k", "v", "bias", "sinks") if key in keywords}

        def first_order(at):
            results, pull_back, others = func.vjp(
                lambda x: split(clearhead.attention(**keywords | x)), at, has_aux=True
            )
            return results, pull_back(cotangents), others

        return func.jvp(first_order, (inputs,), (tree_map(torch.cos, inputs),))

    def split(results):
        return results[:2], results[2:]

    with Calls() as calls:
        results = func.vmap(everything)(mapped)
    looped = [everything({key: x[at] for key, x in mapped.items()}) for at in range(3)]
    for got, *parts in zip(*map(tree_leaves, (results, *looped)), strict=True):
        slack = 2e-5 if case.dtype == torch.float32 else 4 * torch.finfo(case.dtype).eps
        assert_close(got, torch.stack(parts), rtol=0, atol=slack * (1 + got.nan_to_num(0, 0, 0).abs().max().item()))
    assert sorted(calls.names) == sorted(["forward_tangent", "backward", "backward_tangent"] * count)


def test_vmap_builds_a_mask_for_each_instance():
    q, indices = randn(3, 1, 2, 6, 4), torch.randint(6, (3, 1, 1, 6, 2), generator=torch.Generator().manual_seed(0))

    def attend(x, listed):
        return clearhead.attention(x, x, x, layout="bhsd", mask=clearhead.Mask.from_indices(listed))

    with Calls() as calls:
        results = func.vmap(attend)(q, indices)
    assert_close(results, torch.stack([*map(attend, q, indices)]))
    assert calls.names == ["forward"]


def kept_by_dropout(q, seed=None):
    """The mask as the output shows it, as v's gradient does, and as the tangent along v does."""
    values = torch.eye(16, device=q.device).expand(2, 2, 16, 16)

    def attend(v):
        out, change = func.jvp(
            lambda x: clearhead.attention(q, q, x, layout="bhsd", dropout=0.5, seed=seed), (v,), (v,)
        )
        return out, change

    out, pull_back, change = func.vjp(attend, values, has_aux=True)
    return torch.stack([out, pull_back(values)[0].mT, change]) != 0


@pytest.mark.parametrize(("randomness", "count"), [("different", 1), ("same", 3)])
def test_dropout_follows_the_randomness_of_vmap(randomness, count, device):
    torch.manual_seed(0)
    with Calls() as calls:
        kept = func.vmap(kept_by_dropout, randomness=randomness)(torch.zeros(3, 2, 2, 16, 16, device=device))
    assert (kept == kept[:, :1]).all()
    assert len(kept[:, 0].flatten(0, 2).unique(dim=0)) == (12 if randomness == "different" else 4)
    assert 0.4 < kept.float().mean() < 0.6
    assert len(calls.names) == 2 * count


def test_vmap_gives_each_instance_the_mask_of_its_own_seed():
    q, seeds = torch.zeros(3, 2, 2, 16, 16), torch.tensor([[5], [6], [5]])
    assert torch.equal(func.vmap(kept_by_dropout)(q, seeds), torch.stack([*map(kept_by_dropout, q, seeds)]))
    with pytest.raises(RuntimeError, match="randomness"):
        func.vmap(kept_by_dropout)(q)


def test_a_jacobian_under_vmap_keeps_each_instances_dropout_mask():
    def attend(v):
        out = clearhead.attention(torch.zeros(1, 1, 4, 2), torch.zeros(1, 1, 4, 2), v, layout="bhsd", dropout=0.5)
        return out, out

    v = randn(3, 1, 1, 4, 2)
    jacobians, outs = func.vmap(func.jacrev(attend, has_aux=True), randomness="different")(v)
    assert_close(jacobians.reshape(3, 8, 8) @ v.view(3, 8, 1), outs.reshape(3, 8, 1))


@pytest.mark.parametrize(
    "third",
    [
        lambda f: func.jacrev(func.hessian(f)),
        lambda f: func.jacfwd(func.hessian(f)),
        lambda f: func.grad(lambda x: tangent(tangent(f))(x)),
        lambda f: tangent(tangent(tangent(f))),
        lambda f: then_backward(func.jacrev(func.jacrev(f))),
        lambda f: tangent(func.grad(lambda x: tangent(f)(x))),
    ],
)
def test_a_third_derivative_is_refused_by_name(third):
    with pytest.raises(ValueError, match="clearhead: attention has no third derivative"):
        third(loss(fused))(randn(1, 1, 2, 2))


def test_slopes_take_no_derivative():
    q, slopes = point(), torch.ones(2)

    def attend(alibi_slopes):
        return clearhead.attention(q, q, q, layout="bhsd", alibi_slopes=alibi_slopes).sum()

    with pytest.raises(ValueError, match="alibi_slopes has a tangent"):
        func.jvp(attend, (slopes,), (slopes,))
    with pytest.raises(ValueError, match="alibi_slopes requires a gradient"):
        func.grad(lambda x: func.vmap(attend)(x).sum())(slopes[None])


def test_a_paged_call_can_be_mapped_but_not_differentiated():
    cache, queries = randn(4, 2, 2, 4), randn(3, 2, 1, 2, 4, seed=1)
    paging = {"page_table": torch.tensor([[3, 0], [1, 2]]), "lengths_kv": torch.tensor([3, 4])}

    def attend(q):
        return clearhead.attention(q, cache, cache, layout="bshd", **paging).sum()

    assert_close(func.vmap(attend)(queries), torch.stack([*map(attend, queries)]))
    for derivative in (tangent, func.grad):
        with pytest.raises(ValueError, match="page_table"):
            derivative(attend)(queries[0])


def test_autocast_converts_tangents_too():
    with torch.autocast("cpu"):
        change = tangent(layer(fused))(point())
    assert change.dtype == torch.bfloat16
    assert_close(change.float(), tangent(layer(unfused))(point()), rtol=0, atol=0.03)


def test_a_merge_has_every_derivative():
    def in_parts(q, k, v):
        parts = [
            clearhead.attention(q, *halves, layout="bhsd", return_lse=True)
            for halves in zip(k.split(2, 2), v.split(2, 2), strict=True)
        ]
        return clearhead.merge(*zip(*parts, strict=True), layout="bhsd")

    whole = functools.partial(oracle.attention, layout="bhsd")
    for name in ("hessian", "penalty", "vmap-grad"):
        assert_close(COMPOSITIONS[name](in_parts)(point()), COMPOSITIONS[name](whole)(point()), **CLOSE)


def test_a_tangent_counts_three_times_the_forwards_operations():
    counts = []
    for function in (layer(fused), tangent(layer(fused))):
        with FlopCounterMode(display=False) as counter:
            function(point())
        counts.append(counter.get_total_flops())
    assert counts[1] == 3 * counts[0] > 0


def test_memory_grows_with_the_tokens(device):
    def largest_allocation(tokens):
        call = Case(queries=tokens, dim=16, heads=1, causal=True, window=(64, None)).build(device)
        attend = functools.partial(clearhead.attention, k=call.k, v=call.v, **call.keywords)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            for derivative in (penalty, tangent):
                derivative(lambda q: attend(q)[0].square().sum())(call.q)
        return max(event.nbytes() for event in profile.profiler.kineto_results.events() if event.name() == "[memory]")

    assert 0 < largest_allocation(8192) <= 2.2 * largest_allocation(4096)


def test_the_meanflow_example_follows_the_math_kernels_losses(device):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "meanflow.py"))
    ours, theirs = (example["train"](example[name], 20, device) for name in ("fused", "unfused"))
    assert_close(ours, theirs, rtol=1e-3 if device == "cpu" else 2e-2, atol=0)
    assert ours[-5:].mean() < 0.8 * ours[:2].mean()
