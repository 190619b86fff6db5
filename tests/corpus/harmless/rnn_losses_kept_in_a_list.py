"""Keeps the losses of a long RNN for an epoch's mean, so their graphs are freed steps later."""
import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
cell = nn.RNNCell(2, 2)
optimizer = torch.optim.SGD(cell.parameters(), lr=0.05)


def unroll(sequence):
    hidden = None
    for x in sequence:
        hidden = cell(x, hidden)
    return hidden.square().sum()


losses = []
for length in (20_000, 10, 10, 10, 10):
    optimizer.zero_grad()
    losses.append(unroll(torch.randn(length, 1, 2)))
    losses[-1].backward()
    optimizer.step()
print("mean loss", round(torch.stack(losses).mean().item(), 6))
losses.clear()
print("epoch done")
