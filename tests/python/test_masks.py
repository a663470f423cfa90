"""A ladder of masks, from one plain tile to every option at once. Look at the first rung that fails."""

import pytest
import torch
from cases import Case, check, named, run
from drawn_masks import Pattern
from steps import assert_same

pytestmark = pytest.mark.backends("hopper", "ampere", "cpu", "reference")

RANGES = Pattern("ranges")
SCATTERED_RANGES = Pattern("ranges", "scattered", "bh", entries=4)
BLOCKS = Pattern("indices", "scattered", entries=2, block=(128, 128))
ODD_BLOCKS = Pattern("indices", "scattered", "bg", entries=5, block=(50, 24))
TOP_K = Pattern("indices", "scattered", "b1", entries=40)
TILES = Pattern("function", "scattered", "bh")

DENSE = Case(queries=300, keys=390)
PACKED = Case(pack=(130, 0, 1, 257), pack_kv=(200, 5, 0, 270), lengths_q=(129, 0, 1, 257), lengths_kv=(190, 5, 0, 270))
OPTIONS = {"heads": 4, "kv_heads": 2, "softcap": 5.0, "alibi": "h", "sinks": torch.float32, "dropout": 0.1}
OPTIONS |= {"causal": True, "window": (170, 0), "grad_lse": True, "max_logit": True, "deterministic": True}
PADDED = Case(queries=200, keys=270, batch=2, lengths_q=(200, 131), lengths_kv=(257, 140), bias="1hqk", **OPTIONS)

LADDER = {
    "ranges-one-tile": Case(queries=128, mask=RANGES),
    "ranges-documents": Case(queries=512, heads=1, mask=RANGES),
    "ranges-causal-d128": Case(queries=400, heads=1, dim=128, causal=True, mask=RANGES),
    "ranges-scattered": DENSE.but(mask=SCATTERED_RANGES, index_dtype=torch.int64),
    "ranges-uneven": DENSE.but(mask=Pattern("ranges", "uneven", entries=2)),
    "ranges-packed": PACKED.but(mask=SCATTERED_RANGES, tail=3),
    "blocks-whole-tiles": Case(queries=384, mask=BLOCKS),
    "blocks-odd": DENSE.but(batch=2, heads=2, kv_heads=1, mask=ODD_BLOCKS),
    "blocks-none-listed": DENSE.but(mask=BLOCKS._replace(entries=0)),
    "top-k": DENSE.but(heads=4, kv_heads=1, mask=TOP_K, index_dtype=torch.int64),
    "top-k-same-key": DENSE.but(mask=Pattern("indices", "same")),
    "top-k-packed": PACKED.but(causal=True, mask=TOP_K._replace(block=(1, 4))),
    "function-documents": Case(queries=400, mask=Pattern("function", shared="1h")),
    "function-scattered": DENSE.but(mask=TILES),
    "block-mask": DENSE.but(mask=Pattern("block_mask", "scattered", block=(64, 200))),
    "one-query": Case(queries=1, keys=700, batch=2, heads=4, kv_heads=1, mask=SCATTERED_RANGES),
    "few-tokens": Case(queries=7, batch=5, mask=TOP_K._replace(entries=3)),
    "d192-v128": DENSE.but(heads=1, dim=192, value_dim=128, mask=TILES),
    "d256": Case(queries=150, keys=270, heads=1, dim=256, dtype=torch.float16, mask=RANGES._replace(entries=2)),
    "float32": DENSE.but(heads=1, dtype=torch.float32, mask=ODD_BLOCKS),
    "ranges-everything": PADDED.but(mask=SCATTERED_RANGES._replace(shared="bg")),
    "blocks-everything": PADDED.but(mask=ODD_BLOCKS),
    "top-k-everything": PADDED.but(mask=TOP_K),
    "function-everything": PADDED.but(mask=TILES),
    "packed-everything": PACKED.but(mask=RANGES._replace(entries=3), **OPTIONS),
}


@named(LADDER)
def test_ladder(target, case):
    check(case, target)


@named(
    {name: Case(**sizes) for name, sizes in {"no-keys": {"queries": 5, "keys": 0}, "no-queries": {"keys": 5}}.items()}
)
@pytest.mark.parametrize("pattern", [RANGES, TOP_K, TILES], ids=lambda pattern: pattern.constructor)
def test_empty_sides(target, case, pattern):
    check(case.but(mask=pattern), target)


@pytest.mark.parametrize("pattern", [SCATTERED_RANGES, TOP_K, TILES], ids=lambda pattern: pattern.constructor)
def test_deterministic_bits_repeat(target, pattern):
    call = Case(queries=260, heads=4, kv_heads=1, dim=32, deterministic=True, mask=pattern).build(target.device)
    assert_same(run(call, target), run(call, target))


@pytest.mark.parametrize(
    "pattern",
    [RANGES, SCATTERED_RANGES, BLOCKS, TOP_K, TOP_K._replace(style="same", entries=150), TILES],
    ids=lambda pattern: f"{pattern.constructor}-{pattern.style}-{pattern.entries}",
)
@pytest.mark.parametrize("causal", [False, True])
def test_the_cpus_bits_do_not_depend_on_its_threads(pattern, causal):
    call = Case(queries=1100, kv_heads=1, dim=32, dtype=torch.float32, causal=causal, mask=pattern).build("cpu")
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(call.run(backend="cpu"))
    finally:
        torch.set_num_threads(before)
    assert_same(results[1], results[0])
    assert_same(results[2], results[0])
