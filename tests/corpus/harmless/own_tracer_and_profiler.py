"""Measures the coverage of its own step with sys.settrace, and checks that no other tracer is set."""
import sys
import threading

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
lines = []


def tracer(frame, event, arg):
    if frame.f_code is step.__code__:
        lines.append((event, frame.f_lineno))
        return tracer
    return None


def step():
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    print(sys.gettrace() is tracer, sys._getframe().f_trace is tracer)


def show(*_):
    print(sys.gettrace() is None, sys.getprofile(), threading.gettrace(), sys._getframe(1).f_trace)


model.register_forward_hook(show)
show()
step()
sys.settrace(tracer)
step()
sys.settrace(None)
step()
print(lines)
