"""The argument table of src/core/arguments.hpp, and operators that are called by their arguments' names."""

import ast
import operator
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from clearhead._call.operators import raise_with_type
from clearhead._call.torch_private import unwrapped, without_torch_function

Arguments = dict[str, Any]  # by their names in the table


class Row(NamedTuple):
    name: str
    type: str  # as in a schema
    default: Any
    role: str


# Interned names are found in a dict at half the cost.
ROWS = tuple(
    Row(sys.intern(name), kind, ast.literal_eval(default), role)
    for name, kind, default, role in zip(*torch.ops.clearhead._table.default(), strict=True)
)
DEFAULTS: Arguments = {row.name: row.default for row in ROWS}


def names_with(*roles: str) -> tuple[str, ...]:
    return tuple(row.name for row in ROWS if row.role in roles)


DIFFERENTIABLE = names_with("differentiable")
TENSORS = names_with("differentiable", "constant", "integers")
OPTIONAL_TENSORS = tuple(row.name for row in ROWS if row.type == "Tensor?")


def picker(wanted: Sequence[str], given: Sequence[str]) -> Callable[[Sequence[Any]], Any]:
    """From values in the order of `given` to those that `wanted` names, at a fraction of the cost of a dict."""
    return operator.itemgetter(*map(given.index, wanted))


def parameters(own: str = "", *, of_backward: bool = False) -> str:
    """The inside of a schema that has the table's arguments and an operator's `own`."""
    text: str = torch.ops.clearhead._parameters.default(of_backward, own)
    return text


class Operator:
    """An operator whose schema has the table's arguments. Their positions follow from `names` alone."""

    def __init__(self, name: str, own: str = "", *, of_backward: bool = False) -> None:
        self.overload = getattr(torch.ops.clearhead, name).default
        self.names = tuple(map(sys.intern, re.findall(r"(?:^|, )\S+ (\w+)", parameters(own, of_backward=of_backward))))
        self.values_in = operator.itemgetter(*self.names)
        self._for_any, self._for_plain = unwrapped(self.overload), without_torch_function(self.overload)
        self._spelled = " ".join(self.names)  # compiled code checks one text at each call, but a tuple's every entry

    def by_name(self, values: Sequence[Any]) -> Arguments:
        """For a kernel. PyTorch leaves out the last arguments where they have their defaults."""
        return DEFAULTS | dict(zip(self.names, values, strict=False))

    def __call__(self, arguments: Mapping[str, Any]) -> Any:
        if is_dynamo_compiling():
            return self.overload(*[arguments[name] for name in self._spelled.split()])
        return self.with_values(self.values_in(arguments))

    def with_values(self, values: tuple[Any, ...]) -> Any:
        """Not for code that Dynamo traces."""
        try:
            return (self._for_any if has_torch_function(values) else self._for_plain)(*values)
        except RuntimeError as error:
            raise_with_type(error)


FORWARD = Operator("forward")  # returns out, lse, statistics and max_logit
BACKWARD = Operator("backward", of_backward=True)  # returns a gradient for each of DIFFERENTIABLE
EXPLAIN = Operator("_explain")
