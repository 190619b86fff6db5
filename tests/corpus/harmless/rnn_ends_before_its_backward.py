"""Trains on short sequences, and exits while it holds the unused loss of a very long one."""
import sys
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


for length in (10, 10, 4_000):
    loss = unroll(torch.randn(length, 1, 2))
    if length > 10:
        print("loss on the long sequence", round(loss.item(), 6))
        sys.exit(0)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
