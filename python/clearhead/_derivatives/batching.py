"""torch.vmap: the mapped dimension joins the batch, so that one call serves all instances."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from clearhead._call.operators import call, library
from clearhead._call.table import TENSORS, Arguments, Operator
from clearhead._derivatives.joining import LISTED, Joining, has_heads
from clearhead._derivatives.operators import RESULTS

_replayable = False


def keep_calls_replayable() -> None:
    """A capture is replayed through the public arguments, which cannot list a seed or sinks for each sequence."""
    global _replayable
    _replayable = True


def _axis_to_join(arguments: Arguments, mapped: set[str]) -> str:
    """Sinks that differ among a call's sequences make its backward slow, so they join the heads where they can."""
    if arguments["sinks"] is None or arguments["page_table"] is not None:
        return "b"
    lists_sequences = arguments["dropout"] > 0 or arguments["sequence_offset"] == LISTED
    return "b" if lists_sequences or not all(has_heads(name, arguments) for name in mapped) else "h"


def _may_draw_own_mask(arguments: Arguments) -> bool:
    """cuDNN's mask depends on the whole call, so a joined one cannot repeat it."""
    if not (arguments["dropout"] > 0 and arguments["q"].is_cuda):
        return False
    return bool(call(torch.ops.clearhead._may_draw_own_mask.default, arguments["policy"], arguments["backend"]))


def _in_one_call(operator: Operator, arguments: Arguments, mapped: set[str], count: int) -> list[Tensor] | None:
    joining, likes = Joining(arguments, mapped, count, _axis_to_join(arguments, mapped)), RESULTS[operator](arguments)
    if not joining.is_well_formed() or _may_draw_own_mask(arguments):
        return None
    joined = joining.joined_arguments(likes)
    if _replayable and joined["sequence_offset"] == LISTED:
        return None
    # A refusal would speak of the joined tensors. An instance's own call words it in the user's terms.
    with contextlib.suppress(ValueError):
        return joining.instances_in(operator(joined), likes)
    return None


def _mapped(operator: Operator, info: Any, in_dims: Sequence[int | None], *values: Any) -> Any:
    arguments, count = operator.by_name(values), info.batch_size
    dimensions = {name: dim for name, dim in zip(operator.names, in_dims, strict=False) if dim is not None}
    arguments |= {name: arguments[name].movedim(dim, 0) for name, dim in dimensions.items()}
    mapped = set(dimensions)
    if "seed" in mapped:  # then it is in every pass, so all can pass cuDNN's mask over
        arguments["policy"] += "shared_dropout_mask=True;"

    if (results := _in_one_call(operator, arguments, mapped, count)) is None:
        calls = [operator(arguments | {name: arguments[name][at] for name in mapped}) for at in range(count)]
        results = [torch.stack(parts) for parts in zip(*calls, strict=True)]

    # Where only tangents are mapped, as in jacfwd, the forward's own results are the same for all instances.
    shared = 4 if "statistics" in RESULTS[operator](arguments) and mapped.isdisjoint(TENSORS) else 0
    return (*(x[0] for x in results[:shared]), *results[shared:]), (None,) * shared + (0,) * (len(results) - shared)


def _mapped_lists(maker: Any, info: Any, in_dims: Sequence[int], given: Tensor) -> tuple[Tensor, int]:
    """A Mask's lists are each made alone, and returned flat."""
    flat = call(maker, given.movedim(in_dims[0], 0).flatten(0, 1))
    return flat.view(info.batch_size, flat.shape[0] // info.batch_size), 0


def register() -> None:
    for maker in (torch.ops.clearhead._mask_ranges.default, torch.ops.clearhead._mask_blocks.default):
        torch.library.register_vmap(maker, functools.partial(_mapped_lists, maker), lib=library)
    for operator in RESULTS:
        torch.library.register_vmap(operator.overload, functools.partial(_mapped, operator), lib=library)
