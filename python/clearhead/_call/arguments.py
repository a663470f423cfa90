"""From the keywords of `attention` to the table's arguments, and back. Only types are checked here.

A keyword that has its row's name and type needs no line in this file.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from clearhead._call.table import DEFAULTS, DIFFERENTIABLE, ROWS, Arguments, names_with
from clearhead._call.torch_private import has, is_any_autocast_enabled, is_fwd_grad_enabled
from clearhead._call.types import INT64_MAX, as_int, flag, integer, real, wrong_type
from clearhead._masks.lists import ROWS as MASK_ROWS
from clearhead._masks.lists import rows_of
from clearhead._masks.mask import Mask, check_sizes, lists_of
from clearhead._policy import changes_for

_KNOWS_FWD_GRAD = has("is_fwd_grad_enabled")
_KNOWS_ANY_AUTOCAST = has("is_any_autocast_enabled")
_LARGEST_OFFSET = 2**30
_CHOICES = {
    "layout": "'bshd', 'sbhd', 'bhsd' or 'thd'",
    "align": "'bottom_right' or 'top_left'",
    "backend": "a backend's name or None",
}


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise wrong_type(name, value, _CHOICES.get(name, "a str"))
    return value


def _tensor(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise wrong_type(name, value, "a Mask, a torch.Tensor or None" if name == "mask" else "a torch.Tensor or None")
    if name not in DIFFERENTIABLE and value.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"clearhead: {name} requires a gradient, and gets none. Detach it, or learn it as bias.")
    return value


def _sequence_offset(name: str, value: Any) -> Any:
    """The operators cannot check it: to them -1 means a batch that vmap has joined, whose offsets are in a tensor."""
    if not 0 <= (offset := integer(name, value)) <= _LARGEST_OFFSET:
        raise ValueError(
            f"clearhead: {name} is {offset}. Use the index at which this shard starts, from 0 to {_LARGEST_OFFSET}."
        )
    return offset


_CHECKS = {"Tensor": _tensor, "bool": flag, "SymInt": integer, "float": real, "str": _text}
_TRANSLATED = ("seed", "window_left", "window_right", "with_max_logit", "deterministic", "max_seqlen_hint")

# The keywords that are rows, each with its check and whether it may be None.
_PLAIN: dict[str, tuple[Callable[[str, Any], Any], bool]] = {
    row.name: (_CHECKS[row.type.removesuffix("?")], row.type.endswith("?"))
    for row in ROWS
    if row.role != "context" and row.type != "Tensor" and row.name not in (*_TRANSLATED, *MASK_ROWS)
} | {"sequence_offset": (_sequence_offset, False)}
_OF_THE_CALL = ("seed", "policy", "max_seqlen_hint")  # `arguments_of` reads these


def window_sides(window: Any) -> tuple[int, int]:
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise wrong_type("window", window, "a pair (left, right), such as (1023, 0) for the last 1024 keys")
    left, right = window
    return -1 if left is None else integer("window[0]", left), -1 if right is None else integer("window[1]", right)


def seed_tensor(seed: Any, q: Tensor, dropout: float, dry_run: bool) -> Tensor | None:
    """The seed in q's memory, made by one kernel that graphs, compilation and checkpointing all know how to replay."""
    if seed is not None:
        if isinstance(seed, Tensor):
            return seed
        seed = as_int("seed", seed, "an int, a one-element int64 tensor or None")
        if not -(2**63) <= seed < 2**64:
            raise ValueError(f"clearhead: seed is {seed}. Use a value that fits in 64 bits.")
    if not 0 < dropout <= 1:
        return None
    if dry_run:
        return torch.empty(1, dtype=torch.int64, device=q.device)
    if seed is None:
        return torch.randint(INT64_MAX, (1,), device=q.device)
    return torch.full((1,), seed - 2**64 if seed > INT64_MAX else seed, dtype=torch.int64, device=q.device)


def _autocast(tensor: Tensor, dtype: torch.dtype, dry_run: bool) -> Tensor:
    if not tensor.is_floating_point() or tensor.dtype in (dtype, torch.float64):
        return tensor
    return torch.empty_like(tensor, dtype=dtype, requires_grad=tensor.requires_grad) if dry_run else tensor.to(dtype)


def autocast(q: Tensor, k: Tensor, v: Tensor, dry_run: bool) -> tuple[Tensor, Tensor, Tensor]:
    device_type = "cuda" if q.is_cuda else "cpu"
    if not torch.is_autocast_enabled(device_type):
        return q, k, v
    dtype = torch.get_autocast_dtype(device_type)
    keys = _autocast(k, dtype, dry_run)
    return _autocast(q, dtype, dry_run), keys, keys if v is k else _autocast(v, dtype, dry_run)


def hint(max_seqlen_hint: Any) -> Any:
    return 0 if max_seqlen_hint is None else integer("max_seqlen_hint", max_seqlen_hint)


def needs_graph(arguments: Mapping[str, Any]) -> bool:
    """Raises for a paged call that would need one."""
    if torch.is_grad_enabled():
        for name in DIFFERENTIABLE:
            if (tensor := arguments[name]) is not None and tensor.requires_grad:
                if arguments["page_table"] is not None:
                    raise ValueError(
                        f"clearhead: {name} requires a gradient, but page_table is given, and a paged call has no "
                        "backward. Generate under torch.no_grad(), and train on unpaged k and v."
                    )
                return True
    return False


def may_be_recomputed() -> bool:
    """Inside an autograd function's forward, as in a reentrant checkpoint, a call without a graph may be training."""
    return not (_KNOWS_FWD_GRAD and is_fwd_grad_enabled()) and not torch.is_inference_mode_enabled()


def translate(keywords: Mapping[str, Any]) -> Arguments:
    """All the arguments, with their defaults where no keyword sets them."""
    arguments = DEFAULTS.copy()
    for name, value in keywords.items():
        if name == "mask" and isinstance(value, Mask):
            arguments.update(rows_of(lists_of(value)))
        elif name in _PLAIN:
            check, optional = _PLAIN[name]
            arguments[name] = None if optional and value is None else check(name, value)
        elif name == "window":
            arguments["window_left"], arguments["window_right"] = (-1, -1) if value is None else window_sides(value)
        elif name == "return_max_logit":
            arguments["with_max_logit"] = flag(name, value)
        elif name == "return_lse":
            flag(name, value)
        elif name == "deterministic":
            arguments[name] = value is not None and flag(name, value)
        elif name not in _OF_THE_CALL:
            raise TypeError(f"clearhead: {name} is no argument of attention. Leave it out.")
    return arguments


def keywords_of(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that give these options again."""
    return {name: arguments[name] for name in names_with("option") if name in _PLAIN} | {
        "window": [arguments["window_left"], arguments["window_right"]],
        "return_max_logit": arguments["with_max_logit"],
        "deterministic": arguments["deterministic"],
        "max_seqlen_hint": arguments["max_seqlen_hint"] or None,
    }


def first_columns(k: Tensor, count: Any) -> Tensor:
    """The values that a number in v's place stands for. No caller holds this view, or can ask for its gradient."""
    count = as_int("v", count, "a torch.Tensor, or how many of k's first columns are the values")
    size = k.shape[-1] if k.dim() > 0 else 0
    if not 1 <= count <= size:
        raise ValueError(f"clearhead: v is {count}, but k has head size {size}. Use 1 to that many of k's columns.")
    return k if count == size else k[..., :count]


def _check_inputs(**inputs: Any) -> None:
    for name, value in inputs.items():
        if not isinstance(value, Tensor):
            raise wrong_type(name, value, "a torch.Tensor")
        if value.is_nested:
            raise TypeError(f"clearhead: {name} is a nested tensor. Pass its values(), with layout='thd'.")


def arguments_of(
    q: Tensor, k: Tensor, v: Tensor | int, keywords: Mapping[str, Any], dry_run: bool = False
) -> Arguments:
    """The arguments of a call made now. A dry run launches nothing and draws nothing."""
    values = v if isinstance(v, Tensor) else k
    if not type(q) is type(k) is type(values) is Tensor or q.is_nested or k.is_nested or values.is_nested:
        _check_inputs(q=q, k=k, v=values)
    arguments = translate(keywords)
    if keywords.get("deterministic") is None:
        arguments["deterministic"] = torch.are_deterministic_algorithms_enabled()
    compiling = arguments["compiled"] = torch.compiler.is_compiling()
    may_cast = compiling or not _KNOWS_ANY_AUTOCAST or is_any_autocast_enabled()
    arguments["q"], arguments["k"], arguments["v"] = autocast(q, k, values, dry_run) if may_cast else (q, k, values)
    if values is not v:
        arguments["v"] = first_columns(arguments["k"], v)
    if "mask" in keywords and isinstance(keywords["mask"], Mask):
        check_sizes(keywords["mask"], arguments)
        arguments["values_are_keys"] = values is k  # only kernels that gather gain from it
    arguments["training"] = needs_graph(arguments) or (not compiling and may_be_recomputed())
    arguments["policy"] = changes_for(keywords.get("policy"), compiling)
    if not compiling and "max_seqlen_hint" in keywords:  # even a look at it would make Dynamo compile again
        arguments["max_seqlen_hint"] = hint(keywords["max_seqlen_hint"])
    if "seed" in keywords or "dropout" in keywords:
        arguments["seed"] = seed_tensor(keywords.get("seed"), q, arguments["dropout"], dry_run)
    return arguments
