"""The arguments of the single-device operators by name, so that a part of a problem is the whole with a few changed."""

from typing import Any

import torch
from torch import Tensor

from clearhead._call.table import BACKWARD, FORWARD, Operator
from clearhead.parallel._zigzag import Zigzag, readable

Problem = dict[str, Any]

_CHECK_WHOLE = Operator("_check_whole", "int ranks")
LENGTHS = ("cu_seqlens_q", "cu_seqlens_kv", "lengths_q", "lengths_kv")


def forward(problem: Problem) -> Any:
    """Returns out, lse, statistics and max_logit."""
    return FORWARD(problem)


def backward(problem: Problem) -> Any:
    """Returns the gradients of q, k, v and the sinks."""
    dq, dk, dv, _, dsinks = BACKWARD(problem)
    return dq, dk, dv, dsinks


def token_axis(layout: str) -> int:
    return layout.index("t" if layout == "thd" else "s")


def real_dtype(q: Tensor) -> torch.dtype:
    return torch.promote_types(q.dtype, torch.float32)


def check_dimensions(q: Tensor, k: Tensor, v: Tensor, layout: str) -> None:
    """What must hold before a dimension can be looked up by its letter."""
    if layout not in ("bshd", "sbhd", "bhsd", "thd"):
        raise ValueError(f"clearhead: layout is {layout!r}. Use 'bshd', 'sbhd', 'bhsd' or 'thd'.")
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.dim() != len(layout):
            raise ValueError(
                f"clearhead: {name} has {x.dim()} dimensions, but layout '{layout}' needs {len(layout)}. Reshape it, "
                "or name the layout that it has."
            )


def check_whole(problem: Problem, ranks: int) -> None:
    """Has the core judge the whole problem, so that every rank refuses it alike before anything is sent."""
    whole = problem | {"ranks": ranks}
    for name in LENGTHS:
        if (values := readable(problem[name])) is not None:
            whole[name] = values
    _CHECK_WHOLE(whole)


def zigzags(problem: Problem, query_rows: int, key_rows: int, ranks: int) -> tuple[Zigzag, Zigzag]:
    """The cuts of the queries and of the keys: one object where they are the same."""
    device, starts_q, starts_kv = problem["q"].device, problem["cu_seqlens_q"], problem["cu_seqlens_kv"]
    queries = Zigzag(query_rows, ranks, starts_q, device, "cu_seqlens_q")
    if starts_kv is not None:
        return queries, Zigzag(key_rows, ranks, starts_kv, device, "cu_seqlens_kv")
    return queries, queries if key_rows == query_rows else Zigzag(key_rows, ranks, starts_q, device, "cu_seqlens_q")


def spoiled(values: Tensor, valid: Tensor | None) -> Tensor:
    """Passes on a fault that only the device has seen: kernels answer negative starts or lengths with NaN."""
    return values if valid is None else torch.where(valid, values, -1)
