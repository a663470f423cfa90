"""Builds the masks that transformers asks for, as Patterns."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import masking_utils

from clearhead.compat.transformers import _batching
from clearhead.compat.transformers._caches import hide_earlier_documents, into_cache, into_empty_cache
from clearhead.compat.transformers._calls import current
from clearhead.compat.transformers._documents import token_positions
from clearhead.compat.transformers._overlays import as_mask
from clearhead.compat.transformers._packing import Packing, find_packing
from clearhead.compat.transformers._pattern import Pattern
from clearhead.compat.transformers._traits import NAME, has_own_attention, needs_a_tensor

_OWN_ATTENTION = (
    f"clearhead: this model works on its attention mask itself, so attn_implementation='{NAME}' cannot serve it. If "
    "it has attn_implementation='sdpa', use that inside clearhead.compat.sdpa.route(). Otherwise use 'eager'."
)


class _Request(NamedTuple):
    """What transformers knows about a mask and does not tell its builder."""

    position_ids: Tensor | None
    cache: Any
    is_cross: bool


def build_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | Pattern | None = None,
    allow_is_causal_skip: bool = False,
    allow_is_bidirectional_skip: bool = False,
    local_size: int | None = None,
    config: Any = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **others: Any,
) -> Pattern | Tensor | None:
    """A stock mask becomes attention's own options, and any other function a Mask."""
    call, request = current.call, current.request
    current.request = None
    if _batching.thread.is_in_step:
        return None
    if isinstance(attention_mask, Pattern):
        return attention_mask
    for_own_layers = has_own_attention(type(config).__module__)
    if for_own_layers and (call is None or not call.has_a_layer_for_us):
        raise ValueError(_OWN_ATTENTION)
    if request is None:
        request = _Request(None, None, call is not None and call.reads_an_encoder)
    padding, shape, device = attention_mask, (batch_size, 1, q_length, kv_length), torch.device(device)

    text = None if call is None or request.is_cross else call.text_for(config, (batch_size, q_length))
    positions, boundaries = (None, {}) if text is None else (text.positions, text.boundaries)
    # Stock masks split at any jump, but only without padding and a cache, which use_cache=True makes even in training.
    at_any_jump = padding is None and request.cache is None and request.position_ids is not None
    if at_any_jump or (text is None and (call is None or padding is None)):
        positions = token_positions(request.position_ids, batch_size, q_length)
    is_settled = positions is not None or (call is not None and (call.text is not None or padding is not None))
    if _is_zero(q_offset) and q_length == kv_length:
        packing = find_packing((batch_size, q_length), positions, boundaries, padding, at_any_jump, device)
        packing = packing if request.cache is None else into_empty_cache(request.cache, packing)
    elif request.cache is None or (boundaries and q_offset != 0):
        packing, is_settled = None, is_settled and not boundaries  # they count other keys, so the layers read them
    else:
        packing = into_cache(request.cache, shape, q_offset, kv_offset, positions, boundaries, padding, device)
    if text is not None and is_settled:
        text.is_masked = text.has_our_mask = True

    # transformers allows a stock mask to be skipped, unless the model reads it or a static cache decodes.
    is_causal = allow_is_causal_skip or (mask_function is masking_utils.causal_mask_function and q_length > 1)
    wants_floats = for_own_layers or needs_a_tensor(config)
    kind = _stock_kind(mask_function, is_causal, allow_is_bidirectional_skip, local_size, config)
    pattern = None if kind is None else Pattern(shape, dtype, device, *kind)
    if pattern is None or not _fill(pattern, padding, packing, q_offset, kv_offset):
        pattern = Pattern(shape, dtype, device, causal=False)
        pattern.is_dense = True
        mask_function = mask_function if packing is None else _within_documents(mask_function, packing)
        pattern.mask = None if wants_floats else as_mask(mask_function, shape, q_offset, kv_offset, padding, device)
    if pattern.is_dense and pattern.mask is None:
        keep = masking_utils.sdpa_mask(
            batch_size=batch_size,
            q_length=q_length,
            kv_length=kv_length,
            q_offset=q_offset,
            kv_offset=kv_offset,
            mask_function=mask_function,
            attention_mask=padding,
            allow_is_causal_skip=False,
            device=device,
            **others,
        )
        pattern.mask = keep.contiguous() if q_length == 1 else keep  # compiled decoding guards on the strides
    pattern.is_numbered, pattern.is_settled = text is not None and text.is_numbered, is_settled
    hides_keys = pattern.has_diagonal or pattern.mask is not None or packing is not None
    if wants_floats:
        return pattern.floats() if hides_keys else None
    # Without a mask a layer would have to guess whether the call's positions are its own.
    return pattern if hides_keys or (call is not None and call.text is not None and call.text.is_numbered) else None


def _fill(
    pattern: Pattern, padding: Tensor | None, packing: Packing | None, q_offset: int | Tensor, kv_offset: int
) -> bool:
    """Adds padding, documents and the cache's length to a pattern, and says whether it can hold them."""
    batch, _, queries, keys = pattern.shape
    if packing is not None:
        if queries != keys or not _is_zero(q_offset):
            return False
        pattern.documents, pattern.chunk = packing.documents(pattern.chunk), None
        pattern.mask = None if packing.real is None else packing.real[:, None, None]
        return True
    if pattern.chunk is not None and (padding is not None or not _is_zero(kv_offset)):
        return False  # chunks count from a sequence's first token, wherever padding or a cache has put it
    written = q_offset - kv_offset + queries
    if pattern.has_diagonal and not _is_zero(written - keys):  # a static cache
        if not pattern.causal or not (isinstance(written, Tensor) or written < keys):
            return False
        pattern.lengths_kv = torch.zeros(batch, dtype=torch.int64, device=pattern.device) + written
    if padding is not None:
        padding = masking_utils.prepare_padding_mask(padding, keys, kv_offset)
        pattern.mask = padding[:, None, None, kv_offset : kv_offset + keys]
    return True


def _is_zero(value: int | Tensor) -> bool:
    return not isinstance(value, Tensor) and value == 0


def _stock_kind(
    mask_function: Callable[..., Any], causal: bool, bidirectional: bool, local_size: int | None, config: Any
) -> tuple[bool, tuple[int, int] | None, int | None] | None:
    """Attention's causal, window and chunk."""
    if mask_function is masking_utils.causal_mask_function:
        return (True, None, None) if causal else None
    if mask_function is masking_utils.bidirectional_mask_function:
        return (False, None, None) if bidirectional else None
    if local_size is None:
        return None
    # Only the configuration tells a window from a chunk.
    sliding = getattr(config, "sliding_window", None) == local_size
    chunked = getattr(config, "attention_chunk_size", None) == local_size
    if causal and sliding != chunked:
        return (True, (local_size - 1, 0), None) if sliding else (True, None, local_size)
    if bidirectional and sliding:
        return False, (local_size, local_size), None
    return None


def _within_documents(mask_function: Callable[..., Any], packing: Packing) -> Callable[..., Any]:
    numbers, places = packing.marks.cumsum(1), packing.places()

    def keeps(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Any:
        query_place, key_place = places[row, query], places[row, key]
        with _TablesByIndex(row, ((query_place, query), (key_place, key))):
            keep = mask_function(row, head, query_place, key_place)
        return keep & (numbers[row, query] == numbers[row, key])

    return keeps


class _TablesByIndex(TorchFunctionMode):
    """A mask function computes with positions, but `table[row, token]`, such as Gemma 3's images, needs the index."""

    def __init__(self, row: Tensor, indices: tuple[tuple[Tensor, Tensor], ...]) -> None:
        super().__init__()
        self.row, self.indices = row, indices

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.__getitem__ and isinstance(args[1], tuple) and args[1][0] is self.row:
            args = (args[0], tuple(self._index(x) for x in args[1]))
        return func(*args, **(kwargs or {}))

    def _index(self, x: Any) -> Any:
        for place, index in self.indices:
            if x is place:
                return index
        return x


@functools.cache
def take_over_packing() -> None:
    """Has our models' positions and cache reach build_mask.

    On its own, transformers waits for the GPU to see whether a batch is packed, and then hides the documents in a
    closure that compiled code cannot open. It has no public hook before that. Other models' calls pass untouched.
    """
    stock: Any = getattr(masking_utils, "_preprocess_mask_arguments", None)
    names = list(inspect.signature(stock).parameters) if stock else []
    if names[:3] != ["config", "inputs_embeds", "attention_mask"] or names[4:5] != ["position_ids"]:
        warnings.warn(
            "clearhead: this version of transformers prepares masks in an unknown way, so packed batches may wait "
            "for the GPU and get a full mask, which is slower. Use transformers 5.17 to 5.27, or a newer Clearhead.",
            stacklevel=3,
        )
        return

    def preprocess(*args: Any, **kwargs: Any) -> Any:
        if len(args) < 5 or args[0]._attn_implementation != NAME:
            return stock(*args, **kwargs)
        config, embeddings, attention_mask, cache, position_ids = args[:5]
        if isinstance(attention_mask, Pattern):
            return True, attention_mask, None, None, None, None, None
        done, padding, _, *sizes = result = stock(config, embeddings, attention_mask, cache, None, *args[5:], **kwargs)
        if done:
            return result
        encoder_states = args[6] if len(args) > 6 else kwargs.get("encoder_hidden_states")
        current.request = _Request(position_ids, cache, encoder_states is not None)
        if cache is not None and encoder_states is None:
            _, kv_length, q_offset, kv_offset = sizes
            padding = hide_earlier_documents(cache, padding, embeddings.shape[0], q_offset, kv_offset + kv_length)
        return False, padding, None, *sizes

    masking_utils._preprocess_mask_arguments = preprocess
