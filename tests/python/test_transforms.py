"""torch.func, torch.autograd.functional and their compositions, against the same transform of unfused attention."""

import functools
import operator
import re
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

    def __torch_dispatch__(self, called, types, args=(), kwargs=None):
        if called.namespace == "clearhead" and not called.name().startswith("clearhead::_"):
            self.names.append(called.name().removeprefix("clearhead::"))
        return called(*args, **kwargs or {})


SMALL = Case(queries=5, keys=7, batch=2, heads=4, kv_heads=2, dim=8, dtype=torch.float32, grad_lse=True)
PACKED = SMALL.but(pack=(3, 0, 4), pack_kv=(2, 3, 5), tail=1, alibi="h")
TILED = SMALL.but(queries=150, keys=200, dim=64, dtype=torch.bfloat16, causal=True)
SINKS = {"sinks": torch.float32, "max_logit": True}
DROPOUT = {"dropout": 0.3, "head_offset": 3, "sequence_offset": 5}
# Each with the arguments that differ among instances.
MAPPED = {
    "inputs": (SMALL.but(causal=True, alibi="bh", bias="b1qk", mask="1hqk"), "q k v"),
    "queries-alone": (SMALL.but(layout="sbhd", bias="k", alibi="h"), "q"),
    "half": (SMALL.but(dtype=torch.bfloat16, layout="bhsd"), "k v"),
    "bias": (SMALL.but(bias="hqk"), "bias"),
    "padding": (SMALL.but(mask="b11k", lengths_q=(5, 2), lengths_kv=(4, 7)), "q mask lengths_q lengths_kv"),
    "slopes": (SMALL.but(alibi="h"), "alibi_slopes"),
    "sinks": (SMALL.but(**SINKS, bias="1hqk", mask="qk"), "sinks mask"),
    "shared-sinks": (SMALL.but(sinks=torch.float32, dtype=torch.float16, alibi="h"), "v"),
    "largest-logit": (SMALL.but(max_logit=True, dtype=torch.float64, lengths_kv=(0, 7)), "q lengths_kv"),
    "packed": (PACKED, "q k v"),
    "packed-sinks": (PACKED.but(**SINKS, mask=Pattern("ranges", "scattered", "1g")), "q sinks"),
    "packed-offsets": (PACKED.but(causal=True, max_logit=True), "q cu_seqlens_q cu_seqlens_kv"),
    "packed-self": (PACKED.but(pack_kv=None, alibi="bh", index_dtype=torch.int64), "cu_seqlens_q"),
    "packed-lengths": (PACKED.but(pack=(3, 2, 4), pack_kv=None, lengths_q=(2, 0, 1)), "lengths_q"),
    "packed-key-lengths": (PACKED.but(pack=(3, 2, 4), pack_kv=None, lengths_kv=(2, 0, 1)), "lengths_kv"),
    "ranges": (SMALL.but(mask=Pattern("ranges", "scattered", "bg")), "q"),
    "packed-ranges": (PACKED.but(mask=Pattern("ranges", "scattered", entries=2)), "q cu_seqlens_q"),
    "packed-indices": (PACKED.but(mask=Pattern("indices", "scattered", "1h", entries=2)), "k"),
    "sinks-and-lengths": (SMALL.but(**SINKS, lengths_kv=(4, 7), bias="bhq1"), "sinks lengths_kv"),
    "sinks-and-offsets": (PACKED.but(sinks=torch.bfloat16, dtype=torch.bfloat16), "v cu_seqlens_kv"),
    "dropout": (SMALL.but(**DROPOUT), "q"),
    "seeds": (SMALL.but(**DROPOUT, dtype=torch.bfloat16, bias="hqk"), "seed"),
    "unused-seeds": (SMALL, "seed"),
    "everything": (PACKED.but(**DROPOUT, **SINKS), "q sinks seed cu_seqlens_q cu_seqlens_kv"),
    "short": (SMALL.but(**DROPOUT, **SINKS, keys=5, dim=64, dtype=torch.bfloat16), "sinks seed"),
}
# For the kernels' tiles and families.
MAPPED_IN_TILES = {
    "shared-sinks": (TILED.but(**DROPOUT, **SINKS, lengths_kv=(200, 77)), "q lengths_kv"),
    "few-queries": (TILED.but(**SINKS, queries=2, keys=700, lengths_kv=(700, 333)), "sinks lengths_kv"),
    "tiled": (TILED.but(**DROPOUT, **SINKS), "q sinks seed"),
    "tiled-packed": (TILED.but(**DROPOUT, pack=(140, 0, 30), tail=9, dim=128), "k seed cu_seqlens_q"),
    "tiled-256": (TILED.but(**DROPOUT, queries=70, keys=90, dim=256, deterministic=True), "v"),
    "wide": (TILED.but(**DROPOUT, queries=70, keys=90, dim=320, kv_heads=1), "seed"),
    "wide-sinks": (TILED.but(**DROPOUT, **SINKS, queries=20, keys=30, dim=320), "sinks"),
}


def instances_of(name, x):
    if x.is_floating_point():
        return torch.stack([x, x.flip(-1), x * 0.5])
    if name == "seed":
        return torch.stack([x, -x, x])
    if name.startswith("cu_seqlens"):
        return torch.stack([x, x // 2, x.clamp(max=4)])
    return torch.stack([x, x.flip(0), x.flip(-1)])


def with_instances(case, varying, device, **options):
    """A function of the arguments that vary, with its results and their first and second derivatives; and those."""
    call = case.build(device)
    given = call.keywords | {"q": call.q, "k": call.k, "v": call.v} | options
    given |= {key: x.detach().nan_to_num() for key, x in given.items() if torch.is_tensor(x) and x.is_floating_point()}
    given["seed"] = torch.tensor(given.get("seed", 0), device=device)
    real = torch.promote_types(case.dtype, torch.float32)
    cotangents = call.grad_out.nan_to_num(), call.grad_lse.nan_to_num().to(real)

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

    return everything, {key: instances_of(key, given[key]) for key in varying.split()}


def looped(function):
    def stacked(instances):
        results = [function(tree_map(operator.itemgetter(at), instances)) for at in range(3)]
        return tree_map(lambda *parts: torch.stack(parts), *results)

    return stacked


def assert_one_call_equals(transformed, loop, instances, dtype):
    with Calls() as calls:
        results = transformed(instances)
    slack = 4 * torch.finfo(dtype).eps if dtype.itemsize == 2 else 2e-5
    for got, expected in zip(*map(tree_leaves, (results, loop(instances))), strict=True):
        assert_close(got, expected, rtol=0, atol=slack * (1 + got.nan_to_num(0, 0, 0).abs().max().item()))
    assert sorted(calls.names) == ["backward", "backward_tangent", "forward_tangent"]


@pytest.mark.filterwarnings("ignore:clearhead.*are padding")
@pytest.mark.backends("hopper", "ampere", "cpu", "reference")
@pytest.mark.parametrize(("case", "varying"), MAPPED.values(), ids=MAPPED)
def test_vmap_equals_a_loop_and_makes_one_call(case, varying, target):
    function, instances = with_instances(case, varying, target.device, backend=target.backend)
    assert_one_call_equals(func.vmap(function), looped(function), instances, case.dtype)


@pytest.mark.filterwarnings("ignore:clearhead.*are padding")
@pytest.mark.backends("hopper", "ampere", "cpu")
@pytest.mark.parametrize(("case", "varying"), MAPPED_IN_TILES.values(), ids=MAPPED_IN_TILES)
def test_vmap_over_several_tiles(case, varying, target):
    test_vmap_equals_a_loop_and_makes_one_call(case, varying, target)


@pytest.mark.filterwarnings("ignore:clearhead.*are padding")
@pytest.mark.parametrize(
    ("name", "inner", "outer"),
    [
        ("everything", "seed cu_seqlens_q", "q sinks cu_seqlens_kv"),
        ("everything", "sinks", "seed"),
        ("sinks-and-lengths", "lengths_kv", "sinks"),
        ("sinks-and-lengths", "sinks", "lengths_kv"),
        ("packed-ranges", "cu_seqlens_q", "k"),
    ],
)
def test_a_vmap_inside_another_makes_one_call(name, inner, outer, device):
    case = MAPPED[name][0]
    function, instances = with_instances(case, f"{inner} {outer}", device)
    inside = {key: instances.pop(key) for key in inner.split()}

    def twice(over):
        return over(lambda outside: over(lambda own: function(outside | own))(inside))

    assert_one_call_equals(twice(func.vmap), twice(looped), instances, case.dtype)


@pytest.mark.parametrize("name", ["everything", "sinks-and-lengths"])
def test_autograd_around_a_joined_call(name, device):
    call, varying = MAPPED[name][0].build(device), MAPPED[name][1].split()
    given = call.keywords | {"q": call.q, "k": call.k, "v": call.v, "seed": torch.tensor(3), "bias": None}
    given |= {key: x.detach().nan_to_num() for key, x in given.items() if torch.is_tensor(x) and x.is_floating_point()}
    instances = {key: instances_of(key, given[key]) for key in varying}

    def total(over):
        attend = over(lambda own: clearhead.attention(**given | own)[0])
        return lambda sinks: attend(instances | {"sinks": sinks}).square().sum()

    for derivative in (then_backward, penalty):
        assert_close(*(derivative(total(over))(instances["sinks"]) for over in (func.vmap, looped)), **CLOSE)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_joined_call_compiles(backend):
    call, varying = MAPPED["everything"][0].build("cpu"), MAPPED["everything"][1].split()
    given = call.keywords | {key: getattr(call, key).nan_to_num() for key in "qkv"} | {"seed": torch.tensor(3)}
    instances = {key: instances_of(key, given[key].detach()) for key in varying}

    def gradient(own):
        def of_keys(k):
            out, _, largest = clearhead.attention(**{**given, **own, "k": k})
            return out.square().sum(), largest

        return func.grad(of_keys, has_aux=True)(given["k"])

    torch.compiler.reset()
    compiled = torch.compile(func.vmap(gradient), backend=backend, fullgraph=True)
    assert_close(compiled(instances), looped(gradient)(instances), **CLOSE)


STARTS = torch.tensor([0, 2, 5])
# An instance's fault, which joining could hide, and a sound value for the other instance.
FAULTS = {
    "late-start": ("cu_seqlens_q", [1, 2, 5], STARTS),
    "past-the-end": ("cu_seqlens_q", [0, 2, 7], STARTS),
    "decreasing": ("cu_seqlens_kv", [0, 4, 3], STARTS),
    "into-the-gap": ("lengths_q", [2, 4], [2, 3]),
    "one-length": ("lengths_kv", [1], [1]),
    "booleans": ("lengths_kv", [True, True], [True, True]),
    "sinks-by-sequence": ("sinks", [[0.0], [1.0]], [[0.0], [1.0]]),
    "two-seeds": ("seed", [1, 2], [1, 2]),
    "float-seed": ("seed", 1.0, 1.0),
}


@pytest.mark.parametrize(("name", "bad", "other"), FAULTS.values(), ids=FAULTS)
@pytest.mark.parametrize("first", [True, False])
def test_vmap_refuses_an_instance_in_its_own_words(name, bad, other, first):
    q, pair = randn(6, 1, 4), [torch.as_tensor(x) for x in ((bad, other) if first else (other, bad))]

    def attend(x):
        return clearhead.attention(q, q, q, **{"layout": "thd", "cu_seqlens_q": STARTS, "dropout": 0.1, name: x})

    with pytest.raises(ValueError, match=name) as alone:
        attend(torch.as_tensor(bad))
    with pytest.raises(ValueError, match=re.escape(str(alone.value))):
        func.vmap(attend, randomness="same")(torch.stack(pair))


@pytest.mark.gpu
@pytest.mark.parametrize("fault", ["late-start", "past-the-end", "into-the-gap"])
def test_an_instances_bad_lengths_on_the_gpu_give_nan(fault):
    (name, bad, other), q = FAULTS[fault], randn(6, 1, 8, device="cuda")
    options = {"layout": "thd", "cu_seqlens_q": STARTS.cuda(), "return_max_logit": True}
    instances = torch.stack([torch.as_tensor(x) for x in (other, bad)]).cuda()
    results = func.vmap(lambda x: clearhead.attention(q, q, q, **options | {name: x}))(instances)
    assert all(x[1].isnan().all() for x in results)


def test_vmap_takes_masks_with_patterns_of_their_own():
    q = randn(3, 1, 1, 140, 4)
    rules = [lambda b, h, i, j, step=step: (i + j + 1) % step != 0 for step in (2, 3, 4)]
    masks = [clearhead.Mask.from_function(rule, 1, 1, 140, 140, device="cpu") for rule in rules]

    def attend(x, mask):
        return clearhead.attention(x, x, x, layout="bhsd", mask=mask)

    with Calls() as calls:
        results = func.vmap(attend)(q, tree_map(lambda *parts: torch.stack(parts), *masks))
    assert_close(results, torch.stack([*map(attend, q, masks)]))
    assert calls.names == ["forward"]


@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize(
    ("build", "entry"), [(clearhead.Mask.from_indices, (2,)), (clearhead.Mask.from_ranges, (2, 2))]
)
def test_vmap_builds_a_mask_for_each_instance(build, entry):
    q = randn(3, 1, 2, 6, 4)
    indices = torch.randint(6, (3, 1, 2, 6, *entry), generator=torch.Generator().manual_seed(0))

    def attend(x, listed):
        return clearhead.attention(x, x, x, layout="bhsd", mask=build(listed))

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


@pytest.mark.parametrize("randomness", ["different", "same"])
def test_dropout_follows_the_randomness_of_vmap(randomness, device):
    torch.manual_seed(0)
    with Calls() as calls:
        kept = func.vmap(kept_by_dropout, randomness=randomness)(torch.zeros(3, 2, 2, 16, 16, device=device))
    assert (kept == kept[:, :1]).all()
    assert len(kept[:, 0].flatten(0, 2).unique(dim=0)) == (12 if randomness == "different" else 4)
    assert 0.4 < kept.float().mean() < 0.6
    assert len(calls.names) == 2


@pytest.mark.gpu
@pytest.mark.parametrize(("randomness", "count"), [("different", 1), ("same", 3)])
def test_vmap_does_not_join_calls_whose_mask_may_be_cudnns(randomness, count):
    def attend(q):
        return clearhead.attention(q, q, q, layout="bshd", dropout=0.5)

    q = randn(1, 128, 2, 64, device="cuda").bfloat16().expand(3, -1, -1, -1, -1)
    with clearhead.Policy(shared_dropout_mask=False), Calls() as calls:
        outs = func.vmap(attend, randomness=randomness)(q)
    assert torch.equal(outs[0], outs[2]) == (randomness == "same")
    assert calls.names == ["forward"] * count


def test_vmap_gives_each_instance_the_mask_of_its_own_seed():
    q, seeds = torch.zeros(3, 2, 2, 16, 16), torch.tensor([[5], [6], [5]])
    assert torch.equal(func.vmap(kept_by_dropout)(q, seeds), torch.stack([*map(kept_by_dropout, q, seeds)]))
    with pytest.raises(RuntimeError, match="randomness"):
        func.vmap(kept_by_dropout)(q)


@pytest.mark.parametrize("jacobian", [func.jacrev, functools.partial(func.jacfwd, randomness="same")])
def test_a_jacobian_under_vmap_keeps_each_instances_dropout_mask(jacobian):
    def attend(v):
        out = clearhead.attention(torch.zeros(1, 1, 4, 2), torch.zeros(1, 1, 4, 2), v, layout="bhsd", dropout=0.5)
        return out, out

    v = randn(3, 1, 1, 4, 2)
    with Calls() as calls:
        jacobians, outs = func.vmap(jacobian(attend, has_aux=True), randomness="different")(v)
    assert len(calls.names) == len(set(calls.names))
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


@pytest.mark.parametrize("layout", ["bshd", "thd"])
@pytest.mark.parametrize("varying", ["page_table lengths_kv sinks", "k page_table", "q v"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_mapped_paged_call_is_one_call(dtype, varying, layout, device):
    given = {"q": randn(2, 1, 2, 8), "k": randn(4, 2, 2, 8, seed=1), "v": randn(4, 2, 2, 8, seed=2), "sinks": randn(2)}
    given |= {"page_table": torch.tensor([[3, 0], [1, 2]]), "lengths_kv": torch.tensor([3, 4])}
    if layout == "thd":
        given |= {"q": randn(4, 2, 8), "cu_seqlens_q": torch.tensor([0, 1, 3])}
    given = {key: x.to(device, dtype if x.is_floating_point() else x.dtype) for key, x in given.items()}
    instances = {key: instances_of(key, given[key]) for key in varying.split()}

    def attend(own):
        return clearhead.attention(**given | own, layout=layout, causal=True)

    with Calls() as calls:
        results = func.vmap(attend)(instances)
    assert_close(results, looped(attend)(instances))
    assert calls.names == ["forward"]


def test_an_instance_cannot_read_anothers_pages():
    q, paging = randn(1, 1, 1, 4), {"layout": "bshd", "lengths_kv": torch.tensor([1])}
    attend = func.vmap(lambda cache, table: clearhead.attention(q, cache, cache, page_table=table, **paging))
    with pytest.raises(ValueError, match=r"page_table\[0, 0\] is 4, but k has 4 pages"):
        attend(randn(2, 4, 2, 1, 4), torch.tensor([4, 0]).view(2, 1, 1))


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
