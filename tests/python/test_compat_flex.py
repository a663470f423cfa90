"""compat.flex against PyTorch's own flex_attention, and against float64 for gradients, which that lacks on a CPU."""

import functools
import gc
import inspect
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import flex_attention as stock
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from witness import assert_accurate, no_host_wait

import clearhead
from clearhead.compat import flex
from clearhead.compat.flex import (
    AuxRequest,
    BlockMask,
    _in_graph,
    and_masks,
    create_block_mask,
    create_mask,
    flex_attention,
)

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse is deprecated")

LENGTH = 300


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def inputs(device, batch=2, heads=4, kv_heads=4, queries=LENGTH, keys=LENGTH, kv_batch=None):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    shapes = (batch, heads, queries, 32), *[(kv_batch or batch, kv_heads, keys, 32)] * 2
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]


def causal(b, h, q, k):
    return k <= q


def documents(device, batch=2, length=LENGTH, share=0.01):
    numbers = (torch.rand(batch, length, device=device) < share).cumsum(1)
    return and_masks(causal, lambda b, h, q, k: numbers[b][q] == numbers[b, k])


def unfused(q, k, v, seen):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = (q @ k.mT * q.shape[-1] ** -0.5).where(seen, -torch.inf)
    return scores.where(seen.any(-1, keepdim=True), 0).softmax(-1).where(seen, 0) @ v


def assert_sees(out, tensors, seen):
    """The output and its gradients are those of attention under these booleans, or under this mask_mod."""
    q, k, _ = tensors
    if callable(seen):
        seen = create_mask(seen, *q.shape[:3], k.shape[2], q.device)
    wide = [x.detach().double().requires_grad_() for x in tensors]
    grad = torch.randn_like(out)
    results = ((out, tensors), (unfused(*tensors, seen), tensors), (unfused(*wide, seen), wide))
    assert_accurate(*([x, *torch.autograd.grad(x, leaves, grad.to(x.dtype))] for x, leaves in results))


def conversions():
    return mock.patch.object(clearhead.Mask, "from_block_mask", wraps=clearhead.Mask.from_block_mask)


def test_it_has_the_signature_and_the_names_of_pytorchs():
    ours, theirs = (inspect.signature(x.flex_attention).parameters.values() for x in (flex, stock))
    assert [(x.name, x.kind, x.default) for x in ours] == [(x.name, x.kind, x.default) for x in theirs]
    assert sorted(flex.__all__) == sorted(stock.__all__)


CALLS = {
    "no mask": (None, None, {}, {}),
    "documents": ("documents", (2, None), {}, {"scale": 0.3}),
    "grouped heads": (lambda b, h, q, k: k <= q - 9 * h, (None, 4), {"kv_heads": 2}, {"enable_gqa": True}),
    "rows that see nothing": (lambda b, h, q, k: k < q - 140, (None, None), {"keys": 77}, {}),
    "one cache for the batch": (lambda b, h, q, k: k % 2 == b, (2, None), {"queries": 3, "kv_batch": 1}, {}),
    "shared lists": (lambda b, h, q, k: (q + k + b + 2 * h) % 5 > 1, (None, None), {}, {}),
    "tuning": (causal, (1, 1), {}, {"kernel_options": {"BLOCK_M": 64, "bwd_BLOCK_M1": 32, "BACKEND": "TRITON"}}),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_results_are_pytorchs(device, name):
    mask_mod, outer, shape, keywords = CALLS[name]
    mask_mod = documents(device) if mask_mod == "documents" else mask_mod
    q, k, v = (x.detach().float() for x in inputs(device, **shape))
    blocks = mask_mod and create_block_mask(mask_mod, *outer, q.shape[2], k.shape[2], device)
    keywords = keywords | {"block_mask": blocks, "return_aux": AuxRequest(lse=True)}
    ours, theirs = (module.flex_attention(q, k, v, **keywords) for module in (flex, stock))
    assert type(ours[1]) is type(theirs[1])
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)


def test_each_form_of_result():
    q, k, v = inputs("cpu", queries=5, keys=5)
    out, lse = flex_attention(q, k, v, return_lse=True)
    torch.testing.assert_close(flex_attention(q, k, v), out)
    torch.testing.assert_close(flex_attention(q, k, v, return_aux=AuxRequest()), (out, stock.AuxOutput()))
    exact = (q @ k.mT * 32**-0.5).logsumexp(-1)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), (q, k)) for x in (lse, exact)))


def compiled(function=flex_attention, **options):
    return torch.compile(function, backend="aot_eager", **options)


each_way = pytest.mark.parametrize("way", [lambda: flex_attention, compiled], ids=["eager", "compiled"])


@each_way
@pytest.mark.parametrize("block", [128, (64, 256)], ids=str)
def test_gradients(device, way, block):
    tensors, mask_mod = inputs(device, kv_heads=2), documents(device)
    blocks = create_block_mask(mask_mod, 2, None, LENGTH, LENGTH, device, BLOCK_SIZE=block)
    assert_sees(way()(*tensors, block_mask=blocks, enable_gqa=True), tensors, mask_mod)


@each_way
@pytest.mark.parametrize("mask_mod", [None, lambda b, h, q, k: (q + k + b + 2 * h) % 5 > 1], ids=["noop", "by head"])
def test_the_lists_count_as_in_compiled_flex_attention(device, way, mask_mod):
    """Unlisted blocks are hidden and full ones whole, whatever the function says."""
    one, partial, full = (torch.tensor(x, device=device).int() for x in ([1, 1], [[1, 0], [0, 0]], [[0, 0], [1, 0]]))
    blocks = BlockMask.from_kv_blocks(one, partial, one * one.new_tensor([0, 1]), full, mask_mod=mask_mod)
    tensors = inputs(device, queries=256, keys=256)
    seen = create_mask(blocks.mask_mod, 2, 4, 256, 256, device).clone()
    seen[..., :128, :128], seen[..., 128:, 128:] = False, True
    assert_sees(way()(*tensors, block_mask=blocks), tensors, seen)


def test_a_block_mask_is_converted_once_and_not_kept_alive(device):
    tensors, blocks = inputs(device), create_block_mask(documents(device), 2, None, LENGTH, LENGTH, device)
    with conversions() as converted:
        with torch.inference_mode():
            flex_attention(*tensors, block_mask=blocks)
        with no_host_wait(device):
            outs = [flex_attention(*tensors, block_mask=blocks) for _ in range(3)]
        assert converted.call_count == 1
    assert_sees(outs[-1], tensors, blocks.mask_mod)
    alive = weakref.ref(blocks)
    del blocks
    gc.collect()
    assert alive() is None


WINDOW = 30


@pytest.mark.parametrize(
    ("change", "is_compiled"),
    [
        *((change, False) for change in ("in place", "new tensor", "number", "global", "function", "lists")),
        *((change, True) for change in ("in place", "lists")),
    ],
)
def test_a_change_is_never_missed(device, change, is_compiled, monkeypatch):
    state = SimpleNamespace(offset=torch.tensor(0, device=device), step=2)

    def mask_mod(b, h, q, k):
        return (k <= q + state.offset) & (q - k < WINDOW) & (k % state.step == 0)

    attend = compiled() if is_compiled else flex_attention
    tensors = inputs(device, batch=1, heads=1, kv_heads=1, queries=200, keys=200)
    blocks = create_block_mask(lambda b, h, q, k: k % 2 == 0, None, None, 200, 200, device)  # all partial
    blocks.mask_mod = mask_mod
    before = attend(*tensors, block_mask=blocks)
    {
        "in place": lambda: state.offset.add_(3),
        "new tensor": lambda: setattr(state, "offset", state.offset + 3),
        "number": lambda: setattr(state, "step", 3),
        "global": lambda: monkeypatch.setitem(globals(), "WINDOW", 40),
        "function": lambda: setattr(blocks, "mask_mod", causal),
        "lists": lambda: blocks.kv_num_blocks[0, 0, 1].zero_(),
    }[change]()
    seen = create_mask(blocks.mask_mod, 1, 1, 200, 200, device).clone()
    seen[..., 128:, :] &= change != "lists"
    after = attend(*tensors, block_mask=blocks)
    assert not torch.equal(before, after)
    assert_sees(after, tensors, seen)


def test_a_change_in_inference_mode_is_not_missed(device):
    with torch.inference_mode(), conversions() as converted:
        q, k, v = inputs(device, queries=1, keys=50)
        last = torch.tensor(0, device=device)
        blocks = create_block_mask(lambda b, h, q, k: k <= last, None, None, 1, 50, device)
        outs = [flex_attention(q, k, v, block_mask=blocks) for _ in range(2)]
        last += 9
        outs.append(flex_attention(q, k, v, block_mask=blocks))
        assert converted.call_count == 2
        torch.testing.assert_close(outs[1], v[:, :, :1])
        torch.testing.assert_close(outs[2], flex_attention(q, k[:, :, :10], v[:, :, :10]))


def test_new_masks_need_one_graph_and_one_wait_each(device):
    counter, tensors = CompileCounterWithBackend("aot_eager"), inputs(device)
    attend = torch.compile(flex_attention, backend=counter)
    for share in (0.0, 0.01, 0.1):
        mask_mod = documents(device, share=share)
        blocks = create_block_mask(mask_mod, 2, None, LENGTH, LENGTH, device)
        attend(*tensors, block_mask=blocks)
        with no_host_wait(device), mock.patch.object(_in_graph, "_room", side_effect=AssertionError("counted again")):
            out = attend(*tensors, block_mask=blocks)
        assert_sees(out, tensors, mask_mod)
    assert counter.frame_count == 1


def test_lengths_that_change_under_the_compiler(device):
    attend = compiled(fullgraph=True, dynamic=True)
    for step, length in enumerate((300, 400)):
        tensors = inputs(device, queries=length, keys=length)
        blocks = create_block_mask(causal, None, None, length, length, device)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            out = attend(*tensors, block_mask=blocks)
        assert_sees(out, tensors, causal)


def test_a_count_is_not_trusted_within_one_run():
    """Inductor may put the lists of two masks that it makes into one tensor, and notes no write."""
    lists = [torch.zeros(1)]
    tiles = [torch.ops.clearhead._pending_tiles(torch.arange(9) < count, lists, []) for count in (3, 7)]
    assert [x.tolist() for x in tiles] == [[0, 1, 2], [0, 1, 2, 3, 4, 5, 6]]


def test_masks_that_are_made_in_the_graph(device):
    def sparse(b, h, q, k):
        return (q + k) % 3 == 0

    def two_layers(q, k, v):
        for mask_mod in (causal, sparse):
            q = flex_attention(q, k, v, block_mask=create_block_mask(mask_mod, None, None, LENGTH, LENGTH, device))
        return q

    tensors = [x.detach() for x in inputs(device)]
    attend = torch.compile(two_layers, fullgraph=True, backend="inductor" if device == "cuda" else "eager")
    for _ in range(2):
        torch.testing.assert_close(attend(*tensors), two_layers(*tensors))


def test_a_selective_checkpoint_sees_none_of_the_conversion(device):
    tensors, mask_mod = inputs(device), documents(device)
    blocks = create_block_mask(mask_mod, 2, None, LENGTH, LENGTH, device)
    saving = functools.partial(create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.MUST_SAVE)
    out = checkpoint(flex_attention, *tensors, block_mask=blocks, use_reentrant=False, context_fn=saving)
    assert_sees(out, tensors, mask_mod)


def test_torch_func_and_then_plain_autograd():
    tensors, mask_mod = inputs("cpu"), documents("cpu")
    attend = functools.partial(flex_attention, block_mask=create_block_mask(mask_mod, 2, None, LENGTH, LENGTH, "cpu"))
    found = torch.func.grad(lambda *x: attend(*x).square().sum())(*tensors)
    torch.testing.assert_close(found, torch.autograd.grad(attend(*tensors).square().sum(), tensors[0])[0])


def test_a_compiled_checkpoint(device):
    tensors, blocks = inputs(device), create_block_mask(causal, None, None, LENGTH, LENGTH, device)
    attend = compiled(lambda *x: checkpoint(flex_attention, *x, None, blocks, use_reentrant=False), fullgraph=True)
    assert_sees(attend(*tensors), tensors, causal)


def test_a_mask_of_ours_serves_as_a_block_mask(device):
    tensors = inputs(device)
    mask = clearhead.Mask.from_function(causal, None, None, LENGTH, LENGTH, device)
    assert_sees(flex_attention(*tensors, block_mask=mask), tensors, causal)


def blocks_for(batch=None, heads=None, length=8):
    return create_block_mask(causal, batch, heads, length, length, "cpu")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        (lambda: {"score_mod": lambda s, b, h, q, k: s.tanh()}, "score_mod is given.*softcap.*alibi_slopes.*bias"),
        (lambda: {"return_aux": AuxRequest(max_scores=True)}, "max_scores.*return_max_logit"),
        (lambda: {"return_aux": AuxRequest(lse=True), "return_lse": True}, "both given"),
        (lambda: {"return_aux": True}, "return_aux is True"),
        (lambda: {"kernel_options": {"SM_SCALE": 2.0}}, r"kernel_options\['SM_SCALE'\] is 2.0"),
        (lambda: {"enable_gqa": False}, "4 heads and key has 2. Pass enable_gqa=True"),
        (lambda: {"query": torch.zeros(4, 8, 32)}, r"query has shape \[4, 8, 32\]"),
        (lambda: {"block_mask": torch.ones(8, 8).bool()}, "block_mask is .* of type Tensor"),
        (lambda: {"block_mask": blocks_for(length=9)}, "made for 9 queries and 9 keys, but q has 8"),
        (lambda: {"block_mask": blocks_for(batch=3)}, "made for 3 batch entries, but query has 2"),
        (lambda: {"block_mask": blocks_for(heads=2)}, "made for 2 heads, but query has 4"),
    ],
)
def test_refusals(keywords, message):
    q, k, v = inputs("cpu", kv_heads=2, queries=8, keys=8)
    with pytest.raises((ValueError, TypeError), match=f"(?s)clearhead: .*{message}"):
        flex_attention(**{"query": q, "key": k, "value": v, "enable_gqa": True} | keywords())
