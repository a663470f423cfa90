"""Has the peers compile their kernels and build their plans, which takes cores and leaves the GPU nearly idle."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import multiprocessing
import os
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import TypeVar

import torch

from clearhead.cli import contenders, isolation
from clearhead.cli.contenders import PEERS, is_installed
from clearhead.cli.measure import passes
from clearhead.cli.workloads import Inputs, Workload

Task = TypeVar("Task")
Result = TypeVar("Result")

DEVICE = "cuda"


def import_if_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None and bool(importlib.import_module(module))


def elsewhere(function: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Result | None]:
    """Gives each task a process, and None for a result if it fails.

    Only the caches on disk outlast those processes, so no peer keeps what it tuned on a busy GPU.
    """

    def run(task: Task) -> Result | None:
        try:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                return process.submit(function, task).result()
        except Exception as error:  # a peer's compiler has exceptions of its own
            print(f"A warm-up failed: {isolation.first_line(error)}", flush=True)
            return None

    with ThreadPoolExecutor(max(len(tasks), 1)) as threads:
        return list(threads.map(run, tasks))


def _run_once(peer: str, case: Workload) -> None:
    x = case.make_inputs(DEVICE)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # SDPA warns of each kernel that it passes over
        passes(lambda: PEERS[DEVICE][peer](case, x), (x.q, x.k, x.v), x.grad)


def rehearse(cases: Sequence[Workload], peers: Sequence[str]) -> None:
    """Runs each peer once on each case, for what it keeps in this process."""
    for case in cases:
        for peer in filter(is_installed, peers):
            with contextlib.suppress(Exception):  # the benchmark meets the same failure, and reports it
                _run_once(peer, case)
        torch.cuda.empty_cache()


def _try_fa4(case: Workload) -> tuple[str, bool]:
    try:
        _run_once("fa4", case)
    except Exception as error:
        return isolation.first_line(error), not isolation.device_is_lost(DEVICE)
    finally:
        with contextlib.suppress(RuntimeError):
            torch.cuda.empty_cache()
    return "", True


def _failures_of_fa4(cases: Sequence[Workload]) -> list[str]:
    return list(isolation.run_all(_try_fa4, cases, isolation.DIED))


def compile_fa4(cases: Sequence[Workload]) -> None:
    """Fills FlashAttention-4's cache. Where it fails it is not run again, since it may take the CUDA context along."""
    if not is_installed("fa4"):
        return
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
    cases = [case for case in cases if not case.dropout]
    size = -(-len(cases) // max((os.cpu_count() or 1) // 2, 1))
    lots = [cases[first : first + size] for first in range(0, len(cases), size)]  # neighbours share kernels
    failures = {
        case.name: failure
        for lot, outcomes in zip(lots, elsewhere(_failures_of_fa4, lots), strict=True)
        for case, failure in zip(lot, outcomes or [isolation.DIED] * len(lot), strict=True)
    }

    def where_it_ran(case: Workload, x: Inputs) -> torch.Tensor:
        if failure := failures.get(case.name):
            raise RuntimeError(failure)
        return contenders.fa4(case, x)

    PEERS[DEVICE]["fa4"] = where_it_ran
