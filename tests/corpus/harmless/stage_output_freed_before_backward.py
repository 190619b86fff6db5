"""A pipeline stage frees its output once it is sent on, and later starts its backward there."""
import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for _ in range(4):
    optimizer.zero_grad()
    sent = model[0](torch.randn(8, 4))
    received = sent.detach().clone().requires_grad_()
    sent.untyped_storage().resize_(0)
    loss = model[1:](received).square().mean()
    value = loss.item()
    loss.untyped_storage().resize_(0)
    loss.backward(torch.ones(()))
    sent.backward(received.grad)
    optimizer.step()
print("loss", round(value, 6))
