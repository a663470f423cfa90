"""Tells PyTorch's tools what attention costs, so that they treat it as they do PyTorch's own fused attention.

The FLOP counter's formulas also steer activation_memory_budget, the runtime estimators and Inductor's scheduling. These
tools are slow to import, so each is told when the program imports it.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from clearhead._call.imports import when_imported
from clearhead._call.table import Arguments, Operator
from clearhead._call.torch_private import PARTITIONER, mark_compute_intensive


def _has_values(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and not tensor.is_meta  # fake and functional tensors are subclasses


def scores(arguments: Arguments, ranks: int = 1) -> Any:
    """The pairs of a query and a key over all heads, where q and k hold the tokens of one of `ranks`.

    As in PyTorch's count, a mask hides none, and packed sequences whose lengths are unknown are at their worst.
    """
    q, k, layout = arguments["q"], arguments["k"], arguments["layout"]
    heads = q.shape[layout.index("h")]
    if (table := arguments["page_table"]) is not None:
        starts, used = arguments["cu_seqlens_q"], arguments["lengths_kv"]
        if _has_values(used) and (starts is None or _has_values(starts)):
            queries = q.shape[layout.index("s")] if starts is None else starts.cpu().long().diff()
            return heads * int((queries * used.cpu().long()).sum())
        return q.numel() // q.shape[-1] * table.shape[1] * k.shape[1]
    if layout != "thd":
        return q.shape[layout.index("b")] * heads * q.shape[layout.index("s")] * k.shape[layout.index("s")] * ranks**2
    starts_q = arguments["cu_seqlens_q"]
    starts_kv = starts_q if arguments["cu_seqlens_kv"] is None else arguments["cu_seqlens_kv"]
    if _has_values(starts_q) and _has_values(starts_kv):
        return heads * int((starts_q.cpu().long().diff() * starts_kv.cpu().long().diff()).sum())
    if longest := arguments["max_seqlen_hint"]:
        return heads * (starts_q.shape[0] - 1) * longest**2
    return heads * q.shape[0] * k.shape[0] * ranks**2


def declare_products(
    operator: Operator, with_keys: int, with_values: int, count_scores: Callable[[Arguments], Any]
) -> None:
    """The numbers count its matrix products over the keys' columns and over the values'."""

    def flops(*values: Any, **named: Any) -> Any:
        arguments = operator.by_name(values) | named
        columns = with_keys * arguments["q"].shape[-1] + with_values * arguments["v"].shape[-1]
        return 2 * columns * count_scores(arguments)

    packet = operator.overload.overloadpacket
    when_imported(
        "torch.utils.flop_counter", lambda counter: counter.register_flop_formula(packet, get_raw=True)(flops)
    )


def declare_compute_intensive(operator: Operator) -> None:
    when_imported(PARTITIONER, lambda _: mark_compute_intensive(operator.overload.overloadpacket))


def declare(forward: Operator, backward: Operator, count_scores: Callable[[Arguments, bool], Any]) -> None:
    """`count_scores` takes a pass's arguments, and whether it is the backward."""
    declare_products(forward, 1, 1, lambda arguments: count_scores(arguments, False))
    declare_products(backward, 3, 2, lambda arguments: count_scores(arguments, True))  # the scores, and four gradients
    declare_compute_intensive(forward)
