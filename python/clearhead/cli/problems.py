"""A problem in a few words, and the tensors that it stands for."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from clearhead._masks.mask import Mask
from clearhead._masks.stand_ins import random_indices, random_ranges
from clearhead._verify.accuracy import Call
from clearhead._verify.inputs import share_offsets, tie_maxima
from clearhead.cli.spelling import DTYPES

Integers = tuple[int, ...]

_SEED = 20240229
_PASSED_ON = ("layout", "causal", "window", "chunk", "align", "scale", "softcap", "dropout", "deterministic")


def running_totals(lengths: Integers) -> Integers:
    return (0, *itertools.accumulate(lengths))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    """With layout "thd", `seq` and `kv_seq` count all tokens and `batch` is unused."""

    layout: str = "bshd"
    batch: int = 1
    seq: int
    kv_seq: int | None = None
    heads: int
    kv_heads: int | None = None
    dim: int
    value_dim: int | None = None
    dtype: str = "bf16"
    cu_seqlens_q: Integers | None = None
    cu_seqlens_kv: Integers | None = None
    lengths_q: Integers | None = None
    lengths_kv: Integers | None = None
    page_size: int | None = None  # k and v are a cache, with room for `kv_seq` keys in each sequence
    causal: bool = False
    window: tuple[int, int] | None = None
    chunk: int | None = None
    align: str = "bottom_right"
    scale: float | None = None
    softcap: float | None = None
    mask: bool = False
    ranges: int | None = None  # a Mask with so many for each key
    indices: int | None = None  # a Mask with so many in each list
    block: tuple[int, int] = (1, 1)  # of the indices
    mask_mod: Callable[..., Tensor] | None = None
    bias: bool = False
    alibi: bool = False
    sinks: bool = False
    dropout: float = 0.0
    deterministic: bool = False
    # What only a run of the problem notices.
    results: tuple[str, ...] = ()  # beside out: some of "lse", "grad_lse" and "max_logit"
    shift: float = 0.0  # added to q and taken from k, for very negative logits
    gain: float = 1.0  # multiplies q
    offsets: tuple[float, float] | None = None  # that all keys and all values share
    tied: float | None = None  # how far the dot products of some equal keys lie above the rest
    fused: bool = False  # q, k and v are views of one projection
    padding: float | None = None  # fills the rows that no sequence uses

    def but(self, **changes: Any) -> Problem:
        return dataclasses.replace(self, **changes)

    def _shape(self, rows: int, heads: int, dim: int) -> list[int]:
        sizes = {"b": self.batch, "s": rows, "t": rows, "h": heads, "d": dim}
        return [sizes[axis] for axis in self.layout]

    def _fill_padding(self, x: Tensor, starts: Integers | None, lengths: Integers | None) -> None:
        if self.padding is None:
            return
        if starts is None:
            for sequence, length in enumerate(lengths or ()):
                x.permute([self.layout.index(axis) for axis in "bshd"])[sequence, length:] = self.padding
            return
        x[starts[-1] :] = self.padding
        for start, end, length in zip(starts, starts[1:], lengths or (), strict=False):
            x[start + length : end] = self.padding

    def _mask_object(self, keys: int, generator: torch.Generator, device: str) -> Mask:
        if self.mask_mod is not None:
            return Mask.from_function(self.mask_mod, self.batch, self.heads, self.seq, keys, device)
        outer = [1] if self.layout == "thd" else [self.batch, 1]
        with torch.device("meta" if device == "meta" else "cpu"):
            if self.ranges is not None:
                return Mask.from_ranges(random_ranges([*outer, keys, self.ranges, 2], self.seq, generator).to(device))
            lists, blocks = -(-self.seq // self.block[0]), -(-keys // self.block[1])
            indices = random_indices([*outer, lists, self.indices or 0], blocks, generator)
        return Mask.from_indices(indices.to(device), self.block)

    def _paged(self, normal: Callable[[list[int]], Tensor], dims: Integers) -> tuple[Tensor, Tensor, Tensor]:
        """k, v and a table that lists the pages backwards. Unused slots hold `padding`."""
        assert self.page_size is not None
        batch = self.batch if self.cu_seqlens_q is None else len(self.cu_seqlens_q) - 1
        most = -(-(self.seq if self.kv_seq is None else self.kv_seq) // self.page_size)
        k, v = (normal([batch, most * self.page_size, self.kv_heads or self.heads, dim]) for dim in dims)
        for x in (k, v):
            self.but(layout="bshd")._fill_padding(x, None, self.lengths_kv)
        table = torch.arange(batch * most, dtype=torch.int32, device=k.device).flip(0).view(batch, most)
        k, v = (x.view(batch * most, self.page_size, *x.shape[2:]).flip(0) for x in (k, v))
        return k, v, table

    def build(self, device: str) -> Call:
        """Seeded random tensors, the same on every device. On "meta" they take no memory."""
        generator = torch.Generator().manual_seed(_SEED)
        keys = self.seq if self.kv_seq is None else self.kv_seq
        kv_heads, value_dim = self.kv_heads or self.heads, self.value_dim or self.dim

        def normal(shape: list[int], mean: float = 0, deviation: float = 1, dtype: str = self.dtype) -> Tensor:
            if device == "meta":
                return torch.empty(shape, dtype=DTYPES[dtype], device=device)
            return torch.empty(shape).normal_(mean, deviation, generator=generator).to(device, DTYPES[dtype])

        q = normal(self._shape(self.seq, self.heads, self.dim), self.shift, self.gain)
        k = normal(self._shape(keys, kv_heads, self.dim), -self.shift)
        v = normal(self._shape(keys, kv_heads, value_dim))
        grad_out = normal(self._shape(self.seq, self.heads, value_dim))
        if self.offsets:
            share_offsets(q, k, v, *self.offsets)
        if self.tied:
            tie_maxima(q, k, self.layout, self.tied)
        for x in (q, grad_out):
            self._fill_padding(x, self.cu_seqlens_q, self.lengths_q)
        for x in (k, v) if self.page_size is None else ():
            lengths = self.lengths_kv or (self.lengths_q if self.cu_seqlens_kv is None else None)
            self._fill_padding(x, self.cu_seqlens_kv or self.cu_seqlens_q, lengths)
        if self.fused:
            q, k, v = torch.stack([q, k, v], -3).unbind(-3)

        keywords = {name: getattr(self, name) for name in _PASSED_ON}
        for name in ("cu_seqlens_q", "cu_seqlens_kv", "lengths_q", "lengths_kv"):
            if (values := getattr(self, name)) is not None:
                keywords[name] = torch.tensor(values, dtype=torch.int32, device=device)
        if self.page_size is not None:
            k, v, keywords["page_table"] = self._paged(normal, (self.dim, value_dim))
        if self.dropout:
            keywords["seed"] = _SEED
        if self.mask:
            keywords["mask"] = normal([self.batch, 1, self.seq, keys]) > -0.5
        if self.ranges is not None or self.indices is not None or self.mask_mod is not None:
            keywords["mask"] = self._mask_object(keys, generator, device)
        if self.bias:
            keywords["bias"] = normal([1, self.heads, self.seq, keys]).requires_grad_()
        if self.alibi:
            keywords["alibi_slopes"] = alibi_slopes([self.heads]).to(device)
        if self.sinks:
            keywords["sinks"] = normal([self.heads], 1, 2, "fp32").requires_grad_()
        keywords |= {f"return_{name}": True for name in ("lse", "max_logit") if name in self.results}
        lse_shape = [self.heads, self.seq] if self.layout == "thd" else [self.batch, self.heads, self.seq]
        return Call(q, k, v, keywords, grad_out, normal(lse_shape) if "grad_lse" in self.results else None)


def alibi_slopes(shape: list[int]) -> Tensor:
    """The usual geometric series over the heads, which are the last dimension."""
    heads = shape[-1] if shape else 1
    return torch.logspace(-8 / max(heads, 1), -8, heads, base=2).expand(shape or [1]).reshape(shape).contiguous()


def packed(lengths: Integers, tail: int = 0, **fields: Any) -> Problem:
    return Problem(layout="thd", cu_seqlens_q=running_totals(lengths), seq=sum(lengths) + tail, **fields)


def _checks() -> dict[str, Problem]:
    dense = Problem(batch=2, seq=200, heads=2, dim=64)
    causal, cross = dense.but(causal=True), dense.but(seq=77, kv_seq=200)
    pack = packed((130, 1, 0, 200, 37), heads=2, dim=64, causal=True)
    padded = dense.but(batch=3, lengths_q=(200, 17, 129), lengths_kv=(65, 200, 128))
    gaps = packed((140, 64, 40), 9, heads=2, dim=64, causal=True, lengths_q=(129, 64, 0))
    paged = packed((1, 1, 1), kv_seq=1100, heads=4, kv_heads=1, dim=128, causal=True, page_size=16, padding=math.nan)
    return {
        "dense": dense,
        "causal": causal,
        "fp16": causal.but(dtype="fp16"),
        "fp32": causal.but(dtype="fp32"),
        "d16": causal.but(dim=16),
        "d80": causal.but(dim=80),
        "d128": causal.but(dim=128),
        "d256": causal.but(dim=256, batch=1),
        "d192-v128": causal.but(dim=192, value_dim=128, batch=1),
        "long": causal.but(batch=1, heads=1, seq=1100, dim=128),
        "sbhd": causal.but(layout="sbhd"),
        "bhsd": causal.but(layout="bhsd"),
        "fused-qkv": pack.but(fused=True),
        "grouped": causal.but(heads=4, kv_heads=2),
        "cross": cross,
        "bottom-right": cross.but(causal=True),
        "top-left": cross.but(causal=True, align="top_left"),
        "decoding": cross.but(seq=1, causal=True, heads=4, kv_heads=1),
        "one-token": causal.but(batch=300, seq=1),
        "packed": pack,
        "packed-d128": pack.but(dim=128, heads=4, kv_heads=1),
        "packed-cross": pack.but(causal=False, cu_seqlens_kv=running_totals((64, 90, 5, 129, 0)), kv_seq=288),
        "paged-decoding": paged.but(lengths_kv=(1100, 1, 130)),
        "paged-prefill": paged.but(
            seq=134, cu_seqlens_q=(0, 130, 130, 134), lengths_kv=(200, 9, 300), deterministic=True
        ),
        "gaps": gaps,
        "padded": padded,
        "nan-in-gaps": gaps.but(padding=math.nan),
        "nan-in-padding": padded.but(padding=math.nan),
        "empty-rows": causal.but(kv_seq=77),
        "window": causal.but(window=(40, 0)),
        "two-sided-window": dense.but(window=(17, 70)),
        "chunk": causal.but(chunk=48),
        "scale": causal.but(scale=0.3),
        "softcap": causal.but(softcap=5.0, gain=3.0),
        "mask": dense.but(mask=True),
        "ranges": dense.but(seq=400, heads=1, ranges=2),
        "packed-ranges": pack.but(ranges=1, dropout=0.1),
        "blocks": dense.but(seq=300, indices=2, block=(128, 64)),
        "top-k": causal.but(heads=4, kv_heads=1, indices=32),
        "mask-function": dense.but(seq=300, batch=1, mask_mod=lambda b, h, q, k: (k < 128 * h) | ((q - k).abs() < 40)),
        "bias": causal.but(bias=True),
        "alibi": causal.but(alibi=True),
        "sinks": pack.but(sinks=True),
        "dropout": causal.but(dropout=0.1),
        "packed-dropout": pack.but(dropout=0.1, dim=128),
        "lse": causal.but(results=("lse",)),
        "lse-gradient": causal.but(results=("lse", "grad_lse")),
        "max-logit": causal.but(results=("max_logit",)),
        "deterministic": causal.but(deterministic=True, heads=4, kv_heads=1),
        "sharp": causal.but(gain=8.0),
        "negative-logits": dense.but(seq=64, shift=4.0),
        "shared-offsets": dense.but(batch=1, seq=512, offsets=(30, 4)),
        "packed-offsets": packed((700, 300), heads=1, dim=128, dtype="fp16", offsets=(30, 4)),
        "tied-maxima": dense.but(batch=1, seq=512, offsets=(30, 4), tied=40),
        "huge-softcap": causal.but(softcap=3e38),
        "everything": pack.but(heads=4, kv_heads=2, window=(90, 0), softcap=9.0, alibi=True, sinks=True, dropout=0.2),
    }


CHECKS = _checks()  # what `clearhead verify` runs
