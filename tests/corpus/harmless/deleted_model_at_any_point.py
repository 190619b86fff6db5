"""Abandons a model at each point of its loop, as a search for a batch size does, and checks it is freed."""
import copy
import gc
import weakref

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


def attempt(last_point, dtype):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)).to(dtype)
    twins = [model, copy.deepcopy(model)]
    optimizers = [torch.optim.Adam(twin.parameters(), lr=0.1) for twin in twins]
    storages = [weakref.ref(t.untyped_storage()) for twin in twins for t in twin.state_dict().values()]
    for step in range(3):
        x = torch.randn(8, 4, dtype=dtype)
        for twin, optimizer in zip(twins, optimizers):
            optimizer.zero_grad()
            loss = twin(x).square().mean()
            if (step, last_point) == (2, "forward"):
                return storages
            loss.backward()
            if (step, last_point) == (2, "backward"):
                return storages
            nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
            if (step, last_point) == (2, "clip"):
                return storages
            optimizer.step()
    if last_point == "evaluation":
        with torch.no_grad():
            model.eval()(x)
    return storages


for dtype in (torch.float32, torch.bfloat16):
    for point in ("forward", "backward", "clip", "step", "evaluation"):
        storages = attempt(point, dtype)
        gc.collect()
        print(dtype, point, "still in memory:", sum(ref() is not None for ref in storages))
