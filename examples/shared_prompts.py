"""Trains on several rollouts of each prompt, as in reinforcement learning, and computes each prompt only once.

The usual batch repeats the prompt before every rollout. Here it stands once, and a Mask lets each rollout see it and
itself. The loss and all gradients are the same. It runs on the GPU if there is one.
"""

import itertools
import statistics
import time
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import clearhead

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH, PROMPT, ROLLOUT = (1024, 3072, 512) if DEVICE == "cuda" else (128, 256, 48)
LAYERS, HEAD, VOCABULARY, PROMPTS, ROLLOUTS, STEPS = 2, 64, 256, 2, 8, 4


class Group(NamedTuple):
    prompt: Tensor
    rollouts: list[Tensor]


class Batch(NamedTuple):
    tokens: Tensor
    positions: Tensor
    predictors: Tensor  # for each token of each rollout, the row that predicts it
    options: dict[str, Any]  # of attention


def joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts).to(DEVICE)


def unshared(groups: list[Group]) -> Batch:
    """Packed sequences, each a prompt and one rollout."""
    tokens, predictors, starts = [], [], [0]
    for prompt, rollouts in groups:
        for rollout in rollouts:
            tokens += [prompt, rollout]
            predictors.append(starts[-1] + len(prompt) - 1 + torch.arange(len(rollout)))
            starts.append(starts[-1] + len(prompt) + len(rollout))
    positions = [torch.arange(end - start) for start, end in itertools.pairwise(starts)]
    options = {"cu_seqlens_q": torch.tensor(starts, device=DEVICE), "causal": True}
    return Batch(joined(tokens), joined(positions), joined(predictors), options)


def shared(groups: list[Group]) -> Batch:
    """One sequence for each prompt: the prompt, and then all its rollouts."""
    tokens, positions, predictors, ends, starts = [], [], [], [], [0]
    for prompt, rollouts in groups:
        row = prompt_end = starts[-1] + len(prompt)
        starts.append(prompt_end + sum(map(len, rollouts)))
        tokens += [prompt, *rollouts]
        positions.append(torch.arange(len(prompt)))
        ends.append(torch.full_like(prompt, starts[-1]))  # a prompt is seen until its last rollout ends
        for rollout in rollouts:
            positions.append(len(prompt) + torch.arange(len(rollout)))  # as if it followed the prompt
            predictors.append(torch.tensor([prompt_end - 1, *range(row, row + len(rollout) - 1)]))
            row += len(rollout)
            ends.append(torch.full_like(rollout, row))  # and a rollout until its own end
    ranges = torch.stack([torch.arange(starts[-1]), torch.cat(ends)], -1).to(DEVICE)
    mask = clearhead.Mask.from_ranges(ranges.view(1, -1, 1, 2))
    options = {"cu_seqlens_q": torch.tensor(starts, device=DEVICE), "mask": mask}
    return Batch(joined(tokens), joined(positions), joined(predictors), options)


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x: Tensor, options: dict[str, Any]) -> Any:
        q, k, v = self.qkv(x).view(len(x), 3, -1, HEAD).unbind(1)
        x = x + self.out(clearhead.attention(q, k, v, layout="thd", **options).flatten(1))
        return x + self.mlp(x)


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(PROMPT + ROLLOUT, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.logits = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, batch: Batch) -> Any:
        x = self.tokens(batch.tokens) + self.positions(batch.positions)
        for layer in self.layers:
            x = layer(x, batch.options)
        return self.logits(x[batch.predictors])


def draw_groups() -> list[Group]:
    def text(longest: int) -> Tensor:
        return torch.randint(VOCABULARY, (int(torch.randint(longest // 2, longest, ())),))

    return [Group(text(PROMPT), [text(ROLLOUT) for _ in range(ROLLOUTS)]) for _ in range(PROMPTS)]


def gradients(policy: Policy, batch: Batch, groups: list[Group]) -> tuple[tuple[Tensor, ...], float]:
    """Of a policy-gradient loss that rewards even tokens, and the seconds that they took."""
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    advantages = torch.cat([(0.5 - (x % 2).float().mean()).expand(len(x)) for x in rollouts]).to(DEVICE)
    chosen, began = torch.cat(rollouts).to(DEVICE), time.perf_counter()
    with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
        loss = (advantages * nn.functional.cross_entropy(policy(batch), chosen, reduction="none")).mean()
    result = torch.autograd.grad(loss, list(policy.parameters()))
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return result, time.perf_counter() - began


def main() -> None:
    torch.manual_seed(0)
    policy = Policy().to(DEVICE)
    optimizer = torch.optim.SGD(policy.parameters(), lr=0.1)
    times, differences = [], []
    for step in range(STEPS):
        groups = draw_groups()
        usual, ours = unshared(groups), shared(groups)
        (expected, usual_time), (found, our_time) = (gradients(policy, batch, groups) for batch in (usual, ours))
        times.append((usual_time, our_time))
        differences += [float((x - y).norm() / y.norm()) for x, y in zip(found, expected, strict=True)]
        for parameter, gradient in zip(policy.parameters(), found, strict=True):
            parameter.grad = gradient
        optimizer.step()
        print(f"step {step}: {len(ours.tokens)} tokens in place of {len(usual.tokens)}")
    usual_time, our_time = map(statistics.median, zip(*times[1:], strict=True))  # the first step warms up
    print(f"Largest relative difference of a gradient: {max(differences):.1e}")
    print(f"Unshared: {1000 * usual_time:.1f} ms. Shared: {1000 * our_time:.1f} ms.")


if __name__ == "__main__":
    main()
