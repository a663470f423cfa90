"""From Python's values to the operators' arguments. Only types are checked here; the C++ core checks the rest."""

import numbers
import reprlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_INT64_MAX = 2**63 - 1
_INTEGERS = (int, torch.SymInt, numbers.Integral)
_OPTIONAL_TENSORS = (
    "bias",
    "sinks",
    "cu_seqlens_q",
    "cu_seqlens_kv",
    "lengths_q",
    "lengths_kv",
    "mask",
    "alibi_slopes",
)


def _wrong_type(name: str, value: object, fix: str) -> TypeError:
    return TypeError(f"clearhead: {name} is {reprlib.repr(value)}, of type {type(value).__name__}. Pass {fix}.")


def _flag(name: str, value: Any) -> bool:
    if isinstance(value, bool):
        return value
    if isinstance(value, torch.SymBool) or (type(value).__module__ == "numpy" and value.dtype == bool):
        return bool(value)
    raise _wrong_type(name, value, "True or False")


def _as_int(name: str, value: Any, fix: str) -> Any:
    """Leaves a traced integer symbolic, so that new values need no recompilation."""
    if isinstance(value, bool) or not isinstance(value, _INTEGERS):
        raise _wrong_type(name, value, fix)
    return value if isinstance(value, (int, torch.SymInt)) else int(value)


def _integer(name: str, value: Any) -> Any:
    value = _as_int(name, value, "an int")
    if not -_INT64_MAX <= value <= _INT64_MAX:
        raise ValueError(f"clearhead: {name} is {value}. Use a value that fits in int64.")
    return value


def _real(name: str, value: Any) -> float:
    if isinstance(value, float):
        return value
    if isinstance(value, bool) or not isinstance(value, torch.SymFloat | torch.SymInt | numbers.Real):
        raise _wrong_type(name, value, "a float")
    return float(value)


def _window(window: Any) -> tuple[int, int]:
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise _wrong_type("window", window, "a pair (left, right), such as (1023, 0) for the last 1024 keys")
    left, right = window
    return -1 if left is None else _integer("window[0]", left), -1 if right is None else _integer("window[1]", right)


def _seed(seed: Any, q: Tensor, dropout: float, dry_run: bool) -> Tensor | None:
    """The seed in q's memory, made by one kernel that graphs, compilation and checkpointing all know how to replay."""
    if isinstance(seed, Tensor):
        return seed
    if seed is not None:
        seed = _as_int("seed", seed, "an int, a one-element int64 tensor or None")
        if not -(2**63) <= seed < 2**64:
            raise ValueError(f"clearhead: seed is {seed}. Use a value that fits in 64 bits.")
    if not 0 < dropout <= 1:
        return None
    if dry_run:
        return torch.empty(1, dtype=torch.int64, device=q.device)
    if seed is None:
        return torch.randint(_INT64_MAX, (1,), device=q.device)
    return torch.full((1,), seed - 2**64 if seed > _INT64_MAX else seed, dtype=torch.int64, device=q.device)


def _autocast(tensor: Tensor, dtype: torch.dtype, dry_run: bool) -> Tensor:
    if not tensor.is_floating_point() or tensor.dtype in (dtype, torch.float64):
        return tensor
    return torch.empty_like(tensor, dtype=dtype) if dry_run else tensor.to(dtype)


def operator_arguments(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    layout: str,
    causal: bool,
    window: Sequence[int | None] | None,
    chunk: int | None,
    align: str,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_kv: Tensor | None,
    lengths_q: Tensor | None,
    lengths_kv: Tensor | None,
    scale: float | None,
    softcap: float | None,
    mask: Tensor | None,
    bias: Tensor | None,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
    dropout: float,
    seed: int | Tensor | None,
    head_offset: int,
    sequence_offset: int,
    deterministic: bool | None,
    return_lse: bool,
    return_max_logit: bool,
    backend: str | None,
    dry_run: bool = False,
) -> tuple[Any, ...]:
    """The arguments of torch.ops.clearhead.forward. A dry run launches nothing and draws nothing."""
    for name, value in (("q", q), ("k", k), ("v", v)):
        if not isinstance(value, Tensor):
            raise _wrong_type(name, value, "a torch.Tensor")
        if value.is_nested:
            raise TypeError(f"clearhead: {name} is a nested tensor. Pass its values(), with layout='thd'.")
    optional = (bias, sinks, cu_seqlens_q, cu_seqlens_kv, lengths_q, lengths_kv, mask, alibi_slopes)
    for index, tensor in enumerate(optional):
        if tensor is not None and not isinstance(tensor, Tensor):
            raise _wrong_type(_OPTIONAL_TENSORS[index], tensor, "a torch.Tensor or None")
    if alibi_slopes is not None and alibi_slopes.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "clearhead: alibi_slopes requires a gradient, and gets none. Detach it, or learn the slopes through bias."
        )
    if not isinstance(layout, str):
        raise _wrong_type("layout", layout, "'bshd', 'sbhd', 'bhsd' or 'thd'")
    if not isinstance(align, str):
        raise _wrong_type("align", align, "'bottom_right' or 'top_left'")
    if backend is not None and not isinstance(backend, str):
        raise _wrong_type("backend", backend, "a backend's name or None")
    _flag("return_lse", return_lse)

    dropout = _real("dropout", dropout)
    options = (
        layout,
        _flag("causal", causal),
        *((-1, -1) if window is None else _window(window)),
        None if chunk is None else _integer("chunk", chunk),
        align,
        None if scale is None else _real("scale", scale),
        None if softcap is None else _real("softcap", softcap),
        dropout,
        _integer("head_offset", head_offset),
        _integer("sequence_offset", sequence_offset),
        torch.are_deterministic_algorithms_enabled()
        if deterministic is None
        else _flag("deterministic", deterministic),
        backend,
        _flag("return_max_logit", return_max_logit),
    )

    device_type = "cuda" if q.is_cuda else "cpu"
    if torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        q, k, v = _autocast(q, dtype, dry_run), _autocast(k, dtype, dry_run), _autocast(v, dtype, dry_run)
    return (q, k, v, *optional, _seed(seed, q, dropout, dry_run), *options)
