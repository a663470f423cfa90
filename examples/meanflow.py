"""Trains a small MeanFlow model from one seed with Clearhead and with SDPA's math kernel, and prints both losses.

MeanFlow (Geng et al., 2025) learns the average velocity u(z, r, t) between two times, and so samples in one step. Its
target holds the derivative of u along the flow, which is a Jacobian-vector product through the whole network.
"""

import argparse
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import clearhead

TOKENS, CHANNELS, WIDTH, HEADS, LAYERS, BATCH = 32, 2, 64, 2, 2, 16

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def fused(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    out: Tensor = clearhead.attention(q, k, v, layout="bhsd")
    return out


def unfused(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return nn.functional.scaled_dot_product_attention(q, k, v)


class Block(nn.Module):
    def __init__(self, attend: Attend) -> None:
        super().__init__()
        self.attend = attend
        self.qkv = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(x).to(torch.bfloat16 if x.is_cuda else x.dtype)
        q, k, v = qkv.unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(self.attend(q, k, v).transpose(1, 2).flatten(2).to(x.dtype))
        result: Tensor = x + self.mlp(x)
        return result


class AverageVelocity(nn.Module):
    def __init__(self, attend: Attend) -> None:
        super().__init__()
        self.embed = nn.Linear(CHANNELS + 2, WIDTH)
        self.positions = nn.Parameter(0.3 * torch.randn(TOKENS, WIDTH))
        self.blocks = nn.Sequential(*(Block(attend) for _ in range(LAYERS)), nn.Linear(WIDTH, CHANNELS))

    def forward(self, z: Tensor, r: Tensor, t: Tensor) -> Tensor:
        times = torch.cat([t, t - r], -1).expand(-1, TOKENS, -1)
        velocity: Tensor = self.blocks(self.embed(torch.cat([z, times], -1)) + self.positions)
        return velocity


def circles(device: str) -> Tensor:
    """Points around a circle, from a random angle on. Only attention can make the tokens agree on it."""
    angles = 2 * math.pi * (torch.rand(BATCH, 1, device=device) + torch.arange(TOKENS, device=device) / TOKENS)
    return torch.stack([angles.cos(), angles.sin()], -1)


def meanflow_loss(model: nn.Module, x: Tensor) -> Tensor:
    r, t = torch.rand(2, BATCH, 1, 1, device=x.device).aminmax(dim=0)
    r = torch.where(torch.rand_like(t) < 0.75, t, r)  # most samples learn the instantaneous velocity
    velocity = torch.randn_like(x) - x
    z = x + t * velocity
    u, du_dt, *_ = torch.func.jvp(model, (z, r, t), (velocity, torch.zeros_like(r), torch.ones_like(t)))
    return nn.functional.mse_loss(u, (velocity - (t - r) * du_dt).detach())


def train(attend: Attend, steps: int, device: str) -> Tensor:
    """Each step's loss."""
    torch.manual_seed(0)
    model = AverageVelocity(attend).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    losses = []
    for _ in range(steps):
        loss = meanflow_loss(model, circles(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error(f"--steps is {arguments.steps}; use 1 or more")
    curves = torch.stack([train(attend, arguments.steps, arguments.device) for attend in (fused, unfused)])
    print("up to step  clearhead       math")
    done = 0
    for part in curves.chunk(10, 1):
        done += part.shape[1]
        print(f"{done:10}", *(f"{mean:10.4f}" for mean in part.mean(1).tolist()))


if __name__ == "__main__":
    main()
