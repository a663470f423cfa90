"""The Mask class."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from clearhead._call import torch_private
from clearhead._call.types import integer, wrong_type
from clearhead._masks.lists import Lists, clamped_ranges, lists_in, sees, sorted_blocks
from clearhead._masks.picture import guessed_sizes, picture
from clearhead._masks.tiles import MaskMod, lower_block_mask, lower_function

_NARROW_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.uint16, torch.uint32)


class Mask:
    """Which keys each query sees, in a form that the fused kernels read. Build it with one of the `from_` methods.

    It holds its own copy of what it was given, so one serves all layers and both passes. It means what `to_dense`
    gives, and intersects with every other restriction. Its batch b may be 1, and its h may be 1, the number of key
    heads or the number of query heads.
    """

    __module__ = "clearhead"  # pickles name it, also inside exported programs

    def __init__(self, lists: Lists, sizes: tuple[int, int] | None = None) -> None:
        if not isinstance(lists, Lists):
            raise TypeError("clearhead: build a Mask with from_ranges, from_indices, from_function or from_block_mask.")
        # An exported program finds each tensor as an attribute.
        self._ranges, self._blocks, self._cuts, self._patterns, self._block_queries, self._block_keys = lists
        self._sizes = sizes  # the queries and keys, where the lists' shape does not tell what it was made for

    @property
    def _lists(self) -> Lists:
        return Lists(self._ranges, self._blocks, self._cuts, self._patterns, self._block_queries, self._block_keys)

    @staticmethod
    def from_ranges(ranges: Tensor) -> Mask:
        """Key j is seen by the queries in any of its n half-open ranges. It never waits for the GPU.

        Args:
            ranges: Integers [b, h, keys, n, 2], with n from 1 to 4. They may be empty, overlap or reach outside. For
                "thd" they are [h, keys, n, 2] and count rows of the packed q; sequences still stay apart.
        """
        ranges = _integers("ranges", ranges)
        if ranges.dim() not in (4, 5) or ranges.shape[-1] != 2 or not 1 <= ranges.shape[-2] <= 4:
            raise ValueError(
                f"clearhead: ranges has shape {list(ranges.shape)}. Give it [batch, heads, keys, n, 2], or "
                "[heads, keys, n, 2] for layout 'thd', with n from 1 to 4. The batch and the heads may be 1."
            )
        return Mask(Lists(ranges=clamped_ranges(ranges)))

    @staticmethod
    def from_indices(indices: Tensor, block: Sequence[int] = (1, 1)) -> Mask:
        """Each block of queries lists the blocks of keys that it sees. It never waits for the GPU.

        Args:
            indices: Integers [b, h, ceil(queries / bq), n], or [h, queries, n] for "thd", counted from the sequence's
                first key, in any order. A negative entry, or one past the keys, is no block. A repeat counts once.
            block: (bq, bk), the queries and the keys in a block. "thd" needs bq = 1.
        """
        indices = _integers("indices", indices)
        if not isinstance(block, tuple | list) or len(block) != 2:
            raise wrong_type("block", block, "a pair (queries, keys), such as (1, 1) for each query's top-k keys")
        block_queries, block_keys = _count("block[0]", block[0], 1), _count("block[1]", block[1], 1)
        if indices.dim() not in (3, 4):
            raise ValueError(
                f"clearhead: indices has shape {list(indices.shape)}. Give it [batch, heads, blocks of queries, n], or "
                "[heads, queries, n] for layout 'thd'. The batch and the heads may be 1."
            )
        if indices.dim() == 3 and block_queries != 1:
            raise ValueError(
                f"clearhead: block is {tuple(block)}, but indices of shape {list(indices.shape)} are for layout 'thd', "
                f"which needs a list for each query. Use block=(1, {block_keys}), or give indices a batch dimension."
            )
        return Mask(Lists(blocks=sorted_blocks(indices), block_queries=block_queries, block_keys=block_keys))

    @staticmethod
    def from_function(
        mask_mod: MaskMod,
        batch: int | None,
        heads: int | None,
        queries: int,
        keys: int,
        device: torch.device | str | int | None = None,
    ) -> Mask:
        """From FlexAttention's mask_mod(b, h, q, k), with the arguments of its create_block_mask. Not for "thd".

        Args:
            mask_mod: True where query q sees key k.
            batch, heads: None if the function does not depend on that argument.
            queries, keys: The lengths of q and k.
            device: Defaults to the current GPU, or to the CPU if there is none.
        """
        _check_mask_mod(mask_mod)
        batch, heads = (1 if batch is None else _count("batch", batch), 1 if heads is None else _count("heads", heads))
        sizes = _count("queries", queries), _count("keys", keys)
        if device is None:
            device = "cuda" if torch.cuda.is_available() else "cpu"
        return _of_tiles(lower_function, (mask_mod, batch, heads, *sizes, device), sizes)

    @staticmethod
    def from_block_mask(block_mask: Any) -> Mask:
        """From FlexAttention's BlockMask: its full blocks, and its mask_mod inside its partial ones. Not for "thd"."""
        from torch.nn.attention.flex_attention import BlockMask  # it imports the compiler

        if not isinstance(block_mask, BlockMask):
            raise wrong_type("block_mask", block_mask, "a BlockMask of torch.nn.attention.flex_attention")
        queries, keys = block_mask.seq_lengths
        return _of_tiles(lower_block_mask, (block_mask,), (queries, keys))

    @property
    def device(self) -> torch.device:
        return self._lists.main().device

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""
        return sum(x.nbytes for x in self._lists if isinstance(x, Tensor))

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Mask:
        """The same mask on that device."""
        if not isinstance(device, torch.device | str | int):
            raise wrong_type("device", device, "a device; a Mask has no dtype")
        moved = [x.to(device, non_blocking=non_blocking) if isinstance(x, Tensor) else x for x in self._lists]
        return Mask(_free_to_vary(Lists._make(moved)), self._sizes)

    def to_dense(self, queries: int, keys: int) -> Tensor:
        """Booleans [b or 1, h or 1, queries, keys], for tests and pictures.

        For "thd", the columns of a mask from indices count from the first key of each query's own sequence.
        """
        queries, keys = _count("queries", queries), _count("keys", keys)
        lists, count = self._lists, self._lists.outer_shape()[-1]
        if self._sizes is not None:
            fits = self._sizes == (queries, keys)
        else:
            fits = count == (-(-queries // lists.block_queries) if lists.ranges is None else keys)
        if not fits:
            raise ValueError(
                f"clearhead: the mask was made for {self._made_for()}, but to_dense is asked for {queries} queries "
                f"and {keys} keys. Pass the sizes of the call that it is for."
            )
        return sees(lists, torch.arange(queries, device=self.device), torch.arange(keys, device=self.device))

    def _made_for(self) -> str:
        lists, count = self._lists, self._lists.outer_shape()[-1]
        if self._sizes is not None:
            return f"{self._sizes[0]} queries and {self._sizes[1]} keys"
        if lists.ranges is not None:
            return f"{count} keys"
        return f"{count} queries" if lists.block_queries == 1 else f"{count} blocks of {lists.block_queries} queries"

    def __repr__(self) -> str:
        lists = self._lists
        *batch, heads, _ = lists.outer_shape()
        if lists.ranges is not None:
            kind = f"ranges, n={lists.ranges.shape[-2]}"
        elif lists.cuts is None:
            kind = f"indices, n={lists.main().shape[-1]}, block=({lists.block_queries}, {lists.block_keys})"
        else:
            kind = "tiles"
        sharing = f"b={batch[0]}" if batch else "'thd'"
        return f"Mask({kind}, for {self._made_for()}, {sharing}, h={heads}, on {self.device})"

    def __str__(self) -> str:
        """With a picture, and the shares of whole, cut and hidden tiles. It waits for the GPU."""
        main = self._lists.main()
        if main.is_meta or type(main) is not Tensor:  # it has no values
            return repr(self)
        return "\n".join([repr(self), *picture(self._lists, *(self._sizes or guessed_sizes(self._lists)))])

    def __getstate__(self) -> dict[str, Any]:
        """Users store this, so its keys stay."""
        return {**self._lists._asdict(), "sizes": self._sizes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Mask.__init__(self, _free_to_vary(Lists._make(state[name] for name in Lists._fields)), state["sizes"])


def _free_to_vary(lists: Lists) -> Lists:
    """Tells the compiler which sizes of a mask of tiles follow from its values, so that the next needs no compiling."""
    if lists.cuts is not None and not torch.compiler.is_compiling() and torch_private.is_compiler_imported():
        for tensor, dim in ((lists.blocks, 3), (lists.cuts, 3), (lists.patterns, 0)):
            torch_private.maybe_mark_dynamic(tensor, dim)
    return lists


def _of_tiles(lower: Callable[..., Lists], arguments: tuple[Any, ...], sizes: tuple[int, int]) -> Mask:
    if torch.compiler.is_dynamo_compiling() and _of_tiles_uncompiled:  # its loops depend on values
        return _of_tiles_uncompiled(lower, arguments, sizes)  # type: ignore[no-any-return]
    return Mask(_free_to_vary(lower(*arguments)), sizes)


_of_tiles_uncompiled = torch_private.never_compiled(_of_tiles) if torch_private.has("never_compiled") else None


def _integers(name: str, tensor: Any) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise wrong_type(name, tensor, "a torch.Tensor of integers")
    if hasattr(tensor, "device_mesh"):
        raise TypeError(f"clearhead: {name} is a DTensor. Build the mask from {name}.full_tensor() on every rank.")
    if tensor.dtype in _NARROW_INTEGERS:
        return tensor.long()
    if tensor.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"clearhead: {name} has dtype {tensor.dtype}. Convert it to int32 or int64.")
    return tensor


def _check_mask_mod(mask_mod: Any) -> None:
    if not callable(mask_mod):
        raise wrong_type("mask_mod", mask_mod, "a function of (b, h, q, k)")
    signature = inspect.signature(mask_mod)
    try:
        signature.bind(*"bhqk")
    except TypeError:
        raise TypeError(
            f"clearhead: mask_mod takes {signature}. Pass a function of (b, h, q, k); a score_mod is no mask."
        ) from None


def _count(name: str, value: Any, least: int = 0) -> int:
    count: int = integer(name, value)
    if count < least:
        raise ValueError(f"clearhead: {name} is {value}. Use {least} or more.")
    return count


def lists_of(mask: Mask) -> Lists:
    return mask._lists


def mask_in(arguments: Mapping[str, Any]) -> Tensor | Mask | None:
    """The `mask` keyword that gives these rows again."""
    lists = lists_in(arguments)
    return arguments.get("mask") if lists is None else Mask(lists)


def with_lists(mask: Mask, lists: Lists) -> Mask:
    """For the same queries and keys."""
    return Mask(lists, mask._sizes)


def check_sizes(mask: Mask, arguments: Mapping[str, Any], ranks: int = 1) -> None:
    """Those that a mask of tiles was made for. The operator checks all that the lists' shapes tell.

    q and k hold the tokens of one of `ranks`.
    """
    q, k, layout = arguments["q"], arguments["k"], arguments["layout"]
    if mask._sizes is None or layout not in ("bshd", "sbhd", "bhsd") or q.dim() != 4 or k.dim() != 4:
        return
    if arguments["page_table"] is not None:  # the operator refuses it
        return
    queries, keys = q.shape[layout.index("s")] * ranks, k.shape[layout.index("s")] * ranks
    if mask._sizes[0] != queries or mask._sizes[1] != keys:
        raise ValueError(
            f"clearhead: mask was made for {mask._sizes[0]} queries and {mask._sizes[1]} keys, but q has {queries} and "
            f"k has {keys} in layout '{layout}'. Build it for this call."
        )
