"""Logs the traceback of an error in a forward, a backward, a closure and a step, and trains on."""
import traceback

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)


def fail(*_):
    raise OSError("the disk is full")


def step():
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()


registrations = [
    model[0].register_forward_hook,
    model[0].weight.register_hook,
    optimizer.register_step_pre_hook,
    optimizer.register_step_post_hook,
]
for register in registrations:
    optimizer.step(step)
    with register(fail):
        try:
            optimizer.step(step)
        except OSError as error:
            traceback.print_exc()
            print("context:", error.__context__)
print("weights", [round(p.sum().item(), 6) for p in model.parameters()])
