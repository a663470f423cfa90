"""Facts about a model that follow from its configuration, its classes and its layers."""

import functools
import inspect
import sys
from types import ModuleType
from typing import Any

import torch

NAME = "clearhead"


def uses_us(config: Any) -> bool:
    if config._attn_implementation == NAME:
        return True
    parts = [getattr(config, name, None) for name in config.sub_configs]
    return any(uses_us(part) for part in parts if hasattr(part, "sub_configs"))


def text_config(config: Any) -> Any:
    """get_text_config raises for a model that has two, and stops at the first level."""
    for name in ("text_config", "thinker_config", "vlm_config", "decoder"):
        if name in config.sub_configs and getattr(config, name, None) is not None:
            return text_config(getattr(config, name))
    return config


def compresses_keys(config: Any) -> bool:
    return _has_layers(config, "compressed")


def needs_a_tensor(config: Any) -> bool:
    """Layers that compress keys append columns to their mask; in transformers 5.17, only if it is a tensor."""
    return compresses_keys(config) and not selects_keys_by_boundaries(config)


def selects_keys_by_boundaries(config: Any) -> bool:
    """Whether an indexer or a compressor picks the keys, by a mask that never passes through us."""
    selects = compresses_keys(config) or _has_layers(config, "indexed")
    return selects and _imports(type(config).__module__, "create_compression_mask")


def selects_keys_blindly(config: Any) -> bool:
    """The same in transformers 5.17, where some of them read neither boundaries nor our mask."""
    module = type(config).__module__
    unmasked = _has_layers(config, "sparse_attention") and not _imports(module, "create_causal_mask")
    return (compresses_keys(config) or unmasked) and not _imports(module, "create_compression_mask")


def _has_layers(config: Any, word: str) -> bool:
    return any(isinstance(kind, str) and word in kind for kind in getattr(config, "layer_types", None) or ())


def is_causal_without_mask(layer: torch.nn.Module) -> bool:
    """Eager attention never reads the flag, so it can be wrong in an encoder with no other, such as BridgeTower."""
    if not getattr(layer, "is_causal", False):
        return False
    is_encoder = getattr(getattr(layer, "config", None), "is_decoder", None) is False
    return not is_encoder or _has_fused_attention(type(layer).__module__)


def attends_within_text(layer: torch.nn.Module) -> bool:
    """For a layer that no mask speaks for. Cross-attention and a tower's layers get the text's keywords too."""
    config = getattr(layer, "config", None)
    if not hasattr(config, "vocab_size") or "Cross" in type(layer).__name__:
        return False
    in_a_decoder = getattr(layer, "is_decoder", False) or getattr(config, "is_decoder", False)
    return not (getattr(layer, "is_cross_attention", False) or (in_a_decoder and not getattr(layer, "is_causal", True)))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def has_own_attention(config_module: str) -> bool:
    """Whether a model's layers never ask for the registered function. transformers loads it under any name."""
    module = _modeling(config_module)
    return module is not None and _has_own_attention(module)


@functools.cache
def _has_own_attention(module: ModuleType) -> bool:
    if hasattr(module, "ALL_ATTENTION_FUNCTIONS"):
        return False
    return any(name.endswith("Attention") and inspect.getmodule(x) is module for name, x in vars(module).items())


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _imports(config_module: str, name: str) -> bool:
    return hasattr(_modeling(config_module), name)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_fused_attention(layer_module: str) -> bool:
    members = getattr(sys.modules.get(layer_module), "__dict__", {}).values()
    models = [
        x for x in members if isinstance(x, type) and x.__module__ == layer_module and hasattr(x, "_supports_sdpa")
    ]
    return not models or any(x._supports_sdpa or x._supports_flash_attn for x in models)  # type: ignore[attr-defined]


def _modeling(config_module: str) -> ModuleType | None:
    name = config_module.replace(".configuration_", ".modeling_")
    return sys.modules.get(name) if ".modeling_" in name else None
