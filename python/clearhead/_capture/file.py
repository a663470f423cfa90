"""The capture format: a JSON record, alone or in a ZIP archive beside the raw bytes of its tensors.

A capture may come from anyone, so reading one runs nothing and allocates nothing that has not been checked.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from clearhead import _json
from clearhead._call import table
from clearhead._files import atomic_writer
from clearhead._masks.lists import ROWS as MASK_ROWS

FORMAT = 1
RECORD = "capture.json"
LARGEST_RECORD = 64 * 2**20
MOST_LISTED_VALUES = 2**20 + 1  # of one tensor, so that all such lists fit in a record

LENGTHS = ("cu_seqlens_q", "cu_seqlens_kv", "lengths_q", "lengths_kv")
LISTED = table.names_with("integers")  # the tensors whose values are always in the record
MASK_TENSORS = tuple(name for name in MASK_ROWS if name in table.TENSORS)  # listed too, since they steer the kernels
MASK_OPTIONS = tuple(name for name in MASK_ROWS if name not in table.TENSORS)
TENSORS = (*table.TENSORS, "grad_out", "grad_lse")

_DTYPES = {str(value).removeprefix("torch."): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_ALIGNMENT = 256


def without_repeats(tensor: Tensor) -> Tensor:
    """An expanded dimension, cut to its one stored entry."""
    for axis, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.shape[axis] > 1:
            tensor = tensor.narrow(axis, 0, 1)
    return tensor


@dataclasses.dataclass(frozen=True)
class TensorRecord:
    """Enough to lay a tensor out in memory as it was."""

    dtype: str
    shape: list[int]
    strides: list[int]
    device: str
    misalignment: int  # in elements, from a multiple of 256 bytes
    requires_grad: bool
    values: list[int] | None = None

    @classmethod
    def of(cls, tensor: Tensor, requires_grad: bool, values: list[int] | None) -> TensorRecord:
        dtype, misalignment = str(tensor.dtype).removeprefix("torch."), tensor.data_ptr() % _ALIGNMENT
        layout = list(tensor.shape), list(tensor.stride()), str(tensor.device)
        return cls(dtype, *layout, misalignment // tensor.itemsize, requires_grad, values)

    @property
    def entries(self) -> int:
        return math.prod(self.shape)

    @property
    def stored_entries(self) -> int:
        sizes = (min(size, 1) if stride == 0 else size for size, stride in zip(self.shape, self.strides, strict=True))
        return math.prod(sizes)

    @property
    def stored_bytes(self) -> int:
        return self.stored_entries * _DTYPES[self.dtype].itemsize

    @property
    def memory_bytes(self) -> int:
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (self.misalignment + (last + 1 if all(self.shape) else 0)) * _DTYPES[self.dtype].itemsize

    def empty(self, device: str) -> Tensor:
        memory = torch.empty(self.memory_bytes, dtype=torch.uint8, device=device).view(_DTYPES[self.dtype])
        return memory.as_strided(self.shape, self.strides, self.misalignment)


def _raw_bytes(tensor: Tensor) -> bytearray:
    flat = without_repeats(tensor.detach()).reshape(-1).contiguous()
    data = bytearray(flat.nbytes)
    if data:
        torch.frombuffer(data, dtype=flat.dtype).copy_(flat)
    return data


def write_capture(stem: Path, record: Mapping[str, Any], values: Mapping[str, Tensor]) -> Path:
    path = stem.with_name(stem.name + (".zip" if values else ".json"))
    text = json.dumps({"kind": "capture", "format": FORMAT, **record}) + "\n"
    with atomic_writer(path) as file:
        if not values:
            file.write(text.encode())
            return path
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr(RECORD, text)
            for name, tensor in values.items():
                archive.writestr(f"{name}.bin", _raw_bytes(tensor))
    return path


def _is_list_of_integers(value: Any, least: int) -> bool:
    return isinstance(value, list) and all(type(entry) is int and least <= entry < 2**63 for entry in value)


class CaptureFile:
    """Raises ValueError, naming the file and the fault, on anything but a whole capture."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            self._is_archive = file.read(2) == b"PK"
        self.record = self._read_record()
        self._require("pass", self.record.get("pass") in ("forward", "backward"))
        for key in ("failure", "options", "tensors", "versions"):
            self._require(key, isinstance(self.record.get(key), dict))
        self._require("failure.message", isinstance(self.record["failure"].get("message"), str))
        self._require("plan", isinstance(self.record.get("plan"), dict | None))
        self.tensors = {name: self._tensor_record(name, entry) for name, entry in self.record["tensors"].items()}
        for name in "qkv":
            self._require(f"tensors.{name}", name in self.tensors)
        self.stored = self._stored_tensors() if self._is_archive else []

    def read_values(self, name: str, into: Tensor) -> None:
        with self._archive() as archive:
            data = bytearray(archive.read(f"{name}.bin"))
        target = without_repeats(into)
        if data:
            values = torch.frombuffer(data, dtype=torch.uint8 if target.dtype == torch.bool else target.dtype)
            target.copy_(values.view(target.shape))

    def _damaged(self, fault: object) -> ValueError:
        return ValueError(f"{self.path} is damaged: {fault}. Copy it again from where it was written")

    def _require(self, key: str, holds: bool) -> None:
        if not holds:
            raise self._damaged(f"its {key} is missing or invalid")

    @contextlib.contextmanager
    def _archive(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self.path) as archive:
                yield archive
        except (zipfile.BadZipFile, zlib.error, KeyError, EOFError, RuntimeError, OSError, UnicodeError) as error:
            raise self._damaged(f"the archive is cut short or altered ({error})") from None

    def _read_record(self) -> dict[str, Any]:
        with contextlib.ExitStack() as stack:
            source = stack.enter_context(self._archive()).open(RECORD) if self._is_archive else self.path.open("rb")
            text = stack.enter_context(source).read(LARGEST_RECORD + 1)
        if len(text) > LARGEST_RECORD:
            raise ValueError(f"{self.path} is too large: a capture's record has at most {LARGEST_RECORD >> 20} MiB")
        try:
            record = _json.parse(text)
        except ValueError as error:
            raise ValueError(f"{self.path} is damaged, or is no capture: it {error}") from None
        if not isinstance(record, dict) or record.get("kind") != "capture":
            raise ValueError(f"{self.path} is no capture. Give a file that CLEARHEAD_CAPTURE wrote")
        if record.get("format") != FORMAT:
            raise ValueError(
                f"{self.path} has format {record.get('format')!r}; this release reads format {FORMAT}. "
                "Open it with the release that wrote it, or a later one"
            )
        return record

    def _tensor_record(self, name: str, entry: Any) -> TensorRecord:
        where = f"tensors.{name}"
        self._require(where, name in TENSORS and isinstance(entry, dict))
        fields: dict[str, Any] = {field.name: entry.get(field.name) for field in dataclasses.fields(TensorRecord)}
        record = TensorRecord(**fields)
        self._require(f"{where}.dtype", isinstance(record.dtype, str) and record.dtype in _DTYPES)
        self._require(f"{where}.shape", _is_list_of_integers(record.shape, 0) and len(record.shape) <= 8)
        valid = _is_list_of_integers(record.strides, 0) and len(record.strides) == len(record.shape)
        self._require(f"{where}.strides", valid)
        self._require(f"{where}.device", isinstance(record.device, str))
        self._require(f"{where}.misalignment", type(record.misalignment) is int and 0 <= record.misalignment < 256)
        self._require(f"{where}.requires_grad", isinstance(record.requires_grad, bool))
        if record.values is not None:
            valid = _is_list_of_integers(record.values, -(2**31 if record.dtype == "int32" else 2**63))
            valid = valid and (record.dtype != "int32" or max(record.values, default=0) < 2**31)
            self._require(f"{where}.values", valid and len(record.values) == record.entries)
        return record

    def _stored_tensors(self) -> list[str]:
        with self._archive() as archive:
            sizes = {member.filename: member.file_size for member in archive.infolist()}
        names = self.record.get("stored")
        self._require("stored", isinstance(names, list) and all(name in list(self.tensors) for name in names))
        for name in self.record["stored"]:
            size, expected = sizes.get(f"{name}.bin", 0), self.tensors[name].stored_bytes
            if size != expected or f"{name}.bin" not in sizes:
                raise self._damaged(f"{name}.bin has {size} bytes, and its shape needs {expected}")
        return list(self.record["stored"])
