"""The accuracy rule, and a description of where a result breaks it.

Against float64, a result's largest error may be twice (for gradients, three times) that of unfused PyTorch in the same
dtype, plus two epsilons of its largest value (64 in fp32 and float64). For a gradient, dv's largest value counts if it
is greater. Rows that see nothing or that nothing sees are exact zeros.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

import clearhead
from clearhead._verify.oracle import Options, Oracle

Results = dict[str, Tensor]  # out, lse, max_logit, dq, dk, dv, dbias and dsinks: those that the call has

_AXIS_NAMES = {"b": "sequence", "h": "head", "s": "row", "t": "token", "d": "column", "k": "key"}


class Expected(NamedTuple):
    exact: Results  # in float64
    unfused: Results  # in the call's own dtype
    may_be_nonzero: Results  # booleans that broadcast to the results with promised zeros


class Verdict(NamedTuple):
    error: float
    limit: float
    fault: str | None = None

    def share_of_limit(self) -> float:
        return self.error / self.limit if self.limit else math.inf if self.error else 0.0

    def figures(self) -> dict[str, float]:
        """For a report."""
        return {"error": float(f"{self.error:.4g}"), "limit": float(f"{self.limit:.4g}")}


@dataclass
class Call:
    """A forward and its backward. The bias and the sinks get gradients if they require them. A paged call gets none."""

    q: Tensor
    k: Tensor
    v: Tensor
    keywords: dict[str, Any]
    grad_out: Tensor
    grad_lse: Tensor | None = None

    def plan(self, **overrides: Any) -> clearhead.Plan:
        keywords: dict[str, Any] = self.keywords | overrides | self._leaves()
        return clearhead.explain(**keywords)

    def _attend(self, keywords: dict[str, Any]) -> Any:
        return clearhead.attention(**keywords)

    def run(self, **overrides: Any) -> Results:
        """Clearhead's results."""
        inputs = self._leaves()
        keywords: dict[str, Any] = self.keywords | overrides | inputs
        returned = self._attend(keywords)
        names = ["out", *(name for name in ("lse", "max_logit") if keywords.get(f"return_{name}"))]
        results = dict(zip(names, returned if isinstance(returned, tuple) else [returned], strict=True))
        return self._with_gradients(results, inputs)

    def expected(self) -> Expected:
        oracle = Oracle(self.q, self.k, Options.from_keywords(self.keywords))
        exact, seen = self._run_oracle(oracle, torch.float64)
        unfused, _ = self._run_oracle(oracle, None)
        return Expected(exact, unfused, self._may_be_nonzero(oracle, seen))

    def faults(self, results: Results) -> list[str]:
        """One description for each result that breaks the rule."""
        return [verdict.fault for verdict in self.judge(results, self.expected()).values() if verdict.fault]

    def judge(self, results: Results, expected: Expected) -> dict[str, Verdict]:
        """A verdict on each result that has entries."""
        exact, unfused, may_be_nonzero = expected
        if misshapen := [name for name, x in results.items() if x.shape != exact[name].shape]:
            return {
                name: Verdict(math.inf, 0, f"{name}: shape {results[name].shape}, not {exact[name].shape}")
                for name in misshapen
            }

        # One transfer brings back every figure, since each wait is slow on a shared GPU.
        errors = {name: _errors(x, exact[name], may_be_nonzero.get(name)) for name, x in results.items() if x.numel()}
        dv = exact.get("dv")
        figures = [exact["out"].new_zeros(()) if dv is None or dv.numel() == 0 else _largest_finite(dv)]
        for name, error in errors.items():
            figures += [error.amax(), _largest_finite(unfused[name] - exact[name]), _largest_finite(exact[name])]
        largest_dv, *rest = torch.stack(figures).tolist()

        verdicts = {}
        for index, name in enumerate(errors):
            error, unfused_error, largest = rest[3 * index : 3 * index + 3]
            allowance = max(_allowance(self.q.dtype), _allowance(results[name].dtype))
            if name.startswith("d"):
                limit = 3 * unfused_error + allowance * max(largest, largest_dv)
            else:
                limit = 2 * unfused_error + allowance * largest
            fault = None
            if not error <= limit:
                place = _describe(~(errors[name] <= limit), results[name], exact[name], *self._axes(name))
                fault = (
                    f"{name}: error {error:.3g} exceeds {limit:.3g} "
                    f"(unfused error {unfused_error:.3g}, largest value {largest:.3g})\n{place}"
                )
            verdicts[name] = Verdict(error, limit, fault)
        return verdicts

    def _leaves(self, dtype: torch.dtype | None = None) -> dict[str, Tensor]:
        inputs = {"q": self.q, "k": self.k, "v": self.v}
        leaves = {name: x.detach().to(dtype).requires_grad_(x.is_floating_point()) for name, x in inputs.items()}
        for name in ("bias", "sinks"):
            if (x := self.keywords.get(name)) is not None:
                leaves[name] = x.detach().to(dtype).requires_grad_(x.requires_grad)
        return {name: x.detach() for name, x in leaves.items()} if self._is_paged() else leaves

    def _values(self, inputs: dict[str, Tensor]) -> Tensor:
        return inputs["v"]

    def _is_paged(self) -> bool:
        return self.keywords.get("page_table") is not None

    def _with_gradients(self, results: Results, inputs: dict[str, Tensor]) -> Results:
        if self._is_paged():
            return results
        outputs, grads = [results["out"]], [self.grad_out.to(results["out"].dtype)]
        if self.grad_lse is not None:
            outputs.append(results["lse"])
            grads.append(self.grad_lse.to(results["lse"].dtype))
        wanted = {f"d{name}": x for name, x in inputs.items() if x.requires_grad}
        gradients = torch.autograd.grad(outputs, list(wanted.values()), grads)
        return {name: x.detach() for name, x in results.items()} | dict(zip(wanted, gradients, strict=True))

    def _run_oracle(self, oracle: Oracle, dtype: torch.dtype | None) -> tuple[Results, Tensor]:
        inputs = self._leaves(dtype)
        answer = oracle(inputs["q"], inputs["k"], self._values(inputs), inputs.get("bias"), inputs.get("sinks"))
        results = {"out": answer.out, "lse": answer.lse, "max_logit": answer.max_logit}
        results = self._with_gradients(results, inputs)
        if "dbias" in results and results["dbias"].dtype == torch.float64 and self._bias_cancels():
            # Autograd leaves the rounding of every row here, which in float64 can be more than the rule allows.
            results["dbias"] = results["dbias"] * 0
        return results, answer.seen

    def _bias_cancels(self) -> bool:
        """Adding one number to a whole row changes only the LSE, and the share of a sink."""
        same_for_all_keys = self.keywords["bias"].shape[-1:] in ((), (1,))
        return same_for_all_keys and self.grad_lse is None and self.keywords.get("sinks") is None

    def _may_be_nonzero(self, oracle: Oracle, seen: Tensor) -> Results:
        queries = oracle.queries.unpad(seen.any(3)[..., None], False)
        if self._is_paged():
            return {"out": queries}
        key_heads = self.k.shape[oracle.options.layout.index("h")]
        keys = oracle.keys.unpad(seen.any(2).unflatten(1, (key_heads, -1)).any(2)[..., None], False)
        masks = {"out": queries, "dq": queries, "dk": keys, "dv": keys}
        if (bias := oracle.options.bias) is not None and bias.requires_grad:
            masks["dbias"] = seen.int().sum_to_size(bias.shape) > 0
        return masks

    def _axes(self, name: str) -> tuple[str, Tensor | None]:
        """The letters of a result's dimensions, and the starts of its sequences if it is packed."""
        options = Options.from_keywords(self.keywords)
        starts = options.cu_seqlens_q
        if name in ("dk", "dv") and options.cu_seqlens_kv is not None:
            starts = options.cu_seqlens_kv
        lse = "ht" if options.layout == "thd" else "bhs"
        return {"lse": lse, "max_logit": "h", "dsinks": "h", "dbias": "bhsk"}.get(name, options.layout), starts


class SharedValuesCall(Call):
    """v is k, or a view of its first columns, so that dk includes dv."""

    def _leaves(self, dtype: torch.dtype | None = None) -> dict[str, Tensor]:
        leaves, columns = super()._leaves(dtype), self.v.shape[-1]
        return leaves | {"v": leaves["k"] if columns == self.k.shape[-1] else leaves["k"][..., :columns]}


class CountedValuesCall(SharedValuesCall):
    """v is k, and the call gives in its place the number of columns that grad_out has. dv repeats dk."""

    def _attend(self, keywords: dict[str, Any]) -> Any:
        return super()._attend(keywords | {"v": self.grad_out.shape[-1]})

    def plan(self, **overrides: Any) -> clearhead.Plan:
        keywords: dict[str, Any] = self.keywords | overrides | self._leaves() | {"v": self.grad_out.shape[-1]}
        return clearhead.explain(**keywords)

    def _values(self, inputs: dict[str, Tensor]) -> Tensor:
        return inputs["k"][..., : self.grad_out.shape[-1]]


def _allowance(dtype: torch.dtype) -> float:
    return (2 if dtype.itemsize == 2 else 64) * torch.finfo(dtype).eps


def _largest_finite(x: Tensor) -> Tensor:
    return x.nan_to_num(0, 0, 0).abs_().amax()


def _errors(actual: Tensor, exact: Tensor, may_be_nonzero: Tensor | None) -> Tensor:
    """Equal infinities agree, and anything but zero where zero is promised is infinitely wrong."""
    errors = (actual - exact).abs_()
    if may_be_nonzero is not None:
        errors = torch.where(may_be_nonzero, errors, math.inf)
    return errors.masked_fill_(actual == exact, 0)


def _runs(indices: Tensor, shown: int = 8) -> str:
    runs: list[list[int]] = []
    for index in indices.unique().tolist():
        if runs and runs[-1][1] == index - 1:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    words = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    return ",".join(words if len(words) <= shown else [*words[:shown], f"...{words[-1]} ({len(words)} runs)"])


def _describe(bad: Tensor, actual: Tensor, exact: Tensor, axes: str, starts: Tensor | None) -> str:
    bad, actual, exact = (torch.atleast_1d(x).cpu() for x in (bad, actual, exact))
    got, wanted = actual[bad].double(), exact[bad]
    places = dict(zip((_AXIS_NAMES[axis] for axis in axes[-bad.dim() :]), bad.nonzero().T, strict=True))
    if "token" in places and starts is not None:
        starts = starts.cpu().long().contiguous()
        places["sequence"] = torch.searchsorted(starts, places["token"].contiguous(), right=True) - 1
        places["row"] = places["token"] - starts[places["sequence"]]
    worst = int((got - wanted).abs().nan_to_num(math.inf).argmax())
    slope = float((got * wanted).nansum() / (wanted * wanted).sum())
    return "\n".join(
        [
            f"  {len(got)} of {list(bad.shape)} are bad: {int(got.isnan().sum())} NaN, {int(got.isinf().sum())} "
            f"infinite, {int((got == 0).sum())} zero; {int((wanted == 0).sum())} should be zero; "
            f"they fit {slope:.3g} times the right values",
            "  at " + "; ".join(f"{axis} {_runs(indices)}" for axis, indices in places.items()),
            f"  worst: {float(got[worst]):.6g}, not {float(wanted[worst]):.6g}, at "
            + ", ".join(f"{axis} {int(indices[worst])}" for axis, indices in places.items()),
        ]
    )
