"""One call of PyTorch's scaled_dot_product_attention: to the drop-in, or else to PyTorch with the reason."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda as switches  # they govern the CPU's kernels too
from torch.nn.attention import SDPBackend

from clearhead._call import checkpoints
from clearhead._call.observers import is_torch_func_active
from clearhead._call.torch_private import compile_context, fused_attention_choice, is_tracers_tensor
from clearhead._explain import explain_for
from clearhead._run import installation, pytorch, summary
from clearhead._run.takeover import reason_of_context
from clearhead.compat import _context_parallel
from clearhead.compat._sdpa import scaled_dot_product_attention

_PLAIN = (Tensor, torch.nn.Parameter)


@functools.cache
def _has_only_reference(device: torch.device, dtype: torch.dtype, size: int, value_size: int) -> bool:
    def ask() -> bool:
        q, v = (torch.empty(1, 1, 128, columns, dtype=dtype, device="meta") for columns in (size, value_size))
        return explain_for(q, q, v, layout="bhsd", gpu=str(device)).backend == "reference"

    with ThreadPoolExecutor(1) as thread:  # where no compiler is tracing
        return thread.submit(ask).result()


def _reason_to_leave(query: Tensor, value: Tensor, tensors: list[Tensor], compiled: bool) -> str | None:
    for tensor in tensors:
        kind = type(tensor)
        is_known = is_tracers_tensor(kind) if compiled else hasattr(tensor, "device_mesh")
        if kind not in _PLAIN and not is_known:
            return f"an argument is a {kind.__name__}"
        if tensor.is_nested:
            return "an argument is a nested tensor"
        if tensor.numel() == 0:
            return "an argument is empty"
    if not (query.is_cuda or query.is_cpu):
        return f"the device is {query.device.type}"
    if not (switches.flash_sdp_enabled() or switches.mem_efficient_sdp_enabled() or switches.cudnn_sdp_enabled()):
        return "the program asks for the math backend"
    if _context_parallel.is_patched() and not hasattr(query, "device_mesh"):
        return "the call bypasses context_parallel()'s patch"
    if _has_only_reference(query.device, query.dtype, int(query.shape[-1]), int(value.shape[-1])):
        return f"no fast kernel takes {query.dtype} with head size {query.shape[-1]} on {query.device.type}"
    return None


def _pytorchs_choice(arguments: Any, kwargs: Any) -> Any:
    if is_torch_func_active():  # vmap has no rule for the question, so it is asked of tensors with the same shapes
        arguments = [
            torch.empty(x.shape[-1:], dtype=x.dtype, device=x.device).expand(x.shape) if isinstance(x, Tensor) else x
            for x in arguments
        ]
    return fused_attention_choice(*arguments, **kwargs)


def _in_memory_order_of(backend: int, out: Tensor) -> Tensor:
    """Programs call view() on the output. The other kernels follow the query's order, as Clearhead does."""
    if backend == SDPBackend.MATH.value:
        return out.contiguous()
    if backend == SDPBackend.EFFICIENT_ATTENTION.value:
        return out.transpose(1, 2).contiguous().transpose(1, 2)
    return out


def serve(original: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    arguments: Any = (query, key, value, *args)
    compiled = compile_context.current_compile_id() is not None
    if compiled:
        pytorch.tag_compiler_caches()  # again, since the program may have set its own tag
    try:
        tensors = [x for x in arguments if isinstance(x, Tensor)]
        reason = reason_of_context() or _reason_to_leave(query, value, tensors, compiled)
        if reason is None:
            if not compiled:
                checkpoints.wrap_recomputes(serve, installation.for_a_recompute)
            out = scaled_dot_product_attention(*arguments, **kwargs)
            if type(out) is Tensor:
                return _in_memory_order_of(_pytorchs_choice(arguments, kwargs), out)
            return out
    except (TypeError, ValueError, IndexError) as refusal:
        reason = str(refusal)
    out = original(*arguments, **kwargs)  # which raises its own error for a call that is invalid
    summary.count_left("scaled_dot_product_attention", reason, compiled)
    return out
