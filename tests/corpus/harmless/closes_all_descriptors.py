"""Closes every file descriptor above stderr in mid-run, as a process does to become a daemon."""
import os

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(200):
    if step == 3:
        os.closerange(3, 256)
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
print("weights", [round(p.sum().item(), 6) for p in model.parameters()])
