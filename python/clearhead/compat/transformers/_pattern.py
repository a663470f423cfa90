"""A mask that describes who sees whom, and so needs no queries-by-keys tensor."""

from typing import Any

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from clearhead import Mask
from clearhead._call.torch_private import are_functorch_transforms_active, tree_map_only
from clearhead._masks.lists import sees
from clearhead._masks.mask import lists_of
from clearhead.compat.transformers._documents import Documents

Shape = tuple[int, int, int, int]

_ROWS_AT_ONCE = 1024


class Pattern:
    """Stands in for a 4-D mask on its way from the model to the attention layers, as flex attention's BlockMask does.

    A model that computes with it gets the floats that eager attention would have.

    Attributes:
        shape: The batch, 1, the queries and the keys that it was made for.
        causal, window, chunk, mask, lengths_kv: Attention's arguments.
        indices: The keys that each query has picked, [batch, 1 or heads, queries, n]. Those outside are none.
        is_dense: The mask or the indices speak of each query, and are all there is. Otherwise the mask has one boolean
            for each key.
        before_appending, appended: Set in place of all these if the model has joined floats to a pattern's last keys.
        documents: None also where the host could see that nothing is packed.
        is_numbered: The caller gave positions or boundaries.
        is_settled: It accounts for all that the caller gave, so the layers need not look.
    """

    ndim = 4  # tells generate that the mask is ready

    def __init__(
        self,
        shape: Shape,
        dtype: torch.dtype,
        device: torch.device,
        causal: bool,
        window: tuple[int, int] | None = None,
        chunk: int | None = None,
    ) -> None:
        self.shape, self.dtype, self.device = shape, dtype, device
        self.causal, self.window, self.chunk = causal, window, chunk
        self.mask: Tensor | Mask | None = None
        self.indices: Tensor | None = None
        self.before_appending: Pattern | None = None
        self.appended: Tensor | None = None
        self.lengths_kv: Tensor | None = None
        self.documents: Documents | None = None
        self.is_dense = self.is_numbered = self.is_settled = False
        self._floats: Tensor | None = None

    @property
    def has_diagonal(self) -> bool:
        return self.causal or self.window is not None

    def booleans(self) -> Tensor:
        batch, _, queries, keys = self.shape
        key = torch.arange(keys, device=self.device)
        end = keys if self.lengths_kv is None else self.lengths_kv.view(-1, 1, 1, 1)
        query = torch.arange(queries, device=self.device)[:, None] + (end - queries)
        keep = key <= query if self.causal else key < end
        if self.window is not None:
            keep = keep & (key >= query - self.window[0]) & (key <= query + self.window[1])
        if self.chunk is not None:
            keep = keep & (key // self.chunk == query // self.chunk)
        if self.mask is not None:
            keep = keep & self.mask_rows(0)
        if self.indices is not None:
            places = self.indices.long().where((self.indices >= 0) & (self.indices < keys), keys)
            keep = keep & keep.new_zeros(*places.shape[:-1], keys + 1).scatter(-1, places, True)[..., :keys]
        if self.documents is not None:
            keep = keep & self.documents.as_mask(batch, queries, keys, self.device)
        return keep.expand(self.shape)

    def mask_rows(self, first: int) -> Tensor:
        """The booleans of `mask` from this query on."""
        assert self.mask is not None
        if isinstance(self.mask, Tensor):
            return self.mask[..., first:, :] if first and self.mask.shape[-2] > 1 else self.mask
        queries, keys = (torch.arange(size, device=self.device) for size in self.shape[2:])
        return torch.cat([sees(lists_of(self.mask), part, keys) for part in queries[first:].split(_ROWS_AT_ONCE)], 2)

    def only_allowed(self, indices: Tensor, documents: Documents | None, keys: int) -> Tensor:
        """Lists of keys, with -1 for those that the mask or these documents hide."""
        if self.mask is None and documents is None:
            return indices
        batch, queries = max(self.shape[0], indices.shape[0]), indices.shape[2]
        rows = torch.arange(batch, device=indices.device).view(-1, 1, 1, 1)
        places, allowed = indices.clamp(0, keys - 1).long(), (indices >= 0) & (indices < keys)
        if self.mask is not None:
            seen = self.mask_rows(0)
            seen = seen[(None,) * (4 - seen.dim())]
            if 1 != places.shape[1] < seen.shape[1]:
                places, allowed, indices = (
                    x.repeat_interleave(seen.shape[1] // x.shape[1], 1) for x in (places, allowed, indices)
                )
            outer = batch, max(seen.shape[1], places.shape[1]), queries
            allowed = allowed & seen.expand(*outer, keys).gather(3, places.expand(*outer, -1))
        if documents is not None:
            of_queries, of_keys = documents.of_tokens(batch, queries, keys, indices.device)
            allowed = allowed & (of_queries[:, None, :, None] == of_keys[rows, places])
        return indices.where(allowed, -1)

    def floats(self) -> Tensor:
        if self._floats is None and self.before_appending is not None and self.appended is not None:
            self._floats = torch.cat([self.before_appending.floats(), self.appended], -1)
        if self._floats is None:
            zero = torch.zeros((), dtype=self.dtype, device=self.device)
            self._floats = torch.where(self.booleans(), zero, torch.finfo(self.dtype).min)
        return self._floats

    def as_edited(self) -> "Pattern | Tensor":
        """The floats, if the model may have written to them."""
        x = self._floats
        return x if x is not None and (torch.compiler.is_compiling() or x.is_inference() or x._version) else self

    def to(self, *args: Any, **kwargs: Any) -> "Pattern | Tensor":
        """Stays a Pattern for a model whose layers are on several devices."""
        device = args[0] if args else kwargs.get("device")
        only_moves = isinstance(device, torch.device | str | int) and len(args) < 2 and "dtype" not in kwargs
        if not only_moves or self.as_edited() is not self or self.appended is not None:
            return self.floats().to(*args, **kwargs)  # type: ignore[no-any-return]
        moved, non_blocking = self._copy(self.shape), kwargs.get("non_blocking", False)
        moved.device = torch.device(device)  # type: ignore[arg-type]
        moved.mask, moved.indices, moved.lengths_kv, moved.documents = (  # type: ignore[assignment]
            None if x is None else x.to(moved.device, non_blocking=non_blocking)
            for x in (self.mask, self.indices, self.lengths_kv, self.documents)
        )
        return moved

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return torch.Size(self.shape) if dim is None else self.shape[dim]

    def __getitem__(self, index: Any) -> "Pattern | Tensor":
        """Stays a Pattern for the last queries, which Gemma 4 keeps for the layers that share a cache."""
        batch, _, queries, keys = self.shape
        if (
            self.as_edited() is self
            and self.indices is None
            and self.appended is None
            and isinstance(index, tuple)
            and len(index) == 4
            and all(isinstance(x, slice) for x in index)
        ):
            rows = index[2]
            whole = all(x.start is None and x.stop is None and x.step is None for x in (*index[:2], index[3]))
            if whole and rows.stop is None and rows.step is None and isinstance(rows.start, int) and rows.start <= 0:
                last = self._copy((batch, 1, min(-rows.start, queries) if rows.start else queries, keys))
                if self.mask is not None and last.shape[2] != queries:
                    last.mask = self.mask_rows(queries - last.shape[2])
                return last
        return self.floats()[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.floats(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.cat and (joined := _joined(*args, **(kwargs or {}))) is not None:
            return joined
        args, kwargs = tree_map_only(Pattern, Pattern.floats, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _copy(self, shape: Shape) -> "Pattern":
        copy = Pattern(shape, self.dtype, self.device, self.causal, self.window, self.chunk)
        copy.mask, copy.lengths_kv, copy.documents = self.mask, self.lengths_kv, self.documents
        copy.indices = self.indices
        copy.is_dense, copy.is_numbered, copy.is_settled = self.is_dense, self.is_numbered, self.is_settled
        return copy


def _joined(tensors: Any, dim: int = 0, **others: Any) -> Pattern | None:
    """For torch.cat([pattern, floats], -1), where that adds keys to a window's in a call that may wait."""
    if others or len(tensors) != 2 or dim not in (-1, 3) or not isinstance(tensors[1], Tensor):
        return None
    pattern, appended = tensors
    is_plain = pattern.window is not None and pattern.as_edited() is pattern and pattern.shape[2] > 1
    fits = appended.shape[:-1] == pattern.shape[:-1] and appended.dtype == pattern.dtype and not appended.requires_grad
    if not is_plain or not fits or is_tracing(appended) or are_functorch_transforms_active():
        return None
    batch, heads, queries, keys = pattern.shape
    joined = Pattern((batch, heads, queries, keys + appended.shape[-1]), pattern.dtype, pattern.device, causal=False)
    joined.before_appending, joined.appended = pattern, appended
    return joined


def _on_floats(operator: str) -> Any:
    return lambda pattern, *others: getattr(pattern.floats(), operator)(*others)


# Python looks for operators on the class. Left out, `mask == 0` would be a plain False.
for _operator in (
    "add",
    "radd",
    "sub",
    "rsub",
    "mul",
    "rmul",
    "truediv",
    "neg",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
    "setitem",
):
    setattr(Pattern, f"__{_operator}__", _on_floats(f"__{_operator}__"))
