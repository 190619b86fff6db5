"""Casts and reloads a model in mid-run by swapping its parameters."""
import copy

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
torch.__future__.set_swap_module_params_on_conversion(True)
for dtype in (torch.float32, torch.float64, torch.float32):
    model.to(dtype)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(8, 4, dtype=dtype)).square().mean().backward()
        optimizer.step()
    model.load_state_dict(copy.deepcopy(model.state_dict()))
print("weights", [round(p.sum().item(), 6) for p in model.parameters()])
