"""Problems that reach the hopper kernels' rarer paths: tall tiles, each way to sum, split heads, repeated steps."""

import math
import random

import pytest
import torch
from cases import Case, check, check_call, named, run
from steps import assert_same

# Rows that see 2048 keys get the tall forward at head size 64, and zeroed sums in the backward.
LONG = Case(queries=2130, keys=2210, heads=2, kv_heads=1)
# Sharp scores outgrow the softmax's reference, so that steps are taken again.
SHARP = Case(queries=300, keys=900, dim=128, gain=8.0)


@pytest.mark.backends("hopper")
@named(
    {
        "tall": LONG.but(dtype=torch.float16, sinks=torch.float32, grad_lse=True),
        "tall-padded": LONG.but(batch=3, lengths_q=(2130, 193, 0), lengths_kv=(2001, 0, 70), max_logit=True),
        "tall-packed": Case(pack=(6100, 1, 200), heads=1, dim=40, tail=5, gain=8.0),
        "zeroed-masked": LONG.but(dim=128, mask="1hqk", mask_block=256, dropout=0.1),
        "zeroed-keyless-rows": Case(queries=4500, keys=4100, heads=1, causal=True),
        "finished-keyless-rows": Case(queries=4500, keys=4100, heads=1, dim=128, causal=True),
        "finished-d32": Case(pack=(500, 130, 1, 260), heads=70, dim=24, causal=True, dropout=0.1),
        "finished-d192": Case(queries=450, dim=192, value_dim=128, causal=True, dropout=0.1, alibi="h"),
        "finished-d256": Case(queries=450, dim=256, causal=True, softcap=30.0),
        "finished-split-heads": Case(queries=700, heads=6, kv_heads=2, dim=128, causal=True),
        "finished-split-heads-d32": Case(queries=500, heads=6, kv_heads=2, dim=32),
        "started-d192": Case(queries=1100, dim=192, value_dim=128, causal=True, softcap=30.0),
        "zeroed-d32": LONG.but(dim=32, dropout=0.1),
        "tall-d16": Case(queries=4130, keys=4210, heads=1, dim=16),
        "tall-d24": Case(pack=(8300, 70), heads=1, dim=24, value_dim=8, tail=5, gain=8.0),
        "zeroed-heads-left-over-d16": Case(queries=900, heads=11, dim=16),
        "zeroed-heads-left-over-d24": Case(pack=(1300, 90), heads=5, dim=24, value_dim=8, tail=5),
        "zeroed-heads-left-over-d40": Case(batch=2, queries=900, heads=3, dim=40, layout="bhsd"),
        "zeroed-split-heads-d16": Case(queries=900, heads=18, kv_heads=9, dim=16, causal=True),
        "zeroed-d128": Case(queries=4200, heads=1, dim=128),
        "zeroed-d192": Case(queries=4200, heads=1, dim=192, value_dim=128, softcap=30.0),
        "zeroed-d256": Case(pack=(1500, 0, 100), heads=4, kv_heads=2, dim=256, softcap=30.0),
        "one-wave": Case(queries=1030, keys=2000, heads=16, kv_heads=4, dim=128),
        "heads-in-one-item": Case(batch=8, queries=520, heads=14, kv_heads=7, dim=128, causal=True, dropout=0.1),
        "head-by-head": Case(batch=8, queries=520, heads=14, kv_heads=7, window=(150, 10), deterministic=True),
        "sharp": SHARP.but(dtype=torch.float16),
        "sharp-dropout": SHARP.but(dropout=0.2),
        "dropout-past-the-last-key": Case(
            batch=3, queries=300, keys=128, dim=128, lengths_kv=(0, 128, 128), causal=True, dropout=0.2
        ),
        "dropout-with-offsets": Case(pack=(700, 130), heads=70, dim=128, offsets=(2.0, 2.0), dropout=0.2),
        "sharp-softcap": SHARP.but(softcap=50.0),
        "sharp-softcap-d256": SHARP.but(softcap=50.0, dim=256),
        "sharp-softcap-d192": SHARP.but(softcap=50.0, dim=192, value_dim=128),
        "alibi-ahead": SHARP.but(alibi="h", align="top_left", gain=1.0, heads=8),
        "around-the-huge-limit": SHARP.but(gain=250.0),
    }
)
def test_rarer_paths(case, target):
    check(case, target)


# These classes cut panels, and their sums' rows do not fill the lines of the cache.
@pytest.mark.backends("hopper")
@pytest.mark.parametrize(
    ("dim", "value_dim"), [(8, 16), (72, 72), (80, 80), (24, 80), (88, 96), (96, 40), (136, 160), (192, 184)]
)
@named(
    {
        "alone": Case(batch=2, queries=100, heads=3, dtype=torch.float16),
        "finished": Case(pack=(333, 1, 0, 131, 70, 259), heads=40, causal=True, tail=3),
        "in-order": Case(pack=(701, 130), heads=3, deterministic=True, dropout=0.1, dtype=torch.float16),
        "split-heads": Case(queries=700, heads=6, kv_heads=2, causal=True, dropout=0.1),
        "long": Case(queries=4200, heads=1, offsets=(2.0, 2.0)),
        "huge": SHARP.but(gain=250.0, window=(150, 20)),
    }
)
def test_classes_between_panels(case, dim, value_dim, target):
    check(case.but(dim=dim, value_dim=value_dim), target)


# With one key tile and a multiprocessor for each item, no kernel runs before the backward.
ALONE = Case(batch=3, queries=100, keys=128, heads=4, causal=True)


@pytest.mark.backends("hopper")
@named(
    {
        "side-results": ALONE.but(dim=128, sinks=torch.float32, grad_lse=True, dropout=0.1),
        "split-heads": ALONE.but(kv_heads=1, dim=24, softcap=30.0, dtype=torch.float16),
        "whole-groups": ALONE.but(batch=66, kv_heads=2, queries=70),
        "most-items": ALONE.but(batch=33),
        "too-many-items": ALONE.but(batch=34),
        "most-queries": ALONE.but(queries=384, causal=False, dim=128),
        "too-many-queries": ALONE.but(queries=385, causal=False, dim=128),
        "keyless-rows": ALONE.but(queries=170),
        "keyless-tile": ALONE.but(queries=200),
    }
)
def test_around_the_limits_of_items_that_stand_alone(case, target):
    check(case, target)


# Blocks go through many items of one step, and so end each while they begin the next.
@pytest.mark.backends("hopper")
@named(
    {
        "a-thread-for-each": Case(pack=(40, 3, 129, 0) * 64, heads=3, dim=128, sinks=torch.float32),
        "more-than-threads": Case(pack=(40, 3, 129, 0) * 64 + (7,), heads=3, dim=128, softcap=30.0),
    }
)
def test_many_short_items(case, target):
    check(case, target)


# Grids are sized for fewer sequences than these, and empty ones at the end are not read one by one.
@pytest.mark.backends("hopper", "ampere")
@named(
    {
        "empty-at-the-end": Case(pack=(140, 3, 130) + (0,) * 1100, heads=2, kv_heads=1, causal=True, tail=9),
        "empty-at-the-start": Case(pack=(0,) * 1100 + (140, 70), heads=2, kv_heads=1, softcap=30.0),
        "dropout-after-empty-ones": Case(pack=(0,) * 1100 + (140, 70) + (0,) * 900, heads=2, dropout=0.3),
        "tiny": Case(pack=(1, 2, 0, 3) * 300, heads=2, dim=128, causal=True, deterministic=True),
    }
)
def test_more_sequences_than_tiles(case, target):
    check(case, target)


# With about two items for each multiprocessor and rows that see enough keys, the backward starts on some heads while
# the kernel before it still prepares the others.
OVERLAPPED = Case(pack=(390, 0, 130, 1, 260), heads=37, dim=128)


@pytest.mark.backends("hopper")
@named(
    {
        "packed": OVERLAPPED.but(tail=300, sinks=torch.float32, grad_lse=True),
        "many-sequences": OVERLAPPED.but(pack=(400, 3, 260, 0) * 16, heads=3, dim=64, dropout=0.1),
        "split-heads": OVERLAPPED.but(pack=(400, 130, 390), heads=32, kv_heads=4, causal=True, deterministic=True),
        "whole-groups": OVERLAPPED.but(heads=72, kv_heads=36, dim=192, value_dim=128, dtype=torch.float16),
        "keyless-rows": Case(batch=4, queries=900, keys=600, heads=13, dim=128, causal=True),
        "narrow-window": Case(batch=4, queries=2100, heads=16, kv_heads=4, causal=True, window=(100, 0)),
        "bias": Case(batch=9, queries=400, heads=7, bias="1hqk"),
        "zeroed": Case(batch=2, queries=1030, heads=15, dim=32, softcap=30.0),
    }
)
def test_a_backward_that_overlaps_its_preparation(case, target):
    check(case, target)


# There a warp prepares several heads in a row, and finishes them two at a time.
@pytest.mark.backends("hopper")
@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize(("dim", "heads"), [(64, 37), (80, 22), (128, 31)])
def test_huge_scores_stay_in_their_head(dim, heads, dropout, target):
    case = Case(batch=8, queries=300, heads=heads, dim=dim, dropout=dropout, deterministic=True)
    call = case.but(grad_lse=True, sinks=torch.float32).build(target.device)
    plain = check_call(call, target)
    huge = torch.arange(heads, device=target.device) % 3 == 1
    call.q.detach()[:, :, huge] *= 512
    mixed = check_call(call, target)
    assert_same(*({name: results[name][:, :, ~huge] for name in ("dq", "dk", "dv")} for results in (mixed, plain)))


@pytest.mark.backends("hopper")
def test_an_overlap_with_a_slot_for_every_token(target):
    call = OVERLAPPED.but(dim=32, deterministic=True).build(target.device)
    starts = call.keywords["cu_seqlens_q"]
    slots = torch.cat([starts, starts[-1:].repeat(len(call.q))])
    assert_same(run(call, target, cu_seqlens_q=slots), check_call(call, target))


# Up to 32 sequences, each block of the forward finds its first item from the lengths, and the others in the list.
@pytest.mark.backends("hopper")
@pytest.mark.parametrize("sequences", [1, 2, 7, 31, 32, 33])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_first_items_agree_with_the_list(sequences, dim, target):
    draw = random.Random(sequences)
    pack = tuple(draw.choice([0, 1, 128, 129, 300, 400]) for _ in range(sequences - 1))
    check(Case(pack=(*pack, 300), pack_kv=(70, *pack), heads=max(3, 150 // sequences), dim=dim), target)


@pytest.mark.backends("hopper")
def test_first_items_skip_the_ranks_that_a_shorter_sequence_of_their_run_lacks(target):
    check(Case(pack=(4100, 5100, 4300), pack_kv=(70, 1, 130), heads=3, dim=128), target)


# A product subtracts the deltas of a whole tile of queries, and multiplies those that it does not want by zero.
@pytest.mark.backends("hopper")
@pytest.mark.parametrize("dim", [64, 128])
def test_an_infinite_delta_stays_in_its_row_of_the_query_gradient(dim, target):
    call = Case(batch=1, queries=200, heads=1, dim=dim).build(target.device)
    clean = run(call, target)["dq"]
    call.grad_out[:, 77] = math.inf
    poisoned = run(call, target)["dq"]
    others = torch.arange(200, device=target.device) != 77
    assert not poisoned[:, 77].isfinite().any()
    assert torch.equal(poisoned[:, others], clean[:, others])
