"""A small language model with one corrupt sample, whose spike names that sample.

It learns simple sentences a byte at a time. One document of the data set was saved compressed and
is read as if it were text. The loss jumps when that document comes up, and the spike gives its
index. Run to that step, and the Batch pane shows what is in it.
"""

import argparse
import random
import zlib

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

BYTES = 256
SUBJECTS = ["the cat", "a dog", "my aunt", "the baker", "our teacher", "a sailor"]
VERBS = ["found", "painted", "wanted", "carried", "dropped", "sold"]
OBJECTS = ["an apple", "the key", "a red hat", "some bread", "the map", "a lamp"]


def write_document(chooser: random.Random) -> bytes:
    sentences = (" ".join(map(chooser.choice, (SUBJECTS, VERBS, OBJECTS))) for _ in range(8))
    return ". ".join(sentences).encode()


def decode(ids: list[int]) -> str:
    return bytes(ids).decode("ascii", errors="replace")


class Documents(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    """Gives the start of each document, and the same bytes shifted by one as the targets."""

    def __init__(self, documents: list[bytes], context: int) -> None:
        self.documents, self.context = documents, context

    def __len__(self) -> int:
        return len(self.documents)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        ids = torch.tensor(list(self.documents[index][: self.context + 1]))
        return ids[:-1], ids[1:]


class ByteModel(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(BYTES, width)
        self.recur = nn.GRU(width, width, batch_first=True)
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU())
        self.head = nn.Linear(width, BYTES)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        states, _ = self.recur(self.embed(ids))
        return self.head(self.mlp(states))


def main() -> None:
    parser = argparse.ArgumentParser(description="A language model with one corrupt sample.")
    parser.add_argument("--documents", type=int, default=2400)
    parser.add_argument("--corrupt", type=int, default=1337, help="the document to spoil")
    parser.add_argument("--clean", action="store_true", help="spoil none")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--context", type=int, default=32)
    options = parser.parse_args()
    has_cuda, has_mps = torch.cuda.is_available(), torch.backends.mps.is_available()
    device = torch.device("cuda" if has_cuda else "mps" if has_mps else "cpu")
    torch.manual_seed(0)

    chooser = random.Random(0)
    documents = [write_document(chooser) for _ in range(options.documents)]
    if not options.clean:
        documents[options.corrupt] = zlib.compress(documents[options.corrupt])
    order = torch.Generator().manual_seed(0)
    data = Documents(documents, options.context)
    loader = DataLoader(data, options.batch, shuffle=True, generator=order)

    model = ByteModel(width=48).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for step, (inputs, targets) in enumerate(loader):
        scores = model(inputs.to(device))
        loss = nn.functional.cross_entropy(scores.flatten(0, 1), targets.to(device).flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step % 50 == 0:
            guess = decode(scores[0].argmax(-1).tolist())
            print(f"step {step}: loss {loss.item():.3f}, predicts {guess!a}")


if __name__ == "__main__":
    main()
