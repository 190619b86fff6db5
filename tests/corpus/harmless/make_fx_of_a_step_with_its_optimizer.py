"""Captures a module's forward, its backward and the optimizer's step in one graph."""
from torch.fx.experimental.proxy_tensor import make_fx

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)


def step(x):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()


step(torch.randn(8, 4))
print([node.name for node in make_fx(step)(torch.randn(8, 4)).graph.nodes])
