"""Checks and times the contenders on each case. No failure, even of the CUDA context, stops the later cases."""

from __future__ import annotations

import copy
import dataclasses
import functools
import statistics
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

import clearhead
from clearhead._verify.accuracy import Call, Verdict
from clearhead.cli import isolation
from clearhead.cli.contenders import PEERS, Contender, keywords_of, ours
from clearhead.cli.isolation import first_line
from clearhead.cli.timing import Timer
from clearhead.cli.workloads import Inputs, Workload

OURS = "clearhead"
DETAILS = "details"
WRONG_RESULT = "wrong result"  # how such an error begins

# For each contender, "forward_ms" and "backward_ms", or a recorded "total_ms", or "error". Under DETAILS is what
# `clearhead compare` needs, which a report keeps apart from the times.
Measurement = dict[str, dict[str, Any]]

_SAMPLED_ROWS = 256
_CHECK_SEED = 20240229


@dataclasses.dataclass(frozen=True)
class Settings:
    timer: Timer
    peers: Sequence[str]
    backend: str | None = None


def least_bytes(case: Workload) -> int:
    """The tensors, and four float64 matrices of the check's scores."""
    longest, group = max(case.lengths or [case.seq or 0]), case.heads // (case.kv_heads or case.heads)
    return case.tensor_bytes() + 4 * 8 * min(longest, _SAMPLED_ROWS) * longest * group


def check(
    case: Workload,
    x: Inputs,
    attend: Contender,
    visible: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None,
    kind: type[Call] = Call,
) -> tuple[list[str], dict[str, Verdict]]:
    """Runs the whole case, and holds one key head of the first, the longest and the last sequence to the accuracy rule.

    There the output's gradient is zero but for evenly spread rows, so that the oracle needs those rows alone.
    `visible` gives the mask that `attend` applies, [heads, queries, keys], for some heads and queries.
    Returns the faults, and for each result the sample that came nearest to its limit.
    """
    lengths, kv_heads = case.sequence_lengths, case.kv_heads or case.heads
    group = case.heads // kv_heads
    samples = {0: 0, lengths.index(max(lengths)): kv_heads // 2, len(lengths) - 1: kv_heads - 1}

    def view(tensor: torch.Tensor, sequence: int, heads: int) -> torch.Tensor:
        rows = tensor.detach().flatten(0, -3).narrow(0, sum(lengths[:sequence]), lengths[sequence])
        return rows.narrow(1, samples[sequence] * heads, heads)[None]

    grad, rows = x.grad.clone(), {}
    for sequence in samples:
        step = lengths[sequence] // _SAMPLED_ROWS | 1  # odd, to meet every place in a tile
        rows[sequence] = torch.arange((lengths[sequence] - 1) % step, lengths[sequence], step, device=grad.device)
        view(grad, sequence, group).zero_()[:, rows[sequence]] = view(x.grad, sequence, group)[:, rows[sequence]]

    x = dataclasses.replace(x, seed=_CHECK_SEED)
    out = attend(case, x)
    dq, dk, dv = torch.autograd.grad(out, (x.q, x.k, x.v), grad)
    results = {"out": out, "dq": dq, "dk": dk, "dv": dv}
    faults = [f"{name}: not finite" for name, result in results.items() if not result.isfinite().all()]
    worst: dict[str, Verdict] = {}
    for sequence, key_head in samples.items():
        q, grad_out, out_rows, dq_rows = (view(t, sequence, group)[:, rows[sequence]] for t in (x.q, grad, out, dq))
        k, v, dk_rows, dv_rows = (view(t, sequence, 1) for t in (x.k, x.v, dk, dv))
        keywords = keywords_of(case, x) | {"layout": "bshd", "cu_seqlens_q": None, "align": "top_left"}
        keywords |= {"query_positions": rows[sequence], "sequence_offset": sequence, "head_offset": key_head * group}
        if visible is not None:
            keywords["mask"] = visible(key_head * group + torch.arange(group, device=q.device), rows[sequence])[None]
        call = kind(q, k, v, keywords, grad_out)
        sampled = {"out": out_rows, "dq": dq_rows, "dk": dk_rows, "dv": dv_rows}
        for name, verdict in call.judge(sampled, call.expected()).items():
            worst[name] = max(worst.get(name, verdict), verdict, key=Verdict.share_of_limit)
            if verdict.fault:
                faults.append(f"in a sample of sequence {sequence}, key head {key_head}: {verdict.fault}")
    return faults, worst


def passes(
    forward: Callable[[], torch.Tensor], inputs: Sequence[torch.Tensor], grad: torch.Tensor
) -> dict[str, Callable[[], object]]:
    """The two calls to time, each run once."""
    backward = functools.partial(torch.autograd.grad, forward(), inputs, grad, retain_graph=True)
    backward()
    if grad.is_cuda:
        torch.cuda.synchronize()
    return {"forward_ms": forward, "backward_ms": backward}


class Field:
    """The contenders on one case: checked, warmed up and ready to be timed."""

    def __init__(
        self,
        case: Workload,
        x: Inputs,
        contenders: Mapping[str, Contender],
        plan: Callable[[], clearhead.Plan],
        check: Callable[[Workload, Inputs, Contender], tuple[list[str], dict[str, Verdict]]] = check,
    ) -> None:
        self.results: Measurement = {name: {} for name in contenders}
        self.calls: dict[tuple[str, str], Callable[[], object]] = {}
        for name, attend in contenders.items():
            result = self.results[name]
            try:
                with warnings.catch_warnings():
                    if name == OURS:
                        result["backend"] = plan().backend
                    else:
                        warnings.simplefilter("ignore")  # SDPA warns of each kernel that it passes over
                    # A peer has its own dropout mask. An inaccurate peer still counts, or we would win by default.
                    faults, worst = check(case, x, attend) if name == OURS or not case.dropout else ([], {})
                    result[DETAILS] = {"errors": {tensor: verdict.figures() for tensor, verdict in worst.items()}}
                    if faults and name == OURS:
                        result["error"] = f"{WRONG_RESULT} " + "\n".join(faults[:4])
                        continue
                    if faults:
                        result["warning"] = faults[0].splitlines()[0]
                    for phase, call in passes(functools.partial(attend, case, x), (x.q, x.k, x.v), x.grad).items():
                        self.calls[name, phase] = call
            except Exception as error:  # a peer's compiler has exceptions of its own
                if isolation.device_is_lost(x.q.device.type):
                    raise RuntimeError(f"{name} left the CUDA context unusable: {first_line(error)}") from error
                result["error"] = first_line(error)

    def time(self, timer: Timer) -> Measurement:
        results = copy.deepcopy(self.results)
        for (name, phase), rounds in timer.each_round(self.calls).items():
            results[name][phase] = round(statistics.median(rounds), 4)
            results[name][DETAILS][phase] = [round(milliseconds, 4) for milliseconds in rounds]
        return results


def measure(case: Workload, settings: Settings) -> Measurement:
    x = case.make_inputs(settings.timer.device)
    contenders: dict[str, Contender] = {OURS: functools.partial(ours, backend=settings.backend)}
    contenders |= {name: PEERS[settings.timer.device][name] for name in settings.peers}
    plan = functools.partial(clearhead.explain, x.q, x.k, x.v, **keywords_of(case, x), backend=settings.backend)
    return Field(case, x, contenders, plan).time(settings.timer)


def _attempt(case: Workload, settings: Settings) -> tuple[Measurement, bool]:
    """Also says whether this process can go on."""
    try:
        return measure(case, settings), True
    except RuntimeError as error:
        return {OURS: {"error": first_line(error)}}, not isolation.device_is_lost(settings.timer.device)


def measure_all(cases: Sequence[Workload], settings: Settings) -> Iterator[tuple[Workload, Measurement]]:
    attempt = functools.partial(_attempt, settings=settings)
    return zip(cases, isolation.run_all(attempt, cases, {OURS: {"error": isolation.DIED}}), strict=True)
