"""An optimizer warns its caller from step and zero_grad, and torch warns of a scheduler's order."""
import warnings

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


class Deprecated(torch.optim.SGD):
    def step(self):
        for level in range(1, 5):
            warnings.warn(f"step, stacklevel {level}", stacklevel=level)
        super().step()

    def zero_grad(self):
        warnings.warn("zero_grad", stacklevel=2)
        super().zero_grad()


model = nn.Linear(4, 1)
optimizer = Deprecated(model.parameters(), lr=0.05)
torch.optim.lr_scheduler.StepLR(optimizer, 10).step()
for _ in range(2):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
