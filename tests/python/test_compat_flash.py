"""The drop-ins for FlashAttention 2 and 3. Arguments go by position, since the two libraries order them differently."""

import math

import pytest
import torch
from steps import assert_fresh_and_consistent, assert_same, mask_probe, masks_of_step, randn, step
from witness import Witness, assert_accurate, no_host_wait

import clearhead
from clearhead._verify import oracle
from clearhead.compat import flash_attn as fa2
from clearhead.compat import flash_attn_3 as fa3


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def ints(device, *values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def assert_means(adapter, split, inputs, **meaning):
    """`adapter(*inputs)` is the oracle's attention over `split(*inputs)` with the options in `meaning`."""

    def unfused(*tensors):
        return oracle.attention(*split(*tensors), **meaning)

    with Witness() as ran, no_host_wait(inputs[0].device.type):
        actual = step(adapter, *inputs)
    assert (len(ran.forwards), ran.backwards) == (1, 1)
    assert ran.forwards[0].deterministic
    assert_accurate(actual, step(unfused, *inputs), step(unfused, *(x.double() for x in inputs)))


FORMS = {
    "": lambda q, k, v: (q, k, v),
    "kvpacked_": lambda q, kv: (q, *kv.unbind(-3)),
    "qkvpacked_": lambda qkv: qkv.unbind(-3),
}


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("varlen", ["", "varlen_"])
@pytest.mark.parametrize("form", FORMS)
def test_flash_attn(device, form, varlen, causal):
    queries, keys = ((20,), (26,)) if varlen else ((2, 10), (2, 13))
    shapes = {
        "": [(*queries, 4), (*keys, 2), (*keys, 2)],
        "kvpacked_": [(*queries, 4), (*keys, 2, 2)],
        "qkvpacked_": [(*queries, 3, 4)],
    }
    inputs = [randn(*shape, 16, device=device) for shape in shapes[form]]
    slopes = torch.rand(2, 4, device=device) / 2
    meaning = {"scale": 0.4, "causal": causal, "window": (4, 2), "softcap": 2.0, "alibi_slopes": slopes}
    starts_q, starts_k = ints(device, 0, 8, 20), ints(device, 0, 15, 26)
    if not varlen:
        lengths, placement = (), {"layout": "bshd"}
    elif form == "qkvpacked_":
        lengths, placement = (starts_q, 12), {"layout": "thd", "cu_seqlens_q": starts_q}
    else:
        lengths = (starts_q, starts_k, 12, 15)
        placement = {"layout": "thd", "cu_seqlens_q": starts_q, "cu_seqlens_kv": starts_k}
    function = getattr(fa2, f"flash_attn_{varlen}{form}func")
    options = (*lengths, 0.0, *meaning.values(), True)
    assert_means(lambda *x: function(*x, *options), FORMS[form], inputs, **meaning, **placement)


def test_flash_attn_dropout(device):
    def attend(v):
        v = v.transpose(1, 2)
        return fa2.flash_attn_func(torch.zeros_like(v), torch.zeros_like(v), v, 0.3).transpose(1, 2)

    assert_fresh_and_consistent([masks_of_step(attend, mask_probe(device)) for _ in range(2)])


@pytest.mark.parametrize("slopes_shape", [(3,), (2, 3)])
def test_flash_attn_log_sum_exp(device, slopes_shape):
    """An empty row has +inf, and causal ALiBi adds slope * key position."""
    q, k = (randn(2, length, 3, 16, device=device, dtype=torch.float32) for length in (6, 4))
    slopes = torch.rand(slopes_shape, device=device)
    scores = torch.einsum("bqhd,bkhd->bhqk", q.double(), k.double()) / 4
    scores = scores + slopes[..., None, None] * torch.arange(4, device=device)
    expected = scores.masked_fill(torch.ones_like(scores).triu(-1).bool(), -math.inf).logsumexp(3).float()
    expected[..., :2] = math.inf

    options = {"causal": True, "alibi_slopes": slopes, "return_attn_probs": True}
    _, lse, probabilities = fa2.flash_attn_func(q, k, k, **options)
    torch.testing.assert_close(lse, expected)
    assert probabilities.numel() == 0
    q, k = q.flatten(0, 1), k.flatten(0, 1)
    _, lse, _ = fa2.flash_attn_varlen_func(q, k, k, ints(device, 0, 6, 12), ints(device, 0, 4, 8), 6, 4, **options)
    torch.testing.assert_close(lse, torch.cat(list(expected), dim=1))


MEANING_3 = {"scale": 0.4, "causal": True, "window": (4, 2), "chunk": 7, "softcap": 2.0}
OPTIONS_3 = (0.4, True, None, None, None, None, (4, 2), 7, 2.0, 1, None, True, 0)


def test_flash_attn_3(device):
    inputs = [
        randn(2, 10, 4, 16, device=device),
        randn(2, 13, 2, 16, device=device),
        randn(2, 13, 2, 32, device=device),
    ]
    assert_means(lambda *x: fa3.flash_attn_func(*x, *OPTIONS_3), FORMS[""], inputs, layout="bshd", **MEANING_3)


@pytest.mark.parametrize(
    ("heads", "num_heads_q", "split"),
    [((3, 4), None, FORMS["qkvpacked_"]), ((8,), 4, lambda qkv: qkv.split([4, 2, 2], dim=2))],
)
def test_flash_attn_3_qkvpacked(device, heads, num_heads_q, split):
    options = (0.4, True, None, None, None, (4, 2), 7, 2.0, True, num_heads_q)
    inputs = [randn(2, 10, *heads, 16, device=device)]
    assert_means(lambda x: fa3.flash_attn_qkvpacked_func(x, *options), split, inputs, layout="bshd", **MEANING_3)


@pytest.mark.parametrize("used", ["", "q", "k", "qk"])
@pytest.mark.parametrize("layout", ["thd", "bshd"])
def test_flash_attn_3_varlen(device, layout, used):
    queries, keys = ((20,), (26,)) if layout == "thd" else ((2, 10), (2, 13))
    inputs = [randn(*rows, 2, 16, device=device) for rows in (queries, keys, keys)]
    starts = (ints(device, 0, 10, 20), ints(device, 0, 13, 26)) if layout == "thd" else (None, None)
    used_q = ints(device, 6, 9) if "q" in used else None
    used_k = ints(device, 11, 8) if "k" in used else None
    assert_means(
        lambda *x: fa3.flash_attn_varlen_func(*x, *starts, 10, 13, used_q, used_k, *OPTIONS_3),
        FORMS[""],
        inputs,
        layout=layout,
        cu_seqlens_q=starts[0],
        cu_seqlens_kv=starts[1],
        lengths_q=used_q,
        lengths_kv=ints(device, 13, 13) if used_k is None else used_k,
        **MEANING_3,
    )


def test_flash_attn_3_log_sum_exp(device):
    q, k = (randn(2, length, 3, 16, device=device) for length in (6, 4))
    _, lse = fa3.flash_attn_func(q, k, k, causal=True, return_attn_probs=True)
    _, exact = oracle.attention(q.double(), k.double(), k.double(), layout="bshd", causal=True, return_lse=True)
    torch.testing.assert_close(lse, exact.float())
    assert lse[..., :2].isneginf().all()
    assert fa3.flash_attn_func(q, k[:, :0], k[:, :0], return_attn_probs=True)[1].isposinf().all()


@pytest.mark.parametrize("library", [fa2, fa3])
def test_the_longest_length_is_a_hint_that_compiled_code_does_not_read(device, library, monkeypatch):
    q, starts = randn(20, 2, 16, device=device), ints(device, 0, 8, 20)
    torch.compiler.reset()
    compiled = torch.compile(library.flash_attn_varlen_func, backend="aot_eager", fullgraph=True)
    compiled(q, q, q, starts, starts, 12, 12)
    starts = ints(device, 0, 3, 20)
    with torch.compiler.set_stance("fail_on_recompile"):
        out = compiled(q, q, q, starts, starts, 17, 17)

    seen, attention = [], clearhead.attention
    monkeypatch.setattr(clearhead, "attention", lambda *x, **options: seen.append(options) or attention(*x, **options))
    assert_same(out, library.flash_attn_varlen_func(q, q, q, starts, starts, 17, 18))
    assert seen[0]["max_seqlen_hint"] == 18


@pytest.mark.parametrize("library", [fa2, fa3])
@pytest.mark.parametrize(
    "window", [torch.tensor([4, -1]), (torch.tensor(4), torch.tensor([-3])), [4, -2], torch.tensor([4, -1]).numpy()]
)
def test_numbers_may_be_tensors(library, window):
    q, starts = randn(20, 2, 16, device="cpu"), ints("cpu", 0, 8, 20)
    inputs, longest = (q, q, q, starts, starts), torch.tensor(12)
    options = {"softmax_scale": torch.tensor(0.5), "softcap": torch.tensor(2), "causal": 0, "deterministic": 1}
    expected = clearhead.attention(q, q, q, layout="thd", cu_seqlens_q=starts, window=(4, -1), scale=0.5, softcap=2.0)
    assert_same(library.flash_attn_varlen_func(*inputs, longest, longest, window_size=window, **options), expected)


def test_a_tensor_window_compiles_whole():
    q, window = randn(1, 20, 2, 16, device="cpu"), torch.tensor([4, 2])
    torch.compiler.reset()
    compiled = torch.compile(fa2.flash_attn_func, backend="aot_eager", fullgraph=True)
    for sides in (window, window - 3):
        assert_same(compiled(q, q, q, window_size=sides), fa2.flash_attn_func(q, q, q, window_size=sides.tolist()))


def test_flash_attn_3_tuning_changes_nothing(device):
    q = randn(2, 10, 2, 16, device=device)
    metadata = fa3.get_scheduler_metadata(2, 10, 10, 2, 2, 16, ints(device, 10, 10), causal=True)
    tuning, into = {"num_splits": 3, "pack_gqa": True, "sm_margin": 8}, torch.empty_like(q)
    assert_same(fa3.flash_attn_func(q, q, q, **tuning), fa3.flash_attn_func(q, q, q))
    assert fa3._flash_attn_forward(q, q, q, out_=into, scheduler_metadata=metadata, **tuning)[0] is into
    assert_same(into, fa3.flash_attn_func(q, q, q, return_attn_probs=True)[0])


def test_flash_attn_3_qv(device):
    def formula(q, k, v, qv):
        scores = torch.einsum("bqhd,bkd->bhqk", q, k[:, :, 0]) + torch.einsum("bqhd,bkd->bhqk", qv, v[:, :, 0])
        return torch.einsum("bhqk,bkd->bqhd", (scores / 48**0.5).softmax(-1), v[:, :, 0])

    inputs = [randn(2, *shape, device=device) for shape in ((10, 2, 16), (13, 1, 16), (13, 1, 32), (10, 2, 32))]
    actual = step(lambda q, k, v, qv: fa3.flash_attn_func(q, k, v, qv=qv), *inputs)
    assert_accurate(actual, step(formula, *inputs), step(formula, *(x.double() for x in inputs)))


@pytest.mark.parametrize("packed", ["q", "k"])
def test_flash_attn_3_with_one_side_packed(device, packed):
    q, k, v = (randn(2, length, 2, 16, device=device, dtype=torch.float32).detach() for length in (10, 13, 13))
    dout, (out, lse, *_) = torch.randn_like(q), fa3._flash_attn_forward(q, k, v, causal=True)
    gradients = {name: torch.empty_like(x) for name, x in (("dq", q), ("dk", k), ("dv", v))}
    fa3._flash_attn_backward(dout, q, k, v, out, lse, **gradients, is_causal=True)
    if packed == "q":
        q, out, dout, lse = q.flatten(0, 1), out.flatten(0, 1), dout.flatten(0, 1), torch.cat(list(lse), 1)
        starts = {"cu_seqlens_q": ints(device, 0, 10, 20)}
    else:
        k, v, starts = k.flatten(0, 1), v.flatten(0, 1), {"cu_seqlens_k": ints(device, 0, 13, 26)}
    torch.testing.assert_close(fa3._flash_attn_forward(q, k, v, **starts, causal=True)[:2], (out, lse))
    into = {name: torch.empty_like(x) for name, x in (("dq", q), ("dk", k), ("dv", v))}
    fa3._flash_attn_backward(dout, q, k, v, out, lse, **starts, **into, is_causal=True)
    torch.testing.assert_close([x.flatten() for x in into.values()], [x.flatten() for x in gradients.values()])


def test_keys_padded_on_the_left(device):
    q, k, v = (randn(2, length, 2, 16, device=device, dtype=torch.float32) for length in (5, 13, 13))
    spans = [slice(3, 11), slice(6, 13)]
    exact = [
        oracle.attention(*(x[None].double() for x in (q[b], k[b, s], v[b, s])), layout="bshd", causal=True)
        for b, s in enumerate(spans)
    ]
    expected, keys = torch.cat(exact).float(), {"leftpad_k": ints(device, 3, 6), "seqused_k": ints(device, 11, 13)}
    torch.testing.assert_close(fa3._flash_attn_forward(q, k, v, causal=True, **keys)[0], expected)
    packed = (*(x.flatten(0, 1) for x in (q, k, v)), ints(device, 0, 5, 10), ints(device, 0, 13, 26), 5, 13)
    out = fa2._flash_attn_varlen_forward(*packed, 0.0, 0.25, True, **keys)[0]
    torch.testing.assert_close(out, expected.flatten(0, 1))


@pytest.mark.parametrize("varlen", [False, True])
def test_the_signed_probabilities_give_the_output(device, varlen):
    q, k, v = (randn(2, *shape, 16, device=device, dtype=torch.float32) for shape in ((10, 4), (13, 2), (13, 2)))
    options = {"dropout_p": 0.3, "causal": True, "softcap": 2.0, "return_attn_probs": True}
    if varlen:
        starts = (ints(device, 0, 10, 20), ints(device, 0, 13, 26))
        out, _, signed = fa2.flash_attn_varlen_func(*(x.flatten(0, 1) for x in (q, k, v)), *starts, 10, 130, **options)
    else:
        out, _, signed = fa2.flash_attn_func(q, k, v, **options)
    assert signed.shape == (2, 4, 128, 256 if varlen else 128)
    assert signed.count_nonzero() == 2 * 4 * sum(range(4, 14))
    signed = signed[:, :, :10, :13]
    assert (signed.abs().amax(-1) == 1).all()
    weights = signed.clamp(min=0) / signed.abs().sum(-1, keepdim=True) / 0.7
    torch.testing.assert_close(out.view(q.shape), torch.einsum("bhqk,bkhd->bqhd", weights, v.repeat_interleave(2, 2)))


def test_flash_attn_combine(device):
    outs, lses = torch.randn(3, 2, 5, 4, 8, device=device), torch.randn(3, 2, 5, 4, device=device)
    out, lse = fa3.flash_attn_combine(outs, lses, out_dtype=torch.float16)
    torch.testing.assert_close((out, lse), ((lses.softmax(0)[..., None] * outs).sum(0).half(), lses.logsumexp(0)))


X, STARTS = torch.ones(1, 4, 2, 8), ints("cpu", 0, 4)
PACKED = (X[0], X[0], X[0], STARTS, STARTS, 4, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fa2.flash_attn_varlen_func(*PACKED, block_table=STARTS), "k_cache has shape"),
        (lambda: fa2.flash_attn_varlen_func(*PACKED[:4], None, 4, 4), "cu_seqlens_k"),
        (lambda: fa2.flash_attn_qkvpacked_func(X), r"qkv has shape \[1, 4, 2, 8\]. Pass \[batch, length, 3,"),
        (lambda: fa2.flash_attn_kvpacked_func(X, X[None]), "kv has shape"),
        (lambda: fa3.flash_attn_func(X, X, X, qv=X[0]), "qv has shape"),
        (lambda: fa3.flash_attn_func(X, X, X, q_descale=X), "q_descale"),
        (lambda: fa3.flash_attn_func(X, X, X, k_descale=X), "k_descale"),
        (lambda: fa3.flash_attn_func(X, X, X, v_descale=X), "v_descale"),
        (lambda: fa3.flash_attn_func(*[X.to(torch.float8_e4m3fn)] * 3), "(?i)float8"),
        (lambda: fa3._flash_attn_forward(X, X, X, page_table=STARTS[None], cu_seqlens_k=STARTS), "cu_seqlens_k"),
        (lambda: fa3._flash_attn_backward(X, X, X, X, X, X[..., 0]), r"softmax_lse has shape \[1, 4, 2\]"),
        (lambda: fa3._flash_attn_backward(X, X, X, X, X, X[..., 0].mT, dk=X[0]), "dk has shape"),
        (lambda: fa2._flash_attn_backward(*[X] * 9, 0.1, 1.0, False, -1, -1, 0.0, None, False), "rng_state is None"),
        (lambda: fa2.flash_attn_func(X, X, X, softmax_scale=torch.ones(2)), "softmax_scale is a tensor of shape"),
        (lambda: fa2.flash_attn_func(X, X, X, 0, torch.ones((), requires_grad=True)), "softmax_scale requires"),
        (lambda: fa3.flash_attn_varlen_func(*PACKED[:4], None, 4, 4), "cu_seqlens_k"),
        (lambda: fa3.flash_attn_qkvpacked_func(X, num_heads_q=1), "num_heads_q"),
        (lambda: fa3.flash_attn_qkvpacked_func(torch.ones(1, 4, 3, 2, 8), num_heads_q=1), "num_heads_q"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
