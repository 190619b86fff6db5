"""An RNN over 4,000 time steps, whose graph is freed when the next step rebinds the loss."""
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


for _ in range(2):
    loss = unroll(torch.randn(4_000, 1, 2))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print("loss", round(loss.item(), 6))
