"""Attention on DTensors that are sharded by head or by batch, which needs no communication."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from clearhead._call.table import OPTIONAL_TENSORS
from clearhead._masks.mask import Mask, lists_of, with_lists
from clearhead.parallel._problem import check_dimensions

# The dimensions of each optional tensor, counted from its last. Only "b" and "h" matter.
_AXES = {
    "cu_seqlens_q": "",
    "cu_seqlens_kv": "",
    "seed": "",
    "lengths_q": "b",
    "lengths_kv": "b",
    "sinks": "h",
    "alibi_slopes": "bh",
    "mask": "bhqk",
    "bias": "bhqk",
}
_WORDS = {"b": "sequences", "h": "heads"}


class _Sharding:
    """How q lies on its mesh. Everything else is brought to lie the same way."""

    def __init__(self, q: DTensor, layout: str) -> None:
        self.mesh = q.device_mesh
        self.sizes = {axis: q.shape[index] for index, axis in enumerate(layout)}
        self.split_axes: list[str | None] = []  # for each dimension of the mesh
        self.shards, self.index = {"b": 1, "h": 1}, {"b": 0, "h": 0}
        for mesh_dim, placement in enumerate(q.placements):
            axis = None
            if self.mesh.size(mesh_dim) > 1 and not (placement.is_replicate() or placement.is_partial()):
                axis = layout[placement.dim] if isinstance(placement, Shard) else "?"
                if axis not in ("b", "h"):
                    raise ValueError(
                        f"clearhead: q has placements {q.placements}, in layout '{layout}'. Shard it by head or by "
                        "batch only. To share out the tokens, pass each rank's to clearhead.parallel.attention."
                    )
                self.shards[axis] *= self.mesh.size(mesh_dim)
                self.index[axis] = self.index[axis] * self.mesh.size(mesh_dim) + self.mesh.get_local_rank(mesh_dim)
            self.split_axes.append(axis)
        for axis, shards in self.shards.items():
            if self.sizes.get(axis, 0) % shards != 0:
                raise ValueError(
                    f"clearhead: q has {self.sizes[axis]} {_WORDS[axis]} in {shards} shards, which are not equal. "
                    f"Shard it over a number of ranks that divides {self.sizes[axis]}."
                )

    def offset(self, axis: str) -> int:
        return self.index[axis] * (self.sizes.get(axis, 0) // self.shards[axis])

    def _placements(self, axes: str, otherwise: Placement) -> list[Placement]:
        """`otherwise` is for where q is split along an axis that this tensor lacks."""
        return [
            Replicate() if axis is None else Shard(axes.index(axis)) if axis in axes else otherwise
            for axis in self.split_axes
        ]

    def local(self, name: str, x: Tensor, axes: str) -> Tensor:
        """A plain tensor counts as the whole one, the same on every rank."""
        if not isinstance(x, DTensor):
            if all(axis is None or axis not in axes for axis in self.split_axes) and not x.requires_grad:
                return x
            x = DTensor.from_local(x, self.mesh, [Replicate()] * self.mesh.ndim, run_check=False)
        elif x.device_mesh != self.mesh:
            raise ValueError(f"clearhead: {name} is on {x.device_mesh}, but q is on {self.mesh}. Use one mesh.")
        placed = x.redistribute(self.mesh, self._placements(axes, Replicate()))
        return placed.to_local(grad_placements=self._placements(axes, Partial()))

    def local_option(self, name: str, x: Tensor) -> Tensor:
        if name not in _AXES:
            raise ValueError(f"clearhead: {name} does not go with DTensors. Call attention on the local tensors.")
        axes = ["-"] * x.dim()
        for dim in range(-min(x.dim(), len(_AXES[name])), 0):
            axis = _AXES[name][dim]
            if self.shards.get(axis, 1) == 1 or (x.shape[dim] == 1 and name in ("mask", "bias")):
                continue
            if x.shape[dim] != self.sizes[axis]:
                raise ValueError(
                    f"clearhead: {name} has shape {list(x.shape)}, but the whole q has {self.sizes[axis]} "
                    f"{_WORDS[axis]}. Beside a DTensor q, pass the whole {name} or a DTensor, not this rank's part."
                )
            axes[dim] = axis
        return self.local(name, x, "".join(axes))

    def local_keys(self, name: str, x: Tensor, layout: str) -> Tensor:
        """Where there are too few key heads to share out, each rank takes those that its queries read."""
        dim, shards = layout.index("h"), self.shards["h"]
        heads = x.shape[dim]
        if heads == 0 or self.sizes["h"] % heads != 0:
            raise ValueError(
                f"clearhead: q has {self.sizes['h']} heads, which is not a multiple of {name}'s {heads}. Give k and v "
                "a number of heads that divides q's, or check the layout."
            )
        if heads % shards == 0:
            return self.local(name, x, layout)
        repeats = shards // math.gcd(int(heads), shards)
        own = heads * repeats // shards
        repeated = self.local(name, x, layout.replace("h", "-")).repeat_interleave(repeats, dim)
        return repeated.narrow(dim, self.index["h"] * own, own)

    def local_mask(self, mask: Mask, key_heads: int) -> Mask:
        lists = lists_of(mask)
        *batch, heads, _ = lists.outer_shape()
        fitting = {"b": (1, self.sizes.get("b", 1)), "h": (1, key_heads, self.sizes["h"])}
        for axis, size in (("b", batch[0] if batch and "b" in self.sizes else 1), ("h", heads)):
            if size not in fitting[axis]:
                raise ValueError(
                    f"clearhead: mask was made for {size} {_WORDS[axis]}, but the whole q has {self.sizes[axis]}. "
                    "Beside a DTensor q, pass the whole mask, not this rank's part."
                )
        lists = lists.for_repeated_keys(key_heads, self.shards["h"] // math.gcd(int(key_heads), self.shards["h"]))
        for axis, shards in self.shards.items():
            if shards > 1:
                first, total = self.offset(axis), self.sizes[axis]
                lists = lists.share(axis, total, slice(first, first + total // shards))
        return with_lists(mask, lists)

    def whole(self, x: Tensor, axes: str) -> DTensor:
        return DTensor.from_local(x, self.mesh, self._placements(axes, Partial("max")), run_check=False)


def on_local_shards(attention: Callable[..., Any], q: Any, k: Any, v: Any, **keywords: Any) -> Any:
    """Calls `attention` on this rank's shards, with the offsets that give its part of the whole dropout mask."""
    layout = keywords["layout"]
    values = k if isinstance(v, int) else v  # which counts k's columns
    for name, x in (("k", k), ("v", values)):
        if not isinstance(x, DTensor):
            raise TypeError(f"clearhead: {name} is a {type(x).__name__}, but q is a DTensor. Pass three DTensors.")
    if keywords.get("page_table") is not None:
        raise ValueError("clearhead: page_table does not go with DTensors. Call attention on each rank's own cache.")
    check_dimensions(q, k, values, layout)
    sharding = _Sharding(q, layout)
    for name in OPTIONAL_TENSORS:
        if isinstance(keywords.get(name), Tensor):
            keywords[name] = sharding.local_option(name, keywords[name])
    keywords["head_offset"] = keywords.get("head_offset", 0) + sharding.offset("h")
    keywords["sequence_offset"] = keywords.get("sequence_offset", 0) + sharding.offset("b")

    queries, keys = sharding.local("q", q, layout), sharding.local_keys("k", k, layout)
    local = queries, keys, keys if v is k else v if isinstance(v, int) else sharding.local_keys("v", v, layout)
    if isinstance(keywords.get("mask"), Mask):
        keywords["mask"] = sharding.local_mask(keywords["mask"], k.shape[layout.index("h")])
    results = attention(*local, **keywords)
    if not isinstance(results, tuple):
        return sharding.whole(results, layout)
    axes = [layout, *["ht" if layout == "thd" else "bhs"] * bool(keywords.get("return_lse")), "h"]
    return tuple(sharding.whole(result, axes[index]) for index, result in enumerate(results))
