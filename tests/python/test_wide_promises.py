"""The wide and the gathering kernels keep the library's promises: on bits, bad lengths, memory and plans."""

import math

import pytest
import torch
from cases import assert_accurate, named, poisoned_allocations, run
from paged import Paged
from test_row_invariance import Piece, Sequences, Step
from test_wide import DENSE, LATENT, PACKED, TOP, TOP_PACKED, top

import clearhead
from clearhead._call.arguments import arguments_of
from clearhead._call.table import BACKWARD, FORWARD
from clearhead._explain import explain_for

pytestmark = pytest.mark.backends("hopper")


def run_on_one_multiprocessor(call):
    """Which makes the backward's pieces small."""
    keywords = {name: x for name, x in call.keywords.items() if name != "return_lse"}
    arguments = arguments_of(call.q.detach().requires_grad_(), call.k, call.v, keywords | {"backend": "hopper"})
    arguments |= {"spare_multiprocessors": 10**6, "grad_out": call.grad_out, "grad_lse": None}
    with poisoned_allocations(), torch.no_grad():
        out, lse, statistics, _ = FORWARD(arguments)
        saved = {"out": out, "lse": lse, "statistics": statistics, "with_bias": False, "with_sinks": False}
        dq, dk, dv, _, _ = BACKWARD(arguments | saved)
    return {"out": out, "lse": lse, "dq": dq, "dk": dk, "dv": dv}


@named(
    {
        "a-head-in-many-pieces": DENSE.but(queries=1500, heads=2, kv_heads=1, **LATENT),
        "many-heads-in-a-piece": DENSE.but(batch=3, heads=6, kv_heads=6, dtype=torch.float16),
        "packed": PACKED.but(pack=(0, 700, 3, 0, 0, 900, 64, 0), pack_kv=(70, 700, 0, 300, 1, 650, 200, 130), heads=6),
        "window": DENSE.but(queries=2000, window=(200, 0), heads=4, kv_heads=1),
        "top-k": TOP.but(queries=200),
        "top-k-packed": TOP_PACKED.but(pack=(0, 90, 3, 100), pack_kv=(70, 200, 0, 300), heads=128, kv_heads=2),
    }
)
def test_a_backward_in_pieces_gives_the_same_bits(case, gpu_target):
    call = case.build("cuda")
    assert_accurate(call, run_on_one_multiprocessor(call), case)
    call.keywords["deterministic"] = True
    pieces, whole = run_on_one_multiprocessor(call), run(call, gpu_target)
    assert [name for name in pieces if not torch.equal(pieces[name], whole[name])] == []


@named(
    {
        "dense": DENSE.but(queries=2000, heads=16),
        "top-k": TOP.but(queries=1500, keys=1500, mask=top(300)),
        "same-keys": TOP.but(queries=1500, causal=False, values="keys", mask=top(70, "same")),
    }
)
def test_deterministic_bits_repeat(case, gpu_target):
    call = case.but(deterministic=True).build("cuda")
    first = run(call, gpu_target)
    for _ in range(3):
        assert [name for name, x in run(call, gpu_target).items() if not torch.equal(x, first[name])] == []


@named(
    {
        "d512": Paged(dim=512, heads=8, kv_heads=2, gain=8),
        "latent": Paged(heads=16, window=(300, 0), softcap=5.0, alibi="h", sinks=torch.float32, **LATENT),
    }
)
def test_generating_gives_the_bits_of_training(case, gpu_target):
    sequences = Sequences(case.but(keys=(37, 1001)), gpu_target)
    sequences.check(Step((Piece(1, 333, 998),), "bshd", None))
    sequences.check(Step((Piece(1, 1000, 1001), Piece(0, 20, 21)), "bshd", None))
    sequences.check(Step((Piece(1, 1000, 1001), Piece(1, 500, 501), Piece(0, 0, 1))))
    sequences.check(Step((Piece(1, 1000, 1001), Piece(1, 500, 992), Piece(0, 5, 6)), page_size=1))


@pytest.mark.sanitizer
@named({"wide": PACKED, "gathered": TOP_PACKED})
def test_invalid_lengths_give_nan(case, gpu_target):
    call = case.build("cuda")
    call.keywords["cu_seqlens_q"][2] = 10**6
    assert [name for name, x in run(call, gpu_target).items() if not x.isnan().all()] == []


@named({"wide": PACKED, "gathered": TOP_PACKED})
def test_a_neighbours_nan_stays_there(case, gpu_target):
    call = case.but(deterministic=True).build("cuda")
    clean = run(call, gpu_target)
    for x in (call.q, call.k, call.v, call.grad_out):
        x[130:131] = math.nan
    others = torch.arange(len(call.q), device="cuda") != 130
    results = run(call, gpu_target)
    assert [name for name in ("out", "dq", "dk", "dv") if not results[name][others].equal(clean[name][others])] == []


def test_keys_that_nobody_chose_are_never_read(gpu_target):
    call = TOP.but(causal=False, deterministic=True, mask=top(70, "same")).build("cuda")
    clean = run(call, gpu_target)
    unchosen = ~call.keywords["mask"].to_dense(TOP.queries, TOP.keys)[0, 0, 0]
    call.k[0, unchosen] = call.v[0, unchosen] = math.nan
    assert [name for name, x in run(call, gpu_target).items() if not torch.equal(x, clean[name])] == []


def test_values_that_only_share_the_keys_memory_keep_their_own_gradient(gpu_target):
    call = TOP.but(values="view").build("cuda")
    assert call.v.data_ptr() == call.k.data_ptr()
    assert_accurate(call, run(call, gpu_target))


def inputs(tokens, heads, dim, chosen=None, kv_heads=1, block=1, device="meta"):
    q = torch.empty(1, tokens, heads, dim, dtype=torch.bfloat16, device=device, requires_grad=True)
    k = q[:, :, :kv_heads]
    arguments = {"q": q, "k": k, "v": k[..., :512], "layout": "bshd", "causal": True}
    if chosen is None:
        return arguments
    indices = torch.zeros(1, 1, tokens, chosen, dtype=torch.int32, device=device)
    return arguments | {"mask": clearhead.Mask.from_indices(indices, (1, block))}


@pytest.mark.parametrize(
    ("sizes", "kernels"),
    [
        ((8192, 32, 512), "wide/d512"),
        ((8192, 32, 300), "wide/d320"),
        ((16384, 64, 512, 640), "gathered/d512"),
        ((16384, 64, 576, 2048), "gathered/d576-v512"),
        ((131072, 32, 256, 512, 2, 4), "gathered/d256"),
        ((8192, 32, 256, 512, 2, 4), "hopper/d256"),
        ((8192, 8, 512, 2048, 8), "wide/d512"),
    ],
    ids=str,
)
def test_the_planner_gathers_where_that_is_less_work(sizes, kernels):
    assert explain_for(**inputs(*sizes), gpu="sm_90").kernels == {"forward": kernels, "backward": kernels}


@pytest.mark.parametrize(("gpu", "noted"), [("sm_90", False), ("sm_80", True), ("sm_103", True)])
def test_the_plan_says_what_lists_cost_where_nothing_gathers(gpu, noted):
    notes = explain_for(**inputs(16384, 64, 512, 640), gpu=gpu).notes
    assert any("as much as attention without a mask" in note for note in notes) == noted


@pytest.mark.parametrize("chosen", [None, 2048], ids=["dense", "top-k"])
def test_head_size_576_on_other_gpus_runs_in_linear_memory_and_the_plan_counts_its_work(chosen):
    plan = explain_for(**inputs(16384, 64, 576, chosen), gpu="sm_80")
    assert plan.backend == "reference"
    assert any("multiply-adds" in note for note in plan.notes)
    assert plan.workspace_bytes <= 64 * 16384 * 64  # a few doubles for each row


@pytest.mark.parametrize("chosen", [None, 64], ids=["dense", "top-k"])
def test_scratch_is_linear_in_tokens(chosen, gpu_target):
    def workspace(tokens):
        return clearhead.explain(**inputs(tokens, 8, 512, chosen, device="cuda"), deterministic=True).workspace_bytes

    assert workspace(200_000) <= 10 * workspace(20_000)
    assert workspace(200_000) <= 4 * 200_000 * 8 * 512 * 4  # four fp32 copies of q
