"""Attention in unfused PyTorch, written from the specification. It shares no code with the backends.

In float64 it gives the right answer, and in a call's own dtype it gives the error that the accuracy rule allows.
Sequences are padded to the longest and all scores are stored, so it suits small problems and samples of large ones.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from clearhead._masks.mask import Mask, lists_of

_GOLDEN = 0x9E3779B97F4A7C15
_LOW_WORD = 2**32 - 1


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def _splitmix(x: Tensor) -> Tensor:
    """SplitMix64's output function. int64 products wrap as uint64 ones do; only the shifts need their sign cut off."""

    def fold(x: Tensor, bits: int) -> Tensor:
        return x ^ ((x >> bits) & ((1 << 64 - bits) - 1))

    x = fold(x, 30) * _signed(0xBF58476D1CE4E5B9)
    x = fold(x, 27) * _signed(0x94D049BB133111EB)
    return fold(x, 31)


def dropout_keeps(seed: int, rate: float, sequences: Tensor, heads: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
    """The dropout mask [sequences, heads, queries, keys] at the given int64 indices."""
    step = _signed(_GOLDEN)
    origin = int(_splitmix(torch.tensor(_signed(seed + _GOLDEN))))

    def words(of_heads: Tensor, counters: Tensor) -> Tensor:
        streams = _splitmix(origin + step * ((sequences[:, None] << 32) | of_heads))
        return ((_splitmix(streams[..., None] + step * counters) >> 32) & _LOW_WORD) | 1

    query_words, key_words = words(heads, 2 * queries), words(heads.new_zeros(1), 2 * keys + 1)
    products: Tensor = (query_words[..., :, None] * key_words[..., None, :]).bitwise_and_(_LOW_WORD)
    return products > min(int(rate * 2**32), _LOW_WORD)


class _Side:
    """Moves the rows of one side between the caller's layout and [batch, heads, longest, columns]."""

    def __init__(self, like: Tensor, layout: str, starts: Tensor | None, lengths: Tensor | None) -> None:
        self.layout = layout
        if starts is not None:
            starts = starts.to(like.device, torch.int64)
            self.lengths = starts.diff() if lengths is None else lengths.to(like.device, torch.int64)
            longest = int(self.lengths.max()) if len(self.lengths) else 0
        else:
            batch, longest = like.shape[layout.index("b")], like.shape[layout.index("s")]
            whole = torch.full((batch,), longest, device=like.device)
            self.lengths = whole if lengths is None else lengths.to(whole)
        self.positions = torch.arange(longest, device=like.device)
        self.used = self.positions < self.lengths[:, None]
        if starts is not None:
            # Padding points at one extra row past the end.
            self.tokens = len(like)
            self.rows = torch.where(self.used, starts[:-1, None] + self.positions, self.tokens).flatten()

    def pad(self, x: Tensor) -> Tensor:
        if self.layout == "thd":
            x = torch.cat([x, x.new_zeros(1, *x.shape[1:])]).index_select(0, self.rows)
            return x.view(*self.used.shape, *x.shape[1:]).transpose(1, 2)
        return torch.where(self.used[:, None, :, None], x.permute([self.layout.index(axis) for axis in "bhsd"]), 0)

    def unpad(self, x: Tensor, unused: float = 0) -> Tensor:
        if self.layout == "thd":
            packed = x.new_full((self.tokens + 1, x.shape[1], x.shape[3]), unused)
            return packed.index_copy(0, self.rows, x.transpose(1, 2).flatten(0, 1))[:-1]
        return torch.where(self.used[:, None, :, None], x, unused).permute(["bhsd".index(a) for a in self.layout])

    def unpad_lse(self, x: Tensor) -> Tensor:
        if self.layout == "thd":
            return self.unpad(x, -math.inf)[..., 0].T
        return torch.where(self.used[:, None], x[..., 0], -math.inf)


class _PagedSide(_Side):
    """Gathers the keys of a cache. It only pads, since a cache gets no gradient."""

    def __init__(self, cache: Tensor, table: Tensor, lengths: Tensor | None) -> None:
        assert lengths is not None
        self.lengths = lengths.to(cache.device, torch.int64)
        self.positions = torch.arange(int(self.lengths.max()) if len(self.lengths) else 0, device=cache.device)
        self.used = self.positions < self.lengths[:, None]
        self.pages = torch.where(self.used, table.to(cache.device)[:, self.positions // cache.shape[1]], 0)

    def pad(self, x: Tensor) -> Tensor:
        return torch.where(self.used[..., None, None], x[self.pages, self.positions % x.shape[1]], 0).transpose(1, 2)


class Answer(NamedTuple):
    out: Tensor
    lse: Tensor
    max_logit: Tensor
    seen: Tensor  # bool [batch, heads, longest queries, longest keys]


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `clearhead.attention` that bear on the answer."""

    layout: str
    causal: bool = False
    window: tuple[int | None, int | None] | None = None
    chunk: int | None = None
    align: str = "bottom_right"
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_kv: Tensor | None = None
    lengths_q: Tensor | None = None
    lengths_kv: Tensor | None = None
    page_table: Tensor | None = None
    scale: float | None = None
    softcap: float | None = None
    mask: Tensor | Mask | None = None
    bias: Tensor | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    dropout: float = 0.0
    seed: int | Tensor = 0
    head_offset: int = 0
    sequence_offset: int = 0
    # Where each row of a dense q lies in its sequence, when q is a sample of rows. Use it with align="top_left".
    query_positions: Tensor | None = None
    diagonal_offset: int = 0  # moves a "top_left" diagonal, for such a sample from a "bottom_right" problem
    first_key: int = 0  # the position of k's first row, when k is a later part of its sequence

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> Options:
        others: tuple[str, ...] = ("deterministic", "backend", "return_lse", "return_max_logit", "max_seqlen_hint")
        others += ("placements", "spare_multiprocessors")  # see cutter.py
        return cls(**{name: value for name, value in keywords.items() if name not in others})

    def key_lengths(self) -> tuple[Tensor | None, Tensor | None]:
        """The keys' starts and used lengths, with their defaults."""
        if self.layout == "thd" and self.cu_seqlens_kv is None:
            return self.cu_seqlens_q, self.lengths_q if self.lengths_kv is None else self.lengths_kv
        return self.cu_seqlens_kv, self.lengths_kv


class Oracle:
    """What a call's shapes and options fix. It can then be evaluated in any precision."""

    def __init__(self, q: Tensor, k: Tensor, options: Options) -> None:
        self.options = options
        self.queries = _Side(q, options.layout, options.cu_seqlens_q, options.lengths_q)
        if options.page_table is None:
            self.keys = _Side(k, options.layout, *options.key_lengths())
        else:
            self.keys = _PagedSide(k, options.page_table, options.lengths_kv)

        positions = self.queries.positions if options.query_positions is None else options.query_positions
        self.diagonal = positions.view(1, 1, -1, 1) + options.diagonal_offset  # the key that each query lines up with
        if options.align == "bottom_right":
            self.diagonal = self.diagonal + (self.keys.lengths - self.queries.lengths).view(-1, 1, 1, 1)
        self.key_positions = self.keys.positions + options.first_key
        self.visible = self._visibility()
        if options.mask is not None:
            self.visible = self.visible & self._booleans_of(options.mask, q.shape[options.layout.index("h")])

        self.keeps = None
        if options.dropout > 0:
            sequences = torch.arange(len(self.queries.lengths), device=q.device) + options.sequence_offset
            heads = torch.arange(q.shape[options.layout.index("h")], device=q.device) + options.head_offset
            self.keeps = dropout_keeps(
                int(options.seed), options.dropout, sequences, heads, positions, self.key_positions
            )

    def _visibility(self) -> Tensor:
        options, key = self.options, self.key_positions
        visible = self.queries.used[:, None, :, None] & self.keys.used[:, None, None, :]
        left, right = options.window or (None, None)
        if options.causal:
            visible &= key <= self.diagonal
        if left is not None and left >= 0:
            visible &= key >= self.diagonal - left
        if right is not None and right >= 0:
            visible &= key <= self.diagonal + right
        if options.chunk:
            visible &= key // options.chunk == self.diagonal // options.chunk
        return visible

    def _booleans_of(self, mask: Tensor | Mask, heads: int) -> Tensor:
        if not isinstance(mask, Mask):
            return mask
        queries, keys = self.queries, self.keys
        if self.options.layout != "thd":
            dense = mask.to_dense(len(queries.positions), len(keys.positions))
        else:
            # Ranges are listed by the rows of k, and indices count from each sequence's first key.
            by_row = lists_of(mask).ranges is not None
            dense = mask.to_dense(queries.tokens, keys.tokens if by_row else len(keys.positions))[0]
            rows = queries.rows.view(queries.used.shape)[:, :, None]
            columns = keys.rows.view(keys.used.shape)[:, None, :] if by_row else keys.positions
            dense = torch.nn.functional.pad(dense, (0, 1, 0, 1))[:, rows, columns].transpose(0, 1)
        return dense if dense.shape[1] == 1 else dense.repeat_interleave(heads // dense.shape[1], dim=1)

    def _scores(self, q: Tensor, k: Tensor, bias: Tensor | None) -> Tensor:
        options = self.options
        scores = (q @ k.mT) * (q.shape[-1] ** -0.5 if options.scale is None else options.scale)
        if options.softcap:
            scores = options.softcap * torch.tanh(scores / options.softcap)
        real = torch.promote_types(q.dtype, torch.float32)
        if bias is not None:
            scores = scores + (bias if bias.dtype == q.dtype else bias.to(real))
        if options.alibi_slopes is not None:
            distance = (self.diagonal - self.key_positions).abs()
            scores = scores - options.alibi_slopes.to(real)[..., None, None] * distance
        return torch.where(self.visible, scores, -math.inf)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, sinks: Tensor | None) -> Answer:
        q, k, v = self.queries.pad(q), self.keys.pad(k), self.keys.pad(v)
        heads = q.shape[1]
        if heads != k.shape[1]:
            k, v = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (k, v))
        scores = self._scores(q, k, bias)
        seen = scores != -math.inf

        # The sink is one more column. Where a row has nothing else, a 0 there keeps the softmax from 0 / 0.
        sink = scores.new_full((1,), -math.inf) if sinks is None else sinks.to(scores.dtype).view(-1, 1, 1)
        empty = ~seen.any(-1, keepdim=True) & (sink == -math.inf)
        logits = torch.cat([scores, torch.where(empty, 0, sink)], dim=-1)
        weights = logits.softmax(-1)[..., :-1].to(v.dtype)
        if self.keeps is not None:
            rate = self.options.dropout
            weights = torch.where(self.keeps, weights, 0) * (1 / (1 - rate) if rate < 1 else 0)

        # torch.logsumexp has a wrong gradient once the maximum is so large that it absorbs the sum.
        largest = logits.detach().amax(-1, keepdim=True)
        lse = torch.where(empty, -math.inf, largest + (logits - largest).exp().sum(-1, keepdim=True).log())
        max_logit = scores.detach().amax((0, 2, 3)) if scores.numel() else scores.new_full((heads,), -math.inf)
        return Answer(self.queries.unpad(weights @ v), self.queries.unpad_lse(lse), max_logit, seen)


def attention(q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> Any:
    """Takes and returns what `clearhead.attention` does, computing in q's dtype. Dropout needs its seed given."""
    options = Options.from_keywords(keywords)
    answer = Oracle(q, k, options)(q, k, v, options.bias, options.sinks)
    extras = [getattr(answer, name) for name in ("lse", "max_logit") if keywords.get(f"return_{name}")]
    return (answer.out, *extras) if extras else answer.out
