"""A small causal language model, in a script that knows nothing of the debugger.

It learns Python's own help topics a character at a time, with AdamW, warm-up, clipping and
gradient accumulation, and then writes a few lines of its own.
"""

import argparse
import math
from pydoc_data.topics import topics

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.project(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class CharTransformer(nn.Module):
    def __init__(self, vocabulary: int, context: int, width: int, depth: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads=4) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        return self.head(self.norm(self.blocks(x)))


@torch.no_grad()
def continue_text(model: nn.Module, ids: torch.Tensor, context: int, length: int) -> list[int]:
    model.eval()
    for _ in range(length):
        chances = (model(ids[None, -context:])[0, -1] / 0.7).softmax(-1)
        ids = torch.cat([ids, torch.multinomial(chances, 1)])
    return ids.tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description="A character-level transformer.")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--warmup", type=int, default=30)
    parser.add_argument("--batch", type=int, default=8, help="sequences in a microbatch")
    parser.add_argument("--microbatches", type=int, default=2)
    parser.add_argument("--context", type=int, default=64)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--depth", type=int, default=2)
    parser.add_argument("--lr", type=float, default=5e-3)
    options = parser.parse_args()
    # The usual way to choose. `tui run --device` redirects a request for CUDA.
    has_cuda, has_mps = torch.cuda.is_available(), torch.backends.mps.is_available()
    device = torch.device("cuda" if has_cuda else "mps" if has_mps else "cpu")
    torch.manual_seed(0)

    text = "\n".join(topics.values())
    alphabet = sorted(set(text))
    index = {character: number for number, character in enumerate(alphabet)}
    data = torch.tensor([index[character] for character in text], device=device)
    window = torch.arange(options.context + 1, device=device)

    model = CharTransformer(len(alphabet), options.context, options.width, options.depth).to(device)
    matrices = [p for p in model.parameters() if p.dim() > 1]
    vectors = [p for p in model.parameters() if p.dim() == 1]
    groups = [
        {"name": "matrices", "params": matrices, "weight_decay": 0.1},
        {"name": "vectors", "params": vectors, "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=options.lr, betas=(0.9, 0.95))

    def rate(step: int) -> float:
        cosine = 0.55 + 0.45 * math.cos(math.pi * step / max(options.steps, 1))
        return min(1.0, (step + 1) / max(options.warmup, 1)) * cosine

    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
    for step in range(options.steps):
        optimizer.zero_grad()
        for _ in range(options.microbatches):
            starts = torch.randint(len(data) - len(window), (options.batch, 1), device=device)
            ids = data[starts + window]
            loss = nn.functional.cross_entropy(model(ids[:, :-1]).transpose(1, 2), ids[:, 1:])
            (loss / options.microbatches).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        if step % 50 == 0:
            print(f"step {step}: {loss.item() / math.log(2):.2f} bits a character")
    written = continue_text(model, data[:16], options.context, length=200)
    print("".join(alphabet[number] for number in written))


if __name__ == "__main__":
    main()
