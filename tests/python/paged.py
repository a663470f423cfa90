"""Describes a paged problem in a few words, and puts sequences into a cache whose unused parts are hostile."""

import dataclasses
import itertools
import math
import random

import torch
from cases import in_memory

from clearhead._verify.accuracy import Call

CACHE_MEMORY = ("dense", "heads_first", "fused", "fused_pages", "wide", "offset1", "every_other")
RUBBISH = (-1, 2**31 - 1, -(2**31), 10**6, 0)


def integers(values, device, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype).to(device)


def pack_queries(queries, layout, index_dtype=torch.int32, spare=0):
    """q and its keywords, from a [tokens, heads, size] for each sequence. The `spare` rows of padding are NaN."""
    counts, like = [len(x) for x in queries], queries[0]
    if layout == "thd":
        q = torch.cat([*queries, like.new_full((spare, *like.shape[1:]), math.nan)])
        return q, {"cu_seqlens_q": integers([0, *itertools.accumulate(counts)], q.device, index_dtype)}
    q = like.new_full((len(counts), max(counts) + spare, *like.shape[1:]), math.nan)
    for index, x in enumerate(queries):
        q[index, : len(x)] = x
    lengths = {"lengths_q": integers(counts, q.device, index_dtype)} if min(counts) < q.shape[1] else {}
    return q.permute(["bshd".index(axis) for axis in layout]).contiguous(), lengths


def unpack_results(out, lse, layout, counts):
    """For each sequence, its output as [tokens, heads, size] and its LSE as [tokens, heads]."""
    if layout == "thd":
        return list(zip(out[: sum(counts)].split(counts), lse.T[: sum(counts)].split(counts), strict=True))
    out = out.permute([layout.index(axis) for axis in "bshd"])
    return [(out[index, :count], lse[index].T[:count]) for index, count in enumerate(counts)]


def _with_strides(k, v, memory):
    if memory == "heads_first":
        return [x.transpose(1, 2).contiguous().transpose(1, 2) for x in (k, v)]
    if memory.startswith("fused") and k.shape == v.shape:
        axis = 1 if memory == "fused_pages" else 3
        return torch.stack([k, v], axis).unbind(axis)
    return [in_memory(x, "dense" if memory.startswith("fused") else memory) for x in (k, v)]


def page(keys, values, size, *, seed=0, memory="dense", index_dtype=torch.int32, spare_entries=1, shared=0):
    """A cache and its keywords, from a [tokens, heads, size] for each sequence.

    Pages lie in random order, unused slots and page 0 are NaN, and unused entries are rubbish. The whole pages among
    each sequence's first `shared` tokens are those of the longest sequence.
    """
    draw, device = random.Random(seed), keys[0].device
    lengths = [len(x) for x in keys]
    counts = [-(-length // size) for length in lengths]
    free = draw.sample(range(1, sum(counts) + 2), sum(counts))
    rows = [free[end - count : end] for count, end in zip(counts, itertools.accumulate(counts), strict=True)]
    slots = [torch.tensor(row, dtype=torch.int64)[:, None] * size + torch.arange(size) for row in rows]
    slots = torch.cat([x.flatten()[:length] for x, length in zip(slots, lengths, strict=True)]).to(device)

    def cache(parts):
        flat = parts[0].new_full(((len(free) + 2) * size, *parts[0].shape[1:]), math.nan)
        return flat.index_copy_(0, slots, torch.cat(parts)).unflatten(0, (-1, size))

    longest = max(rows, key=len)
    rubbish = RUBBISH + ((2**40, -(2**63)) if index_dtype == torch.int64 else ())
    table = []
    for row, length in zip(rows, lengths, strict=True):
        common = min(shared, length) // size
        table.append(longest[:common] + row[common:] + draw.choices(rubbish, k=len(longest) + spare_entries - len(row)))
    keywords = {
        "page_table": integers(table, device, index_dtype),
        "lengths_kv": integers(lengths, device, index_dtype),
    }
    return *_with_strides(cache(keys), cache(values), memory), keywords


@dataclasses.dataclass(frozen=True, repr=False)
class Paged:
    queries: tuple = ()  # of each sequence
    keys: tuple = ()  # the new tokens included
    page_size: int = 16
    layout: str = "thd"
    spare: int = 0  # rows of q that no sequence uses
    heads: int = 4
    kv_heads: int = 1
    dim: int = 64
    value_dim: int | None = None
    dtype: torch.dtype = torch.bfloat16
    q_memory: str = "dense"  # one of cases.MEMORY
    memory: str = "dense"  # one of CACHE_MEMORY
    index_dtype: torch.dtype = torch.int32
    table_memory: str = "dense"  # or "columns"
    spare_entries: int = 1
    shared: int = 0  # tokens of a common prompt
    causal: bool = True
    window: tuple | None = None
    chunk: int | None = None
    align: str = "bottom_right"
    scale: float | None = None
    softcap: float | None = None
    alibi: str | None = None  # "h" or "bh"
    sinks: torch.dtype | None = None
    deterministic: bool = False
    return_lse: bool = True
    max_logit: bool = False
    gain: float = 1.0  # multiplies q, to sharpen the softmax
    seed: int = 0

    def __repr__(self):
        changed = [f.name for f in dataclasses.fields(self) if getattr(self, f.name) != f.default]
        return f"Paged({', '.join(f'{name}={getattr(self, name)!r:.400}' for name in changed)})"

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def tensors(self, device):
        """Each sequence's queries, keys and values, and the options as keywords."""
        generator = torch.Generator(device).manual_seed(self.seed)

        def normal(*shape, dtype=self.dtype):
            return torch.randn(shape, generator=generator, device=device, dtype=dtype)

        q = normal(sum(self.queries), self.heads, self.dim).mul_(self.gain).split(self.queries)
        k = normal(sum(self.keys), self.kv_heads, self.dim).split(self.keys)
        v = normal(sum(self.keys), self.kv_heads, self.value_dim or self.dim).split(self.keys)
        names = ("causal", "window", "chunk", "align", "scale", "softcap", "deterministic", "return_lse")
        options = {name: getattr(self, name) for name in names} | {"return_max_logit": self.max_logit}
        if self.alibi:
            shape = [{"b": len(self.keys), "h": self.heads}[axis] for axis in self.alibi]
            steepest = 0.001 if self.dtype == torch.float64 else 0.25  # as in cases.py, for longer sequences
            options["alibi_slopes"] = steepest * torch.exp2(-3 * normal(*shape, dtype=torch.float32).abs())
        if self.sinks:
            options["sinks"] = 2 * normal(self.heads, dtype=self.sinks) + 1
        return q, k, v, options

    def build(self, device):
        queries, keys, values, options = self.tensors(device)
        q, of_queries = pack_queries(queries, self.layout, self.index_dtype, self.spare)
        names = ("seed", "memory", "index_dtype", "spare_entries", "shared")
        k, v, of_cache = page(keys, values, self.page_size, **{name: getattr(self, name) for name in names})
        if self.table_memory == "columns":
            of_cache["page_table"] = of_cache["page_table"].T.contiguous().T
        keywords = {"layout": self.layout, **options, **of_queries, **of_cache}
        no_gradient = q.new_zeros(()).expand(*q.shape[:-1], v.shape[-1])
        return Call(in_memory(q, self.q_memory), k, v, keywords, no_gradient)
