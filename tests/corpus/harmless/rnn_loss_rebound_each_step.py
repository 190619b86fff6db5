"""An RNN over 20,000 time steps, whose graph is freed when the next step rebinds the loss."""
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


for _ in range(2):
    loss = unroll(torch.randn(20_000, 1, 2))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print("loss", round(loss.item(), 6))
