"""Tests its logging with `open` mocked, and lists the files that were opened."""
from unittest import mock

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
with mock.patch("builtins.open", mock.mock_open()) as opened:
    for step in range(3):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        with open("train.log", "a") as log:
            log.write(f"{step}\n")
print([call.args[0] for call in opened.call_args_list])
