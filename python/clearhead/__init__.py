"""Exact fused attention, forward and backward, for PyTorch."""

import os as _os

from clearhead import _log, _warn
from clearhead._attention import attention
from clearhead._call import shapes as _shapes
from clearhead._derivatives import batching as _batching
from clearhead._explain import Plan, explain
from clearhead._masks import pytree as _pytree
from clearhead._masks.mask import Mask
from clearhead._merge import merge
from clearhead._policy import Policy

__all__ = ["Mask", "Plan", "Policy", "attention", "explain", "merge"]
__version__ = "0.1.0"

_shapes.register()
_pytree.register()
_batching.register()
_log.start()
_warn.start()
if _os.environ.get("CLEARHEAD_CAPTURE", "").strip():
    from clearhead._capture import recorder as _recorder

    _recorder.start()
