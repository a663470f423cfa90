"""compat.torchtitan inside torchtitan's own models, switched on by its own override mechanism.

Only the ranks import torchtitan, since it is slow to import and patches PyTorch.
"""

import contextlib
import dataclasses
import importlib.util
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import Ranks
from witness import Witness

import clearhead

TOKENS = 96


def installed_ranks(count):
    if importlib.util.find_spec("torchtitan") is None:
        pytest.skip("could not import 'torchtitan'")
    return Ranks(count)


@pytest.fixture(scope="module")
def rank():
    with installed_ranks(1) as ranks:
        yield ranks


def switch_to_clearhead(config):
    from torchtitan.config import OverrideConfig, apply_overrides

    return apply_overrides(OverrideConfig(imports=["clearhead.compat.torchtitan.attention"]), config)


def unfused_varlen_attn(q, k, v, cu_q, cu_k, max_q, max_k, *, scale, window_size, return_aux=None, **unused):
    """torch.nn.attention.varlen.varlen_attn, which has no CPU kernel, in float64."""
    rows = torch.arange(len(q), device=q.device)
    documents, distance = torch.bucketize(rows, cu_q, right=True), rows[:, None] - rows
    left, right = (len(q) if side < 0 else side for side in window_size)
    seen = (documents[:, None] == documents) & (distance <= left) & (-distance <= right)
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * (scale or q.shape[-1] ** -0.5)
    scores = scores.masked_fill(~seen, -torch.inf)
    out = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).to(q.dtype)
    return out if return_aux is None else (out, scores.logsumexp(-1).float())


def stock_attention_on_the_cpu():
    return mock.patch("torchtitan.models.common.attention.attention._varlen_attn", unfused_varlen_attn)


def debug_config(family, backend="varlen"):
    from torchtitan.config import ParallelismConfig

    models = importlib.import_module(f"torchtitan.models.{family}")
    return models.build_model_config("debugmodel", seq_len=256, attn_backend=backend, parallelism=ParallelismConfig())


def built(config):
    torch.manual_seed(0)
    model = config.build()
    with torch.no_grad():
        model.init_weights(buffer_device=torch.device("cpu"))
    return model


def documents(step):
    """Each repeats its own three tokens, so that only attention within the document predicts them."""
    generator = torch.Generator().manual_seed(step)
    cuts = sorted((torch.randperm(TOKENS - 1, generator=generator)[:3] + 1).tolist())
    lengths = [end - start for start, end in itertools.pairwise([0, *cuts, TOKENS])]
    texts = [torch.randint(16, (3,), generator=generator).repeat(TOKENS)[: length + 1] for length in lengths]
    positions = torch.cat([torch.arange(length) for length in lengths])
    return torch.cat([text[:-1] for text in texts]), torch.cat([text[1:] for text in texts]), positions


def loss_curve(model, steps=10):
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=8e-4), []
    for step in range(steps):
        tokens, labels, positions = documents(step)
        metadata = model._get_attention_metadata(positions, max_num_documents=6, max_context_length=256)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            loss = torch.nn.functional.cross_entropy(model(tokens, positions, metadata), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def curves():
    from torchtitan.distributed.activation_remat import DefaultActivationRematConfig
    from torchtitan.models.common import Linear

    with stock_attention_on_the_cpu():
        usual = loss_curve(built(debug_config("llama3")))

    config = debug_config("llama3")
    assert len(switch_to_clearhead(config)) == len(config.layers)
    for _, linear, _, _ in config.traverse(Linear.Config):
        linear.inplace_wgrad_accum = False  # torchtitan cannot compile it
    model = built(config)
    DefaultActivationRematConfig().apply(model)
    for block in model.layers.values():
        block.compile(backend="inductor", fullgraph=True)
    ours = loss_curve(model)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss_curve(model, steps=1)
    calls = {event.key: event.count for event in profile.key_averages()}
    assert calls["clearhead::backward"] == len(config.layers)
    return usual, ours


def test_the_debug_model_trains_compiled_with_its_usual_loss_curve(rank):
    [(usual, ours)] = rank.run(curves)
    assert max(ours[-2:]) < min(ours[:2]) - 2
    assert ours == pytest.approx(usual, abs=2e-3)  # the stock module rounds q, k and v to bfloat16


def check_sinks_and_window():
    from torchtitan.models.common.attention import create_varlen_metadata_for_document

    positions = torch.cat([torch.arange(length) for length in (200, 1, 30)])
    results = []
    for switched in (False, True):
        config = debug_config("gpt_oss")
        if switched:
            switch_to_clearhead(config)
        torch.manual_seed(0)
        attention = config.layers[0].attention.build()
        for parameter in attention.parameters():
            parameter.data.normal_(std=0.06 if parameter.dim() > 1 else 2)
        assert attention.inner_attention.window_size == (127, 0)
        x = torch.randn(len(positions), config.dim)
        with stock_attention_on_the_cpu():
            out = attention(x, create_varlen_metadata_for_document(positions), positions)
        results.append([out, *torch.autograd.grad(out, list(attention.parameters()), torch.randn_like(out))])
    for theirs, ours in zip(*results, strict=True):
        assert (ours - theirs).norm() < 0.02 * theirs.norm()  # again the stock module's bfloat16


def test_gpt_oss_gets_its_window_and_its_sinks_gradient(rank):
    rank.run(check_sinks_and_window)


def check_the_hint():
    from torchtitan.models.common.attention import create_varlen_metadata_for_document

    from clearhead.compat import torchtitan

    q, metadata = torch.zeros(5, 2, 16), create_varlen_metadata_for_document(torch.tensor([0, 1, 0, 1, 2]))
    with mock.patch("clearhead.attention", wraps=clearhead.attention) as attention:
        torchtitan.VarlenInnerAttention.Config().build()(q, q, q, attention_metadata=metadata)
    assert attention.call_args.kwargs["max_seqlen_hint"] == 3


def test_the_longest_length_is_passed_on(rank):
    rank.run(check_the_hint)


def check_refusals():
    from torchtitan.models.common.attention import VarlenInnerAttention

    from clearhead.compat import torchtitan

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Extended(VarlenInnerAttention.Config):
        softcap: float = 30

    with pytest.raises(ValueError, match="Extended extends VarlenInnerAttention"):
        torchtitan.attention(Extended())
    q = torch.zeros(4, 2, 16)
    with pytest.raises(TypeError, match="attention_metadata is of type NoneType"):
        torchtitan.VarlenInnerAttention.Config().build()(q, q, q, attention_metadata=None)


def test_what_it_cannot_honour_is_refused_by_name(rank):
    rank.run(check_refusals)


def check_ulysses():
    from torchtitan.models.common.attention import cp_attention, create_varlen_metadata_for_document

    from clearhead.compat import torchtitan

    module = torchtitan.attention(cp_attention.UlyssesVarlenInnerAttention.Config(window_size=(5, 2))).build()
    metadata = create_varlen_metadata_for_document(documents(0)[2])
    torch.manual_seed(0)
    whole = torch.randn(3, TOKENS, 4, 16, requires_grad=True)
    expected = unfused_varlen_attn(*whole, *metadata, scale=None, window_size=(5, 2))
    (expected_grad,) = torch.autograd.grad(expected.square().sum(), whole)

    rows = torch.arange(TOKENS).chunk(2)[dist.get_rank()]
    with mock.patch.object(cp_attention, "spmd_mesh_group", return_value=dist.group.WORLD):
        out = module(*whole[:, rows], attention_metadata=metadata)
    (grad,) = torch.autograd.grad(out.square().sum(), whole)
    torch.testing.assert_close((out, grad[:, rows]), (expected[rows], expected_grad[:, rows]), atol=1e-5, rtol=1e-5)


def test_its_context_parallelism_wraps_ours():
    with installed_ranks(2) as ranks:
        ranks.run(check_ulysses)


def unfused_flex(q, k, v, *, block_mask, scale, **unused):
    """flex_attention, which has no backward on a CPU, in float64."""
    from torch.nn.attention.flex_attention import AuxOutput, create_mask

    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    seen = create_mask(block_mask.mask_mod, 1, 1, *block_mask.seq_lengths, q.device)
    scores = (q.double() @ k.mT * (scale or q.shape[-1] ** -0.5)).masked_fill(~seen, -torch.inf)
    return (scores.softmax(-1) @ v).to(q.dtype), AuxOutput(scores.logsumexp(-1).float(), scores.amax(-1).float())


@contextlib.contextmanager
def stock_flex_on_the_cpu():
    from torch.nn.attention.flex_attention import create_block_mask
    from torchtitan.models.common.attention import FlexInnerAttention

    with (
        mock.patch.object(FlexInnerAttention, "_compiled_flex_attn", unfused_flex),
        mock.patch("torchtitan.models.common.attention.attention._compiled_create_block_mask", create_block_mask),
    ):
        yield


def flex_curves():
    from torchtitan.distributed.activation_remat import DefaultActivationRematConfig
    from torchtitan.models.common import Linear

    def model(switched):
        config = debug_config("llama3", "flex")
        del config.layers[2:]
        assert not switched or len(switch_to_clearhead(config)) == 2
        for _, linear, _, _ in config.traverse(Linear.Config):
            linear.inplace_wgrad_accum = False
        return built(config)

    with stock_flex_on_the_cpu():
        usual = loss_curve(model(False), steps=4)
        with Witness() as ran:
            eager = loss_curve(model(True), steps=4)
        assert ran.backwards == 4 * 2
        compiled = model(True)
        DefaultActivationRematConfig().apply(compiled)
        for block in compiled.layers.values():
            block.compile(backend="aot_eager", fullgraph=True)
        return usual, eager, loss_curve(compiled, steps=4)


def test_a_flex_model_trains_with_its_usual_loss_curve(rank):
    [(usual, eager, compiled)] = rank.run(flex_curves)
    assert eager == pytest.approx(usual, abs=1e-4)
    assert compiled == pytest.approx(usual, abs=1e-4)


def check_flex_subclasses():
    """gpt-oss has a window and sinks, and Kimi notes its largest scores."""
    from torchtitan.models.common.attention import FlexInnerAttention
    from torchtitan.models.kimi_k2_7.qk_clip import QKClipFlexInnerAttention

    from clearhead.compat import torchtitan

    positions, results = torch.cat([torch.arange(length) for length in (200, 1, 30)]), []
    for switched in (False, True):
        config, clipping = debug_config("gpt_oss", "flex"), QKClipFlexInnerAttention.Config()
        if switched:
            switch_to_clearhead(config)
            clipping = torchtitan.attention(clipping)
        torch.manual_seed(0)
        attention, clipping = config.layers[0].attention.build(), clipping.build()
        for parameter in attention.parameters():
            parameter.data.normal_(std=0.06 if parameter.dim() > 1 else 2)
        with stock_flex_on_the_cpu(), Witness() as ran:
            blocks = config.layers[0].attention.inner_attention.build_attention_metadata(positions)
            out = attention(torch.randn(len(positions), config.dim), blocks, positions)
            clipping(*torch.randn(3, len(positions), 4, 16), attention_metadata=blocks)
        assert (len(ran.forwards), isinstance(clipping, QKClipFlexInnerAttention)) == (2 * switched, True)
        gradients = torch.autograd.grad(out, list(attention.parameters()), torch.randn_like(out))
        results.append([out, *gradients, *clipping.max_attention_logits_H])
    for theirs, ours in zip(*results, strict=True):
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()

    q, module = torch.zeros(len(positions), 4, 16), torchtitan.attention(FlexInnerAttention.Config()).build()
    with pytest.raises(ValueError, match="score_mod is given"):
        module(q, q, q, attention_metadata=blocks, score_mod=lambda score, *_: score)
    module._get_aux_request = clipping._get_aux_request
    with pytest.raises(ValueError, match="each query's max_scores"):
        module(q, q, q, attention_metadata=blocks)
    invariant = mock.patch.object(torchtitan, "is_in_batch_invariant_mode", return_value=True)
    with invariant, stock_flex_on_the_cpu(), Witness() as ran:
        assert module(q, q, q + 1, attention_metadata=blocks).eq(1).all()
    assert not ran.forwards


def test_subclasses_of_flex_attention_keep_what_they_add(rank):
    rank.run(check_flex_subclasses)


def check_flex_context_parallelism(name):
    from torchtitan.models.common.attention import cp_attention

    from clearhead.compat import torchtitan

    config = torchtitan.attention(getattr(cp_attention, name).Config(window_size=70))
    torch.manual_seed(0)
    whole, rows = torch.randn(3, 256, 4, 16, requires_grad=True), torch.arange(256).chunk(2)[dist.get_rank()]
    group = mock.Mock(return_value=dist.group.WORLD)
    with (
        stock_flex_on_the_cpu(),
        mock.patch.object(cp_attention, "spmd_mesh_group", group),
        mock.patch(f"{cp_attention.cp_all_gather_tensors.__module__}.spmd_mesh_group", group),
        Witness() as ran,
    ):
        blocks = config.build_attention_metadata(torch.cat([torch.arange(length) for length in (150, 106)]))
        local = config._owner.prepare_cp_metadata(blocks, permutation=None)
        out = config.build()(*whole[:, rows], attention_metadata=local)
        (grad,) = torch.autograd.grad(out.square().sum(), whole)
    assert ran.backwards == 1
    expected = unfused_flex(*whole.transpose(1, 2)[:, None], block_mask=blocks, scale=None)[0][0].transpose(0, 1)
    (expected_grad,) = torch.autograd.grad(expected.square().sum(), whole)
    torch.testing.assert_close((out, grad[:, rows]), (expected[rows], expected_grad[:, rows]), atol=1e-5, rtol=1e-5)


def test_its_context_parallelism_wraps_our_flex_attention():
    with installed_ranks(2) as ranks:
        for name in ("UlyssesSlidingWindowFlexInnerAttention", "AllGatherKVSlidingWindowFlexInnerAttention"):
            ranks.run(check_flex_context_parallelism, name)
