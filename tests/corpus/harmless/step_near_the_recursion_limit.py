"""Trains at the bottom of a recursive search that leaves just enough stack for a step."""
import sys

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)


def search(depth):
    if depth:
        return search(depth - 1)
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    return sys.getrecursionlimit()


for depth in (0, 970, 970, 0):
    print("recursion limit", search(depth))
print("weights", [round(p.sum().item(), 6) for p in model.parameters()])
