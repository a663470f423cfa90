"""What each of Mask's constructors means, by plain loops over its input; and what is refused."""

import itertools
import re
import warnings

import pytest
import torch
from drawn_masks import FAR, Pattern
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

import clearhead
from clearhead import Mask
from clearhead._masks import patterns, tiles
from clearhead._masks.mask import lists_of


def drawn(limit, *shape):
    generator = torch.Generator().manual_seed(limit)
    values = torch.randint(-3, limit + 3, shape, generator=generator)
    far = torch.tensor(FAR)[torch.randint(len(FAR), shape, generator=generator)]
    return torch.where(torch.rand(shape, generator=generator) < 0.15, far, values)


@pytest.mark.parametrize("entries", [1, 4])
def test_ranges_mean_what_they_say(device, entries):
    ranges = drawn(21, 2, 3, 17, entries, 2)
    expected = [
        [[[any(a <= query < b for a, b in key) for key in head] for query in range(21)] for head in sequence]
        for sequence in ranges.tolist()
    ]
    strided = ranges.to(device).permute(4, 2, 0, 3, 1).contiguous().permute(2, 4, 1, 3, 0)
    assert Mask.from_ranges(strided).to_dense(21, 17).tolist() == expected
    assert Mask.from_ranges(strided[1]).to_dense(21, 17).tolist() == expected[1:]


@pytest.mark.parametrize(("block", "entries"), [((1, 1), 9), ((4, 3), 3), ((1, 2**40), 2), ((5, 1), 0)])
def test_indices_mean_what_they_say(device, block, entries):
    indices = drawn(17 // block[1], 2, 3, -(-21 // block[0]), entries)
    expected = [
        [[[key // block[1] in head[query // block[0]] for key in range(17)] for query in range(21)] for head in heads]
        for heads in indices.tolist()
    ]
    assert Mask.from_indices(indices.to(device).mT.contiguous().mT, block).to_dense(21, 17).tolist() == expected


@pytest.mark.sanitizer
@pytest.mark.parametrize(("limit", "entries"), [(5, 1), (40, 33), (16384, 2048), (200_000, 700), (2**29, 70)])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_lists_are_distinct_rising_and_padded(device, limit, entries, dtype):
    indices = drawn(limit, 1, 11, entries).to(dtype)
    kept = [sorted({x for x in given if 0 <= x < 2**29}) for given in indices[0].tolist()]
    blocks = lists_of(Mask.from_indices(indices.to(device))).blocks
    assert blocks[0].tolist() == [listed + [2**31 - 1] * (entries - len(listed)) for listed in kept]


def noise(device, *shape):
    return (torch.rand(shape, generator=torch.Generator().manual_seed(0)) < 0.5).to(device)


def test_a_function_is_never_asked_outside_and_may_look_up_tensors(device):
    table = noise(device, 2, 3, 200, 300)
    table[0, 1, :128], table[1, :, 128:, 256:] = False, True
    mask = Mask.from_function(lambda b, h, q, k: table[b, h, q][k], 2, 3, 200, 300, device)
    assert torch.equal(mask.to_dense(200, 300), table)
    assert lists_of(mask).cuts[1, 0, 1].tolist()[2] == -1  # whole, though most of that tile lies outside


def test_equal_patterns_are_stored_once(device):
    mask = Mask.from_function(lambda b, h, q, k: (k <= q) & (q - k < 256 + h), None, 3, 1024, 1024, device)
    assert len(lists_of(mask).patterns) == 5  # the diagonal, three far edges, and a corner that the widest reaches
    assert mask.nbytes == 5 * 2048 + 2 * 4 * (3 * 8 * 4)


def test_patterns_that_share_a_hash_or_find_no_room_stay_right(device, monkeypatch):
    honest = patterns.hashes_of
    monkeypatch.setattr(patterns, "hashes_of", lambda bits, salt: honest(bits, salt) % 3)
    monkeypatch.setattr(tiles, "_LEAST_ROOM", 1)
    monkeypatch.setattr(tiles, "_USUAL_CUTS_IN_A_ROW", 1)
    table = noise(device, 256, 384).repeat(1, 2)
    mask = Mask.from_function(lambda b, h, q, k: table[q, k], None, None, 256, 768, device)
    assert torch.equal(mask.to_dense(256, 768)[0, 0], table)
    assert len(lists_of(mask).patterns) == 6


@pytest.mark.parametrize("block", [(128, 128), (256, 128), (32, 48), (200, 77)])
def test_a_block_mask_is_its_full_blocks_and_its_function_in_the_partial_ones(device, block):
    table, grid = noise(device, 2, 1, 300, 410), (-(-300 // block[0]), -(-410 // block[1]))
    kinds = torch.randint(3, (2, 1, *grid), generator=torch.Generator().manual_seed(1)).to(device)
    lists = [((kinds == kind).sum(-1).int(), (kinds != kind).int().argsort(-1).int()) for kind in (1, 2)]
    block_mask = BlockMask.from_kv_blocks(
        *itertools.chain(*lists), block, lambda b, h, q, k: table[b, h, q, k], seq_lengths=(300, 410)
    )
    kinds = kinds.repeat_interleave(block[0], 2).repeat_interleave(block[1], 3)[..., :300, :410]
    assert torch.equal(Mask.from_block_mask(block_mask).to_dense(300, 410), (kinds == 2) | ((kinds == 1) & table))


def test_a_block_masks_function_runs_only_in_partial_blocks(monkeypatch):
    block_mask = create_block_mask(lambda b, h, q, k: k <= q, None, None, 640, 640, "cpu")
    asked, evaluate = [], tiles.evaluate
    monkeypatch.setattr(tiles, "evaluate", lambda *x: asked.extend(x[-1].tolist()) or evaluate(*x))
    assert torch.equal(Mask.from_block_mask(block_mask).to_dense(640, 640)[0, 0], torch.ones(640, 640).bool().tril())
    assert asked == [0, 6, 12, 18, 24]


def test_it_holds_its_own_copy(device):
    ranges = torch.tensor([0, 2], dtype=torch.int32, device=device).repeat(1, 1, 4, 1, 1)
    indices = torch.zeros(1, 1, 4, 1, dtype=torch.int32, device=device)
    masks = Mask.from_ranges(ranges), Mask.from_indices(indices)
    ranges += 1
    indices += 1
    assert [mask.to("cpu").to_dense(4, 4)[0, 0, 0].tolist() for mask in masks] == [[1, 1, 1, 1], [1, 0, 0, 0]]
    assert [mask.nbytes for mask in masks] == [32, 16]


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def causal(b, h, q, k):
    return k <= q


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Mask(zeros(3, 3)), "build a Mask with from_ranges"),
        (lambda: Mask.from_ranges([[0, 1]]), "ranges is .* of type list"),
        (lambda: Mask.from_ranges(zeros(1, 1, 4, 1, 2).float()), "ranges has dtype torch.float32"),
        (lambda: Mask.from_ranges(zeros(1, 1, 4, 5, 2)), r"ranges has shape \[1, 1, 4, 5, 2\].* n from 1 to 4"),
        (lambda: Mask.from_ranges(zeros(4, 2)), r"ranges has shape \[4, 2\]"),
        (lambda: Mask.from_indices(zeros(1, 1, 4, 2).bool()), "indices has dtype torch.bool"),
        (lambda: Mask.from_indices(zeros(4, 2)), r"indices has shape \[4, 2\]"),
        (lambda: Mask.from_indices(zeros(1, 1, 4, 2), 64), "block is 64.* a pair"),
        (lambda: Mask.from_indices(zeros(1, 1, 4, 2), (1, 0)), r"block\[1\] is 0"),
        (lambda: Mask.from_indices(zeros(1, 4, 2), (2, 2)), r"block is \(2, 2\).* 'thd'"),
        (lambda: Mask.from_function(None, 1, 1, 4, 4, "cpu"), "mask_mod is None"),
        (lambda: Mask.from_function(lambda s, b, h, q, k: s, 1, 1, 4, 4, "cpu"), "mask_mod takes .* score_mod"),
        (lambda: Mask.from_function(lambda b, h, q, k: q - k, 1, 1, 4, 4, "cpu"), "mask_mod returns torch.int64"),
        (lambda: Mask.from_function(causal, 1, 1, -4, 4, "cpu"), "queries is -4"),
        (lambda: Mask.from_block_mask(causal), "block_mask is .* a BlockMask"),
        (lambda: Mask.from_ranges(zeros(1, 4, 1, 2)).to(torch.float16), "a Mask has no dtype"),
        (lambda: Mask.from_ranges(zeros(1, 4, 1, 2)).to_dense(4, 5), "made for 4 keys.* 5 keys"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises((TypeError, ValueError), match=f"^clearhead: .*{message}"):
        build()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Mask.from_ranges(zeros(1, 1, 8, 1, 2)), "made for 8 keys, but k has 9"),
        (lambda: Mask.from_ranges(zeros(3, 1, 9, 1, 2)), "made for a batch of 3, but q has 2"),
        (lambda: Mask.from_ranges(zeros(2, 3, 9, 1, 2)), "made for 3 heads, but q has 6 and k has 2"),
        (lambda: Mask.from_ranges(zeros(1, 9, 1, 2)), "made for layout 'thd', but layout is 'bshd'"),
        (lambda: Mask.from_indices(zeros(1, 1, 9, 2)), "made for 9 queries, but q has 7"),
        (lambda: Mask.from_indices(zeros(1, 1, 3, 2), (4, 4)), "made for 3 blocks of 4 queries, but q has 7"),
        (
            lambda: Mask.from_function(causal, 1, 1, 7, 8, "cpu"),
            "made for 7 queries and 8 keys, but q has 7 and k has 9",
        ),
        (lambda: Mask.from_indices(zeros(1, 1, 7, 2)).to("meta"), "is on meta, but q is on cpu"),
    ],
)
def test_a_mask_for_another_call_names_both_sides(build, message):
    q, k = torch.zeros(2, 7, 6, 8), torch.zeros(2, 9, 2, 8)
    with pytest.raises(ValueError, match=f"^clearhead: mask (was )?{message}"):
        clearhead.attention(q, k, k, layout="bshd", mask=build())


def test_a_dense_mask_is_refused_for_packed_sequences():
    q, mask = torch.zeros(7, 1, 8), Mask.from_function(causal, None, None, 7, 7, "cpu")
    with pytest.raises(ValueError, match="made for a layout with a batch dimension, but layout is 'thd'"):
        clearhead.attention(q, q, q, layout="thd", cu_seqlens_q=torch.tensor([0, 7]), mask=mask)


@pytest.mark.gpu
def test_a_mask_on_another_device_is_refused():
    q = torch.zeros(1, 7, 1, 8, device="cuda")
    with pytest.raises(ValueError, match="mask is on cpu, but q is on cuda:0"):
        clearhead.attention(q, q, q, layout="bshd", mask=Mask.from_indices(zeros(1, 1, 7, 2)))


def test_the_picture_of_a_small_mask():
    ranges = torch.tensor([[0, 4], [1, 2], [2, 4], [3, 4]]).view(1, 1, 4, 1, 2)
    assert str(Mask.from_ranges(ranges)).splitlines() == [
        "Mask(ranges, n=1, for 4 keys, b=1, h=1, on cpu)",
        "4 queries down, 4 keys across:",
        *("# . . .", "# # . .", "# . # .", "# . # #"),
        "A mark is 1 x 1: # all seen, + some, . none.",
        "Tiles of 128 x 128: 0.0% whole, 100.0% cut, 0.0% hidden.",
    ]


@pytest.mark.parametrize(
    "pattern",
    [
        Pattern("ranges", shared="1h", entries=3),
        Pattern("ranges", "scattered", entries=4),
        Pattern("indices", entries=3, block=(100, 100)),
        Pattern("function", "scattered", "b1"),
    ],
    ids=str,
)
def test_the_pictures_shares_are_those_of_the_booleans(pattern, device):
    mask = pattern.build({"b": 2, "h": 2, "q": 900, "k": 900, "1": 1}, False, torch.int64, 1, device)
    size = re.search(r"900 queries down, (\d+) keys", str(mask))
    cells = [x for rows in mask.to_dense(900, int(size[1])).split(128, 2) for x in rows.split(128, 3)]
    whole, some = (
        torch.stack([test(x.flatten(2), -1) for x in cells]).double().mean() for test in (torch.all, torch.any)
    )
    assert str(mask).endswith(f"{whole:.1%} whole, {some - whole:.1%} cut, {1 - some:.1%} hidden.")


def test_the_picture_of_a_long_mask_comes_from_its_tiles():
    starts = torch.arange(98304) // 32768 * 32768
    lines = str(Mask.from_ranges(torch.stack([starts, starts + 32767], -1).view(1, -1, 1, 2))).splitlines()
    assert lines[2] == " ".join("#" * 8 + "." * 16)
    assert lines[25] == " ".join("." * 16 + "+" * 8)
    assert lines[26:] == [
        "A mark is 4096 x 4096: # all seen, + some, . none.",
        "Tiles of 128 x 128: 33.2% whole, 0.1% cut, 66.7% hidden.",
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("constructor", ["ranges", "indices", "function", "block_mask"])
def test_how_often_a_constructor_waits(constructor):
    given, block_mask = zeros(1, 1, 1000, 2).cuda(), create_block_mask(causal, 1, 2, 1000, 1000, "cuda")
    build, allowed = {
        "ranges": (lambda: Mask.from_ranges(given[..., None, :]), 0),
        "indices": (lambda: Mask.from_indices(given), 0),
        "function": (lambda: Mask.from_function(causal, 1, 2, 1000, 1000, "cuda"), 1),
        "block_mask": (lambda: Mask.from_block_mask(block_mask), 1),
    }[constructor]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            build()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [f"{x.filename}:{x.lineno}" for x in caught if "called a synchronizing" in str(x.message)]
    assert len(waits) == allowed, waits
