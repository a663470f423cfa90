"""Times `clearhead.Mask` beside compiled FlexAttention on the masks of mask_cases.py, and what a mask itself costs."""

from __future__ import annotations

import argparse
import contextlib
import functools
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from mask_cases import CASES, DOCUMENTS, MaskCase, causal_documents
from torch import Tensor
from torch._functorch import config as functorch_config
from torch.nn.attention.flex_attention import BlockMask, flex_attention

import clearhead
from clearhead._verify.accuracy import Verdict
from clearhead._versions import variables
from clearhead.cli import bench, measure, reports
from clearhead.cli.contenders import Contender, is_installed, ours
from clearhead.cli.measure import DETAILS, OURS, Field, Measurement
from clearhead.cli.outputs import Draft
from clearhead.cli.ratios import mean_ratio, ratio, totals
from clearhead.cli.timing import Timer
from clearhead.cli.workloads import Inputs, Workload, gpu_workloads

DEVICE = "cuda"
PEERS = {"flex": "TRITON", "flex_fa4": "FLASH"}  # and FlexAttention's name for each backend
BLOCK = 128


def visible_counts(case: MaskCase, device: str) -> Tensor:
    """The visible scores in each block, [heads or 1, query blocks, key blocks], without the whole matrix."""
    heads, counts = torch.arange(case.heads if case.per_head else 1, device=device), []
    for queries in torch.arange(case.tokens, device=device).split(BLOCK * (2 if case.per_head else 16)):
        seen = torch.nn.functional.pad(
            case.visible(heads, queries), (0, -case.tokens % BLOCK, 0, -len(queries) % BLOCK)
        )
        counts.append(seen.unflatten(2, (-1, BLOCK)).unflatten(1, (-1, BLOCK)).sum((2, 4), dtype=torch.int16))
    return torch.cat(counts, 1)


def block_mask(case: MaskCase, device: str) -> BlockMask:
    """What `create_block_mask` gives, which holds the whole matrix or else takes minutes to compile."""
    counts, lists = visible_counts(case, device)[None], []
    for listed in ((counts > 0) & (counts < BLOCK**2), counts == BLOCK**2):
        lists += [listed.sum(-1).int(), listed.int().argsort(dim=-1, descending=True, stable=True).int()]
    cut_counts, cut, whole_counts, whole = lists
    lengths = case.tokens, case.tokens
    blocks: BlockMask = BlockMask.from_kv_blocks(cut_counts, cut, whole_counts, whole, BLOCK, case.mask_mod, lengths)
    return blocks


def flex(blocks: BlockMask, peer: str) -> Contender:
    functorch_config.donated_buffer = False  # the backward is timed again and again
    torch._dynamo.config.recompile_limit = len(CASES) * len(PEERS)
    compiled: Any = torch.compile(flex_attention, dynamic=False, fullgraph=True)

    def attend(_: Workload, x: Inputs) -> Tensor:
        q, k, v = (tensor.transpose(1, 2) for tensor in (x.q, x.k, x.v))
        out: Tensor = compiled(q, k, v, block_mask=blocks, enable_gqa=True, kernel_options={"BACKEND": PEERS[peer]})
        return out.transpose(1, 2)

    return attend


def compile_one(name: str, peer: str) -> None:
    case = CASES[name](DEVICE)
    x = case.shape.make_inputs(DEVICE)
    blocks = block_mask(case, DEVICE)
    torch.cuda.empty_cache()  # many of these processes share the GPU
    with contextlib.suppress(Exception):  # the process that times it meets the same failure, and reports it
        flex(blocks, peer)(case.shape, x).backward(x.grad)


def compile_side_by_side(names: Sequence[str], peers: Sequence[str]) -> None:
    """Fills the compilers' caches on disk, with a process for each kernel."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as processes:
        for job in [processes.submit(compile_one, name, peer) for peer in peers for name in names]:
            job.result()


def wrongly_seen(case: MaskCase, x: Inputs, attend: Contender) -> int:
    """How many pairs of a sampled query and a key differ from `mask_mod`, in any head.

    Each sampled query gets a column of the output's gradient to itself. That column of dv is then its weights.
    """
    kv_heads, samples = x.v.shape[2:]
    columns = torch.arange(samples, device=x.q.device)
    queries = case.tokens - 1 - columns * ((case.tokens // samples - 1) | 1)  # odd, to meet every place in a tile
    grad = torch.zeros_like(x.grad)
    grad[0, queries, :, columns] = 1
    _, _, dv = torch.autograd.grad(attend(case.shape, x), (x.q, x.k, x.v), grad)
    wanted = case.visible(torch.arange(x.q.shape[2], device=x.q.device), queries).unflatten(0, (kv_heads, -1)).any(1)
    return int(((dv[0].permute(1, 2, 0) != 0) != wanted).sum())


def enter(case: MaskCase, peers: Sequence[str] = ()) -> Field:
    """Builds the masks, and checks and warms up each contender."""
    x, mask = case.shape.make_inputs(DEVICE), case.build()
    contenders: dict[str, Contender] = {OURS: functools.partial(ours, mask=mask)}
    if peers:
        blocks = block_mask(case, DEVICE)
        contenders |= {peer: flex(blocks, peer) for peer in peers}

    def check(shape: Workload, x: Inputs, attend: Contender) -> tuple[list[str], dict[str, Verdict]]:
        faults, worst = measure.check(shape, x, attend, case.visible)
        wrong = wrongly_seen(case, x, attend)
        return [f"in a sample: {wrong} pairs of a query and a key differ from the mask_mod"] * bool(
            wrong
        ) + faults, worst

    plan = functools.partial(clearhead.explain, x.q, x.k, x.v, layout="bshd", mask=mask)
    return Field(case.shape, x, contenders, plan, check)


def as_one_sequence(mask: clearhead.Mask, _: Workload, x: Inputs) -> Tensor:
    out: Tensor = clearhead.attention(x.q[None], x.k[None], x.v[None], layout="bshd", mask=mask)
    return out.squeeze(0)


def enter_packed_docs() -> Field:
    """The built-in case, with its documents written as ranges and as `cu_seqlens`."""
    [case] = bench.select(gpu_workloads(), ["packed-docs"])
    x, mask = case.make_inputs(DEVICE), causal_documents(case.sequence_lengths, DEVICE)()
    plan = functools.partial(clearhead.explain, x.q[None], x.k[None], x.v[None], layout="bshd", mask=mask)
    return Field(case, x, {OURS: functools.partial(as_one_sequence, mask), "cu_seqlens": ours}, plan)


def from_ranges_ms() -> float:
    """Wall time at 16,384 tokens, until the GPU has finished."""
    build, times = causal_documents(DOCUMENTS, DEVICE), []
    for _ in range(51):
        torch.cuda.synchronize()
        began = time.perf_counter()
        build()
        torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - began))
    return round(statistics.median(times), 4)


def million_tokens() -> dict[str, int]:
    """A mask of documents, and the peak of a forward and backward on one head beyond its tensors and that mask."""
    case = Workload(name="million", lengths=DOCUMENTS * 64, heads=1, dim=128, causal=True)
    x, mask = case.make_inputs(DEVICE), causal_documents(case.sequence_lengths, DEVICE)()

    def extra_bytes(attend: Contender) -> int:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        torch.autograd.grad(attend(case, x), (x.q, x.k, x.v), x.grad)
        return torch.cuda.max_memory_allocated() - before - 4 * x.q.nbytes

    return {
        "tokens": len(x.q),
        "mask_bytes": mask.nbytes,
        "extra_bytes": extra_bytes(functools.partial(as_one_sequence, mask)),
        "extra_bytes_with_cu_seqlens": extra_bytes(ours),
    }


def line(name: str, result: Measurement) -> str:
    def cell(contender: str, times: Mapping[str, Any]) -> str:
        outcome = times["error"] if "error" in times else f"{times['forward_ms']:.3f}+{times['backward_ms']:.3f}"
        others = contender != OURS and (value := ratio(result, contender)) and f" ({value:.2f})"
        return f"{contender} {outcome}{others or ''} {times.get('warning', '')}".rstrip()

    return f"{name:16} " + "   ".join(cell(contender, times) for contender, times in result.items())


def time_all(fields: Mapping[str, Field], packed_docs: Field, timer: Timer, output: Path | None) -> reports.Report:
    """A report of `clearhead bench`, with two more keys. It is saved after each case."""
    report: reports.Report = reports.head("bench") | bench.environment(DEVICE)
    report |= {"complete": False, "environment": variables(), "cases": {}, "details": {}, "shapes": {}, "visible": {}}
    with Draft(output) as draft:
        for name, field in fields.items():
            case, result = CASES[name](DEVICE), field.time(timer)
            report["details"][name] = {who: entry.pop(DETAILS) for who, entry in result.items() if DETAILS in entry}
            report["cases"][name], report["shapes"][name] = result, case.shape.as_entry()
            counts = visible_counts(case, DEVICE)
            report["visible"][name] = round(int(counts.sum()) / len(counts) / case.tokens**2, 5)
            print(line(name, result), flush=True)
            draft.save(report)
        packed = packed_docs.time(timer)
        print(line("packed-docs", packed), flush=True)
        report["costs"] = {"packed_docs_ms": totals(packed), "from_ranges_ms": from_ranges_ms(), **million_tokens()}
        print(reports.listing(report["costs"]))
        report["complete"] = True
        draft.finish(report, failed=all("error" in result[OURS] for result in report["cases"].values()))
    return report


def main(before_timing: Callable[[], None] = lambda: None) -> int:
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
    installed = [peer for peer in PEERS if peer == "flex" or is_installed("fa4")]
    names, peers = arguments.only or list(CASES), installed if arguments.peers is None else arguments.peers

    compile_side_by_side(names, peers)
    fields = {name: enter(CASES[name](DEVICE), peers) for name in names}
    torch.cuda.empty_cache()
    before_timing()
    report = time_all(fields, enter_packed_docs(), Timer(DEVICE), arguments.output)
    for peer in peers:
        print(f"{peer}'s time over ours, as a geometric mean: {mean_ratio(list(report['cases'].values()), peer)}")
    return bench.exit_code(report["cases"]) or int(OURS not in report["costs"]["packed_docs_ms"])


if __name__ == "__main__":
    sys.exit(main())
