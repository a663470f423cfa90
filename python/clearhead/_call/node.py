"""Autograd for the general operators, on one device and context-parallel."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from clearhead._call import costs, view_gradient
from clearhead._call.arguments import needs_graph
from clearhead._call.observers import is_torch_func_active, is_transformed, observed
from clearhead._call.operators import library
from clearhead._call.table import BACKWARD, DIFFERENTIABLE, FORWARD, TENSORS, Arguments, Operator, picker
from clearhead._call.torch_private import below_autograd, has, is_tracing, never_compile_alone
from clearhead._derivatives import rules
from clearhead._derivatives.operators import DIFFERENTIABLE_BACKWARD

Results = tuple[Tensor, ...]  # out and lse, and then some that have no gradient

_SAVED = (*TENSORS, "out", "lse", "statistics")
_LISTS = _SAVED.index("mask_blocks")
_is_tracing = is_tracing if has("is_tracing") else torch.jit.is_tracing  # type: ignore[attr-defined]
_saved_in = operator.itemgetter(*_SAVED)
_GRADIENTS_ONLY = "clearhead: context-parallel attention has no {}. Use clearhead.attention on whole sequences."


def _below_autograd(called: Operator, values: tuple[Any, ...]) -> Any:
    with below_autograd():
        return called.with_values(values)


class Passes:
    """A forward and its backward.

    Args:
        gradients: The inputs whose gradients the backward returns, in order.
        kept: From the forward's results to the backward's arguments that they supply.
        has_every_derivative: Otherwise forward mode, torch.func and create_graph=True raise at once.
    """

    def __init__(
        self,
        forward: Operator,
        backward: Operator,
        gradients: tuple[str, ...],
        kept: Callable[[Results], Arguments],
        has_every_derivative: bool,
    ) -> None:
        self.forward, self.backward, self.kept = forward, backward, kept
        self.has_every_derivative = has_every_derivative
        self.differentiable_in = operator.itemgetter(*gradients)
        options = [name for name in forward.names if name not in TENSORS]
        self.options_among = picker(options, forward.names)
        others = [name for name in DIFFERENTIABLE if name not in gradients]
        self.unwanted = (False,) * len(others)
        # What the node has at hand in its backward.
        self.at_hand = (*_SAVED, *options, "grad_out", "grad_lse", *(f"with_{name}" for name in (*gradients, *others)))
        self.backward_values_among = picker(backward.names, self.at_hand)

    def run(self, arguments: Arguments, as_kernel: bool = False) -> Any:
        """The forward, with autograd. It may change `arguments`. `as_kernel` says that the dispatcher calls."""
        with_graph = needs_graph(arguments)
        if with_graph:
            arguments["training"] = True  # also if it was exported or traced without gradients
        if not observed() and not (as_kernel and rules.compiled_with_tangents):
            if with_graph:
                return _apply_plainly(self, arguments, *self.differentiable_in(arguments))
            return _below_autograd(self.forward, self.forward.values_in(arguments))
        if _is_tracing():  # it would record the node, with all tensors in `arguments` as constants
            return self.forward(arguments)
        if is_torch_func_active() or rules.has_tangents(arguments):
            if not self.has_every_derivative:
                raise ValueError(_GRADIENTS_ONLY.format("rule for torch.func or forward-mode AD"))
            # The dispatcher takes the call through each level.
            return rules.forward(arguments) if as_kernel else self.forward(arguments)
        return _Attention.apply(self, arguments, *self.differentiable_in(arguments))  # type: ignore[no-untyped-call]

    def differentiate(self, arguments: Arguments) -> Any:
        """The backward, which something may differentiate in turn."""
        transformed = self.has_every_derivative and not is_dynamo_compiling() and is_transformed()
        if not is_grad_enabled() and not transformed:
            return self.backward(arguments)
        if not self.has_every_derivative:
            raise RuntimeError(_GRADIENTS_ONLY.format("second derivative, so it takes no create_graph=True"))
        return DIFFERENTIABLE_BACKWARD(arguments)

    def register(self, name: str) -> None:
        def kernel(*values: Any) -> Any:
            if is_grad_enabled() or observed() or rules.compiled_with_tangents:
                return self.run(self.forward.by_name(values), True)
            return _below_autograd(self.forward, values)  # as in a compiled graph, which has its own autograd

        library.impl(name, kernel, "Autograd")


class _Attention(torch.autograd.Function):
    """Takes `ctx` in forward, and most arguments as one dict: each of the tidier ways costs tens of microseconds."""

    @staticmethod
    def forward(ctx: Any, passes: Passes, arguments: Arguments, *differentiable: Tensor | None) -> Results:
        values = passes.forward.values_in(arguments)
        results: Results = _below_autograd(passes.forward, values)
        arguments |= passes.kept(results)
        ctx.save_for_backward(*_saved_in(arguments))
        ctx.rest = passes, passes.options_among(values), None if arguments["out"] is results[0] else results[0].shape
        ctx.mark_non_differentiable(*results[2:])
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, *others: None) -> Any:
        passes, options, other_shape = ctx.rest
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        if grad_out is None:
            out = saved[_SAVED.index("out")]
            grad_out = out.new_zeros(()).expand(out.shape if other_shape is None else other_shape)
        at_hand = (*saved, *options, grad_out, grad_lse, *wanted, *passes.unwanted)
        if is_dynamo_compiling() or is_grad_enabled() or is_transformed():
            gradients = passes.differentiate(dict(zip(passes.at_hand, at_hand, strict=True)))
        elif saved[_LISTS] is not None and passes is ONE_DEVICE and view_gradient.may_go_to_keys(ctx):
            gradients = passes.backward(dict(zip(passes.at_hand, at_hand, strict=True)) | {"values_are_keys": True})
        else:
            gradients = passes.backward.with_values(passes.backward_values_among(at_hand))
        return None, None, *[gradients[place] if want else None for place, want in enumerate(wanted)]


# Dynamo would read the saved tensors once more for its guards, and a checkpoint gives each only once.
never_compile_alone(_Attention.backward)

# Function.apply only adds checks for functorch.
_apply_plainly = super(torch.autograd.Function, _Attention).apply  # type: ignore[misc]


def _kept(results: Results) -> Arguments:
    out, lse, statistics, _ = results
    return {"out": out, "lse": lse, "statistics": statistics}


ONE_DEVICE = Passes(FORWARD, BACKWARD, DIFFERENTIABLE, _kept, has_every_derivative=True)
ONE_DEVICE.register("forward")
costs.declare(FORWARD, BACKWARD, lambda arguments, _: costs.scores(arguments))
