"""With deterministic=True, generating gives the bits of the packed training forward.

pytest tests/python/test_row_invariance.py --backend hopper --draws 1000
"""

import itertools
import math
import runpy
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from cases import named, poisoned_allocations
from paged import CACHE_MEMORY, Paged, integers, pack_queries, page, unpack_results
from test_paged import PagedDraw

import clearhead
from clearhead._verify.accuracy import _runs

pytestmark = [
    pytest.mark.backends("hopper", "ampere", "cpu", "reference"),
    pytest.mark.filterwarnings("ignore:clearhead.* the last boundary was left out"),
]


class Piece(NamedTuple):
    """Some queries of a sequence, which see its keys up to `end`."""

    sequence: int
    begin: int
    end: int


class Step(NamedTuple):
    pieces: tuple
    layout: str = "thd"
    page_size: int | None = 16  # None for keys in q's layout
    memory: str = "dense"
    spare: int = 0


class Sequences:
    def __init__(self, case, target, tensors=None):
        self.case = case
        *drawn, options = case.but(queries=case.keys, deterministic=True).tensors(target.device)
        self.q, self.k, self.v = tensors or drawn
        self.options = options | {"backend": target.backend}
        q, k, v = (torch.cat(parts).requires_grad_() for parts in (self.q, self.k, self.v))
        starts = integers([0, *itertools.accumulate(case.keys)], target.device)
        out, lse = clearhead.attention(q, k, v, layout="thd", cu_seqlens_q=starts, **self.options)
        assert out.requires_grad
        assert out.isfinite().all()
        self.trained = unpack_results(out.detach(), lse.detach(), "thd", case.keys)

    def inputs(self, step):
        pieces = step.pieces
        q, keywords = pack_queries([self.q[x.sequence][x.begin : x.end] for x in pieces], step.layout, spare=step.spare)
        keys, values = ([parts[x.sequence][: x.end] for x in pieces] for parts in (self.k, self.v))
        if step.page_size:
            k, v, of_keys = page(keys, values, step.page_size, memory=step.memory, seed=len(pieces))
        else:
            (k, of_keys), (v, _) = (pack_queries(x, step.layout, spare=3 * step.spare) for x in (keys, values))
            of_keys = {name.replace("_q", "_kv"): x for name, x in of_keys.items()}
            if "lengths_q" in keywords:
                of_keys["lengths_kv"] = integers([x.end for x in pieces], q.device)
        options = dict(self.options)
        if self.case.alibi == "bh":
            options["alibi_slopes"] = options["alibi_slopes"][[x.sequence for x in pieces]]
        return q, k, v, options | keywords | of_keys | {"layout": step.layout}

    def check(self, step, note=""):
        q, k, v, keywords = self.inputs(step)
        with poisoned_allocations():
            out, lse = clearhead.attention(q, k, v, **keywords)
        results = unpack_results(out, lse, step.layout, [x.end - x.begin for x in step.pieces])
        expected = [[whole[x.begin : x.end] for whole in self.trained[x.sequence]] for x in step.pieces]
        pairs = [[torch.cat([one[part] for one in side]) for side in (results, expected)] for part in range(2)]
        if all(torch.equal(bits_of(got), bits_of(wanted)) for got, wanted in pairs):
            return
        lines = []
        for piece, got, wanted in zip(step.pieces, results, expected, strict=True):
            for name, a, b in zip(("out", "lse"), got, wanted, strict=True):
                if len(bad := (bits_of(a) != bits_of(b)).nonzero().cpu()):
                    lines.append(
                        f"{name} of {piece}: {len(bad)} of {a.numel()} differ, by up to {(a - b).abs().max():.3g}, at "
                        f"positions {_runs(bad[:, 0] + piece.begin)}; heads {_runs(bad[:, 1])}"
                    )
        kernels = clearhead.explain(q, k, v, **keywords).kernels
        pytest.fail("\n".join([*lines[:8], f"{step!r:.600}", f"{self.case} by {kernels}", note]), pytrace=False)


def bits_of(x):
    return x.contiguous().view({2: torch.int16, 4: torch.int32, 8: torch.int64}[x.dtype.itemsize])


def longest_for(target, case):
    """What the training forward of one sequence can afford."""
    budget = {"hopper": 4e11, "ampere": 1e11, "cpu": 6e8, "reference": 8e6}[target.backend]
    if case.dtype == torch.float32 and target.backend == "ampere":
        budget /= 8
    return min(20_000, math.isqrt(int(budget / (case.heads * (case.dim + (case.value_dim or case.dim))))))


@named(
    {
        "plain": Paged(heads=1),
        "grouped": Paged(heads=8, kv_heads=2, dim=128),
        "peaked": Paged(gain=8, dim=128),
        "float16": Paged(dtype=torch.float16, gain=3),
        "float32": Paged(dtype=torch.float32, gain=3),
        "head-256": Paged(dim=256, heads=2),
        "head-192-128": Paged(dim=192, value_dim=128, heads=2),
        "window": Paged(window=(100, 0), gain=3),
        "long-window": Paged(window=(2500, 0), gain=3),
        "chunk": Paged(chunk=200),
        "sinks": Paged(sinks=torch.float32),
        "softcap": Paged(softcap=5.0, gain=3),
        "alibi": Paged(alibi="h"),
    }
)
def test_ladder(case, target):
    """The steps go from the training call's own form to decoding, so the first that fails names the cause."""
    n = min(longest_for(target, case), 9001)
    sequences = Sequences(case.but(keys=(37, n)), target)
    for note, step in {
        "inference": Step((Piece(0, 0, 37), Piece(1, 0, n)), page_size=None),
        "alone and dense": Step((Piece(1, 0, n),), "bshd", None),
        "without later tokens": Step((Piece(1, 0, n - n // 3),), "bhsd", None),
        "a later chunk": Step((Piece(1, n // 3 + 1, n),), page_size=None),
        "unpaged decoding": Step((Piece(1, n - 1, n), Piece(0, 20, 21)), "bshd", None),
        "paged prefill": Step((Piece(1, 0, n),)),
        "a later paged chunk": Step((Piece(1, n // 3 + 1, n - 2),)),
        "short decoding": Step((Piece(0, 36, 37), Piece(0, 0, 1))),
        "decoding": Step(tuple(Piece(1, end - 1, end) for end in (n, n // 2, n // 7 + 1))),
        "speculating": Step((Piece(1, n - 4, n), Piece(0, 3, 7)), "bshd"),
        "mixed": Step((Piece(1, n - 1, n), Piece(1, n // 2, n - 9), Piece(0, 5, 6)), page_size=1),
    }.items():
        sequences.check(step, f"the first step that fails: {note}")


class GenerationDraw(PagedDraw):
    def cuts(self, sequence, length):
        """A prompt in chunks, and then steps of a token or a few."""
        prompt = max(0, length - self.randint(0, 12))
        ends = {prompt, *(self.length(prompt) for _ in range(self.choice((0, 1, 2, 4))))}
        while (last := max(ends)) < length:
            ends.add(min(length, last + self.choice((1, 1, 1, 2, 4, 8))))
        ends |= {min(length, end + 1) for end in ends if self.chance(0.4)}
        return [Piece(sequence, begin, end) for begin, end in itertools.pairwise(sorted({0, *ends}))]

    def steps(self, lengths):
        pieces = [piece for sequence, length in enumerate(lengths) for piece in self.cuts(sequence, length)]
        self.shuffle(pieces)
        if self.chance(0.5):  # batches of decoding alone may get other kernels
            pieces.sort(key=lambda x: x.end - x.begin)
        count = min(len(pieces), self.randint(1, 4))
        ends = [0, *sorted(self.sample(range(1, len(pieces)), count - 1)), len(pieces)]
        for begin, end in itertools.pairwise(ends):
            layout = self.choice(("thd", "thd", "thd", "bshd", "sbhd", "bhsd"))
            size, memory = self.page_size() if self.chance(0.8) else None, self.maybe(0.3, *CACHE_MEMORY) or "dense"
            yield Step(tuple(pieces[begin:end]), layout, size, memory, self.maybe(0.2, 1, 70) or 0)


def test_generation_gives_the_bits_of_training(target, draw):
    choose = GenerationDraw(draw)
    case = choose.options(target).but(gain=choose.choice((1.0, 3.0, 8.0, 30.0)))
    longest = min(longest_for(target, case), choose.choice((150, 700, 3000, 20_000)))
    lengths = [choose.length(longest // 3) for _ in range(choose.randint(0, 3))]
    lengths.insert(choose.randint(0, len(lengths)), choose.randint(longest // 2 + 1, longest + 1))
    sequences = Sequences(case.but(keys=tuple(lengths)), target)
    for step in choose.steps(lengths):
        sequences.check(step, f"drawn with --first-draw {draw} --draws 1")


def test_zeros_keep_their_sign(target):
    """An earlier key's share underflows to -0, which the keys that only later queries see must not turn into +0."""
    n, dtype = 700, torch.bfloat16
    q, k, v = torch.zeros(3, n, 1, 64, dtype=dtype, device=target.device)
    q[..., 0] = 60 + torch.arange(n)[:, None] % 17 * 3
    k[256:, :, 0] = 1
    v[:256] = -torch.logspace(-12, 0, 64)
    v[256:, :, ::2] = -0.0
    sequences = Sequences(Paged(keys=(n,), heads=1, scale=1.0), target, ([q], [k], [v]))
    sequences.check(Step(tuple(Piece(0, end - 1, end) for end in range(250, n, 3))))
    sequences.check(Step((Piece(0, 290, n),)))


@named({"whole": Paged(causal=False), "window": Paged(causal=False, window=(150, 40), gain=5, alibi="h")})
def test_a_query_that_looks_ahead_needs_no_other_queries(case, target):
    n = min(longest_for(target, case), 2500)
    sequences = Sequences(case.but(keys=(n, 5)), target)
    for begin, size in itertools.product((n - 1, n // 2 + 1), (None, 16)):
        sequences.check(Step((Piece(0, begin, n),), page_size=size))


def test_the_example_trains_on_the_bits_that_it_generated(capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/generate_then_train.py"))
    assert example["main"]() == 0
    assert capsys.readouterr().out.count("  0 of 194,560 attention outputs differ") == 4
