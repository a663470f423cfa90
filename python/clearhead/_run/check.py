"""Holds a sample of the program's own results to the accuracy rule.

A sample is some rows of one group of heads in one sequence. It is copied to the host, and judged on a thread of its
own, where the program's autocast, grad mode and saved-tensor hooks do not reach. Its generators are not drawn from.
"""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from clearhead._call import table
from clearhead._call.arguments import keywords_of
from clearhead._masks.lists import ROWS as MASK_ROWS
from clearhead._masks.mask import mask_in
from clearhead._run import summary
from clearhead._verify.accuracy import Call, Results, Verdict
from clearhead._verify.cutter import Cutter

_MOST_SCORES = 2**21
_EAGER_SAMPLES = 32  # after so many, a new shape alone is no reason for a sample


def _copied(value: Any, device: str | None) -> Any:
    return value.detach().to(device, copy=True) if isinstance(value, Tensor) else value


def _moved(call: Call, device: str | None) -> Call:
    q, k, v, grad_out, grad_lse = (_copied(x, device) for x in (call.q, call.k, call.v, call.grad_out, call.grad_lse))
    return Call(q, k, v, {name: _copied(x, device) for name, x in call.keywords.items()}, grad_out, grad_lse)


def _judge(sample: Call, results: Results, given_lse: Tensor | None) -> list[Verdict] | str:
    """The verdicts, or why there are none."""
    sample = _moved(sample, None)  # autograd cannot use what was made in inference mode
    expected = sample.expected()
    if not all(expected.exact[name].isfinite().all() and expected.unfused[name].isfinite().all() for name in results):
        return "for values that are not finite"
    if given_lse is not None and not torch.allclose(given_lse.double(), expected.exact["lse"], rtol=1e-5, atol=1e-3):
        return "as a share of a longer softmax"  # a ring's backward gets the LSE over all ranks' keys
    return list(sample.judge(results, expected).values())


def _is_power_of_two(count: int) -> bool:
    return count & (count - 1) == 0


class Checker:
    def __init__(self) -> None:
        self._random = random.Random(0)
        self._passes: Counter[tuple[summary.Kind, str]] = Counter()
        self._all_passes: Counter[str] = Counter()
        self._samples = 0

    def see(self, kind: summary.Kind, arguments: table.Arguments, returned: Any) -> None:
        name = "forward" if arguments.get("grad_out") is None else "backward"
        self._all_passes[name] += 1
        is_due = _is_power_of_two(self._all_passes[name])
        if self._samples < _EAGER_SAMPLES:
            self._passes[kind, name] += 1
            is_due |= self._passes[kind, name] == 1
        if not is_due:
            return
        self._samples += 1
        if arguments["q"].is_cuda and torch.cuda.is_current_stream_capturing():
            summary.count_check("skipped in a CUDA graph")
        elif kind[0] == "cudnn" and arguments["dropout"]:
            summary.count_check("skipped for cuDNN's own dropout mask")
        else:
            try:
                self._check(f"a {name} on {kind[0]} ({kind[1]})", arguments, returned)
            except torch.OutOfMemoryError:
                summary.count_check("skipped for lack of memory")

    def _check(self, what: str, arguments: table.Arguments, returned: Any) -> None:
        keywords = keywords_of(arguments) | {
            x: arguments[x] for x in table.OPTIONAL_TENSORS if arguments[x] is not None and x not in MASK_ROWS
        }
        keywords["mask"] = mask_in(arguments)
        if (grad_out := arguments.get("grad_out")) is None:
            results, grad_out = {"out": returned[0]}, returned[0].new_zeros(()).expand_as(returned[0])
        else:
            gradients = dict(zip(table.DIFFERENTIABLE, returned, strict=True))
            results = {f"d{x}": gradients[x] for x in "qkv" if arguments.get(f"with_{x}", True)}
        q, k, v = (arguments[x] for x in "qkv")
        cutter = Cutter(Call(q, k, v, keywords, grad_out, arguments.get("grad_lse")))
        pieces = [piece for piece in cutter.pieces(_MOST_SCORES) if piece.keys.stop]
        if not pieces:
            return
        piece = self._random.choice(pieces)
        # The keys' gradients sum over all rows, and may hold the values' too.
        if piece.rows != slice(0, cutter.queries[piece.sequence][1]) or arguments["values_are_keys"]:
            results = {name: x for name, x in results.items() if name not in ("dk", "dv")}
        if not results:
            return
        parts = {name: _copied(cutter.part(name, x, piece), "cpu") for name, x in results.items()}
        lse = None if "out" in results else _copied(cutter.part("lse", arguments["lse"], piece), "cpu")
        with ThreadPoolExecutor(1) as thread:
            verdicts = thread.submit(_judge, _moved(cutter.call_of(piece), "cpu"), parts, lse).result()
        if isinstance(verdicts, str):
            summary.count_check(f"skipped {verdicts}")
            return
        faults = [verdict.fault for verdict in verdicts if verdict.fault]
        summary.count_check("WRONG" if faults else "right", max(verdict.share_of_limit() for verdict in verdicts))
        if faults:
            place = f"sequence {piece.sequence}, from head {piece.heads.start} and row {piece.rows.start}"
            summary.say("\n".join([f"{what} is WRONG in {place}:", *faults]))
