"""Keeps some multiprocessors busy, as a collective that waits for another rank does."""

import contextlib

import torch
import triton
import triton.language as tl

PATIENCE = 20_000_000  # polls: some seconds


@triton.jit
def _hold(arrived, release, gave_up, patience):
    tl.atomic_add(arrived, 1)
    polls = 0
    while (tl.atomic_add(release, 0) == 0) & (polls < patience):
        polls += 1
    tl.atomic_add(gave_up, (polls == patience).to(tl.int32))


@contextlib.contextmanager
def holding_multiprocessors(blocks):
    """The blocks leave once the current stream has finished the body. Fails if it could not finish beside them."""
    arrived, release, gave_up = (torch.zeros(1, dtype=torch.int32, device="cuda") for _ in range(3))
    release.fill_(1).fill_(0)  # loading a kernel may wait for the others, so do it now
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        _hold[(blocks,)](arrived, release, gave_up, PATIENCE, num_warps=32)
    while arrived.item() < blocks:
        pass
    try:
        yield
    finally:
        release.fill_(1)
        torch.cuda.synchronize()
    assert gave_up.item() == 0
