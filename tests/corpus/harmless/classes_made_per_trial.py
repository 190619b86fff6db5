"""Each trial defines its own module and optimizer classes, which close over its data."""
import gc
import weakref

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


def trial():
    table = torch.randn(8, 4)

    class Lookup(nn.Linear):
        def forward(self, rows):
            return super().forward(table[rows])

    class Scaled(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["lr"] = 0.1 / len(table)
            super().step()

    model = Lookup(4, 1)
    optimizer = Scaled(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        model([0, 3]).square().mean().backward()
        optimizer.step()
    return weakref.ref(table)


tables = [trial() for _ in range(10)]
for _ in range(3):
    gc.collect()
print("tables still in memory:", sum(ref() is not None for ref in tables))
