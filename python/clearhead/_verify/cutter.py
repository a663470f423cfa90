"""Cuts a call into pieces that the oracle can solve one by one."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from clearhead._masks.lists import sees
from clearhead._masks.mask import Mask, lists_of
from clearhead._verify.accuracy import Call, Results
from clearhead._verify.oracle import Options


class _Piece(NamedTuple):
    """Rows and keys count from the start of their sequence."""

    sequence: int
    heads: slice
    key_heads: slice
    rows: slice
    keys: slice


def _spans(x: Tensor, layout: str, starts: Tensor | None, lengths: Tensor | None) -> list[tuple[int, int]]:
    """Where each sequence starts, and its used length."""
    if starts is not None:
        return list(zip(starts[:-1].tolist(), (starts.diff() if lengths is None else lengths).tolist(), strict=True))
    batch, rows = x.shape[layout.index("b")], x.shape[layout.index("s")]
    return [(0, length) for length in ([rows] * batch if lengths is None else lengths.tolist())]


def _broadcast_part(x: Tensor, *parts: slice) -> Tensor:
    x = x[(None,) * (len(parts) - x.dim())]
    return x[tuple(slice(None) if size == 1 else part for size, part in zip(x.shape, parts, strict=True))]


class Cutter:
    def __init__(self, call: Call) -> None:
        self.call = call
        self.options = options = Options.from_keywords(call.keywords)
        self.heads = call.q.shape[options.layout.index("h")]
        self.queries = _spans(call.q, options.layout, options.cu_seqlens_q, options.lengths_q)
        if options.page_table is None:
            self.key_heads = call.k.shape[options.layout.index("h")]
            self.keys = _spans(call.k, options.layout, *options.key_lengths())
        else:
            self.key_heads, self.keys = call.k.shape[2], [(0, used) for used in call.keywords["lengths_kv"].tolist()]

    def is_paged(self) -> bool:
        return self.options.page_table is not None

    def padded_scores(self) -> int:
        if self.options.layout == "thd" or self.is_paged():
            rows, keys = (max((length for _, length in side), default=0) for side in (self.queries, self.keys))
        else:
            rows, keys = (x.shape[self.options.layout.index("s")] for x in (self.call.q, self.call.k))
        return len(self.queries) * self.heads * rows * keys

    def pieces(self, most_scores: int) -> list[_Piece]:
        group, pieces = self.heads // self.key_heads, []
        for sequence, ((_, rows), (_, keys)) in enumerate(zip(self.queries, self.keys, strict=True)):
            if rows == 0:
                continue
            row_step = max(1, most_scores // max(1, group * keys))
            head_step = max(1, row_step // max(1, rows))
            for first in range(0, self.key_heads, head_step):
                heads = slice(first * group, (first + head_step) * group), slice(first, first + head_step)
                spans = (slice(row, min(rows, row + row_step)) for row in range(0, rows, row_step))
                pieces += [_Piece(sequence, *heads, span, slice(0, keys)) for span in spans]
        return pieces

    def part(self, name: str, x: Tensor, piece: _Piece) -> Tensor:
        """A view of an argument or a result. Those with rows and columns come as bshd, and paged keys as a copy."""
        layout, sequence = self.options.layout, slice(piece.sequence, piece.sequence + 1)
        if name in ("sinks", "dsinks", "max_logit"):
            return x[piece.heads]
        if name == "alibi_slopes":
            return _broadcast_part(x, sequence, piece.heads)
        if name in ("mask", "bias", "dbias"):
            return _broadcast_part(x, sequence, piece.heads, piece.rows, piece.keys)
        if name in ("k", "v") and (table := self.options.page_table) is not None:
            keys = torch.arange(piece.keys.start, piece.keys.stop, device=x.device)
            return x[table[piece.sequence, keys // x.shape[1]], keys % x.shape[1], piece.key_heads][None]
        on_keys = name in ("k", "v", "dk", "dv")
        start = (self.keys if on_keys else self.queries)[piece.sequence][0]
        if name in ("lse", "grad_lse"):
            return (x[None, :, start:] if layout == "thd" else x[sequence])[:, piece.heads, piece.rows]
        x = x[None, start:] if layout == "thd" else x.permute([layout.index(axis) for axis in "bshd"])[sequence]
        return x[:, piece.keys, piece.key_heads] if on_keys else x[:, piece.rows, piece.heads]

    def _booleans_of(self, mask: Mask, piece: _Piece) -> Tensor:
        heads = slice(piece.heads.start, min(piece.heads.stop, self.heads))
        lists = lists_of(mask).share("b", len(self.queries), slice(piece.sequence, piece.sequence + 1))
        rows, keys = (torch.arange(part.start, part.stop, device=mask.device) for part in (piece.rows, piece.keys))
        first_key = 0 if lists.ranges is None else self.keys[piece.sequence][0]
        dense = sees(lists.share("h", self.heads, heads), rows + self.queries[piece.sequence][0], keys + first_key)
        return dense.repeat_interleave((heads.stop - heads.start) // dense.shape[1], dim=1)

    def placement(self, sequence: int) -> list[int]:
        """The positions of its first query and first key, and its diagonal. Context parallelism gives them."""
        if (placements := self.call.keywords.get("placements")) is not None:
            return list(placements[sequence].tolist())
        return [0, 0, self.keys[sequence][1] - self.queries[sequence][1] if self.options.align == "bottom_right" else 0]

    def call_of(self, piece: _Piece) -> Call:
        call, options = self.call, self.options
        keywords: dict[str, Any] = call.keywords | dict.fromkeys(
            ("cu_seqlens_q", "cu_seqlens_kv", "lengths_q", "lengths_kv", "page_table")
        )
        for name in ("mask", "bias", "alibi_slopes", "sinks"):
            if isinstance(keywords.get(name), Mask):
                keywords[name] = self._booleans_of(keywords[name], piece)
            elif keywords.get(name) is not None:
                keywords[name] = self.part(name, keywords[name], piece)
        first_query, first_key, diagonal = self.placement(piece.sequence)
        keywords |= {
            "layout": "bshd",
            "align": "top_left",
            "diagonal_offset": diagonal,
            "first_key": first_key,
            "query_positions": torch.arange(piece.rows.start, piece.rows.stop, device=call.q.device) + first_query,
            "sequence_offset": options.sequence_offset + piece.sequence,
            "head_offset": options.head_offset + piece.heads.start,
        }
        q, k, v, grad_out = (self.part(name, getattr(call, name), piece) for name in ("q", "k", "v", "grad_out"))
        grad_lse = None if call.grad_lse is None else self.part("grad_lse", call.grad_lse, piece)
        return Call(q, k, v, keywords, grad_out, grad_lse)

    def blank(self) -> Results:
        """What the results hold where no piece reaches."""
        call, layout = self.call, self.options.layout
        rows = [call.q.shape[layout.index(axis)] for axis in ("ht" if layout == "thd" else "bhs")]
        shapes = {"out": call.grad_out.shape}
        if not self.is_paged():
            shapes |= {"dq": call.q.shape, "dk": call.k.shape, "dv": call.v.shape}
        for name in ("bias", "sinks"):
            if (x := call.keywords.get(name)) is not None and x.requires_grad:
                shapes[f"d{name}"] = x.shape
        results = {name: call.q.new_zeros(shape, dtype=torch.float64) for name, shape in shapes.items()}
        logarithms = {"lse": rows, "max_logit": [self.heads]}
        return results | {name: results["out"].new_full(shape, -math.inf) for name, shape in logarithms.items()}
