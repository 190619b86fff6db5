"""Deletes a function's batch and loss after each step, and checks that they are gone at once."""
import gc
import weakref

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
gc.disable()


def train():
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step in range(4):
        x = torch.randn(8, 4)
        hidden = model[:2](x)
        loss = model[2](hidden).square().mean()
        loss.backward()
        tensors = {"x": x, "hidden": hidden, "loss": loss, "gradient": model[0].weight.grad}
        storages = {name: weakref.ref(t.untyped_storage()) for name, t in tensors.items()}
        del tensors
        optimizer.step()
        optimizer.zero_grad()
        del x, hidden, loss
        print(step, "still in memory:", [name for name, ref in storages.items() if ref() is not None])


train()
