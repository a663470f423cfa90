"""The drop-ins over a cache, against FlashAttention's contract worked out token by token in float64."""

import itertools
import math
import random

import pytest
import torch
from paged import Paged, integers
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from witness import assert_accurate, no_host_wait

from clearhead._verify import oracle
from clearhead.compat import flash_attn as fa2
from clearhead.compat import flash_attn_3 as fa3
from clearhead.compat import sdpa

BATCH, ROWS, CAPACITY, HEADS, KEY_HEADS, DIM = 3, 5, 96, 4, 2, 32


def turned(x, cos, sin, interleaved):
    """One token, as complex numbers."""
    pairs, x = len(cos), x.to(torch.float64, copy=True)
    real, imaginary = (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
    if not interleaved:
        real, imaginary = slice(pairs), slice(pairs, 2 * pairs)
    z = torch.complex(x[:, real], x[:, imaginary]) * torch.complex(cos.double(), sin.double())
    x[:, real], x[:, imaginary] = z.real, z.imag
    return x


class Problem:
    """Everything is drawn on the CPU. A slot that no sequence holds is NaN."""

    def __init__(self, seed, version, **fixed):
        draw = self.draw = random.Random(seed)
        torch.manual_seed(seed)
        self.version, self.dtype = version, draw.choice((torch.bfloat16, torch.float16, torch.float32))
        features = ("paged", "indexed", "padded", "appends", "rotates", "packed", "causal", "interleaved")
        has = self.has = {name: draw.random() < 0.55 for name in features} | fixed
        has["packed"] &= version == 3
        has["rotates"] &= has["appends"]
        counts = [[draw.choice((0, 1, 5, 20)) for _ in range(BATCH)] for _ in "qk"]
        self.queries, self.news = counts if has["packed"] else ([max(x[0], 1)] * BATCH for x in counts)
        self.news = self.news if has["appends"] else [0] * BATCH
        self.used = [draw.choice((0, CAPACITY - count, draw.randint(0, 70))) for count in self.news]
        self.pads = [draw.randint(0, used) if has["padded"] else 0 for used in self.used]
        self.owners = draw.sample(range(ROWS), BATCH) if has["indexed"] else list(range(BATCH))
        self.size = draw.choice((1, 3, 16, 96)) if has["paged"] else CAPACITY
        self.arguments = self.inputs() | self.cache() | self.options()

    def normal(self, *shape):
        return torch.randn(shape).to(self.dtype)

    def place(self, sequence, slot):
        return self.table[self.owners[sequence]][slot // self.size], slot % self.size

    def inputs(self):
        given = {}
        for name, counts, heads in (
            ("q", self.queries, HEADS),
            ("k", self.news, KEY_HEADS),
            ("v", self.news, KEY_HEADS),
        ):
            if name == "q" or self.has["appends"]:
                x = self.normal(sum(counts), heads, 2 * DIM)[..., :DIM]
                given[name] = x if self.has["packed"] else x.unflatten(0, (BATCH, -1))
                if self.has["packed"]:
                    starts = "cu_seqlens_q" if name == "q" else "cu_seqlens_k_new"
                    given[starts] = integers([0, *itertools.accumulate(counts)], "cpu")
        return given

    def cache(self):
        most = CAPACITY // self.size
        pages = self.draw.sample(range(ROWS * most), ROWS * most) if self.has["paged"] else list(range(ROWS))
        self.table = [pages[row * most : (row + 1) * most] for row in range(ROWS)]
        order = self.draw.choice(("cpshd", "cphsd", "pcshd", "pshcd", "csphd"))  # c is k or v
        sizes = dict(zip("cpshd", (2, ROWS * most, self.size, KEY_HEADS, DIM), strict=True))
        self.memory = torch.full([sizes[axis] for axis in order], math.nan, dtype=self.dtype)
        self.order = [order.index(axis) for axis in "cpshd"]
        both = self.memory.permute(self.order)
        for sequence in range(BATCH):
            for slot in range(self.pads[sequence], self.used[sequence]):
                both[:, *self.place(sequence, slot)] = self.normal(2, KEY_HEADS, DIM)
        given = {"cache_seqlens": integers(self.used, "cpu")}
        if self.has["paged"]:
            table = integers(self.table, "cpu")
            for sequence, owner in enumerate(self.owners):
                table[owner, -(-(self.used[sequence] + self.news[sequence]) // self.size) :] = 2**30
            given["block_table" if self.version == 2 else "page_table"] = table[
                : ROWS if self.has["indexed"] else BATCH
            ]
        if self.has["indexed"]:
            given["cache_batch_idx"] = integers(self.owners, "cpu")
        return given | ({"cache_leftpad": integers(self.pads, "cpu")} if self.has["padded"] else {})

    def options(self):
        draw = self.draw
        given = {
            "causal": self.has["causal"],
            "window_size": draw.choice(((-1, -1), (-1, -1), (9, 2))),
            "softcap": draw.choice((0.0, 3.0)),
            "softmax_scale": draw.choice((None, 0.1)),
            "num_splits": draw.choice((0, 1, 4)),
        }
        if self.has["rotates"]:
            angles = torch.rand(CAPACITY + 20, draw.choice((4, DIM // 2))) * 7
            given |= {"rotary_cos": angles.cos().to(self.dtype), "rotary_sin": angles.sin().to(self.dtype)}
            given["rotary_interleaved"] = self.has["interleaved"]
            if self.version == 3 and draw.random() < 0.5:
                given["rotary_seqlens"] = integers([used // 2 for used in self.used], "cpu")
        if draw.random() < 0.3:
            given |= {"alibi_slopes": torch.rand(BATCH, HEADS) / 4} if self.version == 2 else {"attention_chunk": 24}
        return given

    def on(self, device):
        """The function, its arguments, and the memory of both caches."""
        given = {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in self.arguments.items()}
        memory = self.memory.to(device, copy=True)
        given["k_cache"], given["v_cache"] = memory.permute(self.order)
        return (fa2 if self.version == 2 else fa3).flash_attn_with_kvcache, given, memory

    def rotated(self, name, counts, advances):
        given, parts = self.arguments, self.arguments[name].flatten(0, -3).split(counts)
        if not self.has["rotates"] or name == "v":
            return parts
        firsts, parts = given.get("rotary_seqlens", self.used), [part.clone() for part in parts]
        for first, part in zip(firsts, parts, strict=True):
            for index, token in enumerate(part):
                waves = (given[wave][first + index * advances] for wave in ("rotary_cos", "rotary_sin"))
                token.copy_(turned(token, *waves, self.has["interleaved"]))
        return parts

    def memory_after(self):
        memory = self.memory.clone()
        for cache, name in zip(memory.permute(self.order), "kv" if self.has["appends"] else "", strict=False):
            for sequence, part in enumerate(self.rotated(name, self.news, True)):
                for index, token in enumerate(part):
                    cache[self.place(sequence, self.used[sequence] + index)] = token
        return memory

    def results(self, dtype):
        """The output as [tokens, heads, size], and the LSE as [heads, tokens]."""
        given, both, outs, lses = self.arguments, self.memory_after().permute(self.order), [], []
        window, chunk, slopes = given["window_size"], given.get("attention_chunk"), given.get("alibi_slopes")
        options = {"causal": given["causal"], "window": window, "chunk": chunk, "softcap": given["softcap"]}
        options |= {"scale": given["softmax_scale"], "layout": "bshd", "return_lse": True}
        advances = given["causal"] or window != (-1, -1) or chunk is not None
        for sequence, q in enumerate(self.rotated("q", self.queries, advances)):
            slots = range(self.pads[sequence], self.used[sequence] + self.news[sequence])
            places = torch.tensor([self.place(sequence, slot) for slot in slots], dtype=torch.int64).view(-1, 2).T
            inputs = (x[None].to(dtype) for x in (q, *both[:, *places]))
            out, lse = oracle.attention(*inputs, **options, alibi_slopes=None if slopes is None else slopes[sequence])
            if slopes is not None and given["causal"] and window[0] == -1:
                lse = lse + slopes[sequence, :, None] * torch.arange(len(slots) - len(q), len(slots))
            outs.append(out[0])
            lses.append(lse[0].masked_fill(lse[0] == -math.inf, math.inf) if self.version == 2 else lse[0])
        return torch.cat(outs), torch.cat(lses, 1)

    def check(self, out, lse, memory):
        rounding = torch.finfo(self.dtype).eps if self.has["rotates"] else 0
        torch.testing.assert_close(memory.cpu(), self.memory_after(), rtol=rounding, atol=rounding * 2, equal_nan=True)
        assert out.shape == self.arguments["q"].shape
        (exact, exact_lse), (unfused, _) = self.results(torch.float64), self.results(self.dtype)
        if exact.numel():
            assert_accurate([out.flatten(0, -3).cpu()], [unfused], [exact])
        lse = lse if self.has["packed"] else lse.transpose(0, 1).flatten(1)
        torch.testing.assert_close(lse.cpu().double(), exact_lse, rtol=1e-4, atol=1e-4 + 4 * rounding)


class LargestNewTensor(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results = function(*args, **kwargs or {})
        for x in () if function.is_view else results if isinstance(results, tuple) else (results,):
            self.bytes = max(self.bytes, x.nbytes if isinstance(x, torch.Tensor) else 0)
        return results


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("version", [2, 3])
def test_drawn_calls(version, seed, device):
    problem = Problem(seed, version)
    function, given, memory = problem.on(device)
    with no_host_wait(device), LargestNewTensor() as largest:
        out, lse, *rest = function(**given, return_softmax_lse=True)
    problem.check(out, lse, memory)
    assert len(rest) == (0 if version == 2 else 2)
    assert largest.bytes < given["k_cache"].nbytes / 3
    torch.testing.assert_close(function(**given), out)


EVERYTHING = dict.fromkeys(("paged", "indexed", "padded", "appends", "rotates", "packed", "causal"), True)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("version", [2, 3])
def test_compiled(version, seed, device):
    problem = Problem(seed, version, appends=True, padded=seed % 2 == 0)
    function, given, memory = problem.on(device)
    apart = {name: given[name].clone() for name in ("k_cache", "v_cache")}
    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    out, lse, *_ = compiled(**given | apart, return_softmax_lse=True)
    for name, x in apart.items():
        given[name].copy_(x)
    problem.check(out, lse, memory)


def test_compiled_layers_keep_their_parts_of_one_cache():
    def two_layers(function):
        torch.manual_seed(0)
        memory, table = torch.zeros(16, 4, 1, 8), integers([[0, 4], [8, 12]], "cpu")
        for layer, q in enumerate(torch.randn(2, 2, 2, 1, 8)):
            function(
                q, memory[2 * layer : -1], memory[2 * layer + 1 :], q * 2, q * 3, cache_seqlens=1, block_table=table
            )
        return memory

    torch.compiler.reset()
    compiled = torch.compile(fa2.flash_attn_with_kvcache, backend="aot_eager", dynamic=True)
    assert torch.equal(two_layers(compiled), two_layers(fa2.flash_attn_with_kvcache))


@pytest.mark.gpu
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("padded", [False, True])
def test_a_graph_replays_with_new_lengths(version, padded):
    problem = Problem(3, version, **EVERYTHING | {"padded": padded})
    function, given, memory = problem.on("cuda")
    values = {name: x.clone() for name, x in given.items() if isinstance(x, torch.Tensor)}
    for name in values:
        given[name].zero_()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse, *_ = function(**given, return_softmax_lse=True)
    for name, x in values.items():
        given[name].copy_(x)
    graph.replay()
    problem.check(out, lse, memory)


FAULTS = {
    "full": ("cache_seqlens", CAPACITY, r"cache_seqlens\[1\] is 96, and 2 tokens are appended, .* room for 96"),
    "nearly-full": ("cache_seqlens", CAPACITY - 1, r"cache_seqlens\[1\] is 95"),
    "negative": ("cache_seqlens", -1, r"cache_seqlens\[1\] is -1"),
    "wraps": ("cache_seqlens", 2**32 + 3, r"cache_seqlens\[1\] is 4294967299"),
    "largest": ("cache_seqlens", 2**63 - 1, r"cache_seqlens\[1\] is 9223372036854775807"),
    "owner": ("cache_batch_idx", 3, r"cache_batch_idx\[1\] is 3. Use one of the 3 rows"),
    "negative-owner": ("cache_batch_idx", -1, r"cache_batch_idx\[1\] is -1"),
    "padding": ("cache_leftpad", 23, r"cache_leftpad\[1\] is 23. Use .* from 0 to 22"),
    "negative-padding": ("cache_leftpad", -2, r"cache_leftpad\[1\] is -2"),
    "position": ("rotary_seqlens", CAPACITY - 1, "rotary_cos has 96 rows, but sequence 1 needs 2 from position 95"),
    "page": ("page_table", 18, r"entry \[1, 0\] of the page table is 18, but k_cache has 18 pages"),
    "negative-page": ("page_table", -1, r"entry \[1, 0\] of the page table is -1"),
}


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("fault", "paged"), [x for x in itertools.product(FAULTS, (False, True)) if x[1] or "page" not in x[0]]
)
def test_a_bad_value_never_makes_an_append_write_elsewhere(fault, paged, device):
    name, value, message = FAULTS[fault]
    memory = torch.zeros(2, 5, CAPACITY, 1, 64, dtype=torch.bfloat16, device=device)  # with a row on either side
    k_cache, v_cache = memory[:, 1:4].unflatten(2, (6, 16)).flatten(1, 2) if paged else memory[:, 1:4]
    lists = {"cache_seqlens": [4, 20, 94], "cache_batch_idx": [0, 1, 2], "rotary_seqlens": [0, 0, 0]}
    lists |= {"cache_leftpad": [0, 1, 2]} if "padding" in fault else {}
    lists |= {"page_table": torch.arange(18).view(3, 6).tolist()} if paged else {}
    given = {key: integers(x, device, torch.int64) for key, x in lists.items()}
    given[name][1] = value
    ones = memory.new_ones(3, 2, 1, 64)
    given |= {"rotary_cos": memory.new_ones(CAPACITY, 8), "rotary_sin": memory.new_zeros(CAPACITY, 8)}
    expected = torch.zeros_like(memory)
    if device == "cpu":
        with pytest.raises(ValueError, match=message):
            fa3.flash_attn_with_kvcache(ones, k_cache, v_cache, ones, ones, **given)
    else:
        assert fa3.flash_attn_with_kvcache(ones, k_cache, v_cache, ones, ones, **given)[1].isnan().all()
        expected[:, 1, 4:6] = expected[:, 3, 94:96] = 1
    assert torch.equal(memory, expected)


@pytest.mark.sanitizer
@pytest.mark.parametrize("starts", [[0, 4, 2], [0, 2, 9], [1, 2, 4], [0, -3, 4]])
def test_bad_starts_of_the_new_keys_leave_held_tokens_alone(starts, device):
    memory = torch.zeros(2, 2, 16, 1, 64, dtype=torch.bfloat16, device=device)
    ones, new = memory.new_ones(4, 1, 64), {"cu_seqlens_k_new": integers(starts, device), "cache_seqlens": 8}
    arguments = (ones, *memory, ones, ones)
    if device == "cpu":
        with pytest.raises(ValueError, match=r"cu_seqlens_k_new\["):
            fa3.flash_attn_with_kvcache(*arguments, cu_seqlens_q=integers([0, 2, 4], device), **new)
    else:
        assert fa3.flash_attn_with_kvcache(*arguments, cu_seqlens_q=integers([0, 2, 4], device), **new).isnan().any()
    assert not memory[:, :, :8].any()
    assert not memory[:, :, 8 if device == "cpu" else 12 :].any()


@pytest.mark.sanitizer
def test_a_spare_sequence_of_a_padded_batch_holds_nothing(device):
    """As transformers pads for a CUDA graph: a total of 0, less the new token, and no pages."""
    memory = torch.zeros(2, 3, 16, 1, 64, dtype=torch.bfloat16, device=device)
    ones, expected = memory.new_ones(2, 1, 1, 64), torch.zeros_like(memory)
    places = {"cache_seqlens": integers([-1, 0], device), "block_table": integers([[-1], [1]], device)}
    out = fa2.flash_attn_with_kvcache(
        ones, *memory, ones, ones, memory.new_ones(4, 8), memory.new_zeros(4, 8), **places
    )
    expected[:, 1, 0] = 1
    assert torch.equal(memory, expected)
    assert out.mean((1, 2, 3)).tolist() == [0, 1]


def test_lengths_may_be_one_number_or_none(device):
    q, k, v = torch.randn(3, 2, 9, 2, 16, device=device)
    for module in (fa2, fa3):
        torch.testing.assert_close(module.flash_attn_with_kvcache(q, k, v), module.flash_attn_func(q, k, v))
        shorter = module.flash_attn_func(q[:1], k[:1, :4], v[:1, :4])
        torch.testing.assert_close(module.flash_attn_with_kvcache(q[:1], k, v, cache_seqlens=4), shorter)


@pytest.mark.parametrize("memory", ["values first", "keys first", "apart"])
def test_qv_adds_its_product_with_the_values(memory, device):
    torch.manual_seed(0)
    cache = torch.randn(40, 16, 1, 48, device=device)
    k, v = (cache[..., 32:], cache[..., :32]) if memory == "values first" else (cache[..., :16], cache[..., 16:])
    k = k.clone() if memory == "apart" else k
    q, qv = torch.randn(1, 1, 4, 48, device=device).split([16, 32], -1)
    with LargestNewTensor() as largest:
        out = fa3.flash_attn_with_kvcache(q, k, v, qv=qv, page_table=integers([[7, 3]], device), cache_seqlens=20)
    keys, values = (x[[7, 3]].flatten(0, 2)[:20].double() for x in (k, v))
    weights = ((q.double() @ keys.T + qv.double() @ values.T) / 48**0.5).softmax(-1)
    torch.testing.assert_close(out, (weights @ values).float())
    assert (largest.bytes < k.nbytes) == (memory != "apart")


def test_one_split_gives_the_bits_of_deterministic_training(device):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 300, 2, 64, device=device).bfloat16() * 2
    for module in (fa2, fa3):
        trained = module.flash_attn_func(q.clone().requires_grad_(), k, v, causal=True, deterministic=True)
        cache = q.new_empty(2, 2, 512, 2, 64)
        for begin, end in itertools.pairwise((0, 170, 295, 296, 300)):
            new = (x[:, begin:end] for x in (k, v))
            out = module.flash_attn_with_kvcache(
                q[:, begin:end], *cache, *new, cache_seqlens=begin, causal=True, num_splits=1
            )
            assert torch.equal(out, trained[:, begin:end])


def test_the_varlen_functions_take_page_tables(device):
    call = Paged(queries=(5, 1, 40), keys=(33, 70, 40), kv_heads=2).build(device)
    starts, used, table = (call.keywords[name] for name in ("cu_seqlens_q", "lengths_kv", "page_table"))
    inputs, totals = (call.q, call.k, call.v), torch.nn.functional.pad(used.cumsum(0, dtype=torch.int32), (1, 0))
    paged = {"block_table": table, "seqused_k": used}
    with no_host_wait(device):
        results = [
            fa2.flash_attn_varlen_func(
                *inputs, starts, totals, 40, 70, 0, None, True, return_attn_probs=True, block_table=table
            ),
            fa2._flash_attn_varlen_forward(*inputs, starts, starts, 40, 70, 0.0, None, True, **paged),
            fa3._flash_attn_forward(*inputs, cu_seqlens_q=starts, seqused_k=used, page_table=table, causal=True),
            sdpa.varlen_attn(
                *inputs,
                starts,
                None,
                40,
                70,
                window_size=(-1, 0),
                enable_gqa=True,
                return_aux=sdpa.AuxRequest(lse=True),
                **paged,
            ),
        ]
    for out, lse, *_ in results:
        assert not call.faults({"out": out, "lse": lse})


def test_the_private_forwards_take_what_the_public_function_does(device):
    problem = Problem(1, 3, **EVERYTHING)
    _, given, memory = problem.on(device)
    names = {"k_cache": "k", "v_cache": "v", "k": "k_new", "v": "v_new", "cache_seqlens": "seqused_k"}
    names |= {"cache_batch_idx": "kv_batch_idx", "cache_leftpad": "leftpad_k", "rotary_seqlens": "seqlens_rotary"}
    given["window_size_left"], given["window_size_right"] = given.pop("window_size")
    problem.check(*fa3._flash_attn_forward(**{names.get(name, name): x for name, x in given.items()})[:2], memory)

    problem = Problem(2, 2, **EVERYTHING | {"indexed": False, "appends": False})
    _, given, memory = problem.on(device)
    starts = torch.arange(BATCH + 1, dtype=torch.int32, device=device) * problem.queries[0]
    out, lse, *_ = fa2._flash_attn_varlen_forward(
        *(given["q"].flatten(0, 1), given["k_cache"], given["v_cache"], starts, starts, 20, CAPACITY, 0.0),
        *(given["softmax_scale"], True, *given["window_size"], given["softcap"], given.get("alibi_slopes"), False),
        *(given["block_table"], given["cache_leftpad"], given["cache_seqlens"]),
    )
    problem.check(out.view(given["q"].shape), lse.unflatten(1, (BATCH, -1)).transpose(0, 1), memory)


@pytest.mark.parametrize("name", ["q", "k", "v_cache", "rotary_cos"])
@pytest.mark.parametrize("version", [2, 3])
def test_only_a_backward_raises(version, name):
    problem = Problem(0, version, **EVERYTHING)
    function, given, memory = problem.on("cpu")
    given[name] = given[name].detach().requires_grad_()
    out, lse, *_ = function(**given, return_softmax_lse=True)
    problem.check(out.detach(), lse.detach(), memory)
    with pytest.raises(RuntimeError, match=r"attention over a cache .* has no backward"):
        out.mul_(2).sum().backward()


def test_a_tangent_is_refused_and_not_lost():
    function, given, _ = Problem(0, 2, **EVERYTHING).on("cpu")
    q = given.pop("q").contiguous()
    with pytest.raises(ValueError, match="forward-mode AD"):
        torch.func.jvp(lambda x: function(x, **given), (q,), (q,))
    with forward_ad.dual_level(), pytest.raises(ValueError, match="forward-mode AD"):
        function(forward_ad.make_dual(q, q), **given)


X, TWO = torch.ones(2, 4, 2, 8), integers([0, 0], "cpu")
NEW = {"k": X, "v": X, "cache_seqlens": 0}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"k": X, "v": X}, "k is given, but cache_seqlens is None"),
        ({"k": X, "cache_seqlens": 0}, "v is None"),
        ({"v": X}, "v is given, but k is None"),
        ({"rotary_cos": X[0, 0], "rotary_sin": X[0, 0]}, "rotary_cos is given, but k is None"),
        (NEW | {"rotary_cos": torch.ones(4, 4)}, "rotary_sin is None"),
        (NEW | {"rotary_sin": torch.ones(4, 4)}, "rotary_cos is None"),
        (NEW | {"rotary_cos": torch.ones(4, 5), "rotary_sin": torch.ones(4, 5)}, "rotary_cos has 5 columns"),
        (NEW | {"rotary_cos": torch.ones(4, 4), "rotary_sin": torch.ones(3, 4)}, r"rotary_sin has shape \[3, 4\]"),
        (NEW | {"k": X[:1]}, r"k has shape \[1, 4, 2, 8\]. Pass \[batch, new tokens, key heads, size\]"),
        (NEW | {"v": X[:, :3]}, r"v has shape \[2, 3, 2, 8\]"),
        (NEW | {"k": X.half()}, "k has dtype float16, but k_cache has float32"),
        (NEW | {"cache_seqlens": TWO[:1]}, r"cache_seqlens has shape \[1\]. Pass \[batch\]"),
        (NEW | {"cache_seqlens": TWO.float()}, "cache_seqlens has dtype float32"),
        (NEW | {"cache_seqlens": 1.5}, "cache_seqlens is .*float"),
        (NEW | {"cache_batch_idx": [0, 1]}, "cache_batch_idx is .*list"),
        (NEW | {"page_table": TWO}, r"the page table has shape \[2\]"),
        (NEW | {"page_table": TWO[None]}, r"the page table has shape \[1, 2\]"),
        (NEW | {"k_cache": X[0]}, r"k_cache has shape \[4, 2, 8\]"),
        (NEW | {"k_cache": X[:1], "v_cache": X[:1]}, "but q has 2 sequences"),
        (NEW | {"qv": X[0]}, "qv has shape"),
        (NEW | {"k_descale": X}, "k_descale"),
        ({"cache_leftpad": TWO, "v_cache": X.transpose(0, 1).contiguous().transpose(0, 1)}, "in the same order"),
    ],
)
def test_refusals_leave_the_cache_alone(given, message):
    memory = torch.zeros(2, *X.shape)
    with pytest.raises((TypeError, ValueError), match=message):
        fa3.flash_attn_with_kvcache(**{"q": X, "k_cache": memory[0], "v_cache": memory[1]} | given)
    assert not memory.any()
