"""How the cpu backend's forward + backward scales: with packing, with threads and with length.

python benchmarks/cpu_scaling.py [packing] [threads] [memory]
"""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
import re
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import clearhead
from clearhead.cli.timing import Timer

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
SETTINGS = list(itertools.product(DTYPES, (64, 128), (False, True)))  # dtype, head size, causal
PACKS = {
    "short": [17, 250, 64, 131, 90, 33, 201, 128] * 4,
    "mixed": [700, 45, 1300, 260, 128, 911, 77, 675],
    "one long": [60] * 17 + [3076],
}
SHAPES = [(16, 128, 8), (4, 512, 8), (1, 2048, 8), (1, 8192, 1)]  # batch, length, heads
TOKENS = (16384, 32768, 65536)
TIMER = Timer("cpu", rounds=3, rest_ms=60)


def random_inputs(shape: tuple[int, ...], dtype: str) -> list[torch.Tensor]:
    """q, k, v and the output's gradient."""
    return [torch.randn(shape, dtype=DTYPES[dtype]) for _ in range(4)]


def step(tensors: list[torch.Tensor], **options: Any) -> None:
    q, k, v = (tensor.detach().requires_grad_() for tensor in tensors[:3])
    out = clearhead.attention(q, k, v, backend="cpu", **options)
    torch.autograd.grad(out, (q, k, v), tensors[3])


def time_ratio(numerator: Callable[[], None], denominator: Callable[[], None]) -> float:
    numerator()
    denominator()
    times = TIMER.compare({"numerator": numerator, "denominator": denominator})
    return times["numerator"] / times["denominator"]


def print_ratios(title: str, rows: dict[str, Callable[[str, int, bool], float]]) -> None:
    print(f"{title}, over fp32 and bf16, head sizes 64 and 128, causal and not")
    everything = []
    for name, measure in rows.items():
        ratios = [measure(*setting) for setting in SETTINGS]
        everything += ratios
        print(f"  {name:16}{statistics.geometric_mean(ratios):5.2f}  ({min(ratios):.2f} to {max(ratios):.2f})")
    print(f"  {'geometric mean':16}{statistics.geometric_mean(everything):5.2f}", flush=True)


def packed_over_separate(lengths: list[int], dtype: str, dim: int, causal: bool) -> float:
    tensors = random_inputs((sum(lengths), 8, dim), dtype)
    starts = torch.tensor([0, *itertools.accumulate(lengths)])
    sequences = [[part[None] for part in parts] for parts in zip(*(x.split(lengths) for x in tensors), strict=True)]

    def one_by_one() -> None:
        for sequence in sequences:
            step(sequence, layout="bshd", causal=causal)

    return time_ratio(partial(step, tensors, layout="thd", cu_seqlens_q=starts, causal=causal), one_by_one)


def two_thread_speedup(shape: tuple[int, int, int], dtype: str, dim: int, causal: bool) -> float:
    tensors = random_inputs((*shape, dim), dtype)

    def on_threads(count: int) -> None:
        torch.set_num_threads(count)
        step(tensors, layout="bshd", causal=causal)

    return time_ratio(partial(on_threads, 1), partial(on_threads, 2))


def resident_mib(field: str) -> float:
    """Linux only."""
    return int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) / 1024


def peak_growth_mib(tokens: int) -> float:
    options = {"layout": "bshd", "causal": True, "dropout": 0.1}
    step(random_inputs((1, 256, 2, 64), "bf16"), **options)  # loads the code and starts the threads
    tensors = random_inputs((1, tokens, 2, 64), "bf16")
    before = resident_mib("VmRSS")
    step(tensors, **options)
    return resident_mib("VmHWM") - before


def packing() -> None:
    rows = {name: partial(packed_over_separate, lengths) for name, lengths in PACKS.items()}
    print_ratios("Packed time / time one by one", dict(rows))


def threads() -> None:
    original = torch.get_num_threads()
    rows = {" x ".join(map(str, shape)): partial(two_thread_speedup, shape) for shape in SHAPES}
    print_ratios("Time on one thread / time on two", dict(rows))
    torch.set_num_threads(original)


def memory() -> None:
    print("Peak resident memory beyond the inputs: bf16, 2 heads of 64, causal, dropout 0.1")
    # A fresh process for each length, so that no freed memory is reused.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for tokens in TOKENS:
            print(f"  {tokens} tokens {pool.apply(peak_growth_mib, (tokens,)):7.1f} MiB", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (packing, threads, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"some of {', '.join(parts)} (default: all)")
    chosen = parser.parse_args().parts or list(parts)
    if unknown := [name for name in chosen if name not in parts]:
        parser.error(f"no part is named {unknown[0]!r}; choose from {', '.join(parts)}")
    for name in chosen:
        parts[name]()


if __name__ == "__main__":
    main()
