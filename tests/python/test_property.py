"""Random shapes, strides, lengths and combinations of features. A draw depends on its number and its backend alone.

pytest tests/python/test_property.py --backend hopper --draws 2000

`-k random_mask` selects the draws with a Mask, and `-k random_case` those without.
"""

import random

import pytest
import torch
from cases import MEMORY, Case, check_call
from drawn_masks import Pattern

import clearhead

SCORE_BUDGET = {"hopper": 3_000_000, "ampere": 3_000_000, "cudnn": 3_000_000, "cpu": 300_000, "reference": 40_000}


class Draw(random.Random):
    def chance(self, probability):
        return self.random() < probability

    def maybe(self, probability, *choices):
        return self.choice(choices) if self.chance(probability) else None

    def length(self, longest):
        """Favours the edges: nothing, a few, and the neighbours of tile boundaries."""
        kind = self.random()
        if kind < 0.15:
            return min(longest, self.choice((0, 1, 1, 2, 3, 7, 8, 9)))
        if kind < 0.5:
            return max(
                0, min(longest, self.choice((16, 64, 64)) * self.randint(1, longest // 48 + 1) + self.randint(-1, 1))
            )
        return self.randint(0, longest)

    def used(self, slots):
        return tuple(size if self.chance(0.3) else self.length(size) for size in slots)

    def head_size(self, largest):
        kind = self.random()
        if kind < 0.5:
            return self.choice((64, 128))
        if kind < 0.65:
            return self.choice([size for size in (16, 32, 96, 192, 256, 512) if size <= largest])
        return 8 * self.randint(1, largest // 8) if kind < 0.88 else self.randint(1, largest)

    def score_shape(self):
        axes = "".join(
            axis if self.chance(odds) else "1" for axis, odds in zip("bhqk", (0.5, 0.5, 0.8, 0.9), strict=True)
        )
        return axes.lstrip("1") or "1" if self.chance(0.3) else axes

    def sizes(self, scores_for_each_head):
        batch = self.choice((1, 1, 2, 2, 3, 5, 17))
        longest = max(2, min(900, int((scores_for_each_head / batch) ** 0.5)))
        longest_q, longest_kv = (4, min(5000, longest**2 // 32 + 1)) if self.chance(0.1) else (longest, longest)
        square = longest_q == longest_kv and self.chance(0.5)
        if self.chance(0.4):
            pack = tuple(self.length(longest_q) for _ in range(batch))
            pack_kv = None if square else tuple(self.length(longest_kv) for _ in range(batch))
            sizes = {"pack": pack, "pack_kv": pack_kv, "tail": self.maybe(0.3, 1, 5, 130) or 0}
            slots_q, slots_kv = pack, pack_kv or pack
        else:
            queries = self.length(longest_q) or 1
            keys = queries if square else self.length(longest_kv) or 1
            sizes = {"batch": batch, "queries": queries, "keys": keys, "layout": self.choice(("bshd", "sbhd", "bhsd"))}
            slots_q, slots_kv = (queries,) * batch, (keys,) * batch
        if self.chance(0.35):
            sizes["lengths_q"] = self.used(slots_q) if self.chance(0.7) else None
            alone = square and "pack" in sizes and sizes["lengths_q"] and self.chance(0.7)
            sizes["lengths_kv"] = None if alone else self.used(slots_kv)
        return sizes | {"index_dtype": self.choice((torch.int32, torch.int64))}

    def features(self, dense):
        odds = self.choice((0.08, 0.25, 0.25, 0.6))
        sides = (None, -1, 0, 1, 17, 63, 64, 100, 128, 300, 10**6)
        floats = (torch.float32, torch.float32, torch.bfloat16, torch.float16)
        features = {
            "causal": self.chance(0.5),
            "align": self.choice(("bottom_right", "bottom_right", "top_left")),
            "window": self.maybe(odds, (self.choice(sides), self.choice(sides))),
            "chunk": self.maybe(odds / 2, 1, 7, 64, 100, 128, 256),
            "scale": self.maybe(odds / 2, 0.02, 0.1, -0.05),
            "softcap": self.maybe(odds, 1.0, 5.0, 30.0, 50.0),
            "alibi": self.maybe(odds, "h", "bh"),
            "sinks": self.maybe(odds, *floats),
            "dropout": self.maybe(odds + 0.1, 0.05, 0.1, 0.1, 0.5, 0.9) or 0.0,
            "head_offset": self.maybe(0.3, 1, 64) or 0,
            "sequence_offset": self.maybe(0.3, 3, 100_000) or 0,
            "deterministic": self.chance(odds),
            "grad_lse": self.chance(odds),
            "max_logit": self.chance(odds),
            "gain": self.choice((1.0, 1.0, 0.3, 3.0)),
        }
        features["return_lse"] = features["grad_lse"] or self.chance(0.8)
        if dense and self.chance(odds):
            features |= {"mask": self.score_shape(), "mask_block": self.choice((1, 1, 24, 128))}
        if dense and self.chance(odds):
            features |= {
                "bias": self.score_shape(),
                "bias_dtype": self.maybe(0.4, *floats),
                "bias_grad": self.chance(0.7),
            }
        return features

    def case(self, target):
        kv_heads, group = self.choice((1, 1, 2, 3)), self.choice((1, 1, 1, 2, 3, 4, 8))
        largest = min(target.largest_head, 512)
        sizes = self.sizes(SCORE_BUDGET[target.backend] / (kv_heads * group))
        case = Case(
            **sizes,
            **self.features(dense="pack" not in sizes),
            heads=kv_heads * group,
            kv_heads=kv_heads,
            dim=self.head_size(largest),
            value_dim=self.maybe(0.25, self.head_size(largest)),
            dtype=self.choice(target.dtypes),
            memory=self.maybe(0.5, *MEMORY) or "dense",
            grad_memory=self.maybe(0.3, *MEMORY) or "dense",
            seed=self.getrandbits(31),
            offsets=self.maybe(0.25, (30, 4), (30, 4), (-12, -9), (60, 0), (0, 20)),
            tied=self.maybe(0.1, 5, 9, 14),
        )
        # They would magnify the oracle's own rounding past what the rule allows in float64.
        return case.but(offsets=None, tied=None) if case.dtype == torch.float64 else case


class MaskDraw(Draw):
    def sizes(self, scores_for_each_head):
        """Often with room for several tiles on each side, so that some are whole, some cut and some hidden."""
        return super().sizes(max(scores_for_each_head, self.choice((0, 0, self.roomy_scores))))

    def pattern(self, packed):
        constructor = self.choice(("ranges", "indices") * 2 + (() if packed else ("function", "block_mask")))
        style = self.choice(("documents", "documents", "scattered", "scattered", "uneven"))
        pattern = Pattern(constructor, style, self.choice("b1") + self.choice("hg1"))
        if constructor == "ranges":
            return pattern._replace(entries=self.choice((1, 1, 2, 3, 4)))
        sides = (1, 3, 16, 50, 64, 128, 128, 200, 256)
        if constructor == "indices":
            block = 1 if packed or self.chance(0.4) else self.choice(sides), self.choice((1, 1, 4, *sides))
            entries = self.choice((0, 1, 2, 3, 5, 8) if block[1] > 4 else (1, 2, 7, 32, 65, 200))
            return pattern._replace(style="same" if self.chance(0.1) else style, entries=entries, block=block)
        if constructor == "block_mask":
            return pattern._replace(block=self.maybe(0.6, (self.choice(sides), self.choice(sides))) or (128, 128))
        return pattern

    def case(self, target):
        self.roomy_scores = SCORE_BUDGET[target.backend] * (2 if target.backend == "reference" else 0.5)
        case = super().case(target)
        return case.but(mask=self.pattern(packed=case.pack is not None), mask_block=1)


def within_cudnn(case, target):
    """Few draws would be left if those with a feature that cuDNN lacks were only skipped."""
    dim, value_dim = (size and -(-size // 16) * 16 for size in (case.dim, case.value_dim))
    if value_dim and max(dim, value_dim) > 128:  # cuDNN's backward is wrong for most such pairs
        dim, value_dim = 192, 128
    plain = {feature: getattr(Case, feature) for feature in target.lacks}
    return case.but(**plain, dim=dim, value_dim=value_dim, scale=case.scale and abs(case.scale))


def test_random_case(target, draw):
    case = Draw(draw).case(target)
    if target.backend == "cudnn":
        case = within_cudnn(case, target)
    call = case.build(target.device)
    if target.backend == "hopper":
        plan = clearhead.explain(call.q, call.k, call.v, **call.keywords)
        assert plan.backend == "hopper", f"{case} left hopper: {plan}"
    check_call(call, target, f"{case}\ndrawn with --first-draw {draw} --draws 1")


@pytest.mark.backends("hopper", "ampere", "cpu", "reference")
def test_random_mask(target, draw):
    case = MaskDraw(f"mask {draw}").case(target)
    check_call(case.build(target.device), target, f"{case}\ndrawn with --first-draw {draw} --draws 1")
