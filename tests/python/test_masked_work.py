"""Masks at sizes where the GPU's blocks take many items each: long lines, split tiles, and sums with many parts."""

import pytest
import torch
from cases import Case, assert_accurate, check, check_call, named, run
from drawn_masks import Pattern
from steps import assert_same

from clearhead import Mask
from clearhead._verify.accuracy import Call

pytestmark = pytest.mark.backends("hopper", "ampere")

TOKENS = 4400  # more than a word of tiles, whatever their size
HEADS = {
    "d64": {"dim": 64},
    "d128": {"dim": 128},
    "d128-dropout": {"dim": 128, "dropout": 0.1},
    "d128-softcap": {"dim": 128, "softcap": 5.0},
    "d192-v128": {"dim": 192, "value_dim": 128},
    "d256": {"dim": 256},
    "d256-softcap": {"dim": 256, "softcap": 5.0},
}


def documents(key):
    ends = torch.tensor([700, 730, 2900, 3000, 3968, TOKENS], device=key.device)
    return key, ends[torch.bucketize(key, ends, right=True)]


def sinks_and_window(key):
    return key, torch.where(key < 40, TOKENS, key + 300)


def summaries_last(key):
    return torch.where(key < TOKENS - 70, key - 100, 0), key + 100


def blind_middle(key):
    return torch.where(key < 2000, key, 3000), torch.where(key < 2000, 1500, key)


@pytest.mark.parametrize("deterministic", [False, True], ids=["free", "deterministic"])
@pytest.mark.parametrize("ranges_of", [documents, sinks_and_window, summaries_last, blind_middle])
@pytest.mark.parametrize("heads", HEADS)
def test_long_and_uneven_lines(gpu_target, heads, ranges_of, deterministic):
    call = Case(queries=TOKENS, kv_heads=1, deterministic=deterministic, **HEADS[heads]).build(gpu_target.device)
    ranges = torch.stack(ranges_of(torch.arange(TOKENS, device=gpu_target.device)), -1)
    call.keywords["mask"] = Mask.from_ranges(ranges.view(1, 1, -1, 1, 2))
    check_call(call, gpu_target)
    if deterministic:
        assert_same(run(call, gpu_target), run(call, gpu_target))


MANY = Case(pack=(150, 0, 17, 129, 270, 1) * 10, tail=5, heads=16, kv_heads=8)
GROUPED = Case(queries=1500, kv_heads=2, causal=True, mask=Pattern("ranges", "scattered", entries=2))
CROWDED = {
    "ranges": MANY.but(mask=Pattern("ranges", "scattered", "1g", entries=2)),
    "ranges-deterministic": MANY.but(mask=Pattern("ranges", "scattered", "1h"), deterministic=True, dim=128),
    "top-k": MANY.but(mask=Pattern("indices", "uneven", entries=3, block=(1, 40)), causal=True),
    "blocks": Case(queries=2100, heads=8, kv_heads=2, mask=Pattern("indices", "scattered", "1h", 4, (128, 128))),
    "small-blocks": Case(queries=2100, heads=4, dim=128, mask=Pattern("indices", "uneven", "11", 9, (64, 64))),
    "patterns": Case(queries=700, keys=8500, dim=128, mask=Pattern("function", "scattered", "1h")),
    "pool-too-small-forward": Case(queries=3, keys=2500, batch=110, heads=8, dim=8, mask="bhqk"),
    "pool-too-small-backward": Case(queries=2500, keys=3, batch=110, heads=8, dim=8, mask="bhqk"),
    "booleans": Case(queries=900, keys=4200, batch=2, dim=128, mask="b1qk", mask_block=200),
    "key-padding": Case(queries=500, batch=40, heads=6, mask="b11k", mask_block=100),
    "query-padding": Case(queries=500, batch=3, mask="b1q1", mask_block=100),
    "split-by-heads": GROUPED.but(heads=24, dim=128, dropout=0.1),
    "split-by-heads-in-order": GROUPED.but(heads=16, dim=256, deterministic=True),
    "split-prime-group": GROUPED.but(heads=14),
    "one-key-tile": Case(queries=9000, keys=77, heads=8, kv_heads=1, dim=128, mask=Pattern("ranges")),
}


@pytest.mark.parametrize("length", [2048, 64], ids=["overlapping", "too-little-work"])
def test_the_backward_begins_while_later_heads_are_prepared(gpu_target, length):
    """Too large for the oracle at once, so each document of one head is judged alone."""
    torch.manual_seed(0)
    q, k, v, grad = torch.randn(4, 1, 8192, 32, 64, dtype=torch.bfloat16, device=gpu_target.device)
    start = torch.arange(8192, device=gpu_target.device) // length * length
    mask = Mask.from_ranges(torch.stack([start, start + length], -1).view(1, 1, -1, 1, 2))
    results = run(Call(q, k, v, {"layout": "bshd", "mask": mask}, grad), gpu_target)
    for head in (0, 7, 8, 31):
        own = {
            name: x[:, :, head].reshape(-1, length, 1, 64)
            for name, x in (results | {"q": q, "k": k, "v": v, "grad": grad}).items()
        }
        assert_accurate(Call(own.pop("q"), own.pop("k"), own.pop("v"), {"layout": "bshd"}, own.pop("grad")), own)


@named(CROWDED)
def test_more_items_than_blocks(gpu_target, case):
    check(case, gpu_target)
