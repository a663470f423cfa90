"""Small random transformers models, against their own eager attention."""

import inspect
import itertools
import random

import pytest
import torch
from models import assert_agree, assert_like_eager, results
from torch._dynamo.testing import CompileCounterWithBackend
from witness import Witness, no_host_wait, profiled_passes

transformers = pytest.importorskip("transformers")

LAYERS, WINDOW, LENGTH = 2, 6, 24
SHARED = {
    "vocab_size": 50,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.15,  # large enough for attention to be far from uniform
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
FAMILIES = {
    "llama": {},
    "gemma2": {"sliding_window": WINDOW, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 20},
    # Every expert takes every token, so that rounding cannot change the choice.
    # With two experts the router's bias has one free number, and either side's error in it is often thrice the other's.
    "gpt_oss": {"sliding_window": WINDOW, "num_local_experts": 8, "num_experts_per_tok": 8},
    "mistral": {"sliding_window": WINDOW},
}

each_family = pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])


@pytest.fixture(autouse=True)
def registered():
    from clearhead.compat.transformers import register

    register()
    torch.manual_seed(0)
    torch.compiler.reset()


def build(family, device="cpu", dtype=torch.float32, kind=transformers.AutoModelForCausalLM, **settings):
    config = transformers.AutoConfig.for_model(family, **SHARED | FAMILIES.get(family, {}) | settings)
    experts = {"experts_implementation": "batched_mm"} if family == "gpt_oss" else {}
    return kind.from_config(config, attn_implementation="clearhead", **experts).to(device, dtype).eval()


def tokens(device, batch=3, length=LENGTH):
    return torch.randint(1, 50, (batch, length), device=device)


def padding(side, device):
    mask = torch.arange(LENGTH) < torch.tensor([LENGTH, 9, 17])[:, None]
    return {"right": mask, "left": mask.flip(1), "holes": mask & (torch.arange(LENGTH) % 5 != 3)}[side].to(device)


def positions_of(rows, device):
    return torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows]).to(device)


def one_by_one(ids, rows):
    def run(model):
        documents = ids.flatten().split([length for row in rows for length in row])
        return torch.cat([model(document[None]).logits[0] for document in documents]).unflatten(0, ids.shape)

    return run


@each_family
@each_dtype
@pytest.mark.parametrize("side", [None, "left", "right", "holes"])
def test_outputs_and_gradients(device, family, dtype, side):
    ids, mask = tokens(device), side and padding(side, device)

    def run(model):
        return model(ids, attention_mask=mask.long()).logits[mask] if side else model(ids).logits

    calls = assert_like_eager(build(family, device, dtype), run, LAYERS)
    assert all(call.causal and (call.mask is None or call.mask.shape[2] == 1) for call in calls)


ROWS = [(5, 1, 18), (24,), (13, 11)]


@each_family
@each_dtype
@pytest.mark.parametrize("use_cache", [False, True])
def test_packed_documents_are_as_if_alone(device, family, dtype, use_cache):
    ids, positions = tokens(device), positions_of(ROWS, device)

    def run(model):
        return model(ids, position_ids=positions, use_cache=use_cache).logits

    calls = assert_like_eager(build(family, device, dtype), run, LAYERS, one_by_one(ids, ROWS))
    assert all(call.layout == "thd" for call in calls)


@pytest.mark.parametrize("with_mask", [False, True])
def test_packing_by_the_flattening_collator(device, with_mask):
    rows, ids = [(9, 2, 13)], tokens(device, batch=1)
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batch = collate([{"input_ids": document.tolist()} for document in ids[0].split(rows[0])])
    batch = {name: x.to(device) if torch.is_tensor(x) else x for name, x in batch.items()}
    if with_mask:
        batch["attention_mask"] = torch.ones_like(ids)
    calls = assert_like_eager(build("gemma2", device), lambda m: m(**batch).logits, LAYERS, one_by_one(ids, rows))
    # Where the last boundary cannot be read, one more document holds whatever follows it.
    boundaries = [0, 9, 11, 24] + [24] * (device == "cuda")
    assert with_mask or all(call.cu_seqlens_q.tolist() == boundaries for call in calls)


@pytest.mark.parametrize("use_cache", [False, True])
def test_a_jump_in_the_positions_splits_only_where_eager_attention_does(device, use_cache):
    ids, positions = tokens(device), torch.arange(LENGTH, device=device)[None]
    positions[:, 10:] += 5
    assert_like_eager(build("llama", device), lambda m: m(ids, position_ids=positions, use_cache=use_cache).logits, 2)


def random_packs(count):
    generator = random.Random(0)
    for _ in range(count):
        cuts = ([0, *sorted(generator.sample(range(1, LENGTH), generator.randrange(6))), LENGTH] for _ in range(2))
        yield [[end - start for start, end in itertools.pairwise(row)] for row in cuts]


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_twenty_packs_need_no_wait_and_no_recompilation(device, compiled):
    model, ids = build("gemma2", device), tokens(device, batch=2)
    counter = CompileCounterWithBackend("aot_eager")
    forward = torch.compile(model, backend=counter, fullgraph=True) if compiled else model
    packs = list(random_packs(21))
    first, *others = (positions_of(rows, device) for rows in packs)

    def train(positions):
        logits = forward(ids, position_ids=positions, use_cache=False).logits
        logits.sum().backward()
        return logits.detach()

    train(first)
    with profiled_passes() as ran, no_host_wait(device):
        outputs = [train(positions) for positions in others]
    assert (counter.frame_count, ran.forwards, ran.backwards) == (compiled, 20 * LAYERS, 20 * LAYERS)
    model.set_attn_implementation("eager")
    with torch.no_grad():
        for rows, out in zip(packs[1:], outputs, strict=True):
            assert_agree({"out": out}, {"out": one_by_one(ids, rows)(model)})


def generated(model, implementation, ids, mask, **options):
    model.set_attn_implementation(implementation)
    options = {"max_new_tokens": 8, "do_sample": False, "output_logits": True} | options
    output = model.generate(ids, attention_mask=mask, return_dict_in_generate=True, **options)
    return {"tokens": output.sequences.float(), "logits": torch.stack(output.logits)}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("prompt", [3, LENGTH], ids=["short", "padded"])
def test_generate(device, family, cache, prompt):
    model, ids, mask = build(family, device), tokens(device, length=prompt), padding("left", device)[:, -prompt:].long()
    with Witness() as ran:
        actual = generated(model, "clearhead", ids, mask, cache_implementation=cache, disable_compile=True)
    assert len(ran.forwards) == 8 * LAYERS
    assert_agree(actual, generated(model, "eager", ids, mask))


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("static", [False, True])
def test_a_prompt_in_pieces(device, family, static):
    model, ids, mask = build(family, device), tokens(device), padding("holes", device)
    cache = transformers.StaticCache(model.config, 40) if static else transformers.DynamicCache(config=model.config)
    with torch.no_grad(), Witness() as ran:
        pieces = [
            model(ids[:, start:end], mask[:, :end], None, cache).logits
            for start, end in itertools.pairwise([0, 2, 5, 13, 14, LENGTH])
        ]
    assert len(ran.forwards) == 5 * LAYERS
    model.set_attn_implementation("eager")
    assert_agree({"out": torch.cat(pieces, 1)[mask]}, {"out": model(ids, mask).logits[mask]})


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_generate_compiled_with_a_static_cache(device, family):
    model, ids, mask = build(family, device), tokens(device), padding("left", device).long()
    # On the GPU, Llama takes the default: Inductor with CUDA graphs.
    graphs = device == "cuda" and family == "llama"
    config = transformers.CompileConfig(fullgraph=True, **{} if graphs else {"backend": "aot_eager", "mode": None})
    config._compile_all_devices = True
    torch._dynamo.utils.counters.clear()
    with profiled_passes() as ran:
        actual = generated(model, "clearhead", ids, mask, cache_implementation="static", compile_config=config)
    assert ran.forwards >= (2 if graphs else 8) * LAYERS
    # A sliding cache counts in Python, which costs transformers one more graph with any attention.
    assert 1 <= torch._dynamo.utils.counters["stats"]["unique_graphs"] <= (1 if family == "llama" else 2)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    assert_agree(actual, generated(model, "eager", ids, mask))


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_under_checkpointing(device, reentrant):
    model, ids = build("llama", device, attention_dropout=0.3).train(), tokens(device)
    positions = positions_of(ROWS, device)

    def train():
        torch.manual_seed(1)
        model.zero_grad()
        with Witness() as ran:
            model(ids, position_ids=positions, labels=ids, use_cache=False).loss.backward()
        assert {call.dropout for call in ran.forwards} == {0.3}
        return {name: x.grad for name, x in model.named_parameters()}

    expected = train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_agree(train(), expected)


def test_a_users_own_mask(device):
    ids = tokens(device)
    keep = (torch.rand(3, 1, LENGTH, LENGTH) < 0.5).logical_or(torch.eye(LENGTH)).to(device)
    additive = torch.where(keep, 0, torch.finfo(torch.float32).min)
    for mask in (keep, additive):
        model = build("llama", device)
        assert_like_eager(model, lambda m, mask=mask: m(ids, mask).logits, LAYERS, lambda m: m(ids, additive).logits)


def test_a_models_own_overlay_on_packed_documents(device):
    model, ids, positions = build("llama", device), tokens(device), positions_of(ROWS, device)

    def run(model):
        embeddings = model.get_input_embeddings()(ids)
        arguments = (model.config, embeddings, None, None, positions)
        mask = transformers.masking_utils.create_causal_mask(*arguments, lambda b, h, q, k: k == q + 1)
        return model(ids, mask, positions).logits

    assert_like_eager(model, run, LAYERS)


def test_position_bias_and_cross_attention(device):
    config = transformers.T5Config(vocab_size=50, d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2)
    ours, eager = (
        transformers.AutoModel.from_config(type(config)(**config.to_dict()), attn_implementation=name).to(device).eval()
        for name in ("clearhead", "eager")
    )
    eager.load_state_dict(ours.state_dict())
    ids, mask = tokens(device), padding("right", device)

    def run(model):
        return model(ids, mask, decoder_input_ids=ids[:, :7]).last_hidden_state

    with Witness() as ran:
        actual = results(ours, "clearhead", run)
    assert ran.backwards == 3
    assert_agree(actual, results(eager, "eager", run))


def test_a_window_on_both_sides(device):
    special = dict.fromkeys(("cls_token_id", "sep_token_id"), 1)
    model = build("modernbert", device, kind=transformers.AutoModel, head_dim=16, local_attention=8, **special)
    ids, mask = tokens(device), padding("right", device)
    calls = assert_like_eager(model, lambda m: m(ids, mask).last_hidden_state[mask], LAYERS)
    assert all(call.mask.shape[2] == 1 for call in calls)


@pytest.mark.parametrize("inputs", ["plain", "padded", "packed"])
def test_chunks(device, inputs):
    settings = {"attention_chunk_size": 5, "moe_layers": [], "intermediate_size_mlp": 64, "no_rope_layers": [1, 0]}
    model, ids = build("llama4_text", device, **settings), tokens(device)
    mask, positions = padding("left", device), positions_of(ROWS, device)
    runs = {
        "plain": lambda m: m(ids).logits,
        "padded": lambda m: m(ids, mask).logits[mask],
        "packed": lambda m: m(ids, position_ids=positions).logits,
    }
    assert_like_eager(model, runs[inputs], LAYERS, one_by_one(ids, ROWS) if inputs == "packed" else None)


def test_other_implementations_keep_their_packing():
    model, ids, positions = build("llama"), tokens("cpu"), positions_of(ROWS, "cpu")
    packed = results(model, "sdpa", lambda m: m(ids, position_ids=positions, use_cache=False).logits)
    assert_agree(packed, results(model, "eager", one_by_one(ids, ROWS)))


@pytest.mark.parametrize(
    "refused", [{"output_attentions": True}, {"head_mask": torch.ones(4)}, {"cu_seq_lens_q": torch.tensor([0, 72])}]
)
def test_refusals(refused):
    with pytest.raises(ValueError, match=f"clearhead: .*{next(iter(refused))}"):
        build("llama")(tokens("cpu"), **refused)


@pytest.mark.parametrize("family", ["bloom", "longformer"])
def test_a_model_with_attention_of_its_own_is_refused(family):
    with pytest.raises(ValueError, match="works on its attention mask itself"):
        build(family, kind=transformers.AutoModel)(tokens("cpu"))


@pytest.mark.parametrize(
    "use",
    [
        lambda x: torch.ones(1) + x,
        lambda x: 1 - x / 2,
        lambda x: x == 0,
        lambda x: x[0],
        lambda x: x[:, :, -2:, :] * 1,
        lambda x: x.to(torch.double),
        lambda x: x.clamp(min=-1),
        lambda x: torch.cat([x, x], -1),
    ],
)
@pytest.mark.parametrize("packed", [False, True])
def test_a_model_that_computes_with_the_mask_gets_eagers(use, packed):
    model, embeddings = build("mistral"), torch.ones(3, LENGTH, 8)
    arguments = (None, None, positions_of(ROWS, "cpu")) if packed else (padding("holes", "cpu"), None, None)
    ours = transformers.masking_utils.create_sliding_window_causal_mask(model.config, embeddings, *arguments)
    model.set_attn_implementation("eager")
    eagers = transformers.masking_utils.create_sliding_window_causal_mask(model.config, embeddings, *arguments)
    assert (ours.to("cpu").causal, ours.shape, ours.dtype) == (True, eagers.shape, eagers.dtype)
    torch.testing.assert_close(use(ours), use(eagers), rtol=0, atol=0)


@pytest.mark.parametrize(
    "edit", [lambda x: x[..., 0].zero_(), lambda x: x.__setitem__((..., 5), 0), lambda x: x.zero_()]
)
def test_a_model_that_writes_to_the_mask(edit):
    model, ids = build("mistral"), tokens("cpu")

    def run(model):
        embeddings = model.get_input_embeddings()(ids)
        mask = transformers.masking_utils.create_sliding_window_causal_mask(model.config, embeddings, None, None)
        edit(mask)
        return model(ids, mask).logits

    assert_like_eager(model, run, LAYERS)


def test_selected_keys_and_a_sink_for_each_query(device):
    q, k, v = (torch.randn(2, 2, 9, 16, device=device, requires_grad=True) for _ in range(3))
    sinks, indices = torch.randn(2, 2, 9, 1, device=device, requires_grad=True), torch.randint(-1, 10, (2, 9, 3))
    attend = transformers.AttentionInterface()["clearhead"]
    out, _ = attend(torch.nn.Module(), q, k, v, None, sinks=sinks, indices=indices.to(device))
    keep = (indices[:, None, :, :, None] == torch.arange(9)).any(3).to(device)
    scores = (q.double() @ k.double().mT / 4).where(keep, -torch.inf)
    expected = (torch.cat([scores, sinks], -1).softmax(-1)[..., :-1] @ v.double()).transpose(1, 2)
    ours, exact = (dict(enumerate([x, *torch.autograd.grad(x.sin().sum(), (q, k, v, sinks))])) for x in (out, expected))
    assert_agree(ours, exact)


@pytest.mark.parametrize("use_cache", [False, True])
def test_an_unknown_version_of_transformers_still_packs(monkeypatch, use_cache):
    from clearhead.compat.transformers._masks import take_over_packing

    stock = inspect.getclosurevars(transformers.masking_utils._preprocess_mask_arguments).nonlocals["stock"]
    monkeypatch.setattr(transformers.masking_utils, "_preprocess_mask_arguments", lambda *x, **y: stock(*x, **y))
    with pytest.warns(UserWarning, match="unknown way"):
        take_over_packing.__wrapped__()
    ids, positions = tokens("cpu"), positions_of(ROWS, "cpu")

    def run(model):
        return model(ids, position_ids=positions, use_cache=use_cache).logits

    assert_like_eager(build("llama"), run, LAYERS, one_by_one(ids, ROWS))
