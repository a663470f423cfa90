"""Mask functions and top-k lists in transformers: eager attention's results, and no queries-by-keys tensor."""

import itertools
from unittest import mock

import pytest
import torch
from models import assert_agree, assert_like_eager, results
from torch.utils._python_dispatch import TorchDispatchMode
from witness import Witness

import clearhead

transformers = pytest.importorskip("transformers")

from sweep.subjects import Subject, architectures  # noqa: E402
from test_compat_transformers import LAYERS, build, positions_of, registered, tokens  # noqa: E402, F401

pytestmark = pytest.mark.filterwarnings("ignore")

LENGTH = 300


def no_dense_mask(calls):
    return all(call.mask is None and call.bias is None for call in calls)


def padded(device, length=LENGTH):
    return (torch.arange(length) >= torch.tensor([[0], [length // 8]])).to(device)


def prefix_lm(model, ids, prefixes, attention_mask=None, positions=None):
    arguments = model.config, model.get_input_embeddings()(ids), attention_mask, None, positions
    return transformers.masking_utils.create_causal_mask(*arguments, lambda b, h, q, k: k < prefixes[b])


@pytest.mark.parametrize("inputs", ["plain", "padded", "packed"])
def test_a_prefix_is_one_mask_for_all_layers(device, inputs):
    ids, prefixes = tokens(device, 2, LENGTH), torch.tensor([140, 60], device=device)
    real = padded(device) if inputs == "padded" else None
    rows = [(150, 1, 149), (LENGTH,)] if inputs == "packed" else [(LENGTH,)] * 2
    positions = positions_of(rows, device)

    def run(model):
        logits = model(ids, prefix_lm(model, ids, prefixes, real, positions), positions).logits
        return logits if real is None else logits[real]

    def alone(model):
        documents = [(x[None], prefixes[i : i + 1]) for i, row in enumerate(rows) for x in ids[i].split(row)]
        return torch.cat([model(x, prefix_lm(model, x, n)).logits[0] for x, n in documents]).unflatten(0, ids.shape)

    with mock.patch.object(clearhead.Mask, "from_function", wraps=clearhead.Mask.from_function) as built:
        calls = assert_like_eager(build("llama", device), run, LAYERS, alone if inputs == "packed" else None)
    assert no_dense_mask(calls)
    assert built.call_count == 1


def test_a_prefix_in_compiled_code(device):
    model, ids, real = build("llama", device, num_hidden_layers=1), tokens(device, 2, LENGTH), padded(device)

    def forward(prefixes):
        return model(ids, prefix_lm(model, ids, prefixes, real), use_cache=False).logits * real[..., None]

    graphs = []
    compiled = torch.compile(forward, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    prefixes = [torch.tensor(x, device=device) for x in ([140, 60], [1, 290])]
    with torch.no_grad():
        actual = {i: compiled(x) for i, x in enumerate(prefixes)}
        model.set_attn_implementation("eager")
        assert_agree(actual, {i: forward(x) for i, x in enumerate(prefixes)})
    assert ["_pending_tiles" in graph.code for graph in graphs] == [True]


def test_packed_images_in_compiled_code(device):
    """Tables are read by index and windows by position, here inside the compiler's vmap."""
    model, ids = build("mistral", device, num_hidden_layers=1, sliding_window=40), tokens(device, 1, LENGTH)
    positions, index = positions_of([(130, 170)], device), torch.arange(LENGTH, device=device)[None]

    def forward():
        arguments = model.config, model.get_input_embeddings()(ids), None, None, positions
        images = (index // 50).where(index % 50 < 20, -1)
        mask = transformers.masking_utils.create_sliding_window_causal_mask(*arguments, block_sequence_ids=images)
        return {"out": model(ids, mask, positions, use_cache=False).logits}

    with torch.no_grad():
        actual = torch.compile(forward, backend="eager", fullgraph=True)()
        assert_agree(forward(), actual)
        model.set_attn_implementation("eager")
        assert_agree(actual, forward())


class Largest(TorchDispatchMode):
    numel = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.numel = max(self.numel, result.untyped_storage().nbytes() // result.itemsize)
        return result


def test_no_tensor_is_quadratic():
    model, ids = build("llama", num_hidden_layers=1), tokens("cpu", 1, 4096)
    with torch.no_grad(), Largest() as largest:
        model(ids, prefix_lm(model, ids, torch.tensor([1000])))
    assert 4096 * 64 <= largest.numel <= 4096**2 // 8


def test_padded_chunks(device):
    settings = {"attention_chunk_size": 50, "moe_layers": [], "intermediate_size_mlp": 64, "no_rope_layers": [1, 1]}
    model, ids, real = build("llama4_text", device, **settings), tokens(device, 2, LENGTH), padded(device)
    assert no_dense_mask(assert_like_eager(model, lambda m: m(ids, real).logits[real], LAYERS))


def like_eager(subject, run):
    """Returns Clearhead's calls."""
    with Witness() as ran:
        actual = results(subject.ours, "clearhead", run)
    assert_agree(actual, results(subject.eager, "eager", run), share=1e-3)
    return ran.forwards


def test_gemma_3s_images(device):
    subject = Subject("gemma3", device)
    assert subject.samples[0]["token_type_ids"].sum() > 1
    calls = like_eager(subject, lambda model: model(**subject.samples[0]).logits)
    assert no_dense_mask(calls)
    assert [call.mask_patterns is not None for call in calls[-2:]] == [True, True]


def test_documents_beside_a_sink_for_each_query_are_ranges(device):
    q, k, v = (torch.randn(2, 2, 9, 16, device=device) for _ in range(3))
    sinks, starts = torch.randn(2, 2, 9, 1, device=device), torch.tensor([0, 4, 9, 10, 18], device=device)
    real = torch.rand(2, 1, 1, 9, device=device) < 0.7
    attend = transformers.AttentionInterface()["clearhead"]
    with Witness() as ran:
        out, _ = attend(torch.nn.Module(), q, k, v, real, sinks=sinks, cu_seq_lens_q=starts, cu_seq_lens_k=starts)
    numbers = torch.bucketize(torch.arange(18, device=device), starts, right=True).view(2, 1, 9, 1)
    scores = (q.double() @ k.double().mT / 4).where((numbers == numbers.mT) & real, -torch.inf)
    assert_agree({0: out}, {0: (torch.cat([scores, sinks], -1).softmax(-1)[..., :-1] @ v.double()).transpose(1, 2)})
    assert no_dense_mask(ran.forwards)


# Those that hand `indices` to attention in transformers 5.17, and the others that do or build their mask from them.
PASS_INDICES = ["axk2", "deepseek_v32", "glm_moe_dsa", "hy_v4"]
LATER = ["deepseek_v4", "dots3_note", "glm5_next", "hy_v4_vl", "kolibri1_1", "mistral_large4"]
LATER += ["qwen4", "qwen4_exp", "qwen4_moe"]
KEEPS_LISTS = hasattr(transformers.masking_utils, "build_attention_mask_from_topk")


@pytest.mark.parametrize("name", PASS_INDICES + LATER * KEEPS_LISTS)
def test_top_k_models_run_on_their_lists(device, name):
    subject = Subject(next(x for x in (f"{name}_text", name) if x in architectures()), device)
    ids, real = torch.randint(4, 60, (2, 40), device=device), padded(device, 40)

    def logits(model, *args, **keywords):
        return model(*args, **keywords, use_cache=False)[0]

    runs = [lambda m: logits(m, ids), lambda m: logits(m, ids, attention_mask=real.long())[real]]
    for run in runs:
        calls = like_eager(subject, run)
        listed = [call for call in calls if call.mask_blocks is not None]
        assert no_dense_mask(listed)
        assert all(call.bias is None and (call.mask is None or call.mask.shape[2] == 1) for call in calls)
        assert any(call.mask_blocks.shape[-1] < 40 for call in listed)
        assert name != "deepseek_v4" or all(call.values_are_keys for call in listed)


@pytest.mark.skipif(not KEEPS_LISTS, reason="this release's indexers read a dense mask")
def test_no_mask_is_spread_from_the_lists():
    subject, ids = Subject("deepseek_v32", "cpu"), torch.randint(4, 60, (1, 40))
    starts = torch.tensor([0, *itertools.accumulate((13, 27))]).int()
    packing = {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts, "position_ids": positions_of([(13, 27)], "cpu")}

    def run(model):
        return model(ids, use_cache=False, **packing).logits

    with mock.patch.object(transformers.masking_utils, "build_selection_mask", side_effect=AssertionError):
        actual = results(subject.ours, "clearhead", run)
    assert_agree(actual, results(subject.eager, "eager", run), share=1e-3)


def test_continuous_batching_refuses_lists_that_come_as_the_mask():
    from clearhead.compat.transformers import _batching
    from clearhead.compat.transformers._pattern import Pattern

    q, lists = torch.zeros(1, 1, 4, 16), Pattern((1, 1, 4, 4), torch.float32, torch.device("cpu"), causal=False)
    lists.indices = torch.zeros(1, 1, 4, 1).long()
    with mock.patch.object(_batching.thread, "is_in_step", True), pytest.raises(ValueError, match="batching, indices"):
        transformers.AttentionInterface()["clearhead"](torch.nn.Module(), q, q, q, lists, write_index=None)
