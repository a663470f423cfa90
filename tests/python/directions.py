"""Takes a test problem's derivatives beyond the gradient in each of the ways that PyTorch has, and judges them."""

import functools
import math
import operator

import pytest
import torch
from cases import in_memory, poisoned_allocations
from torch.autograd import forward_ad

import clearhead
from clearhead._verify import oracle
from clearhead._verify.accuracy import Expected


def forward_over_reverse(attend, inputs, grads, directions, grad_directions):
    """The tangents of the output, the LSE and every gradient."""
    with forward_ad.dual_level():
        duals = {name: dual(x, directions.get(name)) for name, x in inputs.items()}
        results = attend(**duals)
        gradients = gradients_of(
            results, duals, {name: dual(x, grad_directions.get(name)) for name, x in grads.items()}
        )
        return {name: tangent_of(x) for name, x in (results | gradients).items()}


def reverse_over_reverse(attend, inputs, grads, directions, grad_directions):
    """The gradients of dot(gradients, directions). Those by grad_out and grad_lse are the results' tangents."""
    gradients = gradients_of(attend(**inputs), inputs, grads, create_graph=True)
    second = gradients_of(gradients, inputs | grads, {f"d{name}": x for name, x in directions.items()})
    return {name.removeprefix("d") if name[1:] in grads else name: x for name, x in second.items()}


def reverse_over_forward(attend, inputs, grads, directions, grad_directions):
    """The plain results, and the gradients of a loss of them and of their tangents."""
    with forward_ad.dual_level():
        duals = attend(**{name: dual(x, directions.get(name)) for name, x in inputs.items()})
        results = {name: forward_ad.unpack_dual(x).primal for name, x in duals.items()}
        tangents = {f"tangent of {name}": tangent_of(x) for name, x in duals.items()}
    weights = grad_directions | {f"tangent of {name}": x for name, x in grads.items()}
    return results | gradients_of(results | tangents, inputs, weights)


def beside_a_tangent(attend, inputs, grads, directions, grad_directions):
    """The plain results and gradients of a call that also gave a tangent, as in MeanFlow."""
    with forward_ad.dual_level():
        duals = attend(**{name: dual(x, directions.get(name)) for name, x in inputs.items()})
        results = {name: forward_ad.unpack_dual(x).primal for name, x in duals.items()}
    return results | gradients_of(results, inputs, grads)


def forward_over_forward(attend, inputs, grads, directions, grad_directions):
    """The results' second derivatives along the direction, and along another one that is made of it."""
    point = {name: x.detach() for name, x in inputs.items()}
    first = {name: directions.get(name, torch.zeros_like(x)) for name, x in point.items()}
    second = {name: x.flip(-1) if name in "qkv" else -x for name, x in first.items()}

    def tangents(at):
        return torch.func.jvp(lambda x: attend(**x), (at,), (first,))[1]

    return torch.func.jvp(tangents, (point,), (second,))[1]


WAYS = (forward_over_reverse, reverse_over_reverse, reverse_over_forward, beside_a_tangent)


def dual(x, tangent):
    return x if tangent is None else forward_ad.make_dual(x, tangent)


def tangent_of(x):
    tangent = forward_ad.unpack_dual(x).tangent
    return torch.zeros_like(x) if tangent is None else tangent


def gradients_of(results, inputs, weights, create_graph=False):
    names = [name for name in weights if results[name].requires_grad]
    outputs, weights = [results[name] for name in names], [weights[name].to(results[name].dtype) for name in names]
    if not outputs:
        return {f"d{name}": torch.zeros_like(x) for name, x in inputs.items()}
    gradients = torch.autograd.grad(
        outputs, list(inputs.values()), weights, create_graph=create_graph, materialize_grads=True
    )
    return {f"d{name}": x for name, x in zip(inputs, gradients, strict=True)}


class Derivatives:
    """A call with a random direction. `moving` names what has a tangent; by default everything."""

    def __init__(self, call, seed=0, moving=None, memory="dense"):
        self.call, self.taken = call, {}
        self.inputs = {"q": call.q, "k": call.k, "v": call.v}
        self.inputs |= {
            name: x for name in ("bias", "sinks") if (x := call.keywords.get(name)) is not None and x.requires_grad
        }
        self.grads = {"out": call.grad_out} | ({} if call.grad_lse is None else {"lse": call.grad_lse})
        generator = torch.Generator(call.q.device).manual_seed(seed + 1)

        def like(name, x):
            drawn = torch.randn(x.shape, generator=generator, device=x.device).to(x.dtype)
            drawn.masked_fill_(x.isnan(), math.nan)
            return in_memory(drawn, memory) if name in ("q", "k", "v", "out") else drawn

        self.directions, self.grad_directions = (
            {name: like(name, x) for name, x in tensors.items() if moving is None or name in moving}
            for tensors in (self.inputs, self.grads)
        )

    def take(self, way, attention=clearhead.attention, dtype=None, **overrides):
        keywords = self.call.keywords | overrides | {"return_lse": True}

        def attend(**inputs):
            return dict(zip(("out", "lse"), attention(**keywords | inputs), strict=False))

        def converted(tensors):
            return {name: x.detach().to(dtype) for name, x in tensors.items()}

        inputs, grads = (
            {name: x.requires_grad_() for name, x in converted(tensors).items()}
            for tensors in (self.inputs, self.grads)
        )
        results = way(attend, inputs, grads, converted(self.directions), converted(self.grad_directions))
        return {name: x.detach() for name, x in results.items()}

    @functools.cached_property
    def plain(self):
        return self.call.expected()

    def expected(self, way):
        if way is beside_a_tangent:
            return self.plain
        if way is reverse_over_forward:  # which PyTorch's softmax cannot take, but the order changes no derivative
            *turned, may_be_nonzero = self.expected(forward_over_reverse)
            plain = ({"out": results["out"], "lse": results["lse"]} for results in self.plain[:2])
            return Expected(*map(operator.or_, turned, plain), may_be_nonzero)
        if way not in self.taken:
            self.taken[way] = [self.take(way, oracle.attention, dtype) for dtype in (torch.float64, None)]
        exact, unfused = self.taken[way]
        return Expected({"dv": exact["out"][:0]} | exact, unfused, self.plain.may_be_nonzero)


def check_derivatives(derivatives, target, ways=WAYS, description=""):
    for way in ways:
        with poisoned_allocations():
            results = derivatives.take(way, backend=target.backend)
        verdicts = derivatives.call.judge(results, derivatives.expected(way))
        if faults := [verdict.fault for verdict in verdicts.values() if verdict.fault]:
            pytest.fail("\n".join([f"{way.__name__}:", *faults, description]), pytrace=False)


def check(case, target, ways=WAYS, moving=None, description=""):
    derivatives = Derivatives(case.build(target.device), case.seed, moving, case.grad_memory)
    check_derivatives(derivatives, target, ways, f"{case}, moving {moving}\n{description}")
