"""Tests a time budget against mocked clocks that give a fixed number of readings."""
import time
from unittest import mock

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for name in ("time", "monotonic", "perf_counter", "process_time", "time_ns", "monotonic_ns", "perf_counter_ns"):
    with mock.patch(f"time.{name}", side_effect=range(0, 100, 10)) as clock:
        steps, start = 0, getattr(time, name)()
        while getattr(time, name)() - start < 45:
            optimizer.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
            steps += 1
    print(name, steps, "steps,", clock.call_count, "readings")
