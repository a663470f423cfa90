"""Continuous batching (`generate_batch`), whose steps bring a paged cache and boundaries instead of a mask."""

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.generation.continuous_batching import cache, continuous_api, initialization

import clearhead
from clearhead.compat import _kv_cache
from clearhead.compat._translate import unsupported
from clearhead.compat.transformers._traits import NAME, has_own_attention

_FIX = "Use generate(), which keeps a cache for each row."


class _Thread(threading.local):
    def __init__(self) -> None:
        self.is_in_step = False


thread = _Thread()


def is_step(keywords: Mapping[str, Any]) -> bool:
    return "write_index" in keywords


def run_step(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    outer, thread.is_in_step = thread.is_in_step, True
    try:
        return forward(*args, **kwargs)
    finally:
        thread.is_in_step = outer


# All layers' caches are overlapping views of one tensor, whose offsets a compiled graph that writes to them would fix.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, given: Mapping[str, Any], **options: Any) -> Tensor:
    """From [1, heads, tokens, size] to [1, tokens, heads, size]. `given` has the layer's other keywords."""
    if not is_step(given):
        raise ValueError(f"clearhead: {type(module).__name__} does not pass continuous batching's cache on. {_FIX}")
    for name in ("position_bias", "indices", "sinks"):
        if given.get(name) is not None:
            raise unsupported(f"in continuous batching, {name}", given[name], _FIX)
    config, starts_q, starts_kv = module.config, given["cu_seq_lens_q"], given["cu_seq_lens_k"]
    slides = _layer_type(config, module.layer_idx) == "sliding_attention"
    if isinstance(starts_kv, dict):
        starts_kv = starts_kv["sliding_attention" if slides else "full_attention"]
    options |= {"causal": True, "window": (config.sliding_window - 1, 0) if slides else None}

    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    if given["block_table"] is not None:
        k_cache, v_cache, table = _pages(module.layer_idx, given)
        held = (starts_kv - starts_q).diff()
        step = _kv_cache.Step(q, k_cache, v_cache, k, v, held, table, cu_seqlens_q=starts_q, cu_seqlens_k_new=starts_q)
        q, k, v, places = _kv_cache.prepare(step)
    else:
        if "cache" in given:  # in transformers 5.17. Later, a layer updates the cache itself.
            k, v = given["cache"].update(key, value, module.layer_idx, given["read_index"], given["write_index"])
        places = {"layout": "thd", "cu_seqlens_q": starts_q, "cu_seqlens_kv": starts_kv}
    out: Tensor = clearhead.attention(q, k, v, **places, **options)
    return out[None].contiguous()


def _layer_type(config: Any, layer: int) -> str:
    """As the cache sorts its layers. Some of them show their window only to a mask."""
    if (kinds := getattr(config, "layer_types", None)) is not None:
        return str(kinds[layer])
    return "full_attention" if getattr(config, "sliding_window", None) is None else "sliding_attention"


def _pages(layer: int, given: Mapping[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
    if "cache" not in given:
        return given["k_cache"], given["v_cache"], given["block_table"]
    paged = given["cache"]
    group, place = paged.layer_index_to_group_indices[layer]
    k, v = (x[place].unflatten(0, (-1, paged.block_size)) for x in (paged.key_cache, paged.value_cache))
    return k, v, given["block_table"][group]


def _wrap(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """`replacement` gets the stock function first. The names that a release lacks are passed over."""
    if (stock := getattr(owner, name, None)) is not None:
        setattr(owner, name, functools.wraps(stock)(lambda *args, **kwargs: replacement(stock, *args, **kwargs)))


def _keep_implementation(stock: Callable[..., None], manager: Any, model: torch.nn.Module, *args: Any) -> None:
    config: Any = model.config
    if config._attn_implementation != NAME:
        stock(manager, model, *args)
    elif has_own_attention(type(config).__module__):
        raise ValueError(f"clearhead: {type(model).__name__} computes its attention itself, without pages. {_FIX}")


def _needs_no_mask(stock: Callable[..., bool], config: Any = None, **kwargs: Any) -> bool:
    return (config is not None and not kwargs and config._attn_implementation == NAME) or stock(config, **kwargs)


def _keep_block_table(stock: Callable[..., None], config: Any, *args: Any) -> None:
    if config._attn_implementation != NAME:
        stock(config, *args)


def _wait_for_buffers(stock: Callable[..., Any], manager: Any) -> Any:
    """transformers 5.17 clears them on the default stream, which on a busy GPU can undo the first batches' inputs."""
    processor, model = stock(manager), manager.model
    if model.config._attn_implementation == NAME and model.device.type == "cuda":
        torch.cuda.synchronize(model.device)
    return processor


@functools.cache
def admit() -> None:
    """transformers grants continuous batching, its CUDA graphs and its block tables by an implementation's name."""
    _wrap(continuous_api.ContinuousBatchingManager, "switch_to_cb_friendly_attn", _keep_implementation)
    _wrap(continuous_api.ContinuousBatchingManager, "_create_batch_processor", _wait_for_buffers)
    for module in (initialization, cache):
        _wrap(module, "is_flash_attention_requested", _needs_no_mask)
    for name in ("ensure_block_table_is_available", "ensure_decode_fast_path_is_available"):
        _wrap(initialization, name, _keep_block_table)
