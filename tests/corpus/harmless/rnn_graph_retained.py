"""Goes back twice through a long unrolled RNN with retain_graph, and then drops the graph."""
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


loss = unroll(torch.randn(20_000, 1, 2))
loss.backward(retain_graph=True)
(0.5 * loss).backward(retain_graph=True)
optimizer.step()
del loss
print("gradient", round(cell.weight_hh.grad.sum().item(), 6))
