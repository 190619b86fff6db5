"""Updates a model by hand, deletes it, and checks that no collection is needed to free it."""
import gc
import weakref

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
gc.disable()


def fit():
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    for _ in range(4):
        model.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        with torch.no_grad():
            for p in model.parameters():
                p -= 0.05 * p.grad
    return [weakref.ref(model), *(weakref.ref(p.untyped_storage()) for p in model.parameters())]


for trial in range(3):
    print(trial, "still in memory:", sum(ref() is not None for ref in fit()))
