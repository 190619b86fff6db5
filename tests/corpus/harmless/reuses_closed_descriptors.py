"""Closes inherited descriptors and opens log files, which take over their numbers."""
import os
import pathlib

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
logs = []
for step in range(200):
    if step == 3:
        os.closerange(3, 256)
        logs = [open(f"{number}.log", "w") for number in range(8)]  # noqa: SIM115
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    for log in logs:
        print(step, file=log, flush=True)
for log in logs:
    log.close()
print("sizes", [pathlib.Path(log.name).stat().st_size for log in logs])
