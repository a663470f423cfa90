"""Long lists of small blocks on hopper's tiled kernels, whose planning turns them into bits first."""

import pytest
from cases import Case, check_call, named
from test_wide import top

pytestmark = pytest.mark.backends("hopper")

LONG = Case(queries=333, keys=700, heads=6, kv_heads=2, causal=True, mask=top(90))


@pytest.mark.sanitizer
@named(
    {
        "one-list-for-all": LONG.but(batch=2),
        "for-key-heads": LONG.but(batch=2, dim=256, mask=top(60, shared="bg", block=4)),
        "for-query-heads": LONG.but(batch=3, dim=128, mask=top(60, shared="1h", block=3)),
        "blocks-over-several-words": LONG.but(mask=top(30, "uneven", "b1", block=100)),
        "whole-tiles": LONG.but(causal=False, mask=top(100, "documents", block=5)),
        "padded": LONG.but(batch=3, lengths_q=(333, 0, 70), lengths_kv=(100, 50, 700), mask=top(90, shared="bg")),
        "deterministic": LONG.but(dim=128, deterministic=True, dropout=0.1),
        "several-windows": LONG.but(queries=130, keys=33000, heads=1, kv_heads=1, mask=top(1100, block=7)),
    }
)
def test_long_lists(case, gpu_target):
    call = case.build(gpu_target.device)
    assert all(name.startswith("hopper/") for name in call.plan(backend=gpu_target.backend).kernels.values())
    check_call(call, gpu_target, case)
