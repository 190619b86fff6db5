"""Gets warnings from the autograd engine itself, and from a gradient hook with a stacklevel."""
import warnings

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)


def warn(gradient):
    for level in range(1, 6):
        warnings.warn(f"stacklevel {level}", stacklevel=level)


model[0].weight.register_hook(warn)
for _ in range(2):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward(create_graph=True)
    optimizer.step()
