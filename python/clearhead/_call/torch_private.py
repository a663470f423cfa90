"""Every private name of PyTorch's that the package uses, since any release may rename one.

`from clearhead._call.torch_private import skip_code` always succeeds. If PyTorch lacks the name, calling it raises an
error that names the feature. Code that has another way asks `has` first. Names are looked up on first use, because
some are in modules that are slow to import.
"""

import functools
import importlib
import operator
import pkgutil
import sys
from typing import Any, NoReturn

import torch

_DIRECT = "the direct call"
_SHORT_WAY = "calling the dispatcher itself"
_BLOCKS = "a Policy or route() block"
_UNCOMPILED = "a checkpoint's backward inside torch.compile"
_DERIVATIVES = "a derivative beyond the gradient"
_ROUTE = "route()"
_FLEX = "compat.flex"
_SHARING = "attention inside context_parallel()"
_SHARING_MODULE = "torch.distributed.tensor.experimental._context_parallel._attention"
PARTITIONER = "torch._functorch.partitioners"

# Our name: the feature that needs it, and then its places in PyTorch, of which the first that exists serves.
NAMES: dict[str, tuple[str, ...]] = {
    "are_functorch_transforms_active": (_DIRECT, "torch._C:_are_functorch_transforms_active"),
    "get_deterministic_algorithms": (_DIRECT, "torch._C:_get_deterministic_algorithms"),
    "is_any_autocast_enabled": (_DIRECT, "torch._C:_is_any_autocast_enabled"),
    "is_torch_function_mode_enabled": (_DIRECT, "torch._C:_is_torch_function_mode_enabled"),
    "is_tracing": (_DIRECT, "torch._C:_is_tracing"),
    "len_torch_dispatch_stack": (_DIRECT, "torch._C:_len_torch_dispatch_stack"),
    "dual_level": (_DIRECT, "torch.autograd.forward_ad:_current_level"),
    "below_autograd": (
        "attention",
        "torch._C:_AutoDispatchBelowAutograd",
        "torch._C:_AutoDispatchBelowADInplaceOrView",
    ),
    "find_operator": (_SHORT_WAY, "torch._C:_dispatch_find_schema_or_throw"),
    "call_operator": (_SHORT_WAY, "torch._C:_dispatch_call_boxed"),
    "is_fwd_grad_enabled": ("finding a reentrant checkpoint", "torch._C:_is_fwd_grad_enabled"),
    "set_fwd_grad_enabled": (_DERIVATIVES, "torch.autograd.forward_ad:_set_fwd_grad_enabled"),
    "is_legacy_batched": (_DERIVATIVES, "torch._C._functorch:is_legacy_batchedtensor"),
    "single_level_function": (_DERIVATIVES, "torch.autograd.function:_SingleLevelFunction"),
    "allow_single_level": (_DERIVATIVES, "torch._functorch.utils:enable_single_level_autograd_function"),
    "top_saved_tensors_default_hooks": (_BLOCKS, "torch._C._autograd:_top_saved_tensors_default_hooks"),
    "current_graph_task_id": (_BLOCKS, "torch._C:_current_graph_task_id"),
    "current_node": ("one sum for the keys and their view", "torch._C:_current_autograd_node"),
    "set_frame_strategy": (_UNCOMPILED, "torch._C._dynamo.eval_frame:set_code_exec_strategy"),
    "frame_strategy": (_UNCOMPILED, "torch._C._dynamo.eval_frame:_FrameExecStrategy"),
    "frame_actions": (_UNCOMPILED, "torch._C._dynamo.eval_frame:_FrameAction"),
    "builtin_attention": (_ROUTE, "torch._C._nn:scaled_dot_product_attention"),
    "pop_mode": (_ROUTE, "torch.overrides:_pop_mode"),
    "push_mode": (_ROUTE, "torch.overrides:_push_mode"),
    "skip_code": (_ROUTE, "torch._dynamo.eval_frame:skip_code"),
    "tag_activation_checkpoint": (_ROUTE, "torch._higher_order_ops.wrap:tag_activation_checkpoint"),
    "unchecked_side_effects": (_ROUTE, "torch._dynamo.utils:_disable_side_effect_safety_checks_for_current_subtracer"),
    "context_parallel_handlers": (_SHARING, f"{_SHARING_MODULE}:custom_ops"),
    "context_parallel_mode": (_SHARING, f"{_SHARING_MODULE}:_dispatch_mode"),
    "context_parallel_options": (_SHARING, f"{_SHARING_MODULE}:_cp_options"),
    "context_parallel_patches": (_SHARING, f"{_SHARING_MODULE}:_replaced_functions"),
    "assert_async": ("an adapter's check on the device", "torch:_assert_async"),
    "tree_map_only": ("a transformers model that edits its mask", "torch.utils._pytree:tree_map_only"),
    "without_dispatch_modes": (_FLEX, "torch.utils._python_dispatch:_disable_current_modes"),
    "allocate_size": (_FLEX, "torch._library.fake_impl:allocate_size"),
    "resolve_process_group": ("clearhead.parallel", "torch.distributed.distributed_c10d:_resolve_process_group"),
    "partitioner_op_lists": ("activation_memory_budget", f"{PARTITIONER}:get_default_op_list"),
    "set_deterministic_algorithms": ("switching determinism on", "torch._C:_set_deterministic_algorithms"),
    "compile_context": ("install()", "torch._guards:CompileContext"),
    "fused_attention_choice": ("install()", "torch:_fused_sdp_choice"),
    "never_compiled": ("install()", "torch:_disable_dynamo"),
    "indexing_by_scalars": ("a mask_mod", "torch._dynamo._trace_wrapped_higher_order_op:TransformGetItemToIndex"),
    "maybe_mark_dynamic": ("Mask.from_function", "torch._dynamo:maybe_mark_dynamic"),
    "register_pytree_node": ("a Mask as an exported program's input", "torch.utils._pytree:register_pytree_node"),
    "attribute_key": ("a Mask as an exported program's input", "torch.utils._pytree:GetAttrKey"),
    "sleep_on_gpu": ("timing on a GPU", "torch.cuda:_sleep"),
}


def _raise_missing(feature: str, place: str, /, *arguments: Any, **keywords: Any) -> NoReturn:
    raise RuntimeError(
        f"clearhead: {feature} needs {place.replace(':', '.')}, which PyTorch {torch.__version__} lacks. Upgrade "
        "Clearhead, or use an earlier PyTorch."
    )


@functools.cache
def _find(name: str) -> Any:
    for place in NAMES[name][1:]:
        try:
            found = pkgutil.resolve_name(place)
        except (ImportError, AttributeError):
            continue
        module, _, attribute = place.partition(":")
        # A variable becomes a function that reads it.
        return found if callable(found) else functools.partial(getattr, pkgutil.resolve_name(module), attribute)
    return None


def has(*names: str) -> bool:
    return all(_find(name) is not None for name in names)


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(name)
    globals()[name] = _find(name) if has(name) else functools.partial(_raise_missing, *NAMES[name][:2])
    return globals()[name]


def require(*names: str) -> None:
    """For names that are compared or called late, where a missing one would go unnoticed."""
    for name in names:
        if not has(name):
            _raise_missing(*NAMES[name][:2])


def context_parallel_detail(owner: Any, path: str) -> Any:
    """An attribute of one of the objects that PyTorch's context parallelism keeps."""
    try:
        return operator.attrgetter(path)(owner)
    except AttributeError:
        _raise_missing(_SHARING, f"{path} of {owner!r}")


def mark_compute_intensive(packet: Any) -> None:
    """Adds an operator to those that the compiler never recomputes for free. Results do not depend on it."""
    if not has("partitioner_op_lists"):
        return
    partitioner: Any = importlib.import_module(PARTITIONER)
    without = partitioner.get_default_op_list

    def with_operator() -> Any:
        lists = without()
        getattr(lists, "compute_intensive_ops", set()).add(packet)
        return lists

    partitioner.get_default_op_list = with_operator


def version_of(tensor: torch.Tensor) -> int | None:
    """Grows with each write. An inference tensor has none."""
    return None if tensor.is_inference() else tensor._version


def is_compiler_imported() -> bool:
    return "torch._dynamo" in sys.modules


def is_tracers_tensor(kind: type) -> bool:
    """The compiler's fake and functional tensors."""
    return kind.__module__.startswith("torch._subclasses")


def share_a_base(first: Any, second: Any) -> bool:
    """Whether two tensors are views of one, or one is a view of the other. Compiled code can ask too."""
    return (first if first._base is None else first._base) is (second if second._base is None else second._base)


def run_while_tracing(function: Any) -> None:
    """What torch.compiler.assume_constant_result does, without importing the compiler."""
    function._dynamo_marked_constant = True


def forget_signature(function: Any) -> None:
    """Dynamo remembers the parameters of each function that it has traced, even when its code is replaced."""
    getattr(sys.modules.get("torch._dynamo.variables.functions"), "_spec_cache", {}).pop(function, None)


def unregister(library: Any) -> None:
    """Takes back the kernels of a torch.library.Library."""
    library._destroy()


def never_compile_alone(function: Any) -> None:
    """As torch.compiler.disable, but without its import and its cost for each call. A trace may still enter it."""
    if has("set_frame_strategy", "frame_strategy", "frame_actions"):
        skip = _find("frame_actions").SKIP
        _find("set_frame_strategy")(function.__code__, _find("frame_strategy")(skip, skip))


def unwrapped(overload: Any) -> Any:
    """An operator without the Python frame around it."""
    return getattr(overload, "_op", overload)


def without_torch_function(overload: Any) -> Any:
    """An operator that skips PyTorch's search of its arguments for __torch_function__, up to a fifth of a tiny call."""
    if not has("find_operator", "call_operator"):
        return unwrapped(overload)
    name, _, overload_name = overload.name().partition(".")
    return functools.partial(_find("call_operator"), _find("find_operator")(name, overload_name))
