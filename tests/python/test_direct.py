"""The short way for plain eager calls gives what the general operators give, and steps aside for observers."""

import functools

import pytest
import torch
from steps import assert_same, randn, step
from torch.autograd import forward_ad
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from witness import Witness

import clearhead
from clearhead import _attention
from clearhead._call import direct as _direct
from clearhead._call import direct_node as _direct_node

attend = functools.partial(clearhead.attention, layout="bshd", deterministic=True)


@pytest.fixture(autouse=True, params=["C++", "Python"])
def node_name(request, monkeypatch):
    """Runs each test with either autograd node, and gives a part of that node's name."""
    if request.param == "Python":
        monkeypatch.setattr(_direct_node, "in_use", _direct_node.IN_PYTHON)
    elif _direct_node.in_use.language != "C++":
        pytest.skip("could not load the C++ autograd node, which needs a build against this PyTorch")
    monkeypatch.setattr(_attention, "_attend", _direct.path_for(_attention._TENSORS, _attention._OPTIONS))  # uncached
    return {"C++": "clearhead::Attention", "Python": "_DirectAttentionBackward"}[request.param]


class Dispatches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ours = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "clearhead":
            self.ours.append(operator.__name__)
        return operator(*args, **(kwargs or {}))


def examples(device):
    starts = torch.tensor([0, 5, 5, 17], device=device)
    return {
        "plain": ((2, 19, 2, 16), {"causal": True}),
        "empty": ((0, 19, 2, 16), {}),
        "packed": ((19, 2, 16), {"layout": "thd", "cu_seqlens_q": starts, "dropout": 0.3, "seed": 7, "window": [4, 1]}),
        "masked": (
            (2, 19, 2, 16),
            {"mask": torch.rand(19, 19, device=device) < 0.7, "lengths_kv": starts[1::2], "max_seqlen_hint": 17},
        ),
    }


@pytest.mark.parametrize("example", ["plain", "empty", "packed", "masked"])
def test_either_way_in_either_pass_gives_the_same_bits(example, target, node_name):
    shape, options = examples(target.device)[example]
    function = functools.partial(attend, backend=target.backend, **options)
    inputs = [randn(*shape, device=target.device) for _ in range(3)]
    with Dispatches() as general:
        expected = step(function, *inputs)
    assert general.ours == ["forward.default", "backward.default"]
    assert_same(step(function, *inputs), expected)

    out = function(*inputs)
    assert node_name in out.grad_fn.name()
    direct = torch.autograd.grad(out, inputs, out.detach(), retain_graph=True)
    with Dispatches() as backward_only:
        assert_same(torch.autograd.grad(out, inputs, out.detach()), direct)
    assert backward_only.ours == ["backward.default"]


def test_a_function_mode_sees_the_general_operator():
    class Functions(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    seen, q = [], torch.zeros(1, 4, 1, 8)
    with Functions():
        attend(q, q, q)
    assert torch.ops.clearhead.forward.default in seen


def test_a_recompute_may_be_observed_when_its_forward_was_not():
    inputs = [randn(1, 9, 2, 16, device="cpu") for _ in range(3)]
    out = checkpoint(attend, *inputs, use_reentrant=False)
    with Dispatches():
        gradients = torch.autograd.grad(out.sum(), inputs)
    assert_same(gradients, torch.autograd.grad(attend(*inputs).sum(), inputs))


def test_remembered_options_keep_their_type_checks():
    q = torch.zeros(1, 4, 1, 8)
    for name, good, bad in (("causal", True, 1), ("chunk", 2, 2.0), ("window", (1, 0), (1.0, 0)), ("scale", 1, [1])):
        attend(q, q, q, **{name: good})
        with pytest.raises(TypeError, match=f"clearhead: {name}"):
            attend(q, q, q, **{name: bad})


def test_a_tangent_is_never_dropped():
    q, v = (randn(1, 4, 1, 8, device="cpu") for _ in range(2))
    with forward_ad.dual_level():
        out, tangent = forward_ad.unpack_dual(attend(q, q, forward_ad.make_dual(v, v)))
    torch.testing.assert_close(tangent, out, rtol=0, atol=0.02)


@pytest.mark.parametrize(
    "options", [{"lengths_kv": torch.tensor([7])}, {"sinks": torch.ones(2)}], ids=["direct", "general"]
)
def test_compiled_autograd_traces_the_backward_of_an_eager_forward(options):
    inputs = [randn(1, 9, 2, 16, device="cpu") for _ in range(3)]
    expected = torch.autograd.grad(attend(*inputs, **options).sum(), inputs)
    loss = attend(*inputs, **options).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
        assert_same(torch.autograd.grad(loss, inputs), expected)


def test_an_error_in_the_backward_keeps_its_type():
    q, starts = randn(9, 2, 16, device="cpu"), torch.tensor([0, 4, 9])
    out = attend(q, q, q, layout="thd", cu_seqlens_q=starts)
    starts.data[1] = 99  # unseen by autograd
    with pytest.raises(ValueError, match=r"^clearhead: cu_seqlens_q"):
        out.sum().backward()


@pytest.mark.parametrize("changed", ["k", "starts", "out"])
def test_a_saved_tensor_may_not_change(changed):
    q = randn(9, 2, 16, device="cpu")
    tensors = {"k": q.clone(), "starts": torch.tensor([0, 4, 9])}
    tensors["out"] = attend(q, tensors["k"], q, layout="thd", cu_seqlens_q=tensors["starts"])
    tensors[changed].mul_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        tensors["out"].sum().backward()


def test_only_the_inputs_that_ask_get_gradients():
    q, k, v = (randn(1, 9, 2, 16, device="cpu") for _ in range(3))
    assert_same(step(attend, q.detach(), k, v.detach())[1], step(attend, q, k, v)[2])


def test_a_second_derivative_is_that_of_the_general_node():
    q = randn(1, 9, 2, 16, device="cpu")
    (gradient,) = torch.autograd.grad(attend(q, q, q).sum(), q, create_graph=True)
    assert_same(gradient, torch.autograd.grad(attend(q, q, q).sum(), q)[0])
    (general,) = torch.autograd.grad(attend(q, q, q, return_lse=True)[0].sum(), q, create_graph=True)
    second, expected = (torch.autograd.grad(x.square().sum(), q) for x in (gradient, general))
    assert_same(second, expected)
    assert second[0].any()


def test_the_backward_passes_on_the_tangent_of_its_gradient():
    q = randn(1, 9, 2, 16, device="cpu")
    out = attend(q, q, q)
    with forward_ad.dual_level():
        (gradient,) = torch.autograd.grad(out, q, forward_ad.make_dual(q.detach(), q.detach()))
        gradient, tangent = forward_ad.unpack_dual(gradient)
    torch.testing.assert_close(tangent, gradient, rtol=0.02, atol=0.05)


def test_a_batch_of_gradients_is_each_of_them():
    q = randn(1, 9, 2, 16, device="cpu")
    out = attend(q, q, q)
    upstream = torch.randn(3, *out.shape, dtype=out.dtype)

    def gradient(grad_out):
        return torch.autograd.grad(out, q, grad_out, retain_graph=True)[0]

    expected = torch.stack([gradient(grad_out) for grad_out in upstream])
    with Witness() as witness:
        assert_same(torch.vmap(gradient)(upstream), expected)
    assert witness.backwards == 1
    assert_same(torch.autograd.grad(out, q, upstream, is_grads_batched=True)[0], expected)


def test_a_graph_frees_its_inputs():
    q = randn(1, 9, 2, 16, device="cpu")
    k = q.detach().clone()
    storage = StorageWeakRef(k.untyped_storage())
    out = attend(q, k, q)
    del k
    assert not storage.expired()
    del out
    assert storage.expired()


def test_another_pytorch_does_not_load_the_compiled_node(monkeypatch):
    monkeypatch.setattr(torch.version, "git_version", "0" * 40)
    assert _direct_node._load_compiled() is None
