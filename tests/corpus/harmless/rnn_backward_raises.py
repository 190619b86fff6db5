"""Skips a long sequence whose backward raises, and trains on with the next."""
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


def reject(gradient):
    raise ValueError("this batch is rejected")


for length in (4_000, 10):
    optimizer.zero_grad()
    loss = unroll(torch.randn(length, 1, 2))
    if length > 10:
        loss.register_hook(reject)
    try:
        loss.backward()
    except ValueError as error:
        print("skipped:", error)
        continue
    optimizer.step()
print("loss", round(loss.item(), 6))
