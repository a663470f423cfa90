"""Attention for Hugging Face's transformers: call register(), then load with attn_implementation="clearhead".

A call passes three places. _calls notes what a model's caller said about its tokens, _masks turns that into a Pattern
when the model asks for a mask, and _layer attends, once _fitting has checked that both were made for its tokens.
A step of continuous batching goes through _batching instead.
"""

from transformers import AttentionInterface, AttentionMaskInterface

from clearhead.compat.transformers import _batching, _layer, _masks, _models
from clearhead.compat.transformers._traits import NAME

__all__ = ["register"]


def register() -> None:
    """Makes attn_implementation="clearhead" available. Models that use another one are unaffected."""
    AttentionInterface.register(NAME, _layer.attend)
    AttentionMaskInterface.register(NAME, _masks.build_mask)
    _masks.take_over_packing()
    _models.prepare_models()
    _batching.admit()
