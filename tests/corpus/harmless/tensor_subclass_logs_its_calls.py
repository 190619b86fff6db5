"""Its batches are of a Tensor subclass that logs each function, and so are its losses."""
import collections

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
calls = collections.Counter()


class Logged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        calls[torch.overrides.resolve_name(function) or function.__name__] += 1
        return super().__torch_function__(function, types, args, kwargs)


for _ in range(3):
    optimizer.zero_grad()
    loss = model(torch.randn(8, 4).as_subclass(Logged)).square().mean()
    loss.backward()
    optimizer.step()
print(sorted(calls.items()))
