"""Prints the state that a training step leaves alone: generators, flags, threads and handlers."""
import hashlib
import random
import signal
import sys
import threading

import numpy as np

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
random.seed(0)
np.random.seed(0)
model = nn.Sequential(nn.Linear(4, 4096), nn.Dropout(), nn.Linear(4096, 64))
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(5):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
print(random.random(), np.random.rand(), hashlib.sha256(torch.get_rng_state().numpy()).hexdigest())
print(torch.is_grad_enabled(), torch.get_num_threads(), torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled())
print([p._version for p in model.parameters()], [p.grad._version for p in model.parameters()])
print(threading.active_count(), sys.getswitchinterval(), sys.getrecursionlimit())
print(sys.excepthook is sys.__excepthook__, sys.stdout is sys.__stdout__, sys.stderr is sys.__stderr__)
print([signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGPIPE, signal.SIGUSR1)])
