"""`clearhead replay`."""

from __future__ import annotations

import argparse
import functools
import math
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

import clearhead
from clearhead._capture.file import LENGTHS, LISTED, CaptureFile
from clearhead._verify.accuracy import Call, Expected
from clearhead._versions import versions
from clearhead.cli import backends, captured, isolation, pieces, reports, spelling
from clearhead.cli.backends import FAILED, NOT_TAKEN, RIGHT, Target, Trial

SUMMARY = "rerun a captured call, forward and backward, against float64"

_SHOWN_VALUES = 12
_SHOWN_LINES = 5  # of the faults: about the first, which the others mostly follow from
_DEFAULTS = (None, False, [-1, -1], "bottom_right")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    meaning = "a file that CLEARHEAD_CAPTURE wrote; of a directory of them, the earliest"
    parser.add_argument("file", type=reports.path, metavar="FILE", help=meaning)
    parser.add_argument(
        "--backend",
        type=spelling.words,
        action="extend",
        default=[],
        metavar="LIST",
        help="the backends to run, or all (default: the captured one if it is usable here, else the plan's)",
    )


def _earliest(directory: Path) -> Path:
    """Later failures often follow from the first. Names hold the time and a count, and a copy keeps them."""
    names = (re.search(r"-(\d{8}T\d{6})-(\d+)-\w+\.(json|zip)$", str(path)) for path in directory.iterdir())
    if not (found := sorted((name[1], int(name[2]), name.string) for name in names if name)):
        raise ValueError(f"{directory} holds no capture")
    print(f"Replaying {found[0][2]}, the earliest of {len(found)}.", file=sys.stderr)
    return Path(found[0][2])


def _captured_backend(capture: CaptureFile) -> str | None:
    name = (capture.record.get("plan") or {}).get("backend")
    return None if name is None else str(name)


def _description(capture: CaptureFile) -> Iterator[str]:
    record, backend = capture.record, _captured_backend(capture)
    on = f" on the {backend} backend" if backend else ""
    yield f"A {record['pass']}{on}, from rank {record.get('rank')} at {record.get('time')}"
    yield reports.listing(record["versions"])
    earlier = record["failure"].get("kind") == "earlier_error"
    message = record["failure"]["message"].removeprefix("clearhead: ").partition("\n")[0]
    yield f"{'The GPU had failed before the call' if earlier else 'Failure'}: {message}"
    yield ""
    for name, tensor in sorted(capture.tensors.items(), key=lambda item: item[0] in LISTED):
        layout = f"{tensor.shape}, strides {tensor.strides}"
        if tensor.values is not None:
            more = f", ... ({len(tensor.values)} entries)" if len(tensor.values) > _SHOWN_VALUES else ""
            layout = f"= {', '.join(map(str, tensor.values[:_SHOWN_VALUES]))}{more}"
        yield f"  {name:<14}{tensor.dtype} {layout}"
    options = {name: value for name, value in record["options"].items() if value not in _DEFAULTS or name == "scale"}
    yield f"  {reports.listing(options)}"


@functools.lru_cache(maxsize=1)  # the backends of one device follow each other
def _call(path: Path, device: str) -> Call:
    return captured.rebuild(CaptureFile(path), device)


@functools.lru_cache(maxsize=1)
def _expected(path: Path, device: str) -> Expected:
    return pieces.expected(_call(path, device))


def _attempt(task: tuple[Path, Target]) -> tuple[Trial, bool]:
    path, (backend, device) = task
    try:
        result = backends.trial(_call(path, device), backend, functools.partial(_expected, path, device))
    except RuntimeError as error:
        result = {"status": FAILED, "message": isolation.first_line(error)}
    return result, not isolation.device_is_lost(device)


def _plan(call: Call) -> clearhead.Plan:
    """With the lengths on the CPU, where they are checked."""
    lengths = {name: x.cpu() for name in LENGTHS if (x := call.keywords.get(name)) is not None}
    plan = call.plan(**lengths)
    if (table := call.keywords.get("page_table")) is not None and table.is_cuda:  # it must be where q is
        q, k, v = (torch.empty((), dtype=x.dtype).expand(x.shape) for x in (call.q, call.k, call.v))
        clearhead.explain(q, k, v, layout=call.keywords["layout"], page_table=table.cpu(), **lengths)
    return plan


def _conclusion(capture: CaptureFile) -> str:
    """For a replay that went right."""
    if capture.record["failure"].get("kind") == "earlier_error":
        return "The fault lies in earlier GPU work. Rerun the program with CUDA_LAUNCH_BLOCKING=1 to stop at it."
    if not capture.stored:
        return (
            "It does not fail here on random values. To replay the real ones, capture with CLEARHEAD_CAPTURE_VALUES=1."
        )
    return "It does not fail here, so look at what differs: the backend, the versions, the GPU or its free memory."


def _trial_lines(name: str, trial: Trial) -> Iterator[str]:
    yield f"{name}: {trial['status']}"
    for result, figures in trial.get("errors", {}).items():
        error = "NaN" if math.isnan(figures["error"]) else f"{figures['error']:.2g}"
        yield f"  {result:<10}error {error:<9}limit {figures['limit']:.2g}"
    for line in trial.get("message", "").splitlines()[:_SHOWN_LINES]:
        yield f"  {line}"


def _caveats(capture: CaptureFile) -> Iterator[str]:
    if lost := captured.lost_lists(capture):
        yield f"{', '.join(lost)} could not be read from the GPU, so lengths are even, and the rest 0."
    if captured.lost_mask(capture):
        yield "The capture lacks the Mask's lists, so random ones stand in. CLEARHEAD_CAPTURE_VALUES=1 stores them."
    if "values_lost" in capture.record:
        yield f"The values could not be stored: {capture.record['values_lost']}"
    yield f"Replayed with {'the stored' if capture.stored else 'random'} values."


def _replay(capture: CaptureFile, names: Sequence[str]) -> dict[str, Any]:
    if names:
        targets = backends.choose(names)[0]
        device = targets[0].device
    else:
        device = "cuda" if capture.tensors["q"].device != "cpu" and backends.survey(["reference-gpu"])[0] else "cpu"
        before = Target(_captured_backend(capture) or "", device)
        targets = [target for target in backends.survey([str(before)])[0] if target == before]
    found = {"versions": versions(torch.device(device))}
    call = _call(capture.path, device)
    try:
        plan = _plan(call)
    except (TypeError, ValueError) as error:
        return found | {"cause": str(error).removeprefix("clearhead: "), "notes": [], "backends": {}}
    targets = targets or [Target(plan.backend, device)]
    tasks = [(capture.path, target) for target in targets]
    trials = isolation.run_all(_attempt, tasks, {"status": FAILED, "message": isolation.DIED})
    return found | {"cause": None, "notes": plan.notes, "backends": dict(zip(map(str, targets), trials, strict=True))}


def run(arguments: argparse.Namespace) -> int:
    capture = CaptureFile(_earliest(arguments.file) if arguments.file.is_dir() else arguments.file)
    try:
        outcome = _replay(capture, arguments.backend)
    finally:
        _call.cache_clear()
        _expected.cache_clear()
    statuses = {trial["status"] for trial in outcome["backends"].values()}
    passed = statuses - {NOT_TAKEN} == {RIGHT}

    lines = [*_description(capture), ""]
    if outcome["cause"]:
        lines.append(f"Cause: {outcome['cause']}")
    else:
        lines += [*_caveats(capture), *(f"Note: {note}" for note in outcome["notes"])]
        lines += [line for name, trial in outcome["backends"].items() for line in _trial_lines(name, trial)]
    if passed:
        lines += ["", _conclusion(capture)]
    report = reports.head("replay") | {"passed": passed, "stored_values": bool(capture.stored)} | outcome
    reports.deliver(report | {"capture": capture.record}, "\n".join(lines), arguments)
    return 0 if passed else 1
