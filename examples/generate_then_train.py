"""A small reinforcement-learning loop, in which training sees the very bits that generation saw.

A tiny transformer samples text through a paged cache, and then trains on that text, packed, to write more vowels.
Attention runs in bfloat16 with deterministic=True. Everything else runs in float64 and is rounded on its way into
attention, which is a slow but short way to make it invariant too; docs/caches.md has what a real model needs.

    python examples/generate_then_train.py
"""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn

import clearhead

LETTERS = " abcdefghijklmnopqrstuvwxyz"
PROMPTS = ["the river rose in the night and by morning the old bridge was gone " * 3, "attention is", "a", "so we went"]
LAYERS, HEADS, KEY_HEADS, SIZE, WIDTH = 2, 4, 2, 64, 64
PAGE, PAGES_EACH, CHUNK, NEW_TOKENS, ROUNDS = 16, 16, 48, 40, 4

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # from a layer's number, q, k and v


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.letters, self.places = nn.Embedding(len(LETTERS), WIDTH), nn.Embedding(PAGE * PAGES_EACH, WIDTH)
        self.inputs = nn.ModuleList(nn.Linear(WIDTH, (HEADS + 2 * KEY_HEADS) * SIZE) for _ in range(LAYERS))
        self.outputs = nn.ModuleList(nn.Linear(HEADS * SIZE, WIDTH) for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, len(LETTERS))

    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend) -> tuple[Tensor, Tensor]:
        """For each token, the next letter's logits and every layer's attention output."""
        x, attended = self.letters(tokens) + self.places(positions), []
        for layer, (into, out_of) in enumerate(zip(self.inputs, self.outputs, strict=True)):
            heads = into(nn.functional.rms_norm(x, [WIDTH])).bfloat16().unflatten(-1, (-1, SIZE))
            attended.append(attend(layer, *heads.split([HEADS, KEY_HEADS, KEY_HEADS], 1)))
            x = x + nn.functional.gelu(out_of(attended[-1].flatten(1).double()))
        return self.head(x).bfloat16(), torch.stack(attended, 1)


def pack(texts: list[list[int]], spans: list[range], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """A span of each text, end to end: the tokens, their positions, and where each span starts."""
    tokens = [text[position] for text, span in zip(texts, spans, strict=True) for position in span]
    lists = tokens, [*itertools.chain(*spans)], [0, *itertools.accumulate(map(len, spans))]
    return (
        torch.tensor(lists[0], device=device),
        torch.tensor(lists[1], device=device),
        torch.tensor(lists[2], device=device),
    )


@torch.no_grad()
def generate(model: Model, texts: list[list[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Extends the texts. A step mixes chunks of prompts with decoding. Returns what the model gave, text by text."""
    table = torch.randperm(len(texts) * PAGES_EACH, device=device).view(len(texts), PAGES_EACH)
    caches = torch.empty(LAYERS, 2, table.numel(), PAGE, KEY_HEADS, SIZE, dtype=torch.bfloat16, device=device)
    goals, cached = [len(text) + NEW_TOKENS for text in texts], [0] * len(texts)
    seen: list[list[tuple[Tensor, Tensor]]] = [[] for _ in texts]

    def step(spans: list[range]) -> tuple[Tensor, Tensor]:
        tokens, positions, starts = pack(texts, spans, device)
        pages = table[torch.repeat_interleave(starts.diff()), positions // PAGE]
        lengths = torch.tensor([span.stop for span in spans], device=device)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            k_pages, v_pages = caches[layer]
            k_pages[pages, positions % PAGE], v_pages[pages, positions % PAGE] = k, v
            places = {"cu_seqlens_q": starts, "page_table": table, "lengths_kv": lengths}
            return clearhead.attention(q, k_pages, v_pages, layout="thd", causal=True, deterministic=True, **places)

        return model(tokens, positions, attend)

    while any(len(text) < goal for text, goal in zip(texts, goals, strict=True)):
        spans = [
            range(at, min(at + CHUNK, len(text), goal - 1)) for at, text, goal in zip(cached, texts, goals, strict=True)
        ]
        parts = (x.split([len(span) for span in spans]) for x in step(spans))
        for index, (span, logits, attended) in enumerate(zip(spans, *parts, strict=True)):
            cached[index] = span.stop
            seen[index].append((logits, attended))
            if span.stop == len(texts[index]):
                texts[index].append(int(logits[-1].float().softmax(-1).multinomial(1)))
    all_logits, all_attended = zip(*itertools.chain(*seen), strict=True)
    return torch.cat(all_logits), torch.cat(all_attended)


def train(
    model: Model, optimizer: torch.optim.Optimizer, texts: list[list[int]], device: torch.device
) -> tuple[Tensor, Tensor]:
    """One step that rewards sampled vowels. Returns what the model gave before it."""
    tokens, positions, starts = pack(texts, [range(len(text) - 1) for text in texts], device)

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return clearhead.attention(q, k, v, layout="thd", causal=True, deterministic=True, cu_seqlens_q=starts)

    logits, attended = model(tokens, positions, attend)
    sampled = torch.tensor([text[-NEW_TOKENS:] for text in texts], device=device)
    rows = starts[1:, None] + torch.arange(-NEW_TOKENS, 0, device=device)
    rewards = torch.tensor([letter in "aeiou" for letter in LETTERS], device=device)[sampled].float()
    log_probabilities = logits[rows].float().log_softmax(-1).gather(-1, sampled[..., None])[..., 0]
    optimizer.zero_grad()
    (-(rewards - rewards.mean()) * log_probabilities).mean().backward()
    optimizer.step()
    return logits.detach(), attended.detach()


def main() -> int:
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = Model().to(device, torch.float64)
    optimizer, differences = torch.optim.SGD(model.parameters(), lr=3), 0
    for number in range(1, ROUNDS + 1):
        texts = [[LETTERS.index(letter) for letter in prompt] for prompt in PROMPTS]
        generated = generate(model, texts, device)
        trained = train(model, optimizer, texts, device)
        print(f"round {number}: {''.join(LETTERS[token] for token in texts[1])!r}")
        for name, first, second in zip(("logits", "attention outputs"), generated, trained, strict=True):
            count = int((first.view(torch.int16) != second.view(torch.int16)).sum())
            print(f"  {count} of {first.numel():,} {name} differ between generation and training")
            differences += count
    return int(differences > 0)


if __name__ == "__main__":
    raise SystemExit(main())
