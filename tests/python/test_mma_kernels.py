"""Problems that reach the mma.sync kernels' rarer paths: large backward tiles, split keys and long bias sums."""

import pytest
import torch
from cases import Case, check, named

LONG = Case(queries=901, keys=1030, heads=4, kv_heads=2, dim=128)
SCORES = {"mask": "b1qk", "mask_block": 128, "softcap": 5.0, "alibi": "h", "dropout": 0.2}


@pytest.mark.backends("ampere")
@named(
    {
        "plain": LONG.but(dtype=torch.float16, causal=True),
        "narrow": LONG.but(dim=72, value_dim=104, lengths_q=(899,), lengths_kv=(1001,)),
        "window": LONG.but(window=(300, 70), dropout=0.1),
        "window-deterministic": LONG.but(window=(300, 0), deterministic=True),
        "scores": LONG.but(**SCORES, bias="1hqk"),
        "masked-window-deterministic": LONG.but(**SCORES, window=(500, 200), deterministic=True),
        "packed": Case(pack=(2000, 1, 700), heads=4, kv_heads=1, dim=128, chunk=450, tail=3),
        "d256": LONG.but(dim=256, causal=True),
        "d192-scores": LONG.but(**SCORES, dim=192, value_dim=128, dtype=torch.float16),
    }
)
def test_long_sequences(case, target):
    check(case, target)


CACHE = Case(batch=2, queries=3, keys=1500, heads=6, kv_heads=2, dim=128, causal=True)


@pytest.mark.backends("hopper", "ampere")
@named(
    {
        "scores": CACHE.but(mask="b11k", mask_block=200, bias="1hqk", softcap=5.0, alibi="bh"),
        "padded_queries": CACHE.but(lengths_q=(1, 0), lengths_kv=(700, 1500), sinks=torch.float32),
        "several_row_blocks": CACHE.but(queries=16, heads=10, dim=40, value_dim=72, chunk=512),
        "many_shares": CACHE.but(batch=1, queries=1, keys=20_000, heads=2, kv_heads=1, dim=64),
        "many_sequences": CACHE.but(batch=150, queries=1, keys=600, dim=8, lengths_kv=tuple(range(0, 600, 4))),
    }
)
def test_split_keys(case, target):
    check(case, target)


BIASED = Case(batch=5, queries=300, keys=264, heads=3, dim=24, value_dim=136)


@pytest.mark.backends("hopper", "ampere")
@named(
    {
        "over_sequences_and_heads": BIASED.but(bias="11qk", causal=True),
        "over_everything_but_keys": BIASED.but(bias="111k", window=(20, 20), dropout=0.1),
        "first_sequences_empty": BIASED.but(bias="11qk", lengths_q=(0, 0, 0, 300, 9), lengths_kv=(0, 9, 0, 264, 130)),
    }
)
def test_bias_gradient_of_many_terms(case, target):
    check(case, target)
