"""The stand-ins for FlashAttention's modules, and the takeover of one that is installed."""

import importlib
import importlib.metadata
import importlib.util
import inspect
import sys

import pytest
import torch
from steps import assert_same, randn, step

from clearhead._run import summary
from clearhead._run.flash import bert_padding, rotary
from clearhead.compat import flash_attn, flash_attn_3, install


@pytest.fixture(autouse=True)
def without_flash_attention(monkeypatch):
    """Hides a real one, which is in some folder of sys.path or other."""
    from clearhead._run import import_hooks

    find = import_hooks._found_by_others

    def only_in_tests(finder, name, path=None):
        spec = find(finder, name, path)
        return spec if spec is not None and "pytest" in str(spec.origin) else None

    monkeypatch.setattr(import_hooks, "_found_by_others", only_in_tests)
    hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith("flash_attn")}
    torch.manual_seed(0)
    yield
    for name in [name for name in sys.modules if name.startswith("flash_attn")]:
        del sys.modules[name]
    sys.modules.update(hidden)
    summary._forget()


def test_modules_and_metadata_come_and_go():
    before = importlib.util.find_spec("flash_attn")
    with install():
        package = importlib.import_module("flash_attn")
        assert package.__version__ == importlib.metadata.version("flash-attn") == "2.8.3"
        assert importlib.metadata.version("flash_attn_3") == "3.0.0"
        assert package.flash_attn_with_kvcache.__module__ == package.flash_attn_func.__module__
        for name, drop_in in (("flash_attn.flash_attn_interface", flash_attn), ("flash_attn_interface", flash_attn_3)):
            functions = dict(inspect.getmembers(drop_in, inspect.isfunction))
            assert functions.items() <= vars(importlib.import_module(name)).items()
        assert importlib.import_module("flash_attn.bert_padding").pad_input is bert_padding.pad_input
        assert importlib.import_module("flash_attn.layers.rotary").RotaryEmbedding is rotary.RotaryEmbedding
        assert importlib.util.find_spec("flash_attn.cute") is None
    assert importlib.util.find_spec("flash_attn") == before
    with install(flash_attn=False):
        assert importlib.util.find_spec("flash_attn") == before


INSTALLED = """
def flash_attn_func({}):
    return "the original"

def flash_attn_with_kvcache(q, return_softmax_lse=False):
    return "the original"
""".format(
    ", ".join(x + "=None" * (i > 2) for i, x in enumerate(inspect.signature(flash_attn.flash_attn_func).parameters))
)


def installed(folder, monkeypatch, source):
    (folder / "flash_attn").mkdir()
    (folder / "flash_attn/__init__.py").write_text("from flash_attn.flash_attn_interface import *\n__version__ = '2.7'")
    (folder / "flash_attn/flash_attn_interface.py").write_text(source)
    monkeypatch.syspath_prepend(folder)


@pytest.mark.parametrize("early", [False, True])
def test_an_installed_one_gets_what_is_refused(tmp_path, monkeypatch, early):
    installed(tmp_path, monkeypatch, INSTALLED)
    x = torch.randn(1, 5, 2, 8)
    if early:
        importlib.import_module("flash_attn")
    with install():
        package = importlib.import_module("flash_attn")
        assert_same(package.flash_attn_func(x, x, x, causal=True), flash_attn.flash_attn_func(x, x, x, causal=True))
        assert package.flash_attn_func(*[x.to(torch.float8_e4m3fn)] * 3) == "the original"
        assert package.flash_attn_with_kvcache(x) == "the original"
        assert "softcap" in inspect.signature(package.flash_attn_func).parameters
    assert (package.__version__, package.flash_attn_func(x, x, x)) == ("2.7", "the original")
    assert [name for name, _ in summary._counts.left.elements()] == ["flash_attn_func", "flash_attn_with_kvcache"]


def test_an_installed_one_that_does_not_load_is_replaced(tmp_path, monkeypatch, capsys):
    installed(tmp_path, monkeypatch, "raise ImportError('undefined symbol')")
    with install():
        assert importlib.import_module("flash_attn").flash_attn_func is flash_attn.flash_attn_func
    assert "undefined symbol" in capsys.readouterr().err


@pytest.mark.parametrize("implementation", ["flash_attention_2", "flash_attention_3"])
def test_transformers_finds_flash_attention(device, monkeypatch, implementation):
    import transformers  # before install(), when it notes which packages there are

    if device == "cpu":  # it insists on a GPU
        monkeypatch.setattr("transformers.utils.import_utils.is_torch_cuda_available", lambda: True)
        monkeypatch.setattr(transformers.PreTrainedModel, "_flash_attn_can_dispatch", lambda *_, **__: True)
    monkeypatch.setattr("transformers.modeling_flash_attention_utils._loaded_implementation", None)
    sizes = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 4}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_key_value_heads=2, initializer_range=0.2, **sizes)
    model = transformers.LlamaModel(config).to(device)
    tokens = torch.randint(50, (2, 9), device=device)
    keep = torch.arange(9, device=device) >= torch.tensor([[0], [3]], device=device)
    with torch.autocast(device, torch.float16):
        expected = model(tokens, attention_mask=keep).last_hidden_state
        with install():
            model.set_attn_implementation(implementation)
            actual = model(tokens, attention_mask=keep).last_hidden_state
    torch.testing.assert_close(actual[keep], expected[keep], atol=0.02, rtol=0)
    assert "fp16, packed, heads 4/2, size 16, causal" in summary.report()


def test_padding():
    x, keep = torch.arange(8.0).view(2, 4, 1).requires_grad_(), torch.tensor([[1, 1, 0, 0], [0, 1, 1, 1]])
    packed, indices, starts, longest, used = bert_padding.unpad_input(x, keep)
    assert (packed[:, 0].tolist(), starts.tolist(), longest, used.tolist()) == ([0, 1, 5, 6, 7], [0, 2, 5], 3, [2, 3])
    assert starts.dtype == used.dtype == torch.int32
    padded = bert_padding.pad_input(packed, indices, 2, 4)
    assert_same([padded, *torch.autograd.grad(padded, x, x)], [x * keep[..., None]] * 2)
    *_, starts, longest, used = bert_padding.unpad_input(x, keep, torch.tensor([[0, 0, 1, 0], [0, 0, 0, 0]]))
    assert (starts.tolist(), used.tolist()) == ([0, 3, 6], [2, 3])
    lengths = torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    _, indices, starts, longest = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (indices.tolist(), starts.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)


def turned(x, positions, interleaved, stretch=1.0):
    """The first 8 columns of [..., length, heads, size], as four complex numbers."""
    first, second = ([0, 2, 4, 6], [1, 3, 5, 7]) if interleaved else ([0, 1, 2, 3], [4, 5, 6, 7])
    angles = positions[..., None, None] * 100.0 ** -(torch.arange(4.0).double() / 4)
    product = torch.complex(x[..., first].double(), x[..., second].double()) * (1j * angles).exp() * stretch
    out = x.clone()
    out[..., first], out[..., second] = product.real.to(x), product.imag.to(x)
    return out


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("offsets", [2, torch.tensor([0, 3])])
@pytest.mark.parametrize("scale_base", [None, 16])
def test_rotary_embedding(interleaved, offsets, scale_base):
    module, x = rotary.RotaryEmbedding(8, 100, interleaved, scale_base), randn(2, 5, 3, 2, 12, device="cpu", dtype=None)
    positions = torch.arange(5) + torch.as_tensor(offsets).view(-1, 1)
    exponents = (positions[..., None, None] - 5) / 16 * bool(scale_base)
    stretch = ((torch.arange(0, 8, 2) + 3.2) / 11.2) ** exponents

    def exact(x):
        q, k, v = x.unbind(2)
        return torch.stack(
            [turned(q, positions, interleaved, stretch), turned(k, positions, interleaved, 1 / stretch), v], 2
        )

    def apart(x):
        q, kv = module(x[:, :, 0] * 1, x[:, :, 1:] * 1, offsets, 10)
        return torch.cat([q[:, :, None], kv], 2)

    def grouped(x):
        return module(x.flatten(2, 3) * 1, None, offsets, 10, num_heads_q=2).view_as(x)

    for function in (lambda x: module(x * 1, None, offsets, 10), apart, grouped):
        torch.testing.assert_close(step(function, x), step(exact, x))
    in_place = x.detach().clone()
    assert module(in_place, None, offsets, 10) is in_place
    torch.testing.assert_close(in_place, exact(x))


def test_rotary_on_packed_sequences():
    angles = torch.arange(9.0)[:, None] * 100.0 ** -(torch.arange(4) / 4)
    x, starts = torch.randn(7, 2, 12), torch.tensor([0, 3, 3, 7], dtype=torch.int32)
    out = rotary.apply_rotary_emb(x, angles.cos(), angles.sin(), False, False, torch.tensor([1, 0, 4]), starts, 4)
    torch.testing.assert_close(out, turned(x, torch.tensor([1, 2, 3, 4, 5, 6, 7]), False))
    with pytest.raises(ValueError, match="cos has 9 rows"):
        rotary.apply_rotary_emb(x[None], angles.cos(), angles.sin(), seqlen_offsets=3)
