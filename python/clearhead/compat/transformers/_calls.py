"""What a model's caller said about its tokens, and which of the model's parts that describes.

transformers hands cu_seq_lens to every part of a model, a vision tower included, and shows position_ids to the masks of
only some models. So both are read where they enter, in the model's forward, beside the tokens that they came with.
"""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from clearhead._call.torch_private import assert_async
from clearhead.compat.transformers import _batching, _documents
from clearhead.compat.transformers._traits import (
    NAME,
    has_own_attention,
    selects_keys_blindly,
    selects_keys_by_boundaries,
    text_config,
    uses_us,
)

# The keyword under which a Text travels to the layers.
TEXT = f"{NAME}_text"
ONLY_ONE_SIDE = "clearhead: only one of cu_seq_lens_q and cu_seq_lens_k is given. Pass both."

_BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k")
_TWO_STREAMS = (
    "packs a call that has both an encoder's and a decoder's tokens, and nothing says which source belongs to which "
    "target. Pad the batch instead of packing it."
)


class Text:
    """The tokens of a call, with the positions, padding and boundaries that were made for them.

    `is_masked` says that a mask accounts for the positions, and `has_our_mask` that one accounts for all of it.
    """

    def __init__(self, shape: tuple[int, int], positions: Tensor | None, mask: Any, boundaries: dict[str, Any]) -> None:
        self.shape, self.positions, self.boundaries = shape, positions, boundaries
        is_padding = isinstance(mask, Tensor) and mask.dim() == 2
        self.padding: Tensor | None = mask if is_padding else None
        self.is_masked = mask is not None and not is_padding
        self.has_our_mask = False

    @property
    def is_numbered(self) -> bool:
        return self.positions is not None or bool(self.boundaries)

    def real(self) -> Tensor | None:
        real = None if self.padding is None else self.padding[:, -self.shape[1] :].bool()
        return real if real is not None and real.shape == self.shape else None


class Call:
    """A forward in progress. Only masks consult it: a checkpoint recomputes its layers after the call has ended."""

    def __init__(self, config: Any, outer: "Call | None", reads_an_encoder: bool) -> None:
        self.text_config = text_config(config)
        self.text: Text | None = None
        self.reads_an_encoder = reads_an_encoder
        all_its_own = has_own_attention(type(config).__module__) and has_own_attention(
            type(self.text_config).__module__
        )
        self.has_a_layer_for_us: bool = not all_its_own or (outer is not None and outer.has_a_layer_for_us)
        self._pending: list[tuple[Tensor, Any, str]] = []

    def text_for(self, config: Any, shape: tuple[int, int]) -> Text | None:
        """The text, if `config` is its language model's and that has these tokens."""
        text = self.text
        if text is None or type(config) is not type(self.text_config):
            return None
        if text.shape == shape:
            return text
        if not self.reads_an_encoder:
            self.refuse_packing("adds or drops tokens before its layers")
        return None

    def refuse_packing(self, because: str) -> None:
        fix = f"a model that {because}. Pad its batches instead of packing them."
        if self.text is not None and self.text.boundaries:
            raise ValueError(f"clearhead: cu_seq_lens_q packs {fix}")
        self.require_unpacked(f"clearhead: position_ids pack {fix}")

    def require_unpacked(self, message: str) -> None:
        text = self.text
        if text is not None and text.positions is not None and not text.is_masked and text.shape[1] > 1:
            real = text.real()
            real = None if real is None else real.to(text.positions.device)
            self.require(~_documents.restarts(text.positions, real, at_any_jump=False).any(), message)

    def require(self, holds: Tensor, message: str) -> None:
        """A flag on the GPU is read once the whole forward is queued behind it, so that the GPU never idles."""
        if is_tracing(holds):
            assert_async(holds, message)
        elif holds.is_cuda:
            flag = holds.to("cpu", non_blocking=True)
            self._pending.append((flag, torch.cuda.current_stream(holds.device).record_event(), message))
        elif not holds:
            raise ValueError(message)

    def finish(self) -> None:
        for flag, copied, message in self._pending:
            copied.synchronize()
            if not flag:
                raise ValueError(message)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.call: Call | None = None
        self.request: Any = None  # from the wrapped preprocessing to the build_mask that follows it


current = _Thread()
_watchers: set[Callable[..., Any]] = set()


def watch_forward(kind: Any) -> None:
    """Wraps forward itself, since libraries such as PEFT call it without the module's hooks."""
    owner: Any = next(base for base in kind.__mro__ if "forward" in vars(base))
    stock = vars(owner)["forward"]
    if owner is torch.nn.Module or not inspect.isfunction(stock) or stock in _watchers:
        return
    parameters = list(inspect.signature(stock).parameters.values())[1:]
    names = tuple(x.name for x in parameters)
    takes_any_keyword = any(x.kind is x.VAR_KEYWORD for x in parameters)

    @functools.wraps(stock)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        outer, config = current.call, getattr(self, "config", None)
        if not hasattr(config, "sub_configs") or (outer is None and not uses_us(config)):
            return stock(self, *args, **kwargs)
        if _batching.is_step(kwargs) or _batching.thread.is_in_step:
            return _batching.run_step(stock, self, *args, **kwargs)
        arguments = {names[i]: x for i, x in enumerate(args[: len(names)])} | kwargs
        call = _enter(config, arguments, outer, runs_encoder_and_decoder="decoder_input_ids" in names)
        current.call = call
        try:
            output = stock(self, *args, **(_handed_on(kwargs, call, config) if takes_any_keyword else kwargs))
        finally:
            current.call = outer
        call.finish()
        return output

    # torch.compile limits the graphs of each code object, so the classes must not share one.
    forward.__code__ = forward.__code__.replace()  # type: ignore[attr-defined]
    _watchers.add(forward)
    owner.forward = forward


def _enter(config: Any, arguments: dict[str, Any], outer: Call | None, runs_encoder_and_decoder: bool) -> Call:
    call = Call(config, outer, runs_encoder_and_decoder or arguments.get("encoder_hidden_states") is not None)
    boundaries = {name: arguments[name] for name in _BOUNDARIES if arguments.get(name) is not None}
    if len(boundaries) == 1:
        raise ValueError(ONLY_ONE_SIDE)
    if boundaries and call.reads_an_encoder:
        raise ValueError(f"clearhead: cu_seq_lens_q {_TWO_STREAMS}")
    tokens = next((x for x in map(arguments.get, ("input_ids", "inputs_embeds")) if isinstance(x, Tensor)), None)
    if tokens is None or tokens.dim() < 2 or not hasattr(call.text_config, "vocab_size"):
        return call

    shape = (tokens.shape[0], tokens.shape[1])
    above = None if outer is None or outer.reads_an_encoder else outer.text_for(call.text_config, shape)
    position_ids: Any = arguments.get("position_ids")
    positions = _documents.token_positions(position_ids, *shape)
    if above is not None:
        # A multimodal model derives three axes for every batch. They can pack only if its caller gave them.
        derived = positions is None or (position_ids.dim() == 3 and position_ids.shape[0] == 3)
        positions, boundaries = above.positions if derived else positions, boundaries or above.boundaries
    elif TEXT in arguments and outer is not None:
        boundaries = {}  # they belong to another stream of tokens
    call.text = Text(shape, positions, arguments.get("attention_mask"), boundaries)
    call.text.has_our_mask = above is not None and above.has_our_mask

    if runs_encoder_and_decoder:
        call.require_unpacked(f"clearhead: position_ids {_TWO_STREAMS}")
    if not call.has_a_layer_for_us:
        call.refuse_packing("computes all its attention itself")
    if call.text_config is config:
        _require_selection_within_documents(call, call.text)
    if boundaries and (above is None or not above.boundaries):
        _require_coverage(call, call.text)
    return call


def _require_selection_within_documents(call: Call, text: Text) -> None:
    if selects_keys_blindly(call.text_config):
        call.refuse_packing("selects or compresses keys outside attention, across the documents")
    elif not text.boundaries and selects_keys_by_boundaries(call.text_config):
        call.require_unpacked(
            "clearhead: position_ids pack a model that selects or compresses keys outside attention, where it reads "
            "only cu_seq_lens_q. Pass that too, as DataCollatorWithFlattening(return_flash_attn_kwargs=True) does."
        )


def _require_coverage(call: Call, text: Text) -> None:
    """One row on a GPU is the usual training step, so it is not read back. Short boundaries give NaN there."""
    starts, (batch, length) = text.boundaries["cu_seq_lens_q"], text.shape
    if _documents.is_free_to_read(starts):
        if starts[-1] >= batch * length:
            return
    elif batch == 1:
        return
    call.require(
        _documents.reach_the_end(starts, text.shape, text.positions, text.real()),
        "clearhead: cu_seq_lens_q ends before the batch does. Count through all the rows laid end to end. If padding "
        "follows in the last row, mark it in attention_mask, or restart position_ids there.",
    )


def _handed_on(keywords: dict[str, Any], call: Call, config: Any) -> dict[str, Any]:
    """A composite model keeps the text's boundaries from its towers. Its language model gets them back."""
    text = call.text
    if TEXT not in keywords and (text is None or not text.is_numbered):
        return keywords
    others = keywords.copy()  # a comprehension would make compiled code guard on max_length_q
    for name in (TEXT, *_BOUNDARIES):
        others.pop(name, None)
    if text is None or not text.is_numbered or call.text_config is not config:
        return others
    return others | text.boundaries | {TEXT: text}
