"""The corners of the GPU kernels for paged caches and row invariance, which the drawn tests seldom reach."""

import pytest
import torch
from cases import Case, check, named
from paged import Paged, integers
from test_first_use import CHECK, FAILED, FAULT, set_variable  # noqa: F401
from test_row_invariance import Piece, Sequences, Step, bits_of

import clearhead

pytestmark = pytest.mark.backends("hopper", "ampere")

MIXED = Paged(queries=(1, 140, 3), keys=(4300, 4200, 129), heads=2)


@pytest.mark.parametrize("deterministic", [False, True])
@named(
    {
        "more-pieces-than-a-round": Paged(queries=(1,), keys=(50_000,), gain=4),
        "many-key-heads": Paged(queries=(1, 3, 1), keys=(5000, 70, 900), heads=24, kv_heads=24),
        "many-rows-to-merge": Paged(queries=(4, 4), keys=(17_000, 300), heads=8, kv_heads=2, dim=128),
        "more-heads-than-workers": Paged(queries=(1, 2), keys=(70, 300), heads=600, kv_heads=600, dim=8),
        "several-blocks-of-rows": Paged(queries=(2, 2), keys=(8300, 300), heads=48, kv_heads=2, dim=256),
        "more-rows-than-a-team": Paged(queries=(1,) * 5 + (35,), keys=(40,) * 5 + (8300,), window=(4400, 0)),
        "long-stretches": Paged(queries=(1, 0, 0) * 300, keys=tuple(index * 5 % 70 for index in range(900)), heads=1),
        "either-side-of-few": Paged(queries=(16, 17, 140, 15), keys=(4100, 4100, 8300, 15), heads=2),
    }
)
def test_division_of_the_keys(case, deterministic, gpu_target):
    check(case.but(deterministic=deterministic), gpu_target)


@named(
    {
        "d64": Case(queries=300, keys=12_500, deterministic=True, gain=3),
        "d128-offsets": Case(
            queries=400, keys=4400, dim=128, causal=True, deterministic=True, offsets=(30, 4), heads=1
        ),
        "d192-v128": Case(queries=130, keys=8300, dim=192, value_dim=128, deterministic=True, sinks=torch.float32),
        "d256-window": Case(queries=400, keys=8400, dim=256, window=(4200, 0), deterministic=True, max_logit=True),
        "few-large-weights": Case(queries=7, causal=True, gain=3.0, offsets=(0, 20), tied=14, deterministic=True),
    }
)
def test_training_over_several_segments(case, gpu_target):
    check(case, gpu_target)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_a_row_ignores_the_size_of_its_neighbours_scores(dim, dtype, gpu_target):
    """Its warp holds rows that are flat, that keep moving their reference, and that are huge.

    On `hopper` this also holds `wgmma` and `mma.sync` to rounding alike, over terms of very different sizes.
    """
    n = 8500
    case = Paged(keys=(n,), heads=2, dim=dim, dtype=dtype)
    [q], [k], [v], _ = case.but(queries=case.keys).tensors("cuda")
    q *= torch.tensor([0.1, 1, 6, 40, 300, 3000, 1], device="cuda").repeat(n)[:n, None, None].to(dtype)
    v *= torch.exp2(torch.randint_like(v, -12, 9))
    sequences = Sequences(case, gpu_target, ([q], [k], [v]))
    sequences.check(Step(tuple(Piece(0, end - 1, end) for end in range(5, n, 149))))
    sequences.check(Step((Piece(0, 4003, 8250), Piece(0, n - 9, n))))


@pytest.mark.parametrize("page_size", [1, 16])
def test_a_paged_prompt_minds_the_rounding_of_a_few_large_weights(page_size, gpu_target):
    """Values that are all alike must come out as they are, whatever their weights were rounded to."""
    call = Paged(queries=(140, 1), keys=(300, 300), page_size=page_size, gain=4).build("cuda")
    call.v.copy_(torch.where(call.v.isnan(), call.v, 255))
    assert (call.run(backend=gpu_target.backend)["out"] == 255).all()


def test_the_largest_logit_leaves_the_bits_alone(gpu_target):
    call = MIXED.but(deterministic=True, gain=5).build("cuda")
    plain, asked = (call.run(backend=gpu_target.backend, return_max_logit=wanted) for wanted in (False, True))
    assert all(torch.equal(bits_of(plain[name]), bits_of(asked[name])) for name in ("out", "lse"))


def test_pages_shared_beyond_the_room_for_pieces_keep_their_bits(gpu_target):
    """Long sequences then stay with one team."""
    torch.manual_seed(0)
    k, v = torch.randn(2, 8, 256, 64, 64, dtype=torch.bfloat16, device="cuda")
    q = torch.randn(6, 17, 64, 64, dtype=torch.bfloat16, device="cuda")
    lengths = integers([120_000, 5000, 119_000, 100, 80_000, 120_001], "cuda")
    keywords = {"page_table": torch.randint(8, (6, 480), device="cuda"), "lengths_kv": lengths, "layout": "bshd"}
    keywords |= {"deterministic": True, "backend": gpu_target.backend}
    decoded, tiled = (clearhead.attention(x, k, v, **keywords) for x in (q[:, -1:], q))
    assert torch.equal(bits_of(decoded), bits_of(tiled[:, -1:]))


@pytest.mark.parametrize("deterministic", [False, True])
def test_scratch_does_not_grow_with_the_unused_entries(deterministic, gpu_target):
    def peak(dtype, spare_entries):
        call = MIXED.but(dtype=dtype, deterministic=deterministic, spare_entries=spare_entries).build("cuda")
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call.run(backend=gpu_target.backend)
        return torch.cuda.max_memory_allocated() - before

    for dtype in gpu_target.dtypes:
        assert peak(dtype, 100_000) <= peak(dtype, 4000) + 2**21  # the allocator's rounding


@named(
    {
        "mixed": MIXED,
        "dense": MIXED.but(layout="bshd", dim=128, deterministic=True, window=(300, 0), page_size=1),
        "general": MIXED.but(softcap=5.0, alibi="h", sinks=torch.float32, dtype=torch.float16, max_logit=True, dim=256),
        "float32": MIXED.but(dtype=torch.float32, deterministic=True),
    }
)
def test_sound_kernels_pass_their_first_use(case, gpu_target, set_variable):  # noqa: F811
    if case.dtype not in gpu_target.dtypes:
        case = case.but(dtype=torch.float16)
    set_variable(CHECK, "1")
    call = case.build("cuda")
    assert not [note for note in call.plan(backend=gpu_target.backend).notes if FAILED in note]


def test_decoding_that_fails_its_first_use_gives_way_to_the_same_bits(gpu_target, set_variable):  # noqa: F811
    q, k, v = (torch.randn(2, rows, 2, 64, dtype=torch.bfloat16, device="cuda") for rows in (1, 9000, 9000))
    keywords = {"layout": "bshd", "deterministic": True, "backend": gpu_target.backend}
    family = f"{gpu_target.backend}_cache"
    assert clearhead.explain(q, k, v, **keywords).kernels["forward"] == f"{family}/d64"
    decoded = clearhead.attention(q, k, v, **keywords)
    set_variable(FAULT, family)
    with pytest.warns(UserWarning, match=f"{gpu_target.backend}/d64 runs in place of {family}"):
        assert torch.equal(bits_of(clearhead.attention(q, k, v, **keywords)), bits_of(decoded))
