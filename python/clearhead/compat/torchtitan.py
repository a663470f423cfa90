"""Clearhead as torchtitan's inner attention: `--override clearhead.compat.torchtitan.attention`."""

import abc
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import spmd_types as spmd
from torch import Tensor
from torchtitan.config import Configurable, derive, override
from torchtitan.distributed.batch_invariant import is_in_batch_invariant_mode
from torchtitan.models.common import attention as stock
from torchtitan.models.common.attention import cp_attention

import clearhead
from clearhead.compat._translate import length_hint
from clearhead.compat.flex import AuxOutput
from clearhead.compat.flex._arguments import check_kernel_options, mask_of, refuse_score_mod

__all__ = ["FlexInnerAttention", "UlyssesVarlenInnerAttention", "VarlenInnerAttention", "attention"]

_TOKENS = ("dp", "cp")  # the mesh axes that shard them
_BY_TOKEN, _BY_HEAD = spmd.PartitionSpec(_TOKENS, "tp", None), spmd.PartitionSpec("tp", _TOKENS)


@spmd.no_typecheck(out_types=(_BY_TOKEN, _BY_HEAD))
def _out_and_lse(q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> Any:
    return clearhead.attention(q, k, v, layout="thd", return_lse=True, **keywords)


@spmd.no_typecheck(out_types=(_BY_TOKEN, _BY_HEAD, spmd.PartitionSpec("tp")))
def _under_block_mask(q: Tensor, k: Tensor, v: Tensor, block_mask: Any, scale: float | None, with_max: bool) -> Any:
    mask = mask_of(block_mask, 1, q.shape[1])
    out, lse, *largest = clearhead.attention(
        q[None], k[None], v[None], layout="bshd", mask=mask, scale=scale, return_lse=True, return_max_logit=with_max
    )
    return out.squeeze(0), lse.squeeze(0), largest[0] if with_max else lse.new_empty(q.shape[1])


class VarlenInnerAttention(stock.VarlenInnerAttention):
    """A subclass, because models choose their attention metadata by the class of its config."""

    @dataclass(kw_only=True, slots=True)
    class Config(stock.VarlenInnerAttention.Config):
        pass

    def __init__(self, config: Config) -> None:
        stock.InnerAttention.__init__(self)  # the stock constructor would load FlashAttention
        self.window_size = config.window_size

    def forward(
        self,
        q_THK: Tensor,  # torchtitan's sharding rules find the inputs by these names
        k_THK: Tensor,
        v_THV: Tensor,
        *,
        attention_metadata: Any,
        scale: float | None = None,
        enable_gqa: bool = False,
        out_transform: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Grouped heads follow from the shapes, whatever enable_gqa is."""
        if not isinstance(attention_metadata, stock.VarlenAttentionMetadata):
            raise TypeError(
                f"clearhead: attention_metadata is of type {type(attention_metadata).__name__}. "
                "Pass a VarlenAttentionMetadata."
            )
        cu_seq_q, cu_seq_k, max_q, max_k = attention_metadata
        left, right = self.window_size
        out, lse = _out_and_lse(
            q_THK.to(v_THV.dtype),  # a norm or rotation may have widened them
            k_THK.to(v_THV.dtype),
            v_THV,
            cu_seqlens_q=cu_seq_q,
            cu_seqlens_kv=None if cu_seq_k is cu_seq_q else cu_seq_k,
            causal=right == 0,
            window=(left, -1 if right == 0 else right),
            scale=scale,
            deterministic=is_in_batch_invariant_mode() or None,
            max_seqlen_hint=length_hint(queries=max_q, keys=max_k),
        )
        result: Tensor = out.to(q_THK.dtype)
        return result if out_transform is None else out_transform(result, lse.T)


class UlyssesVarlenInnerAttention(cp_attention.UlyssesVarlenInnerAttention, VarlenInnerAttention):
    """torchtitan's head all-to-all around Clearhead's attention."""

    @dataclass(kw_only=True, slots=True)
    class Config(cp_attention.UlyssesVarlenInnerAttention.Config, VarlenInnerAttention.Config):
        pass


class FlexInnerAttention(stock.FlexInnerAttention):
    """Takes the BlockMask that the stock module would get."""

    @dataclass(kw_only=True, slots=True)
    class Config(stock.FlexInnerAttention.Config):
        pass

    def forward(
        self,
        q_THK: Tensor,
        k_THK: Tensor,
        v_THV: Tensor,
        *,
        attention_metadata: Any,
        score_mod: Any = None,
        scale: float | None = None,
        enable_gqa: bool = False,
        out_transform: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> Tensor:
        if is_in_batch_invariant_mode():  # which Clearhead does not promise under a mask
            keywords = {"attention_metadata": attention_metadata, "score_mod": score_mod, "scale": scale}
            kept: Tensor = super().forward(
                q_THK, k_THK, v_THV, enable_gqa=enable_gqa, out_transform=out_transform, **keywords
            )
            return kept
        refuse_score_mod(score_mod)
        check_kernel_options(self.kernel_options)
        if attention_metadata is None:
            raise TypeError("clearhead: attention_metadata is None. Pass a BlockMask.")
        wanted = self._get_aux_request(return_lse=out_transform is not None)
        if wanted.max_scores and not _only_takes_the_largest(type(self)):
            raise ValueError(
                f"clearhead: {type(self).__name__} asks for each query's max_scores, which is not supported. Keep the "
                "stock module for it."
            )
        out, lse, largest = _under_block_mask(q_THK, k_THK, v_THV, attention_metadata, scale, wanted.max_scores)
        self._process_aux(
            AuxOutput(lse[None] if wanted.lse else None, largest[None, :, None] if wanted.max_scores else None)
        )
        result: Tensor = out if out_transform is None else out_transform(out, lse.T)
        return result


def _only_takes_the_largest(kind: Any) -> bool:
    """Kimi's QK clipping reduces the queries' largest scores to each head's, which is the one that we have."""
    return bool(kind._process_aux.__module__ == "torchtitan.models.kimi_k2_7.qk_clip")


@functools.cache
def _on_our_flex(kind: Any) -> Any:
    """A subclass in which our forward takes the place of the stock one, below all that `kind` adds to it."""
    if issubclass(kind, FlexInnerAttention):
        return kind
    if kind is stock.FlexInnerAttention:
        return FlexInnerAttention
    names = {"__module__": __name__, "__qualname__": f"{kind.__name__}.Config"}
    config: Any = dataclass(kw_only=True, slots=True)(type("Config", (kind.Config, FlexInnerAttention.Config), names))
    return type(kind)(kind.__name__, (kind, FlexInnerAttention), {"__module__": __name__, "Config": config})


class _Replaced(Configurable.Config, metaclass=abc.ABCMeta):
    """An override has one target, and the common base of these two would claim linear attention as well."""


_Replaced.register(stock.VarlenInnerAttention.Config)
_Replaced.register(stock.FlexInnerAttention.Config)


@override(target=_Replaced, description="Clearhead's attention")
def attention(config: Any) -> Any:
    """Replaces every varlen and flex attention of a model, and keeps its window, mask and sharding."""
    if isinstance(config, stock.FlexInnerAttention.Config):
        return derive(config, _on_our_flex(config._owner).Config)
    for replaced, ours in (
        (stock.VarlenInnerAttention, VarlenInnerAttention),
        (cp_attention.UlyssesVarlenInnerAttention, UlyssesVarlenInnerAttention),
    ):
        if type(config) in (replaced.Config, ours.Config):
            return derive(config, ours.Config)
    raise ValueError(
        f"clearhead: {type(config).__qualname__} extends VarlenInnerAttention, and replacing it would lose what it "
        "adds. Derive it from clearhead.compat.torchtitan.VarlenInnerAttention instead."
    )
