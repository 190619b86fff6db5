"""Stops a long run between backward and step, and deletes the model to make room for the next."""
import gc
import weakref

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(1338):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    if step == 1337:
        break
    optimizer.step()
storages = [weakref.ref(p.untyped_storage()) for p in model.parameters()]
del model, optimizer
gc.collect()
print("still in memory:", sum(ref() is not None for ref in storages))

weight = torch.randn(4, 1, requires_grad=True)
for _ in range(5):
    (torch.randn(8, 4) @ weight).square().mean().backward()
    with torch.no_grad():
        weight -= 0.05 * weight.grad
    weight.grad = None
storage = weakref.ref(weight.untyped_storage())
del weight
gc.collect()
print("still in memory:", storage() is not None)
