"""Takes over PyTorch's attention functions.

scaled_dot_product_attention is served in the dispatcher. Unlike a patch on its name or a function mode, that reaches
every alias and every thread, and costs other operators nothing. The compiler traces through it.
"""

import contextlib
import functools
from typing import Any

import torch

from clearhead._call import imports, torch_private
from clearhead._run import multi_head
from clearhead._run.kernels import in_front_of
from clearhead._run.takeover import taken_over

_CACHE_TAG = "+clearhead"


def tag_compiler_caches(served: bool = True) -> None:
    """Their keys hold the graph from before the dispatcher, which is the same whoever serves it."""
    from torch.compiler import config

    config.cache_key_tag = config.cache_key_tag.replace(_CACHE_TAG, "") + _CACHE_TAG * served


def _follow_in_compiled_code(served: bool) -> None:
    tag_compiler_caches(served)
    if torch_private.is_compiler_imported():
        torch.compiler.reset()


def _attention(*args: Any, **kwargs: Any) -> Any:
    from clearhead._run import sdpa  # it imports the compiler, which a process without attention need not wait for

    return sdpa.serve(*args, **kwargs)


def _varlen_attn(*args: Any, **kwargs: Any) -> Any:
    from clearhead.compat._sdpa import varlen_attn

    return varlen_attn(*args, **kwargs)


def _take_varlen(waiting: list[contextlib.ExitStack], module: Any) -> None:
    for undo in waiting:
        undo.enter_context(taken_over(module.varlen_attn, _varlen_attn))


def served() -> contextlib.ExitStack:
    with contextlib.ExitStack() as undo:
        undo.callback(_follow_in_compiled_code, False)
        operator = torch.ops.aten.scaled_dot_product_attention.default
        for key in ("CompositeImplicitAutograd", "FuncTorchVmapMode"):  # vmap has a copy of its own
            undo.enter_context(in_front_of(operator, key, _attention))
        undo.enter_context(multi_head.served())
        waiting = [undo]
        undo.callback(waiting.clear)
        imports.when_imported("torch.nn.attention.varlen", functools.partial(_take_varlen, waiting))
        _follow_in_compiled_code(True)
        return undo.pop_all()
