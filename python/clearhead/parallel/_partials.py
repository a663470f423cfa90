"""Collects the ring's partial results, so that one kernel joins many and reads each once."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from clearhead._call.operators import call
from clearhead._call.shapes import empty_in_order_of
from clearhead.parallel import _problem
from clearhead.parallel._zigzag import BOTH, Zigzag

Part = tuple[int, Sequence[Tensor]]  # a span, and tensors that hold it

MOST_PARTS = 16  # kMostParts in src/backends/reference/parts.hpp
MOST_WAITING_BYTES = 256 * 2**20


def merged(parts: Sequence[Part], zigzag: Zigzag, layout: str, q: Tensor, span: int) -> Sequence[Tensor]:
    """The out, lse and statistics of `q`, which holds `span`, from those of training forwards over different keys."""
    spans, tensors = zip(*parts, strict=True)
    lists = zip(*tensors, strict=True)
    results: Sequence[Tensor] = call(torch.ops.clearhead._merge.default, *lists, spans, zigzag.places, layout, q, span)
    return results


class _Partials(ABC):
    """Parts wait until they are too many or too large, and are then replaced by their joint result."""

    def __init__(self, zigzag: Zigzag, layout: str) -> None:
        self._zigzag, self._layout = zigzag, layout
        self._parts: list[Part] = []
        self._waiting_bytes = 0

    def add(self, span: int, *tensors: Tensor) -> None:
        self._parts.append((span, tensors))
        for tensor in tensors:
            self._waiting_bytes += tensor.nbytes
        count = len(self._parts)
        if count == MOST_PARTS or (count > 1 and self._waiting_bytes > MOST_WAITING_BYTES):
            self._parts, self._waiting_bytes = [(BOTH, self._joined())], 0

    @abstractmethod
    def _joined(self) -> Sequence[Tensor]:
        """The parts as one, in a form that further parts can join without loss."""


class Outputs(_Partials):
    """A part is a piece's out, lse and statistics."""

    def __init__(self, q: Tensor, zigzag: Zigzag, layout: str) -> None:
        super().__init__(zigzag, layout)
        self._q = q

    def _joined(self) -> Sequence[Tensor]:
        return merged(self._parts, self._zigzag, self._layout, self._q, BOTH)

    def result(self) -> Sequence[Tensor]:
        (span, first), *others = self._parts
        return first if span == BOTH and not others else self._joined()


class Gradients(_Partials):
    """A part has those of all `inputs` side by side. They are summed in float32 or float64, and rounded once."""

    def __init__(self, inputs: Sequence[Tensor], zigzag: Zigzag, layout: str) -> None:
        super().__init__(zigzag, layout)
        self._inputs = inputs
        self._running: list[Tensor] = []

    def _sum_into(self, totals: list[Tensor]) -> list[Tensor]:
        spans, terms = [span for span, _ in self._parts], [term for _, (term,) in self._parts]
        call(torch.ops.clearhead._sum_parts.default, terms, spans, self._zigzag.places, self._layout, totals)
        return totals

    def _joined(self) -> Sequence[Tensor]:
        if not self._running:
            first, columns = self._inputs[0], sum(x.shape[-1] for x in self._inputs)
            self._running = [first.new_empty((*first.shape[:-1], columns), dtype=_problem.real_dtype(first))]
        return self._sum_into(self._running)

    def result(self) -> Sequence[Tensor]:
        return self._sum_into(
            [torch.empty_like(x) if x.is_contiguous() else empty_in_order_of(x, x.shape) for x in self._inputs]
        )
