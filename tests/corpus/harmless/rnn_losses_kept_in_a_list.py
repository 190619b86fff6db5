"""Keeps the losses of a long RNN for an epoch's mean, so their graphs are freed steps later."""
import resource

import torch
from torch import nn

# With an eighth of the usual stack, a short graph is deep enough.
resource.setrlimit(resource.RLIMIT_STACK, (1 << 20, 1 << 20))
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
for length in (4_000, 10, 10, 10, 10):
    optimizer.zero_grad()
    losses.append(unroll(torch.randn(length, 1, 2)))
    losses[-1].backward()
    optimizer.step()
print("mean loss", round(torch.stack(losses).mean().item(), 6))
losses.clear()
print("epoch done")
