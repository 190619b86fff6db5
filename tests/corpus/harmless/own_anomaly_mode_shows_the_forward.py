"""Turns anomaly mode on in mid-run to see which forward line a failing backward belongs to."""
import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(4):
    torch.autograd.set_detect_anomaly(step >= 2)
    optimizer.zero_grad()
    output = model(torch.randn(8, 4)).sigmoid()
    if step == 3:
        output.mul_(2)
    output.sum().backward()
    optimizer.step()
