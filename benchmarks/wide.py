"""Times heads of 512 and 576, and top-k attention, beside PyTorch's efficient kernel, our `ampere` and FFPA."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import clearhead
from clearhead._verify.accuracy import Call, CountedValuesCall, SharedValuesCall
from clearhead._versions import variables
from clearhead.cli import bench, measure, reports
from clearhead.cli.contenders import Contender, keywords_of, ours
from clearhead.cli.measure import DETAILS, OURS, Field, Measurement
from clearhead.cli.outputs import Draft
from clearhead.cli.timing import Timer
from clearhead.cli.workloads import Inputs, Workload

DEVICE = "cuda"
PEERS = ("ampere", "efficient", "ffpa", "ffpa_cute")


class WideCase(NamedTuple):
    shape: Workload
    chosen: int | None = None  # blocks of keys for each query and key head
    block: int = 1
    # Or "keys": v is k. Or the keys' first columns: as a "count", a "view", or a view whose gradient is "read".
    values: str = "own"


CALLS = {
    "own": Call,
    "keys": SharedValuesCall,
    "read": SharedValuesCall,
    "view": CountedValuesCall,
    "count": CountedValuesCall,
}


def causal(name: str, seq: int, heads: int, kv_heads: int, dim: int, deterministic: bool = False) -> Workload:
    shape = Workload(name=name, group="wide", batch=1, seq=seq, heads=heads, kv_heads=kv_heads, dim=dim, causal=True)
    return dataclasses.replace(shape, value_dim=min(dim, 512), deterministic=deterministic)


CASES = {
    case.shape.name: case
    for case in (
        WideCase(causal("d512", 8192, 32, 32, 512)),
        WideCase(causal("gemma4-global", 8192, 32, 4, 512)),
        WideCase(causal("top-640", 16384, 64, 1, 512), 640, values="keys"),
        WideCase(causal("top-2048", 16384, 64, 1, 576), 2048, values="count"),
        WideCase(causal("blocks-of-4", 8192, 32, 2, 256), 512, 4),
        WideCase(causal("top-640-deterministic", 16384, 64, 1, 512, True), 640, values="keys"),
        WideCase(causal("top-640-own-values", 16384, 64, 1, 512), 640),
        WideCase(causal("top-2048-view", 16384, 64, 1, 576), 2048, values="view"),
        WideCase(causal("top-2048-view-read", 16384, 64, 1, 576), 2048, values="read"),
    )
}
COMPARED = tuple(CASES)[:5]  # the others are variations, for Clearhead alone


def choose(case: WideCase, device: str) -> Tensor:
    """Indices [1, key heads, queries, chosen], drawn among the blocks that start no later than their query."""
    tokens, generator = case.shape.seq or 0, torch.Generator(device).manual_seed(0)
    later = torch.arange(0, tokens, case.block, device=device) > torch.arange(tokens, device=device)[:, None]
    draws = torch.rand(1, case.shape.kv_heads or 1, *later.shape, device=device, generator=generator)
    values, indices = draws.masked_fill_(later, -1).topk(case.chosen or 0, sorted=False)
    return indices.masked_fill_(values < 0, -1).int()


def visible(case: WideCase, indices: Tensor, heads: Tensor, queries: Tensor) -> Tensor:
    """[heads, queries, keys], from the indices alone."""
    tokens, lists = case.shape.seq or 0, indices[0, :, queries].long() + 1
    blocks = lists.new_zeros(*lists.shape[:2], tokens // case.block + 1, dtype=torch.bool).scatter_(2, lists, True)
    keys = blocks[..., 1:].repeat_interleave(case.block, 2) & (
        torch.arange(tokens, device=lists.device) <= queries[:, None]
    )
    return keys[heads * len(keys) // case.shape.heads]


def efficient(bias: Tensor | None, case: Workload, x: Inputs) -> Tensor:
    """It has no grouped heads, so each key head's queries are a batch over which its keys are broadcast."""
    q = x.q[0].unflatten(1, (x.k.shape[2], -1)).permute(1, 2, 0, 3)
    k, v = (tensor.permute(2, 0, 1, 3).expand(-1, q.shape[1], -1, -1) for tensor in (x.k, x.v))
    v = v[..., : case.value_dim]
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        out = scaled_dot_product_attention(q, k, v, bias, is_causal=bias is None)
    return out.permute(2, 0, 1, 3).flatten(1, 2)[None]


def attend(case: WideCase, shape: Workload, x: Inputs, **more: Any) -> Tensor:
    out: Tensor = clearhead.attention(x.q, x.k, values_of(case, x), **keywords_of(shape, x), **more)
    return out


def values_of(case: WideCase, x: Inputs) -> Tensor | int:
    columns = x.grad.shape[-1]
    return columns if case.values == "count" else x.k[..., :columns] if case.values == "view" else x.v


def ffpa(backend: str, _: Workload, x: Inputs) -> Tensor:
    q, k, v = (tensor.transpose(1, 2) for tensor in (x.q, x.k, x.v))
    attend = importlib.import_module("ffpa_attn").ffpa_attn_func
    out: Tensor = attend(q, k, v, is_causal=True, enable_gqa=q.shape != k.shape, backend=backend)
    return out.transpose(1, 2)


@dataclasses.dataclass(frozen=True)
class SlowTimer(Timer):
    """For calls that take a large part of a second."""

    rounds: int = 1

    def _repeats(self, call: Callable[[], object]) -> int:
        return 1


class Entry:
    """A case's inputs, from which it makes fields of checked contenders."""

    def __init__(self, case: WideCase, device: str = DEVICE) -> None:
        self.case, self.x = case, case.shape.make_inputs(device)
        if case.values != "own":
            self.x.v = self.x.k[..., : case.shape.value_dim] if case.values == "read" else self.x.k
        self.indices = None if case.chosen is None else choose(case, device)
        self.mask = None if self.indices is None else clearhead.Mask.from_indices(self.indices, (1, case.block))

    def seen(self) -> Tensor | None:
        """[key heads, 1, queries, keys]"""
        if self.indices is None:
            return None
        shape, device = self.case.shape, self.indices.device
        heads = torch.arange(0, shape.heads, shape.heads // (shape.kv_heads or 1), device=device)
        return visible(self.case, self.indices, heads, torch.arange(shape.seq or 0, device=device))[:, None]

    def contender(self, name: str) -> Contender:
        if name == "efficient":
            seen = self.seen()
            return functools.partial(efficient, None if seen is None else seen.to(self.x.q.dtype).log_())
        if name.startswith("ffpa"):
            return functools.partial(ffpa, "cutedsl" if name == "ffpa_cute" else "triton")
        return functools.partial(attend, self.case, mask=self.mask, backend=None if name == OURS else name)

    def field(self, names: Sequence[str]) -> Field:
        shape, x = self.case.shape, self.x
        check = functools.partial(
            measure.check,
            visible=None if self.indices is None else functools.partial(visible, self.case, self.indices),
            kind=CALLS[self.case.values],
        )
        names = [name for name in names if self.mask is None or not name.startswith("ffpa")]  # it has no top-k
        return Field(shape, x, {name: self.contender(name) for name in names}, self.plan, check)

    def plan(self) -> clearhead.Plan:
        case, x = self.case, self.x
        return clearhead.explain(x.q, x.k, values_of(case, x), **keywords_of(case.shape, x), mask=self.mask)

    def without_mask(self) -> Field:
        return Field(self.case.shape, self.x, {"dense": ours}, self.plan)


def run(entry: Entry, peers: Sequence[str]) -> Measurement:
    result = entry.field([OURS]).time(Timer(DEVICE))
    if entry.case.shape.name not in COMPARED:
        return result
    if entry.mask is not None and entry.case.shape.dim <= 256:
        result |= entry.without_mask().time(Timer(DEVICE))
    for peer in peers:  # one at a time, since a peer may need tens of gigabytes
        result |= entry.field([peer]).time(Timer(DEVICE) if peer.startswith("ffpa") else SlowTimer(DEVICE))
    return result


def line(name: str, result: Mapping[str, Mapping[str, object]]) -> str:
    def cell(contender: str, times: Mapping[str, object]) -> str:
        outcome = times.get("error") or f"{times['forward_ms']:.2f}+{times['backward_ms']:.2f}"
        return f"{contender} {outcome} {times.get('warning', '')}".rstrip()

    return f"{name:22} " + "   ".join(cell(contender, times) for contender, times in result.items())


def time_all(names: Sequence[str], peers: Sequence[str], output: Path | None) -> reports.Report:
    """A report of `clearhead bench`, with one more key. It is saved after each case."""
    report: reports.Report = reports.head("bench") | bench.environment(DEVICE)
    report |= {"complete": False, "environment": variables()}
    report |= {"cases": {}, "details": {}, "shapes": {}, "wide": {}}
    with Draft(output) as draft:
        for name in names:
            entry = Entry(case := CASES[name])
            result, plan, seen = run(entry, peers), entry.plan(), entry.seen()
            report["details"][name] = {who: times.pop(DETAILS) for who, times in result.items() if DETAILS in times}
            report["cases"][name], report["shapes"][name] = result, case.shape.as_entry()
            tokens = case.shape.seq or 0
            report["wide"][name] = {
                "chosen": case.chosen,
                "block": case.block,
                "shared_values": case.values != "own",
                "values": case.values,
                "visible": 1 if seen is None else round(int(seen.sum()) / len(seen) / (tokens * (tokens + 1) / 2), 5),
                "kernels": plan.kernels["backward"],
                "workspace_bytes": plan.workspace_bytes,
            }
            print(line(name, result), flush=True)
            draft.save(report)
        report["complete"] = True
        draft.finish(report, failed=all("error" in result[OURS] for result in report["cases"].values()))
    return report


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", metavar="NAME", help=f"some of {', '.join(CASES)} (default: all)")
    parser.add_argument(
        "--peers", nargs="*", choices=PEERS, help="with no name, none (default: all that are installed)"
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help="write a JSON report here")
    arguments = parser.parse_args()
    if unknown := set(arguments.only) - set(CASES):
        parser.error(f"no case is named {unknown.pop()!r}; choose from {', '.join(CASES)}")
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU; `clearhead bench` times the CPU")
    installed = [peer for peer in PEERS if not peer.startswith("ffpa") or importlib.util.find_spec("ffpa_attn")]
    peers = installed if arguments.peers is None else arguments.peers
    return bench.exit_code(time_all(arguments.only or list(CASES), peers, arguments.output)["cases"])


if __name__ == "__main__":
    sys.exit(main())
