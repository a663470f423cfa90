"""Context parallelism against float64 attention on the whole problem, with its dropout mask."""

import itertools
import math
import os
import random

import pytest
import torch
import torch.distributed as dist
from cases import Case, assert_accurate, named, poisoned_allocations
from drawn_masks import Pattern
from ranks import Ranks
from torch.utils.flop_counter import FlopCounterMode

from clearhead import Mask, parallel
from clearhead._call import observers
from clearhead._call.arguments import arguments_of
from clearhead._verify import oracle
from clearhead.parallel import _operators, _problem, _ring, _transfer
from clearhead.parallel._schedule import Reach, steps_of

METHODS = ("ring", "all_to_all")
BASE = Case(queries=48, batch=2, heads=8, dim=16, dtype=torch.float32, dropout=0.2, grad_lse=True, max_logit=True)
PACKED = BASE.but(pack=(24, 8, 0, 64, 16), causal=True)

CASES = {
    "causal": BASE.but(causal=True, head_offset=8, sequence_offset=3),
    "full": BASE.but(layout="sbhd", kv_heads=4, value_dim=24, memory="fused"),
    "plain": BASE.but(causal=True, layout="bhsd", dropout=0.0, grad_lse=False, return_lse=False, max_logit=False),
    "window and sinks": BASE.but(window=(7, 0), sinks=torch.float32, layout="bhsd", memory="permuted"),
    "two-sided window": BASE.but(window=(3, 13), alibi="bh", softcap=5.0, kv_heads=2),
    "chunks": BASE.but(chunk=10, kv_heads=1),
    "chunks of only padding": BASE.but(causal=True, lengths_q=(5, 0), lengths_kv=(5, 0), sinks=torch.float32),
    "longer keys": BASE.but(keys=80, causal=True, alibi="h"),
    "rows with only a sink": BASE.but(keys=16, causal=True, sinks=torch.float32),
    "cache": BASE.but(keys=80, lengths_kv=(70, 9), window=(20, 0)),
    "packed": PACKED.but(kv_heads=2, sinks=torch.float32),
    "packed with padding": PACKED.but(lengths_q=(17, 1, 0, 33, 0), tail=16, window=(11, 0), sinks=torch.float32),
    "packed cross": PACKED.but(pack_kv=(8, 32, 8, 0, 40), lengths_kv=(8, 27, 3, 0, 1), index_dtype=torch.int64),
    "bfloat16": PACKED.but(dtype=torch.bfloat16, dim=64, sinks=torch.bfloat16, kv_heads=1),
    "float64": BASE.but(dtype=torch.float64, causal=True, sinks=torch.float64),
    "sharp softmax": BASE.but(gain=1e4, dtype=torch.bfloat16, dim=64),
    "no tokens": BASE.but(queries=0),
}
# Without dropout no position matters in these, so the ring joins a rank's two chunks.
JOINED = ("causal", "full", "chunks of only padding", "packed", "bfloat16", "float64", "sharp softmax", "no tokens")

GPU = Case(queries=1200, batch=2, heads=8, kv_heads=2, dim=128, causal=True, dropout=0.1, grad_lse=True, max_logit=True)
GPU_CASES = {
    "causal": GPU,
    "plain": GPU.but(dropout=0.0, grad_lse=False, max_logit=False, layout="sbhd", kv_heads=8),
    "full": GPU.but(causal=False, dim=64, layout="bhsd", dtype=torch.float16, softcap=10.0),
    "window and sinks": GPU.but(window=(200, 0), sinks=torch.float32, alibi="h", deterministic=True),
    "chunks of only padding": GPU.but(lengths_q=(250, 0), lengths_kv=(250, 0), sinks=torch.float32),
    "packed": GPU.but(pack=(1000, 8, 0, 304, 560), lengths_q=(997, 1, 0, 60, 560), tail=16, sinks=torch.float32),
    "packed window": GPU.but(pack=(1000, 24, 400), window=(130, 0), dim=192, value_dim=128),
    "sharp softmax": GPU.but(gain=1e4),
    "unaligned values": GPU.but(dim=36, value_dim=22),
    "float32": GPU.but(dtype=torch.float32, keys=400, sinks=torch.float32),
}


@pytest.fixture(scope="module")
def groups():
    with Ranks(2) as two, Ranks(4) as four:
        yield {2: two, 4: four}


@pytest.fixture(params=[2, 4])
def ranks(request, groups):
    return groups[request.param]


def zigzag_rows(tokens, starts, rank, count):
    """Megatron's order, written apart from the library's."""
    bounds = [0, tokens] if starts is None else [*starts.tolist(), tokens]
    rows = []
    for start, end in itertools.pairwise(bounds):
        size = (end - start) // (2 * count)
        for chunk in (rank, 2 * count - 1 - rank):
            rows += range(start + chunk * size, start + (chunk + 1) * size)
    return torch.tensor(rows, dtype=torch.int64)


def run_shared_out(call, attention=parallel.attention, **overrides):
    """The whole problem's results, put together from every rank's."""
    rank, count = dist.get_rank(), dist.get_world_size()
    keywords = call.keywords | overrides
    axis = keywords["layout"].replace("t", "s").index("s")
    starts = {"q": keywords["cu_seqlens_q"], "k": keywords["cu_seqlens_kv"]}
    starts["k"] = starts["q"] if starts["k"] is None else starts["k"]

    def rows(side, holder):
        return zigzag_rows(getattr(call, side).shape[axis], starts[side], holder, count).to(call.q.device)

    def own(x, side, dim=axis):
        local = x.detach().index_select(dim, rows(side, rank))
        return local.movedim(-2, 0).contiguous().movedim(0, -2) if not x.is_contiguous() else local

    def whole(x, side, dim=axis):
        parts = [x.new_empty(x.shape) for _ in range(count)]
        dist.all_gather(parts, x.detach().contiguous())
        return torch.cat(parts, dim).index_select(dim, torch.cat([rows(side, r) for r in range(count)]).argsort())

    leaves = {name: own(getattr(call, name), name.replace("v", "k")).requires_grad_() for name in "qkv"}
    if keywords.get("sinks") is not None:
        leaves["sinks"] = keywords["sinks"].detach().requires_grad_()
    with poisoned_allocations():
        returned = attention(group=dist.group.WORLD, **keywords | leaves)
        names = ["out", *(name for name in ("lse", "max_logit") if keywords[f"return_{name}"])]
        results = dict(zip(names, returned if len(names) > 1 else [returned], strict=True))
        outputs, grads = [results["out"]], [own(call.grad_out, "q")]
        if call.grad_lse is not None:
            outputs.append(results["lse"])
            grads.append(own(call.grad_lse, "q", -1).to(results["lse"].dtype))
        gradients = torch.autograd.grad(outputs, list(leaves.values()), grads)
    results |= {f"d{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}

    for name, *where in (("out", "q"), ("lse", "q", -1), ("dq", "q"), ("dk", "k"), ("dv", "k")):
        if name in results:
            results[name] = whole(results[name], *where)
    if "dsinks" in results:
        dist.all_reduce(results["dsinks"])
    return results


def check(case, device, overrides):
    call = case.build(device)
    if case.lengths_q is not None and case.lengths_q == case.lengths_kv:
        call.keywords["lengths_kv"] = call.keywords["lengths_q"]
    results = run_shared_out(call, **overrides)
    if dist.get_rank() == dist.get_world_size() - 1:
        assert_accurate(call, results, case)


@pytest.mark.parametrize("method", METHODS)
@named(CASES)
def test_results_are_one_devices(ranks, case, method):
    ranks.run(check, case, "cpu", {"method": method})


@pytest.mark.parametrize("name", JOINED)
def test_joined_chunks_give_one_devices_results(ranks, name):
    ranks.run(check, CASES[name].but(dropout=0.0), "cpu", {"method": "ring"})


ONLY_OUT = {"dropout": 0.0, "grad_lse": False, "return_lse": False, "max_logit": False}


def check_direct(case, device, overrides):
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(_ring, "_run")  # through which the operators go
        check(case.but(**ONLY_OUT), device, overrides | {"seed": None})


@pytest.mark.parametrize("name", ["causal", "full", "sharp softmax", "no tokens"])
def test_the_direct_way_gives_one_devices_results(ranks, name):
    ranks.run(check_direct, CASES[name], "cpu", {})


@pytest.mark.backends("hopper", "ampere")
@pytest.mark.parametrize("name", ["causal", "plain", "full", "unaligned values"])
def test_the_direct_way_on_a_gpu(groups, gpu_target, name):
    groups[4].run(check_direct, GPU_CASES[name], "cuda", {"backend": gpu_target.backend})


def check_backwards_of_a_direct_forward():
    inputs = [torch.randn(2, 8, heads, 16, requires_grad=True) for heads in (4, 2, 2)]
    out = parallel.attention(*inputs, group=dist.group.WORLD, layout="bshd", causal=True, softcap=3.0)
    grad_out = torch.randn_like(out)

    def gradients(grad_out=grad_out, **keywords):
        return torch.autograd.grad(out, inputs, grad_out, retain_graph=True, **keywords)

    expected = gradients()
    with FlopCounterMode(display=False) as counter:
        torch.testing.assert_close(gradients(), expected, rtol=0, atol=0)
    assert counter.get_total_flops() > 0
    batched = gradients(torch.stack((grad_out, -grad_out)), is_grads_batched=True)
    torch.testing.assert_close(batched, tuple(torch.stack((x, -x)) for x in expected))


def test_a_direct_forward_takes_an_observed_or_batched_backward(groups):
    groups[2].run(check_backwards_of_a_direct_forward)


def check_observed(case):
    """As when captures are on."""
    advance = _ring._advance

    def with_no_piece_left(ring):
        with pytest.raises((ValueError, RuntimeError), match="no piece left"):
            _ring._next_piece(ring)
        return advance(ring)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(observers, "_always", True)
        patch.setattr(_ring, "_advance", with_no_piece_left)
        check(case, "cpu", {"method": "ring"})


@pytest.mark.parametrize("dropout", [0.0, 0.2])
@pytest.mark.parametrize("name", ["full", "packed", "cache", "packed with padding"])
def test_observed_pieces_take_the_general_operators(groups, name, dropout):
    groups[2].run(check_observed, CASES[name].but(dropout=dropout))


def check_without_room_to_wait(case):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_ring, "MOST_WAITING_BYTES", 0)
        check(case, "cpu", {"method": "ring"})


@pytest.mark.parametrize("dropout", [0.0, 0.2])
@pytest.mark.parametrize("name", ["causal", "rows with only a sink", "bfloat16"])
def test_large_parts_are_joined_as_they_come(groups, name, dropout):
    groups[4].run(check_without_room_to_wait, CASES[name].but(dropout=dropout))


def check_spaced_columns(dropout):
    """The ring's own kernels copy only contiguous columns, and a sum's gradient has one element for all."""
    group, generator = dist.group.WORLD, torch.Generator().manual_seed(0)
    whole = torch.randn(3, 2, 16, 4, 16, generator=generator, dtype=torch.float64, requires_grad=True)
    options = {"layout": "bshd", "causal": True, "dropout": dropout, "seed": 1}
    own = parallel.shard(whole.detach(), group=group, dim=2).requires_grad_()
    out = parallel.attention(*own[..., ::2], group=group, **options)
    expected = oracle.attention(*whole[..., ::2], **options)
    (out.sum() + expected.sum()).backward()
    torch.testing.assert_close(parallel.gather(out.detach(), group=group, dim=1), expected)
    torch.testing.assert_close(parallel.gather(own.grad, group=group, dim=2), whole.grad)


@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_the_ring_takes_columns_that_lie_apart(ranks, dropout):
    ranks.run(check_spaced_columns, dropout)


@named(
    {
        "ranges by key head": BASE.but(kv_heads=2, mask=Pattern("ranges", "scattered", "bg", entries=2)),
        "packed top-k by head": PACKED.but(kv_heads=4, mask=Pattern("indices", "scattered", "1h", entries=9)),
        "packed ranges": PACKED.but(tail=16, mask=Pattern("ranges", "scattered")),
        "function": BASE.but(keys=80, layout="bhsd", heads=12, kv_heads=3, mask=Pattern("function", "scattered", "bg")),
    }
)
def test_all_to_all_takes_a_mask(ranks, case):
    ranks.run(check, case, "cpu", {"method": "all_to_all"})


@pytest.mark.backends("hopper", "ampere")
@pytest.mark.parametrize("method", METHODS)
@named(GPU_CASES)
def test_ranks_that_share_a_gpu(ranks, gpu_target, case, method):
    ranks.run(check, case, "cuda", {"method": method, "backend": gpu_target.backend, "spare_multiprocessors": 8})


@pytest.mark.backends("hopper", "ampere")
@pytest.mark.parametrize("name", ["causal", "full", "chunks of only padding", "packed", "unaligned values"])
def test_joined_chunks_on_a_gpu(groups, gpu_target, name):
    groups[4].run(check, GPU_CASES[name].but(dropout=0.0), "cuda", {"backend": gpu_target.backend})


@pytest.mark.backends("cudnn")
@pytest.mark.parametrize("name", ["causal", "packed"])
def test_all_to_all_on_cudnn(groups, gpu_target, name):
    case = GPU_CASES[name].but(dropout=0.0, max_logit=False, grad_lse=False)
    groups[2].run(check, case, "cuda", {"method": "all_to_all", "backend": gpu_target.backend})


def random_case(draw, count):
    pick = random.Random(draw).choice

    def slots(sequences):
        return tuple(2 * count * pick([0, 1, 1, 2, 5]) for _ in range(sequences))

    def used(sizes):
        return tuple(pick([size, pick(range(size + 1))]) for size in sizes)

    case = BASE.but(
        seed=draw,
        heads=12,
        kv_heads=pick([1, 2, 3, 4, 6, 12]),
        causal=pick([True, False]),
        window=pick([None, (pick(range(20)), pick([-1, 0, 1, 9])), (pick([-1, 0]), pick(range(20)))]),
        chunk=pick([None, None, pick(range(1, 20))]),
        align=pick(["top_left", "bottom_right"]),
        alibi=pick([None, "h", "bh"]),
        sinks=pick([None, torch.float32]),
    )
    if pick([True, False]):
        case = case.but(pack=slots(4), pack_kv=pick([None, slots(4)]), tail=2 * count * pick([0, 1]))
        queries, keys = case.pack, case.pack_kv or case.pack
    else:
        rows, columns = (2 * count * pick(range(1, 6)) for _ in range(2))
        case = case.but(queries=rows, keys=pick([rows, columns]), layout=pick(["bshd", "sbhd", "bhsd"]))
        queries, keys = (case.queries,) * 2, (case.keys,) * 2
    both = {"lengths_q": used(queries), "lengths_kv": used(keys)}
    return case.but(**pick([{}, {}, both, {"lengths_kv": used(keys)}]))


@pytest.mark.parametrize("method", METHODS)
def test_random_problems(ranks, method):
    for draw in range(30):
        ranks.run(check, random_case(draw, ranks.count), "cpu", {"method": method})


def test_random_problems_without_positions(ranks):
    for draw in range(30, 70):
        case = random_case(draw, ranks.count).but(dropout=0.0, window=None, chunk=None, alibi=None)
        ranks.run(check, case, "cpu", {"method": "ring"})


def check_drawn_seed(method):
    call = PACKED.build("cpu")
    del call.keywords["seed"]
    torch.manual_seed(5)
    shared_out = run_shared_out(call, method=method)
    torch.manual_seed(5)
    torch.testing.assert_close(shared_out, call.run(), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_equal_generators_draw_one_devices_mask(ranks, method):
    ranks.run(check_drawn_seed, method)


def check_shard_and_gather():
    group, starts = dist.group.WORLD, torch.tensor([0, 8, 8, 40], dtype=torch.int32)
    whole = torch.arange(2 * 48).view(2, 48)
    for cu_seqlens in (None, starts):
        own = parallel.shard(whole, group=group, dim=-1, cu_seqlens=cu_seqlens)
        assert torch.equal(own, whole[:, zigzag_rows(48, cu_seqlens, group.rank(), group.size())])
        assert torch.equal(parallel.gather(own, group=group, dim=1, cu_seqlens=cu_seqlens), whole)
    with pytest.raises(ValueError, match="has 47 tokens along dim 1"):
        parallel.shard(whole[:, 1:], group=group, dim=1)
    with pytest.raises(ValueError, match=r"cu_seqlens\[1\] is 56"):
        parallel.shard(whole, group=group, dim=1, cu_seqlens=torch.tensor([0, 56]))
    with pytest.raises(ValueError, match="requires a gradient"):
        parallel.gather(own.float().requires_grad_(), group=group, dim=1)


def test_shard_and_gather(ranks):
    ranks.run(check_shard_and_gather)


def check_refusals(method):
    x, tokens = torch.randn(1, 8, 4, 16), 8 * dist.get_world_size()

    def refused(error, message, q=x, k=x, **keywords):
        with pytest.raises(error, match=message):
            parallel.attention(q, k, k, **{"group": dist.group.WORLD, "method": method, "layout": "bshd"} | keywords)

    packed = {"q": x[0], "k": x[0], "layout": "thd"}
    refused(TypeError, "group is None", group=None)
    refused(ValueError, "method is 'p2p'", method="p2p")
    refused(TypeError, "mask", mask=torch.ones(1, dtype=torch.bool))
    local = Mask.from_function(lambda b, h, q, k: k <= q, None, None, 8, 8, "cpu")
    refused(ValueError, "mask is given, but method is 'ring'", mask=local, method="ring")
    refused(ValueError, "made for 8 queries and 8 keys, but q has", mask=local, method="all_to_all")
    refused(ValueError, "layout is 'hsd'", layout="hsd")
    refused(ValueError, "q has 3 dimensions", q=x[0])
    refused(ValueError, "k has 7 tokens", k=x[:, 1:])
    refused(ValueError, "k has head size 8", k=x[..., :8])
    refused(ValueError, "not a multiple of k's 3", k=x[:, :, :3])
    refused(ValueError, "sinks has shape", sinks=torch.zeros(2))
    refused(ValueError, "align is 'left'", align="left")
    refused(ValueError, "spare_multiprocessors is -1", spare_multiprocessors=-1)
    refused(ValueError, rf"lengths_kv\[0\] is {tokens + 1}", lengths_kv=torch.tensor([tokens + 1]))
    refused(ValueError, r"cu_seqlens_q\[1\] is 6, which is not", cu_seqlens_q=torch.tensor([0, 6, tokens]), **packed)
    refused(ValueError, r"cu_seqlens_q\[1\] is 800", cu_seqlens_q=torch.tensor([0, 800]), **packed)
    refused(ValueError, "hopper", backend="hopper")  # found only once transfers have started
    if method == "all_to_all":
        refused(ValueError, "q has 3 heads, which", q=x[:, :, :3], k=x[:, :, :3])

    def total(q):
        return parallel.attention(q, x, x, group=dist.group.WORLD, method=method, layout="bshd").sum()

    with pytest.raises(ValueError, match=r"context-parallel attention has no rule for torch\.func"):
        torch.func.grad(total)(x)
    with pytest.raises(RuntimeError, match="context-parallel attention has no second derivative"):
        torch.autograd.grad(total(leaf := x.clone().requires_grad_()), leaf, create_graph=True)
    check(BASE, "cpu", {"method": method})


@pytest.mark.parametrize("method", METHODS)
def test_every_rank_refuses_alike_and_the_group_lives_on(ranks, method):
    ranks.run(check_refusals, method)


def check_bad_lengths_on_gpu(method):
    tokens = 64 * dist.get_world_size()
    x = torch.randn(64, 4, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    for starts, lengths in (
        ([0, 6, tokens], None),
        ([0, 2**30], None),
        ([8, 0], None),
        ([0, 16], [17]),
        ([0, 16], [-1]),
    ):
        keywords = {"cu_seqlens_q": torch.tensor(starts).cuda(), "lengths_q": lengths and torch.tensor(lengths).cuda()}
        keywords |= {"group": dist.group.WORLD, "method": method, "layout": "thd", "causal": True}
        out = parallel.attention(x, x, x, **keywords)
        assert out.isnan().all(), (starts, lengths)
        assert torch.autograd.grad(out, x, torch.ones_like(out))[0].isnan().all(), (starts, lengths)


@pytest.mark.gpu
@pytest.mark.parametrize("method", METHODS)
def test_bad_lengths_on_the_gpu_give_nan(ranks, method):
    ranks.run(check_bad_lengths_on_gpu, method)


def check_nccl(method):
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    group = dist.new_group(backend="nccl")
    with _transfer.Link(group) as link:
        for shape, arriving in (((2, 1000), (4, 5, 100)), ((0,), (0, 8))):
            sent = torch.randn(shape, device="cuda")
            assert torch.equal(link.shift(sent, sent.new_empty(arriving), 0).wait(), sent.view(arriving))

    def without_waits(q, k, v, **keywords):
        del keywords["group"]
        torch.cuda.set_sync_debug_mode("error")
        arguments = arguments_of(q, k, v, keywords) | {"group": group.group_name, "with_lse": True}
        results = _operators.METHODS[method].forward(arguments)
        torch.autograd.grad(results[0], (q, k, v), torch.ones_like(results[0]), retain_graph=True)
        torch.cuda.set_sync_debug_mode("default")
        return results[:3]

    call = GPU_CASES["packed"].build("cuda")
    assert_accurate(call, run_shared_out(call, without_waits))


@pytest.mark.gpu
def test_one_rank_over_nccl_never_waits_for_the_gpu():
    """NCCL refuses two ranks on one card, so this goes round the short cut that a lone rank takes."""
    with Ranks(1) as lone:
        for method in METHODS:
            lone.run(check_nccl, method)


def check_subgroups():
    """Ranks 1 to 3 make a group of odd size whose ranks are not the world's, and rank 0 is alone."""
    group, _ = dist.new_subgroups_by_enumeration([[0], [1, 2, 3]])
    whole = torch.randn(2, 36, 6, 16, generator=torch.Generator().manual_seed(0))
    options = {"layout": "bshd", "window": (9, 2), "dropout": 0.2, "seed": 1}
    own = parallel.shard(whole, group=group, dim=1)
    for method in METHODS:
        out = parallel.attention(own, own, own, group=group, method=method, **options)
        expected = oracle.attention(*[whole.double()] * 3, **options)
        torch.testing.assert_close(parallel.gather(out, group=group, dim=1), expected.float())


def test_groups_of_three_and_of_one(groups):
    groups[4].run(check_subgroups)


def events_of(method, dropout, is_observed):
    """A letter for each transfer that starts (s), each that is waited for (w), and each attention call (A).

    Unless it is observed, the ring runs a whole lot of pieces in one call.
    """
    events = []

    def logged(function, letter):
        return lambda *arguments: events.append(letter) or function(*arguments)

    x = torch.randn(1, 8, 8, 16, requires_grad=True)
    with pytest.MonkeyPatch.context() as patch:
        for owner, name, letter in (
            (_transfer.Link, "_start", "s"),
            (_transfer.Transfer, "wait", "w"),
            (_problem, "forward", "A"),
            (_problem, "backward", "A"),
            *([] if is_observed else [(_ring, "_advance", "A")]),
        ):
            patch.setattr(owner, name, logged(getattr(owner, name), letter))
        patch.setattr(observers, "_always", is_observed)
        options = {"method": method, "layout": "bshd", "causal": True, "dropout": dropout}
        out = parallel.attention(x, x, x, group=dist.group.WORLD, **options)
        events.append(" ")
        out.sum().backward()
    return "".join(events).split()


def test_a_step_is_one_call_where_no_position_matters(ranks):
    for forward, backward in ranks.run(events_of, "ring", 0.0, True):
        assert (forward.count("A"), backward.count("A")) == (ranks.count, ranks.count + 1)


@pytest.mark.parametrize("is_observed", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("method", METHODS)
def test_attention_runs_while_transfers_are_under_way(ranks, method, dropout, is_observed):
    for events in itertools.chain(*ranks.run(events_of, method, dropout, is_observed)):
        starts, waits = ([at for at, event in enumerate(events) if event == kind] for kind in "sw")
        under_way = [events[:at].count("s") - events[:at].count("w") for at, e in enumerate(events) if e == "A"]
        assert len(starts) == len(waits) > 0
        if method == "ring":
            assert all("A" in events[start:wait] for start, wait in zip(starts, waits, strict=True)), events
        else:
            assert len(under_way) > 1
            assert all(under_way), events


def check_compiled(method):
    compiled = torch.compile(parallel.attention, fullgraph=True, backend="aot_eager")
    case = PACKED.but(kv_heads=1, sinks=torch.float32)
    for pack in ((24, 8, 0, 64, 16), (8, 8, 88, 8, 0)):
        call = case.but(pack=pack).build("cpu")
        assert_accurate(call, run_shared_out(call, compiled, method=method))
        torch._dynamo.config.error_on_recompile = True
    torch._dynamo.config.error_on_recompile = False
    torch._dynamo.reset()


@pytest.mark.parametrize("method", METHODS)
def test_new_packs_run_in_one_compiled_graph(groups, method):
    groups[2].run(check_compiled, method)


@pytest.mark.parametrize("count", [2, 3, 8, 64])
def test_causal_steps_are_balanced_and_windows_reach_only_neighbours(count):
    for rank in range(count):
        steps = steps_of(Reach(right=0, queries=100, keys=100), rank, count)
        assert [len(step.pieces) for step in steps] == [2] * (count - 1)
        steps = steps_of(Reach(left=100, right=0, queries=100, keys=100), rank, count)
        assert {step.distance for step in steps} == {1, count - 1}


def test_pieces_are_skipped_exactly_when_hidden():
    pick = random.Random(0).choice
    for _ in range(2000):
        left, right, block = pick(range(-1, 9)), pick(range(-1, 9)), pick([None, *range(1, 9)])
        reach = Reach(left, right, block, pick(range(1, 5)), pick(range(1, 5)), pick(range(-9, 9)))
        row, column = pick(range(6)), pick(range(6))
        visible = any(
            i - (math.inf if left < 0 else left) <= j <= i + (math.inf if right < 0 else right)
            and (block is None or i // block == j // block)
            for i in range(row * reach.queries + reach.diagonal, (row + 1) * reach.queries + reach.diagonal)
            for j in range(column * reach.keys, (column + 1) * reach.keys)
        )
        assert reach.may_see(row, column) == visible, (reach, row, column)
