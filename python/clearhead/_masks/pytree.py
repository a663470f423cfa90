"""Lets a Mask be the input of an exported program, and be stored with one."""

from collections.abc import Iterable
from typing import Any

import torch

from clearhead._call import torch_private
from clearhead._masks.lists import Lists
from clearhead._masks.mask import Mask

# Stored programs hold this: the names of the tensors, and then the blocks' and the mask's sizes, or -1 for none.
Context = tuple[Any, ...]


def _flatten(mask: Mask) -> tuple[list[Any], Context]:
    lists = mask._lists
    tensors = {name: x for name, x in zip(Lists._fields[:4], lists, strict=False) if x is not None}
    return list(tensors.values()), (*tensors, lists.block_queries, lists.block_keys, *(mask._sizes or (-1, -1)))


def _flatten_with_keys(mask: Mask) -> tuple[list[tuple[Any, Any]], Context]:
    tensors, context = _flatten(mask)
    return [(torch_private.attribute_key(f"_{name}"), x) for name, x in zip(context, tensors, strict=False)], context


def _unflatten(tensors: Iterable[Any], context: Context) -> Mask:
    *names, block_queries, block_keys, queries, keys = context
    lists = Lists(**dict(zip(names, tensors, strict=True)), block_queries=block_queries, block_keys=block_keys)
    return Mask(lists, None if queries < 0 else (queries, keys))


def register() -> None:
    torch.serialization.add_safe_globals([Mask])
    if torch_private.has("register_pytree_node", "attribute_key"):
        torch_private.register_pytree_node(
            Mask,
            _flatten,
            _unflatten,
            serialized_type_name="clearhead.Mask",
            to_dumpable_context=list,
            from_dumpable_context=tuple,
            flatten_with_keys_fn=_flatten_with_keys,
        )
