"""Prepares the classes of transformers' models, the present ones and those to come."""

import functools
import sys
from typing import Any

from transformers import PreTrainedModel

from clearhead.compat.transformers._calls import watch_forward
from clearhead.compat.transformers._selection import keep_lists
from clearhead.compat.transformers._traits import NAME


@functools.cache
def prepare_models() -> None:
    """Every model asks get_correct_attn_implementation before it builds its layers."""
    stock = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(stock)
    def choose(model: Any, *args: Any, **kwargs: Any) -> Any:
        watch_forward(type(model))
        chosen = stock(model, *args, **kwargs)
        if chosen == NAME:
            for module in {sys.modules.get(base.__module__) for base in type(model).__mro__}:
                _keep_own_layers(module)
                keep_lists(module)
        return chosen

    PreTrainedModel.get_correct_attn_implementation = choose
    classes = PreTrainedModel.__subclasses__()
    while classes:
        watch_forward(kind := classes.pop())
        classes += kind.__subclasses__()


def _keep_own_layers(module: Any) -> None:
    """Some layers, such as those of GIT's text, pick their class from a table of names, which lacks ours."""
    for name, table in getattr(module, "__dict__", {}).items():
        if name.endswith("ATTENTION_CLASSES") and "eager" in table:
            table.setdefault(NAME, table["eager"])
