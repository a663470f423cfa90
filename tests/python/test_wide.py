"""hopper's kernels for heads above 256, and those that gather each query's chosen keys.

The ladders rise from one tile to everything at once, so look at the first rung that fails. `-k random --draws N` draws.
"""

import dataclasses

import pytest
import torch
from cases import MEMORY, Case, check_call, named
from drawn_masks import Pattern
from test_property import Draw

from clearhead._verify.accuracy import CountedValuesCall, SharedValuesCall

pytestmark = pytest.mark.backends("hopper")


@dataclasses.dataclass(frozen=True, repr=False)
class Wide(Case):
    dim: int = 512
    values: str = "own"  # or "view" or "count", of the keys' first columns; or "keys"

    def build(self, device):
        call = super().build(device)
        if self.values == "own":
            return call
        if self.values == "count":
            return CountedValuesCall(**vars(call) | {"v": call.k})
        call.v = call.k[..., : self.value_dim or self.dim]
        return SharedValuesCall(**vars(call)) if self.values == "keys" else call


def top(entries, style="scattered", shared="11", block=1):
    return Pattern("indices", style, shared, entries, (1, block))


def check(case, target, family):
    call = case.build(target.device)
    kernels = call.plan(backend=target.backend).kernels
    assert {name.split("/")[0] for name in kernels.values()} == {family}, f"{case} runs on {kernels}"
    return check_call(call, target, case)


EVERYTHING = {
    "softcap": 5.0,
    "alibi": "bh",
    "sinks": torch.float32,
    "dropout": 0.2,
    "grad_lse": True,
    "max_logit": True,
}
DENSE = Wide(queries=333, causal=True, heads=4, kv_heads=2)
PACKED = DENSE.but(queries=0, pack=(130, 0, 1, 257, 64), tail=3)
LATENT = {"dim": 576, "value_dim": 512}

WIDE = {
    "one-tile": Wide(queries=64, heads=1),
    "several-steps": Wide(queries=64, keys=320, heads=1),
    "ragged-edges": Wide(queries=100, keys=201),
    "causal-grouped": DENSE,
    "fp16": DENSE.but(dtype=torch.float16),
    "latent": DENSE.but(**LATENT),
    "latent-view": DENSE.but(**LATENT, values="view"),
    "values-are-keys": DENSE.but(values="keys"),
    "d264": DENSE.but(dim=264),
    "d64-v320": DENSE.but(dim=64, value_dim=320),
    "d520-v8": DENSE.but(dim=520, value_dim=8),
    "d333-copied": DENSE.but(dim=333, memory="offset1"),
    "packed": PACKED,
    "no-queries-for-keys": PACKED.but(pack=(0, 70, 0, 5), pack_kv=(130, 200, 9, 0)),
    "padded": DENSE.but(batch=3, lengths_q=(333, 0, 70), lengths_kv=(100, 50, 333), layout="sbhd"),
    "window": DENSE.but(queries=700, window=(100, 0)),
    "chunk": DENSE.but(queries=700, chunk=200, causal=False),
    "decoding": Wide(
        batch=3, queries=2, keys=700, lengths_kv=(700, 1, 65), heads=70, kv_heads=1, causal=True, **LATENT
    ),
    "many-items": Wide(batch=5, queries=300, heads=12, kv_heads=3, causal=True, dim=320),
    "boolean-mask": DENSE.but(mask="b1qk"),
    "bias": DENSE.but(bias="1hqk", **LATENT),
    "ranges": PACKED.but(mask=Pattern("ranges", "scattered", "1h", entries=3)),
    "blocks": DENSE.but(mask=Pattern("indices", "scattered", "bh", entries=4, block=(50, 24))),
    "everything": PACKED.but(**EVERYTHING, **LATENT, window=(150, 0), deterministic=True),
    "shared-offsets": Wide(queries=512, heads=1, offsets=(30, 4), values="own"),
    "a-few-large-weights": Wide(
        queries=7, heads=3, dim=273, causal=True, alibi="h", gain=3.0, offsets=(0, 20), tied=14
    ),
    "huge-scores": DENSE.but(gain=3000.0),
}

TOP = Wide(queries=150, keys=400, heads=64, kv_heads=1, causal=True, mask=top(100))
TOP_PACKED = TOP.but(queries=0, keys=None, pack=(130, 0, 1, 157), tail=3)

GATHERED = {
    "one-step": TOP.but(queries=1, causal=False, mask=top(64, "documents")),
    "several-steps": TOP.but(queries=3, mask=top(300)),
    "top-k": TOP,
    "deterministic": TOP.but(deterministic=True),
    "values-are-keys": TOP.but(values="keys"),
    "values-are-keys-deterministic": TOP.but(values="keys", deterministic=True, dropout=0.1),
    "fp16": TOP.but(dtype=torch.float16, values="keys"),
    "latent": TOP.but(**LATENT),
    "latent-view": TOP.but(**LATENT, values="view"),
    "latent-count": TOP.but(**LATENT, values="count"),
    "latent-count-deterministic": TOP.but(**LATENT, values="count", deterministic=True),
    "a-count-within-a-panel": TOP.but(dim=320, value_dim=200, values="count"),
    "a-count-that-is-copied": TOP.but(dim=333, value_dim=77, values="count", memory="offset1"),
    "many-items": TOP.but(queries=500, keys=700, mask=top(300), values="keys"),
    "many-items-with-options": TOP.but(queries=500, keys=700, mask=top(300), **EVERYTHING, **LATENT),
    "two-copies": TOP.but(queries=300, keys=333, heads=128, kv_heads=2, dim=264, value_dim=136),
    "two-copies-for-early-queries": TOP.but(queries=2400, keys=5000, heads=4, mask=top(200), **LATENT),
    "two-copies-packed": TOP_PACKED.but(pack=(300, 0, 7, 250), mask=top(200), dtype=torch.float16, **LATENT),
    "sums-beyond-the-cache": TOP.but(queries=300, keys=13000, heads=4, mask=top(200), **LATENT, values="view"),
    "same-key": TOP.but(causal=False, values="keys", mask=top(1, "same")),
    "same-keys": TOP.but(causal=False, deterministic=True, mask=top(70, "same")),
    "empty-lists": TOP.but(mask=top(70, "uneven"), sinks=torch.float32, grad_lse=True),
    "blocks-of-4": TOP.but(heads=32, kv_heads=2, dim=256, keys=900, mask=top(20, shared="1g", block=4)),
    "blocks-of-3": TOP.but(window=(250, 0), mask=top(40, block=3)),
    "130-heads": TOP.but(queries=40, heads=130, dim=72, value_dim=136, mask=top(70)),
    "a-list-for-each-head": TOP.but(batch=2, queries=40, keys=2000, heads=4, kv_heads=2, mask=top(9, shared="bh")),
    "packed": TOP_PACKED,
    "padded": TOP.but(batch=2, queries=60, lengths_q=(60, 7), lengths_kv=(100, 400), mask=top(100, shared="b1")),
    "bias": TOP.but(queries=40, bias="1hqk"),
    "everything": TOP_PACKED.but(**EVERYTHING, **LATENT, values="view", index_dtype=torch.int64),
    "shared-offsets": TOP.but(offsets=(30, 4)),
    "huge-scores": TOP.but(gain=3000.0),
}


@named(WIDE)
def test_wide_ladder(case, gpu_target):
    check(case, gpu_target, "wide")


@named(GATHERED)
def test_gathered_ladder(case, gpu_target):
    check(case, gpu_target, "gathered")


class WideDraw(Draw):
    def head_sizes(self, narrow):
        dim = self.choice((512, 512, 576, 576, 8 * self.randint(33, 72), self.randint(257, 576), *narrow))
        value_dim = min(dim, 512) if self.chance(0.7) else self.choice((64, 256, 8 * self.randint(1, 64)))
        sharing = ("view", "keys") if value_dim == dim else ("view", "count") if value_dim < dim else ()
        return {"dim": dim, "value_dim": value_dim, "values": self.choice(("own", *sharing))}

    def wide(self, target, group, scores, narrow=()):
        kv_heads = self.choice((1, 1, 2, 3))
        sizes, heads = self.sizes(scores / (kv_heads * group)), self.head_sizes(narrow)
        return Wide(
            **sizes,
            **heads,
            **self.features(dense="pack" not in sizes),
            heads=kv_heads * group,
            kv_heads=kv_heads,
            dtype=self.choice(target.dtypes),
            memory=self.maybe(0.4, *MEMORY) or "dense",
            grad_memory=self.maybe(0.3, *MEMORY) or "dense",
            seed=self.getrandbits(31),
            offsets=self.maybe(0.2, (30, 4), (-12, -9), (60, 0), (0, 20)) if heads["values"] == "own" else None,
            tied=self.maybe(0.1, 5, 9, 14),
        )


def test_random_wide_case(gpu_target, draw):
    draws = WideDraw(f"wide {draw}")
    check(draws.wide(gpu_target, draws.choice((1, 1, 2, 3, 8, 16)), 2_000_000), gpu_target, "wide")


def test_random_top_k(gpu_target, draw):
    """Where the lists name much of a short sequence, the planner may choose to compute all of it."""
    draws = WideDraw(f"top-k {draw}")
    case = draws.wide(gpu_target, draws.choice((16, 64, 64, 64, 65, 128)), 6_000_000, narrow=(64, 128, 192, 256))
    block = draws.choice((1, 1, 1, 2, 3, 4, 64))
    entries = draws.choice((0, 1, 2, 7, 32, 64, 65, 200)) // (1 if block < 64 else 16)
    style = draws.choice(("scattered", "scattered", "documents", "uneven", "same"))
    case = case.but(mask=top(entries, style, draws.choice("b1") + draws.choice("g11"), block), mask_block=1)
    check_call(case.build(gpu_target.device), gpu_target, case)
