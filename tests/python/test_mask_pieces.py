"""Ranges over one long sequence, which `hopper` cuts into pieces where nothing sees across."""

import itertools

import pytest
import torch
from cases import Case, assert_accurate, run
from steps import assert_same

from clearhead import Mask
from clearhead._verify.accuracy import Call

pytestmark = pytest.mark.backends("hopper")

LENGTHS = [701, 30, 1100, 1, 517, 451]
TOKENS = sum(LENGTHS)
BASE = Case(queries=TOKENS, heads=96, kv_heads=48, dim=128)  # enough tokens times heads to be cut
GROUP = 2


def documents(lengths, device):
    """For each key: itself, and its document's start and end."""
    lengths = torch.tensor(lengths, device=device)
    ends = lengths.cumsum(0)
    start, end = (x.repeat_interleave(lengths) for x in (ends - lengths, ends))
    return torch.arange(len(end), device=device), start, end


def seen_between(*bounds):
    """Each bound is [keys] or [heads, keys]."""
    bounds = torch.stack(torch.broadcast_tensors(*bounds), -1)
    return bounds.view(1, -1, bounds.shape[-2], bounds.shape[-1] // 2, 2)


PATTERNS = {
    "causal": lambda key, start, end: (key, end),
    "whole": lambda key, start, end: (start, end),
    "prefix": lambda key, start, end: (key.where(key >= start + 200, start), end),
    "unseen-starts": lambda key, start, end: (key, end.where(key >= start + 150, 0)),
    "reaching-outside": lambda key, start, end: (start.where(start > 0, -9), end.where(end < TOKENS, 2**20)),
    # In these, a single pair joins two documents.
    "one-query-later": lambda key, start, end: (key, end + (key == 730)),
    "one-query-earlier": lambda key, start, end: (start - (key == 1832).long(), end),
    "early-key": lambda key, start, end: (key, end, key * 0 + 2349, 2349 + (key == 3)),
    "late-key": lambda key, start, end: (key, end, key * 0 + 730, 730 + (key == TOKENS - 1)),
    "last-head": lambda key, start, end: (key, torch.stack([end] * 47 + [end + (key == 40) * 31])),
}
OPTIONS = {
    "d64": {"dim": 64},
    "d192-v128": {"dim": 192, "value_dim": 128},
    "d256": {"dim": 256, "dtype": torch.float16},
    "padded-heads": {"dim": 20, "memory": "offset1"},
    "dropout": {"dropout": 0.1, "sequence_offset": 5, "head_offset": 3},
    "dropout-d256": {"dropout": 0.1, "dim": 256},
    "chunks": {"chunk": 300},
    "window": {"window": (500, 70), "memory": "permuted"},
    "everything": {
        "causal": True,
        "softcap": 5.0,
        "alibi": "bh",
        "sinks": torch.float32,
        "dropout": 0.1,
        "grad_lse": True,
        "deterministic": True,
    },
}


def check_last_group(case, ranges, target):
    """All heads are too many for the oracle, so it judges those of the last key head."""
    call = case.build(target.device)
    results = run(call, target, mask=Mask.from_ranges(ranges))
    assert not any(x.isnan().any() for x in results.values())

    def last(name, x):
        axis = {"lse": 1, "grad_lse": 1, "sinks": 0, "dsinks": 0, "alibi_slopes": 1}.get(name, 2)
        return x.narrow(axis, -1, 1) if name in ("k", "v", "dk", "dv") else x.narrow(axis, -GROUP, GROUP)

    keywords = call.keywords | {"mask": Mask.from_ranges(ranges[:, -1:])}
    keywords |= {name: last(name, keywords[name]) for name in ("sinks", "alibi_slopes") if name in keywords}
    if case.dropout:
        keywords["head_offset"] += case.heads - GROUP
    q, k, v, grad = (last(name, getattr(call, name)) for name in ("q", "k", "v", "grad_out"))
    own = Call(q, k, v, keywords, grad, last("grad_lse", call.grad_lse) if case.grad_lse else None)
    assert_accurate(own, {name: last(name, x) for name, x in results.items()})


@pytest.mark.parametrize("pattern", PATTERNS)
def test_no_cut_parts_a_key_from_its_queries(gpu_target, pattern):
    check_last_group(BASE, seen_between(*PATTERNS[pattern](*documents(LENGTHS, gpu_target.device))), gpu_target)


@pytest.mark.parametrize("options", OPTIONS)
def test_pieces_keep_the_meaning_of_each_option(gpu_target, options):
    _, start, end = documents(LENGTHS, gpu_target.device)
    check_last_group(BASE.but(**OPTIONS[options]), seen_between(start, end), gpu_target)


@pytest.mark.parametrize(
    ("lengths", "heads"), [([701, 1100, 517, 611], 96), ([2049, 3100, 1500] * 45, 1)], ids=["short", "long"]
)
def test_documents_get_the_bits_that_they_have_in_a_pack(gpu_target, lengths, heads):
    """Bits depend on where the tiles start, so this also shows that the cuts were found."""
    call = Case(queries=sum(lengths), heads=heads).build(gpu_target.device)
    key, _, end = documents(lengths, gpu_target.device)
    ranges = seen_between(key, end)
    starts = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=gpu_target.device)
    keywords = call.keywords | {"layout": "thd", "cu_seqlens_q": starts, "mask": Mask.from_ranges(ranges[0])}
    packed = run(Call(call.q[0], call.k[0], call.v[0], keywords, call.grad_out[0]), gpu_target)
    results = run(call, gpu_target, mask=Mask.from_ranges(ranges))
    for name in ("out", "lse", "dk", "dv"):  # the parts of dq arrive in any order
        assert_same(results[name][0], packed[name])


def test_a_replayed_graph_follows_new_cuts(gpu_target):
    call = BASE.but(dropout=0.1, dim=64).build(gpu_target.device)
    call.keywords["seed"] = torch.tensor(7, device=gpu_target.device)
    first, second = (seen_between(*documents(x, gpu_target.device)[1:]) for x in (LENGTHS, LENGTHS[::-1]))
    run(call, gpu_target, mask=Mask.from_ranges(first))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = call.run(backend=gpu_target.backend, mask=Mask.from_ranges(first))
    first.copy_(second)
    graph.replay()
    results = run(call, gpu_target, mask=Mask.from_ranges(second))
    for name in ("out", "dk", "dv"):
        assert_same(replayed[name], results[name])


def test_deterministic_bits_do_not_depend_on_the_batch(gpu_target):
    call = BASE.but(batch=2, deterministic=True).build(gpu_target.device)
    key, _, end = documents(LENGTHS, gpu_target.device)
    call.keywords["mask"] = Mask.from_ranges(seen_between(key, end))
    first = Call(call.q[:1], call.k[:1], call.v[:1], call.keywords, call.grad_out[:1])
    alone = run(first, gpu_target)
    assert_same(alone["out"], run(call, gpu_target)["out"][:1])
    assert_same(alone, run(first, gpu_target))
