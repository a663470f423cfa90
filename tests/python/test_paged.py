"""Paged caches on every backend: a ladder, drawn combinations, bad tables and CUDA graphs.

pytest tests/python/test_paged.py --backend hopper --draws 1000
"""

import math

import pytest
import torch
from cases import MEMORY, assert_accurate, check, check_call, named, run
from paged import CACHE_MEMORY, Paged
from test_first_use import FAILED, set_variable  # noqa: F401
from test_property import Draw
from test_sanitizer import on_cpu

import clearhead
from clearhead._verify.accuracy import Call

pytestmark = pytest.mark.backends("hopper", "ampere", "cpu", "reference")

DECODE = Paged(queries=(1, 1, 1), keys=(200, 1, 77))
SPECULATE = Paged(queries=(4, 4, 2), keys=(259, 4, 130))
PREFILL = Paged(queries=(150, 70), keys=(150, 333), heads=2)
MIXED = Paged(queries=(1, 140, 0, 3, 1, 20), keys=(300, 200, 50, 129, 1, 20), heads=2)
LONG = Paged(queries=(1, 1, 2), keys=(4500, 3, 1025))


@named(
    {
        "one-page": Paged(queries=(1,), keys=(16,), heads=1),
        "one-tile": Paged(queries=(1,), keys=(128,), heads=1),
        "decode": DECODE,
        "decode-d128": DECODE.but(dim=128, heads=8, kv_heads=2),
        "decode-float16": DECODE.but(dtype=torch.float16),
        "decode-float32": DECODE.but(dtype=torch.float32),
        "decode-float64": DECODE.but(dtype=torch.float64),
        "decode-no-lse": DECODE.but(return_lse=False),
        "speculate": SPECULATE,
        "speculate-d128": SPECULATE.but(dim=128, heads=8, kv_heads=2),
        "prefill": PREFILL,
        "prefill-d128": PREFILL.but(dim=128),
        "mixed": MIXED,
        "mixed-d128": MIXED.but(dim=128, spare=5),
        "mixed-deterministic": MIXED.but(deterministic=True),
        "long": LONG,
        "long-deterministic": LONG.but(deterministic=True, gain=3),
        "long-window": LONG.but(window=(1500, 0), sinks=torch.float32),
        "many": Paged(queries=(1,) * 300, keys=tuple(index * 7 % 90 for index in range(300)), heads=2),
        **{f"layout-{name}": SPECULATE.but(layout=name, heads=4, kv_heads=2) for name in ("bshd", "sbhd", "bhsd")},
        "layout-whole": DECODE.but(layout="bshd"),
        "layout-prefill": PREFILL.but(layout="bhsd"),
        **{f"group-{size}": SPECULATE.but(heads=2 * size, kv_heads=2) for size in (1, 2, 3, 7, 8, 16)},
        "group-40": DECODE.but(heads=40),
        **{f"page-{size}": MIXED.but(page_size=size) for size in (1, 3, 8, 24, 64, 256, 400)},
        **{f"head-{size}": MIXED.but(dim=size) for size in (8, 33, 80, 96, 256)},
        "head-192-128": MIXED.but(dim=192, value_dim=128),
        "head-512": SPECULATE.but(dim=512),
        **{f"cache-{name}": MIXED.but(memory=name, kv_heads=2) for name in CACHE_MEMORY[1:]},
        "q-unaligned": MIXED.but(q_memory="offset1"),
        "table-int64": MIXED.but(index_dtype=torch.int64),
        "table-columns": MIXED.but(table_memory="columns"),
        "table-full": Paged(queries=(1, 2), keys=(256, 256), spare_entries=0),
        "table-mostly-unused": DECODE.but(spare_entries=5000),
        "shared-prompt": MIXED.but(shared=150),
        "no-keys": Paged(queries=(1, 3, 1), keys=(0, 0, 9)),
        "no-keys-at-all": Paged(queries=(1, 3), keys=(0, 0), spare_entries=0, sinks=torch.float32),
        "no-queries-at-all": Paged(queries=(0, 0), keys=(5, 40)),
        "more-queries-than-keys": Paged(queries=(70, 3), keys=(20, 2)),
        "not-causal": MIXED.but(causal=False),
        "top-left": MIXED.but(align="top_left"),
        "window": MIXED.but(window=(37, 0)),
        "window-both-sides": MIXED.but(causal=False, window=(70, 9)),
        "chunk": MIXED.but(chunk=48),
        "sinks": MIXED.but(sinks=torch.bfloat16),
        "softcap": MIXED.but(softcap=2.0),
        "alibi": MIXED.but(alibi="bh"),
        "max-logit": MIXED.but(max_logit=True),
        "everything": MIXED.but(
            window=(100, 0), chunk=190, sinks=torch.float32, softcap=5.0, alibi="h", heads=6, kv_heads=2, page_size=5
        ),
    }
)
def test_ladder(case, target):
    check(case, target)


SCORE_BUDGET = {"hopper": 2_000_000, "ampere": 2_000_000, "cpu": 200_000, "reference": 10_000}


class PagedDraw(Draw):
    def options(self, target):
        """All but the lengths and the layouts."""
        odds = self.choice((0.05, 0.2, 0.5))
        kv_heads, largest = self.choice((1, 1, 2, 3)), min(target.largest_head, 512)
        return Paged(
            heads=kv_heads * self.choice((1, 1, 2, 4, 4, 7, 8, 16, self.randint(1, 16))),
            kv_heads=kv_heads,
            dim=self.head_size(largest),
            value_dim=self.maybe(0.15, self.head_size(largest)),
            dtype=self.choice(target.dtypes),
            window=self.maybe(odds, *((left, 0) for left in (0, 1, 17, 63, 127, 128, 300, 1023, 2500))),
            chunk=self.maybe(odds / 2, 1, 7, 64, 100, 256, 2048),
            scale=self.maybe(odds / 2, 0.02, 0.1, -0.05),
            softcap=self.maybe(odds, 1.0, 5.0, 30.0, 50.0),
            alibi=self.maybe(odds, "h", "bh"),
            sinks=self.maybe(odds, torch.float32, torch.bfloat16, torch.float16),
            gain=self.choice((1.0, 1.0, 0.3, 3.0)),
            seed=self.getrandbits(31),
        )

    def page_size(self):
        return self.choice((1, 3, 7, 8, 16, 16, 16, 32, 48, 64, 128, 256, self.randint(1, 300)))

    def paged_case(self, target):
        case = self.options(target)
        batch = self.choice((1, 1, 2, 3, 5, 17, 40))
        scores = SCORE_BUDGET[target.backend] // (case.heads * batch)
        kind = self.choice(("decode", "decode", "speculate", "prefill", "mixed", "mixed"))
        most = {"decode": 1, "speculate": self.randint(2, 9)}.get(kind, min(400, math.isqrt(scores) + 1))
        choices = {"decode": (1,), "speculate": (most, most, 1), "prefill": (None,), "mixed": (None, 1, 1, 0, 4)}[kind]
        queries = [self.choice(choices) for _ in range(batch)]
        queries = tuple(self.length(most) if count is None else count for count in queries)
        longest = min(scores // most + 1, self.choice((300, 1500, 20_000)), 40_000 // batch)
        keys = tuple(self.length(longest) + (count if self.chance(0.9) else 0) for count in queries)
        case = case.but(
            queries=queries,
            keys=keys,
            page_size=self.page_size(),
            layout=self.choice(("thd", "thd", "thd", "bshd", "sbhd", "bhsd")),
            spare=self.maybe(0.2, 1, 5) or 0,
            q_memory=self.maybe(0.2, *MEMORY) or "dense",
            memory=self.maybe(0.4, *CACHE_MEMORY) or "dense",
            index_dtype=self.choice((torch.int32, torch.int32, torch.int64)),
            table_memory=self.maybe(0.1, "columns") or "dense",
            spare_entries=self.choice((0, 1, 1, 300)),
            shared=self.maybe(0.2, 16, 100, 10**6) or 0,
            deterministic=self.chance(0.3),
            return_lse=self.chance(0.8),
            max_logit=self.chance(0.1),
        )
        if self.chance(0.85):
            return case
        window = case.window and (case.window[0], self.choice((None, 3, 100)))
        return case.but(causal=self.chance(0.3), window=window, align=self.choice(("bottom_right", "top_left")))


def test_random_case(target, draw):
    case = PagedDraw(draw).paged_case(target)
    check_call(case.build(target.device), target, f"{case}\ndrawn with --first-draw {draw} --draws 1")


@pytest.mark.sanitizer
@named(
    {
        "decode": DECODE.but(dim=128, spare_entries=0),
        "long": LONG.but(keys=(2100, 3, 77), dim=128),
        "long-deterministic": LONG.but(keys=(2100, 3, 77), deterministic=True),
        "mixed": MIXED.but(dim=128, spare=3, window=(100, 0), sinks=torch.float32),
        "page-1": MIXED.but(page_size=1, index_dtype=torch.int64, spare_entries=0),
        "page-256": MIXED.but(page_size=256, dim=256, layout="bshd"),
        "odd": MIXED.but(page_size=7, dim=33, memory="offset1", softcap=5.0, alibi="bh"),
        "float32": MIXED.but(dtype=torch.float32),
    }
)
def test_small_case(case, gpu_target):
    call = case.build(gpu_target.device)
    results = {name: x.cpu() for name, x in run(call, gpu_target).items()}
    keywords = {name: on_cpu(x) for name, x in call.keywords.items()}
    assert_accurate(Call(*map(on_cpu, (call.q, call.k, call.v)), keywords, call.grad_out), results, case)


@pytest.mark.backends("hopper", "ampere", "cpu")
@named({"decode": DECODE, "mixed": MIXED.but(page_size=300, deterministic=True), "dense": SPECULATE.but(layout="bshd")})
def test_the_check_on_first_use_tries_pages(case, target, set_variable):  # noqa: F811
    call = case.build(target.device)
    set_variable("CLEARHEAD_CHECK_KERNELS", "1")
    plan = call.plan(backend=target.backend)
    assert not [note for note in plan.notes if FAILED in note]
    set_variable("CLEARHEAD_KERNEL_FAULT", plan.kernels["forward"].partition("/")[0])
    plan = call.plan(policy=clearhead.Policy(prefer=target.backend))
    assert FAILED in "".join([*plan.notes, *plan.rejected.values()])


def spoil(call, fault):
    """Makes sequence 1 invalid, and returns what the error says."""
    table, lengths = call.keywords["page_table"], call.keywords["lengths_kv"]
    if fault.endswith("length"):
        lengths[1] = -1 if fault == "negative-length" else table.shape[1] * call.k.shape[1] + 1
        return rf"lengths_kv\[1\] is {int(lengths[1])}, .* page_table"
    table[1, 1] = {"negative": -1, "one-past": len(call.k), "huge": 2**31 - 1, "wraps": 2**32 + 1}[fault]
    return rf"page_table\[1, 1\] is {int(table[1, 1])}, but k has {len(call.k)} pages"


FAULTS = pytest.mark.parametrize("fault", ["negative", "one-past", "huge", "wraps", "negative-length", "long-length"])


@FAULTS
def test_a_bad_entry_or_length_is_an_error_where_it_is_read(fault, target, monkeypatch):
    monkeypatch.setenv("CLEARHEAD_CHECK", "1")
    call = MIXED.but(index_dtype=torch.int64).build(target.device)
    with pytest.raises(ValueError, match=spoil(call, fault)):
        run(call, target)


@pytest.mark.sanitizer
@FAULTS
@pytest.mark.parametrize("queries", [1, 140])
def test_a_bad_entry_or_length_gives_nan_on_a_gpu(fault, queries, gpu_target):
    case = Paged(queries=(2, queries, 1), keys=(100, 2100, 40), heads=2)
    call = case.but(index_dtype=torch.int64 if fault == "wraps" else torch.int32).build("cuda")
    good = run(call, gpu_target)
    spoil(call, fault)
    bad = run(call, gpu_target)
    assert bad["out"][2 : 2 + queries].isnan().all()
    assert bad["lse"][:, 2 : 2 + queries].isnan().all()
    assert (bad["out"].isnan() | bad["out"].isclose(good["out"], atol=0.02)).all(), "others must be NaN or right"


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("layout", ["thd", "bshd"])
def test_a_graph_replays_with_new_lengths_and_tables(layout, deterministic, gpu_target):
    first = Paged(queries=(1, 1, 1, 1), keys=(5, 1, 30, 2), layout=layout, dim=128, deterministic=deterministic)
    later = [first.but(keys=(3000, 17, 0, 900), seed=1), first.but(keys=(1, 2999, 64, 65), seed=2)]
    if layout == "thd":
        later.append(first.but(queries=(0, 90, 3, 1), keys=(9, 700, 1300, 1), seed=3))
    q = torch.zeros((100, 4, 128) if layout == "thd" else (4, 1, 4, 128), dtype=torch.bfloat16, device="cuda")
    k, v = q.new_zeros(2, 260, 16, 1, 128)
    keywords = first.build("cuda").keywords
    keywords["page_table"] = keywords["page_table"].new_zeros(4, 200)

    def load(case):
        call = case.build("cuda")
        for held, new in ((q, call.q), (k, call.k), (v, call.v)):
            held.fill_(math.nan)[: len(new)] = new
        for name in {"page_table", "lengths_kv", "cu_seqlens_q"} & keywords.keys():
            keywords[name].fill_(-7)[..., : call.keywords[name].shape[-1]] = call.keywords[name]

    load(first)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse = clearhead.attention(q, k, v, **keywords, backend=gpu_target.backend)
    for case in (first, *later):
        load(case)
        graph.replay()
        assert_accurate(Call(q, k, v, keywords, q.new_empty(0)), {"out": out, "lse": lse}, case)


def test_a_call_does_not_wait_for_the_gpu(gpu_target):
    call = MIXED.build("cuda")
    expected = call.run(backend=gpu_target.backend)["out"]
    torch.cuda._sleep(200_000_000)
    busy = torch.cuda.current_stream().record_event()
    out = call.run(backend=gpu_target.backend)["out"]
    assert not busy.query()
    torch.testing.assert_close(out, expected)


def test_lengths_may_be_on_the_cpu(gpu_target):
    call = MIXED.build("cuda")
    on_host = {name: call.keywords[name].cpu() for name in ("lengths_kv", "cu_seqlens_q")}
    assert_accurate(call, run(call, gpu_target, **on_host))


@pytest.mark.parametrize("queries", [1, 140])
def test_pages_past_two_to_the_31_elements(queries, gpu_target):
    call = Paged(queries=(queries,), keys=(150,), page_size=64, heads=2).build("cuda")
    step = 2**31 // (len(call.k) - 3) + 64 - 2**31 // (len(call.k) - 3) % 64
    memory = call.k.new_empty(len(call.k), step)
    k, v = (memory[:, start : start + 64 * 64].view(call.k.shape) for start in (0, 64 * 64))
    check_call(Call(call.q, k.copy_(call.k), v.copy_(call.v), call.keywords, call.grad_out), gpu_target)
