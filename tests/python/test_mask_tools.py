"""A Mask under PyTorch's compiler, tracers, export, checkpointing and CUDA graphs, and in Clearhead's own tools."""

import copy
import functools
import io
import pickle

import pytest
import torch
from cases import Case, named
from commands import STORED, command, refusal
from drawn_masks import Pattern
from steps import assert_same, randn, step
from test_compile import OurCalls
from test_tracers import TRACERS
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import clearhead
from clearhead import Mask
from clearhead.cli import pieces

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*(deprecated|legacy)")

TOKENS = 400


@pytest.fixture(autouse=True)
def forget_compiled_code():
    torch.compiler.reset()


def attend(q, mask):
    return clearhead.attention(q, q, q, layout="bshd", mask=mask, deterministic=True)


def with_ranges(q, integers):
    return attend(q, Mask.from_ranges(integers.unsqueeze(-2)))


def with_indices(q, integers):
    return attend(q, Mask.from_indices(integers, block=(1, 3)))


def inputs(seed, device="cpu", tokens=20):
    integers = torch.randint(-2, tokens, (2, 1, tokens, 2), generator=torch.Generator().manual_seed(seed))
    return randn(2, tokens, 2, 16, device=device), integers.to(device)


def mask_of(kind, seed, device="cpu"):
    integers = inputs(seed, device, TOKENS)[1]
    if kind == "function":  # each has other numbers of entries and patterns
        return Mask.from_function(lambda b, h, q, k: (q - k).abs() < 70 * seed, None, None, TOKENS, TOKENS, device)
    return Mask.from_ranges(integers.unsqueeze(-2)) if kind == "ranges" else Mask.from_indices(integers, (1, 3))


each_builder = pytest.mark.parametrize("function", [with_ranges, with_indices])
each_kind = pytest.mark.parametrize("kind", ["ranges", "indices", "function"])


def step_with(function, q, mask):
    return step(lambda x: function(x, mask), q)


@each_builder
@pytest.mark.parametrize("dynamic", [False, True])
def test_built_inside_compiled_code(function, dynamic, device):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, backend=counter, fullgraph=True, dynamic=dynamic)
    counts = set()
    for seed in range(3):
        given = inputs(seed, device, 20 + seed * dynamic)
        assert_same(step(compiled, *given), step(function, *given))
        counts.add(counter.frame_count)
    assert len(counts) == 1


@each_kind
def test_passed_to_compiled_code(kind, device):
    counter, q = CompileCounterWithBackend("aot_eager"), inputs(0, device, TOKENS)[0]
    compiled = torch.compile(attend, backend=counter, fullgraph=True)
    for seed in (1, 0, 2, 9):
        mask = mask_of(kind, seed).to(device)
        assert_same(step_with(compiled, q, mask), step_with(attend, q, mask))
    assert counter.frame_count == 1


def test_compiled_code_still_checks_the_sizes():
    compiled, mask = torch.compile(attend, backend="aot_eager"), mask_of("function", 1)
    compiled(inputs(0, tokens=TOKENS)[0], mask)
    with pytest.raises(ValueError, match="made for 400 queries and 400 keys, but q has 399"):
        compiled(inputs(0, tokens=TOKENS - 1)[0], mask)


def test_a_function_is_lowered_outside_the_graph():
    def function(q, limit):
        return attend(q, Mask.from_function(lambda b, h, q, k: k < limit, None, None, 20, 20, "cpu"))

    compiled, q = torch.compile(function, backend="aot_eager"), inputs(0)[0]
    for limit in torch.tensor([3, 11]):
        assert_same(step(compiled, q, limit), step(function, q, limit))


@each_builder
@pytest.mark.parametrize("tracer", [name for name in TRACERS if name != "fx"])
def test_a_trace_follows_new_integers(tracer, function):
    traced, new = TRACERS[tracer](function, inputs(0)), inputs(1)
    assert_same(step(traced, *new), step(function, *new))


class Layer(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, q, given):
        return self.function(q, given)


def saved_and_loaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(io.BytesIO(file.getvalue())).module()


@each_builder
@pytest.mark.parametrize("strict", [False, True])
def test_built_inside_an_exported_program(function, strict):
    tokens = torch.export.Dim("tokens", max=4096)
    program = torch.export.export(Layer(function), inputs(0), dynamic_shapes=({1: tokens}, {2: tokens}), strict=strict)
    new = inputs(1, tokens=33)
    assert_same(step(saved_and_loaded(program), *new), step(function, *new))


@each_kind
def test_passed_to_an_exported_program(kind):
    q, mask = inputs(0, tokens=TOKENS)[0], mask_of(kind, 1)
    loaded = saved_and_loaded(torch.export.export(Layer(attend), (q, mask)))
    for new in (mask_of(kind, 2), mask_of(kind, 9)):
        assert_same(step_with(loaded, q, new), step_with(attend, q, new))


@each_kind
def test_copies_and_pickles(kind):
    mask, file = mask_of(kind, 1), io.BytesIO()
    torch.save(mask, file)
    stored = torch.load(STORED / "masks-1.pt")[kind]
    for other in (
        copy.deepcopy(mask),
        pickle.loads(pickle.dumps(mask)),
        torch.load(io.BytesIO(file.getvalue())),
        stored,
    ):
        assert repr(other) == repr(mask)
        assert torch.equal(other.to_dense(TOKENS, TOKENS), mask.to_dense(TOKENS, TOKENS))


@each_kind
@pytest.mark.parametrize("how", ["reentrant", "whole", "selective", "compiled"])
def test_checkpointing(kind, how):
    q, mask = inputs(0, tokens=TOKENS)[0], mask_of(kind, 1)
    options = {"use_reentrant": how == "reentrant"}
    if how in ("selective", "compiled"):
        saved = [torch.ops.clearhead.forward.default]
        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, saved)

    def layer(q, mask):
        return checkpoint(attend, q, mask, **options)

    run = torch.compile(layer, backend="aot_eager", fullgraph=True) if how == "compiled" else layer
    run(q, mask).sum().backward()
    assert_same(q.grad, torch.autograd.grad(attend(q, mask).sum(), q)[0])
    if how == "selective":
        with OurCalls() as seen:
            layer(q, mask).sum().backward()
        assert [operator.__name__ for operator, _ in seen.calls] == ["forward.default", "backward.default"]


@pytest.mark.gpu
@each_builder
def test_a_cuda_graph_follows_new_integers(function):
    q, integers = inputs(0, "cuda", TOKENS)
    with torch.no_grad():
        function(q, integers)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = function(q, integers)
        integers.copy_(inputs(1, "cuda", TOKENS)[1])
        graph.replay()
        assert_same(out, function(q, integers))


@named(
    {
        "ranges": Case(pack=(20, 0, 9), pack_kv=(5, 3, 30), mask=Pattern("ranges", "scattered", "1g", entries=2)),
        "indices": Case(pack=(20, 9), mask=Pattern("indices", "scattered", "1h", entries=4, block=(1, 2))),
        "function": Case(batch=2, queries=20, mask=Pattern("function", "scattered", "bg")),
    }
)
@pytest.mark.parametrize("most_scores", [200, 1700])
def test_the_oracle_in_pieces_gives_the_whole_answer(case, most_scores):
    call = case.but(heads=6, kv_heads=3, dim=8).build("cpu")
    torch.testing.assert_close(pieces.expected(call, most_scores).exact, call.expected().exact)


@pytest.mark.parametrize(
    "flags", ["--seq 4k --ranges 2", "--lengths 3k,9 --indices 2048", "--seq 1k --indices 4 --block 64x128"]
)
def test_explain_takes_a_mask(flags):
    plan = command("explain", *flags.split(), "--heads=4", "--dim=64", "--gpu=sm_90", "--json").report["plan"]
    assert plan["backend"] != "cudnn"
    assert "takes no Mask of" in plan["rejected"]["cudnn"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--ranges 1 --mask", "--mask does not go with --ranges"), ("--block 1,4", "give both"), ("--ranges 5", "1 to 4")],
)
def test_explain_refuses_a_muddled_mask(flags, message):
    assert message in refusal("explain", *flags.split(), "--seq=64", "--heads=4", "--dim=64")
