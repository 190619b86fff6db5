"""Trains one model a fold, and checks that deleting it frees its weights, gradients and moments."""
import gc
import weakref

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
for fold, width in enumerate((8, 8, 2048)):
    model = nn.Sequential(nn.Linear(64, width), nn.Tanh(), nn.Linear(width, 1))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(8, 64)).square().mean().backward()
        optimizer.step()
    storages = {
        "weights": [weakref.ref(p.untyped_storage()) for p in model.parameters()],
        "gradients": [weakref.ref(p.grad.untyped_storage()) for p in model.parameters()],
        "moments": [weakref.ref(s["exp_avg"].untyped_storage()) for s in optimizer.state.values()],
    }
    del model, optimizer
    gc.collect()
    print(fold, {name: sum(ref() is not None for ref in refs) for name, refs in storages.items()})
