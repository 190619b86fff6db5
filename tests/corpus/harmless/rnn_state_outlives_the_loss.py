"""Drops the loss of a long RNN at once, and its last hidden state only after further steps."""
import resource

import torch
from torch import nn

# With an eighth of the usual stack, a short graph is deep enough.
resource.setrlimit(resource.RLIMIT_STACK, (1 << 20, 1 << 20))
torch.set_num_threads(1)
torch.manual_seed(0)
cell = nn.RNNCell(2, 2)
optimizer = torch.optim.SGD(cell.parameters(), lr=0.05)
states = []
for length in (4_000, 5, 5):
    hidden = None
    for x in torch.randn(length, 1, 2):
        hidden = cell(x, hidden)
    optimizer.zero_grad()
    hidden.square().sum().backward()
    optimizer.step()
    states.append(hidden)
while states:
    print("state", round(states.pop().sum().item(), 6))
print("done")
