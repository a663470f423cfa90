"""Times a tangent beside the forward and jvp-flash-attention, and a gradient penalty beside SDPA's math kernel."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import importlib
import importlib.metadata
import importlib.util
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

import clearhead
from clearhead.cli import bench, reports
from clearhead.cli.outputs import Draft
from clearhead.cli.timing import Timer

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
Tensors = Sequence[Tensor]
PEER = "jvp_flash_attention"
LARGEST_ERROR = 0.03  # of the norm; rounding to bfloat16 takes about a third of it


@dataclasses.dataclass(frozen=True)
class Case:
    dim: int
    causal: bool = False
    batch: int = 4
    tokens: int = 4096
    heads: int = 16
    dtype: str = "bfloat16"
    padding: str | None = None  # a "mask" or a "bias" that hides each sequence's last 100 keys
    backend: str | None = None
    with_peers: bool = True

    def draw(self, device: str) -> list[Tensor]:
        """Three tensors [batch, heads, tokens, dim], the only layout that jvp-flash-attention takes without a copy."""
        shape = (self.batch, self.heads, self.tokens, self.dim)
        return [torch.randn(shape, device=device, dtype=getattr(torch, self.dtype)) for _ in range(3)]

    def ours(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        padding: dict[str, Any] = {self.padding: padding_of(self, q.device, q.dtype)} if self.padding else {}
        out: Tensor = clearhead.attention(q, k, v, layout="bhsd", causal=self.causal, backend=self.backend, **padding)
        return out

    def math(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        padding = padding_of(self, q.device, q.dtype) if self.padding else None
        with sdpa_kernel(SDPBackend.MATH):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, padding, is_causal=self.causal)

    def peer(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out: Tensor = importlib.import_module(f"{PEER}.jvp_attention").JVPAttn.fwd_dual(q, k, v, causal=self.causal)
        return out


@functools.cache
def padding_of(case: Case, device: torch.device, dtype: torch.dtype) -> Tensor:
    keeps = torch.arange(case.tokens, device=device)[None] < case.tokens - 100
    return keeps if case.padding == "mask" else keeps.to(dtype).log()


CASES = {
    "cuda": {
        "d64": Case(64),
        "d64-causal": Case(64, causal=True),
        "d128": Case(128),
        "d128-causal": Case(128, causal=True),
        "d128-mask": Case(128, padding="mask", with_peers=False),
        "d128-bias": Case(128, padding="bias", with_peers=False),
        "d128-ampere": Case(128, backend="ampere", with_peers=False),
        "d256": Case(256, batch=2, with_peers=False),
        "d64-float32": Case(64, batch=1, dtype="float32", with_peers=False),
    },
    "cpu": {
        "d64": Case(64, batch=1, tokens=1024, heads=4, dtype="float32"),
        "d64-causal": Case(64, causal=True, batch=1, tokens=1024, heads=4, dtype="float32"),
    },
}
LONG = Case(128, causal=True, batch=1, tokens=65_536)


def tangent(attend: Attend, inputs: Tensors, directions: Tensors) -> Tensors:
    """The output and its tangent."""
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(attend(*map(forward_ad.make_dual, inputs, directions))))  # type: ignore[arg-type]


def penalty(attend: Attend, inputs: Tensors) -> Tensors:
    """The gradients of the squared norm of a loss's gradients. As in a network, grad_out depends on the output."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = attend(*leaves)
    gradients = torch.autograd.grad(out, leaves, out, create_graph=True)
    return torch.autograd.grad(gradients, leaves, [x.detach() for x in gradients])


def penalty_by_sequence(attend: Attend, inputs: Tensors) -> Tensors:
    """Returns the last sequence's. The math kernel needs over 10 GiB for each, and one fills a GPU."""
    return [penalty(attend, sequence) for sequence in zip(*(x.split(1) for x in inputs), strict=True)][-1]


def error_of(results: Tensors, exact: Tensors) -> float:
    """The largest of the results' relative errors, in the last head of the last sequence."""
    errors = [float((x[-1:, -1:] - right).norm() / right.norm()) for x, right in zip(results, exact, strict=True)]
    return float(f"{torch.tensor(errors).max():.3g}")


def wall_ms(call: Callable[[], Any], device: str) -> float:
    """For a call that has run before, and is so slow that one more is enough."""
    wait = torch.cuda.synchronize if device == "cuda" else torch.cpu.synchronize
    wait()
    began = time.perf_counter()
    call()
    wait()
    return 1000 * (time.perf_counter() - began)


def measure(case: Case, timer: Timer) -> dict[str, Any]:
    inputs, directions = case.draw(timer.device), case.draw(timer.device)
    quick: dict[str, Callable[[], Any]] = {
        "forward": functools.partial(case.ours, *inputs),
        "tangent": functools.partial(tangent, case.ours, inputs, directions),
        "penalty": functools.partial(penalty, case.ours, inputs),
    }
    slow: dict[str, Callable[[], Any]] = {}
    if case.with_peers:
        slow["math_penalty"] = functools.partial(penalty_by_sequence, case.math, inputs)
        if timer.device == "cpu":
            slow["math_tangent"] = functools.partial(tangent, case.math, inputs, directions)
        elif importlib.util.find_spec(PEER):
            quick["peer_tangent"] = functools.partial(tangent, case.peer, inputs, directions)

    sample, its_directions = ([x[-1:, -1:].double() for x in tensors] for tensors in (inputs, directions))
    exact = {"tangent": tangent(case.math, sample, its_directions), "penalty": penalty(case.math, sample)}
    errors = {
        name: error_of(call(), exact[name.rpartition("_")[2]])
        for name, call in (quick | slow).items()
        if name != "forward"
    }
    quick["forward"]()
    times = timer.compare(quick) | {name: wall_ms(call, timer.device) for name, call in slow.items()}
    return {
        "case": dataclasses.asdict(case),
        "ms": {name: round(ms, 4) for name, ms in times.items()},
        "errors": errors,
    }


def measure_long() -> dict[str, Any]:
    """The peak of a penalty, with its inputs."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    is_finite = all(bool(x.isfinite().all()) for x in penalty(LONG.ours, LONG.draw("cuda")))
    peak = torch.cuda.max_memory_allocated() - before
    return {"case": dataclasses.asdict(LONG), "peak_bytes": peak, "finite": is_finite}


def measure_all(timer: Timer, output: Path | None) -> bool:
    """Returns whether all of Clearhead's results were right. The report is saved after each case."""
    report: reports.Report = reports.head("derivatives") | bench.environment(timer.device) | {"cases": {}}
    if importlib.util.find_spec(PEER):
        report["jvp_flash_attention"] = importlib.metadata.version(PEER)
    torch.manual_seed(0)
    with Draft(output) as draft:
        for name, case in CASES[timer.device].items():
            result = report["cases"][name] = measure(case, timer)
            print(
                f"{name:12} ms: {reports.listing(result['ms'])}; errors: {reports.listing(result['errors'])}",
                flush=True,
            )
            draft.save(report)
        right = all(
            x["errors"][kind] <= LARGEST_ERROR for x in report["cases"].values() for kind in ("tangent", "penalty")
        )
        if timer.device == "cuda":
            report["long"] = measure_long()
            print(f"a penalty over {LONG.tokens} tokens takes {reports.size_text(report['long']['peak_bytes'])}")
            right &= report["long"]["finite"]
        draft.finish(report, failed=not right)
    return right


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=CASES, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--output", type=Path, metavar="FILE", help="write a JSON report here")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA GPU; use --device cpu")
    if measure_all(Timer(arguments.device, rounds=3), arguments.output):
        return 0
    print(f"a result of Clearhead's is wrong by more than {LARGEST_ERROR:.0%} of its norm", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
