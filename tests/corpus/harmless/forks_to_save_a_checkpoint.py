"""Forks in mid-run, so that a child evaluates and saves while the parent waits and trains on."""
import os
import sys

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(6):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    if step % 3 == 1:
        sys.stdout.flush()
        if os.fork() == 0:
            model.eval()
            torch.save(model.state_dict(), "model.pt")
            print("saved", os.path.getsize("model.pt"), "bytes")
            sys.exit(0)
        print("child's status", os.wait()[1])
print("weights", [round(p.sum().item(), 6) for p in model.parameters()])
