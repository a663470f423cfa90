"""compat.megatron inside Megatron-Core's own models, on two gloo ranks.

Only the ranks import Megatron, since it is slow to import and changes PyTorch's settings.
"""

import contextlib
import dataclasses
import importlib.util
import itertools
import logging
import logging.handlers
import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import Ranks

import clearhead

ROWS, VOCABULARY = 24, 32


@pytest.fixture(scope="module")
def ranks():
    if importlib.util.find_spec("megatron") is None:
        pytest.skip("could not import 'megatron'")
    with Ranks(2) as ranks:
        yield ranks


class CudaMeansCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        return function(*args, **kwargs | ({"device": "cpu"} if kwargs.get("device") == "cuda" else {}))


@contextlib.contextmanager
def megatron(device="cpu", tp=1, cp=1):
    """Megatron takes a GPU for granted in a few places, which this points at the CPU."""
    with mock.patch.object(torch.jit, "script", None, create=True) if not hasattr(torch.jit, "script") else nothing():
        from megatron.core import parallel_state, tensor_parallel  # 0.16 names what new PyTorch releases lack

    with contextlib.ExitStack() as stack:
        parallel_state.initialize_model_parallel(tp, context_parallel_size=cp)
        stack.callback(parallel_state.destroy_model_parallel)
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        if device == "cpu":
            stack.enter_context(CudaMeansCpu())
            stack.enter_context(mock.patch("torch.cuda.current_device", return_value="cpu"))
            stack.enter_context(mock.patch.object(tensor_parallel.get_cuda_rng_tracker(), "fork", nothing))
        else:
            tensor_parallel.model_parallel_cuda_manual_seed(0)
        yield parallel_state


nothing = contextlib.nullcontext


def config(kind=None, **settings):
    from megatron.core import parallel_state
    from megatron.core.transformer import TransformerConfig

    usual = {
        "num_layers": 2,
        "hidden_size": 64,
        "num_attention_heads": 4,
        "attention_dropout": 0.0,
        "hidden_dropout": 0.0,
        "init_method_std": 0.2,  # so that attention is far from uniform
        "use_cpu_initialization": True,
        "tensor_model_parallel_size": parallel_state.get_tensor_model_parallel_world_size(),
        "context_parallel_size": parallel_state.get_context_parallel_world_size(),
    }
    return (kind or TransformerConfig)(**usual | settings)


def gpt(ours=True, **settings):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    from clearhead.compat.megatron import DotProductAttention

    spec = get_gpt_layer_local_spec()
    if ours:
        spec.submodules.self_attention.submodules.core_attention = DotProductAttention
    torch.manual_seed(0)
    return GPTModel(config(**settings), spec, vocab_size=VOCABULARY, max_sequence_length=ROWS)


def core(mask_type="causal", layer_number=1, arguments=None, **settings):
    from megatron.core.transformer.enums import AttnMaskType

    from clearhead.compat.megatron import DotProductAttention

    module = DotProductAttention(config(**settings), layer_number, AttnMaskType[mask_type], "self", **arguments or {})
    return module.cpu()


def packing(lengths, slots=None, device="cpu", **more):
    from megatron.core.packed_seq_params import PackedSeqParams

    used, padded = (
        torch.tensor([0, *itertools.accumulate(n)], dtype=torch.int32, device=device)
        for n in (lengths, slots or lengths)
    )
    return PackedSeqParams("thd", used, used, padded, padded, max(slots or lengths), max(slots or lengths), **more)


def tokens(batch):
    return torch.randint(VOCABULARY, (batch, ROWS), generator=torch.Generator().manual_seed(0))


def losses_and_gradients(model, tokens, positions, mask=None, **keywords):
    torch.manual_seed(1)
    losses = model(tokens, positions.expand_as(tokens), mask, labels=(tokens * 7 + 1) % VOCABULARY, **keywords)
    (losses.sum() / ROWS).backward()
    return losses, {name: parameter.grad for name, parameter in model.named_parameters()}


def close(ours, expected):
    torch.testing.assert_close(ours, expected, atol=2e-5, rtol=2e-4)


def check_against_megatrons_attention(device, settings, lengths):
    with megatron(device):
        if not set(settings) <= {field.name for field in dataclasses.fields(config())}:
            return False
        theirs, ours = (gpt(ours, **settings).to(device) for ours in (False, True))
        ours.load_state_dict(theirs.state_dict())
        batch = tokens(1 if lengths else 2).to(device)
        positions = torch.cat([torch.arange(length) for length in lengths or [ROWS]]).to(device)
        distance = (torch.arange(ROWS)[:, None] - torch.arange(ROWS)).to(device)
        dropped = ((distance < 0) | (distance > positions[:, None]))[None, None]
        packed = {"packed_seq_params": packing(lengths, device=device)} if lengths else {}
        expected = losses_and_gradients(theirs, batch, positions, dropped)
        close(losses_and_gradients(ours, batch, positions, **packed), expected)
    return True


@pytest.mark.parametrize(
    ("settings", "lengths"),
    [
        ({}, None),
        ({"num_query_groups": 2, "softmax_scale": 0.4}, None),
        ({"window_size": (5, 0), "window_attn_skip_freq": 2}, None),
        ({"window_size": (3, 0), "window_attn_skip_freq": [0, 1]}, None),
        ({"softmax_type": "off-by-one"}, None),
        ({"softmax_type": "learnable", "num_query_groups": 1}, (7, 1, 16)),
        ({"apply_query_key_layer_scaling": True, "attn_logit_softcapping": 2.0}, None),
        ({}, (10, 14)),
    ],
    ids=str,
)
def test_a_gpt_has_the_losses_and_gradients_of_megatrons_attention(ranks, device, settings, lengths):
    if not all(ranks.run(check_against_megatrons_attention, device, settings, lengths)):
        pytest.skip("this release of Megatron lacks the setting")


def masks():
    """True drops. The first two are what Megatron's data loader makes."""
    from megatron.core.datasets.gpt_dataset import _get_ltor_masks_and_position_ids as from_loader

    text, index = torch.stack([torch.arange(ROWS) % n == n - 1 for n in (7, 10)]).long(), torch.arange(ROWS)
    causal, documents = (
        torch.stack([from_loader(row, 1, False, reset, False, True)[0] for row in text]) for reset in (False, True)
    )
    padding = torch.stack([index < 5, index >= 20])[:, None, None]
    return {
        "causal": causal,
        "documents": documents,
        "prefix": causal & (index >= 9),
        "padded keys": padding,
        "padded rows": padding | padding.mT,
        "none": None,
    }


def check_a_document_mask():
    with megatron():
        theirs, ours = (gpt(ours, softmax_type="learnable") for ours in (False, True))
        close(dict(ours.named_parameters()), dict(theirs.named_parameters()))
        arguments = tokens(2), torch.arange(ROWS), masks()["documents"]
        close(losses_and_gradients(ours, *arguments), losses_and_gradients(theirs, *arguments))


def test_the_local_gpt_has_its_own_first_weights_and_keeps_documents_apart(ranks):
    ranks.run(check_a_document_mask)


def check_against_the_local_module(mask_type, settings):
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from megatron.core.transformer.enums import AttnMaskType

    torch.manual_seed(0)
    q, k, v = (torch.randn(ROWS, 2, heads, 16, requires_grad=True) for heads in (4, 2, 2))
    with megatron():
        settings = settings | {"num_query_groups": 2}
        theirs = DotProductAttention(config(**settings), 1, AttnMaskType[mask_type], "self")
        ours = core(mask_type, transformer_impl="local", **settings)
        # Decoding passes the last rows of the mask, and another mask type.
        for mask, (rows, passed) in itertools.product(
            masks().values(), [(ROWS, mask_type), (3, "no_mask"), (1, "no_mask")]
        ):
            if mask is None and rows == 3:
                continue  # which Megatron's refuses
            arguments = q[-rows:], k, v, mask if mask is None else mask[:, :, -rows:], AttnMaskType[passed]
            results = [module(*arguments) for module in (ours, theirs)]
            close(*([out, *torch.autograd.grad(out.sin().sum(), (q, k, v))] for out in results))


@pytest.mark.parametrize("mask_type", ["causal", "padding", "no_mask", "arbitrary"])
@pytest.mark.parametrize(
    "settings", [{}, {"softmax_type": "off-by-one"}, {"window_size": (5, 0)}, {"window_size": (5, 2)}], ids=str
)
def test_every_mask_means_what_it_does_to_the_local_module(ranks, mask_type, settings):
    ranks.run(check_against_the_local_module, mask_type, settings)


def check_where_a_causal_layer_stays_causal():
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer.spec_utils import build_module

    from clearhead.compat.megatron import DotProductAttention

    q = torch.randn(ROWS, 2, 4, 16)
    with megatron():
        spec = get_gpt_layer_local_spec().submodules.self_attention
        spec.submodules.core_attention = DotProductAttention
        local = build_module(spec, config=config(), layer_number=1).core_attention
        spec.submodules.linear_proj = type("AnotherLibrarysLinear", (spec.submodules.linear_proj,), {})
        in_another_spec = build_module(spec, config=config(), layer_number=1).core_attention
        fused = core(transformer_impl="local", bf16=True, masked_softmax_fusion=True)
        causal, prefix, documents = local(q, q, q, None), masks()["prefix"], masks()["documents"]
        assert not torch.allclose(local(q, q, q, prefix), causal)
        close([in_another_spec(q, q, q, documents), fused(q, q, q, prefix)], [causal, causal])
        close(fused(q, q, q, documents), local(q, q, q, documents))


def test_a_causal_layer_stays_causal_in_transformer_engines_spec_and_the_fused_softmax(ranks):
    ranks.run(check_where_a_causal_layer_stays_causal)


def check_masks_under_context_parallelism():
    q = torch.randn(ROWS // 2, 2, 4, 16)
    with megatron(cp=2):
        rank, module = dist.get_rank(), core(transformer_impl="local")
        rows = torch.arange(ROWS).view(4, -1)[[rank, -1 - rank]].flatten()
        close(module(q, q, q, masks()["causal"][:, :, rows]), module(q, q, q, None))
        with pytest.raises(ValueError, match=r"attention_mask differs.*packed_seq_params"):
            module(q, q, q, masks()["documents"][:, :, rows])


def test_context_parallelism_refuses_a_mask_that_it_would_lose(ranks):
    ranks.run(check_masks_under_context_parallelism)


def check_the_local_attention_backend():
    from megatron.core.transformer.enums import AttnBackend

    results = []
    for ours in (False, True):
        with megatron(), mock.patch.dict(os.environ, clear=True):
            model = gpt(ours, attention_backend=AttnBackend.local)
            results.append(losses_and_gradients(model, tokens(2), torch.arange(ROWS)))
    close(*results)


def test_the_local_attention_backend_runs(ranks):
    ranks.run(check_the_local_attention_backend)


def check_parallel(tp, cp, slots, settings):
    settings = {"attention_dropout": 0.3, "window_size": (9, 0)} | settings
    batch, positions = tokens(1 if slots else 2), torch.arange(ROWS)

    def run(rows):
        packed = {"packed_seq_params": packing([n - 3 for n in slots], slots)} if slots else {}
        losses, gradients = losses_and_gradients(gpt(**settings), batch[:, rows], positions[rows], **packed)
        return losses, gradients["embedding.position_embeddings.weight"]

    with megatron():
        whole_losses, whole_gradient = run(positions)
    with megatron(tp=tp, cp=cp) as state:
        rank = state.get_context_parallel_rank()
        rows = torch.cat([x.view(2 * cp, -1)[[rank, -1 - rank]].flatten() for x in positions.split(slots or ROWS)])
        losses, gradient = run(rows)
        dist.all_reduce(gradient, group=state.get_context_parallel_group())
    close((losses, gradient), (whole_losses[:, rows], whole_gradient))


@pytest.mark.parametrize("slots", [None, (4, 12, 8)], ids=["dense", "packed"])
@pytest.mark.parametrize(
    ("tp", "cp", "settings"),
    [
        (2, 1, {"softmax_type": "learnable"}),
        (2, 1, {"num_query_groups": 1}),
        (1, 2, {"softmax_type": "learnable"}),
        (1, 2, {"cp_comm_type": "a2a"}),
    ],
    ids=str,
)
def test_a_parallel_gpt_has_one_devices_dropout_losses_and_gradients(ranks, tp, cp, slots, settings):
    ranks.run(check_parallel, tp, cp, slots, settings)


def check_a_microbatchs_own_group():
    with megatron():
        module, rank = core(), dist.get_rank()
        q, k, v = torch.randn(3, 8, 4, 16, generator=torch.Generator().manual_seed(0))
        rows = torch.arange(8).view(4, 2)[[rank, -1 - rank]].flatten()
        shared = packing([8], local_cp_size=2, cp_group=dist.group.WORLD)
        part = module(q[rows], k[rows], v[rows], None, packed_seq_params=shared)
        with pytest.raises(ValueError, match=r"local_cp_size is 2\. Set its cp_group"):
            module(q, k, v, None, packed_seq_params=packing([8], local_cp_size=2))
        close(part, module(q, k, v, None, packed_seq_params=packing([8]))[rows])


def test_dynamic_context_parallelism_lasts_one_microbatch(ranks):
    ranks.run(check_a_microbatchs_own_group)


def check_the_hint():
    q = torch.zeros(8, 4, 16)
    with megatron(), mock.patch("clearhead.attention", wraps=clearhead.attention) as attention:
        core()(q, q, q, None, packed_seq_params=packing([3, 5]))
    assert attention.call_args.kwargs["max_seqlen_hint"] == 5


def test_the_longest_length_is_passed_on(ranks):
    ranks.run(check_the_hint)


def check_latent_heads_bias_and_an_expanded_padding_mask():
    with megatron():
        module = core("padding", arguments={"k_channels": 24, "v_channels": 8})
        q, k, v = (torch.randn(6, 2, 4, dim, dtype=torch.float64) for dim in (24, 24, 8))
        bias, dropped = torch.randn(1, 4, 6, 6), (torch.arange(6) >= 4).expand(2, 1, 6, 6)
        out = module(q.float(), k.float(), v.float(), dropped, attention_bias=bias)
    scores = (torch.einsum("qbhd,kbhd->bhqk", q, k) / 24**0.5 + bias).masked_fill(dropped, -torch.inf)
    close(out.double(), torch.einsum("bhqk,kbhd->qbhd", scores.softmax(-1), v).flatten(2))


def test_latent_heads_a_bias_and_an_expanded_padding_mask(ranks):
    ranks.run(check_latent_heads_bias_and_an_expanded_padding_mask)


def check_the_running_maximum():
    with megatron():
        module, batches = core("no_mask", log_max_attention_logit=True), torch.randn(3, 6, 1, 4, 16).requires_grad_()
        assert module.current_max_attn_logits is None
        for x in batches:
            assert module(x, x, x, None).shape == (6, 1, 64)
    assert not module.current_max_attn_logits.requires_grad
    close(module.current_max_attn_logits, torch.einsum("nqbhd,nkbhd->hnqk", batches, batches).flatten(1).amax(1) / 4)


def test_the_largest_logit_is_kept_for_qk_clip(ranks):
    ranks.run(check_the_running_maximum)


def check_sharded_sinks():
    with megatron(tp=2):
        assert core().sharded_state_dict() == {}
        module = core(softmax_type="learnable")
        shard = module.sharded_state_dict("core.")["core.softmax_offset"]
    assert shard.data is module.softmax_offset
    assert (shard.global_shape, shard.global_offset) == ((4,), (2 * dist.get_rank(),))
    assert module.softmax_offset.tensor_model_parallel


def test_checkpoints_shard_the_sinks_by_head(ranks):
    ranks.run(check_sharded_sinks)


def check_settings():
    log = logging.handlers.BufferingHandler(100)
    with megatron():
        logging.getLogger("clearhead").addHandler(log)
        gpt()
        assert not log.buffer
        for _ in range(2):
            gpt(attention_dropout=type(config()).attention_dropout)
        logging.getLogger("clearhead").removeHandler(log)
        assert [record.getMessage()[:36] for record in log.buffer] == ["Megatron's attention_dropout is 0.1."]

        assert [core(deterministic_mode=mode).deterministic for mode in (False, True)] == [False, True]
        with pytest.raises(ValueError, match="fp8_dot_product_attention is not supported"):
            core(fp8_dot_product_attention=True)


def test_dropout_is_logged_once_determinism_followed_and_fp8_refused(ranks):
    ranks.run(check_settings)


class UnfusedCore(torch.nn.Module):
    """Megatron's own attention takes no separate size for the values, so float64 formulas stand in for it."""

    lengths = (ROWS,)

    def __init__(self, softmax_scale, **unused):
        super().__init__()
        self.scale = softmax_scale

    def forward(self, q, k, v, attention_mask, **unused):
        q, k, v = (x.double().view(ROWS, -1, *x.shape[-2:]) for x in (q, k, v))
        seen = torch.block_diag(*(torch.ones(n, n, device=q.device).tril() for n in self.lengths)).bool()
        scores = (torch.einsum("qbhd,kbhd->bhqk", q, k) * self.scale).where(seen, -torch.inf)
        return torch.einsum("bhqk,kbhd->qbhd", scores.softmax(-1), v).flatten(2).float()


def check_latent_attention(device, lengths, tp):
    with megatron(device, tp=tp), mock.patch.object(UnfusedCore, "lengths", lengths or (ROWS,)):
        from megatron.core.models.gpt import GPTModel
        from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
        from megatron.core.transformer import MLATransformerConfig

        from clearhead.compat.megatron import DotProductAttention

        # Release 0.16 takes its own stand-ins for Transformer Engine, where that is not installed.
        has_te = importlib.util.find_spec("transformer_engine") is not None
        sys.modules["megatron.core.transformer.multi_latent_attention"].HAVE_TE = has_te
        sizes = {
            "qk_head_dim": 128,
            "qk_pos_emb_head_dim": 64,
            "v_head_dim": 128,
            "q_lora_rank": 32,
            "kv_lora_rank": 32,
        }
        sizes |= {"rope_type": "yarn", "mscale_all_dim": 1.0, "init_method_std": 0.1}
        batch = tokens(1 if lengths else 2).to(device)
        positions = torch.cat([torch.arange(length) for length in lengths or [ROWS]]).to(device)
        packed = {"packed_seq_params": packing(lengths, device=device)} if lengths else {}
        results = []
        for module in (UnfusedCore, DotProductAttention):
            spec = get_gpt_layer_local_spec(multi_latent_attention=True)
            spec.submodules.self_attention.submodules.core_attention = module
            torch.manual_seed(0)
            model = GPTModel(
                config(MLATransformerConfig, **sizes), spec, VOCABULARY, ROWS, position_embedding_type="rope"
            )
            with mock.patch("clearhead.attention", wraps=clearhead.attention) as attention:
                results.append(losses_and_gradients(model.to(device), batch, positions, **packed))
        assert [[x.shape[-1] for x in call.args] for call in attention.call_args_list] == [[192, 192, 128]] * 2
        close(results[1], results[0])


@pytest.mark.parametrize(("lengths", "tp"), [(None, 1), ((7, 1, 16), 1), (None, 2)], ids=str)
def test_multi_latent_attention_runs_at_192_and_128(ranks, device, lengths, tp):
    ranks.run(check_latent_attention, device, lengths, tp)
