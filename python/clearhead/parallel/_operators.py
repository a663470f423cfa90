"""Each method's passes as operators, so that a compiler keeps their overlap and checkpointing can save them whole.

They take the single-device operators' arguments, the group's name, and whether the caller reads the LSE. A forward
returns out, lse, max_logit and then what its backward needs.
"""

from collections.abc import Callable
from contextlib import nullcontext
from types import ModuleType
from typing import Any

import torch

from clearhead._call import costs, table
from clearhead._call.node import Passes
from clearhead._call.operators import library
from clearhead._call.table import Operator
from clearhead._call.torch_private import resolve_process_group
from clearhead.parallel import _all_to_all, _ring
from clearhead.parallel._transfer import Link

_OWN = "str group, bool with_lse"
_GRADIENTS = ("q", "k", "v", "sinks")


def _define(name: str, of_backward: bool, results: int, run: Callable[..., Any], trace: Callable[..., Any]) -> Operator:
    library.define(f"{name}({table.parameters(_OWN, of_backward=of_backward)}) -> ({', '.join(['Tensor'] * results)})")
    operator = Operator(name, _OWN, of_backward=of_backward)

    def real(*values: Any) -> Any:
        problem = operator.by_name(values)
        if not problem["with_lse"]:
            problem["grad_lse"] = None  # a compiler passes zeros
        device = problem["q"].device.type
        uncast = torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()
        with Link(resolve_process_group(problem["group"])) as link, uncast:
            return run(problem, link)

    def traced(*values: Any) -> Any:
        problem = operator.by_name(values)
        return trace(problem, resolve_process_group(problem["group"]).size())

    library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(operator.overload, traced, lib=library)
    return operator


def _define_method(name: str, method: ModuleType, results: int) -> Passes:
    forward = _define(f"{name}_forward", False, results, method.forward, method.traced_forward)
    backward = _define(f"{name}_backward", True, len(_GRADIENTS), method.backward, method.traced_backward)
    passes = Passes(forward, backward, _GRADIENTS, method.kept, has_every_derivative=False)
    passes.register(f"{name}_forward")

    def count_scores(problem: table.Arguments, is_backward: bool) -> Any:
        """This rank's share."""
        ranks = resolve_process_group(problem["group"]).size()
        return method.scores_in_backward(problem, ranks) if is_backward else costs.scores(problem, ranks) // ranks

    costs.declare(forward, backward, count_scores)
    return passes


METHODS = {"ring": _define_method("ring", _ring, 4), "all_to_all": _define_method("all_to_all", _all_to_all, 9)}

# The seed's draw must stay out: if a recompute skipped it, every later draw in the layer would change.
OPERATORS_TO_SAVE = (table.FORWARD.overload, *(passes.forward.overload for passes in METHODS.values()))
"""The operators that a selective checkpointing policy must save for attention's forward to run only once."""
