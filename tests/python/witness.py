"""Evidence, for the adapters' tests, that Clearhead's operators ran and what they were given."""

from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Witness(TorchDispatchMode):
    """Keeps each eager forward's arguments by name, counts the backwards, and fails on any of PyTorch's attention."""

    def __init__(self):
        super().__init__()
        self.forwards, self.backwards = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.clearhead.forward.default:
            defaults = {argument.name: argument.default_value for argument in func._schema.arguments}
            self.forwards.append(SimpleNamespace(**defaults | dict(zip(defaults, args, strict=False))))
        self.backwards += func is torch.ops.clearhead.backward.default
        assert "_scaled_dot_product" not in func.name()
        return func(*args, **(kwargs or {}))


@contextmanager
def profiled_passes():
    """Counts the passes of compiled code and of plain eager code, both of which a dispatch mode would change."""
    passes = SimpleNamespace()
    with torch.autograd.profiler.profile() as profile:
        yield passes
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    passes.forwards, passes.backwards = (_calls(events, name) for name in ("forward", "backward"))


def _calls(events, name):
    """An operator that passes through autograd is recorded again within itself."""
    calls = end = 0
    also = "_direct_inference" if name == "forward" else name
    for event in events:
        if (
            event.name() in (f"clearhead::{name}", f"clearhead::_direct_{name}", f"clearhead::{also}")
            and event.start_ns() >= end
        ):
            calls, end = calls + 1, event.end_ns()
    return calls


@contextmanager
def no_host_wait(device):
    """On the GPU, PyTorch raises at any wait."""
    if device != "cuda":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def assert_accurate(actual, unfused, exact):
    """The accuracy rule for lists of outputs and gradients, all held to the gradients' bound."""
    largest = max((x.abs().max().item() for x in exact if x.numel()), default=0)
    for index, (ours, theirs, right) in enumerate(zip(actual, unfused, exact, strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), index
        if ours.numel():
            allowance = (2 if ours.dtype.itemsize == 2 else 64) * torch.finfo(ours.dtype).eps * largest
            error, limit = (ours - right).abs().max().item(), 3 * (theirs - right).abs().max().item() + allowance
            assert error <= limit, f"result {index}: error {error:.3g} exceeds {limit:.3g}"
