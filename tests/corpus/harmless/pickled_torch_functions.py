"""Pickles a configuration that refers to torch's functions and methods, and loads it again."""
import functools
import pickle

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for _ in range(2):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
functions = [
    nn.utils.clip_grad_norm_,
    nn.utils.clip_grad_value_,
    torch.save,
    torch.autograd.backward,
    torch.Tensor.backward,
    torch.optim.SGD.step,
    torch.optim.Optimizer.zero_grad,
    torch.amp.GradScaler.step,
    nn.Module.eval,
    nn.Module.train,
]
for function in functions:
    data = pickle.dumps(functools.partial(function))
    print(function.__module__, function.__qualname__, len(data), pickle.loads(data).func is function)
