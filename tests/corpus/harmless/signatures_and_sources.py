"""Inspects the optimizer's step and other torch functions, as trainers do to choose their arguments."""
import inspect
import os

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


class NoClosure(torch.optim.SGD):
    def step(self, *, scale=1.0):
        """Takes no closure."""
        return super().step()


model = nn.Linear(4, 1)
optimizer = NoClosure(model.parameters(), lr=0.05)
for _ in range(2):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
for function in (optimizer.step, optimizer.zero_grad, model.eval, model.forward, nn.utils.clip_grad_norm_, torch.save):
    file = os.path.basename(inspect.getsourcefile(inspect.unwrap(function)))
    print(function.__qualname__, list(inspect.signature(function).parameters), file, len(function.__doc__ or ""))
    print(inspect.getsource(function).splitlines()[0], inspect.ismethod(function))
try:
    optimizer.step(lambda: 0)
except TypeError as error:
    print(error)
