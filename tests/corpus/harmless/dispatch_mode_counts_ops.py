"""Counts the ops of whole training steps with a TorchDispatchMode."""
import collections

from torch.utils._python_dispatch import TorchDispatchMode

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
counts = collections.Counter()


class Count(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        counts[str(op)] += 1
        return op(*args, **(kwargs or {}))


with Count():
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
for item in sorted(counts.items()):
    print(*item)
