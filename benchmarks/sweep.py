"""Looks for cliffs beside cuDNN and FA2: over head sizes, groups of heads, awkward lengths and skewed packs."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
from report import over_larger_heads, verdict_on_heads

from clearhead.cli import bench
from clearhead.cli.measure import Settings
from clearhead.cli.ratios import ratio
from clearhead.cli.timing import Timer
from clearhead.cli.workloads import Workload

CLIFF = 1 / 1.05
PEERS = ("cudnn", "fa2")


def points() -> list[Workload]:
    def point(group: str, label: object, **fields: Any) -> Workload:
        fields = {"heads": 16, "dim": 128, "causal": True} | fields
        return Workload(name=f"{group}-{label}", group=group, **fields)

    def filled(seq: int) -> dict[str, int]:
        return {"seq": seq, "batch": max(1, min(256, 16384 // seq))}

    packs = {
        "one-long": [8000] + [20] * 400,
        "halving": [8192 >> shift for shift in range(14)],
        "rising": list(range(1, 1000, 31)),
        "tiny": [1 + index * 7 % 31 for index in range(500)],
        "past-a-tile": [129, 130] * 60,
    }
    return [
        *(point("size", dim, batch=4, seq=2048, dim=dim) for dim in range(8, 257, 8)),
        *(point("group", size, batch=1, seq=4096, heads=8 * size, kv_heads=8) for size in range(1, 17)),
        *(point("causal", seq, **filled(seq)) for seq in (1, 7, 33, 64, 129, 256, 577, 2049, 3000, 8191)),
        point("causal", 32768, batch=1, seq=32768, heads=8),
        *(point("full-d64", seq, **filled(seq), dim=64, causal=False) for seq in (16, 50, 128, 197, 577, 1500)),
        *(point("full-d128", seq, **filled(seq), causal=False) for seq in (257, 3000)),
        *(point("small", seq, batch=1, seq=seq, heads=12, dim=64) for seq in (1, 128, 512)),
        *(point("batch", batch, batch=batch, seq=1024, heads=8) for batch in (1, 3, 33)),
        *(point("heads", heads, batch=1, seq=4096, heads=heads) for heads in (1, 5, 40)),
        *(point("grouped", f"{h}-{kv}", batch=1, seq=2048, heads=h, kv_heads=kv) for h, kv in ((32, 1), (28, 4))),
        *(point("dropout", dim, batch=16, seq=577, dim=dim, dropout=0.1) for dim in (64, 256)),
        *(point("pack", label, lengths=lengths) for label, lengths in packs.items()),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", metavar="NAME", help="the points or groups to run (default: all)")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="with no name, none (default: both)")
    parser.add_argument("--output", type=Path, metavar="FILE", help="write a JSON report here")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU; `clearhead bench` times the CPU")
    try:
        cases = bench.select(points(), arguments.only)
    except ValueError as error:
        parser.error(str(error))
    settings = Settings(Timer("cuda", rounds=3, rest_ms=8), arguments.peers)
    report = bench.run_cases(cases, settings, arguments.output)
    results = report["cases"]
    behind = [f"{name} ({value:.2f})" for name, result in results.items() if (value := ratio(result) or 1) < CLIFF]
    print(f"{len(behind)} of {len(results)} points are more than 5% behind the faster peer.", *behind)
    if over_larger_heads(report):
        print(verdict_on_heads(report))
    return bench.exit_code(results)


if __name__ == "__main__":
    sys.exit(main())
