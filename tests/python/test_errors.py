"""Every bad argument gets an error that names it, its value and the fix."""

import math
import re

import numpy as np
import pytest
import torch

import clearhead


def ints(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


def dense(**changes):
    """Two sequences of 5 queries and 7 keys, with 4 query heads on 2 key heads."""
    q, k = torch.zeros(2, 5, 4, 8), torch.zeros(2, 7, 2, 8)
    return {"q": q, "k": k, "v": k, "layout": "bshd", **changes}


def packed(**changes):
    q = torch.zeros(10, 4, 8)
    return {"q": q, "k": q, "v": q, "layout": "thd", "cu_seqlens_q": ints(0, 4, 10), **changes}


def expanded(*shape):
    return lambda device: torch.zeros((), device=device).expand(shape)


def on(device, arguments):
    def move(value):
        return value(device) if callable(value) else value.to(device) if isinstance(value, torch.Tensor) else value

    return {name: move(value) for name, value in arguments.items()}


def assert_refused(function, arguments, error, *parts):
    with pytest.raises(error, match=".*".join(map(re.escape, parts))):
        function(**arguments)


zeros = torch.zeros

# The arguments; then the name with the value, and the fix.
BAD_VALUES = {
    "layout": (dense(layout="BSHD"), "layout is 'BSHD'", "Use 'bshd'"),
    "align": (dense(align="left"), "align is 'left'", "'top_left'"),
    "backend": (dense(backend="flash"), "backend is 'flash'", "'hopper'"),
    "backend-absent": (dense(backend="cudnn"), "backend is 'cudnn'", "Leave backend out"),
    "q-rank": (dense(q=zeros(5, 4, 8)), "q has shape [5, 4, 8]", "Reshape it to [batch, sequence, heads, head size]"),
    "k-rank": (dense(k=zeros(1, 2, 7, 2, 8)), "k has shape [1, 2, 7, 2, 8]", "Reshape"),
    "v-scalar": (dense(v=zeros(())), "v has shape []", "Reshape"),
    "packed-rank": (packed(q=zeros(1, 10, 4, 8)), "q has shape [1, 10, 4, 8]", "[tokens, heads, head size]"),
    "q-integer": (dense(q=zeros(2, 5, 4, 8, dtype=torch.int32)), "q has dtype int32", "Convert it to float16"),
    "q-float8": (dense(q=zeros(2, 5, 4, 8).to(torch.float8_e4m3fn)), "q has dtype float8_e4m3fn", "Convert"),
    "k-dtype": (dense(k=zeros(2, 7, 2, 8).half()), "k has dtype float16, but q has float32", "one dtype"),
    "k-batch": (dense(k=zeros(1, 7, 2, 8)), "k has batch size 1, but q has 2", "Expand k"),
    "v-batch": (dense(v=zeros(3, 7, 2, 8)), "v has batch size 3, but q has 2", "Expand v"),
    "k-head-size": (dense(k=zeros(2, 7, 2, 16)), "k has head size 16, but q has 8", "Make them equal"),
    "v-length": (dense(v=zeros(2, 6, 2, 8)), "v has 6 positions, but k has 7", "one value for each key"),
    "v-heads": (dense(v=zeros(2, 7, 4, 8)), "v has 4 heads, but k has 2", "Make them equal"),
    "groups": (dense(q=zeros(2, 5, 3, 8)), "q has 3 heads, which is not a multiple of k's 2", "divides"),
    "no-heads": (dense(k=zeros(2, 7, 0, 8)), "k has shape [2, 7, 0, 8]", "at least one head"),
    "no-head-size": (dense(v=zeros(2, 7, 2, 0)), "v has shape [2, 7, 2, 0]", "at least 1"),
    "too-long": (dense(q=expanded(1, 2**29 + 1, 4, 8)), "536870913 tokens; the limit is 536870912", "split"),
    "too-many-tokens": (dense(q=expanded(2**15, 2**15, 4, 8)), "1073741824 tokens; the limit", "split"),
    "too-many-sequences": (dense(q=expanded(2**40, 2**20, 1, 1)), "1099511627776 sequences; the limit", "split"),
    "too-many-heads": (dense(q=expanded(2, 5, 2**21, 8)), "2097152 heads; the limit", "split"),
    "too-wide": (dense(v=expanded(2, 7, 2, 2**17)), "131072 values in a head; the limit", "split"),
    "window": (dense(window=(-2, 0)), "window is (-2, 0)", "-1 for no limit"),
    "window-huge": (dense(window=(2**70, 0)), f"window[0] is {2**70}", "int64"),
    "chunk": (dense(chunk=0), "chunk is 0", "1 or more"),
    "cu-missing": (packed(cu_seqlens_q=None), "cu_seqlens_q is missing", "[0, 10]"),
    "cu-dense": (dense(cu_seqlens_kv=ints(0, 7, 14)), "cu_seqlens_kv is given, but layout is 'bshd'", "'thd'"),
    "cu-float": (packed(cu_seqlens_q=zeros(3)), "cu_seqlens_q has dtype float32", "int32 or int64"),
    "cu-rank": (packed(cu_seqlens_q=ints(0, 10)[None]), "cu_seqlens_q has shape [1, 2]", "one dimension"),
    "cu-empty": (packed(cu_seqlens_q=ints()), "cu_seqlens_q has shape [0]", "one more entry"),
    "cu-counts": (packed(cu_seqlens_kv=ints(0, 10)), "cu_seqlens_kv has shape [2]", "same number"),
    "lengths-count": (dense(lengths_kv=ints(0, 3, 7)), "lengths_kv has shape [3], but there are 2", "one length"),
    "lengths-q-alone": (dense(lengths_q=ints(5, 5)), "lengths_kv=lengths_q", "full lengths"),
    "lengths-q-alone-cross": (packed(cu_seqlens_kv=ints(0, 5, 10), lengths_q=ints(1, 1)), "lengths_q is", "lengths_kv"),
    "scale": (dense(scale=math.nan), "scale is nan", "finite"),
    "scale-huge": (dense(scale=1e60), "scale is 1e+60", "float32"),
    "softcap": (dense(softcap=-30), "softcap is -30", "positive"),
    "softcap-infinite": (dense(softcap=math.inf), "softcap is inf", "leave it out"),
    "mask-float": (dense(mask=zeros(5, 7)), "mask has dtype float32", "as bias"),
    "mask-byte": (dense(mask=zeros(5, 7, dtype=torch.uint8)), "mask has dtype uint8", "bool"),
    "mask-shape": (dense(mask=zeros(2, 7).bool()), "mask has shape [2, 7]", "[2, 1, 1, 7]"),
    "mask-packed": (packed(mask=zeros(10, 10).bool()), "mask is given, but layout 'thd'", "padded layout"),
    "bias-bool": (dense(bias=zeros(5, 7).bool()), "bias has dtype bool", "as mask"),
    "bias-rank": (dense(bias=zeros(1, 2, 4, 5, 7)), "bias has shape [1, 2, 4, 5, 7]", "[2, 4, 5, 7]"),
    "slopes-shape": (dense(alibi_slopes=zeros(2)), "alibi_slopes has shape [2]", "[4] or [2, 4]"),
    "slopes-gradient": (dense(alibi_slopes=zeros(4, requires_grad=True)), "alibi_slopes requires a gradient", "Detach"),
    "sinks-shape": (dense(sinks=zeros(2, 4)), "sinks has shape [2, 4]", "[4]"),
    "sinks-dtype": (dense(sinks=ints(0, 0, 0, 0)), "sinks has dtype int32", "Convert"),
    "dropout-high": (dense(dropout=10), "dropout is 10", "from 0 to 1"),
    "dropout-negative": (dense(dropout=-0.1), "dropout is -0.1", "from 0 to 1"),
    "dropout-nan": (dense(dropout=math.nan), "dropout is nan", "from 0 to 1"),
    "seed-dtype": (dense(dropout=0.1, seed=ints(1)), "seed has dtype int32", "int64"),
    "seed-shape": (dense(dropout=0.1, seed=ints(1, 2).long()), "seed has shape [2]", "one element"),
    "seed-huge": (dense(dropout=0.1, seed=2**64), f"seed is {2**64}", "64 bits"),
    "head-offset": (dense(head_offset=-1), "head_offset is -1", "from 0"),
    "seed-list": (
        dense(dropout=0.1, seed=zeros(2, 2).long(), sequence_offset=-1),
        "sequence_offset is -1",
        "from 0",
    ),
    "sequence-offset": (dense(sequence_offset=2**31), "sequence_offset is 2147483648", "from 0"),
}

BAD_TYPES = {
    "q": (dense(q=np.zeros(2)), "q is array([0., 0.]), of type ndarray", "torch.Tensor"),
    "cu": (packed(cu_seqlens_q=[0, 4, 10]), "cu_seqlens_q is [0, 4, 10], of type list", "torch.Tensor"),
    "layout": (dense(layout=None), "layout is None", "'bshd'"),
    "align": (dense(align=1), "align is 1", "'top_left'"),
    "causal": (dense(causal="false"), "causal is 'false'", "True or False"),
    "window": (dense(window=128), "window is 128", "(left, right)"),
    "window-side": (dense(window=(1.5, 0)), "window[0] is 1.5", "an int"),
    "chunk": (dense(chunk=True), "chunk is True", "an int"),
    "scale": (dense(scale=torch.ones(())), "scale is tensor(1.", "a float"),
    "dropout": (dense(dropout=True), "dropout is True", "a float"),
    "seed": (dense(seed=1.5), "seed is 1.5", "an int"),
    "return-lse": (dense(return_lse="yes"), "return_lse is 'yes'", "True or False"),
    "backend": (dense(backend=0), "backend is 0", "name"),
}

BAD_LENGTHS = {
    "not-from-zero": (packed(cu_seqlens_q=ints(4, 6, 10)), "cu_seqlens_q[0] is 4", "Start it at 0"),
    "decreasing": (packed(cu_seqlens_q=ints(0, 6, 4)), "cu_seqlens_q[2] is 4, less than the 6", "running totals"),
    "negative": (packed(cu_seqlens_kv=ints(0, -1, 10)), "cu_seqlens_kv[1] is -1", "running totals"),
    "past-the-end": (packed(cu_seqlens_q=ints(0, 4, 11)), "cu_seqlens_q[2] is 11, but q has only 10", "within"),
    "past-32-bits": (packed(cu_seqlens_q=torch.tensor([0, 4, 2**32 + 10])), "cu_seqlens_q[2] is 4294967306", "within"),
    "past-the-keys": (packed(k=zeros(8, 4, 8), v=zeros(8, 4, 8)), "[2] is 10, but k has only 8", "cu_seqlens_kv"),
    "past-its-slots": (packed(lengths_q=ints(5, 6)), "lengths_q[0] is 5", "from 0 to 4"),
    "too-long": (dense(lengths_kv=ints(7, 8)), "lengths_kv[1] is 8", "from 0 to 7"),
    "negative-length": (dense(lengths_q=ints(-1, 5), lengths_kv=ints(7, 7)), "lengths_q[0] is -1", "from 0 to 5"),
}
LENGTHS = ("cu_seqlens_q", "cu_seqlens_kv", "lengths_q", "lengths_kv")

both_functions = pytest.mark.parametrize("function", [clearhead.attention, clearhead.explain])


@both_functions
@pytest.mark.parametrize("name", BAD_VALUES)
def test_bad_value(function, name, device):
    arguments, *parts = BAD_VALUES[name]
    assert_refused(function, on(device, arguments), ValueError, *parts)


@both_functions
@pytest.mark.parametrize("name", BAD_TYPES)
def test_bad_type(function, name):
    arguments, *parts = BAD_TYPES[name]
    assert_refused(function, arguments, TypeError, *parts)


@both_functions
@pytest.mark.parametrize("name", BAD_LENGTHS)
def test_lengths_on_the_cpu_are_always_checked(function, name, device):
    arguments, *parts = BAD_LENGTHS[name]
    lengths = {key: arguments[key] for key in LENGTHS if key in arguments}
    assert_refused(function, on(device, arguments) | lengths, ValueError, *parts)


@pytest.mark.gpu
@pytest.mark.parametrize("name", BAD_LENGTHS)
def test_checked_mode_names_a_bad_length_on_the_gpu(name, monkeypatch):
    arguments, *parts = BAD_LENGTHS[name]
    assert clearhead.attention(**on("cuda", arguments)).isnan().all()
    monkeypatch.setenv("CLEARHEAD_CHECK", "1")
    assert_refused(clearhead.attention, on("cuda", arguments), ValueError, *parts)


@pytest.mark.gpu
def test_checked_mode_passes_good_strided_lengths(monkeypatch):
    monkeypatch.setenv("CLEARHEAD_CHECK", "1")
    arguments = on("cuda", packed()) | {"cu_seqlens_q": ints(0, -1, 4, -1, 10).cuda()[::2], "lengths_q": ints(4, 2)}
    assert clearhead.attention(**arguments).isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["k", "v", "mask", "bias", "sinks", "alibi_slopes"])
def test_a_tensor_left_on_the_cpu(name):
    arguments = dense(mask=zeros(7).bool(), bias=zeros(7), sinks=zeros(4), alibi_slopes=zeros(4))
    mixed = on("cuda", arguments) | {name: arguments[name]}
    assert_refused(clearhead.attention, mixed, ValueError, f"{name} is on cpu, but q is on cuda:0", f"Move {name}")


@pytest.mark.gpu
def test_lengths_on_a_gpu_with_q_on_the_cpu():
    arguments = dense(lengths_kv=ints(7, 7).cuda())
    assert_refused(clearhead.attention, arguments, ValueError, "lengths_kv is on cuda:0, but q is on cpu", "Move")


def test_one_meta_tensor_among_real_ones():
    assert_refused(clearhead.attention, dense(bias=zeros(7, device="meta")), ValueError, "bias is on meta", "Move")


def test_sparse_tensor():
    assert_refused(clearhead.attention, dense(bias=zeros(5, 7).to_sparse()), ValueError, "bias is not", "to_dense")


def test_layout_has_no_default():
    with pytest.raises(TypeError, match="layout"):
        clearhead.attention(*[zeros(1, 1, 1, 1)] * 3)


def test_numpy_scalars_and_lists_are_accepted():
    q = torch.randn(1, 9, 2, 8)
    given = {"causal": np.True_, "window": [np.int64(3), None], "scale": np.float32(0.5), "seed": np.uint64(2**63 + 1)}
    plain = {"causal": True, "window": (3, -1), "scale": 0.5, "seed": 1 - 2**63}
    outs = [clearhead.attention(q, q, q, layout="bshd", dropout=0.2, **options) for options in (given, plain)]
    assert torch.equal(*outs)


def test_results_too_large_for_memory(device):
    q = expanded(1, 2**26, 2**8, 256)(device)
    with pytest.raises(torch.OutOfMemoryError if device == "cuda" else RuntimeError, match=r"out of memory.* MiB"):
        clearhead.attention(q, q, q, layout="bshd")
