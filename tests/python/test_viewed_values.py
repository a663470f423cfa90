"""Values that are a view of the keys share the keys' sum exactly when nothing can read their own gradient."""

import pytest
import torch
from torch.autograd import grad
from torch.autograd.graph import get_gradient_edge, register_multi_grad_hook
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint
from witness import assert_accurate

import clearhead
from clearhead._call import direct_node, view_gradient
from clearhead._call.table import BACKWARD
from clearhead._run.kernels import in_front_of

COMPILED = direct_node.in_use.language == "C++"
TOKENS, HEADS, DIM, VALUE_DIM = 24, 64, 128, 64


class Layer:
    """Fresh leaves, and attention over chosen keys: ours, or else PyTorch's plain operators."""

    def __init__(self, device, dtype, ours):
        torch.manual_seed(0)
        q, k, self.weights = (torch.randn(1, h, TOKENS, DIM).bfloat16().to(device, dtype) for h in (HEADS, 1, HEADS))
        self.q, self.k = q.requires_grad_(), k.requires_grad_()
        chosen = torch.rand(1, 1, TOKENS, TOKENS).topk(5).indices.to(device)
        self.hidden = torch.ones(1, 1, TOKENS, TOKENS, dtype=torch.bool, device=device).scatter(-1, chosen, False)
        self.mask = clearhead.Mask.from_indices(chosen) if ours else None

    def attend(self, k, v):
        if self.mask is not None:
            return clearhead.attention(self.q, k, v, layout="bhsd", mask=self.mask)
        return (self.q @ k.mT * DIM**-0.5).masked_fill(self.hidden, -torch.inf).softmax(-1) @ v

    def loss(self, k, v):
        return (self.attend(k, v) * self.weights[..., : v.shape[-1]]).sum()


@pytest.fixture
def shared_sums():
    """Whether each backward was allowed one sum. On the CPU it then makes one, as the gathering kernels do."""
    allowed = []

    def backward(original, *values):
        dq, dk, dv, *others = original(*values)
        allowed.append(BACKWARD.by_name(values)["values_are_keys"])
        if allowed[-1] and not dk.is_cuda:
            dk, dv = dk.add_(pad(dv, (0, dk.shape[-1] - dv.shape[-1]))), torch.zeros_like(dv)
        return dq, dk, dv, *others

    with in_front_of(BACKWARD.overload, "CPU", backward), in_front_of(BACKWARD.overload, "CUDA", backward):
        yield allowed


@pytest.fixture
def check(device, shared_sums):
    def compare(program, *shares):
        """`program` takes a Layer and returns tensors. `shares` has an entry for each backward of attention."""
        kinds = (torch.bfloat16, True), (torch.bfloat16, False), (torch.float64, False)
        actual, unfused, exact = (program(Layer(device, *kind)) for kind in kinds)
        assert len(exact) > 0
        for tensors in zip(actual, unfused, exact, strict=True):
            assert_accurate(*([x] for x in tensors))
        assert shared_sums == [share and COMPILED for share in shares]

    return compare


def first_columns(k):
    return k[..., :VALUE_DIM]


VIEWS = {
    "slice": (first_columns, True),
    "every-index": (lambda k: k[:, :, 0:, 0:VALUE_DIM], True),
    "narrow": (lambda k: k.narrow(-1, 0, VALUE_DIM), True),
    "slice-of-a-slice": (lambda k: k[..., :100][..., :VALUE_DIM], True),
    "all-columns": (lambda k: k[...], True),
    "split": (lambda k: k.split([VALUE_DIM, DIM - VALUE_DIM], -1)[0], True),
    "chunk": (lambda k: k.chunk(2, -1)[0], True),
    "second-of-a-split": (lambda k: k.chunk(2, -1)[1], False),
    "last-columns": (lambda k: k[..., VALUE_DIM:], False),
    "every-other-column": (lambda k: k[..., ::2], False),
    "copy": (lambda k: first_columns(k).clone(), False),
    "detached": (lambda k: first_columns(k).detach(), False),
    "of-another-leaf": (lambda k: first_columns(k.detach().requires_grad_()), False),
}


@pytest.mark.parametrize("leaf", [True, False], ids=["leaf", "computed"])
@pytest.mark.parametrize(("view", "shares"), VIEWS.values(), ids=VIEWS)
def test_only_first_columns_share(check, view, shares, leaf):
    def program(x):
        k = x.k if leaf else x.k * 2
        x.loss(k, view(k)).backward()
        return x.q.grad, x.k.grad

    check(program, shares)


def test_keys_without_a_gradient_do_not_share(check):
    check(lambda x: grad(x.loss(x.k.detach(), first_columns(x.k)), x.k), False)


def tripled(seen, gradient):
    seen.append(gradient)
    return 3 * gradient


HOOKS = {
    "tensor": lambda v, seen: v.register_hook(lambda g: tripled(seen, g)),
    "before-the-node": lambda v, seen: v.grad_fn.register_prehook(lambda g: (tripled(seen, g[0]),)),
    "after-the-node": lambda v, seen: v.grad_fn.register_hook(lambda g, _: (tripled(seen, g[0]),)),
    "multi-grad": lambda v, seen: register_multi_grad_hook([v], seen.extend),
    "retain_grad": lambda v, _: v.retain_grad(),
}


@pytest.mark.parametrize("when", ["before-the-call", "after-the-call", "in-the-backward", "between-two-views"])
@pytest.mark.parametrize("hook", HOOKS.values(), ids=HOOKS)
def test_a_hook_gets_the_values_own_gradient(check, hook, when):
    def program(x):
        seen, between = [], x.k[..., :100]
        v = first_columns(between if when == "between-two-views" else x.k)
        hooked = between if when == "between-two-views" else v

        def register(*_):
            hook(hooked, seen)

        if when == "before-the-call":
            register()
        loss = x.loss(x.k, v)
        if when == "in-the-backward":
            loss.register_hook(register)
        elif when != "before-the-call":
            register()
        loss.backward()
        return x.k.grad, hooked.grad if hooked.retains_grad else seen[0]

    check(program, False)


def test_a_hook_on_the_keys_gets_the_whole_sum(check):
    def program(x):
        seen, k = [], x.k * 2
        k.register_hook(lambda g: tripled(seen, g))
        x.loss(k, first_columns(k)).backward()
        return x.k.grad, *seen

    check(program, True)


def test_a_hook_on_the_attention_gets_both_gradients(device, shared_sums):
    x = Layer(device, torch.bfloat16, True)
    out = x.attend(x.k, first_columns(x.k))
    out.grad_fn.register_hook(lambda *_: None)
    out.sum().backward()
    assert shared_sums == [False]


def test_a_node_that_is_called_by_hand_returns_both_gradients(device, shared_sums):
    x = Layer(device, torch.bfloat16, True)
    out = x.attend(x.k, first_columns(x.k))
    with torch.no_grad():
        out.grad_fn.apply(torch.ones_like(out), None, None, None)
    assert shared_sums == [False]


@pytest.mark.skipif(not COMPILED, reason="could not load the C++ autograd node")
def test_a_hook_that_comes_too_late_is_refused(device):
    x = Layer(device, torch.bfloat16, True)
    v = first_columns(x.k)
    x.q.register_hook(lambda _: v.retain_grad())
    with pytest.raises(ValueError, match=r"clearhead: v, a view of k, got a hook or retain_grad\(\) during"):
        x.loss(x.k, v).backward()


@pytest.mark.parametrize("way", ["grad", "edges", "backward"])
@pytest.mark.parametrize("names", ["k", "qk", "v", "kv", "qkv"])
def test_named_inputs(check, names, way):
    def program(x):
        tensors = {"q": x.q, "k": x.k, "v": first_columns(x.k)}
        loss, inputs = x.loss(x.k, tensors["v"]), [tensors[name] for name in names]
        if way != "backward":
            return grad(loss, inputs if way == "grad" else [*map(get_gradient_edge, inputs)])
        loss.backward(inputs=inputs)
        return [tensor.grad for tensor in inputs]

    check(program, "v" not in names)


def test_each_backward_of_a_kept_graph_decides_anew(check):
    def program(x):
        v = first_columns(x.k)
        loss = x.loss(x.k, v)
        return [grad(loss, wanted, retain_graph=True)[0] for wanted in (x.k, v, x.k)]

    check(program, True, False, True)


def test_the_values_may_have_other_uses(check):
    def program(x):
        v, rest = x.k.chunk(2, -1)
        return grad(v.square().sum() + x.loss(x.k, v) + x.loss(x.k, v) + (v * rest).sum(), x.k)

    check(program, True, True)


def test_a_view_from_before_a_write_does_not_share(check):
    def program(x):
        k = x.k.clone()
        v = first_columns(k)
        k *= 2
        return grad(x.loss(k, v), x.k)

    check(program, False)


def test_a_second_derivative(check):
    def program(x):
        (first,) = grad(x.loss(x.k, first_columns(x.k)), x.k, create_graph=True)
        return first, *grad(first.square().sum(), (x.q, x.k))

    check(program, False)


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints(check, reentrant, inside, hooked):
    def view(k):
        v = first_columns(k)
        if hooked and v.requires_grad:
            v.register_hook(lambda g: 3 * g)
        return v

    def program(x):
        function, inputs = (lambda k: x.loss(k, view(k)), [x.k]) if inside else (x.loss, [x.k, view(x.k)])
        checkpoint(function, *inputs, use_reentrant=reentrant).backward()
        return x.q.grad, x.k.grad

    check(program, not hooked and (inside or not reentrant))  # a reentrant one makes leaves of its inputs


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("view", ["inside", "hooked", "returned", "outside"])
def test_compiled_code(check, view, dynamic):
    def program(x):
        def function(k, v):
            v = first_columns(k) if v is None else v
            if view == "hooked":
                v.register_hook(lambda g: 3 * g)
            return x.loss(k, v), v if view == "returned" else k

        torch.compiler.reset()
        run = function if x.mask is None else torch.compile(function, backend="aot_eager", dynamic=dynamic)
        v = first_columns(x.k) if view == "outside" else None
        loss, returned = run(x.k, v)
        return grad(loss + returned.square().sum(), (x.k,) if v is None else (x.k, v))

    check(program, False)  # the compiler traces the backward with hooks of its own on every node


def test_compiled_autograd(check):
    def program(x):
        v = first_columns(x.k)
        loss = x.loss(x.k, v)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            return grad(loss, (x.k, v))

    check(program, False)


def test_without_the_compiled_node_there_are_two_sums(check, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "0.0")
    monkeypatch.setattr(view_gradient, "_claim", view_gradient._load())
    check(lambda x: grad(x.loss(x.k, first_columns(x.k)), x.k), False)
