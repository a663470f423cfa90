"""transformers' continuous batching, against eager attention's greedy text for each prompt alone."""

import dataclasses
import random

import pytest
import torch

import clearhead
import clearhead.compat

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "eos_token_id": None}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.15}
WINDOWS = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "llama": {},
    "qwen3": {},
    "mistral": {"sliding_window": 12},
    "gemma2": WINDOWS | {"attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 4, "tie_word_embeddings": False},
    "gpt_oss": WINDOWS | {"num_local_experts": 2, "num_experts_per_tok": 2, "experts_implementation": "eager"},
}
NEW_TOKENS = 14


@pytest.fixture(autouse=True)
def registered():
    from clearhead.compat.transformers import register

    register()
    torch.manual_seed(0)


@pytest.fixture
def calls(monkeypatch):
    """Generation runs on a thread of its own, which a dispatch mode would not see."""
    seen, attention = [], clearhead.attention
    monkeypatch.setattr(clearhead, "attention", lambda *x, **options: seen.append(options) or attention(*x, **options))
    return seen


def build(kind, device):
    config = transformers.AutoConfig.for_model(kind, **SIZES, **HEADS, **MODELS[kind])
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="clearhead").to(device).eval()


def prompts():
    draw = random.Random(0)
    common = draw.choices(range(3, 96), k=19)
    return [common[: draw.choice((0, 19))] + draw.choices(range(3, 96), k=length) for length in (1, 40, 7, 23, 2, 9)]


def generate_batch(model, inputs, **options):
    """Few tokens and requests fit in a step, so prompts are cut into chunks and mix with decoding."""
    fields = {field.name for field in dataclasses.fields(transformers.ContinuousBatchingConfig)}
    options |= {"page_size" if "page_size" in fields else "block_size": 8, "num_blocks": 128}
    batching = transformers.ContinuousBatchingConfig(max_batch_tokens=24, max_requests_per_batch=4, **options)
    greedy = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)
    results = model.generate_batch(inputs, greedy, batching).values()
    assert [x.error for x in results] == [None] * len(inputs)
    return [x.generated_tokens for x in results]


def eager_logits(model, inputs, texts):
    """For each generated token, those of the tokens before it."""
    model.set_attn_implementation("eager")
    with torch.no_grad():
        wholes = (torch.tensor([a + b[:-1]], device=model.device) for a, b in zip(inputs, texts, strict=True))
        return torch.stack([model(whole, use_cache=False).logits[0, -NEW_TOKENS:] for whole in wholes])


def assert_greedy(model, inputs, texts):
    assert model.config._attn_implementation == "clearhead"
    assert eager_logits(model, inputs, texts).argmax(-1).tolist() == texts
    assert len({token for text in texts for token in text}) > 20


@pytest.mark.parametrize("kind", MODELS)
def test_greedy_text_is_eager_attentions(kind, device, calls):
    model = build(kind, device)
    texts = generate_batch(model, prompts(), **{"use_cuda_graph": False} if kind == "gpt_oss" else {})
    # A window's cache is a ring, for which transformers makes no block table.
    assert any(x.get("page_table") is not None for x in calls) == ("sliding_window" not in MODELS[kind])
    assert_greedy(model, prompts(), texts)


@pytest.mark.parametrize("blocks", [0, 4])
def test_requests_that_outgrow_the_block_table(blocks, device):
    model = build("llama", device)
    assert_greedy(model, prompts(), generate_batch(model, prompts(), max_blocks_per_request=blocks))


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "graphs"), [("clearhead", False), ("clearhead", True), ("flash_attention_2", True)])
def test_half_precision_is_greedy_within_rounding(name, graphs, calls):
    model = build("llama", "cuda").half()
    with clearhead.compat.install(summary=False):
        model.set_attn_implementation(name)
        texts = generate_batch(model, prompts(), use_cuda_graph=graphs, use_async_batching=name == "clearhead")
    assert any(x.get("page_table") is not None for x in calls)
    logits = eager_logits(model.float(), prompts(), texts)
    chosen = logits.gather(-1, torch.tensor(texts, device="cuda")[..., None])[..., 0]
    assert (logits.amax(-1) - chosen).max() < 0.02 * logits.std()


@pytest.mark.gpu
def test_asynchronous_batches_wait_for_their_buffers_to_be_cleared(monkeypatch):
    from transformers.generation.continuous_batching.input_outputs import HostDeviceIOPair

    reset = HostDeviceIOPair.reset
    monkeypatch.setattr(HostDeviceIOPair, "reset", lambda pair: (torch.cuda._sleep(10**7), reset(pair)))
    model = build("llama", "cuda")
    assert_greedy(model, prompts(), generate_batch(model, prompts(), use_async_batching=True))


def test_the_model_serves_other_calls_while_a_manager_lives(device):
    model = build("llama", device)
    tokens = torch.randint(96, (2, 9), device=device)
    padding = (torch.arange(9) >= torch.tensor([[0], [4]])).to(device)
    before = model(tokens, attention_mask=padding).logits
    model.init_continuous_batching(transformers.GenerationConfig(eos_token_id=-1))
    assert torch.equal(model(tokens, attention_mask=padding).logits, before)


def test_other_implementations_are_unaffected(calls):
    model = build("llama", "cpu")
    ours = generate_batch(model, prompts())
    calls.clear()
    model.set_attn_implementation("paged|eager")
    assert generate_batch(model, prompts()) == ours
    assert not calls


def test_a_layer_that_drops_the_cache_is_refused():
    model = build("llama", "cpu")
    layer = model.model.layers[0].self_attn
    layer.register_forward_pre_hook(
        lambda _, args, given: (args, {name: x for name, x in given.items() if name != "write_index"}), with_kwargs=True
    )
    with pytest.raises(ValueError, match="LlamaAttention does not pass continuous batching's cache on"):
        model(torch.ones(1, 3, dtype=torch.int64), write_index=[], use_cache=False)
