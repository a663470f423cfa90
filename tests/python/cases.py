"""Describes a test problem in a few words, builds its tensors, and checks a backend's results on it."""

import contextlib
import dataclasses
import itertools
import math
import os

import pytest
import torch
from drawn_masks import Pattern

from clearhead._verify.accuracy import Call
from clearhead._verify.inputs import share_offsets, tie_maxima

MEMORY = ("dense", "permuted", "wide", "fused", "offset1", "offset2", "offset3", "every_other")


@dataclasses.dataclass(frozen=True, repr=False)
class Case:
    """A problem is packed if it has `pack`. Everything that no sequence uses is filled with NaN."""

    queries: int = 0
    keys: int | None = None
    batch: int = 1
    layout: str = "bshd"
    pack: tuple | None = None  # the slots of each sequence
    pack_kv: tuple | None = None
    tail: int = 0  # rows past the last packed sequence
    lengths_q: tuple | None = None
    lengths_kv: tuple | None = None
    index_dtype: torch.dtype = torch.int32
    heads: int = 2
    kv_heads: int | None = None
    dim: int = 64
    value_dim: int | None = None
    dtype: torch.dtype = torch.bfloat16
    memory: str = "dense"  # of q, k and v; one of MEMORY
    grad_memory: str = "dense"
    causal: bool = False
    window: tuple | None = None
    chunk: int | None = None
    align: str = "bottom_right"
    scale: float | None = None
    softcap: float | None = None
    mask: str | Pattern | None = None  # booleans of a shape such as "b1qk", or a Mask
    mask_block: int = 1  # larger blocks hide or show whole tiles
    bias: str | None = None
    bias_dtype: torch.dtype | None = None
    bias_grad: bool = True
    alibi: str | None = None  # "h" or "bh"
    sinks: torch.dtype | None = None
    dropout: float = 0.0
    head_offset: int = 0
    sequence_offset: int = 0
    deterministic: bool = False
    return_lse: bool = True
    grad_lse: bool = False
    max_logit: bool = False
    gain: float = 1.0  # multiplies q, to sharpen the softmax
    offsets: tuple | None = None  # that all keys and all values share
    tied: float | None = None  # how far some equal keys score above the rest
    seed: int = 0

    def __repr__(self):
        changed = [f.name for f in dataclasses.fields(self) if getattr(self, f.name) != f.default]
        return f"Case({', '.join(f'{name}={getattr(self, name)!r:.400}' for name in changed)})"

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def build(self, device):
        return _Builder(self, device).call()


def in_memory(x, kind):
    """The same values with other strides. What lies between them is NaN."""
    if kind in ("dense", "fused"):
        return x
    if kind == "permuted":
        return x.movedim(-2, 0).contiguous().movedim(0, -2)
    if kind.startswith("offset"):
        return x.new_full((x.numel() + 3,), math.nan)[int(kind[-1]) :][: x.numel()].view(x.shape).copy_(x)
    *lead, columns = x.shape
    if kind == "every_other":
        return x.new_full((*lead, 2 * columns), math.nan)[..., ::2].copy_(x)
    assert kind == "wide"
    room = x.new_full((*(size + 1 for size in lead), columns + 24), math.nan)
    return room[(*(slice(size) for size in lead), slice(8, 8 + columns))].copy_(x)


class _Builder:
    def __init__(self, case, device):
        self.case, self.device = case, device
        self.generator = torch.Generator(device).manual_seed(case.seed)
        self.layout = case.layout if case.pack is None else "thd"
        self.sizes = {
            "b": case.batch if case.pack is None else len(case.pack),
            "h": case.heads,
            "q": case.queries,
            "k": case.queries if case.keys is None else case.keys,
            "1": 1,
        }
        shared = case.pack is not None and case.pack_kv is None and case.lengths_kv is None
        self.unused = {
            "q": self.unused_rows("q", case.pack, case.lengths_q),
            "k": self.unused_rows("k", case.pack_kv or case.pack, case.lengths_q if shared else case.lengths_kv),
        }

    def normal(self, shape, dtype):
        return torch.randn(shape, generator=self.generator, device=self.device, dtype=dtype)

    def integers(self, values):
        return None if values is None else torch.tensor(values, dtype=self.case.index_dtype, device=self.device)

    def starts(self, pack):
        return None if pack is None else self.integers([0, *itertools.accumulate(pack)])

    def unused_rows(self, side, pack, lengths):
        """[tokens], or [batch, rows]."""
        if pack is None:
            rows = self.sizes[side]
            used = torch.tensor([rows] * self.sizes["b"] if lengths is None else lengths, dtype=torch.int64)
            return (torch.arange(rows) >= used[:, None]).to(self.device)
        flags = b"".join(
            bytes(used) + b"\1" * (slots - used) for slots, used in zip(pack, lengths or pack, strict=True)
        )
        flags += b"\1" * (self.case.tail + 1)  # frombuffer refuses an empty buffer
        return torch.frombuffer(bytearray(flags), dtype=torch.bool)[:-1].to(self.device)

    def rows(self, side, heads, dim):
        unused = self.unused[side][..., None, None]
        x = self.normal((*unused.shape[:-2], heads, dim), self.case.dtype).masked_fill_(unused, math.nan)
        return x if self.layout == "thd" else x.permute(["bshd".index(axis) for axis in self.layout]).contiguous()

    def inputs(self):
        case, axis = self.case, self.layout.index("h")
        q = self.rows("q", case.heads, case.dim).mul_(case.gain)
        k = self.rows("k", case.kv_heads or case.heads, case.dim)
        v = self.rows("k", case.kv_heads or case.heads, case.value_dim or case.dim)
        if case.offsets:
            share_offsets(q, k, v, *case.offsets)
        if case.tied:
            tie_maxima(q, k, self.layout, case.tied / (case.scale or case.dim**-0.5))
        if case.memory == "fused" and k.shape == v.shape:
            if q.select(axis, 0).shape == k.select(axis, 0).shape:
                return torch.cat([q, k, v], axis).split([x.shape[axis] for x in (q, k, v)], axis)
            return q, *torch.stack([k, v], -2).unbind(-2)
        return [in_memory(x, case.memory) for x in (q, k, v)]

    def mask_object(self):
        case = self.case
        sizes = self.sizes | {"g": case.kv_heads or case.heads}
        if case.pack is not None:
            sizes |= {side: len(unused) for side, unused in self.unused.items()}
            sizes["longest"] = max(case.pack_kv or case.pack, default=0)
        return case.mask.build(sizes, case.pack is not None, case.index_dtype, case.seed, self.device)

    def mask(self):
        if isinstance(self.case.mask, Pattern):
            return self.mask_object()
        shape, block = [self.sizes[axis] for axis in self.case.mask], self.case.mask_block
        keeps = self.normal(shape, torch.float32) > -0.5
        for axis in range(-min(2, len(shape)), 0) if block > 1 else ():
            keeps = keeps.index_select(axis, torch.arange(shape[axis], device=self.device) // block)
        return keeps

    def bias(self):
        case = self.case
        bias = self.normal([self.sizes[axis] for axis in case.bias], case.bias_dtype or case.dtype)
        if case.bias.startswith("b") and case.bias.endswith("qk"):
            bias.masked_fill_(self.unused["q"][:, None, :, None] | self.unused["k"][:, None, None, :], math.nan)
        return bias.requires_grad_(case.bias_grad)

    def keywords(self):
        case = self.case
        keywords = {
            "layout": self.layout,
            "cu_seqlens_q": self.starts(case.pack),
            "cu_seqlens_kv": self.starts(case.pack_kv),
            "lengths_q": self.integers(case.lengths_q),
            "lengths_kv": self.integers(case.lengths_kv),
            "return_max_logit": case.max_logit,
        }
        for name in ("causal", "window", "chunk", "align", "scale", "softcap", "deterministic", "return_lse"):
            keywords[name] = getattr(case, name)
        if case.dropout:
            keywords |= {"dropout": case.dropout, "seed": (case.seed + 1) * 0x5DEECE66D1234567 % 2**63}
            keywords |= {"head_offset": case.head_offset, "sequence_offset": case.sequence_offset}
        if case.mask:
            keywords["mask"] = self.mask()
        if case.bias:
            keywords["bias"] = self.bias()
        if case.alibi:
            # In float64 the rule allows 64 epsilons and nothing more, which scores in the hundreds exceed by rounding.
            steepest = 0.01 if case.dtype == torch.float64 else 0.25
            shape = [self.sizes[axis] for axis in case.alibi]
            keywords["alibi_slopes"] = steepest * torch.exp2(-3 * self.normal(shape, torch.float32).abs())
        if case.sinks:
            keywords["sinks"] = (2 * self.normal([case.heads], case.sinks) + 1).requires_grad_()
        return keywords

    def call(self):
        case, grad_lse = self.case, None
        q, k, v = self.inputs()
        grad_out = in_memory(self.rows("q", case.heads, case.value_dim or case.dim), case.grad_memory)
        if case.grad_lse:
            unused = self.unused["q"].unsqueeze(-2)
            shape = (*unused.shape[:-2], case.heads, unused.shape[-1])
            grad_lse = self.normal(shape, case.dtype).masked_fill_(unused, math.nan)
        return Call(q, k, v, self.keywords(), grad_out, grad_lse)


@contextlib.contextmanager
def poisoned_allocations():
    """Makes PyTorch fill new outputs and workspaces with NaN, as it does in its deterministic mode."""
    # The public switch imports the compiler, which takes seconds in every worker.
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before[0], warn_only=before[1])


def run(call, target, **overrides):
    if "dropout" in target.lacks and call.keywords.get("dropout"):
        pytest.skip(f"{target.backend} has a dropout mask of its own")
    with poisoned_allocations():
        return call.run(**{"backend": target.backend, **overrides})


def assert_accurate(call, results, description=""):
    if faults := call.faults(results):
        right = [name for name in results if not any(fault.startswith(f"{name}:") for fault in faults)]
        test = os.environ.get("PYTEST_CURRENT_TEST", "").removesuffix(" (call)")
        lines = [*faults, f"right: {', '.join(right) or 'nothing'}", str(description), f"rerun: pytest '{test}'"]
        pytest.fail("\n".join(filter(None, lines)), pytrace=False)


def check_call(call, target, description=""):
    results = run(call, target)
    assert_accurate(call, results, description)
    return results


def check(case, target):
    return check_call(case.build(target.device), target, case)


def named(cases):
    """Parametrizes a test's `case` from a dictionary."""
    return pytest.mark.parametrize("case", cases.values(), ids=cases.keys())
