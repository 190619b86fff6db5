"""The gradients are views of one bucket, whose storage is freed between steps."""
import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
sizes = [p.numel() for p in model.parameters()]
bucket = torch.zeros(sum(sizes))
for p, part in zip(model.parameters(), bucket.split(sizes)):
    p.grad = part.view_as(p)
for _ in range(4):
    loss = model(torch.randn(8, 4)).square().mean()
    bucket.untyped_storage().resize_(4 * sum(sizes))
    bucket.zero_()
    loss.backward()
    optimizer.step()
    bucket.untyped_storage().resize_(0)
print("weights", [round(p.sum().item(), 6) for p in model.parameters()])
