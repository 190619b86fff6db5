"""Frees a layer's weight after its forward and refills it for its backward, as FSDP does."""
import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
weight = model[2].weight


def release():
    saved = weight.detach().clone()
    weight.untyped_storage().resize_(0)
    return saved


def restore(saved):
    weight.untyped_storage().resize_(saved.untyped_storage().nbytes())
    weight.data.copy_(saved)


for _ in range(4):
    optimizer.zero_grad()
    output = model(torch.randn(8, 4))
    saved = release()
    output.register_hook(lambda gradient, saved=saved: restore(saved))
    output.square().mean().backward()
    optimizer.step()
print("weights", [round(p.sum().item(), 6) for p in model.parameters()])
