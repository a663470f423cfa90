"""Turns a capture back into a call."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
from torch import Tensor

import clearhead
from clearhead._call.arguments import arguments_of, keywords_of
from clearhead._call.node import ONE_DEVICE
from clearhead._call.table import DEFAULTS, DIFFERENTIABLE, Arguments
from clearhead._capture.file import LISTED, MASK_OPTIONS, MASK_TENSORS, CaptureFile, TensorRecord, without_repeats
from clearhead._explain import plan_of
from clearhead._masks.lists import ROWS as MASK_ROWS
from clearhead._masks.mask import mask_in
from clearhead._masks.stand_ins import random_row
from clearhead._verify.accuracy import Call
from clearhead.cli import installation
from clearhead.cli.isolation import first_line
from clearhead.cli.problems import alibi_slopes
from clearhead.cli.reports import size_text

_OPTIONS = (*keywords_of(DEFAULTS), *MASK_OPTIONS)
_MOST_SEQUENCES = 2**24
_FILLING_BYTES = 8  # for each entry that is drawn or read
_LISTED_BYTES = 200  # for each length, in Python's lists
# For each entry of a result or a differentiable input: our values, two float64 answers and the errors.
_WORKING_BYTES = 48
_ORACLE_BYTES = 2**30


def _arguments(keywords: dict[str, Any], dry_run: bool) -> Arguments:
    others = {name: value for name, value in keywords.items() if name not in ("q", "k", "v")}
    return arguments_of(keywords["q"], keywords["k"], keywords["v"], others, dry_run)


class _Rerun(Call):
    """Goes to the operators, which also take the placements of a context-parallel shard."""

    def plan(self, **overrides: Any) -> clearhead.Plan:
        return plan_of(_arguments(self.keywords | overrides | self._leaves(), dry_run=True))

    def _attend(self, keywords: dict[str, Any]) -> Any:
        out, lse, _, max_logit = ONE_DEVICE.run(_arguments(keywords, dry_run=False))
        return (out, lse, max_logit) if keywords.get("return_max_logit") else (out, lse)


def _out_shape(capture: CaptureFile) -> list[int]:
    return capture.tensors["q"].shape[:-1] + capture.tensors["v"].shape[-1:]


def _check_lists(capture: CaptureFile) -> None:
    """A stride of 0 lets a list of any length claim no memory."""
    for name in LISTED:
        if name in capture.tensors and max(capture.tensors[name].shape, default=0) > _MOST_SEQUENCES + 1:
            raise ValueError(
                f"{capture.path} is too large to replay here: its {name} has shape {capture.tensors[name].shape}, and "
                f"no call has more than {_MOST_SEQUENCES} sequences"
            )


def _needed_bytes(capture: CaptureFile) -> int:
    """By entries as well as by extent, since strides may make entries overlap."""
    needed = math.prod(_out_shape(capture)) * _WORKING_BYTES
    for name, record in capture.tensors.items():
        needed += record.memory_bytes + record.stored_entries * _FILLING_BYTES
        is_cache = name in ("k", "v") and "page_table" in capture.tensors
        if (name in DIFFERENTIABLE and not is_cache) or name.startswith("grad_"):
            needed += record.entries * _WORKING_BYTES
        elif name in LISTED:
            needed += record.entries * _LISTED_BYTES
    return needed


def _check_memory(capture: CaptureFile, device: str) -> None:
    needed = _needed_bytes(capture)
    if device == "cuda":
        torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info()[0] if device == "cuda" else installation.host_memory()["free_bytes"]
    if needed + _ORACLE_BYTES > free:
        raise ValueError(
            f"{capture.path} is too large to replay here: it needs about {size_text(needed + _ORACLE_BYTES)}, and the "
            f"{'GPU' if device == 'cuda' else 'CPU'} has {size_text(free)} free"
        )


def _rows_of(capture: CaptureFile, name: str) -> int:
    layout, shape = str(capture.record["options"].get("layout")), capture.tensors[name].shape
    return next((size for axis, size in zip(layout, shape, strict=False) if axis in "st"), 0)


def _even_lengths(capture: CaptureFile, name: str) -> list[int]:
    """In place of lengths that a lost GPU took with it."""
    layout, entries = capture.record["options"].get("layout"), capture.tensors[name].entries
    if name == "lengths_kv" and (table := capture.tensors.get("page_table")):
        return [math.prod(table.shape[1:]) * math.prod(capture.tensors["k"].shape[1:2])] * entries
    rows = _rows_of(capture, "q" if name.endswith("q") else "k")
    if name.startswith("cu_"):
        return [rows * index // max(entries - 1, 1) for index in range(entries)]
    if layout != "thd":
        return [rows] * entries
    starts_name = name.replace("lengths", "cu_seqlens")
    starts = _listed(capture, starts_name if starts_name in capture.tensors else "cu_seqlens_q")
    return [end - start for start, end in itertools.pairwise(starts)]


def _listed(capture: CaptureFile, name: str) -> list[int]:
    if (record := capture.tensors.get(name)) is None:
        return []
    if record.values is not None:
        return record.values
    return [0] * record.entries if name in ("seed", "placements", "page_table") else _even_lengths(capture, name)


def lost_lists(capture: CaptureFile) -> list[str]:
    unlisted = (name for name in LISTED if name in capture.tensors and capture.tensors[name].values is None)
    return [name for name in unlisted if name not in capture.stored]


def lost_mask(capture: CaptureFile) -> bool:
    """Whether its Mask was too large to list or went with the GPU, and was not stored either."""
    names = (name for name in MASK_TENSORS if name in capture.tensors and name not in capture.stored)
    return any(capture.tensors[name].values is None for name in names)


def _mask_values(capture: CaptureFile, name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    if (values := capture.tensors[name].values) is not None:
        return torch.tensor(values[: shape.numel()], dtype=torch.int64).view(shape)
    blocks = -(-_rows_of(capture, "k") // capture.record["options"].get("mask_block_keys", 1))
    return random_row(name, list(shape), (_rows_of(capture, "q"), blocks), generator)


def _check_mask(capture: CaptureFile) -> None:
    """As far as rebuilding it relies on. The operator checks the rest."""
    ranks = {"mask_ranges": (4, 5), "mask_blocks": (3, 4), "mask_cuts": (4,), "mask_patterns": (3,)}
    given = [name for name in MASK_TENSORS if name in capture.tensors]
    sides = (capture.record["options"].get(name, 1) for name in MASK_OPTIONS)
    if (
        any(len(capture.tensors[name].shape) not in ranks[name] for name in given)
        or any(type(side) is not int or not 0 < side < 2**63 for side in sides)
        or (given and ("mask" in capture.tensors or given[0] not in ("mask_ranges", "mask_blocks")))
    ):
        raise ValueError(f"{capture.path} is damaged: its mask is invalid. Copy it again from where it was written")


def _tensor(capture: CaptureFile, name: str, record: TensorRecord, device: str, generator: torch.Generator) -> Tensor:
    is_listed = name in LISTED
    tensor = record.empty("cpu" if is_listed and record.device == "cpu" else device)
    entries = without_repeats(tensor)
    if name in capture.stored:
        capture.read_values(name, tensor)
    elif is_listed:
        entries.copy_(torch.tensor(_listed(capture, name)[: entries.numel()]).view(entries.shape))
    elif name in MASK_TENSORS:
        entries.copy_(_mask_values(capture, name, entries.shape, generator))
    elif name == "alibi_slopes":
        entries.copy_(alibi_slopes(list(entries.shape)))
    else:
        values = torch.randn(entries.shape, generator=generator)
        entries.copy_(values > -0.5 if name == "mask" else values)
    return tensor.requires_grad_(
        name in DIFFERENTIABLE and name not in ("q", "k", "v") and record.requires_grad and tensor.is_floating_point()
    )


def rebuild(capture: CaptureFile, device: str) -> Call:
    """With the recorded strides and alignment. Tensors whose values were not stored get seeded random ones."""
    if unknown := [name for name in capture.record["options"] if name not in _OPTIONS]:
        raise ValueError(
            f"{capture.path} has the option {unknown[0]!r}, which this release lacks. Open it with the release that "
            "wrote it, or a later one"
        )
    _check_lists(capture)
    _check_mask(capture)
    _check_memory(capture, device)
    generator = torch.Generator().manual_seed(0)
    try:
        tensors = {name: _tensor(capture, name, record, device, generator) for name, record in capture.tensors.items()}
        if "grad_out" not in tensors:
            tensors["grad_out"] = torch.randn(_out_shape(capture), generator=generator).to(tensors["q"])
    except RuntimeError as error:
        raise ValueError(f"the tensors of {capture.path} cannot be made here: {first_line(error)}") from None
    q, k, v = (tensors.pop(name) for name in "qkv")
    grad_out, grad_lse = tensors.pop("grad_out"), tensors.pop("grad_lse", None)
    keywords: dict[str, Any] = {name: value for name, value in capture.record["options"].items() if name != "backend"}
    keywords = {"layout": None, "deterministic": False, **keywords, **tensors, "return_lse": True}
    keywords["mask"] = mask_in(keywords)
    return _Rerun(q, k, v, {name: x for name, x in keywords.items() if name not in MASK_ROWS}, grad_out, grad_lse)
