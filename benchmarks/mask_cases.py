"""Masks that people train with, each written twice: as FlexAttention's `mask_mod`, and as a `clearhead.Mask`."""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from clearhead import Mask
from clearhead.cli.workloads import Workload

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
DOCUMENTS = [3211, 412, 1876, 95, 5120, 733, 2240, 168, 1502, 1027]


@dataclass(frozen=True)
class MaskCase:
    """One bf16 sequence with heads of 128. `mask_mod` says what is visible, and `build` has to agree."""

    name: str
    tokens: int
    heads: int
    kv_heads: int
    mask_mod: MaskMod
    build: Callable[[], Mask]
    per_head: bool = False

    @property
    def shape(self) -> Workload:
        return Workload(
            name=self.name, group="masks", batch=1, seq=self.tokens, heads=self.heads, kv_heads=self.kv_heads, dim=128
        )

    def visible(self, heads: Tensor, queries: Tensor) -> Tensor:
        """Booleans [heads, queries, all keys], from `mask_mod`."""
        keys = torch.arange(self.tokens, device=queries.device)
        seen = self.mask_mod(keys[0], heads[:, None, None], queries[:, None], keys)
        return seen.expand(len(heads), len(queries), self.tokens)


def spread(values: Sequence[int], lengths: Sequence[int], device: str) -> Tensor:
    """Each value, once for every token of its run."""
    return torch.tensor(values, dtype=torch.int32).repeat_interleave(torch.tensor(lengths)).to(device)


def numbers(lengths: Sequence[int], device: str) -> Tensor:
    return spread(range(len(lengths)), lengths, device)


def starts(lengths: Sequence[int], device: str) -> Tensor:
    return spread([0, *itertools.accumulate(lengths[:-1])], lengths, device)


def ends(lengths: Sequence[int], device: str) -> Tensor:
    return spread(list(itertools.accumulate(lengths)), lengths, device)


def positions(tokens: int, device: str) -> Tensor:
    return torch.arange(tokens, dtype=torch.int32, device=device)


def seen_between(*bounds: Tensor) -> Callable[[], Mask]:
    """For each key, the first query that sees it and the one after the last; two more give a second range."""
    return functools.partial(Mask.from_ranges, torch.stack(bounds, -1).view(1, 1, -1, len(bounds) // 2, 2))


def causal_documents(lengths: Sequence[int], device: str) -> Callable[[], Mask]:
    return seen_between(positions(sum(lengths), device), ends(lengths, device))


def shared_prefix(device: str) -> MaskCase:
    """Two prompts, each followed by eight rollouts that see it and themselves."""
    groups = [[2900, 410, 955, 702, 388, 1130, 520, 846, 615], [1450, 1210, 380, 990, 745, 1322, 466, 803, 552]]
    totals, parts = [sum(lengths) for lengths in groups], [*itertools.chain(*groups)]
    group = numbers(totals, device)
    rollout = spread([number for lengths in groups for number in range(len(lengths))], parts, device)

    def mask_mod(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (k <= q) & (group[q] == group[k]) & ((rollout[k] == 0) | (rollout[k] == rollout[q]))

    end = torch.where(rollout == 0, ends(totals, device), ends(parts, device))
    return MaskCase("shared-prefix", len(end), 32, 8, mask_mod, seen_between(positions(len(end), device), end))


def prefix_lm(device: str) -> MaskCase:
    """Documents whose first third sees itself whole."""
    document, start, end = numbers(DOCUMENTS, device), starts(DOCUMENTS, device), ends(DOCUMENTS, device)
    prefix_end, key = start + (end - start) // 3, positions(len(end), device)

    def mask_mod(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (document[q] == document[k]) & ((k <= q) | (k < prefix_end[q]))

    return MaskCase("prefix-lm", len(key), 32, 8, mask_mod, seen_between(key.where(key >= prefix_end, start), end))


def image_spans(device: str) -> MaskCase:
    """Documents with a causal window of 1,024, and an image of 256 tokens in every 700 that sees itself whole."""
    document, start, end = numbers(DOCUMENTS, device), starts(DOCUMENTS, device), ends(DOCUMENTS, device)
    key = positions(len(end), device)
    first = key - (key - start - 37) % 700
    image = first.where((first >= start) & (key < first + 256) & (first + 256 < end), 0)  # its first token, or 0

    def mask_mod(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        text = (k <= q) & (q - k < 1024)
        return (document[q] == document[k]) & (text | ((image[q] > 0) & (image[q] == image[k])))

    build = seen_between(image.where(image > 0, key), end.minimum(key + 1024))
    return MaskCase("image-spans", len(key), 32, 16, mask_mod, build)


def block_diffusion(device: str) -> MaskCase:
    """8,192 noised tokens and then their clean copy, in blocks of 32."""
    half = 8192

    def mask_mod(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        q_block, k_block = q % half // 32, k % half // 32
        noised = (q < half) & (((k < half) & (k_block == q_block)) | ((k >= half) & (k_block < q_block)))
        return noised | ((q >= half) & (k >= half) & (k_block <= q_block))

    key = positions(2 * half, device)
    block, noised = key // 32 * 32, key < half
    own_half = block, (block + 32).where(noised, 2 * half)
    later_noised = (block - half + 32).where(~noised, half), torch.full_like(key, half)
    return MaskCase("block-diffusion", 2 * half, 32, 8, mask_mod, seen_between(*own_half, *later_noised))


def frame_causal(device: str) -> MaskCase:
    """Video: 21 frames of 1,560 tokens, causal in threes."""

    def mask_mod(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return k // 4680 <= q // 4680

    key = positions(21 * 1560, device)
    build = seen_between(key // 4680 * 4680, torch.full_like(key, len(key)))
    return MaskCase("frame-causal", len(key), 12, 12, mask_mod, build)


def global_window(device: str) -> MaskCase:
    """A causal window of 1,024, and the first 64 tokens for everyone."""

    def mask_mod(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (k <= q) & ((q - k < 1024) | (k < 64))

    key = positions(16384, device)
    build = seen_between(key, (key + 1024).where(key >= 64, len(key)))
    return MaskCase("global-window", len(key), 32, 8, mask_mod, build)


def neighbourhood(device: str) -> MaskCase:
    """An image of 256 rows of 64 tokens, each of which sees 16 rows and 16 columns to either side."""

    def mask_mod(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        rows, columns = q // 64 - k // 64, q % 64 - k % 64
        return (rows <= 16) & (rows >= -16) & (columns <= 16) & (columns >= -16)

    build = functools.partial(Mask.from_function, mask_mod, None, None, 16384, 16384, device=device)
    return MaskCase("neighbourhood", 16384, 24, 24, mask_mod, build)


def top_blocks(device: str) -> MaskCase:
    """Learned sparsity: in each head, each block of 128 queries picks 32 of the 256 blocks of keys."""
    draw = random.Random(0)
    indices = torch.tensor([draw.sample(range(256), 32) for _ in range(12 * 256)], device=device).view(12, 256, 32)
    chosen = torch.zeros(12, 256, 256, dtype=torch.bool, device=device).scatter_(2, indices, True)

    def mask_mod(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return chosen[h, q // 128, k // 128]

    build = functools.partial(Mask.from_indices, indices[None], block=(128, 128))
    return MaskCase("top-blocks", 32768, 12, 12, mask_mod, build, per_head=True)


_MAKERS = shared_prefix, prefix_lm, image_spans, block_diffusion, frame_causal, global_window, neighbourhood, top_blocks
CASES = {make.__name__.replace("_", "-"): make for make in _MAKERS}
