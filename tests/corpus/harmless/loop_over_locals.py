"""Logs a function's settings by looping over locals(), with a training step inside the loop."""
import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)


def sweep(small=0.01, medium=0.05, large=0.1):
    for name, lr in locals().items():
        optimizer.param_groups[0]["lr"] = lr
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        print(name, lr)


sweep()
