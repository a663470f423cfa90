"""A BlockMask in compiled code, where `mask_mod` and the tensors that it reads belong to the graph.

As in FlexAttention's own kernels, each call evaluates the function in the partial tiles. Only their number has to reach
the host, and that is kept for each BlockMask.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_mask, noop_mask
from torch.nn.functional import pad
from torch.utils.weak import WeakIdKeyDictionary

from clearhead import Mask
from clearhead._call import ambient
from clearhead._call.operators import library
from clearhead._call.torch_private import allocate_size, assert_async, version_of
from clearhead._masks.lists import TILE, WHOLE
from clearhead._masks.tiles import HIDDEN, PENDING, MaskMod, as_lists, evaluate, tiles_of
from clearhead.compat.flex._block_lists import block_lists, for_each_that_differs

_LEAST_TILES = 2  # the compiler treats sizes of 0 and 1 apart


class _Count(NamedTuple):
    tiles: int
    facts: object
    run: int


_counts = WeakIdKeyDictionary()  # by a BlockMask's first list
_runs = 0


def _begin_run() -> bool:
    global _runs
    _runs += 1
    return True


_run_begins = ambient.for_compiled_code(_begin_run)


def _pending_tiles(pending: Tensor, lists: list[Tensor], sides: list[int]) -> Tensor:
    """The flat indices of the pending tiles, and then zeros. `lists` and `sides` are what they follow from."""
    room = _kept_room(pending, lists, sides) if lists else _room(pending)
    return torch.nonzero_static(pending.flatten(), size=room, fill_value=0).flatten()


def _room(pending: Tensor) -> int:
    return max(int(pending.sum()), _LEAST_TILES)


def _kept_room(pending: Tensor, lists: list[Tensor], sides: list[int]) -> int:
    versions = [version_of(x) for x in lists]
    facts = [id(x) for x in lists], versions, pending.shape, sides
    count = _counts.get(lists[0])
    # Inductor reuses its own tensors within a run and notes no write. One that has outlived a run is the caller's.
    if count is not None and count.facts == facts and None not in versions and count.run != _runs:
        assert_async(pending.sum() <= count.tiles, "clearhead: block_mask's lists were overwritten. Make a new one.")
    else:
        count = _counts[lists[0]] = _Count(_room(pending), facts, _runs)
    return int(count.tiles)


def _traced(pending: Any, lists: list[Tensor], sides: list[int]) -> Any:
    """The public way to make such a size would break the graph, unless fullgraph=True is set."""
    return pending.new_empty(allocate_size(pending.fake_mode.shape_env, _LEAST_TILES), dtype=torch.int64)


library.define(
    "_pending_tiles(Tensor pending, Tensor[] lists, SymInt[] sides) -> Tensor", tags=torch.Tag.cudagraph_unsafe
)
library.impl("_pending_tiles", _pending_tiles, "CompositeExplicitAutograd")
torch.library.register_fake("clearhead::_pending_tiles", _traced, lib=library)


def _settled(mask_mod: MaskMod, states: Tensor, sizes: tuple[int, int], tiles: Tensor) -> Mask:
    """`tiles` starts with the flat indices of the pending ones among `states`."""
    pending = states == PENDING
    bits, inside = evaluate(mask_mod, states.shape, sizes, tiles)
    numbers = (pending.flatten().cumsum(0) - 1).clamp(min=0).view(states.shape)
    settled = torch.where((bits == inside).all(1)[numbers], WHOLE, numbers.int())
    return Mask(as_lists(torch.where(pending, settled, states), states.shape[-1] + 1, bits.view(-1, TILE, 2)), sizes)


def lowered_in_graph(block_mask: BlockMask, batch: int, heads: int) -> Mask:
    sizes = block_mask.seq_lengths[0], block_mask.seq_lengths[1]
    mask_mod, states = tiles_of(for_each_that_differs(block_mask, batch, heads))
    pending = states == PENDING
    if mask_mod is noop_mask or states.numel() == 0:
        patterns = states.new_zeros(_LEAST_TILES, TILE, 2, dtype=torch.int64)
        return Mask(as_lists(states.masked_fill(pending, WHOLE), states.shape[-1] + 1, patterns), sizes)
    assert _run_begins.value  # its guard counts the runs
    tiles = torch.ops.clearhead._pending_tiles(pending, block_lists(block_mask), [*block_mask.BLOCK_SIZE, *sizes])
    return _settled(mask_mod, states, sizes, tiles)


def function_in_graph(mask_mod: MaskMod, batch: int, queries: int, keys: int, device: torch.device) -> Mask:
    """Mask.from_function, for one head. Inductor fuses the function into the sums, and stores none of its values."""
    seen = pad(create_mask(mask_mod, batch, 1, queries, keys, device), (0, -keys % TILE, 0, -queries % TILE))
    counts = seen.unflatten(3, (-1, TILE)).unflatten(2, (-1, TILE)).sum((3, 5), dtype=torch.int32)
    states = torch.where(counts == 0, HIDDEN, torch.where(counts == TILE * TILE, WHOLE, PENDING)).int()
    tiles = torch.ops.clearhead._pending_tiles(states == PENDING, [], [])
    return _settled(mask_mod, states, (queries, keys), tiles)
