"""Overrides settings with exec, and reads them back from locals() after training."""
import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


def train(overrides):
    steps = 3
    settings = locals()
    exec(overrides, {}, settings)
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=settings["lr"])
    for _ in range(settings["steps"]):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
    print(steps, sorted(settings), settings["steps"])


train("lr = 0.01; steps = 5")
