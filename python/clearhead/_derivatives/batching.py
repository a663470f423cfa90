"""torch.vmap: the mapped dimension joins the batch, or else the heads, so that one call serves all instances."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from clearhead._call.operators import library
from clearhead._call.table import TENSORS, Arguments, Operator
from clearhead._derivatives.operators import RESULTS

_SCORES = ("bias", "mask")  # of up to four dimensions, lined up from the right
_LISTS = ("mask_ranges", "mask_blocks", "mask_cuts")


def _kind(name: str) -> str:
    """A tangent or a gradient has the dimensions of its tensor."""
    return name.removeprefix("tangent_").removeprefix("first_").removeprefix("grad_")


def _axes(kind: str, arguments: Arguments) -> str:
    """The letters of a tensor's leading dimensions, as far as instances can join them."""
    layout: str = arguments["layout"]
    if kind in ("k", "v") and arguments["page_table"] is not None:
        return "..h"
    if kind in ("q", "k", "v", "out"):
        return layout
    if kind in ("lse", "statistics", *_LISTS):
        return "h" if layout == "thd" else "bh"
    if kind in (*_SCORES, "alibi_slopes"):
        return "bh"
    return {"sinks": "h", "max_logit": "h", "lengths_q": "b", "lengths_kv": "b", "page_table": "b"}.get(kind, "")


def _axis_to_join(arguments: Arguments, mapped: set[str]) -> str | None:
    """Every pass of a call with dropout gets the same answer, and so the same mask."""
    # One call cannot repeat a mask, nor take several seeds. A seed that was drawn has one dimension, and may give way.
    if arguments["dropout"] > 0 and not ("seed" in mapped and arguments["seed"].dim() > 1):
        return None
    by_head = arguments["sinks"] is not None or arguments["with_max_logit"] or arguments["layout"] == "thd"
    for axis in "h" if by_head else "bh":
        if all(axis in _axes(_kind(name), arguments) for name in mapped - {"seed"}):
            return axis
    return None


class _Joining:
    """Between tensors whose first dimension counts the instances, and those of the one call."""

    def __init__(self, arguments: Arguments, mapped: set[str], count: int, axis: str) -> None:
        self.arguments, self.mapped, self.count, self.axis = arguments, mapped, count, axis
        layout, q = arguments["layout"], self.instances_of("q")
        if q.dim() != len(layout) + 1:
            raise ValueError(
                f"clearhead: q has shape {list(q.shape[1:])} inside vmap, but layout '{layout}' needs {len(layout)} "
                "dimensions. Reshape it, as by q[None] for one sample."
            )
        self.sizes = dict(zip(layout, q.shape[1:], strict=True))
        self.rows = [self.sizes[letter] for letter in ("ht" if layout == "thd" else "bhs")]

    def instances_of(self, name: str) -> Tensor:
        x: Tensor = self.arguments[name]
        return x if name in self.mapped else x.expand(self.count, *x.shape)

    def joined_arguments(self, results: Sequence[str | None]) -> Arguments:
        joined = self.arguments.copy()
        varying = {*map(_kind, self.mapped), *results}
        if not varying.isdisjoint(_LISTS):
            varying.update(_LISTS)
        for name, x in self.arguments.items():
            if isinstance(x, Tensor) and self.axis in _axes(_kind(name), self.arguments):
                joined[name] = self._joined_tensor(name, _kind(name) in varying)
        if "seed" in self.mapped:
            joined["seed"] = joined["seed"][0]
        joined["head_offset" if self.axis == "h" else "sequence_offset"] *= self.count  # shards stay apart
        return joined

    def _joined_tensor(self, name: str, varies: bool) -> Tensor:
        kind, x = _kind(name), self.instances_of(name)
        place = _axes(kind, self.arguments).index(self.axis)
        if kind == "statistics":
            parts = self._parts_of_statistics(x, self.rows)
            return torch.cat([self._join(part, place).flatten() for part in parts])
        if kind in _SCORES:
            x = x[(slice(None), *[None] * (5 - x.dim()))]
        elif kind == "alibi_slopes" and x.dim() == 2:
            x = x[:, None].expand(-1, self._sequences(), -1)
        if kind in (*_SCORES, *_LISTS) and x.shape[place + 1] == 1:
            if not varies:
                unchanged: Tensor = self.arguments[name]
                return unchanged
            x = x.expand(*x.shape[: place + 1], self.sizes[self.axis], *x.shape[place + 2 :])
        joined = self._join(x, place)
        return joined.contiguous() if kind in ("lse", *_LISTS) else joined

    def instances_in(self, result: Tensor, kind: str) -> Tensor:
        place = _axes(kind, self.arguments).index(self.axis)
        if kind == "statistics":
            rows = [size * self.count if at == place else size for at, size in enumerate(self.rows)]
            parts = self._parts_of_statistics(result[None], rows)
            return torch.cat([self._part(part[0], place).flatten(1) for part in parts], 1)
        instances = self._part(result, place)
        if kind != "bias":
            return instances
        shape = self.instances_of("bias").shape
        return instances.sum_to_size(self.count, *[1] * (5 - len(shape)), *shape[1:]).reshape(shape)

    def _sequences(self) -> Any:
        return self.sizes["b"] if "b" in self.sizes else self.arguments["cu_seqlens_q"].shape[0] - 1

    def _parts_of_statistics(self, statistics: Tensor, rows: list[int]) -> list[Tensor]:
        """All rows' remainders, and then their statistics, as in src/core/results.cpp."""
        words, count = 4 if self.arguments["q"].dtype == torch.float64 else 2, math.prod(rows)
        before = statistics.shape[1] - count * words
        return [
            statistics[:, :before].unflatten(1, (*rows, before // torch.sym_max(count, 1))),
            statistics[:, before:].unflatten(1, (*rows, words)),
        ]

    @staticmethod
    def _join(instances: Tensor, place: int) -> Tensor:
        return instances.movedim(0, place).flatten(place, place + 1)

    def _part(self, joined: Tensor, place: int) -> Tensor:
        return torch.unflatten(joined, place, (self.count, joined.shape[place] // self.count)).movedim(place, 0)


def _mapped(operator: Operator, info: Any, in_dims: Sequence[int | None], *values: Any) -> Any:
    arguments, count = operator.by_name(values), info.batch_size
    dimensions = {name: dim for name, dim in zip(operator.names, in_dims, strict=False) if dim is not None}
    arguments |= {name: arguments[name].movedim(dim, 0) for name, dim in dimensions.items()}
    mapped, likes = set(dimensions), RESULTS[operator](arguments)

    if axis := _axis_to_join(arguments, mapped):
        joining = _Joining(arguments, mapped, count, axis)
        of_one_call = zip(operator(joining.joined_arguments(likes)), likes, strict=True)
        results = [joining.instances_in(x, like) if like else x.expand(count, 0) for x, like in of_one_call]
    else:
        calls = [operator(arguments | {name: arguments[name][at] for name in mapped}) for at in range(count)]
        results = [torch.stack(parts) for parts in zip(*calls, strict=True)]

    # Where only tangents are mapped, as in jacfwd, the forward's own results are the same for all instances.
    shared = 4 if "statistics" in likes and mapped.isdisjoint(TENSORS) else 0
    return (*(x[0] for x in results[:shared]), *results[shared:]), (None,) * shared + (0,) * (len(results) - shared)


def register() -> None:
    for operator in RESULTS:
        torch.library.register_vmap(operator.overload, functools.partial(_mapped, operator), lib=library)
