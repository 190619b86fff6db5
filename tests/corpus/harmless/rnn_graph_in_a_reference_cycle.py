"""Leaves the loss of a long RNN in a reference cycle, which the garbage collector frees."""
import gc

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


result = {"loss": unroll(torch.randn(20_000, 1, 2))}
result["parent"] = result
result["loss"].backward()
optimizer.step()
del result
gc.collect()
print("gradient", round(cell.weight_hh.grad.sum().item(), 6))
