"""With CLEARHEAD_CAPTURE=DIR, a pass that fails or turns finite inputs into NaN writes a file for `clearhead replay`.

The watch is a kernel registered over the operators' own, so it sees compiled calls too, and costs nothing when off.
"""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import functools
import itertools
import json
import logging
import os
import platform
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from clearhead._call import observers as _observers
from clearhead._call import operators as _operators
from clearhead._call import table
from clearhead._call.arguments import keywords_of
from clearhead._capture.file import (
    LISTED,
    MASK_OPTIONS,
    MASK_TENSORS,
    MOST_LISTED_VALUES,
    TENSORS,
    TensorRecord,
    write_capture,
)
from clearhead._capture.nan import inputs_are_finite, results_with_nan
from clearhead._derivatives import batching as _batching
from clearhead._explain import plan_of
from clearhead._versions import variables, versions

MOST_CAPTURES = 10  # of one process, so that a fault in every step cannot fill the disk

_PASSES = {"forward": table.FORWARD, "backward": table.BACKWARD}
_RESULTS = {"forward": ("out", "lse"), "backward": tuple(f"d{name}" for name in table.DIFFERENTIABLE)}

_log = logging.getLogger("clearhead")
_library = torch.library.Library("clearhead", "FRAGMENT")
_versions = functools.cache(versions)


@dataclasses.dataclass
class Settings:
    directory: Path | None  # None suspends the watch
    with_values: bool = False


settings = Settings(None)
_numbers = itertools.count(1)


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    directory, settings.directory = settings.directory, None
    try:
        yield
    finally:
        settings.directory = directory


def _rank() -> int:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    launched = (os.environ.get(name, "") for name in ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK"))
    return next((int(text) for text in launched if text.isdecimal()), 0)


class _Watch:
    """One pass. What a capture needs from the GPU is read before the launch, since a sticky error ends all reading."""

    def __init__(self, pass_name: str, arguments: dict[str, Any]) -> None:
        self.pass_name, self.arguments = pass_name, arguments
        self.device: torch.device = arguments["q"].device
        self.tensors: dict[str, Tensor] = {name: arguments[name] for name in TENSORS if arguments.get(name) is not None}
        self.listed: dict[str, list[int]] = {}
        self.plan: dict[str, Any] | None = None
        self.versions: dict[str, Any] = {}

    def run(self, launch: Callable[[], Any]) -> Any:
        kind = "earlier_error"
        try:
            self._prepare()
            kind = "error"
            results = launch()
            self._wait()
        except Exception as error:
            self._write(kind, str(error).strip() or repr(error))
            raise
        with contextlib.suppress(torch.OutOfMemoryError):  # looking must not end a step that fitted
            with_nan = results_with_nan(dict(zip(_RESULTS[self.pass_name], results, strict=False)))
            if with_nan and inputs_are_finite(self.arguments):
                self._write("nan", f"finite inputs gave NaN in {', '.join(with_nan)}")
        return results

    def _wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def _prepare(self) -> None:
        self.versions = _versions(self.device)
        with contextlib.suppress(ValueError, RuntimeError):  # the launch raises it again
            self.plan = json.loads(plan_of(self.arguments).to_json())
        # Those on the CPU first, in case earlier work has lost the GPU.
        for name, tensor in sorted(self.tensors.items(), key=lambda item: not item[1].is_cpu):
            is_listed = name in LISTED or name in MASK_TENSORS
            if is_listed and tensor.dtype in (torch.int32, torch.int64) and tensor.numel() <= MOST_LISTED_VALUES:
                self.listed[name] = tensor.flatten().tolist()
        self._wait()

    def _requires_grad(self, name: str) -> bool:
        return bool(self.arguments.get(f"with_{name}", self.tensors[name].requires_grad))

    def _record(self, kind: str, message: str, now: datetime.datetime) -> dict[str, Any]:
        arguments = self.arguments
        tensors = {
            name: vars(TensorRecord.of(tensor, self._requires_grad(name), self.listed.get(name)))
            for name, tensor in self.tensors.items()
        }
        block = {name: arguments[name] for name in MASK_OPTIONS if "mask_blocks" in tensors}
        return {
            "pass": self.pass_name,
            "failure": {"kind": kind, "message": message},
            "time": now.isoformat(timespec="seconds"),
            "rank": _rank(),
            "host": platform.node(),
            "versions": self.versions,
            "environment": variables(),
            "plan": self.plan,
            "planned_with": {name: arguments[name] for name in table.names_with("context")},
            "options": keywords_of(arguments) | block,
            "tensors": tensors,
        }

    def _write(self, kind: str, message: str) -> None:
        """Never raises, so that the user meets the pass's own error."""
        number, now = next(_numbers), datetime.datetime.now(datetime.UTC)
        if number > MOST_CAPTURES or settings.directory is None:
            return
        name = f"rank{_rank()}-{platform.node()}-{os.getpid()}-{now:%Y%m%dT%H%M%S}-{number}-{self.pass_name}"
        event = "met an error from earlier GPU work" if kind == "earlier_error" else "failed"
        summary = f"the {self.pass_name} {event}: {message.splitlines()[0].removeprefix('clearhead: ').rstrip('.')}."
        try:
            path = self._save(settings.directory / name, self._record(kind, message, now))
        except Exception as error:
            _log.warning("clearhead: %s No capture could be written: %s", summary, error)
            return
        last = f" This process writes no more than these {MOST_CAPTURES}." if number == MOST_CAPTURES else ""
        _log.warning("clearhead: %s%s Rerun it with: clearhead replay %s", summary, last, path)

    def _save(self, stem: Path, record: dict[str, Any]) -> Path:
        if settings.with_values:
            values = {name: tensor for name, tensor in self.tensors.items() if name not in self.listed}
            try:
                return write_capture(stem, record | {"stored": list(values)}, values)
            except (RuntimeError, OSError, MemoryError) as error:  # a lost GPU or a full disk
                record = record | {"values_lost": (str(error).strip() or repr(error)).splitlines()[0]}
        return write_capture(stem, record, {})


def _watch(pass_name: str, dispatch_key: str) -> None:
    operator = _PASSES[pass_name]
    kernel = torch.library.get_kernel(operator.overload, dispatch_key)

    def watched(keys: Any, *values: Any) -> Any:
        launch, arguments = functools.partial(kernel.call_boxed, keys, *values), operator.by_name(values)
        if settings.directory is None or (arguments["q"].is_cuda and _recording_a_graph()):
            return launch()
        return _Watch(pass_name, arguments).run(launch)

    _library.impl(pass_name, watched, dispatch_key, with_keyset=True)


def _recording_a_graph() -> bool:
    try:
        return torch.cuda.is_current_stream_capturing()
    except RuntimeError:  # the context is lost, which the watch will find and record
        return False


def start() -> None:
    """Called once, if CLEARHEAD_CAPTURE is set."""
    with_values = _operators.switch("CLEARHEAD_CAPTURE_VALUES", False)
    directory = Path(os.environ["CLEARHEAD_CAPTURE"].strip()).expanduser().absolute()
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(
            f"clearhead: CLEARHEAD_CAPTURE is '{directory}', which cannot be made ({error.strerror}). Name a directory."
        ) from None
    settings.directory, settings.with_values = directory, with_values
    _observers.observe_always()
    _batching.keep_calls_replayable()
    for pass_name, dispatch_key in itertools.product(_RESULTS, ("CPU", "CUDA")):
        _watch(pass_name, dispatch_key)
