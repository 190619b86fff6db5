"""Tries a large model's step on fake tensors and on the meta device, and then trains a small one."""
from torch._subclasses.fake_tensor import FakeTensorMode

import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


def train(width):
    model = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
    return model


with FakeTensorMode():
    print(train(2**20)[0].weight.grad)
with torch.device("meta"):
    print(train(2**20)[0].weight.grad)
model = train(8)
print("weights", [round(p.sum().item(), 6) for p in model.parameters()])
