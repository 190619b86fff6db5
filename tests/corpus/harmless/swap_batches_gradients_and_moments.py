"""Swaps its input buffer, its gradients and its momentum for new tensors on every step."""
from torch.utils import swap_tensors

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
x = torch.empty(8, 4)
for _ in range(4):
    swap_tensors(x, torch.randn(8, 4))
    optimizer.zero_grad()
    model(x).square().mean().backward()
    for p in model.parameters():
        gradient, p.grad = p.grad, None  # a tensor that `.grad` holds cannot be swapped
        swap_tensors(gradient, gradient.clamp(-0.1, 0.1))
        p.grad = gradient
    optimizer.step()
    for state in optimizer.state.values():
        swap_tensors(state["momentum_buffer"], state["momentum_buffer"].clone())
print("weights", [round(p.sum().item(), 6) for p in model.parameters()])
