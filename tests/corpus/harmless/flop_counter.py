"""Measures the FLOPs of one step, by module, in the middle of a run."""
from torch.utils.flop_counter import FlopCounterMode

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)


def step():
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()


step()
with FlopCounterMode(display=False) as counter:
    step()
for module, counts in counter.get_flop_counts().items():
    print(module, {str(op): flops for op, flops in counts.items()})
step()
print("weights", [round(p.sum().item(), 6) for p in model.parameters()])
