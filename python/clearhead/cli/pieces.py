"""The oracle's answer for a call of any size, put together from pieces whose scores fit in memory."""

from __future__ import annotations

import torch

from clearhead._verify.accuracy import Call, Expected
from clearhead._verify.cutter import Cutter
from clearhead.cli.progress import Progress

MOST_SCORES = 2**23  # of a piece; the oracle keeps about ten float64 tensors of that size


def expected(call: Call, most_scores: int = MOST_SCORES) -> Expected:
    cutter = Cutter(call)
    scores = cutter.padded_scores()
    if cutter.options.layout == "thd" and cutter.options.mask is not None:  # its booleans span the whole pack
        scores = max(scores, cutter.heads * len(call.q) * len(call.k))
    # A cache may be far larger than the part that a call reads.
    if scores <= most_scores and "placements" not in call.keywords and not cutter.is_paged():
        return call.expected()
    whole = Expected(cutter.blank(), cutter.blank(), {})
    for name, x in whole.exact.items():
        if name in ("out", "dq", "dk", "dv", "dbias"):
            whole.may_be_nonzero[name] = x.new_zeros(
                x.shape if name == "dbias" else (*x.shape[:-1], 1), dtype=torch.bool
            )
    pieces = cutter.pieces(most_scores)
    progress = Progress(len(pieces))
    for piece in pieces:
        with progress.step("pieces of the float64 answer"):
            for totals, parts in zip(whole, cutter.call_of(piece).expected(), strict=True):
                for name in parts.keys() & totals.keys():
                    total, part = cutter.part(name, totals[name], piece), parts[name]
                    total.copy_(torch.maximum(total, part) if name in ("lse", "max_logit") else total + part)
    return whole
