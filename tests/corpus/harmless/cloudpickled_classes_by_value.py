"""Ships its own module, Function, scheduler and closure by value, and lists the modules they need."""
import pickletools
import sys

import cloudpickle

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


class Net(nn.Linear):
    def forward(self, x):
        return Square.apply(super().forward(x))

    def train(self, mode=True):
        return super().train(mode)


class Verbose(torch.optim.SGD):
    def step(self, closure):
        return super().step(closure)

    def zero_grad(self):
        super().zero_grad()


def closure():
    optimizer.zero_grad()
    loss = model(torch.randn(8, 4)).mean()
    loss.backward()
    return loss


model = Net(4, 1)
optimizer = Verbose(model.parameters(), lr=0.05)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
for _ in range(3):
    optimizer.step(closure)
    scheduler.step()
for thing in (model, optimizer, scheduler, closure, Verbose.step):
    names = {arg for _, arg, _ in pickletools.genops(cloudpickle.dumps(thing)) if isinstance(arg, str)}
    print(sorted(name for name in names if "." in name and name in sys.modules))
