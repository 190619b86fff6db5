"""Logs the call stack from a forward, a gradient hook, an optimizer's step and its closure."""
import traceback

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


def log(where):
    print(where, [frame.name for frame in traceback.extract_stack()[:-1]])


class Net(nn.Linear):
    def forward(self, x):
        log("forward")
        return super().forward(x)


def closure():
    log("closure")
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()


model = Net(4, 1)
model.weight.register_hook(lambda gradient: log("hook"))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
optimizer.register_step_post_hook(lambda *_: log("step"))
for _ in range(2):
    optimizer.step(closure)
