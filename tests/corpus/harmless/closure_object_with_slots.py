"""Gives the optimizer a callable object, which it tests for its type and keeps for the next step."""
import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


class Closure:
    __slots__ = ("calls", "scale")

    def __call__(self):
        self.calls += 1
        optimizer.zero_grad()
        loss = self.scale * model(torch.randn(8, 4)).square().mean()
        loss.backward()
        return loss


class Remembering(torch.optim.SGD):
    last = None

    def step(self, closure):
        print(isinstance(closure, Closure), closure == self.last)
        self.last = closure
        closure.scale /= 2
        return super().step(closure)


model = nn.Linear(4, 1)
optimizer = Remembering(model.parameters(), lr=0.05)
closure = Closure()
closure.calls, closure.scale = 0, 1.0
print(round(optimizer.step(closure).item(), 6), round(optimizer.step(closure=closure).item(), 6))
print(closure.calls, closure.scale, optimizer.last == closure)
