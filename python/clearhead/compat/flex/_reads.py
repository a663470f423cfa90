"""Finds out all that a `mask_mod` depends on, by running it for one query and one key."""

from collections.abc import Callable
from numbers import Number
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_PLAIN = (Number, str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format)


class Reads(TorchFunctionMode):
    """A mask_mod cannot branch on its arguments, so one run shows all its steps.

    Attributes:
        steps: Each call, with its plain values. Equal steps over equal `tensors` are the same function.
        tensors: Those that it takes from elsewhere: a closure, a global or an attribute.
    """

    def __init__(self, mask_mod: Callable[..., Any], device: torch.device) -> None:
        super().__init__()
        self.steps: list[Any] = []
        self.tensors: list[Tensor] = []
        arguments = torch.zeros(4, dtype=torch.int64, device=device).unbind()
        self._seen = list(arguments)  # keeps them alive, and so their ids apart
        self._places = {id(x): place for place, x in enumerate(arguments)}
        with self:
            result = mask_mod(*arguments)
        self.steps.append(self._described(result, self.tensors))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.steps.append((func, self._described((args, kwargs), self.tensors)))
        result = _looked_up(*args) if func is Tensor.__getitem__ else func(*args, **(kwargs or {}))
        self._described(result, [])
        return result

    def _described(self, x: Any, new_tensors: list[Tensor]) -> Any:
        if isinstance(x, Tensor):
            if id(x) not in self._places:
                self._places[id(x)] = len(self._seen)
                self._seen.append(x)
                new_tensors.append(x)
            return self._places[id(x)]
        if isinstance(x, slice):
            return slice, self._described((x.start, x.stop, x.step), new_tensors)
        if isinstance(x, dict):
            return dict, self._described(tuple(x.items()), new_tensors)
        if isinstance(x, tuple | list):
            return type(x), [self._described(part, new_tensors) for part in x]
        return (type(x), x) if isinstance(x, _PLAIN) else object()  # which equals nothing


def _looked_up(table: Tensor, index: Any) -> Tensor:
    """`table[index]`, which would wait for the GPU to read an index that has no dimension."""
    index = index if isinstance(index, tuple) else (index,)
    if all(isinstance(x, int) or (isinstance(x, Tensor) and x.dim() == 0) for x in index):
        widened = [x[None] if isinstance(x, Tensor) else x for x in index]
        if any(isinstance(x, Tensor) for x in index):
            return table[tuple(widened)][0]
    return table[index]
