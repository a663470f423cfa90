"""Autograd for every derivative beyond the gradient, in both modes.

Let L be dot(grad_out, out) + dot(grad_lse, lse), a function of the inputs and of those two gradients. The backward is
L's gradient by the inputs, and backward_tangent is L's Hessian times a direction. A Hessian is symmetric, so that one
operator is the tangent of the backward, its gradient, and the gradient of the forward's tangent.

The rules are the operators' autograd kernels, as PyTorch's own are. So each level of torch.func, and the compiler's
tracing, meets them with plain-looking tensors, and what they call goes on to the next level.
"""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from clearhead._call import torch_private
from clearhead._call.arguments import needs_graph
from clearhead._call.observers import is_dual_level_open, is_torch_func_active
from clearhead._call.operators import library
from clearhead._call.table import BACKWARD, DIFFERENTIABLE, FORWARD, Arguments, Operator
from clearhead._derivatives.operators import (
    BACKWARD_TANGENT,
    DIFFERENTIABLE_BACKWARD,
    FIRST_TANGENTS,
    FORWARD_TANGENT,
    GRAD_TANGENTS,
    GRADS,
    RESULTS,
    SECOND_TANGENT,
    TANGENTS,
)

Results = Sequence[Tensor]
Cotangents = Sequence[Tensor | None]  # of an operator's results
Named = dict[str, Any]
Gradient = Callable[[Arguments, set[str], Cotangents], Named]  # from the names of the inputs that want one

_POINT = (*DIFFERENTIABLE, *GRADS)  # what L depends on
_DIRECTION = (*TANGENTS, *GRAD_TANGENTS)
_NO_THIRD = "clearhead: attention has no third derivative. Use unfused attention for this layer."
compiled_with_tangents = False

# A Function that records itself on the current level of torch.func alone.
_OneLevel: Any = torch_private.single_level_function if torch_private.has("single_level_function") else object


def _named(names: Iterable[str], values: Iterable[Any]) -> Named:
    return dict(zip(names, values, strict=True))


# Reverse mode.


def _call_below_autograd(operator: Operator, arguments: Arguments) -> Any:
    if operator is DIFFERENTIABLE_BACKWARD and not is_torch_func_active():
        operator = BACKWARD  # which captures and checkpointing policies know
    with torch_private.below_autograd():
        return operator(arguments)


class _Node(_OneLevel):  # type: ignore[misc]
    """Takes the inputs that `names` lists, and perhaps one more that stands for those without a rule."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *inputs: Tensor | None) -> Any:
        operator, arguments, to_save, names, gradient, forward_mode = call
        # A Function switches both modes off, and the levels below this one still need them.
        with torch.enable_grad(), torch_private.set_fwd_grad_enabled(forward_mode):
            results = _call_below_autograd(operator, arguments)
        likes = RESULTS[operator](arguments)
        if "statistics" in likes:
            to_save = to_save | _named(("out", "lse", "statistics"), results[:3])
        saved = {name: x for name, x in to_save.items() if isinstance(x, Tensor)}
        ctx.save_for_backward(*saved.values())
        ctx.rest = to_save | dict.fromkeys(saved), tuple(saved), names, gradient
        ctx.mark_non_differentiable(
            *(x for x, like in zip(results, likes, strict=True) if like in (None, "statistics", "max_logit"))
        )
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        options, saved, names, gradient = ctx.rest
        wants = ctx.needs_input_grad[1:]
        wanted = {name for name, want in zip(names, wants, strict=False) if want}
        gradients = {}
        if wanted and any(x is not None for x in cotangents):
            gradients = gradient(options | _named(saved, ctx.saved_tensors), wanted, cotangents)
        return None, *(gradients.get(name) if name in wanted else None for name in (*names, "")[: len(wants)])


class _Undifferentiable(_OneLevel):  # type: ignore[misc]
    """Stands between a second derivative and its point. The engine comes here only if it needs a third."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        return inputs[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        raise ValueError(_NO_THIRD)


def _apply(function: Any, *inputs: Any) -> Any:
    torch_private.require("single_level_function")
    with torch_private.allow_single_level() if is_torch_func_active() else contextlib.nullcontext():
        return function.apply(*inputs)


def _needing_grad(arguments: Arguments, names: Iterable[str]) -> list[Tensor]:
    if not torch.is_grad_enabled():
        return []
    return [x for name in names if (x := arguments[name]) is not None and x.requires_grad]


def _recorded(
    operator: Operator,
    arguments: Arguments,
    names: tuple[str, ...],
    gradient: Gradient,
    duals: Named | None = None,
    without_rule: tuple[str, ...] = (),
) -> Any:
    """Runs an operator whose arguments have no tangents. `duals` has those that had, since a backward needs both."""
    if _needing_grad(arguments, ["alibi_slopes"]):
        raise ValueError("clearhead: alibi_slopes requires a gradient, and gets none. Detach it, or learn it as bias.")
    inputs = [arguments[name] for name in names]
    if points := _needing_grad(arguments, without_rule):
        inputs.append(_apply(_Undifferentiable, *points))
    elif not _needing_grad(arguments, names):
        return _call_below_autograd(operator, arguments)
    needs_graph(arguments)  # which refuses a paged call
    arguments = arguments | {"training": True}
    call = operator, arguments, arguments | (duals or {}), names, gradient, torch_private.is_fwd_grad_enabled()
    return _apply(_Node, call, *inputs)


def _as_grads(arguments: Arguments, of_out: Tensor | None, of_lse: Tensor | None) -> Named:
    out = arguments["out"]
    return {"grad_out": out.new_zeros(()).expand(out.shape) if of_out is None else of_out, "grad_lse": of_lse}


def _forward_gradient(arguments: Arguments, wanted: set[str], cotangents: Cotangents) -> Named:
    wants = {"with_bias": "bias" in wanted, "with_sinks": "sinks" in wanted}
    return _named(DIFFERENTIABLE, DIFFERENTIABLE_BACKWARD(arguments | _as_grads(arguments, *cotangents[:2]) | wants))


def _hessian_times(arguments: Arguments, direction: Mapping[str, Any], wanted: set[str]) -> Named:
    """The direction, `wanted` and the result go by the names in _POINT."""
    wants = {
        "with_queries": "q" in wanted,
        "with_keys": "k" in wanted or "v" in wanted,
        "with_bias": "bias" in wanted,
        "with_sinks": "sinks" in wanted,
        "with_out": "grad_out" in wanted or "grad_lse" in wanted,
    }
    tangents = {f"tangent_{name}": direction.get(name) for name in _POINT}
    return _named(_POINT, BACKWARD_TANGENT(arguments | tangents | wants))


def _backward_gradient(arguments: Arguments, wanted: set[str], cotangents: Cotangents) -> Named:
    return _hessian_times(arguments, _named(DIFFERENTIABLE, cotangents), wanted)


def _forward_tangent_gradient(arguments: Arguments, wanted: set[str], cotangents: Cotangents) -> Named:
    of_results, of_tangents = cotangents[:2], cotangents[4:]
    inputs = wanted.intersection(DIFFERENTIABLE)
    if all(x is None for x in of_tangents):  # as in MeanFlow, whose target is detached
        return _forward_gradient(arguments, inputs, of_results) if inputs else {}
    gradients = {}
    if inputs:
        direction = _named(_POINT, (*(arguments[name] for name in TANGENTS), *of_results))
        gradients = _hessian_times(arguments | _as_grads(arguments, *of_tangents), direction, inputs)
    if tangents := {name for name in DIFFERENTIABLE if f"tangent_{name}" in wanted}:
        gradients |= _named(TANGENTS, _forward_gradient(arguments, tangents, of_tangents).values())
    return gradients


def _backward_tangent_gradient(arguments: Arguments, wanted: set[str], cotangents: Cotangents) -> Named:
    """By the direction, in which it is linear. That is how torch.autograd.functional.hvp gets its product."""
    wanted = {name.removeprefix("tangent_") for name in wanted}
    return _named(_DIRECTION, _hessian_times(arguments, _named(_POINT, cotangents), wanted).values())


# Forward mode.


def _may_have_tangents(arguments: Arguments) -> bool:
    """A look at each tensor would add a third to a compiled call's host time."""
    # A compiled graph opens its dual level without telling Python. Only Dynamo's tracing of it has told.
    global compiled_with_tangents
    if is_dual_level_open():
        compiled_with_tangents |= arguments["compiled"]
        return True
    return bool(arguments["compiled"]) and (compiled_with_tangents or is_torch_func_active())


def _split(arguments: Arguments, names: tuple[str, ...]) -> tuple[Named, Named]:
    """The primals and the tangents of the arguments that have one."""
    primals, tangents = {}, {}
    if _may_have_tangents(arguments):
        for name in (*names, "alibi_slopes"):
            if (x := arguments[name]) is not None and not x.is_inference():
                primal, tangent = forward_ad.unpack_dual(x, level=0)
                if tangent is not None:
                    primals[name], tangents[name] = primal, tangent.to(primal.dtype)
    if "alibi_slopes" in tangents:
        raise ValueError("clearhead: alibi_slopes has a tangent, and takes none. Detach it, or pass its terms as bias.")
    return primals, tangents


def _joined(results: Results, tangents: Sequence[Tensor | None]) -> Results:
    return tuple(
        x if tangent is None else forward_ad.make_dual(x, tangent, level=0)
        for x, tangent in zip(results, tangents, strict=True)
    )


def _direction(tangents: Mapping[str, Tensor], names: Iterable[str] = DIFFERENTIABLE) -> Named:
    return _named(TANGENTS, map(tangents.get, names))


def _duals(arguments: Arguments, primals: Named) -> Named:
    return {name: arguments[name] for name in primals}


def has_tangents(arguments: Arguments) -> bool:
    return bool(_split(arguments, DIFFERENTIABLE)[1])


# The kernels.


def forward(arguments: Arguments) -> Any:
    primals, tangents = _split(arguments, DIFFERENTIABLE)
    if not tangents:
        return _recorded(FORWARD, arguments, DIFFERENTIABLE, _forward_gradient)
    directed, duals = arguments | primals | _direction(tangents), _duals(arguments, primals)
    if any(map(torch_private.is_legacy_batched, tangents.values())):
        # The vmap of torch.autograd.functional would map the forward's own results too, which it cannot take.
        results = _recorded(FORWARD, arguments | primals, DIFFERENTIABLE, _forward_gradient, duals)
        results += FORWARD_TANGENT(directed)[4:]
    else:
        results = _with_tangent(directed, duals)
    return _joined(results[:4], (*results[4:], None, None))


def _with_tangent(arguments: Arguments, duals: Named) -> Any:
    return _recorded(FORWARD_TANGENT, arguments, (*DIFFERENTIABLE, *TANGENTS), _forward_tangent_gradient, duals)


def _forward_tangent(arguments: Arguments) -> Any:
    primals, tangents = _split(arguments, (*DIFFERENTIABLE, *TANGENTS))
    at_point = arguments | primals
    results = _with_tangent(at_point, _duals(arguments, primals))
    if not tangents:
        return results
    first: Sequence[Tensor | None] = (None, None)
    terms = []
    if tangents.keys() & DIFFERENTIABLE:
        along = at_point | _direction(tangents)
        first = FORWARD_TANGENT(along)[4:]
        terms.append(SECOND_TANGENT(along | _named(FIRST_TANGENTS, (at_point[name] for name in TANGENTS))))
    if tangents.keys() & TANGENTS:
        terms.append(FORWARD_TANGENT(at_point | _direction(tangents, TANGENTS))[4:])
    second = (sum(others, one) for one, *others in zip(*terms, strict=True))
    return _joined(results, (*first, None, None, *second))


def _backward(arguments: Arguments) -> Any:
    primals, tangents = _split(arguments, _POINT)
    at_point = arguments | primals
    results = _recorded(DIFFERENTIABLE_BACKWARD, at_point, _POINT, _backward_gradient, _duals(arguments, primals))
    if not tangents:
        return results
    likes = RESULTS[BACKWARD](arguments)
    product = _hessian_times(at_point, tangents, {name for name in likes if name})
    return _joined(results, [product[name] if name else None for name in likes])


def _backward_tangent(arguments: Arguments) -> Any:
    if _split(arguments, (*_POINT, *_DIRECTION))[1]:
        raise ValueError(_NO_THIRD)
    return _recorded(BACKWARD_TANGENT, arguments, _DIRECTION, _backward_tangent_gradient, without_rule=_POINT)


def _second_tangent(arguments: Arguments) -> Any:
    names = (*DIFFERENTIABLE, *TANGENTS, *FIRST_TANGENTS)
    if _split(arguments, names)[1]:
        raise ValueError(_NO_THIRD)
    return _recorded(SECOND_TANGENT, arguments, (), lambda *_: {}, without_rule=names)


def _register(operator: Operator, kernel: Callable[[Arguments], Any]) -> None:
    library.impl(operator.overload, lambda *values: kernel(operator.by_name(values)), "Autograd")


_register(FORWARD_TANGENT, _forward_tangent)
_register(DIFFERENTIABLE_BACKWARD, _backward)
_register(BACKWARD_TANGENT, _backward_tangent)
_register(SECOND_TANGENT, _second_tangent)
