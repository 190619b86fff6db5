"""Stops automatic collections with a threshold of 0, and reads the collector's statistics."""
import gc

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(200)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
gc.set_threshold(0)
before, frozen = gc.get_stats(), gc.get_freeze_count()
for _ in range(40):
    optimizer.zero_grad()
    cycle = [model(torch.randn(8, 4)).square().mean()]
    cycle.append(cycle)
    cycle[0].backward()
    optimizer.step()
print("collections", [now["collections"] - then["collections"] for now, then in zip(gc.get_stats(), before)])
print(gc.isenabled(), gc.get_threshold(), gc.get_debug(), gc.callbacks, gc.get_freeze_count() > frozen)
