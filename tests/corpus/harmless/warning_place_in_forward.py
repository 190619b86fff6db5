"""A layer warns at each stacklevel that reaches from its forward up to the training loop."""
import warnings

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


class Deprecated(nn.Linear):
    def forward(self, x):
        for level in range(1, 5):
            warnings.warn(f"stacklevel {level}", stacklevel=level)
        return super().forward(x)


model = Deprecated(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
