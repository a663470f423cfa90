"""Whether values that are a view of the keys may give their gradient to the keys. See src/torch/view_gradient.cpp."""

import ctypes
from collections.abc import Callable
from typing import Any

from clearhead._call.operators import node_binary
from clearhead._call.torch_private import current_node, has


def _load() -> Callable[[], bool] | None:
    """It is no operator, since tracers would record that."""
    try:
        claim = ctypes.PyDLL(str(node_binary())).clearhead_claim_view_gradient
    except OSError:
        return None
    claim.restype = ctypes.c_bool
    return claim if has("current_node") else None


_claim = _load()


def may_go_to_keys(node: Any) -> bool:
    """For the backward of a node whose first tensors are q, k and v. Not if anything but the engine has called that."""
    return _claim is not None and current_node() is node and _claim()
