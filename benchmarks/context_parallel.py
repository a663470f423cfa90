"""Times one rank's share of context-parallel attention on one GPU, and models 8 to 512 GPUs from it.

The rank believes that it is one of eight. Each of its transfers is a copy on the same GPU, so the times hold the
kernels, merging, reordering and host time, and no network. The network's speed is an assumption.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from report import parallel_tables
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

import clearhead
from clearhead import parallel
from clearhead.cli import bench, outputs, reports
from clearhead.parallel._all_to_all import stages_of

RANKS, RANK = 8, 3
HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128  # Llama 3 8B
HEAD_BYTES = 2 * HEAD_SIZE
TOKENS = (2048, 4096, 8192, 16384)  # on each GPU
GPUS = (8, 16, 32, 128, 512)
NODE = 8
METHODS = ("ring", "all_to_all")
FORWARD_SHARE = 1 / 3.5  # of the arithmetic of both passes


def milliseconds(attention: Callable[..., Tensor], tokens: int, heads: int, kv_heads: int) -> float:
    q, k, v = (
        torch.randn(1, tokens, count, HEAD_SIZE, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        for count in (heads, kv_heads, kv_heads)
    )
    grad_out, times = torch.randn_like(q), []
    for _ in range(6):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(2):
            torch.autograd.grad(attention(q, k, v, layout="bshd", causal=True), (q, k, v), grad_out)
        torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - began) / 2)
    return statistics.median(times[1:])


def measure(spare_multiprocessors: int) -> dict[str, dict[str, float]]:
    """For each number of tokens, the milliseconds of the ideal and of each method."""
    noise = torch.randn(max(TOKENS) * HEADS * HEAD_SIZE, device="cuda", dtype=torch.bfloat16)

    def copy(received: Tensor, *arguments: Any, **keywords: Any) -> Any:
        received.view(-1).copy_(noise[: received.numel()])
        return argparse.Namespace(wait=lambda: None)

    dist.init_process_group("fake", store=FakeStore(), rank=RANK, world_size=RANKS)
    options: dict[str, Any] = {"group": dist.group.WORLD, "spare_multiprocessors": spare_multiprocessors}
    times = {}
    with mock.patch.object(dist, "all_to_all_single", copy):
        for tokens in TOKENS:
            taken = {"ideal": milliseconds(clearhead.attention, RANKS * tokens, HEADS // RANKS, KV_HEADS // RANKS)}
            for method in METHODS:
                attention = functools.partial(parallel.attention, method=method, **options)
                taken[method] = milliseconds(attention, tokens, HEADS, KV_HEADS)
            times[str(tokens)] = {name: round(value, 4) for name, value in taken.items()}
    dist.destroy_process_group()
    return times


def modelled(method: str, gpus: int, tokens: int, compute: float, network: Mapping[str, float]) -> float:
    """Milliseconds for both passes, from those that they take without a network."""

    def transfer(heads: float, messages: int) -> float:
        speed = network["inside_node" if gpus <= NODE else "between_nodes"]
        return float(tokens * heads * HEAD_BYTES / speed / 1e6 + messages * network["latency"] / 1e3)

    forward, backward = compute * FORWARD_SHARE, compute * (1 - FORWARD_SHARE)
    if method == "ring":
        # Every step has a rank that needs both halves. The backward moves them again, and their gradients.
        keys = (gpus - 1) * transfer(2 * KV_HEADS, 1)
        return max(forward, keys) + max(backward, 2 * keys)
    kv_heads = max(KV_HEADS, gpus)
    stages = len(stages_of(HEADS // gpus, kv_heads // gpus))
    away = (gpus - 1) / gpus
    everything = transfer(away * 2 * (HEADS + kv_heads), 4 * stages)
    ends = transfer(away * 2 * (HEADS / stages + kv_heads / min(stages, kv_heads // gpus)), 4)  # which nothing hides
    return sum(ends + max(time, everything - ends) for time in (forward, backward))


def shares(
    method: str, tokens: int, times: Mapping[str, float], network: Mapping[str, float]
) -> Iterator[tuple[str, float]]:
    """Of perfect scaling, for each number of GPUs that the method can use."""
    for gpus in GPUS:
        ideal, measured = times["ideal"] * gpus / RANKS, times[method]
        # The ring's extra work comes with each step, and the all-to-all's once.
        compute = measured * gpus / RANKS if method == "ring" else measured + ideal * (1 - RANKS / gpus)
        if method == "ring" or HEADS % gpus == 0:
            yield str(gpus), round(ideal / modelled(method, gpus, tokens, compute, network), 4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inside-node", type=float, default=300, help="GB/s each way for a GPU, among 8")
    parser.add_argument("--between-nodes", type=float, default=40, help="GB/s each way for a GPU")
    parser.add_argument("--latency", type=float, default=30, help="microseconds for each transfer")
    parser.add_argument("--spare-multiprocessors", type=int, default=0)
    parser.add_argument("--output", type=Path, metavar="FILE", help="write a JSON report here")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    try:
        outputs.check(arguments)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    network = {name: getattr(arguments, name) for name in ("inside_node", "between_nodes", "latency")}
    times = measure(arguments.spare_multiprocessors)

    report = reports.head("context_parallel") | bench.environment("cuda")
    report |= {"spare_multiprocessors": arguments.spare_multiprocessors, "network": network, "ms": times}
    report["modelled_share"] = {
        method: {tokens: dict(shares(method, int(tokens), taken, network)) for tokens, taken in times.items()}
        for method in METHODS
    }
    print(f"On {report['gpu']}, forward + backward:", *parallel_tables(report), sep="\n\n")
    if arguments.output:
        reports.write_report(arguments.output, report)


if __name__ == "__main__":
    main()
