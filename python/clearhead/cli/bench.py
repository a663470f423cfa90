"""`clearhead bench`."""

from __future__ import annotations

import argparse
import json
import platform
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

import clearhead
from clearhead.cli import workloads
from clearhead.cli.contenders import PEERS, fa3_is_installed
from clearhead.cli.measure import OURS, Measurement, Settings, measure_all
from clearhead.cli.ratios import Table
from clearhead.cli.timing import Timer
from clearhead.cli.workloads import Workload

SUMMARY = "check Clearhead's results, then time it beside its peers, on the GPU if there is one"
REPORT_FORMAT = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("only", nargs="*", metavar="NAME", help="the cases or groups to run (default: all)")
    parser.add_argument(
        "--cases", type=Path, metavar="FILE", help="a JSON file of cases, in place of the built-in ones"
    )
    parser.add_argument("--backend", type=str.lower, help="force this backend; cpu also selects the CPU's cases")
    parser.add_argument(
        "--peers",
        type=str.lower,
        metavar="LIST",
        help="none, or some of cudnn,fa2,fa3 on a GPU and sdpa on a CPU (default: all)",
    )
    parser.add_argument("--rounds", type=int, default=5, help="timings of each call; the median counts (default: 5)")
    parser.add_argument("--output", type=Path, metavar="FILE", help="write a JSON report here")


def environment(device: str) -> dict[str, Any]:
    """The head of a report."""
    if device == "cuda":
        machine = {"gpu": torch.cuda.get_device_name(), "cudnn": torch.backends.cudnn.version()}
    else:
        machine = {"cpu": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"}
        machine["threads"] = torch.get_num_threads()
    return {"format": REPORT_FORMAT, **machine, "torch": str(torch.__version__), "clearhead": clearhead.__version__}


def write_report(path: Path, report: Mapping[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(report, indent=1) + "\n")


def recorded_fa3(gpu: str, cases: Sequence[Workload]) -> dict[str, dict[str, Any]]:
    """Only for the built-in cases, and only on the model of GPU that they were timed on."""
    record = json.loads((workloads.DATA / "fa3_recorded.json").read_text())
    built_in = workloads.gpu_workloads()
    names = [case.name for case in cases if gpu == record["gpu"] and case in built_in]
    return {name: record["cases"][name] | {"recorded": True} for name in names if name in record["cases"]}


def compare(cases: Sequence[Workload], settings: Settings, output: Path | None) -> dict[str, Measurement]:
    """Prints the table, and brings the report up to date after each case."""
    head = environment(settings.timer.device)
    results: dict[str, Measurement] = {}
    table, recorded = Table(cases, settings.peers), {}
    if "fa3" in settings.peers and not fa3_is_installed():
        recorded = recorded_fa3(head["gpu"], cases)
        settings = Settings(settings.timer, [peer for peer in settings.peers if peer != "fa3"], settings.backend)
    if output:
        write_report(output, head | {"cases": results})

    print(", ".join(f"{key} {value}" for key, value in head.items() if key != "format"), table.header(), sep="\n")
    for case, result in measure_all(cases, settings):
        results[case.name] = result | ({"fa3": recorded[case.name]} if case.name in recorded else {})
        print(table.row(case, results[case.name]), flush=True)
        if output:
            write_report(output, head | {"cases": results})
    print(table.summary(results))
    return results


def select(cases: Sequence[Workload], only: Sequence[str]) -> list[Workload]:
    known = list(dict.fromkeys([*(case.group for case in cases), *(case.name for case in cases)]))
    if unknown := [name for name in only if name not in known]:
        raise ValueError(f"no case or group is named {unknown[0]!r}; choose from {', '.join(known)}")
    return [case for case in cases if not only or case.name in only or case.group in only]


def exit_code(results: Mapping[str, Measurement]) -> int:
    return int(any("error" in result[OURS] for result in results.values()))


def run(arguments: argparse.Namespace) -> int:
    device = "cuda" if arguments.backend != "cpu" and torch.cuda.is_available() else "cpu"
    if arguments.rounds < 1:
        raise ValueError(f"--rounds is {arguments.rounds}; make it at least 1")
    peers = list(PEERS[device])
    if arguments.peers is not None:
        chosen = [] if arguments.peers == "none" else [name.strip() for name in arguments.peers.split(",")]
        if not set(chosen) <= set(peers):
            raise ValueError(f"--peers is {arguments.peers!r}; on {device}, give none or some of {','.join(peers)}")
        peers = [name for name in peers if name in chosen]
    if arguments.cases:
        cases = workloads.read_workloads(arguments.cases)
    else:
        cases = workloads.gpu_workloads() if device == "cuda" else workloads.cpu_workloads()
    settings = Settings(Timer(device, arguments.rounds), peers, arguments.backend)
    return exit_code(compare(select(cases, arguments.only), settings, arguments.output))
