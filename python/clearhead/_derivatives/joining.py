"""Between tensors whose first dimension counts the instances of a vmap, and those of the one call that serves all."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from clearhead._call.operators import library
from clearhead._call.table import Arguments
from clearhead._masks.lists import WHOLE

LISTED = -1  # kListedSequences of src/core/dropout.hpp: the sequence_offset of a call whose seed lists its sequences
LENGTHS = ("cu_seqlens_q", "cu_seqlens_kv", "lengths_q", "lengths_kv")

_SCORES = ("bias", "mask")  # of up to four dimensions, lined up from the right
_LISTS = ("mask_ranges", "mask_blocks", "mask_cuts")
_PER_HEAD = ("alibi_slopes", "sinks")
_INVALID = -1  # as a length or a page


# Tensor.view(dtype), for which PyTorch 2.11 has no rule under a further vmap.
library.define("_as_real(Tensor words, ScalarType real) -> Tensor")
_as_real = torch.ops.clearhead._as_real.default
library.impl(_as_real, lambda words, real: words.contiguous().view(real).clone(), "CompositeExplicitAutograd")
torch.library.register_vmap(_as_real, lambda _, dims, x, real: (_as_real(x.movedim(dims[0], 0), real), 0), lib=library)


def kind_of(name: str) -> str:
    """A tangent or a gradient has the dimensions of its tensor."""
    return name.removeprefix("tangent_").removeprefix("first_").removeprefix("grad_")


def _axes(kind: str, arguments: Arguments) -> str:
    """The letters of a tensor's leading dimensions. Packed tokens, pages and patterns join as the batch does."""
    layout: str = arguments["layout"]
    if kind in ("k", "v") and arguments["page_table"] is not None:
        return "b"
    if kind in ("q", "k", "v", "out"):
        return layout.replace("t", "b")
    if kind in ("lse", "statistics", *_LISTS):
        return "hb" if layout == "thd" else "bh"
    if kind in (*_SCORES, *_PER_HEAD):
        return "bh"
    return "b" if kind in ("lengths_q", "lengths_kv", "page_table", "placements", "mask_patterns") else ""


def has_heads(name: str, arguments: Arguments) -> bool:
    return "h" in _axes(kind_of(name), arguments)


def _join(instances: Tensor, place: int = 0) -> Tensor:
    return instances.movedim(0, place).flatten(place, place + 1)


def _moved_on(indices: Tensor, step: Any) -> Tensor:
    """Each instance's indices, counted from the start of all when the instances are `step` apart."""
    firsts = torch.arange(indices.shape[0], dtype=indices.dtype, device=indices.device) * step
    return torch.add(indices, firsts.view(-1, *[1] * (indices.dim() - 1)))


def _renumbered(indices: Tensor, count: Any, otherwise: int) -> Tensor:
    """An index outside an instance's own `count` things must not reach another's."""
    return _moved_on(indices, count).where((indices >= 0) & (indices < count), otherwise)


def _packed_side(starts: Tensor, lengths: Tensor | None, rows: Any) -> tuple[Tensor, Tensor]:
    """An instance's unused tokens become a gap after its last sequence. What is invalid in an instance stays so."""
    starts = starts.long()
    room = starts.diff()
    valid = (starts[:, :1] == 0) & (starts[:, -1:] <= rows)
    if lengths is None:
        lengths = room
    else:
        valid = valid & (lengths <= room)
    end = starts.new_full((1,), starts.shape[0] * rows)
    return torch.cat([_join(_moved_on(starts[:, :-1], rows)), end]), _join(lengths.where(valid, _INVALID))


class Joining:
    """The instances join `axis`: "b" for the batch, or "h" for the heads if every mapped tensor has them."""

    def __init__(self, arguments: Arguments, mapped: set[str], count: int, axis: str) -> None:
        self.arguments, self.mapped, self.count, self.axis = arguments, mapped, count, axis
        layout, q = arguments["layout"], self._instances_of("q")
        if q.dim() != len(layout) + 1:
            raise ValueError(
                f"clearhead: q has shape {list(q.shape[1:])} inside vmap, but layout '{layout}' needs {len(layout)} "
                "dimensions. Reshape it, as by q[None] for one sample."
            )
        self.packed, self.paged = layout == "thd", arguments["page_table"] is not None
        self.sizes = dict(zip(layout, q.shape[1:], strict=True))
        self.rows = [self.sizes[letter] for letter in ("ht" if self.packed else "bhs")]
        if self.packed and arguments["cu_seqlens_q"] is not None:
            self.sizes["b"] = math.prod(self._shape_of("cu_seqlens_q")) - 1

    def is_well_formed(self) -> bool:
        """Whether an instance is free of the faults that joining would hide from the operator's own checks."""
        given = self.arguments
        if self.packed and self.sizes.get("b", 0) < 1:
            return False
        if given["sequence_offset"] != LISTED:
            if given["sinks"] is not None and len(self._shape_of("sinks")) != 1:
                return False
            if (seed := given["seed"]) is None:
                if given["dropout"] > 0:
                    return False
            elif seed.dtype != torch.int64 or math.prod(self._shape_of("seed")) != 1:
                return False
        if given["cu_seqlens_kv"] is not None and given["lengths_q"] is not None and given["lengths_kv"] is None:
            return False
        shapes = {name: (self.sizes["b"] + name.startswith("cu_"),) for name in LENGTHS if given[name] is not None}
        return all(
            given[name].dtype in (torch.int32, torch.int64) and self._shape_of(name) == shape
            for name, shape in shapes.items()
        )

    def joined_arguments(self, results: Sequence[str | None]) -> Arguments:
        joined = self.arguments.copy()
        varying = {*map(kind_of, self.mapped), *results}
        if not varying.isdisjoint((*_LISTS, "mask_patterns")):
            varying.update(_LISTS)
        if not varying.isdisjoint(("k", "v")):
            varying.update(("k", "v"))
        for name, x in self.arguments.items():
            if isinstance(x, Tensor) and self.axis in _axes(kind := kind_of(name), self.arguments):
                joined[name] = self._joined_tensor(name) if kind in varying or not self._serves_all(name) else x
        if self.axis == "b":
            if self.packed:
                joined |= self._packed_sequences()
            if self.paged and "k" in varying:
                joined["page_table"] = _join(
                    _renumbered(self._instances_of("page_table"), self._shape_of("k")[0], _INVALID)
                )
        if joined["dropout"] > 0 or (joined["sinks"] is not None and joined["sinks"].dim() > 1):
            return joined | {"seed": self._listed_sequences(), "sequence_offset": LISTED}
        return joined | {"seed": None, "sequence_offset": 0}

    def instances_in(self, results: Sequence[Tensor], likes: Sequence[str | None]) -> list[Tensor]:
        instances: list[Tensor] = []
        for x, like in zip(results, likes, strict=True):
            if like is None:
                instances.append(x.expand(self.count, 0))
            elif like == "max_logit":
                instances.append(self._largest_logits(results[likes.index("statistics")], x.dtype))
            else:
                instances.append(self._instances_in(x, like))
        return instances

    def _instances_of(self, name: str) -> Tensor:
        x: Tensor = self.arguments[name]
        return x if name in self.mapped else x.expand(self.count, *x.shape)

    def _shape_of(self, name: str) -> tuple[Any, ...]:
        """In one instance."""
        return tuple(self.arguments[name].shape[name in self.mapped :])

    def _place(self, kind: str) -> int:
        return 0 if (kind, self.axis) == ("sinks", "h") else _axes(kind, self.arguments).index(self.axis)

    def _serves_all(self, name: str) -> bool:
        """Whether a tensor that the instances share means the same in the joined call."""
        kind, shape = kind_of(name), self._shape_of(name)
        if kind in _SCORES:
            return bool((*[1] * (4 - len(shape)), *shape)[self._place(kind)] == 1)
        if kind in _LISTS:
            return not (self.packed and self.axis == "b") and shape[self._place(kind)] == 1
        if kind in _PER_HEAD:
            return self.axis == "b" and len(shape) == 1
        return kind == "mask_patterns" or (self.paged and kind in ("k", "v"))

    def _joined_tensor(self, name: str) -> Tensor:
        kind, x = kind_of(name), self._instances_of(name)
        place = self._place(kind)
        if kind == "statistics":
            return torch.cat([_join(part, place).flatten() for part in self._parts_of_statistics(x, self.rows)])
        if kind in _SCORES:
            x = x[(slice(None), *[None] * (5 - x.dim()))]
        elif kind in _PER_HEAD and x.dim() == 2 and (kind, self.axis) != ("sinks", "h"):
            x = x if name in self.mapped else x[:1]  # the backward is faster where it finds shared sinks not copied
            if x.is_floating_point():  # so that the sequences' gradients are summed before they are rounded
                x = x.to(torch.promote_types(x.dtype, torch.float32))
            x = x[:, None].expand(self.count, self.sizes["b"], -1)
        elif kind == "mask_cuts" and "mask_patterns" in self.mapped:
            x = _renumbered(x, self._shape_of("mask_patterns")[0], WHOLE)
        if kind in _LISTS and self.packed and self.axis == "b":
            x = _moved_on(x, self.sizes["t"]) if kind == "mask_ranges" else x  # blocks count from a sequence's start
        elif kind in (*_SCORES, *_LISTS) and x.shape[place + 1] == 1:
            x = x.expand(*x.shape[: place + 1], self.sizes[self.axis], *x.shape[place + 2 :])
        return _join(x, place).contiguous() if kind in ("lse", "mask_patterns", *_LISTS) else _join(x, place)

    def _packed_sequences(self) -> Arguments:
        given = {name: self._instances_of(name) for name in LENGTHS if self.arguments[name] is not None}
        if len({x.device for x in given.values()}) > 1:
            given = {name: x.to(self.arguments["q"].device) for name, x in given.items()}
        starts, lengths, rows = given["cu_seqlens_q"], given.get("lengths_q"), self.sizes["t"]
        joined = dict(zip(("cu_seqlens_q", "lengths_q"), _packed_side(starts, lengths, rows), strict=True))
        key_rows = self._shape_of("k")[0]
        if not self.paged and ("cu_seqlens_kv" in given or "lengths_kv" in given or key_rows != rows):
            keys = _packed_side(given.get("cu_seqlens_kv", starts), given.get("lengths_kv", lengths), key_rows)
            joined["cu_seqlens_kv"], joined["lengths_kv"] = keys
        return joined

    def _listed_sequences(self) -> Tensor:
        """Each sequence's seed and its index in its own instance, which give it the mask that it has there."""
        q, sequences = self.arguments["q"], self.sizes["b"]
        if self.arguments["sequence_offset"] == LISTED:  # by a vmap inside this one
            return _join(self._instances_of("seed")).contiguous()
        if not self.arguments["dropout"] > 0:
            return torch.empty(0, dtype=torch.int64, device=q.device)
        seeds = self._instances_of("seed").reshape(self.count, 1).to(q.device)
        indices = torch.arange(sequences, device=q.device) + self.arguments["sequence_offset"]
        return _join(torch.stack(torch.broadcast_tensors(seeds, indices), -1))

    def _instances_in(self, result: Tensor, kind: str) -> Tensor:
        if kind == "statistics":
            return torch.cat([part.flatten(1) for part in self._instances_in_statistics(result)], 1)
        instances = self._part(result, self._place(kind))
        if kind not in ("bias", "sinks"):
            return instances
        shape = self._shape_of(kind)
        summed = instances.sum_to_size(self.count, *[1] * (instances.dim() - 1 - len(shape)), *shape)
        return summed.reshape(self.count, *shape).to(self.arguments[kind].dtype)

    def _instances_in_statistics(self, statistics: Tensor) -> list[Tensor]:
        place = self._place("statistics")
        rows = [size * self.count if at == place else size for at, size in enumerate(self.rows)]
        return [self._part(part[0], place) for part in self._parts_of_statistics(statistics[None], rows)]

    def _largest_logits(self, statistics: Tensor, real: torch.dtype) -> Tensor:
        """The call's own are over all instances. It has made each row's statistics hold the row's largest."""
        if math.prod(self.rows) == 0:
            return statistics.new_full((self.count, self.sizes["h"]), -math.inf, dtype=real)
        largest: Tensor = _as_real(self._instances_in_statistics(statistics)[1], real)[..., 0]
        return largest.amax(2 if self.packed else (1, 3))

    def _parts_of_statistics(self, statistics: Tensor, rows: list[int]) -> list[Tensor]:
        """All rows' remainders, and then their statistics, as in src/core/results.cpp."""
        words, count = 4 if self.arguments["q"].dtype == torch.float64 else 2, math.prod(rows)
        before = statistics.shape[1] - count * words
        return [
            statistics[:, :before].unflatten(1, (*rows, before // torch.sym_max(count, 1))),
            statistics[:, before:].unflatten(1, (*rows, words)),
        ]

    def _part(self, joined: Tensor, place: int) -> Tensor:
        return torch.unflatten(joined, place, (self.count, joined.shape[place] // self.count)).movedim(place, 0)
