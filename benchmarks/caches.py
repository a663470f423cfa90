"""Times generation over a paged cache, with and without row invariance, and what that invariance costs training."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import itertools
import random
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import clearhead
from clearhead._verify.accuracy import Call
from clearhead._versions import variables
from clearhead.cli import bench, measure, reports
from clearhead.cli.contenders import keywords_of, ours
from clearhead.cli.measure import OURS, WRONG_RESULT, Measurement
from clearhead.cli.outputs import Draft
from clearhead.cli.ratios import totals
from clearhead.cli.timing import Timer
from clearhead.cli.workloads import Inputs, Workload, gpu_workloads

DEVICE = "cuda"
PAGE = 16
BYTES_PER_MS = 3.0e9  # what a large copy moves on an H100
INVARIANT = "clearhead-deterministic"
UNPAGED = "clearhead-unpaged"
TRAINING = ("llama3-8b", "packed-docs")


@dataclasses.dataclass(frozen=True)
class CacheCase:
    """In bf16 and causal, with pages in random order."""

    name: str
    queries: Sequence[int]
    keys: Sequence[int]  # the new tokens included
    fa3_ms: float  # recorded on an H100, with FlashAttention-3 at 0251105a
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128

    @property
    def decodes(self) -> bool:
        return max(self.queries) <= 8

    def floor_ms(self) -> float:
        """The time to read the keys and values once."""
        return 2 * sum(self.keys) * self.kv_heads * self.dim * torch.bfloat16.itemsize / BYTES_PER_MS

    def make_arguments(self, device: str) -> dict[str, Any]:
        counts = [-(-length // PAGE) for length in self.keys]
        rows = torch.randperm(sum(counts), dtype=torch.int32).split(counts)
        normal = functools.partial(torch.randn, device=device, dtype=torch.bfloat16)
        return {
            "q": normal(sum(self.queries), self.heads, self.dim),
            "k": normal(sum(counts), PAGE, self.kv_heads, self.dim),
            "v": normal(sum(counts), PAGE, self.kv_heads, self.dim),
            "layout": "thd",
            "causal": True,
            "cu_seqlens_q": starts(self.queries, device),
            "lengths_kv": torch.tensor(self.keys, dtype=torch.int32, device=device),
            "page_table": torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True).to(device),
        }


def starts(lengths: Sequence[int], device: str | torch.device) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def skewed(count: int, seed: int) -> list[int]:
    """Mostly one or two thousand tokens, and a few of ten times that."""
    draw = random.Random(seed)
    return [min(32768, 16 + int(draw.lognormvariate(7.2, 1.0))) for _ in range(count)]


CASES = [
    CacheCase("decode-64x4k", [1] * 64, [4096] * 64, 0.3568),
    CacheCase("decode-256x512", [1] * 256, [512] * 256, 0.2003),
    CacheCase("decode-4x16k", [1] * 4, [16384] * 4, 0.0998),
    CacheCase("decode-1x128k", [1], [131072], 0.1880),
    CacheCase("decode-skewed", [1] * 128, skewed(128, 1), 0.3615),
    CacheCase("decode-28-heads", [1] * 48, skewed(48, 2), 0.1073, heads=28, kv_heads=4),
    CacheCase("decode-d64", [1] * 64, skewed(64, 3), 0.1473, heads=64, dim=64),
    CacheCase("speculate-4", [4] * 32, skewed(32, 4), 0.1059),
    CacheCase("prefill-4x4k", [4096] * 4, [4096] * 4, 0.9252),
    CacheCase("prefill-with-decode", [2048] + [1] * 96, [8192, *skewed(96, 5)], 0.7149),
]


def unpaged(case: CacheCase, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The same keys and values, packed."""
    rows = list(zip(arguments["page_table"], case.keys, strict=True))
    packed = {
        name: torch.cat([arguments[name][row[: -(-length // PAGE)]].flatten(0, 1)[:length] for row, length in rows])
        for name in ("k", "v")
    }
    bounds = starts(case.keys, arguments["q"].device)
    return {**arguments, **packed, "cu_seqlens_kv": bounds, "lengths_kv": None, "page_table": None}


def faults(case: CacheCase, arguments: Mapping[str, Any], out: Tensor) -> list[str]:
    """Holds one key head's last rows, in the first, the longest and the last sequence, to the accuracy rule."""
    found = [] if out.isfinite().all() else ["out: not finite"]
    group, longest = case.heads // case.kv_heads, case.keys.index(max(case.keys))
    for sequence, head in {0: 0, longest: case.kv_heads // 2, len(case.keys) - 1: case.kv_heads - 1}.items():
        end = sum(case.queries[: sequence + 1])
        rows = None, slice(end - min(case.queries[sequence], 64), end), slice(head * group, (head + 1) * group)
        k, v = (arguments[name][:, :, head : head + 1] for name in ("k", "v"))
        keywords = {name: arguments[name][sequence : sequence + 1] for name in ("page_table", "lengths_kv")}
        call = Call(arguments["q"][rows], k, v, keywords | {"layout": "bshd", "causal": True}, out.new_empty(0))
        found += [f"in a sample of sequence {sequence}: {fault}" for fault in call.faults({"out": out[rows]})]
    return found


class Entrants:
    """One case's calls: checked, warmed up and ready to be timed."""

    def __init__(self, case: CacheCase, backend: str | None = None, device: str = DEVICE) -> None:
        arguments = case.make_arguments(device) | {"backend": backend}
        contenders: dict[str, dict[str, Any]] = {OURS: arguments, INVARIANT: arguments | {"deterministic": True}}
        if min(case.queries) > 8:
            contenders[UNPAGED] = unpaged(case, arguments)
        self.results: Measurement = {}
        self.calls: dict[str, Callable[[], Any]] = {}
        for name, keywords in contenders.items():
            call = functools.partial(clearhead.attention, **keywords)
            self.results[name] = {"backend": clearhead.explain(**keywords).backend}
            if wrong := faults(case, arguments, call()):
                self.results[name]["error"] = f"{WRONG_RESULT} " + "\n".join(wrong)
            else:
                self.calls[name] = call


def training_field(name: str, backend: str | None = None) -> measure.Field:
    """A built-in case, without and with `deterministic`."""
    [case] = bench.select(gpu_workloads(), [name])
    x = case.make_inputs(DEVICE)

    def invariant(shape: Workload, inputs: Inputs) -> Tensor:
        return ours(dataclasses.replace(shape, deterministic=True), inputs, backend=backend)

    plan = functools.partial(clearhead.explain, x.q, x.k, x.v, **keywords_of(case, x), backend=backend)
    return measure.Field(case, x, {OURS: functools.partial(ours, backend=backend), INVARIANT: invariant}, plan)


def time_all(
    entrants: Mapping[str, Entrants], training: Mapping[str, measure.Field], timer: Timer, output: Path | None
) -> reports.Report:
    """A report of `clearhead bench` with forwards alone, and two more keys. It is saved after each case."""
    report: reports.Report = reports.head("bench") | bench.environment(DEVICE)
    report |= {"complete": False, "environment": variables()}
    report |= {"cases": {}, "details": {}, "floor_ms": {}, "training_ms": {}}
    with Draft(output) as draft:
        for case in (case for case in CASES if case.name in entrants):
            result, rounds = entrants[case.name].results, timer.each_round(entrants[case.name].calls)
            for name, times in rounds.items():
                result[name]["forward_ms"] = round(statistics.median(times), 4)
            if "H100" in report["gpu"]:
                result["fa3"] = {"forward_ms": case.fa3_ms, "recorded": True}
            report["cases"][case.name] = result
            report["details"][case.name] = {
                name: {"forward_ms": [round(time, 4) for time in times]} for name, times in rounds.items()
            }
            if case.decodes:
                report["floor_ms"][case.name] = round(case.floor_ms(), 4)
            outcomes = {name: entry.get("forward_ms", entry.get("error")) for name, entry in result.items()}
            print(
                f"{case.name:20}", reports.listing(outcomes | {"floor": report["floor_ms"].get(case.name)}), flush=True
            )
            draft.save(report)
        for name, field in training.items():
            report["training_ms"][name] = {who: round(time, 4) for who, time in totals(field.time(timer)).items()}
            print(f"{name:20}", reports.listing(report["training_ms"][name]), flush=True)
        report["complete"] = True
        draft.finish(report, failed=False)
    return report


def main() -> int:
    names = [*(case.name for case in CASES), *TRAINING]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", metavar="NAME", help=f"some of {', '.join(names)} (default: all)")
    parser.add_argument("--backend", choices=("hopper", "ampere"), help="force this backend")
    parser.add_argument("--output", type=Path, metavar="FILE", help="write a JSON report here")
    arguments = parser.parse_args()
    if unknown := set(arguments.only) - set(names):
        parser.error(f"no case is named {unknown.pop()!r}; choose from {', '.join(names)}")
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU; `clearhead bench` times the CPU")
    wanted = arguments.only or names

    entrants = {case.name: Entrants(case, arguments.backend) for case in CASES if case.name in wanted}
    training = {name: training_field(name, arguments.backend) for name in TRAINING if name in wanted}
    time_all(entrants, training, Timer(DEVICE), arguments.output)
    results = [x.results for x in entrants.values()] + [x.results for x in training.values()]
    errors = [entry["error"] for result in results for entry in result.values() if "error" in entry]
    for error in errors:
        print(error, file=sys.stderr)
    return int(bool(errors))


if __name__ == "__main__":
    sys.exit(main())
