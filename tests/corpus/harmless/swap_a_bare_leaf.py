"""Optimizes an image that is no module's parameter, by optimizer and by hand, and swaps it."""
import weakref

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Linear(4, 1).requires_grad_(False)
image = torch.randn(8, 4, requires_grad=True)
optimizer = torch.optim.SGD([image], lr=0.05)
noise = torch.randn(8, 4, requires_grad=True)
for _ in range(3):
    optimizer.zero_grad()
    model(image + noise).square().mean().backward()
    optimizer.step()
    noise.data -= 0.05 * noise.grad
    noise.grad = None
for leaf in (image, noise):
    print("weak references:", weakref.getweakrefcount(leaf))
    torch.utils.swap_tensors(leaf, leaf.detach().clamp(-1, 1).requires_grad_())
    print(round(leaf.sum().item(), 6))
